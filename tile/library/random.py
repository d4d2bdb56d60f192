"""Counter-based random numbers.

Each element depends only on the seed and on its own counter, such as its position in an array.
Only exactly rounded operations are used, so the bits are the same on every device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tile.dtypes import DType, Kind, as_dtype, float32, float64, int32, int64, uint32, uint64
from tile.enums import RoundingMode
from tile.errors import TileTypeError
from tile.library.builtin import builtin
from tile.library.constants import describe
from tile.library.conversion import astype, bitcast
from tile.library.elementwise.arithmetic import fma, truediv, wrapping_add, wrapping_sub
from tile.library.elementwise.comparisons import where
from tile.library.elementwise.mathematics import sqrt
from tile.library.promotion import Operand, dtype_of
from tile.library.values import Tile

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_NORMAL_KEYS = (0xA4093822 << 32, 0x299F31D0 << 32)  # flipped in the seed, for float32 and float64


def _wide(x: Operand, name: str) -> Tile:
    if dtype_of(x).kind not in Kind.INTEGER:
        raise TileTypeError(f"{name} must be an integer, not {describe(x)}")
    return astype(x, uint64)


def _words(x: Operand, name: str) -> tuple[Tile, Tile]:
    """The low and the high half of an integer, taken as 64 bits."""
    wide = _wide(x, name)
    return wide.astype(uint32), (wide >> 32).astype(uint32)


def _joined(high: Tile, low: Tile) -> Tile:
    return (high.astype(uint64) << 32) | low.astype(uint64)


def _float_dtype(dtype: object) -> DType:
    target = as_dtype(dtype)
    if target.kind is not Kind.FLOAT:
        raise TileTypeError(f"random numbers must be floats, not {target}")
    return target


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
    target = _float_dtype(dtype)
    bits, low, _, _ = philox(seed, counter, stream)
    if target is float64:
        bits = _joined(bits, low)
    digits = target.fraction_bits + 1
    return (bits >> (bits.dtype.bitwidth - digits)).astype(target) * 2.0**-digits


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    result = astype(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _log(x: Tile) -> Tile:
    """The logarithm of a positive 2^n * m, from the series of atanh((m - 1) / (m + 1))."""
    integer, shift = (int64 if x.dtype is float64 else int32), x.dtype.fraction_bits
    bits = bitcast(x, integer)
    n = (bits - bitcast(astype(math.sqrt(0.5), x.dtype), integer)) >> shift
    m = bitcast(bits - (n << shift), x.dtype)
    ratio = truediv(m - 1, m + 1, rounding_mode=RoundingMode.RN)
    terms = range(10 if x.dtype is float64 else 5)
    series = _polynomial(ratio * ratio, [2 / (2 * k + 1) for k in terms])
    return fma(n.astype(int32).astype(x.dtype), math.log(2), ratio * series)


def _box_muller(first: Tile, second: Tile, is_turned: Tile, dtype: DType) -> Tile:
    """A normal from two words of the width of `dtype`. A quarter turn gives an independent one."""
    width, signed = dtype.bitwidth, int64 if dtype is float64 else int32
    radius = sqrt(-2 * _log(fma(first.astype(dtype), 2.0**-width, 2.0 ** -(width + 1))))
    # The word's range is one turn. The cosine is the sine of an angle of at most a quarter turn.
    turns = wrapping_add(bitcast(second, signed), is_turned.astype(signed) << (width - 2))
    quarters = wrapping_sub(1 << (width - 2), turns ^ (turns >> (width - 1)))
    angle = fma(quarters.astype(dtype), math.tau * 2.0**-width, 0.0)
    terms = range(11 if dtype is float64 else 6)
    series = _polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])
    return fma(radius * angle, series, 0.0)  # an fma, so that it cannot fuse with what follows


@builtin
def random_normal(
    seed: Operand, counter: Operand, /, stream: Operand = 0, *, dtype: object = float32
) -> Tile:
    """Standard normal values, one for each counter. See `philox` for the arguments.

    They are independent of the uniform numbers of the same seed. One call of Philox serves four
    neighbouring counters, or two in float64, so `bid(0) * N + arange(N)` is the quickest counter.
    """
    target, place = _float_dtype(dtype), _wide(counter, "counter")
    is_wide = target is float64
    pair = place >> 1
    key = _wide(seed, "seed") ^ _NORMAL_KEYS[is_wide]
    a, b, c, d = philox(key, pair if is_wide else place >> 2, stream)
    if is_wide:
        return _box_muller(_joined(a, b), _joined(c, d), place & 1, float64)
    first, second = (where((pair & 1) == 0, x, y) for x, y in ((a, c), (b, d)))
    return _box_muller(first, second, place & 1, float32).astype(target)
