"""Choosing a kernel's configuration by timing it."""

from tile.runtime.sampling import Measurement
from tile.runtime.search import TuningResult, exhaustive_search

__all__ = ["Measurement", "TuningResult", "exhaustive_search"]
