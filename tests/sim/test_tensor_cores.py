"""Matrix instructions, against fragments laid out element by element as the PTX ISA gives them."""

import ml_dtypes
import numpy as np
import pytest

from tests.sim.errors import RaceError, UsageError
from tests.sim.harness import edited, fetch, names, put, run

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f32": np.float32}
TYPES |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
TYPES |= {"s8": np.int8, "s32": np.int32, "f64": np.float64}


def matrices(m, n, k):
    random = np.random.default_rng(0)
    return [random.integers(-4, 5, shape) for shape in ((m, k), (k, n), (m, n))]


def fragment(matrix, kind, run_length=None, height=16):
    """[thread, element] of a matrix whose rows are dealt to the warps, `height` to each."""
    run_length = run_length or max(1, 4 // np.dtype(TYPES[kind]).itemsize)
    height = min(height, len(matrix))
    thread, i = np.ogrid[: len(matrix) // height * 32, : height * matrix.shape[1] // 32]
    across, down = np.divmod(i // run_length, height // 8)
    row = thread // 32 * height + down * 8 + thread % 32 // 4
    return matrix[row, (across * 4 + thread % 4) * run_length + i % run_length].astype(TYPES[kind])


@pytest.mark.parametrize(
    ("m", "k", "kind", "total"),
    [
        (16, 16, "f16", "f32"),
        (16, 16, "f16", "f16"),
        (16, 16, "bf16", "f32"),
        (16, 8, "tf32", "f32"),
        (16, 32, "s8", "s32"),
        (16, 32, "e4m3", "f32"),
        (8, 4, "f64", "f64"),
        (16, 16, "f64", "f64"),
    ],
)
def test_mma(gpu, m, k, kind, total):
    a, b, c = matrices(m, 8, k)
    arrays = [fragment(a, kind), fragment(b.T, kind), fragment(c, total, 2)]
    letter, size = ("d", 8) if kind == "f64" else ("r", 4)
    spans = [(8 * i, array[0].nbytes // size, letter) for i, array in enumerate(arrays)]
    operands = ", ".join(names(*spans[i]) for i in (2, 0, 1, 2))
    body = "".join(fetch(i, *span) for i, span in enumerate(spans))
    body += f"mma.sync.aligned.m{m}n8k{k}.row.col.{total}.{kind}.{kind}.{total} {operands};"
    run(gpu, body + put(2, *spans[2]), *arrays)
    np.testing.assert_array_equal(arrays[2], fragment(a @ b + c, total, 2))


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_ldmatrix_and_stmatrix(gpu, count, transposed):
    data = np.arange(256, dtype=np.float16).reshape(4, 8, 8)
    loaded, stored = np.zeros((32, count, 2), np.float16), np.zeros_like(data)
    form = f"sync.aligned.m8n8.x{count}{transposed}.shared.b16"
    body = f"""{fetch(0, 0, 4)} mad.lo.s32 r8, t, 16, s; st.shared.v4.b32 [r8], {names(0, 4)};
        bar.warp.sync -1; ldmatrix.{form} {names(4, count)}, [r8]; {put(1, 4, count)}
        stmatrix.{form} [r8+512], {names(4, count)}; bar.warp.sync -1;
        ld.shared.v4.b32 {names(0, 4)}, [r8+512]; {put(2, 0, 4)}"""
    run(gpu, body, data, loaded, stored)
    for i in range(count):
        np.testing.assert_array_equal(
            loaded[:, i], fragment(data[i].T if transposed else data[i], "f16")
        )
    np.testing.assert_array_equal(stored[:count], data[:count])


def shared_image(matrix, kind, span, transposed):
    """8 KiB that hold [row, k], and the descriptor's bits without the start address."""
    items = np.ascontiguousarray(matrix.T if transposed else matrix).astype(TYPES[kind])
    line, byte = np.indices(items.view(np.uint8).shape)
    down = 8 * span  # from eight lines to the next eight
    across = len(items) * span  # from one span of a line to the next
    offsets = line * span + byte // span * across + byte % span
    image = np.zeros(8192, np.uint8)
    image[offsets ^ (offsets // 128 % (span // 16) * 16)] = items.view(np.uint8)
    leading, stride = (down, across) if transposed and span == 16 else (across, down)
    mode = {16: 0, 128: 1, 64: 2, 32: 3}[span]
    return image, mode << 62 | stride >> 4 << 32 | leading >> 4 << 16


FENCE, WAIT = "wgmma.fence.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"


def run_wgmma(driver, kind="bf16", total="f32", span=128, a_from="K", b_from="K", edit=str):
    """A comes from "registers", or like B from shared memory that is "K"- or "MN"-major."""
    k = 32 // np.dtype(TYPES[kind]).itemsize
    n = 64 if (span, b_from) == (128, "K") else 128  # as much as fits in 8 KiB
    a, b, c = matrices(64, n, k)
    a_image, a_bits = shared_image(a, kind, span, a_from == "MN")
    b_image, b_bits = shared_image(b.T, kind, span, b_from == "MN")
    accumulator = fragment(c, total, 2)
    count = accumulator[0].nbytes // 4
    options = [] if kind == "s8" else [1, 1]
    if k == 16:
        options += [int(source == "MN") for source in (a_from, b_from) if source != "registers"]
    a_operand = names(80, 4) if a_from == "registers" else "d0"
    body = f"""{fetch(0, 100, 32)} mad.lo.s32 r90, t, 128, s;
        {"".join(f"st.shared.v4.b32 [r90+{16 * i}], {names(100 + 4 * i, 4)};" for i in range(8))}
        fence.proxy.async; bar.sync 0;
        shr.u32 r91, s, 4; cvt.u64.u32 d0, r91; add.s64 d1, d0, 512;
        or.b64 d0, d0, {a_bits:#x}; or.b64 d1, d1, {b_bits:#x};
        {fetch(1, 80, 4)} {fetch(2, 0, count)} {FENCE}
        wgmma.mma_async.sync.aligned.m64n{n}k{k}.{total}.{kind}.{kind} {names(0, count)},
            {a_operand}, d1, {", ".join(map(str, [1, *options]))};
        wgmma.commit_group.sync.aligned; {WAIT} {put(2, 0, count)}"""
    image = np.concatenate([a_image, b_image])
    run(driver, edit(body), image, fragment(a, kind), accumulator, threads=128, shared=16384)
    np.testing.assert_array_equal(accumulator, fragment(a @ b + c, total, 2))


@pytest.mark.parametrize("span", [16, 32, 64, 128])
@pytest.mark.parametrize(("a_from", "b_from"), [("K", "MN"), ("MN", "K"), ("registers", "K")])
def test_wgmma_layouts(gpu, span, a_from, b_from):
    run_wgmma(gpu, span=span, a_from=a_from, b_from=b_from)


@pytest.mark.parametrize(
    ("kind", "total"), [("f16", "f16"), ("tf32", "f32"), ("e5m2", "f32"), ("s8", "s32")]
)
@pytest.mark.parametrize("a_from", ["K", "registers"])
def test_wgmma_types(gpu, kind, total, a_from):
    run_wgmma(gpu, kind, total, 64, a_from)


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        (WAIT, "", RaceError, "reads r0 before the wait"),
        (WAIT, WAIT.replace("0", "1"), RaceError, "reads r0 before the wait"),
        ("wgmma.commit_group.sync.aligned;", "", RaceError, "reads r0 before the wait"),
        (WAIT, "mov.b32 r95, r3; add.f32 r96, r95, r95;" + WAIT, RaceError, "reads r95 before"),
        (WAIT, "mov.b32 r81, 0;" + WAIT, RaceError, "writes r81 before the wait"),
        (WAIT, "st.shared.b32 [s+8192], 0;" + WAIT, RaceError, "read by the wgmma of warpgroup 0"),
        ("fence.proxy.async;", "", RaceError, "no fence.proxy.async"),
        ("bar.sync 0;", "", RaceError, "no barrier"),
        (FENCE, "", UsageError, "before any wgmma.fence"),
    ],
)
def test_wgmma_must_be_fenced_and_waited_for(sim, old, new, error, message):
    with pytest.raises(error, match=message):
        run_wgmma(sim, a_from="registers", edit=lambda body: edited(body, old, new))
