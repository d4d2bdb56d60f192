"""What TMA loads and stores share: a tensor map and the coordinates of a box."""

from __future__ import annotations

from collections.abc import Sequence

from tile.lowering.emit.context import Context
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed, operand_list
from tile.lowering.program import TensorMapSlot
from tile.ops.memory import Load, Store

_FAR = 1 << 30  # no array with a tensor map is this long


def tile_origin(context: Context, op: Load | Store) -> list[Word]:
    """A tile's offsets in 32 bits. Those that do not fit stay outside the array."""
    return [context.word(offset).clamp(-_FAR, _FAR).to("i32") for offset in op.offsets]


def box_operands(
    context: Context, slot: TensorMapSlot, corner: Sequence[Word], first: int
) -> tuple[str, list[Typed]]:
    """The operand `[map, {x, y, ...}]`, numbered from `first`, and its values."""
    values = [Typed("ptr", context.module.parameter(slot)), *(corner[a].typed for a in slot.axes)]
    return f"[${first}, {operand_list(first + 1, len(corner))}]", values
