"""Timing single launches until their mean is known well enough to choose between them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from tile.runtime.tuning.timing import Clock, Work

Config = TypeVar("Config")

FEWEST_RUNS, MOST_RUNS = 5, 1000


@dataclass(frozen=True, kw_only=True)
class Measurement(Generic[Config]):
    """One configuration's time. The margin is half of a 95% confidence interval."""

    config: Config
    mean_us: float
    num_samples: int
    error_margin_us: float


def measure(
    config: Config, prepare: Callable[[], Work], clock: Clock, *, seconds: float, flush: bool
) -> Measurement[Config]:
    """Time the launch that `prepare` returns, until the margin is 1% or half a microsecond."""
    samples: list[float] = []
    deadline = time.monotonic() + seconds
    while True:
        launch = prepare()
        if flush:  # which also keeps the GPU busy while the host queues the launch
            clock.flush_cache()
        samples.append(1e6 * clock.time(launch))
        count = len(samples)
        if count < FEWEST_RUNS:
            continue
        mean = float(np.mean(samples))
        margin = 1.96 * float(np.std(samples, ddof=1)) / math.sqrt(count)
        if margin <= max(0.01 * mean, 0.5) or count == MOST_RUNS or time.monotonic() > deadline:
            return Measurement(
                config=config, mean_us=mean, num_samples=count, error_margin_us=margin
            )
