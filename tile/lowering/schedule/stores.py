"""Hands the results of products to TMA, so that a warp can go on to its next tile at once.

Each warp stages boxes of its own, and never waits for another warp. Atomic updates of a whole box
go the same way, if nothing wants the old values.
"""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import bfloat16, float16, float32, int32, uint32
from tile.enums import MemoryOrder, MemoryScope
from tile.ir.builder import append, appending_to
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.uses import use_counts
from tile.lowering.analysis.accesses import is_field, peers_of
from tile.lowering.analysis.assignment import Layouts
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.layouts.digits import Digits, leading, minor_first, span
from tile.lowering.layouts.registers import Layout
from tile.lowering.layouts.shared import SharedLayout, panel_box, panel_swizzle
from tile.lowering.notes import ALIGN_ROWS, SMALLER_TILES, Notes, Obstacle
from tile.lowering.ops.memory import BulkStore
from tile.lowering.ops.rings import Ring
from tile.lowering.passes.gathers import find_box
from tile.lowering.program import Specialisation
from tile.lowering.schedule import tensor_maps
from tile.lowering.schedule.budget import Budget
from tile.lowering.schedule.members import SMALL_BYTES
from tile.lowering.schedule.storer import Storer
from tile.lowering.target import SECTOR_BYTES, Target
from tile.ops.memory import Atomic, Store
from tile.passes.dead_code import remove_dead_code
from tile.passes.identities import uniform_literal

_BUFFER_BYTES = 2048
_INTEGERS = (int32, uint32)
# The dtypes that TMA can combine, by the kind of atomic.
_REDUCIBLE = {
    "add": (float16, bfloat16, float32, *_INTEGERS),
    **dict.fromkeys(("min", "max", "and", "or", "xor"), _INTEGERS),
}
_NO_BOX = Obstacle(
    "it has a mask, or its indices are not a box",
    "Update consecutive rows and columns, and give a neutral value in place of a mask.",
)


def plan_stores(
    function: Function,
    specialisation: Specialisation,
    warps: int,
    teams: int,
    has_spare_warp: bool,
    trip_bytes: int,
    target: Target,
    budget: Budget,
    notes: Notes,
) -> list[Ring]:
    """Give the ring to the storer, if there is to be one. `trip_bytes` deepen the loops' rings."""
    stand_ins = _add_stand_ins(function, notes)
    facts = Facts(function, specialisation)
    layouts, dependences, has_room = Layouts(function, facts, warps), Dependences(function), None
    stores = {
        op: store
        for op in dependences.region
        if type(store := stand_ins.get(op, op)) is Store and store.tile not in layouts.free
    }
    storer = Storer(stores, dependences, facts, target)
    storer.choose(has_spare_warp, budget, notes)
    buffers = 2 * warps * teams
    buffer_bytes = _buffer_bytes(buffers, trip_bytes, budget, target)

    def plan(op: Op) -> Sequence[Value] | None:
        nonlocal has_room
        if not (store := stores.get(op)):
            return None
        name, results = "atomic update" if isinstance(op, Atomic) else "store", len(op.results)
        if op in storer.layouts:
            notes.add(op, f"{name} by TMA, from a warp of its own")
            storer.emit(op)
            return op.operands[-1:] * results  # which nothing uses
        layout = layouts[store.tile]
        minor, itemsize = facts.array(store.array).contiguous_axis, store.tile.dtype.itemsize
        if minor is None or not (staging := _staging(layout, minor, itemsize, buffer_bytes)):
            if tile_bytes(store.tile) > SMALL_BYTES:
                notes.decline(op, f"{name} has no TMA", _why_no_box(store.array, store.tile, minor))
            return None
        obstacle = tensor_maps.obstacle(store, staging, facts, target)
        if not obstacle and has_room is None:
            has_room = budget.offer(buffers * buffer_bytes)
        if not obstacle and not has_room:
            obstacle = Obstacle("shared memory has no room to stage it", SMALLER_TILES)
        if obstacle:
            notes.decline(op, f"{name} has no TMA", obstacle)
            return None
        notes.add(op, f"{name} by TMA")
        kind = op.kind if isinstance(op, Atomic) else None
        tensor_map = tensor_maps.tensor_map(store, staging, facts, kind and store.tile.dtype)
        append(
            BulkStore(
                store.array,
                store.offsets,
                store.tile,
                layout=layout,
                staging=staging,
                buffer_bytes=buffer_bytes,
                tensor_map=tensor_map,
                reduction=kind,
                peers=kind or peers_of(op, dependences),
            )
        )
        return op.operands[-1:] * results

    rewrite(function.body, plan)
    remove_dead_code(function)
    return storer.rings


def _buffer_bytes(buffers: int, trip_bytes: int, budget: Budget, target: Target) -> int:
    """Half as many, if that gives shallow rings another slot."""
    if budget.stages or not trip_bytes:
        return _BUFFER_BYTES
    whole, halved = (
        budget.wanted_slots(True) + (budget.room - buffers * size) // trip_bytes
        for size in (_BUFFER_BYTES, _BUFFER_BYTES // 2)
    )
    return _BUFFER_BYTES // 2 if whole < halved == target.costs.enough_slots else _BUFFER_BYTES


def _why_no_box(array: Value, tile: Value, minor: int | None) -> Obstacle:
    if is_field(array):
        return Obstacle("the array is a field of records")
    if minor is None or tile.shape[minor] == 1:
        return Obstacle("the array has no contiguous axis along the tile", ALIGN_ROWS)
    if tile.shape[minor] * tile.dtype.itemsize < SECTOR_BYTES:
        return Obstacle(
            f"the tile's rows are shorter than {SECTOR_BYTES} bytes", "Make them longer."
        )
    return Obstacle("no warp holds a whole box of it")


def _atomic_obstacle(op: Atomic, is_used: bool) -> Obstacle | None:
    if is_used:
        return Obstacle("its old values are used", "Leave its result unused.")
    if op.array.dtype not in (dtypes := _REDUCIBLE.get(op.kind, ())):
        cure = f"Use one of {', '.join(map(str, dtypes))}." if dtypes else ""
        return Obstacle(f"TMA has no {op.kind} of {op.array.dtype}", cure)
    if op.order is not MemoryOrder.RELAXED or op.scope is MemoryScope.SYS:
        cure = 'Give it `memory_order="RELAXED"` and the default scope. Signal by a scalar atomic.'
        return Obstacle("it orders other accesses, or its scope is the system", cure)
    return None


def _add_stand_ins(function: Function, notes: Notes) -> dict[Op, Store]:
    """For each atomic that TMA might do, the store of the same box. Only its operands are added."""
    uses, dependences, stand_ins = (
        use_counts(function.body),
        Dependences(function),
        dict[Op, Store](),
    )
    for op, region in dependences.region.items():
        if not isinstance(op, Atomic):
            continue
        mask, obstacle = uniform_literal(op.mask), _atomic_obstacle(op, bool(uses[op.result]))
        is_whole = mask is not None and bool(mask.bits and op.mask.shape)
        if not obstacle and is_whole and (box := find_box(op)):
            ops: list[Op] = []
            with appending_to(ops, op.loc):
                stand_ins[op] = Store(op.array, box.emit_offsets(), box.emit_tile(op.inputs[0]))
            region.ops[region.ops.index(op) : region.ops.index(op)] = ops
        elif tile_bytes(op.result) > SMALL_BYTES:
            notes.decline(op, "atomic update has no TMA", obstacle or _NO_BOX)
    return stand_ins


def _staging(layout: Layout, minor: int, itemsize: int, size: int) -> SharedLayout | None:
    """A box that lies in one warp, uses all its lanes and fills whole sectors."""
    held, rank = layout.register + layout.lane, len(layout.shape)
    across = layout.run(minor, held)[: len(panel_box(layout.shape, itemsize, minor)[0])]
    rows: Digits = ()
    for axis in minor_first(rank, minor)[1:]:
        rows += tuple(digit for digit in layout.run(axis, held) if digit.radix == 2)
    rows = leading(rows, size // (span(across) * itemsize))
    if not set(layout.lane) <= {*across, *rows} or span(across) * itemsize < SECTOR_BYTES:
        return None
    shape = tensor_maps.box_shape(across + rows, rank)
    return SharedLayout(shape, itemsize, across + rows, panel_swizzle(across, rows, itemsize))
