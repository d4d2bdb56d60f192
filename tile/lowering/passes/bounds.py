"""Reads a mask as bounds on the positions that an access touches, as in `offset + i < length`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tile.dtypes import Kind, int32, int64
from tile.ir.core import Value
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.integers import limits
from tile.lowering.passes.affine import Affine, affine
from tile.ops.creation import Literal, literal
from tile.ops.pointwise import Cast, Elementwise, apply
from tile.ops.views import Broadcast, Permute, Reshape, View

FAR = 1 << 61  # beyond every array, and still safe to subtract from an offset

# For `position ? limit`: whether that bounds the position above, and what makes it half-open.
_COMPARISONS = {
    "less": (True, 0),
    "less_equal": (True, 1),
    "greater": (False, 1),
    "greater_equal": (False, 0),
}

Axes = tuple[int | None, ...]  # for each axis of a part of a mask, the mask's axis; None if short


class Bound(NamedTuple):
    """Along an axis of the array, the access stays below `limit`, or at and above it."""

    axis: int
    limit: Value  # an int64 scalar
    is_upper: bool


def emit_bounds(
    mask: Value, positions: Sequence[Affine], is_short: bool, facts: Facts
) -> list[Bound] | None:
    """Bounds that say just what `mask` does, if there are any.

    `positions` has the index along each axis of the array, which is one value or counts along an
    axis of the mask. The array `is_short` if its extents fit in an int32.
    """
    bounds = []
    for part, axes in _conjuncts(mask, tuple(range(len(mask.shape)))):
        if not part.is_scalar:
            bound = _emit_bound(part, axes, positions, is_short, facts)
            if bound is None:
                return None
            bounds.append(bound)
        elif not (isinstance(part.op, Literal) and part.op.bits):
            bounds.append(
                Bound(0, apply("where", part, literal(FAR, int64), literal(0, int64)), True)
            )
    return bounds


def _conjuncts(mask: Value, axes: Axes) -> Iterator[tuple[Value, Axes]]:
    """The tiles that are all true where `mask` is."""
    pending, seen = [(mask, axes)], set()
    while pending:
        if (part := pending.pop()) in seen:
            continue
        seen.add(part)
        mask, axes = part
        match mask.op:
            case Elementwise(function, inputs) if function.name == "bitwise_and" and mask.shape:
                pending += [(each, axes) for each in reversed(inputs)]
            case View() as view if (inner := _operand_axes(view, axes)) is not None:
                pending.append((view.x, inner))
            case _:
                yield part


def _operand_axes(view: View, axes: Axes) -> Axes | None:
    old, new = view.x.shape, view.result.shape
    match view:
        case Broadcast():
            return axes[: len(old)]
        case Permute():
            return tuple(axes[view.axes.index(axis)] for axis in range(len(old)))
        case Reshape() if [n for n in old if n > 1] == [n for n in new if n > 1]:
            long = iter(axis for axis, extent in zip(axes, new, strict=True) if extent > 1)
            return tuple(next(long) if extent > 1 else None for extent in old)
    return None


def _emit_bound(
    test: Value, axes: Axes, positions: Sequence[Affine], is_short: bool, facts: Facts
) -> Bound | None:
    if not isinstance(test.op, Elementwise) or test.op.function.name not in _COMPARISONS:
        return None
    is_upper, step = _COMPARISONS[test.op.function.name]
    tile, other = test.op.inputs
    counter, limit = affine(tile), affine(other)
    if counter and limit and any(limit.slopes):
        tile, counter, limit, is_upper, step = other, limit, counter, not is_upper, 1 - step
    if not counter or not limit or any(limit.slopes) or [n for n in counter.slopes if n] != [1]:
        return None
    along = counter.slopes.index(1)
    source = axes[along]
    assert source is not None
    axis = next(axis for axis, position in enumerate(positions) if position.slopes[source])
    position = positions[axis]

    end = limit.emit_first()
    bits = min(counter.dtype.bitwidth, position.dtype.bitwidth)
    is_position = _residues(counter, bits) == _residues(position, bits)
    if is_position and (bits == 64 or (is_short and counter.dtype is int32)):
        end = _clamped(end)  # inside the array, the counter is the position itself
    elif counter.dtype is int32 and _cannot_wrap(tile, along, facts):
        end = apply("add", _clamped(position.emit_first()), apply("sub", end, counter.emit_first()))
    else:
        return None
    return Bound(axis, apply("add", end, literal(step, int64)) if step else end, is_upper)


def _clamped(x: Value) -> Value:
    is_narrow = isinstance(x.op, Cast) and x.op.x.dtype is int32
    if is_narrow:
        return x
    return apply("minimum", apply("maximum", x, literal(-FAR, int64)), literal(FAR, int64))


def _cannot_wrap(counter: Value, axis: int, facts: Facts) -> bool:
    known, size = facts[counter], counter.shape[axis]
    is_aligned = min(known.runs[axis].rising, known.runs[axis].start) >= size
    return is_aligned or (known.low, known.high) != limits(counter.dtype)


def _residues(form: Affine, bits: int) -> dict[Value | None, int]:
    """A form's first element modulo 2^bits, as a multiple of each unknown and of one (None)."""
    total: Counter[Value | None] = Counter()
    pending, budget = list(form.terms), 64
    while pending:
        factor, value = pending.pop()
        budget -= 1
        match value.op if budget > 0 else None:
            case Literal() as constant:
                total[None] += factor * int(constant.array)
            case Cast(x) if x.dtype.kind is Kind.SIGNED and x.dtype.bitwidth >= bits:
                pending.append((factor, x))
            case Elementwise(function, (a, b)) if function.name in ("add", "sub"):
                pending += [(factor, a), (factor if function.name == "add" else -factor, b)]
            case Elementwise(function, (x, Value(op=Literal() as n))) | Elementwise(
                function, (Value(op=Literal() as n), x)
            ) if function.name == "mul":
                pending.append((factor * int(n.array), x))
            case _:
                total[value] += factor
    return {value: n % (1 << bits) for value, n in total.items() if n % (1 << bits)}
