"""The kernels of benchmarks/workloads and benchmarks/science are right, at small sizes."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import science, workloads
from benchmarks.workloads.workload import RandomArrays, Widened

WORKLOADS = workloads.WORKLOADS | science.WORKLOADS


def distinct_small_workloads():
    """Cases that differ only in their real sizes are tested once."""
    found = []
    for workload in WORKLOADS.values():
        if (small := replace(workload.small(), name="", plain=None)) not in found:
            found.append(small)
            yield pytest.param(small, id=workload.name)


@pytest.mark.devices(arch="sm_90")
@pytest.mark.parametrize("workload", list(distinct_small_workloads()))
def test_small(device, workload):
    x = workload.operands(RandomArrays())
    workload.complete(np, x)
    expected = workload.reference(np, Widened(np, x))
    assert workload.error(np, x, expected) > workload.tolerance
    for launch in workload.launches(x, **workload.chosen_tiles()):
        launch.run()
    assert workload.error(np, x, expected) <= workload.tolerance


def test_choices_are_among_the_tiles_on_offer():
    for name, workload in WORKLOADS.items():
        assert workload.stored_choices().get("tile") in (None, *workload.tiles), name
