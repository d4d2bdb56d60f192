"""Makes each launched block walk many of the user's blocks, in an order that suits the cache.

Blocks are unordered, so this is always legal. A producer then loads the next block's tiles while
the consumers finish the last one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tile.dtypes import int32, uint32
from tile.ir.builder import append, appending_to, emit, new_region
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.types import TileType
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.notes import Notes
from tile.lowering.schedule.ops import BlockLoop, CopyGathered, CopyTile, LaunchRegister
from tile.ops.control import BlockCount, BlockId
from tile.ops.creation import literal
from tile.ops.pointwise import Cast, apply

_AXES = range(3)


def make_persistent(function: Function, notes: Notes) -> None:
    dependences = Dependences(function)
    copies = [op for op in function.body.walk() if isinstance(op, CopyTile | CopyGathered)]
    shared_axes, band = _choose_order(copies, dependences)
    loops = [loop for op in copies for loop in dependences.loops(op)[:1]]
    uneven = sorted(_grid_axes([x for loop in loops for x in loop.steering()], dependences))[:1]
    if band:
        uneven = []
        notes.add(None, f"blocks run in bands of {band} along grid axis {shared_axes[0]}")
    elif uneven:
        notes.add(None, f"trip counts vary along grid axis {uneven[0]}: its two ends are paired")
    work, function.body.ops = function.body.ops, []
    with appending_to(function.body.ops):
        counts = [emit(BlockCount(axis)) for axis in _AXES]
        total = apply("mul", apply("mul", counts[0], counts[1]), counts[2])
        first, step = (emit(LaunchRegister(name)) for name in ("ctaid.x", "nctaid.x"))
        with new_region(TileType(int32)) as body:
            position = body.arguments[0]
            if uneven:
                ids = _decode(_paired(position, total, step), counts, uneven, 0)
                ids[uneven[0]] = _from_both_ends(ids[uneven[0]], counts[uneven[0]])
            else:
                ids = _decode(position, counts, shared_axes, band)
        append(BlockLoop(first, total, step, (), body))
    body.ops += work

    def use_decoded(op: Op) -> Sequence[Value] | None:
        return [ids[op.axis]] if isinstance(op, BlockId) else None

    rewrite(body, use_decoded)


def _grid_axes(values: Sequence[Value], dependences: Dependences) -> set[int]:
    return {
        op.axis
        for op in dependences.needed_for(values, (), ignores_control=True)
        if isinstance(op, BlockId)
    }


def _choose_order(
    copies: Sequence[CopyTile | CopyGathered], dependences: Dependences
) -> tuple[list[int], int]:
    """The grid axes along which blocks load the same tiles, and the height of a band of them.

    With two such axes, the blocks that run together should cover about as many bytes along each.
    """
    axes = {op: _grid_axes(op.operands, dependences) for op in copies}
    traffic = {
        axis: sum(
            math.prod(op.ring.members[op.member].layout.shape) for op in copies if axis in axes[op]
        )
        for axis in _AXES
    }
    shared = [
        axis for axis in _AXES if traffic[axis] and any(axis not in axes[op] for op in copies)
    ]
    if len(shared) < 2:
        return shared, 0
    shared = shared[:2]
    return shared, 16 if traffic[shared[0]] <= traffic[shared[1]] else 8


def _decode(
    position: Value, counts: list[Value], fastest: list[int], band: int
) -> dict[int, Value]:
    """The block ids at a position of the walk. Unsigned division is the cheaper."""
    rest, *extents = (emit(Cast(value, uint32)) for value in (position, *counts))
    ids: dict[int, Value] = {}
    order = fastest + [axis for axis in _AXES if axis not in fastest]
    if band:
        (down, across), order = order[:2], order[2:]
        plane = apply("mul", extents[down], extents[across])
        rest, within = apply("floordiv", rest, plane), apply("mod", rest, plane)
        full_height = apply("minimum", literal(band, uint32), extents[down])
        per_band = apply("mul", full_height, extents[across])
        top = apply("mul", apply("floordiv", within, per_band), full_height)
        height = apply("minimum", apply("sub", extents[down], top), full_height)
        in_band = apply("mod", within, per_band)
        ids[down] = apply("add", top, apply("mod", in_band, height))
        ids[across] = apply("floordiv", in_band, height)
    for axis in order[:-1]:
        rest, ids[axis] = apply("floordiv", rest, extents[axis]), apply("mod", rest, extents[axis])
    ids[order[-1]] = rest
    # The mask changes nothing, but shows the facts pass that an id is not negative.
    positive = literal(2**31 - 1, uint32)
    return {
        axis: emit(Cast(apply("bitwise_and", value, positive), int32))
        for axis, value in ids.items()
    }


def _paired(position: Value, total: Value, resident: Value) -> Value:
    """Reorder the walk so that a launched block takes neighbouring positions, two by two.

    Of each two waves, the first `pairs` blocks have two positions to visit, and the rest one.
    """
    two_waves = apply("add", resident, resident)
    start = apply("sub", position, apply("mod", position, two_waves))
    block = apply("mod", position, resident)
    is_second = apply("floordiv", apply("sub", position, start), resident)
    beyond_first_wave = apply("sub", apply("sub", total, start), resident)
    pairs = apply("maximum", beyond_first_wave, literal(0, int32))
    skipped = apply("add", apply("minimum", block, pairs), is_second)
    return apply("add", apply("add", start, block), skipped)


def _from_both_ends(index: Value, count: Value) -> Value:
    """0, 1, 2, 3, ... become last, first, last but one, second, ...: each two are as much work."""
    one = literal(1, int32)
    half = apply("bitwise_rshift", index, one)
    mirrored = apply("maximum", apply("sub", apply("sub", count, one), half), half)
    return apply("where", apply("equal", apply("bitwise_and", index, one), one), half, mirrored)
