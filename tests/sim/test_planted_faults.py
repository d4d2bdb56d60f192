"""Faults planted in the compiler's own PTX. Each kernel passes first, and then must not."""

import itertools
import re

import numpy as np
import pytest

import tile
from tests.sim.driver import SimulatedDriver
from tests.sim.errors import AccessError, DeadlockError, RaceError, UsageError
from tile.runtime.drivers import use_driver


@tile.kernel
def multiply(a, b, c):
    i, j = tile.bid(0), tile.bid(1)
    total = tile.zeros((128, 128), tile.float32)
    for k in range(tile.cdiv(a.shape[1], 64)):
        total = tile.mma(tile.load(a, (i, k), (128, 64)), tile.load(b, (k, j), (64, 128)), total)
    tile.store(c, (i, j), total.astype(c.dtype))


@tile.kernel
def transpose(x, y):
    i, j = tile.bid(0), tile.bid(1)
    tile.store(y, (j, i), tile.load(x, (i, j), (32, 32)).T)


def check_multiply():
    """Deep enough that every stage is used twice."""
    random = np.random.default_rng(0)
    a, b = (
        random.integers(-1, 2, shape).astype(np.float32) for shape in ((128, 1024), (1024, 128))
    )
    c = np.zeros((128, 128), np.float16)
    multiply[1, 1](a.astype(np.float16), b.astype(np.float16), c)
    np.testing.assert_array_equal(c, a @ b)


def check_transpose():
    x = np.arange(40 * 72, dtype=np.float32).reshape(40, 72)
    y = np.zeros((72, 40), np.float32)
    transpose[2, 3](x, y)
    np.testing.assert_array_equal(y, x.T)


@pytest.fixture(params=[0, 1], ids=["lockstep", "shuffled"])
def simulate(request, monkeypatch):
    def run(check, arch, pattern=None, replacement=""):
        def plant(ptx):
            faulty = re.sub(pattern, replacement, ptx)
            if faulty == ptx:
                pytest.fail(f"the PTX has no match for {pattern}")
            return faulty

        monkeypatch.setenv("TILE_ARCH", arch)
        driver = SimulatedDriver(arch, request.param, plant if pattern else None)
        with use_driver(driver), tile.device("cuda"):
            check()

    return run


ARCHS = ["sm_80", "sm_90"]


@pytest.mark.parametrize(
    ("check", "arch"), list(itertools.product([check_multiply, check_transpose], ARCHS))
)
def test_the_good_kernels_pass(simulate, check, arch):
    simulate(check, arch)


@pytest.mark.parametrize(
    ("check", "arch", "removed", "message"),
    [
        (check_transpose, "sm_80", r"bar\.sync[^;]*;", "no barrier orders them"),
        (check_multiply, "sm_80", r"cp\.async\.wait_group \d;", "cp.async"),
        (check_multiply, "sm_100", r"bar\.sync 0, \d+;", "initiali"),
        (check_multiply, "sm_90", r"bar\.warp\.sync[^;]*;", "no barrier orders them"),
        (check_multiply, "sm_90", r"fence\.proxy\.async[^;]*;", "no fence.proxy.async"),
        (check_multiply, "sm_90", r"wgmma\.wait_group\S* 0;", "before the wait for the wgmma"),
        (check_multiply, "sm_90", r"cp\.async\.bulk\.wait_group[^;]*;", "bulk store"),
    ],
)
def test_a_barrier_or_wait_removed(simulate, check, arch, removed, message):
    with pytest.raises(RaceError, match=message):
        simulate(check, arch, removed)


def test_a_wrong_swizzle(simulate):
    """A's descriptor says 64 bytes, while TMA wrote with 128: the product comes out wrong."""
    descriptor = r"(wgmma\.mma_async\S* \{[^}]*\}, )(%\w+)([^;]*;)"
    changed = rf"{{ .reg .b64 wrong; xor.b64 wrong, \2, {3 << 62:#x}; \1wrong\3 }}"
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        simulate(check_multiply, "sm_90", descriptor, changed)


@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
@pytest.mark.parametrize("role", ["consumer", "producer"])
@pytest.mark.parametrize(
    "parity", [r"xor.b32 wrong, \2, 1", "mov.b32 wrong, 0"], ids=["flipped", "stuck"]
)
def test_a_wrong_mbarrier_phase(simulate, arch, role, parity):
    """In the last wait before the role's work on a stage."""
    work = {"consumer": r"ldmatrix|wgmma\.mma", "producer": r"cp\.async\S*\.shared\S*\.global"}[
        role
    ]
    wait = r"(\w+: mbarrier\.\w+_wait\.parity[^\]]*\], )([%\w]+)"
    pattern = rf"(?s){wait}(?=(?:(?!_wait\.parity).)*?(?:{work}))"
    with pytest.raises((RaceError, DeadlockError, UsageError), match=r"race|deadlock|mbarrier"):
        simulate(check_multiply, arch, pattern, rf".reg .b32 wrong; {parity}; \1wrong")


def test_a_stage_released_before_its_wgmma_has_retired(simulate):
    with pytest.raises(RaceError, match="read by the wgmma"):
        simulate(check_multiply, "sm_90", r"(wgmma\.wait_group\S*) 1;", r"\1 2;")


def test_a_stage_released_before_its_last_ldmatrix(simulate):
    """The last `ldmatrix` before the release is repeated after it."""
    pattern = r"(?s)(ldmatrix[^;]*;)((?:(?!ldmatrix).)*?mbarrier\.arrive\.shared[^;]*;)"
    with pytest.raises(RaceError, match="ldmatrix"):
        simulate(check_multiply, "sm_100", pattern, r"\1\2\1")


@pytest.mark.parametrize("access", ["ld", "st"])
def test_a_bounds_check_removed(simulate, access):
    with pytest.raises(AccessError, match="out of bounds"):
        simulate(check_transpose, "sm_90", rf"@!?%?\w+ ({access}\.global)", r"\1")
