"""With `tile.stream_k`, a launched block finishes a loop that the one before it started."""

import numpy as np
import pytest

import tile
from benchmarks import attention_kernels
from benchmarks.gemm_kernels import product, streamed_matmul
from tests.devices import assemble
from tests.lowering.support import Int, whole, zeros
from tests.sim.driver import SimulatedDriver
from tile.runtime.drivers import use_driver


@tile.kernel
def accumulate(a, b, c, workspace, TM: Int, TN: Int, TK: Int):
    """A block that was done twice, or not at all, would show."""
    tile.stream_k(workspace)
    at = tile.bid(0), tile.bid(1)
    tile.store(c, at, product(a, b, *at, TM, TN, TK) + tile.load(c, at, (TM, TN)))


def launch(kernel, grid, tiles, k, slots):
    """Check the result, and give how many slots of the workspace were used."""
    m, n = (extent * count - 8 for extent, count in zip(tiles, grid, strict=False))
    a, b, c = whole(m, k), whole(k, n), zeros(m, n)
    workspace = np.full((slots, tiles[0] * tiles[1]), np.nan, np.float32)
    kernel[grid](a, b, c, workspace.reshape(-1), *tiles)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))
    return int((~np.isnan(workspace)).all(1).sum())


@pytest.mark.parametrize(
    ("arch", "seed", "grid", "k", "slots", "used"),
    [
        ("sm_90", 1, (5, 1), 64, 4, 3),
        ("sm_90", 2, (5, 2), 48, 4, 3),
        ("sm_80", 1, (7, 1), 64, 4, 3),
        ("sm_90", 0, (5, 1), 64, 3, 0),
        ("sm_90", 0, (3, 1), 32, 4, 0),
        ("sm_90", 0, (5, 1), 16, 4, 0),
    ],
)
def test_each_trip_is_done_once(monkeypatch, arch, seed, grid, k, slots, used):
    """The simulated card holds four of these blocks."""
    monkeypatch.setenv("TILE_ARCH", arch)
    with use_driver(SimulatedDriver(arch, seed=seed)), tile.device("cuda"):
        assert launch(accumulate, grid, (64, 16, 16), k, slots) == used


def test_blocks_that_differ_after_the_loop_are_not_drawn_from_a_counter():
    @tile.kernel
    def twice(a, b, c, workspace):
        tile.stream_k(workspace)
        acc = product(a, b, tile.bid(0), 0, 64, 16, 16)
        if tile.bid(0) != 1:
            tile.store(c, (tile.bid(0), 0), acc.astype(a.dtype) @ tile.load(b, (0, 0), (16, 16)))

    arguments, workspace = (whole(320, 80), whole(80, 16), whole(320, 16)), zeros(1 << 12)
    expected = (arguments[0] @ arguments[1]) @ arguments[1][:16]
    expected[64:128] = arguments[2][64:128]
    with use_driver(SimulatedDriver()), tile.device("cuda"):
        twice[5](*arguments, workspace)
    np.testing.assert_array_equal(arguments[2], expected)
    assert workspace.any()


def test_neighbours_are_streamed_together():
    with use_driver(SimulatedDriver(seed=1)), tile.device("cuda"):
        assert launch(streamed_matmul.replace_hints(multicast=2), (5, 1), (64, 64, 32), 64, 4) == 2


def test_it_is_only_advice(device):
    assert launch(accumulate, (2, 1), (64, 16, 16), 32, 0) == 0


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"multicast": 2}, {"multicast": (2, 2)}], ids=str)
@pytest.mark.parametrize(("grid", "k"), [((14, 11), 1000), ((31, 19), 200)], ids=str)
def test_a_card_gives_the_same_bits(device, options, grid, k):
    m, n, rng = 128 * grid[0], 256 * grid[1], np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(np.float16) for shape in ((m, k), (k, n)))
    results, workspace = np.zeros((2, m, n), np.float32), np.zeros(512 << 15, np.float32)
    for c, room in zip(results, (workspace, workspace[:16]), strict=True):
        streamed_matmul.replace_hints(**options)[grid](a, b, c, room, 128, 256, 64)
    assert workspace.any()
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], a.astype(np.float32) @ b.astype(np.float32), atol=1e-2)


@tile.kernel
def attention(q, k, v, out, workspace, CAUSAL: tile.Constant[bool]):
    tile.stream_k(workspace)
    rows, _ = attention_kernels.attend(q, k, v, 16, CAUSAL, 0, 0.0, 64, 16)
    attention_kernels.store_rows(out, tile.bid(0), rows)


def test_a_loop_may_carry_more_than_sums():
    q, k, out = whole(1, 5, 64, 16), whole(1, 5, 64, 16, seed=1), zeros(1, 5, 64, 16)
    with use_driver(SimulatedDriver()), tile.device("cuda"):
        attention[1, 5](q, k, k, out, workspace := zeros(1 << 13), False)
    scores = np.exp(q.astype(float) @ k.astype(float).mT / 4)
    np.testing.assert_allclose(out, scores / scores.sum(-1, keepdims=True) @ k, atol=2e-3)
    assert workspace.any()


def test_a_decline_gives_its_reason():
    q, a = whole(1, 1, 64, 16), whole(64, 64)
    assert "as far in every block" in attention.compile(q, q, q, q + 1, zeros(64), True).explain()
    c = zeros(64, 64)
    assert (
        "otherwise unused" in streamed_matmul.compile(a, a, c, c.reshape(-1), 64, 64, 64).explain()
    )
    with pytest.raises(tile.TileTypeError, match="an array with one axis"):
        streamed_matmul.compile(a, a, c, zeros(4, 4), 64, 64, 64)


def test_the_products_stay_in_flight():
    a, b, c = np.zeros((3, 512, 512), np.float16)
    compiled = streamed_matmul.replace_hints(multicast=2).compile(a, b, c, zeros(64), 128, 256, 64)
    assembly = assemble(compiled.ptx, "sm_90")
    assert (assembly.spill_bytes, assembly.warnings) == (0, ())
    assert "suspend(" in compiled.schedule and "bulk_store(" in compiled.schedule


def test_advice_in_a_branch_leaves_the_workspace_alone():
    @tile.kernel
    def kernel(a, c, workspace, is_streamed):
        if is_streamed:
            tile.stream_k(workspace)
        acc = tile.zeros((64, 64), tile.float32)
        for k in range(tile.cdiv(a.shape[1], 64)):
            acc += tile.load(a, (tile.bid(0), k), (64, 64)) @ tile.load(a, (k, 0), (64, 64))
        tile.store(c, (tile.bid(0), 0), acc)

    a, c = np.ones((512, 512), np.float16), np.ones((512, 64), np.float32)
    report = kernel.compile(a, c, np.ones(1 << 16, np.float32), False, arch="sm_80").explain()
    assert "it is in a branch or loop" in report and "are streamed" not in report
