"""TMA may overwrite what threads have read only after a proxy fence."""

import re

import numpy as np
import pytest

import tile
from tests.sim.driver import SimulatedDriver
from tests.sim.errors import RaceError
from tests.sim.harness import box_of, initialise, run, wait
from tile.runtime.drivers import use_driver

FENCE = "fence.proxy.async;"
TOUCHES = {
    "ld": "ld.shared.u32 r0, [r8];",
    "ld by every lane": "ld.shared.u32 r0, [s];",
    "ldmatrix": "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {r0, r1, r2, r3}, [r8];",
    "st": "st.shared.u32 [r8], t;",
}


def overwrite(driver, before):
    body = f"""{initialise(("s+1024", 1))} mad.lo.s32 r8, t, 16, s; {before}
        @p0 mbarrier.arrive.expect_tx.shared.b64 _, [s+1024], 1024;
        @p0 cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes
            [s], [m0, {{0}}], [s+1024];
        {wait("s+1024", 0)}"""
    source = np.ones(256, np.float32)
    run(driver, body, source, threads=64, shared=2048, maps=[box_of(source, (256,))])


@pytest.mark.parametrize("touch", TOUCHES.values(), ids=list(TOUCHES))
def test_the_fence_lies_between_the_two_accesses(sim, touch):
    overwrite(sim, f"{touch} {FENCE} bar.sync 0;")
    overwrite(sim, f"{touch} bar.sync 0; {FENCE}")
    for wrong in (f"{touch} bar.sync 0;", f"{FENCE} {touch} bar.sync 0;"):
        with pytest.raises(RaceError, match=r"no fence\.proxy\.async"):
            overwrite(sim, wrong)


@tile.kernel
def multiply(a, b, c, prepare: tile.Constant, rows: tile.Constant[int]):
    total = tile.zeros((rows, 64), tile.float32)
    for k in range(tile.cdiv(a.shape[1], 64)):
        left, right = prepare(tile.load(a, (0, k), (rows, 64)), tile.load(b, (k, 0), (64, 64)))
        total = tile.mma(left, right, total)
    tile.store(c, (0, 0), total)


def as_loaded(a, b):
    return a, b


def narrowed(a, b):
    return a.astype(tile.bfloat16), b.astype(tile.bfloat16)


def left_negated(a, b):
    return -a, b


READ_BY_THREADS = {
    "converted": (np.float32, narrowed, 64, 1),
    "left operand computed": (np.float16, left_negated, 64, -1),
    "mma.sync": (np.float16, as_loaded, 16, 1),
    "multiply-adds": (np.float32, as_loaded, 16, 1),
}


@pytest.mark.parametrize("case", READ_BY_THREADS.values(), ids=list(READ_BY_THREADS))
def test_slots_that_threads_read_are_fenced_before_their_release(case, monkeypatch):
    dtype, prepare, rows, sign = case
    monkeypatch.setenv("TILE_ARCH", "sm_90")
    a, b, c = np.ones((rows, 640), dtype), np.ones((640, 64), dtype), np.zeros((rows, 64), "f4")

    def launch(edit):
        with use_driver(SimulatedDriver("sm_90", 1, edit)), tile.device("cuda"):
            multiply[1](a, b, c, prepare, rows)

    launch(None)
    assert (c == 640 * sign).all()
    with pytest.raises(RaceError, match=r"no fence\.proxy\.async"):
        launch(lambda ptx: re.sub(r"fence\.proxy\.async[^;]*;", "", ptx))


def test_slots_that_only_wgmma_reads_need_no_fence():
    a, c = np.ones((64, 64), np.float16), np.zeros((64, 65), np.float32)[:, :64]
    ptx = multiply.compile(a, a, c, as_loaded, 64, arch="sm_90").ptx
    assert "wgmma" in ptx and "cp.async.bulk.tensor" in ptx
    assert "fence.proxy" not in ptx
