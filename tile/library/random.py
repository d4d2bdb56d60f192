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

# For float32, Chebyshev's fits of -2 log(1 + x) / x in x, and of sin(x) / x in x^2.
_LOG_FIT = (
    -1.9999999,
    1.0000075,
    -0.66669214,
    0.49937814,
    -0.39826697,
    0.34556413,
    -0.32252496,
    0.19790702,
)
_SINE_FIT = 1.0, -0.16666658, 0.00833305, -0.00019809017, 2.6051077e-06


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


def _squared_radius(x: Tile) -> Tile:
    """-2 log(x), for a positive x = 2^n * m with m near 1."""
    integer, shift = (int64 if x.dtype is float64 else int32), x.dtype.fraction_bits
    bits = bitcast(x, integer)
    n = (bits - bitcast(astype(math.sqrt(0.5), x.dtype), integer)) >> shift
    m = bitcast(bits - (n << shift), x.dtype)
    if x.dtype is float64:  # by the series of atanh
        small = truediv(m - 1, m + 1, rounding_mode=RoundingMode.RN)
        series = _polynomial(small * small, [-4 / (2 * k + 1) for k in range(10)])
    else:
        small = m - 1
        series = _polynomial(small, _LOG_FIT)
    return fma(n.astype(int32).astype(x.dtype), -2 * math.log(2), small * series)


def _box_muller(first: Tile, second: Tile, is_turned: Tile, dtype: DType) -> Tile:
    """A normal from two words of the width of `dtype`. A quarter turn gives an independent one."""
    width, signed = dtype.bitwidth, int64 if dtype is float64 else int32
    radius = sqrt(_squared_radius(fma(first.astype(dtype), 2.0**-width, 2.0 ** -(width + 1))))
    # The word's range is one turn. The cosine is the sine of an angle of at most a quarter turn.
    turns = wrapping_add(bitcast(second, signed), is_turned.astype(signed) << (width - 2))
    quarters = wrapping_sub(1 << (width - 2), abs(turns))
    angle = fma(quarters.astype(dtype), math.tau * 2.0**-width, 0.0)
    taylor = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)]
    series = _polynomial(angle * angle, taylor if dtype is float64 else _SINE_FIT)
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
