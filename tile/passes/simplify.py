"""The passes that both devices run on a kernel before anything else."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tile.errors import Location
from tile.ir.core import Function, Op, Region, Value
from tile.ops.control import For, If, Loop
from tile.ops.creation import Literal
from tile.ops.memory import Access
from tile.passes.accumulators import fold_accumulators
from tile.passes.dead_code import remove_dead_code
from tile.passes.fusion import fuse
from tile.passes.identities import simpler


def optimise(function: Function) -> None:
    """Simplify, and make the rewrites that may change rounding."""
    simplify(function)
    if fold_accumulators(function) | fuse(function):
        simplify(function)


def simplify(function: Function) -> None:
    """Fold constants, apply identities, share equal computations and remove dead code.

    No result changes, and no op leaves its region, unless that region runs exactly once.
    """
    _Simplifier().region(function.body)
    remove_dead_code(function)


class _Simplifier:
    def __init__(self) -> None:
        self.replaced: dict[Value, Value] = {}
        self.available: dict[Hashable, Op] = {}  # the pure ops in scope, oldest first
        self.ops: list[Op] = []
        self.loc: Location | None = None

    def current(self, value: Value) -> Value:
        return self.replaced.get(value, value)

    def region(self, region: Region) -> None:
        outer, self.ops, known = self.ops, [], len(self.available)
        region.yields = tuple(self.inline(region))
        region.ops, self.ops = self.ops, outer
        while len(self.available) > known:
            self.available.popitem()

    def inline(self, region: Region, *arguments: Value) -> list[Value]:
        """Add a region's ops to the one being built, and give what it yields."""
        self.replaced.update(zip(region.arguments, arguments, strict=False))
        for op in region.ops:
            op.map_operands(self.current)
            self.loc = op.loc
            results = self.structured(op) if op.regions else self.plain(op)
            self.replaced.update(zip(op.results, results, strict=True))
        return [self.current(value) for value in region.yields]

    def add(self, op: Op) -> Value:
        op.loc = self.loc
        return self.plain(op)[0]

    def plain(self, op: Op) -> Sequence[Value]:
        if not op.must_stay() and not isinstance(op, Access):
            if value := simpler(op, self.add):
                value.name = value.name or op.result.name
                return [value]
            key = type(op), *op.operands, *op.attributes.values()
            if (twin := self.available.setdefault(key, op)) is not op:
                return twin.results
        self.ops.append(op)
        return op.results

    def structured(self, op: Op) -> Sequence[Value]:
        match op:
            case If(condition=Value(op=Literal(bits=truth))):
                return self.inline(op.then if truth else op.otherwise)
            case For() if (trips := known_trips(op)) is not None and not trips[1:]:
                return self.inline(op.body, op.start, *op.initial) if trips else op.initial

        results = list(op.results)
        if isinstance(op, Loop):
            columns = zip(op.carried, op.initial, map(self.current, op.updated), strict=True)
            for place, (carried, initial, updated) in enumerate(columns):
                if updated in (carried, initial):
                    results[place] = self.replaced[carried] = initial
        for inner in op.regions:
            self.region(inner)
        if isinstance(op, If):
            arms = zip(results, op.then.yields, op.otherwise.yields, strict=True)
            results = [first if first is second else result for result, first, second in arms]
        self.ops.append(op)
        return results


def known_trips(loop: For) -> range | None:
    bounds = [int(each.op.number) for each in loop.steering() if isinstance(each.op, Literal)]
    if len(bounds) < len(loop.steering()):
        return None
    start, stop, step = bounds
    return range(start, stop, step) if step else range(0)
