"""Which launched block does which of the user's blocks, and in what order.

Blocks are unordered, so a launched block may walk many. A producer then loads the next block's
tiles while the consumers finish the last one. It also works out which block is next, which takes
divisions, and posts the answer to the other roles:

    producer                                    the others
    position = the launched block's number      ids = receive()
    repeat, until it is past the end:           repeat, until it is past the end:
        post(the ids at position)                   work
        work;  position = the next                  ids = receive()
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tile.dtypes import bool_, int32, uint32
from tile.enums import MemoryOrder
from tile.ir.builder import append, appending_to, emit, new_region
from tile.ir.core import Function, Op, Region, Value, Values
from tile.ir.rewrite import rewrite
from tile.ir.types import TileType
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import LARGEST_BLOCK_ID
from tile.lowering.layouts.shared import dense
from tile.lowering.notes import Notes
from tile.lowering.ops.grid import BlockLoop, Cut, DrawPosition, LaunchRegister, TeamNumber
from tile.lowering.ops.hints import InRange
from tile.lowering.ops.pieces import Piecewise
from tile.lowering.ops.rings import (
    PRODUCER,
    Copier,
    Copy,
    HandOver,
    Post,
    Publish,
    ReadPost,
    Receive,
    Release,
    Reserve,
    Ring,
    SlotTile,
    TakeOver,
)
from tile.lowering.ops.shared import SharedType, shape_of
from tile.lowering.schedule.members import SMALL_BYTES
from tile.lowering.schedule.roles import Role
from tile.lowering.schedule.stream_k import emit_piece, hoist_cut
from tile.lowering.schedule.teams import hand_over_early
from tile.lowering.target import Costs
from tile.ops.control import BlockCount, BlockId, For, If, Repeat
from tile.ops.creation import Literal, literal
from tile.ops.memory import Access
from tile.ops.pointwise import Cast, apply
from tile.passes.dead_code import remove_dead_code

GRID_AXES = range(3)
_TYPICAL_PROCESSORS = 108  # for an order that is chosen with no word from the launcher
# A block's ids, and then 0 if there is none, or else its `Cut` above a lowest bit that is set.
_MESSAGE = SharedType(int32, dense((len(GRID_AXES) + 1,), int32.itemsize))


@dataclass(frozen=True)
class Distribution:
    axes: tuple[int, ...] = tuple(GRID_AXES)  # the fastest first
    band: int = 0  # walk only so far along the first axis before a step along the second
    trend: int = 0  # 1 if the work of a block grows along the first axis, and -1 if it shrinks
    waves_per_group: int = 0  # with a trend: so many are sorted by their work at a time
    is_uneven: bool = False  # so positions are drawn from a counter, not dealt out in advance
    may_wait: bool = False  # for other blocks, so a launched block must take only one
    neighbours: tuple[int, ...] = ()  # a cluster takes a box of these extents at each position

    def walk(self, roles: Sequence[Role]) -> list[Ring]:
        """Wrap each role in the loop over blocks, and give the rings that this adds."""
        leader = next((role for role in roles if role.name == PRODUCER), roles[0])
        followers = [role for role in roles if role is not leader]
        if not followers:
            self._lead(leader.function, None, leader.teams)
            return []
        size, readers = _MESSAGE.layout.bytes, tuple(role.name for role in followers)
        copiers = frozenset([Copier.POST])
        mailbox = Ring("block numbers", size, size, copiers, leader.name, readers, least_slots=2)
        self._lead(leader.function, mailbox)
        with appending_to(leader.function.body.ops):
            for _ in range(roles[0].teams - 1):  # each must learn of the end
                _post(mailbox, (literal(0, int32),) * (len(GRID_AXES) + 1))
        for role in followers:
            _follow(role, mailbox)
        return [mailbox]

    def take_one(self, roles: Sequence[Role]) -> None:
        """Have each cluster of a launch along one axis do the block at its own position."""
        for body in (role.function.body for role in roles):
            work, body.ops = body.ops, []
            with appending_to(body.ops):
                own, total = (emit(LaunchRegister(x)) for x in ("clusterid.x", "nclusterid.x"))
                body.ops += _block(work, self.emit_ids(own, _counts(), total, total)).ops

    def renumber(self, function: Function) -> None:
        """Have each block of a launch of the user's own grid do the block at its position in the
        walk. The card starts them with the first axis fastest."""
        if self.axes == tuple(GRID_AXES) and not (self.band or self.trend):
            return
        work, function.body.ops = function.body.ops, []
        with appending_to(function.body.ops):
            counts, own, total = _counts(), literal(0, uint32), literal(1, uint32)
            for axis, count in zip("xyz", counts, strict=True):
                own = apply("add", own, apply("mul", emit(LaunchRegister(f"ctaid.{axis}")), total))
                total = apply("mul", total, count)
            resident = literal(_TYPICAL_PROCESSORS, uint32)
            function.body.ops += _block(work, self.emit_ids(own, counts, total, resident)).ops
        remove_dead_code(function)

    def _lead(self, function: Function, mailbox: Ring | None, teams: int = 1) -> None:
        cut, makers = hoist_cut(function)
        work, function.body.ops = function.body.ops, makers
        with appending_to(function.body.ops):
            counts = _counts()
            unit = "cluster" if self.neighbours else "cta"
            for axis, extent in enumerate(self.neighbours):
                counts[axis] = apply("cdiv", counts[axis], literal(extent, uint32))
            total = apply("mul", apply("mul", counts[0], counts[1]), counts[2])
            last = apply("sub", total, literal(1, uint32))
            first, resident = (emit(LaunchRegister(x)) for x in (f"{unit}id.x", f"n{unit}id.x"))
            if teams > 1:  # each walks as if it were a launched block
                first = apply("add", first, apply("mul", emit(TeamNumber()), resident))
                resident = apply("mul", resident, literal(teams, uint32))
            with new_region(TileType(uint32)) as body:
                (position,) = body.arguments
                due, *parts = emit_piece(position, total, resident, cut) if cut else (position,)
                exists = apply("less", due, total)
                ids = self.emit_ids(apply("minimum", due, last), counts, total, resident)
                ids = _own_of_neighbours(ids, self.neighbours) if self.neighbours else ids
                if mailbox:
                    flag = emit(Cast(exists, int32))
                    for part in parts:
                        flag = apply("mul", flag, apply("add", apply("add", part, part), flag))
                    _post(mailbox, (*ids, flag))
                block = _block(work, [*ids, *parts])
                with appending_to(block.ops):
                    following = apply("add", position, resident)
                    if self.is_uneven and not cut:  # whose runs belong to their launched blocks
                        following = emit(DrawPosition(resident, last, following))
                block.yields = (following,)
                body.yields = (exists, emit(If(exists, block, Region(yields=(position,)))))
            append(BlockLoop((first,), body))
        remove_dead_code(function)

    def emit_ids(
        self, position: Value, counts: Sequence[Value], total: Value, resident: Value
    ) -> list[Value]:
        """The user's block at a position in the walk. The arguments are uint32."""
        first, second, third = (counts[axis] for axis in self.axes)
        if self.trend:
            # In groups of whole lines along the first axis, each from its longest blocks down.
            # Backwards, so that the last group is a full one.
            lines = apply(
                "cdiv", apply("mul", resident, literal(self.waves_per_group, uint32)), first
            )
            position = _mirrored(position, total)
            line, along = _banded(position, apply("mul", second, third), first, lines)
            along = along if self.trend > 0 else _mirrored(along, first)
            ids = (along, *reversed(_divmod(line, second)))
        else:
            plane, within = _divmod(position, apply("mul", first, second))
            if self.band:
                band = self.band // (self.neighbours[self.axes[0]] if self.neighbours else 1)
                ids = (*_banded(within, first, second, literal(band, uint32)), plane)
            else:
                ids = (*reversed(_divmod(within, first)), plane)
        return [emit(Cast(ids[self.axes.index(axis)], int32)) for axis in GRID_AXES]


def _counts() -> list[Value]:
    return [emit(Cast(emit(BlockCount(axis)), uint32)) for axis in GRID_AXES]


def _own_of_neighbours(box: Sequence[Value], extents: Sequence[int]) -> list[Value]:
    rank, ids = emit(LaunchRegister("cluster.ctarank")), []
    for axis, extent in enumerate(extents):
        rank, along = _divmod(rank, literal(extent, uint32))
        own = apply(
            "add", apply("mul", box[axis], literal(extent, int32)), emit(Cast(along, int32))
        )
        ids.append(apply("minimum", own, apply("sub", emit(BlockCount(axis)), literal(1, int32))))
    return ids


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    return apply("floordiv", a, b), apply("mod", a, b)


def _mirrored(index: Value, count: Value) -> Value:
    return apply("sub", apply("sub", count, literal(1, uint32)), index)


def _banded(position: Value, rows: Value, columns: Value, band: Value) -> tuple[Value, Value]:
    """The row and column at a position, going down each column of a band of rows in turn."""
    full_height = apply("minimum", band, rows)
    bands_above, within = _divmod(position, apply("mul", full_height, columns))
    top = apply("mul", bands_above, full_height)
    column, row = _divmod(within, apply("minimum", apply("sub", rows, top), full_height))
    return apply("add", top, row), column


def _post(mailbox: Ring, message: Values) -> None:
    slot = emit(Reserve(mailbox))
    append(Post(message, emit(SlotTile(slot, mailbox, 0, _MESSAGE)), mailbox))
    append(Publish(slot, mailbox))


def _follow(role: Role, mailbox: Ring) -> None:
    """The loop ends with its test, or ptxas for sm_80 would no longer trust warps to converge."""
    function, has_teams = role.function, role.teams > 1

    def collect() -> Values:
        if has_teams:
            append(TakeOver())
        slot = emit(Receive(mailbox))
        message = emit(SlotTile(slot, mailbox, 0, _MESSAGE))
        *ids, flag = append(ReadPost(message, len(GRID_AXES) + 1)).results
        append(Release(slot, mailbox))
        cut = apply("bitwise_rshift", flag, literal(1, int32))
        return apply("not_equal", flag, literal(0, int32)), *ids, cut

    if has_teams:
        hand_over_early(function.body)
    work, function.body.ops = function.body.ops, []
    with appending_to(function.body.ops):
        exists, *ids = collect()
        with new_region(*(each.type for each in ids)) as body:
            body.ops += _block(work, body.arguments).ops
            body.yields = collect()
        with new_region() as walk:
            append(BlockLoop(tuple(ids), body))
        if has_teams:  # the second may have no block
            append(If(exists, walk, Region()))
            append(HandOver(unless=literal(False, bool_)))
        else:
            function.body.ops += walk.ops
    remove_dead_code(function)


def _block(work: list[Op], ids: Sequence[Value]) -> Region:
    """The work of the block that has these ids. A fourth is its `Cut`."""
    with new_region() as region:
        known = [emit(InRange(each, 0, LARGEST_BLOCK_ID)) for each in ids[:3]]
    region.ops += work
    rewrite(region, lambda op: [known[op.axis]] if isinstance(op, BlockId) else None)
    rewrite(region, lambda op: ids[3:] if isinstance(op, Cut) else None)
    return region


def choose_distribution(function: Function, costs: Costs, notes: Notes) -> Distribution:
    """Blocks that load the same tiles should run together, so that the cache serves them.

    If that holds along two axes, those that run together should cover as many bytes along each.
    """
    dependences = Dependences(function)
    if any(_may_wait_for_blocks(op) for op in function.body.walk()):
        notes.add(None, "blocks run in the grid's own order, as they may wait for each other")
        return Distribution(may_wait=True)

    copies = _main_copies(dependences)
    loops = [loop for op in copies for loop in dependences.loops(op)[:1]]
    branches = [x for op in copies for x in dependences.enclosing(op) if isinstance(x, If)]
    steering = [value for op in (*loops, *branches) for value in op.steering()]
    is_uneven = any(isinstance(op, BlockId) for op in dependences.needed_for(steering))

    loads = [(_grid_axes(op.operands, dependences), copied_bytes(op)) for op in copies]
    traffic = [sum(size for axes, size in loads if axis in axes) for axis in GRID_AXES]
    shared = [axis for axis in GRID_AXES if 0 < traffic[axis] < sum(size for _, size in loads)]
    if len(shared) > 1:
        band = costs.wide_band if traffic[shared[0]] <= traffic[shared[1]] else costs.narrow_band
        notes.add(None, f"blocks run in bands of {band} along grid axis {shared[0]}")
        return Distribution(_starting_with(shared), band, is_uneven=is_uneven)
    for loop in loops:
        if isinstance(loop, For) and (trend := _trend(loop, dependences)):
            axis, sign = trend
            how = f"trip counts {'grow' if sign > 0 else 'shrink'} along grid axis {axis}"
            notes.add(None, f"{how}: the longest blocks go first")
            axes = _starting_with([axis, *shared])
            return Distribution(axes, 0, sign, costs.waves_per_group, is_uneven=True)
    return Distribution(_starting_with(shared), is_uneven=is_uneven)


def copied_bytes(copy: Copy) -> int:
    return math.prod(shape_of(copy.destination)) * copy.destination.dtype.itemsize


def _main_copies(dependences: Dependences) -> list[Copy]:
    """Those of the operands. An epilogue's inputs, and small ones, hardly load the cache."""
    copies = [
        op
        for op in dependences.region
        if isinstance(op, Copy)
        if not any(isinstance(x, Piecewise) for x in dependences.enclosing(op))
    ]
    return [op for op in copies if op.ring.slot_bytes > SMALL_BYTES] or copies


def _trend(loop: For, dependences: Dependences) -> tuple[int, int] | None:
    """A guess at the axis along which a loop's trips grow (1) or shrink (-1)."""
    rising = -1 if isinstance(loop.step.op, Literal) and loop.step.op.number < 0 else 1
    for bound, sign in ((loop.stop, rising), (loop.start, -rising)):
        axes = _grid_axes([bound], dependences)
        if axes and not any(isinstance(op, Access) for op in dependences.needed_for([bound])):
            return min(axes), sign
    return None


def _grid_axes(values: Sequence[Value], dependences: Dependences) -> set[int]:
    needed = dependences.needed_for(values, ignores_control=True)
    return {op.axis for op in needed if isinstance(op, BlockId)}


def _starting_with(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(dict.fromkeys([*axes, *GRID_AXES]))


def _may_wait_for_blocks(op: Op) -> bool:
    """A block that spins until an earlier one is done would hang, if that were queued behind it."""
    return isinstance(op, Repeat) and any(
        isinstance(inner, Access) and inner.order is not MemoryOrder.WEAK for inner in op.walk()
    )
