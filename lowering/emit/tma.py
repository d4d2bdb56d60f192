"""What TMA loads and stores share: a tensor map and the coordinates of a box."""

from __future__ import annotations

from collections.abc import Sequence

from tile.lowering.emit.addresses import narrow_offset
from tile.lowering.emit.context import Context
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed, operand_list
from tile.lowering.program import TensorMapSlot
from tile.ops.memory import Load, Store


def tile_origin(context: Context, op: Load | Store) -> list[Word]:
    return [narrow_offset(context.word(offset)) for offset in op.offsets]


def box_operands(
    context: Context, slot: TensorMapSlot, corner: Sequence[Word], first: int
) -> tuple[str, list[Typed]]:
    """The operand `[map, {x, y, ...}]`, numbered from `first`, and its values."""
    values = [Typed("ptr", context.module.parameter(slot)), *(corner[a].typed for a in slot.axes)]
    return f"[${first}, {operand_list(first + 1, len(corner))}]", values
