"""Counter-based random numbers.

Each element depends only on the seed and on its own counter, such as its position in an array.
Only exactly rounded operations are used, so the bits are the same on every device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tile.dtypes import Kind, as_dtype, float32, float64, int32, uint32, uint64
from tile.enums import RoundingMode
from tile.errors import TileTypeError
from tile.library.builtin import builtin
from tile.library.constants import describe
from tile.library.conversion import astype, bitcast
from tile.library.elementwise.arithmetic import fma, truediv, wrapping_add
from tile.library.elementwise.mathematics import sqrt
from tile.library.promotion import Operand, dtype_of
from tile.library.values import Tile

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _words(x: Operand, name: str) -> tuple[Tile, Tile]:
    """The low and the high half of an integer, taken as 64 bits."""
    if dtype_of(x).kind not in Kind.INTEGER:
        raise TileTypeError(f"{name} must be an integer, not {describe(x)}")
    wide = astype(x, uint64)
    return wide.astype(uint32), (wide >> 32).astype(uint32)


@builtin
def philox(seed: Operand, counter: Operand, /, stream: Operand = 0) -> tuple[Tile, ...]:
    """Four uint32 tiles of random bits, by Philox 4x32-10.

    The arguments are integers of up to 64 bits, which broadcast together. `seed` is the key;
    `counter` and `stream` are the low and the high half of Philox's counter.
    """
    key = _words(seed, "seed")
    a, b, c, d = *_words(counter, "counter"), *_words(stream, "stream")
    for _ in range(_ROUNDS):
        a_low, a_high = _words(a.astype(uint64) * _MULTIPLIERS[0], "a product")
        c_low, c_high = _words(c.astype(uint64) * _MULTIPLIERS[1], "a product")
        a, b, c, d = c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low
        key = wrapping_add(key[0], _KEY_STEPS[0]), wrapping_add(key[1], _KEY_STEPS[1])
    return a, b, c, d


@builtin
def random_uniform(
    seed: Operand, counter: Operand, /, stream: Operand = 0, *, dtype: object = float32
) -> Tile:
    """Floats spread evenly over [0, 1), one for each counter. See `philox` for the arguments."""
    target = as_dtype(dtype)
    if target.kind is not Kind.FLOAT:
        raise TileTypeError(f"random numbers must be floats, not {target}")
    bits, low, _, _ = philox(seed, counter, stream)
    if target is float64:
        bits = (bits.astype(uint64) << 32) | low.astype(uint64)
    digits = target.fraction_bits + 1
    return (bits >> (bits.dtype.bitwidth - digits)).astype(target) * 2.0**-digits


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    result = astype(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _log(x: Tile) -> Tile:
    """The logarithm of a positive float32 2^n * m, from the series of atanh((m - 1) / (m + 1))."""
    bits = bitcast(x, int32)
    n = (bits - bitcast(math.sqrt(0.5), int32)) >> 23
    m = bitcast(bits - (n << 23), float32)
    ratio = truediv(m - 1, m + 1, rounding_mode=RoundingMode.RN)
    series = _polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(5)])
    return fma(n.astype(float32), math.log(2), ratio * series)


@builtin
def random_normal(seed: Operand, counter: Operand, /, stream: Operand = 0) -> Tile:
    """Standard normal float32 values, one for each counter. See `philox` for the arguments."""
    first, second, _, _ = philox(seed, counter, stream)
    radius = sqrt(-2 * _log(fma(first.astype(float32), 2.0**-32, 2.0**-33)))
    # Box and Muller's method, on the half circle over which the sine takes each value once.
    angle = fma(second.astype(int32).astype(float32), math.pi * 2.0**-32, 0.0)
    series = _polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    return fma(radius * angle, series, 0.0)  # an fma, so that it cannot fuse with what follows
