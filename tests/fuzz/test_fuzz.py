"""Random kernels must do the same in native code, on the simulator and on the GPU as interpreted.

    pytest tests/fuzz --device cuda --fuzz 1000 --fuzz-seed 1 -n 16

runs 1000 kernels for each architecture. A failure prints its `Case`, whose `check()` repeats it.
"""

import os
import re
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, assume, given, seed, settings

import tile
from tests.fuzz.cases import Case, View
from tests.fuzz.kernels import cases
from tests.sim.driver import SimulatedDriver
from tile.passes.simplify import simplify
from tile.passes.verifier import verify
from tile.runtime.driver import DriverError
from tile.runtime.drivers import use_driver

KERNELS_PER_SHARD = 64
OPENING_LINES = 2
DEFAULT_KERNELS, DEFAULT_ON_HARDWARE = 24, 12


def pytest_generate_tests(metafunc):
    if "shard" in metafunc.fixturenames:
        numbers = range(metafunc.config.getoption("fuzz") or DEFAULT_KERNELS)
        shards = [numbers[k : k + KERNELS_PER_SHARD] for k in numbers[::KERNELS_PER_SHARD]]
        metafunc.parametrize("shard", shards, ids=lambda shard: f"from{shard.start}")


def fuzz(check, arch, shard, config):
    passed, failed = set(), []

    @seed(f"{config.getoption('fuzz_seed')} {arch} {shard.start}")
    @settings(
        max_examples=len(shard),
        phases=[Phase.generate] + [Phase.shrink] * (not config.getoption("no_shrink")),
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(is_quick=not config.getoption("fuzz")))
    def holds(case):
        assume(case.body not in passed)  # Hypothesis often varies only the arguments
        # It also varies the end of one kernel again and again. A short run does better on new ones.
        opening = tuple(case.body.splitlines()[:OPENING_LINES])
        assume(config.getoption("fuzz") or failed or opening not in passed)
        failed.append(case)
        check(case)
        failed.pop()
        passed.update([case.body, opening])

    holds()


def check_on_card(case):
    """A fault spoils the context, so every later case would fail too and hide the first. The case
    is saved, and a worker of xdist ends, to be replaced by a fresh one."""
    try:
        case.check()
    except DriverError as error:
        text = f"# {os.environ['TILE_ARCH']}: {error}\n{case!r}\n"
        Path(f"fuzz-fault-{os.getpid()}.txt").write_text(text)
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        raise


@pytest.mark.devices("cpu", "sim", "cuda")
def test_devices_agree(device, shard, pytestconfig, monkeypatch):
    monkeypatch.setattr("tile.runtime.binding.facts.has_few_blocks", lambda grid, _: grid[0] < 3)
    if device.kind != "sim" and not pytestconfig.getoption("fuzz"):
        shard = shard[:DEFAULT_ON_HARDWARE]
    # With any seed but 0, some of the simulator's warps run far ahead.
    with device.activate(seed=pytestconfig.getoption("fuzz_seed") + shard.start):
        fuzz(
            check_on_card if device.kind == "cuda" else Case.check, device.arch, shard, pytestconfig
        )


def test_simplifying_changes_nothing_and_blocks_do_not_race(shard, pytestconfig):
    """Every device runs the simplified IR, so their agreement says nothing about it."""

    def check(case):
        with mock.patch("tile.runtime.compiling.translation.optimise", verify), tile.checked():
            expected = case.run()
        with mock.patch(
            "tile.runtime.compiling.translation.optimise", lambda ir: (simplify(ir), verify(ir))
        ):
            case.compare(case.run(), expected)

    fuzz(check, None, shard, pytestconfig)


@pytest.mark.devices("sim", arch="sm_80")
@pytest.mark.parametrize(
    ("old", "new"),
    [(r"add\.rn\.f32", "sub.rn.f32"), (r"(.*st\.global.*)\+0(\].*)", r"\g<0>\n\1+4\2")],
    ids=["a wrong value", "a store beside the view"],
)
def test_a_planted_fault_is_seen(device, old, new):
    view = View("float32", (16,), ((4, 5, 1),), (0,))
    case = Case("    tile.store(a0, 0, tile.load(a0, 0, 1) + scale)\n", (view,))
    case.check()
    faulty = SimulatedDriver(device.arch, edit_ptx=lambda ptx: re.sub(old, new, ptx))
    with use_driver(faulty), pytest.raises(AssertionError, match="the buffer of a0 differs"):
        case.check()
