"""The faults that random kernels have found, each cut down to its core."""

import numpy as np

import tile
from tests.ops.harness import check


def test_a_clamp_that_becomes_one_instruction(device):
    x = np.int32([-5, 0, 3, 99])
    check({"clip": (lambda x: tile.clip(x, 0, 7), np.int32([0, 0, 3, 7]))}, x)
