"""Times cases in many processes, since compiling takes far longer than timing.

Each process compiles, checks and captures its cases. When all have finished, they take turns.
"""

import math
import multiprocessing
import os
import random
import traceback
from concurrent.futures import ProcessPoolExecutor

import torch
import torch._inductor.config

from benchmarks.harness import ROTATED_BYTES

TOLERANCE = 2e-2  # between two results in bfloat16
MOST_SETS = MOST_PROCESSES = 16
_shared = {}


def _items(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


class Captured:
    """Graphs of each contender: `forward`, and `both` with the backward pass."""

    def __init__(self, case, pool):
        self.case, self.graphs = case, {}
        first = case.make()
        count = min(math.ceil(ROTATED_BYTES / sum(x.nbytes for x in first)), MOST_SETS)
        self.sets = [first, *(case.make() for _ in range(count - 1))]
        ours, peer = list(case.contenders.values())[:2]
        self.pulls = [torch.randn_like(x) for x in self.call(ours, first, False)]
        expected = self.call(peer, first, case.trains)
        for name, function in case.contenders.items():
            try:
                self.add(name, function, expected, pool)
            except RuntimeError:
                if name != "cuDNN":  # which does not take every case
                    raise

    def add(self, name, function, expected, pool):
        trains = self.case.trains
        for x, right in zip(self.call(function, self.sets[0], trains), expected, strict=True):
            error = float((x - right).float().norm() / right.float().norm())
            assert error <= TOLERANCE, f"{name} is wrong: its relative error is {error}"
        for phase in ("forward", "both")[: 1 + trains]:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                for operands in self.sets:
                    self.call(function, operands, phase == "both")
            finally:
                graph.capture_end()
            self.graphs[name, phase] = graph

    def call(self, function, operands, goes_back):
        trains = self.case.trains
        operands = [x.detach().requires_grad_(trains and x.is_floating_point()) for x in operands]
        results = _items(function(*operands))
        leaves = [x for x in operands if x.requires_grad]
        gradients = torch.autograd.grad(results, leaves, self.pulls) if goes_back else ()
        return *(x.detach() for x in results), *gradients

    def seconds(self, graph, replays):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(math.ceil(replays / 2)):  # the clocks settle
            graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / replays

    def samples(self, seconds, rounds):
        """The seconds of a call, by phase and contender. `backward` is `both` less `forward`."""
        keys, found = list(self.graphs), {"forward": {}, "both": {}}
        share = self.case.patience * seconds / rounds / 1.5
        replays = {key: math.ceil(share / self.seconds(self.graphs[key], 1)) for key in keys}
        for name, phase in keys:
            found[phase][name] = []
        for _ in range(rounds):
            for name, phase in random.sample(keys, len(keys)):
                each = self.seconds(self.graphs[name, phase], replays[name, phase])
                found[phase][name].append(each / len(self.sets))
        found["backward"] = {
            name: [a - b for a, b in zip(both, found["forward"][name], strict=True)]
            for name, both in found["both"].items()
        }
        return found


def _start(*shared):
    _shared.update(zip(("taken", "barrier", "turn"), shared, strict=True))
    torch._inductor.config.compile_threads = 1


def _work(cases, seconds, rounds):
    taken, names, ready, found = _shared["taken"], list(cases), {}, {}
    try:
        torch.cuda.set_stream(torch.cuda.Stream())
        pool = torch.cuda.graph_pool_handle()
        while True:
            with taken.get_lock():
                taken.value = (position := taken.value) + 1
            if position >= len(names):
                break
            try:
                ready[names[position]] = Captured(cases[names[position]](), pool)
            except Exception:
                found[names[position]] = traceback.format_exc()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    finally:
        _shared["barrier"].wait()
    with _shared["turn"]:
        for name, captured in ready.items():
            found[name] = captured.case.goal, captured.samples(seconds, rounds)
    return found


def measure(cases, seconds, rounds):
    """For each case its goal and `Captured.samples`, or else the text of its error."""
    context, count = (
        multiprocessing.get_context("spawn"),
        min(len(cases), os.cpu_count(), MOST_PROCESSES),
    )
    shared = context.Value("i", 0), context.Barrier(count), context.Lock()
    with ProcessPoolExecutor(count, context, _start, shared) as workers:
        parts = [workers.submit(_work, cases, seconds, rounds) for _ in range(count)]
        return {name: each for part in parts for name, each in part.result().items()}
