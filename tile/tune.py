"""Choosing a kernel's configuration by timing it."""

from tile.runtime.tuning.sampling import Measurement
from tile.runtime.tuning.search import TuningResult, exhaustive_search

__all__ = ["Measurement", "TuningResult", "exhaustive_search"]
