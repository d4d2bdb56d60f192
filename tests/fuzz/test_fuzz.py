"""Random kernels must do the same on the simulator and the GPU as on the CPU executor.

    pytest tests/fuzz --device cuda --fuzz 1000 --fuzz-seed 1 -n 16

runs 1000 kernels for each architecture. A failure prints its `Case`, whose `check()` repeats it.
"""

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.fuzz.kernels import cases

KERNELS_PER_SHARD = 64


def pytest_generate_tests(metafunc):
    total = metafunc.config.getoption("fuzz")
    shards = [
        range(total)[start : start + KERNELS_PER_SHARD]
        for start in range(0, total, KERNELS_PER_SHARD)
    ]
    metafunc.parametrize("shard", shards, ids=lambda shard: f"from{shard.start}")


@pytest.mark.devices("sim", "cuda")
def test_random_kernels(device, shard, pytestconfig):
    @seed(f"{pytestconfig.getoption('fuzz_seed')} {device.arch} {shard.start}")
    @settings(
        max_examples=len(shard),
        phases=[Phase.generate] + [Phase.shrink] * (not pytestconfig.getoption("no_shrink")),
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(has_float8=device.arch == "sm_90"))
    def agrees(case):
        case.check()

    agrees()
