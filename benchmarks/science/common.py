"""What the scientific workloads share."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tile
from benchmarks.workloads.workload import Workload


@dataclass(frozen=True)
class Science(Workload):
    dtype: str = "float32"

    unit = "GB/s"
    choices_file = Path(__file__).with_name("choices.json")

    @property
    def tolerance(self):
        return 1e-12 if self.dtype in ("float64", "complex128") else 2e-5

    @property
    def needs_cold_cache(self):
        return self.unit == "GB/s"

    @property
    def itemsize(self):
        return np.dtype(self.dtype).itemsize


def as_records(array, struct):
    """Each row along the last axis as one record. PyTorch has no records of its own."""
    rows = array.reshape(*array.shape[:-2], -1)
    return (rows if isinstance(rows, np.ndarray) else tile.asarray(rows)).view(struct.dtype)


def grid_over(shape, extents):
    return tuple(map(tile.cdiv, shape, extents))


def some_of(count, most=256):
    """Places spread over an axis, for results that are too dear to check everywhere."""
    return slice(None, None, count // most | 1)
