"""Tells the user where shared memory went, and which work is repeated."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from tile.errors import TileUnsupportedFeatureError
from tile.ir.core import Function, Op, Value
from tile.ir.types import TileType
from tile.lowering.layouts.registers import Layout, blocked
from tile.lowering.notes import SMALLER_TILES, Notes
from tile.lowering.ops.rings import Copy, CopyTile, WriteSlot
from tile.lowering.ops.shared import ToShared, shape_of, shared_layout
from tile.lowering.program import Demands
from tile.lowering.schedule.plan import Plan
from tile.lowering.target import Target

_MOST_LISTED = 8


def _ops(plan: Plan) -> Iterator[Op]:
    return (op for role in plan.roles for op in role.function.body.walk())


def _largest(op: Op) -> Value | None:
    tiles = (x for x in (*op.operands, *op.results) if isinstance(x.type, TileType))
    return max(tiles, key=lambda x: x.tile_type.size, default=None)


def _smaller_tiles(demands: Demands) -> str:
    """Or whichever options take up the room."""
    names = [
        f"`{name}`" for name in ("stages", "blocks_per_sm") if (getattr(demands, name) or 1) > 1
    ]
    return f"Use smaller tiles, or fewer {' or '.join(names)}." if names else SMALLER_TILES


def report_repeats(op: Op, layout: Layout, notes: Notes) -> None:
    if (times := math.prod(digit.radix for digit in layout.warp if digit.is_copy)) > 1:
        text = f"the result does not divide among all the warps, so its work is done {times} times"
        notes.add(op, text, "Give it more rows, or ask for a number of `warps` that divides it.")


def report_idle_warps(function: Function, warps: int, notes: Notes) -> None:
    """Those that have no share of their own, even in the largest tile."""
    tiles = {op: tile for op in function.body.walk() if (tile := _largest(op))}
    if op := max(tiles, key=lambda op: tiles[op].tile_type.size, default=None):
        report_repeats(op, blocked(tiles[op].shape, warps), notes)


def report_rings(plan: Plan, notes: Notes) -> None:
    for ring in plan.rings:
        stages = "stages" if ring.slots > 1 else "stage"
        notes.add(None, f"{ring}: {ring.slots} {stages} of {ring.slot_bytes} bytes")
    for op in _ops(plan):
        is_overlapped = isinstance(op, CopyTile) and op.when
        if isinstance(op, Copy) and op.ring.in_loop and op.ring.slots == 1 and not is_overlapped:
            text = "it has a single stage, so the next tile is loaded only once this one is used"
            notes.add(op, text, "" if plan.demands.stages else _smaller_tiles(plan.demands))


def shared_memory_refusal(
    plan: Plan, target: Target, need: int, scratch: Mapping[Op, int]
) -> Exception:
    """`scratch` has the bytes that ops have asked for."""
    tiles: dict[str, int] = {}
    for op in _ops(plan):
        place = f"line {op.loc.line}" if op.loc else "the kernel"
        if isinstance(op, Copy | WriteSlot | ToShared):
            tile = op.result if isinstance(op, ToShared) else op.destination
            text = f"{place}: the operand {tile.dtype}{list(shape_of(tile))}"
            tiles[text] = shared_layout(tile).bytes
        elif op in scratch and (moved := _largest(op)):
            tiles[f"{place}: {moved.type}, whose elements move between threads"] = scratch[op]
    largest = sorted(tiles.items(), key=lambda item: -item[1])[:_MOST_LISTED]
    listed = "".join(f"\n  {text}, {size} bytes" for text, size in largest)
    blocks = plan.demands.blocks_per_sm or 1
    demands = [
        f"{name}={n}" for name in ("stages", "blocks_per_sm") if (n := getattr(plan.demands, name))
    ]
    return TileUnsupportedFeatureError(
        f"kernel `{plan.roles[0].function.name}` needs {need} bytes of shared memory"
        f"{' with ' if demands else ''}{' and '.join(demands)}, and {target.name} "
        f"has {target.shared_bytes_of(blocks)}{' for each block' if blocks > 1 else ''}{listed}",
        hint=_smaller_tiles(plan.demands),
    )
