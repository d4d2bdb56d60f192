"""Result types, constants and refusals: what an operation decides at compile time."""

import math
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tile
from tests.ops.harness import typed
from tile.dtypes import DTYPES, find_dtype
from tile.library.constants import known
from tile.library.promotion import fit

# The expressions below use a vector of 4 named after each dtype, as in `int8 + 1`, a float32
# matrix `m` of shape (4, 8), and an int32 scalar `n`.
VARIABLES = {dtype.name: (dtype, (4,)) for dtype in DTYPES} | {
    "m": (tile.float32, (4, 8)),
    "n": tile.int32,
}


def result_of(expression):
    def compute(*tiles):
        names = dict(zip(VARIABLES, tiles, strict=True))
        return eval(expression, {"tile": tile, "np": np, "math": math, "fit": fit, **names})

    return typed(compute, *VARIABLES.values())


RESULT_DTYPES = {
    "bool_ + int8": "int8",
    "int8 + int64": "int64",
    "uint8 * uint32": "uint32",
    "int64 + float16": "float16",
    "bfloat16 + float32": "float32",
    "int8 + n": "int32",
    "int8 + 1": "int8",
    "float16 * 2.5": "float16",
    "int64 * 0.5": "float32",
    "bool_ + 1": "int32",
    "bool_ + 2**40": "int64",
    "bool_ & 1": "int32",
    "bool_ & True": "bool_",
    "np.float32(2) * float16": "float32",
    "int64 / int64": "float32",
    "int8 / 300": "float32",
    "bool_ / bool_": "float32",
    "-bool_": "int32",
    "+bool_": "int32",
    "abs(bool_)": "bool_",
    "float16 ** int64": "float16",
    "2 ** int16": "int16",
    "tile.exp(int8)": "float32",
    "tile.sqrt(bfloat16)": "bfloat16",
    "tile.where(float32, 1, 2)": "int32",
    "tile.where(bool_, 1, 2.0)": "float32",
    "tile.where(bool_, tfloat32, 0)": "tfloat32",
    "tfloat32 < tfloat32": "bool_",
    "tile.sum(bool_)": "int32",
    "tile.max(bool_)": "int32",
    "tile.sum(int8)": "int8",
    "tile.mean(int64)": "float32",
    "int8 @ int8": "int8",
    "bfloat16 @ bfloat16": "bfloat16",
    "tile.wrapping_add(uint8, -1)": "uint8",
    "fit(int64, tile.float16)": "float16",
    "fit(1, tile.bool_)": "bool_",
    "fit(0.5, tile.tfloat32)": "tfloat32",
}


@pytest.mark.parametrize("expression", RESULT_DTYPES)
def test_result_dtype(expression):
    assert result_of(expression).dtype.name == RESULT_DTYPES[expression]


CONSTANTS = {
    "tile.truediv(7, 2)": 3.5,
    "tile.pow(2, -1)": 0.5,
    "tile.floordiv(-7, 2)": -4,
    "tile.cdiv(-7, 2)": -3,
    "tile.floor(-2.5)": -3,
    "tile.maximum(3, 2.5)": 3.0,
    "tile.minimum(math.nan, 1.0)": 1.0,
    "tile.sqrt(2)": math.sqrt(2),
    "tile.bitwise_not(True)": False,
    "tile.negative(True)": -1,
    "tile.negative(0.0)": -0.0,
    "tile.sub(tile.bitwise_lshift(1, 64), 1)": 2**64 - 1,
    "tile.isinf(-math.inf)": True,
    "tile.int16(5) + 2": 7,
    "tile.int8(300)": 44,
    "tile.uint32(-3)": 2**32 - 3,
    "tile.int32(-2.7)": -2,
    "tile.bool_(0.5)": True,
    "tile.float32()": 0.0,
    "tile.float32('-inf')": -math.inf,
    "tile.float64('0.1')": 0.1,
    "tile.float16(1e6)": math.inf,
    "tile.float8_e5m2(1e6)": 57344.0,
    "tile.float8_e4m3fn(1e6)": 448.0,
    "tile.float32(1e6).astype(tile.float8_e5m2)": 57344.0,
    "tile.bfloat16(1.5).astype(tile.bfloat16, rounding_mode='RM')": 1.5,
    "-tile.uint8(1)": 255,
    "tile.abs(np.uint8(200))": 200,
    "tile.count_leading_zeros(256)": 23,
    "tile.popcount(tile.int8(-1))": 8,
    "tile.float32(-0.0) ** 0.5": 0.0,
    "tile.float32(-math.inf) ** 0.5": math.inf,
    "tile.count_trailing_zeros(tile.int8(-128))": 7,
    "str((tile.int32(4), n))": "(4, <tile int32>)",
    "tile.bfloat16(1.5) + 2.25": 3.75,
    "tile.bfloat16(-3) < -1": True,
    "tile.wrapping_mul(tile.int8(100), 3)": 44,
    "tile.bitcast(1.0, tile.int32)": 0x3F800000,
    "tile.zeros(tile.int8(2) * 3, tile.int8).shape[0]": 6,
}


@pytest.mark.parametrize("expression", CONSTANTS)
def test_constant(expression):
    assert repr(known(result_of(expression))) == repr(CONSTANTS[expression])


TYPE_ERRORS = {
    "int32 + uint8": "int32 and uint8 have no common dtype",
    "int32 < uint32": "no common dtype",
    "float16 + bfloat16": "no common dtype",
    "tfloat32 == float32": "no common dtype",
    "tfloat32 + tfloat32": "`add` cannot take tfloat32",
    "tile.exp(float8_e5m2)": "`exp` cannot take float8_e5m2",
    "tile.argmax(tfloat32)": "cannot take tfloat32",
    "tile.maximum(bool_, bool_)": "cannot take bool_",
    "int32 & int8.astype(tile.int64)": "same dtype",
    "float32 | float32": "cannot take float32",
    "tile.bitwise_and(1.5, 1)": "needs integers",
    "tile.cdiv(float32, 2)": "cannot take float32",
    "tile.floor(int32)": "cannot take int32",
    "tile.isnan(int32)": "needs a float",
    "tile.add(m, None)": "expected a tile or a number, not None",
    "m + float32": "the shapes (4, 8) and (4,) cannot be broadcast",
    "tile.wrapping_add(int8, int32)": "integers of one dtype",
    "tile.wrapping_add(1, 2)": "integers of one dtype",
    "tile.add(int32, 1, rounding_mode='RZ')": "only be used for floats",
    "tile.add(m, m, rounding_mode='APPROX')": "APPROX is not supported for `add`",
    "tile.exp(float16, rounding_mode='FULL')": "only be used for float32",
    "tile.mul(float64, 2, flush_to_zero=True)": "only be used for float32",
    "m.astype(str)": "expected a dtype",
    "m.astype(tile.int32, rounding_mode='RZ')": "only for floats",
    "m.astype(tile.bfloat16, rounding_mode='RP')": "RP is not supported",
    "tile.float16(m)": "only on a scalar",
    "tile.bitcast(m, tile.int16)": "32 and 16 bits",
    "tile.bitcast(bool_, tile.bool_)": "no bit pattern",
    "tile.unpack_from_bytes(uint8, tile.int64)": "not a whole number",
    "fit(float32, tile.float16)": "cannot be implicitly cast to float16",
    "fit(1.0, tile.int32)": "cannot be implicitly cast",
    "fit(2, tile.bool_)": "cannot be implicitly cast",
    "tile.full((4,), int32, tile.int32)": "must be a scalar",
    "tile.zeros((0, 4), tile.int32)": "must be positive",
    "tile.arange(n)": "constant integer",
    "tile.astile(((1, 2), (3,)), dtype=tile.int32)": "differ in length",
    "m.reshape((3, -1))": "cannot reshape (4, 8) to (3, -1)",
    "m.reshape((-1, -1))": "only one extent",
    "m.reshape((4, 4))": "32 and 16 elements",
    "m.permute((0, 0))": "each axis",
    "m.transpose(0)": "give both",
    "m.item()": "needs one element",
    "tile.broadcast_to(m, (8,))": "cannot be broadcast",
    "m[4]": "out of range",
    "m[-5]": "out of range",
    "m[0, 0, 0]": "too many indices",
    "m[2:2]": "selects nothing",
    "tile.float32('one')": "not a valid float32",
    "m[n:]": "known only at run time",
    "m[float32]": "must be an integer",
    "m[True]": "must be an integer",
    "m.extract((0, 2), (4, 4))": "out of range",
    "m.extract((0, 0), (3, 4))": "does not divide",
    "m.insert((0, 0), n)": "cannot insert",
    "tile.cat((int32, int64), 0)": "cannot join",
    "tile.cat((m, m.T), 0)": "cannot join",
    "tile.cat((), 0)": "needs a tuple or a list of tiles",
    "m.sum((1, -1))": "repeated",
    "m.sum(2)": "out of range",
    "m.argmax((0, 1))": "constant integer",
    "n.cumsum()": "out of range",
    "tile.topk(m, 9)": "between 1 and the extent 8",
    "m @ m": "the inner sizes 8 and 4 differ",
    "bool_ @ bool_": "cannot multiply bool_",
    "int8 @ uint8": "no common dtype",
    "tile.mma(m, m.T.astype(tile.float16), m)": "same dtype",
    "tile.mma(m, m.T, m)": "has shape (4, 4)",
    "tile.mma(m, m.T, (m @ m.T).astype(tile.float16))": "must be float32",
    "tile.mma(m, m.T, m @ m.T, use_fast_acc=True)": "only for float8",
    "tile.random_normal(0.5, int32)": "seed must be an integer",
}

VALUE_ERRORS = {
    "int8 + 300": "300 is out of range for int8",
    "uint32 == -1": "out of range",
    "int32 & 0x1FFFFFFFF": "out of range",
    "bool_ + 2**64": "does not fit in 64 bits",
    "tile.int8(100) + 100": "overflows int8",
    "tile.uint8(1) - 2": "overflows uint8",
    "-tile.int8(-128)": "overflows int8",
    "abs(tile.int8(-128))": "overflows int8",
    "tile.int8(-128) // -1": "overflows int8",
    "tile.int32(1) // 0": "division by zero",
    "tile.truediv(1.0, 0.0)": "division by zero",
    "tile.int32(1) << 32": "shift count",
    "tile.bitwise_lshift(1, 10**9)": "shift count",
    "tile.pow(3, 10**9)": "out of range",
    "tile.pow(-1, 0.5)": "outside the domain",
    "tile.sqrt(-1.0)": "outside the domain",
    "tile.log(tile.float32(0))": "outside the domain",
    "tile.int32(math.nan)": "out of range",
    "tile.int8(tile.float32(200))": "out of range",
}


@pytest.mark.parametrize("expression", TYPE_ERRORS | VALUE_ERRORS)
def test_refusal(expression):
    error = tile.TileTypeError if expression in TYPE_ERRORS else tile.TileValueError
    with pytest.raises(error, match=re.escape((TYPE_ERRORS | VALUE_ERRORS)[expression])):
        result_of(expression)


def test_the_host_cannot_call_operations():
    with pytest.raises(RuntimeError, match="only inside a kernel"):
        tile.add(1, 2)
    with pytest.raises(TypeError, match="only inside a kernel"):
        tile.float32(1)


def test_cdiv_on_the_host_never_overflows():
    assert [tile.cdiv(7, 2), tile.cdiv(-7, 2), tile.cdiv(7, -2), tile.cdiv(8, 2)] == [4, -3, -3, 4]
    assert tile.cdiv(np.int32(2**31 - 1), 128) == 2**24
    assert tile.cdiv(np.uint8([255, 6]), np.uint8([2, 3])).tolist() == [128, 2]


def test_dtypes_have_names_and_widths():
    assert [(str(each), each.bitwidth) for each in (tile.int8, tile.float4_e2m1fn)] == [
        ("int8", 8),
        ("float4_e2m1fn", 4),
    ]


def test_foreign_dtypes():
    assert find_dtype(np.bool_) is tile.bool_
    assert find_dtype(np.dtype(np.longlong)) is tile.int64
    assert find_dtype(ml_dtypes.bfloat16) is tile.bfloat16
    for other in (float, "float32", np.floating, np.complex64, np.dtype(">f4"), None):
        assert find_dtype(other) is None


def test_bfloat16_constants_do_not_load_ml_dtypes():
    script = (
        "import sys, tile\n"
        "from tile.ir.builder import appending_to\n"
        "with appending_to([]):\n"
        "    tile.maximum(tile.zeros(4, tile.bfloat16) * 0.1, -float('inf'))\n"
        "print('ml_dtypes' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
