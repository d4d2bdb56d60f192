"""The two tools that passes are made of: rewriting ops in place, and copying them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence

from tile.ir.builder import append, appending_to
from tile.ir.core import Function, Op, OpT, Region, Value

Rule = Callable[[Op], Sequence[Value] | None]


def rewrite(region: Region, rule: Rule, replaced: dict[Value, Value] | None = None) -> None:
    """Offer each op to `rule`, in program order and inner ops first.

    The rule may emit ops, which go before the one offered. It returns None to keep that op, or
    the values that replace its results. Operands are up to date by the time it sees them.
    """
    replaced = {} if replaced is None else replaced

    def current(value: Value) -> Value:
        return replaced.get(value, value)

    original, region.ops = region.ops, []
    with appending_to(region.ops) as cursor:
        for op in original:
            op.map_operands(current)
            for inner in op.regions:
                rewrite(inner, rule, replaced)
            cursor.loc = op.loc
            replacements = rule(op)
            if replacements is None:
                region.ops.append(op)
            else:
                replaced.update(zip(op.results, replacements, strict=True))
    region.yields = tuple(map(current, region.yields))


def clone(op: OpT, copies: dict[Value, Value]) -> OpT:
    """A deep copy of `op` that uses `copies` for its operands, and adds its own values to it."""
    twin = copy.copy(op)
    twin.map_operands(lambda value: copies.get(value, value))
    twin.map_regions(lambda region: clone_region(region, copies))
    twin.results = tuple(Value(result.type, twin, result.name) for result in op.results)
    copies.update(zip(op.results, twin.results, strict=True))
    return twin


def append_clones(ops: Iterable[Op], copies: dict[Value, Value]) -> None:
    for op in ops:
        append(clone(op, copies))


def applied_to(op: OpT, operands: Sequence[Value]) -> OpT:
    """An op like this one, which has no regions, on operands that may have other types."""
    twin, remaining = copy.copy(op), iter(operands)
    twin.map_operands(lambda _: next(remaining))
    twin.results = tuple(Value(type, twin) for type in twin.result_types())
    return twin


def clone_region(region: Region, copies: dict[Value, Value]) -> Region:
    arguments = tuple(Value(each.type, name=each.name) for each in region.arguments)
    copies.update(zip(region.arguments, arguments, strict=True))
    ops = [clone(op, copies) for op in region.ops]
    return Region(arguments, ops, tuple(copies.get(value, value) for value in region.yields))


def clone_function(function: Function) -> Function:
    return Function(function.name, clone_region(function.body, {}))
