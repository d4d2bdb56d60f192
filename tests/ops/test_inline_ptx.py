"""`inline_ptx` runs its text on a GPU, and its reference on the CPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tile


def reversed_bits(x):
    result = tile.zeros(x.shape, x.dtype)
    for bit in range(32):
        result = (result << 1) | ((x >> bit) & 1)
    return result


def larger(a, b):
    text = """
        .reg .pred p;  // each instance has its own, and its own labels }
        mov.f32 %0, %1;
        setp.ge.f32 p, %1, %2; /* "$7" */
        @p bra $L_done;
        mov.f32 ${0}, $2;
        $L_done:
    """
    return tile.inline_ptx(text, "=f, f, f", a, b, dtype=tile.float32, reference=tile.maximum)


def test_tiles_scalars_constants_and_folds(device):
    @tile.kernel
    def kernel(x, bits, out, n):
        def reverse(v):
            return tile.inline_ptx(
                "brev.b32 $0, $1;", "=r,r", v, dtype=tile.int32, reference=reversed_bits
            )

        a = tile.load(x, (0, 0), (6, 50))
        rows = tile.broadcast_to(tile.arange(6)[:, None], (6, 50))
        tile.store(bits, (0, 0), reverse(rows) + reverse(n) + reverse(0x80000000))
        tile.store(out, (0, 0), larger(a, 0.5) + tile.reduce(a, 1, larger, -9.0, keepdims=True))

    x = np.random.default_rng(0).integers(-5, 5, (6, 50)).astype(np.float32)
    bits, out = np.zeros((6, 50), np.int32), np.zeros_like(x)
    kernel[1](x, bits, out, 1 << 29)
    expected = np.uint32([0, 4, 2, 6, 1, 5]) << 29
    assert_array_equal(bits.view(np.uint32), np.broadcast_to(expected[:, None] + 5, (6, 50)))
    assert_array_equal(out, np.maximum(x, 0.5) + x.max(1, keepdims=True))


def test_every_kind_of_register_and_several_results(device):
    @tile.kernel
    def kernel(x, halves, wide, flags):
        offset = tile.int64(7)
        doubled, total, is_small = tile.inline_ptx(
            "add.rn.f16 $0, $3, $3; .reg .s64 t; cvt.rzi.s64.f64 t, $4; add.s64 $1, t, 7;"
            "setp.lt.and.f64 $2, $4, 0d4024000000000000, $5;",
            "=h,=&l,=b,h,d,b",
            tile.load(x, 0, 64),
            tile.arange(64, dtype=tile.float64),
            True,
            dtype=(tile.float16, tile.int64, tile.bool_),
            reference=lambda h, d, b: (h + h, d.astype(tile.int64) + offset, (d < 10) & b),
        )
        tile.store(halves, 0, doubled)
        tile.store(wide, 0, total)
        tile.store(flags, 0, is_small)

    x = np.arange(64, dtype=np.float16)
    results = np.zeros_like(x), np.zeros(64, np.int64), np.zeros(64, np.bool_)
    kernel[1](x, *results)
    for result, expected in zip(results, (2 * x, x + 7, x < 10), strict=True):
        assert_array_equal(result, expected)


def test_each_device_runs_its_own_side_even_for_constants(device):
    @tile.kernel
    def kernel(out):
        def other(x):
            return tile.inline_ptx(
                "xor.b32 $0, $1, 1;", "=r,r", x, dtype=tile.int32, reference=lambda x: x
            )

        tile.store(out, 0, tile.take_along_axis(tile.arange(4), other(tile.arange(4))) + other(0))

    out = np.zeros(4, np.int32)
    kernel[1](out)
    assert out.tolist() == ([0, 1, 2, 3] if device.is_host else [2, 1, 4, 3])


def test_the_cpu_refuses_ptx_with_no_reference_before_it_writes():
    @tile.kernel
    def kernel(out):
        tile.store(out, 0, 1)
        tile.store(out, 1, tile.inline_ptx("not.b32 $0, $1;", "=r,r", 5, dtype=tile.int32))

    out = np.zeros(2, np.int32)
    with pytest.raises(tile.TileUnsupportedFeatureError, match="has no `reference`"):
        kernel[1](out)
    assert not out.any()
    assert "not.b32" in kernel.compile(out, arch="sm_80").ptx


def test_the_text_stays_text():
    text = "mov.b32 $0, $1; @__nv_sinf() %p0 %%laneid $$9 !dbg ${0}1\n{ret;}"

    @tile.kernel
    def kernel(out):
        tile.store(out, 0, tile.inline_ptx(text, "=r,r", tile.bid(0), dtype=tile.int32))

    compiled = kernel.compile(np.zeros(1, np.int32), arch="sm_90")
    assert "@__nv_sinf() %p0 %laneid $9 !dbg %r" in compiled.ptx
    assert "__nv_" not in compiled.llvm


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"constraints": "=r,x"}, "'x' in '=r,x' is not a constraint"),
        ({"constraints": '=r,r"(i32 0)'}, "is not a constraint"),
        ({"constraints": "=r,r,r"}, r"must be for 1 result\(s\) and then 1 argument"),
        ({"constraints": "r,=r"}, r"must be for 1 result\(s\)"),
        ({"constraints": "=r,f"}, "operand 1 of the PTX is int32, which does not suit"),
        ({"constraints": 3}, "constraints"),
        ({"dtype": tile.int8}, "no 8-bit registers"),
        ({"dtype": tile.float64}, "Use 'l' or 'd'"),
        ({"dtype": ()}, "at least one argument and one result"),
        ({"text": "mov.b32 $0, $2;"}, r"uses \$2, but its operands are numbered 0 to 1"),
        ({"text": 'ret;", ""()'}, "cannot hold the character '\"'"),
        ({"text": "\\22"}, "cannot hold the character"),
        ({"text": "mov\0"}, "cannot hold the character"),
        ({"text": "} } .entry other() { {"}, "braces in the PTX do not match"),
        ({"text": "{ // }"}, "braces in the PTX do not match"),
        ({"text": "/* open"}, "never closed"),
        ({"text": " " * 70000}, "may have 65536"),
        ({"reference": lambda x: x * 0.5}, "the result of the reference"),
        ({"reference": lambda x: tile.arange(3)}, r"must give 1 tile\(s\) of shape \(8,\)"),
        ({"reference": lambda x: x + tile.bid(0)}, "only compute with its arguments"),
    ],
)
def test_refusals(change, message):
    given = {"text": "mov.b32 $0, $1;", "constraints": "=r,r", "dtype": tile.int32} | change
    text, constraints, dtype, reference = (*given.values(), None)[:4]

    @tile.kernel
    def kernel(out):
        x = tile.load(out, 0, 8)
        tile.inline_ptx(text, constraints, x, dtype=dtype, reference=reference)

    with pytest.raises(tile.TileError, match=message):
        kernel[1](np.zeros(8, np.int32))


def test_a_reference_cannot_capture_a_run_time_value():
    @tile.kernel
    def kernel(out, n):
        tile.inline_ptx("", "=r,r", 1, dtype=tile.int32, reference=lambda x: x + n)

    with pytest.raises(tile.TileTypeError, match="only compute with its arguments"):
        kernel[1](np.zeros(8, np.int32), 5)
