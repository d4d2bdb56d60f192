"""The ways to run a workload on a GPU: ours and the peers', in each configuration."""

import json
import math
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks import science, workloads
from benchmarks.harness import ROTATED_BYTES, Contender
from benchmarks.peers import peers_of
from benchmarks.workloads.workload import Widened

WORKLOADS = workloads.WORKLOADS | science.WORKLOADS


def poison(tensor):
    return tensor.fill_(math.nan if tensor.is_floating_point() else -1)


class Tensors:
    """Makes operands as `RandomArrays` does, on PyTorch's default device."""

    def __init__(self):
        self.outputs, self.input_bytes = [], 0

    def _counted(self, tensor):
        self.input_bytes += tensor.nbytes
        return tensor

    def output(self, *shape, dtype="bfloat16"):
        self.outputs.append(poison(torch.empty(shape, dtype=getattr(torch, dtype))))
        return self.outputs[-1]

    def normal(self, *shape, dtype="bfloat16", scale=1.0):
        kind = getattr(torch, dtype)
        drawn = torch.empty(shape, dtype=kind if kind.itemsize >= 4 else torch.bfloat16)
        return self._counted(drawn.normal_(std=scale).to(kind))

    def uniform(self, *shape, dtype="float32", low=0.0, high=1.0):
        return self._counted(torch.empty(shape, dtype=getattr(torch, dtype)).uniform_(low, high))

    def integers(self, limit, *shape, dtype="int32"):
        return self._counted(torch.randint(limit, shape, dtype=getattr(torch, dtype)))

    def given(self, values):
        return torch.tensor(np.array(values, np.int32))


@dataclass(frozen=True)
class Entrant:
    """One way to run a workload. It is plain data, so that another process can try it first."""

    workload: str
    who: str  # "tile", "Triton", "CUDA C", or a library's name
    settings: tuple = ()

    @classmethod
    def of(cls, workload, who, config):
        return cls(workload.name, who, tuple(config.items()))

    @property
    def config(self):
        return dict(self.settings)

    def describe(self):
        return " ".join(f"{key}={value}" for key, value in self.settings)

    def __str__(self):
        return f"{self.workload}: {self.who} {self.describe()}"

    def prepare(self, x):
        """A function of no arguments. It writes into `x`, or returns a dict of results."""
        workload = WORKLOADS[self.workload]
        if self.who == "tile":
            launches = workload.launches(x, **self.config)
            return lambda: [launch.run() for launch in launches]
        if self.who == "Triton":
            return partial(peers_of(workload).triton, x, **self.config)
        if self.who == "CUDA C":
            return peers_of(workload).cuda(x, **self.config)
        return next(e for e in peers_of(workload).libraries() if e.name == self.who).prepare(x)


def candidates(workload, who):
    configs = workload.tiles if who == "tile" else peers_of(workload).configs
    return [Entrant.of(workload, who, config) for config in configs]


def chosen(workload, who):
    """The candidate that was quickest when last tuned, or else the first."""
    config, offered = workload.stored_choices().get(who), candidates(workload, who)
    return next((each for each in offered if each.config == config), offered[0])


def is_tuned(workload, who):
    return workload.stored_choices().get(who) == chosen(workload, who).config


def remember(entrant):
    path = WORKLOADS[entrant.workload].choices_file
    stored = json.loads(path.read_text())
    stored.setdefault(entrant.workload, {})[entrant.who] = entrant.config
    lines = [f"  {json.dumps(name)}: {json.dumps(stored[name])}" for name in sorted(stored)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def neighbours(entrant):
    """The same kernel with each extent of its tiles halved, and with each doubled."""
    return [
        Entrant.of(WORKLOADS[entrant.workload], entrant.who, entrant.config | {key: other})
        for key, extent in entrant.settings
        for other in (extent // 2, extent * 2)
        if key.startswith("T") and other
    ]


class Course:
    """A workload's operands, in enough sets to keep the cache cold, and the right results."""

    def __init__(self, workload, device="cuda"):
        self.workload, self.device, self.maker = workload, torch.device(device), Tensors()
        self.first = self._operands(self.maker)

    def _operands(self, maker):
        with self.device:
            return self.workload.operands(maker)

    @cached_property
    def sets(self):
        count = 2
        if self.workload.needs_cold_cache:
            count = max(count, math.ceil(ROTATED_BYTES / self.maker.input_bytes))
        sets = [self.first, *(self._operands(Tensors()) for _ in range(count - 1))]
        with self.device:
            for x in sets:
                self.workload.complete(torch, x)
        return sets

    @cached_property
    def expected(self):
        with self.device:
            return self.workload.reference(torch, Widened(torch, self.sets[0]))

    @cached_property
    def _before(self):
        """Results may be inputs too."""
        names = self.expected.keys() & vars(self.first).keys()
        return {name: getattr(self.first, name).clone() for name in names}

    def error(self, call):
        for name, before in self._before.items():
            getattr(self.first, name).copy_(before)
        for output in self.maker.outputs:
            poison(output)
        returned = call()
        results = vars(self.first) | (returned if isinstance(returned, dict) else {})
        with self.device:
            return self.workload.error(torch, SimpleNamespace(**results), self.expected)

    def contender(self, entrant, name=None, goal=None):
        calls = [entrant.prepare(x) for x in self.sets]
        if (error := self.error(calls[0])) > self.workload.tolerance:
            raise WrongResult(f"its relative error is {error:.2g}")
        return Contender(name or entrant.who, calls, self.workload.amount(), goal)


class WrongResult(AssertionError):
    pass
