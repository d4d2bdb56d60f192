"""Where values from two run-time paths meet."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from tile.dtypes import bool_
from tile.errors import TileTypeError
from tile.frontend.conforming import Common
from tile.frontend.containers import Container
from tile.frontend.scopes import Unusable, here
from tile.frontend.values import (
    Mismatch,
    blank,
    copy_constant,
    have_one_type,
    is_same_constant,
    proxy_for,
    type_of,
    value_of,
)
from tile.ir.builder import append, appending_to
from tile.ir.core import Op, Region, Value
from tile.ir.types import Type
from tile.library.aggregates import split
from tile.library.builtin import Inlinable, Proxy
from tile.library.constants import describe
from tile.library.promotion import Operand, fit, is_operand, promote, shape_of
from tile.library.values import Tile
from tile.ops.control import If
from tile.ops.creation import Literal, literal
from tile.ops.pointwise import apply

ANYTHING: Any = object()  # the value of a variable on a path that never reads it


class Exports:
    """Brings values that were made in a region out of it."""

    def __init__(self, region: Region, export: Callable[[Value], Value]) -> None:
        self.region = region
        self.export = export

    @cached_property
    def local_values(self) -> set[Value]:
        return {*self.region.arguments, *(value for op in self.region.ops for value in op.results)}

    def outside(self, value: Any) -> Any:
        if parts := split(value):
            items = [self.outside(item) for item in parts.items]
            unusable = [item for item in items if isinstance(item, Unusable)]
            if all(new is old for new, old in zip(items, parts.items, strict=True)):
                return value
            return unusable[0] if unusable else parts.rebuild(items)
        if isinstance(value, Inlinable) and value.depends_on(self.region.ops):
            return Unusable(f"is {describe(value)} that cannot leave its branch or loop")
        if not isinstance(value, Proxy) or value.value not in self.local_values:
            return value
        if isinstance(value.value.op, Literal):
            return copy_constant(value)
        return proxy_for(self.export(value.value), value, value)


def adopt(op: Op, results: list[Value]) -> None:
    """Append `op`, with results that were handed out before it could be made."""
    append(op).results = tuple(results)
    for result in results:
        result.op = op


class Branch:
    """An `If` in the making. Fill its arms, `merge` what they compute, then `emit` it."""

    def __init__(self, condition: Value) -> None:
        self.condition = condition
        self.loc = here()
        self.arms = Region(), Region()
        self._results: list[Value] = []
        # By identity, so that two names for one list still are that afterwards.
        self._merged: dict[tuple[int, int], tuple[Any, Any, Any]] = {}
        self._exports = (
            Exports(self.arms[0], lambda value: self._select(value, ANYTHING, value.type)),
            Exports(self.arms[1], lambda value: self._select(ANYTHING, value, value.type)),
        )

    def merge(self, first: Any, second: Any) -> Any:
        """What is `first` after the first arm and `second` after the other. May be `Unusable`."""
        if first is second:
            return first
        if first is ANYTHING or second is ANYTHING:
            arm = int(first is ANYTHING)
            return self._exports[arm].outside((first, second)[arm])
        if unusable := [each for each in (first, second) if isinstance(each, Unusable)]:
            return unusable[0]
        try:
            first, second = self._in_one_type(first, second)
        except Mismatch as mismatch:
            return Unusable(
                f"is {mismatch.first} or {mismatch.second}, depending on the condition on line "
                f"{self.loc.line}",
                "Give it one dtype and shape on every path, or make the condition a constant.",
                (self.condition,) * mismatch.may_unroll,
            )
        return self._merge_alike(first, second)

    def emit(self) -> None:
        op = If(self.condition, *self.arms)
        op.loc = self.loc
        adopt(op, self._results)

    def _in_one_type(self, *values: Any) -> list[Any]:
        if have_one_type(*values):
            return list(values)
        common, converted = Common.of(values), []
        for arm, value in zip(self.arms, values, strict=True):
            with appending_to(arm.ops):
                converted.append(common.convert(value))
        return converted

    def _merge_alike(self, first: Any, second: Any) -> Any:
        if first is second:
            return first
        if (parts := split(first)) and (others := split(second)):
            if (id(first), id(second)) not in self._merged:
                pairs = zip(parts.items, others.items, strict=True)
                merged = parts.rebuild([self._merge_alike(item, other) for item, other in pairs])
                if isinstance(merged, Container):
                    merged = merged.version(merged, second.identities)
                self._merged[id(first), id(second)] = merged, first, second
            return self._merged[id(first), id(second)][0]
        type = type_of(first)
        if type is None:
            return first
        if is_same_constant(first, second):
            return copy_constant(first if isinstance(first, Tile) else second)
        if first is True and second is False:
            return Tile(self.condition)
        if first is False and second is True:
            return Tile(apply("equal", self.condition, literal(False, bool_)))
        return proxy_for(self._select(first, second, type), first, second)

    def _select(self, first: Any, second: Any, type: Type) -> Value:
        for arm, leaf in zip(self.arms, (first, second), strict=True):
            with appending_to(arm.ops):
                arm.yields += (blank(type) if leaf is ANYTHING else value_of(leaf),)
        self._results.append(Value(type))
        return self._results[-1]


def choose(condition: bool | Tile, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """The value of `then() if condition else otherwise()`."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    branch = Branch(condition.value)
    with appending_to(branch.arms[0].ops):
        first = then()
    with appending_to(branch.arms[1].ops):
        second = otherwise()
    result = branch.merge(first, second)
    if isinstance(result, Unusable):
        raise result.error("this")
    branch.emit()
    return result


def short_circuit(first: Tile, holds: Tile, rest: Callable[[], Any], *, is_and: bool) -> Any:
    """`first and rest()` or `first or rest()`, in the dtype that the two promote to."""
    branch = Branch(holds.value)
    goes_on, stops = branch.arms if is_and else reversed(branch.arms)
    with appending_to(goes_on.ops):
        second = rest()
    if not is_operand(second) or shape_of(second) or not (is_and or isinstance(first, Tile)):
        raise TileTypeError(
            f"this is {describe(first)} or {describe(second)}, depending on a run-time value",
            hint="Use it as a condition, or combine masks with `&` and `|`.",
        )
    kept: Operand = not is_and if is_and or first.dtype is bool_ else first
    if isinstance(kept, bool) and isinstance(second, int) and second in (0, 1):
        second = bool(second)
    elif (dtype := promote(kept, second)) is not bool_:
        with appending_to(stops.ops):
            kept = Tile(fit(kept, dtype))
        with appending_to(goes_on.ops):
            second = Tile(fit(second, dtype))
    result = branch.merge(second, kept) if is_and else branch.merge(kept, second)
    branch.emit()
    return result
