"""Timing functions beside each other on the GPU."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tile.interop.libraries import all_on_stream, current_streams
from tile.interop.streams import stream_handle
from tile.interop.tracing import untraced
from tile.interop.view import ArrayView
from tile.runtime.gpu import Gpu, current_gpu
from tile.runtime.launch.ordering import choose_stream

Work = Callable[[], Any]

GRAPH_SECONDS = 2e-3  # a graph this long hides the gaps between replays
MAX_GRAPH_CALLS = 256


@dataclass(frozen=True)
class Timing:
    """The seconds that one call takes. `float(timing)` is `timing.seconds`."""

    name: str
    samples: tuple[float, ...]
    includes_host: bool  # it could not be captured in a graph

    @property
    def seconds(self) -> float:
        return float(np.median(self.samples))

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        low, high = np.quantile(self.samples, [0.25, 0.75])
        return float(high - low) / self.seconds if self.seconds else 0.0

    def __float__(self) -> float:
        return self.seconds

    def __repr__(self) -> str:
        host = ", with host time" if self.includes_host else ""
        return f"<{self.name}: {self.seconds * 1e6:.2f} us, spread {self.spread:.1%}{host}>"


class Clock:
    """Times work on a stream of a GPU, or on the host if there is none."""

    def __init__(self, gpu: Gpu | None, stream: int = 0) -> None:
        self.gpu, self.stream = gpu, stream

    def time(self, work: Work) -> float:
        if self.gpu:
            with self.gpu.active():
                return self.gpu.driver.time(work, self.stream)
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def flush_cache(self) -> None:
        if self.gpu:
            with self.gpu.active():
                self.gpu.driver.flush_cache(self.stream)

    def capture(self, work: Work) -> Work | None:
        """A replay of the GPU's part of `work`, unless it needs the host."""
        if not self.gpu:
            return None
        try:
            with self.gpu.active():
                return self.gpu.driver.capture(work, self.stream)
        except RuntimeError:
            return None


def clock_for(gpu: Gpu | None, views: Sequence[ArrayView], stream: Any) -> Clock:
    """A clock on the stream that a launch on `views` takes, if it is given `stream`."""
    if gpu is None:
        return Clock(None)
    return Clock(gpu, choose_stream(gpu, views) if stream is None else stream_handle(stream))


@contextmanager
def private_clock(gpu: Gpu | None) -> Iterator[Clock]:
    """A clock on a stream of its own, which is current in every library."""
    if gpu is None:
        yield Clock(None)
        return
    with gpu.active():
        for stream in current_streams(gpu.ordinal):
            gpu.driver.wait(stream)
        with all_on_stream(gpu.timing_stream, gpu.ordinal):
            yield Clock(gpu, gpu.timing_stream)
        gpu.driver.wait(gpu.timing_stream)


def _repeated(calls: Sequence[Work], times: int) -> Work:
    def work() -> None:
        for _ in range(times):
            for call in calls:
                call()

    return work


class _Contender:
    def __init__(self, calls: Sequence[Work], clock: Clock, sample_seconds: float) -> None:
        if not calls or not all(map(callable, calls)):
            raise TypeError("benchmark takes functions of no arguments, or lists of them")
        self.name = getattr(calls[0], "__name__", None) or repr(calls[0])
        self.samples: list[float] = []
        batch, batch_calls = _repeated(calls, 1), len(calls)
        batch()  # compiles, and lets libraries make their workspaces
        graph = clock.capture(batch)
        if graph:
            graph()
            passes = math.ceil(GRAPH_SECONDS / max(clock.time(graph), 1e-6))
            passes = max(1, min(passes, MAX_GRAPH_CALLS // len(calls)))
            if passes > 1 and (longer := clock.capture(_repeated(calls, passes))):
                graph, batch_calls = longer, passes * len(calls)
                graph()
            batch = graph
        batches = max(1, round(sample_seconds / max(clock.time(batch), 1e-6)))
        self.includes_host = graph is None
        self.settle = _repeated([batch], 2 * batches // 3)
        self.work, self.calls = _repeated([batch], batches), batches * batch_calls


@untraced
def benchmark(
    *functions: Work | Sequence[Work], seconds: float = 0.6, rounds: int = 7
) -> list[Timing]:
    """Time functions of no arguments beside each other, for about `seconds` each.

    Each is captured in a CUDA graph and replayed, so host time is left out. A card at its power
    limit passes its clocks from one contender to the next, so each of the rounds takes them in a
    new order and lets each settle before it is timed. For a cold cache, give a list of functions
    that do the same work on different operands.
    """
    if seconds <= 0 or rounds < 1:
        raise ValueError(f"seconds and rounds must be positive, not {seconds} and {rounds}")
    with private_clock(current_gpu()) as clock:
        contenders = [
            _Contender(
                each if isinstance(each, Sequence) else [each], clock, 0.6 * seconds / rounds
            )
            for each in functions
        ]
        shuffler = np.random.default_rng(0)
        for _ in range(rounds):
            for index in shuffler.permutation(len(contenders)):
                contender = contenders[index]
                contender.settle()
                contender.samples.append(clock.time(contender.work) / contender.calls)
    return [Timing(each.name, tuple(each.samples), each.includes_host) for each in contenders]
