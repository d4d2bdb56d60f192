"""Scalar instructions, against Python's own integers and fractions."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.sim.harness import evaluate


def grid(*columns):
    rows = list(itertools.product(*(range(len(column)) for column in columns)))
    return [
        column[list(picks)] for column, picks in zip(columns, zip(*rows, strict=True), strict=True)
    ]


def edge_integers(dtype):
    info = np.iinfo(dtype)
    values = [0, 1, 2, 7, -1, -7, info.max, info.min, info.max // 3, 0x123456789ABCDEF1]
    return np.array([v % 2**info.bits for v in values], f"u{info.bits // 8}").view(dtype)


def wrapped(values, dtype):
    size = np.dtype(dtype).itemsize
    return np.array([v % 256**size for v in values], f"u{size}").view(dtype)


def expect_integers(gpu, code, dtype, reference, *inputs):
    expected = wrapped(map(reference, *(x.tolist() for x in inputs)), dtype)
    np.testing.assert_array_equal(evaluate(gpu, code, dtype, *inputs), expected, code)


@pytest.mark.parametrize("kind", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_arithmetic(gpu, kind):
    bits = int(kind[1:])
    dtype = np.dtype(f"{kind[0].replace('s', 'i')}{bits // 8}")
    a, b = grid(edge_integers(dtype), edge_integers(dtype))
    binary = {"sub": lambda x, y: x - y, "mul.lo": lambda x, y: x * y, "min": min}
    binary["mul.hi"] = lambda x, y: x * y >> bits
    for name, reference in binary.items():
        expect_integers(gpu, f"{name}.{kind} $0, $1, $2", dtype, reference, a, b)
    if bits < 64:
        wide = f"{dtype.kind}{bits // 4}"
        expect_integers(gpu, f"mad.wide.{kind} $0, $1, $2, 5", wide, lambda x, y: x * y + 5, a, b)

    a, b = a[b != 0], b[b != 0]
    expect_integers(gpu, f"div.{kind} $0, $1, $2", dtype, lambda x, y: int(Fraction(x, y)), a, b)
    expect_integers(
        gpu, f"rem.{kind} $0, $1, $2", dtype, lambda x, y: x - int(Fraction(x, y)) * y, a, b
    )

    a, n = grid(edge_integers(dtype), np.uint32([0, 1, bits - 1, bits, bits + 1, 255]))
    expect_integers(gpu, f"shr.{kind} $0, $1, $2", dtype, lambda x, y: x >> y, a, n)
    expect_integers(gpu, f"shl.b{bits} $0, $1, $2", dtype, lambda x, y: x << y, a, n)


def test_carries_chain(gpu):
    a, b = grid(edge_integers(np.uint64), edge_integers(np.uint64))
    for name, reference in {"add": lambda x, y: x + y, "sub": lambda x, y: x - y}.items():
        code = f"""mov.b64 {{r1, r2}}, $1; mov.b64 {{r3, r4}}, $2;
            {name}.cc.u32 r5, r1, r3; {name}c.u32 r6, r2, r4; mov.b64 $0, {{r5, r6}}"""
        expect_integers(gpu, code, np.uint64, reference, a, b)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("popc.b32 $0, $1", 13),
        ("clz.b32 $0, $2", 3),
        ("brev.b32 $0, $2", 0x1E6A2C48),
        ("bfind.u32 $0, $2", 28),
        ("bfind.shiftamt.s32 $0, $1", 1),
        ("bfe.u32 $0, $1, 20, 8", 0x0F),
        ("bfe.s32 $0, $1, 16, 8", 0xFFFFFFF1),
        ("bfe.s32 $0, $1, 28, 8", 0xFFFFFFF8),
        ("bfe.s32 $0, $1, 40, 0", 0),
        ("bfi.b32 $0, $2, $1, 4, 8", 0x80F10787),
        ("prmt.b32 $0, $1, $2, 0x7B40", 0x12FF78A7),
        ("shr.u32 r9, $2, 4; prmt.b32 $0, $1, $2, r9", 0x78563412),
        ("and.b32 r9, $1, 0xFF; prmt.b32 $0, $1, $2, r9", 0xA7A7FF12),
        ("lop3.b32 $0, $1, $2, 0xFFFF, 0xCA", 0x0030FF78),
        ("shf.l.wrap.b32 $0, $1, $2, 40", 0x34567880),
        ("shf.r.clamp.b32 $0, $1, $2, 40", 0x12345678),
        ("add.s16x2 $0, $1, $1", 0x01E20D4E),
        ("mov.b32 r5, 0xFFFF7000; min.s16x2 $0, $2, r5", 0xFFFF5678),
        ("cvt.s32.s8 $0, $1", 0xFFFFFFA7),
        ("cvt.sat.u16.s32 h0, $2; cvt.u32.u16 $0, h0", 0xFFFF),
        ("setp.lt.s32 p0|p1, $1, $2; setp.lo.or.u32 p2, $1, $2, !p1; selp.b32 $0, 4, 9, p2", 4),
    ],
)
def test_bit_operations(gpu, code, expected):
    assert (
        evaluate(gpu, code, np.uint32, np.uint32([0x80F106A7]), np.uint32([0x12345678])) == expected
    )


def rounded(exact, dtype, mode):
    """`exact` rounded to a float type, by integer arithmetic."""
    info = ml_dtypes.finfo(dtype)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    to_integer = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode]
    result = to_integer(exact / step) * step
    if abs(result) <= float(info.max):
        return float(result)
    away = mode in ("rn", "rp" if exact > 0 else "rm")
    return (math.inf if away else float(info.max)) * (1 if exact > 0 else -1)


def hard_floats(dtype):
    info = ml_dtypes.finfo(dtype)
    eps, tiny, half = float(info.eps), float(info.smallest_normal), 2.0 ** -(info.nmant // 2 + 1)
    values = [1 + eps, -1 + eps / 2, eps / 2, -1 / 3, 1 + half, 1 + 2 * half, 3 * tiny, -tiny * eps]
    return np.array([*values, float(info.max), -1.5]).astype(dtype)


FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
MODES = ["rn", "rz", "rm", "rp"]
FORMULAS = {"add": lambda a, b: a + b, "mul": lambda a, b: a * b, "div": lambda a, b: a / b}
FORMULAS["fma"] = lambda a, b, c: a * b + c


def expect_rounded(gpu, code, dtype, mode, formula, *inputs):
    columns = [x.tolist() if x.dtype.kind in "iu" else x.astype(float).tolist() for x in inputs]
    expected = [
        rounded(formula(*map(Fraction, row)), dtype, mode) for row in zip(*columns, strict=True)
    ]
    np.testing.assert_array_equal(evaluate(gpu, code, dtype, *inputs).astype(float), expected, code)


@pytest.mark.parametrize(
    ("kind", "mode"), [("f16", "rn"), ("bf16", "rn"), *itertools.product(("f32", "f64"), MODES)]
)
def test_float_arithmetic_rounds_once(gpu, kind, mode):
    for name in FORMULAS if kind in ("f32", "f64") else ["fma"]:
        inputs = grid(*[hard_floats(FLOATS[kind])] * (3 if name == "fma" else 2))
        code = f"{name}.{mode}.{kind} " + ", ".join(f"${i}" for i in range(len(inputs) + 1))
        expect_rounded(gpu, code, FLOATS[kind], mode, FORMULAS[name], *inputs)


@pytest.mark.parametrize("mode", MODES)
def test_conversions_round_once(gpu, mode):
    integers = np.int64([2**53 + 1, -(2**62) - 2**38 - 1, 2**63 - 1, 2**24 + 1, 65520, -3])
    doubles = np.array([1 + 2.0**-11 + 2.0**-40, -1 - 2.0**-24 - 2.0**-50, 1e300, -1e-42, 3e-8])
    for kind in ("f16", "f32", "f64"):
        expect_rounded(
            gpu, f"cvt.{mode}.{kind}.s64 $0, $1", FLOATS[kind], mode, lambda x: x, integers
        )
    for kind in ("f16", "f32"):
        expect_rounded(
            gpu, f"cvt.{mode}.{kind}.f64 $0, $1", FLOATS[kind], mode, lambda x: x, doubles
        )


NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("code", "dtype", "a", "b", "expected"),
    [
        ("add.rn.f32 $0, $1, $2", "u4", INF, -INF, 0x7FFFFFFF),
        ("add.rm.f32 $0, $1, $2", "u4", 1, -1, 0x80000000),
        ("add.sat.f32 $0, $1, $2", "f4", NAN, 1, 0),
        ("mul.ftz.f32 $0, $1, $2", "u4", -1e-30, 1e-10, 0x80000000),
        ("mul.ftz.f32 $0, $1, $2", "f4", 1 - 2**-24, 2**-126, 0),
        ("mul.ftz.f32 $0, $1, $2", "f4", 1 - 2**-23, 2**-126 + 2**-149, 2**-126),
        ("min.f32 $0, $1, $2", "u4", 0.0, -0.0, 0x80000000),
        ("max.f32 $0, $1, $2", "f4", NAN, -2, -2),
        ("max.NaN.f32 $0, $1, $2", "u4", NAN, -2, 0x7FFFFFFF),
        ("copysign.f32 $0, $1, $2", "f4", -0.0, 3, -3),
        ("sqrt.rp.f32 $0, $1", "u4", 2, 0, 0x3FB504F4),
        ("cvt.f64.f32 d1, $1; sqrt.rz.f64 $0, d1", "u8", 2, 0, 0x3FF6A09E667F3BCC),
        ("setp.ne.f32 p0, $1, $2; selp.u32 $0, 1, 0, p0", "u4", NAN, 1, 0),
        ("setp.ltu.f32 p0, $1, $2; selp.u32 $0, 1, 0, p0", "u4", NAN, 1, 1),
        ("cvt.rni.s32.f32 $0, $1", "i4", 2.5, 0, 2),
        ("cvt.rzi.s32.f32 $0, $1", "i4", 3e9, 0, 2**31 - 1),
        ("cvt.rzi.u32.f32 $0, $1", "u4", -5, 0, 0),
        ("cvt.rzi.s32.f32 $0, $1", "i4", NAN, 0, 0),
        ("cvt.rzi.s64.f32 $0, $1", "i8", NAN, 0, -(2**63)),
        ("cvt.rmi.f32.f32 $0, $1", "f4", -0.5, 0, -1),
        ("cvt.rna.tf32.f32 $0, $1", "f4", 1 + 2**-11, 0, 1 + 2**-10),
        ("cvt.rn.bf16x2.f32 $0, $1, $2", "u4", 1, -2, 0x3F80C000),
        ("cvt.rn.relu.f16x2.f32 $0, $1, $2", "u4", 1e6, -2, 0x7C000000),
        ("cvt.rn.f16x2.f32 r5, $1, $2; mul.f16x2 $0, r5, r5", "u4", 2, -3, 0x44004880),
        ("cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2", "u2", -INF, 17, 0xFE58),
        (
            "cvt.rn.satfinite.e5m2x2.f32 h0, $1, $2; cvt.rn.f16x2.e5m2x2 $0, h0",
            "u4",
            1e9,
            1.3,
            0x7B003D00,
        ),
    ],
)
def test_float_special_cases(gpu, code, dtype, a, b, expected):
    assert evaluate(gpu, code, dtype, np.float32([a]), np.float32([b])) == expected
