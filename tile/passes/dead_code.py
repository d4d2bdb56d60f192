"""Removing what cannot affect a kernel's result."""

from __future__ import annotations

from tile.ir.core import Function, Op, Region, Value, Values
from tile.ops.control import Control, Loop


def remove_dead_code(function: Function) -> None:
    """Drop the ops, the results of branches and the loop-carried values that nothing needs."""
    _sweep(function.body, _find_live(function))


def _find_live(function: Function) -> set[Op | Value]:
    needs: dict[Op | Value, list[Op | Value]] = {}
    pending: list[Op | Value] = []

    def record(region: Region, owners: list[Op | Value]) -> None:
        for op in region.ops:
            if op.must_stay():
                pending.append(op)
            needs.update({result: [op] for result in op.results})
            inputs = [*op.operands, *(value for inner in op.regions for value in inner.yields)]
            if isinstance(op, Control):
                merged: set[Value] = set()
                for holders, sources in op.merges():
                    merged.update(sources)
                    needs.update({holder: [op, *holders, *sources] for holder in holders})
                inputs = [*op.steering(), *(value for value in inputs if value not in merged)]
            needs[op] = [*owners, *inputs]
            for inner in op.regions:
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
        for inner in op.regions:
            _sweep(inner, live)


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
