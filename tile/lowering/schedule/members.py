"""How a tile lies in a ring's slot, and what copies it there."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace

from tile.dtypes import float32, tfloat32
from tile.enums import RoundingMode
from tile.ir.builder import append, emit
from tile.ir.core import Op, Value
from tile.lowering.analysis.accesses import alignment_cure, pattern, suffers_misalignment
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import is_zero
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.layouts.digits import Digit, invert
from tile.lowering.layouts.shared import SWIZZLE_PERIOD, SharedLayout, dense, panels, widest_boxes
from tile.lowering.layouts.views import operand_digits
from tile.lowering.notes import Notes, Obstacle
from tile.lowering.ops.pieces import Join
from tile.lowering.ops.rings import Copier, CopyBoxes, CopyGathered, CopyTile, Ring, SlotTile
from tile.lowering.ops.shared import SharedType
from tile.lowering.schedule import tensor_maps
from tile.lowering.target import Feature, Target
from tile.ops.memory import Gather, Load
from tile.ops.pointwise import Cast
from tile.ops.views import Permute, Reshape, View

Read = Load | Gather
Users = Mapping[Value, Sequence[Op | None]]


@dataclass
class Part:
    """A read that fills a member, or a piece of it from `offset` on."""

    read: Read
    layout: SharedLayout
    offset: int
    copier: Copier
    why_not_tma: Obstacle | None


@dataclass(eq=False)
class Member:
    """A tile that the consumers find in a slot. `tile` is the value that it stands for."""

    tile: Value
    type: SharedType
    parts: list[Part]

    @property
    def tma_bytes(self) -> int:
        return sum(tile_bytes(x.read.result) for x in self.parts if x.copier is Copier.TMA)

    @property
    def thread_bytes(self) -> int:
        return tile_bytes(self.tile) - self.tma_bytes

    def emit_copies(self, slot: Value, ring: Ring, offset: int, facts: Facts, notes: Notes) -> None:
        for part in self.parts:
            read, type = part.read, SharedType(self.type.dtype, part.layout)
            own = {each.name: getattr(read, each.name) for each in fields(read)}
            own |= {
                "ring": ring,
                "destination": emit(SlotTile(slot, ring, offset + part.offset, type)),
            }
            copy: Op
            if isinstance(read, Load) and part.copier is Copier.TMA:
                element = type.dtype if type.dtype is not read.result.dtype else None
                tensor_map = tensor_maps.tensor_map(read, part.layout, facts, element)
                own["array"], own["offsets"], ends = tensor_maps.emit_place(read)
                copy = CopyBoxes(**own, ends=ends, slot=slot, tensor_map=tensor_map)
            else:
                kind = CopyTile if isinstance(read, Load) else CopyGathered
                copy = kind(**own, copier=part.copier, access=pattern(read, facts))
            copy.loc = read.loc
            append(copy)
            self._explain(part, facts, notes)

    def _explain(self, part: Part, facts: Facts, notes: Notes) -> None:
        text, cure = f"load is pipelined by {part.copier.value}", ""
        if obstacle := part.why_not_tma:
            size = pattern(part.read, facts).width * part.layout.itemsize
            text += f" in {size}-byte accesses (no TMA: {obstacle.reason})"
            cure = obstacle.cure
            if not cure and suffers_misalignment(part.read, facts):
                cure = alignment_cure(part.read, facts)
        notes.add(part.read, text, cure if tile_bytes(self.tile) >= SMALL_BYTES else "")


SMALL_BYTES = 4096  # one warp copies so much in a trip, with no effort


def plan_member(
    read: Read, can_join: Callable[[Op, Op], bool], users: Users, facts: Facts, target: Target
) -> Member:
    """The largest tile that is only this read, or it and others, under another shape.

    The tensor cores see that shape, so it decides the layout.
    """
    axis = pattern(read, facts).axis
    if axis is None:
        axis = max((i for i, extent in enumerate(read.result.shape) if extent > 1), default=None)
    tile, layout = read.result, dense(read.result.shape, read.result.dtype.itemsize)
    places = [(read, layout, 0)]
    wholes = [] if axis is None else list(_wholes(read.result, Digit(axis, 1), users))
    for tile, minor in reversed(wholes):
        layout = panels(tile.shape, tile.dtype.itemsize, minor.axis)
        if not layout.swizzle and tile is read.result:
            layout = widest_boxes(tile.shape, tile.dtype.itemsize, minor.axis)
        found = _places(tile, layout, 0, users)
        places = [(x.op, own, at) for x, own, at in found if isinstance(x.op, Read)]
        if len(places) == len(found) and all(
            can_join(x[0], read) and _suits(*x, facts) for x in places
        ):
            break
    parts = [Part(*place, *_choose_copier(*place[:2], facts, target)) for place in places]
    return Member(tile, SharedType(tile.dtype, layout), parts)


def _wholes(tile: Value, minor: Digit, users: Users) -> Iterator[tuple[Value, Digit]]:
    """The tile, and in turn what it is only used to make, each with the contiguous digit."""
    yield tile, minor
    user = users[tile][0] if len(users[tile]) == 1 else None
    if isinstance(user, Join):
        yield from _wholes(user.result, minor, users)
    elif isinstance(user, Reshape | Permute) and (renaming := operand_digits(user)) is not None:
        long_axes = [sum(n > 1 for n in each.shape) for each in (user.result, tile)]
        minor = invert(renaming).get(minor, minor._replace(step=0))
        # A flat tile has no rows to swizzle, as on its way to `unpack_from_bytes`.
        if minor.step == 1 and min(long_axes[1], 2) <= long_axes[0] <= long_axes[1]:
            yield from _wholes(user.result, minor, users)


def _places(
    tile: Value, layout: SharedLayout, offset: int, users: Users
) -> list[tuple[Value, SharedLayout, int]]:
    """Where each source of a tile lies in it."""
    op = tile.op
    if isinstance(op, Join) and all(len(users[x]) == 1 for x in op.pieces):
        pieces = zip(op.pieces, op.corners(), strict=True)
        return [
            place
            for x, corner in pieces
            for place in _places(x, layout.piece(x.shape), offset + layout.offset(corner), users)
        ]
    is_view = isinstance(op, Reshape | Permute) and len(users[op.x]) == 1
    if isinstance(op, View) and is_view and (renaming := operand_digits(op)) is not None:
        return _places(op.x, layout.renamed(op.x.shape, renaming), offset, users)
    return [(tile, layout, offset)]


def _suits(read: Read, layout: SharedLayout, offset: int, facts: Facts) -> bool:
    """A swizzle repeats, so a piece must start where that does. And it must be written in rows."""
    keeps_swizzle = offset % (SWIZZLE_PERIOD if layout.swizzle else layout.alignment) == 0
    return keeps_swizzle and pattern(read, facts).axis in (None, layout.minor_axis)


def _choose_copier(
    read: Read, layout: SharedLayout, facts: Facts, target: Target
) -> tuple[Copier, Obstacle | None]:
    pads_with_zero = is_zero(read.padding) or (isinstance(read, Load) and not read.check_bounds)
    obstacle: Obstacle | None
    if not pads_with_zero:
        obstacle = Obstacle("its padding is not zero", "Pad with zero.")
    elif isinstance(read, Gather):
        cure = "If it reads runs of rows, load those as boxes and `cat` them."
        is_helpful = target.has(Feature.TMA) and not suffers_misalignment(read, facts)
        obstacle = Obstacle("it is a gather", cure if is_helpful else "")
    else:
        obstacle = tensor_maps.obstacle(read, layout, facts, target)
    if obstacle is None:
        return Copier.TMA, None
    access, itemsize = pattern(read, facts), layout.itemsize
    is_wide = access.alignment == itemsize and access.checked_width * itemsize >= 4
    is_async = pads_with_zero and is_wide and target.has(Feature.ASYNC_COPY)
    return Copier.ASYNC if is_async else Copier.PLAIN, obstacle


def absorb_rounding(member: Member, users: Users) -> None:
    """TMA can round float32 to tfloat32 on the way, and the member then stands for the cast."""
    cast = users[member.tile][0] if len(users[member.tile]) == 1 else None
    if not isinstance(cast, Cast) or member.thread_bytes:
        return
    if (cast.x.dtype, cast.dtype) == (float32, tfloat32) and cast.rounding in (
        None,
        RoundingMode.RN,
    ):
        member.tile, member.type = cast.result, replace(member.type, dtype=tfloat32)
