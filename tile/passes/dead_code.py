"""Removing what cannot affect a kernel's result."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import compress

from tile.ir.core import Function, Op, Region, Value, Values
from tile.ops.control import Control, Loop
from tile.ops.reductions import Fold


def remove_dead_code(function: Function) -> None:
    """Drop the ops, and the results of branches, loops and folds, that nothing needs."""
    effects = (op for op in function.body.walk() if op.must_stay())
    _sweep(function.body, needed_by(function, effects))


def needed_by(function: Function, roots: Iterable[Op | Value]) -> set[Op | Value]:
    """The ops and values that `roots` depend on, for their operands or for whether they run."""
    needs: dict[Op | Value, list[Op | Value]] = {}
    pending = list(roots)

    def record(region: Region, owners: list[Op | Value]) -> None:
        for op in region.ops:
            inputs, regions = op.operands, op.regions
            for result in op.results:
                needs[result] = [op]
            for inner in regions:
                inputs += inner.yields
            if isinstance(op, Control):
                merged: set[Value] = set()
                for holders, sources in op.merges():
                    merged.update(sources)
                    needs.update({holder: [op, *holders, *sources] for holder in holders})
                inputs = [*op.steering(), *(value for value in inputs if value not in merged)]
            elif isinstance(op, Fold):
                inputs = []
                for holders, sources in op.lanes():
                    needs.update({holder: [op, *holders, *sources] for holder in holders})
            needs[op] = [*owners, *inputs]
            for inner in regions:
                record(inner, [op])

    record(function.body, [])
    live: set[Op | Value] = set()
    while pending:
        item = pending.pop()
        if item not in live:
            live.add(item)
            pending += needs.get(item, ())
    return live


def _sweep(region: Region, live: set[Op | Value]) -> None:
    region.ops = [op for op in region.ops if op in live]
    for op in region.ops:
        if isinstance(op, Control):
            _drop_results(op, [result in live for result in op.results])
        elif isinstance(op, Fold):
            _drop_lanes(op, [result in live for result in op.results])
        for inner in op.regions:
            _sweep(inner, live)


def _drop_lanes(op: Fold, is_live: list[bool]) -> None:
    op.results = tuple(compress(op.results, is_live))
    op.tiles = tuple(compress(op.tiles, is_live))
    op.identities = tuple(compress(op.identities, is_live))
    op.combine.arguments = tuple(compress(op.combine.arguments, is_live * 2))
    op.combine.yields = tuple(compress(op.combine.yields, is_live))


def _drop_results(op: Control, is_live: list[bool]) -> None:
    def pruned(values: Values) -> Values:
        """`values`, which end with one for each result, less those of the dead results."""
        keep = [True] * (len(values) - len(is_live)) + is_live
        return tuple(value for value, kept in zip(values, keep, strict=True) if kept)

    op.results = pruned(op.results)
    for region in op.regions:
        region.yields = pruned(region.yields)
    if isinstance(op, Loop):
        op.initial = pruned(op.initial)
        op.body.arguments = pruned(op.body.arguments)
