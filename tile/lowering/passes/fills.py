"""Copies a loaded tile straight to shared memory, and only the part of it that is read.

That serves a load, a gather whose index along each axis follows from the tile's coordinate along
that axis alone, as at periodic edges, and a branch that chooses between those.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from tile.dtypes import Kind, int32, int64
from tile.enums import MemoryOrder
from tile.ir.builder import append, appending_to, emit, new_region
from tile.ir.core import Op, Region, Value
from tile.ir.rewrite import applied_to
from tile.ir.types import Shape, TileType
from tile.ir.uses import inputs
from tile.lowering.analysis.facts import Facts
from tile.lowering.ops.strided import AwaitFills, Fill, NewStrided, ReadBox
from tile.lowering.passes.boxes import Box, Cutter, Span, moves
from tile.lowering.passes.building import is_call
from tile.lowering.program import VECTOR_BYTES
from tile.lowering.target import CACHE_LINE_BYTES
from tile.ops.control import If
from tile.ops.creation import Iota, Literal
from tile.ops.memory import Gather, Load
from tile.ops.pointwise import Cast, Pointwise, apply, cast
from tile.ops.views import Broadcast, Reshape
from tile.passes.identities import uniform_literal

_MOST_PARTS, _LEAST_SAVING = 7, 0.25


class _Elements(Cutter):
    """Computes one element of a tile of indices, as a scalar."""

    def stops_at(self, tile: Value, box: Box) -> bool:
        return tile.is_scalar

    def assemble(self, tile: Value, box: Box, parts: Sequence[Value]) -> Value:
        if isinstance(tile.op, Pointwise):
            return emit(applied_to(tile.op, parts))
        return box[0].emit_start() if isinstance(tile.op, Iota) else parts[0]


def _element(coordinates: Sequence[Value]) -> Box:
    return tuple(Span(0, 1, 1, ((1, each),)) for each in coordinates)


def _is_separable(op: Gather) -> bool:
    mask, padding = uniform_literal(op.mask), op.padding.op
    is_plain = mask and mask.bits and isinstance(padding, Broadcast) and padding.x.is_scalar
    if not is_plain or len(op.indices) != len(op.result.shape):
        return False
    coordinates = [Value(TileType(int32)) for _ in op.indices]
    for index, own in zip(op.indices, coordinates, strict=True):
        inner, leaves = _Elements({}).reach([(index, _element(coordinates))])
        used = {x for tile, box in inner if isinstance(tile.op, Iota) for _, x in box[0].shifts}
        if not used <= {own} or not all(tile.is_scalar for tile, _ in leaves):
            return False
    return True


def loads_of(tile: Value, facts: Facts) -> list[Load | Gather]:
    """The loads that may give a tile, if it can be filled by them. Otherwise none."""
    op = tile.op
    if isinstance(op, If):
        place = op.results.index(tile)
        makers = [arm.yields[place].op for arm in op.regions]
        is_pure = not any(inner.must_stay() for inner in op.walk())
        if not is_pure or any(x not in arm.ops for x, arm in zip(makers, op.regions, strict=True)):
            return []
    else:
        makers = [op]
    loads = [x for x in makers if isinstance(x, Load | Gather) and _can_fill(x, facts)]
    return loads if len(loads) == len(makers) else []


def _can_fill(op: Load | Gather, facts: Facts) -> bool:
    known = facts.array(op.array)
    is_aligned = min(known.base_divisor, *known.stride_divisors, 16) >= op.array.dtype.itemsize
    has_bounds = op.check_bounds or op.array.array_type.rank > 1  # raw memory has none
    is_plain = is_aligned and has_bounds and op.order is MemoryOrder.WEAK
    return is_plain and (isinstance(op, Load) or _is_separable(op))


def _residue(x: Value, modulus: int, facts: Facts, guesses: bool, depth: int = 12) -> int | None:
    """`x % modulus`, or that of a tile's first element. A guess looks through wrapping edges."""

    def of(operand: Value) -> int | None:
        is_integer = operand.dtype.kind in Kind.INTEGER
        return _residue(operand, modulus, facts, guesses, depth - 1) if is_integer else None

    if isinstance(x.op, Literal):
        return int(x.op.number) % modulus
    if isinstance(x.op, Iota) or facts[x].divisor % modulus == 0:
        return 0
    if not x.op or not depth:
        return None
    if isinstance(x.op, Cast | Broadcast | Reshape) and (guesses or isinstance(x.op, Cast)):
        return of(x.op.x)
    if guesses and is_call(x, "mod", "minimum", "maximum", "abs"):
        return of(x.op.operands[0])
    if is_call(x, "add", "sub", "mul"):
        a, b = map(of, x.op.operands)
        if a is not None and b is not None:
            return (a + b if is_call(x, "add") else a - b if is_call(x, "sub") else a * b) % modulus
    return None


def _is_aligned(load: Load | Gather, room: NewStrided, facts: Facts) -> bool:
    if not isinstance(load, Load):
        return False
    return _residue(load.offsets[room.minor], room.width, facts, False) == -room.phase % room.width


def _room(loads: Sequence[Load | Gather], boxes: Collection[Box], facts: Facts) -> NewStrided:
    first, arrays = loads[0], [facts.array(load.array) for load in loads]
    shape, dtype, minor = first.result.shape, first.array.dtype, arrays[0].contiguous_axis
    if minor is not None and shape[minor] > 1 and all(x.contiguous_axis == minor for x in arrays):
        strides = (n for x in arrays for axis, n in enumerate(x.stride_divisors) if axis != minor)
        width = min(VECTOR_BYTES, *(x.base_divisor for x in arrays), *strides) // dtype.itemsize
        places = first.offsets if isinstance(first, Load) else first.indices
        for modulus in (CACHE_LINE_BYTES // dtype.itemsize, width) if width > 1 else ():
            if (residue := _residue(places[minor], modulus, facts, True)) is not None:
                return NewStrided(dtype, shape, minor, width, -residue % modulus)
    else:
        minor = max(range(len(shape)), key=lambda axis: (shape[axis] > 1, axis))
    # Any phase suits the copy, so take the one that suits most reads.
    ((phase, _),) = Counter(box[minor].start for box in boxes).most_common(1)
    return NewStrided(dtype, shape, minor, 1, phase)


def _covering(wanted: NDArray[np.bool_]) -> Iterator[list[range]]:
    """Disjoint boxes that cover the wanted elements, with one run of each line at the most."""
    if wanted.ndim == 1:
        if len(places := np.flatnonzero(wanted)):
            yield [range(places[0], places[-1] + 1)]
        return
    for _, group in groupby(range(len(wanted)), lambda i: wanted[i].tobytes()):
        first, *others = group
        for inner in _covering(wanted[first]):
            yield [range(first, first + len(others) + 1), *inner]


def _parts(room: NewStrided, boxes: Collection[Box]) -> list[tuple[tuple[int, ...], Shape]]:
    """The corner and shape of each copy. A star has no use for the corners of its halo."""
    everything = [((0,) * len(room.shape), room.shape)]
    if any(map(moves, boxes)):
        return everything
    wanted = np.zeros(room.shape, np.bool_)
    for box in boxes:
        wanted[np.ix_(*(span.places() for span in box))] = True
    parts = []
    for *others, along in _covering(np.moveaxis(wanted, room.minor, -1)):
        runs = [*others[: room.minor], along, *others[room.minor :]]
        parts.append((tuple(run.start for run in runs), tuple(map(len, runs))))
    saving = 1 - sum(math.prod(shape) for _, shape in parts) / wanted.size
    return parts if len(parts) <= _MOST_PARTS and saving >= _LEAST_SAVING else everything


def _places(load: Load | Gather) -> Region:
    with new_region(*[TileType(int32)] * len(load.result.shape)) as region:
        if isinstance(load, Load):
            pairs = zip(load.offsets, region.arguments, strict=True)
            places = [apply("add", offset, cast(at, int64)) for offset, at in pairs]
        else:
            cutter, box = _Elements({}), _element(region.arguments)
            places = [cast(cutter.part(index, box), int64) for index in load.indices]
        region.yields = tuple(places)
    return region


def emit_fills(
    tile: Value, loads: Sequence[Load | Gather], boxes: Collection[Box], facts: Facts
) -> Value:
    """Emit room for a tile, and its copies. Those of a branch go into its arms, which follow."""
    room = append(_room(loads, boxes, facts))

    def fill(load: Load | Gather) -> None:
        padding = load.padding.op.x if isinstance(load.padding.op, Broadcast) else load.padding
        is_aligned = _is_aligned(load, room, facts)
        for corner, shape in _parts(room, boxes):
            append(Fill(load.array, room.result, padding, _places(load), corner, shape, is_aligned))

    if isinstance(tile.op, If):
        for arm, load in zip(tile.op.regions, loads, strict=True):
            with appending_to(arm.ops):
                fill(load)
    else:
        fill(loads[0])
    return room.result


def await_fills(region: Region) -> None:
    """Wait as late as can be, so that the copies of several tiles are in flight together."""
    ops, region.ops, fills = region.ops, [], list[Fill]()

    def wait() -> None:
        tiles = tuple(dict.fromkeys(each.destination for each in fills))
        region.ops += [AwaitFills(tiles)] if fills else []
        fills.clear()

    rooms = {op.result for op in ops if isinstance(op, NewStrided)}
    for op in ops:
        own = [x for x in op.walk() if isinstance(x, Fill) and x.destination in rooms]
        if not own and _needs_fills(op, {each.destination for each in fills}):
            wait()
        for inner in op.regions:
            await_fills(inner)
        region.ops.append(op)
        fills += own
    wait()


def _needs_fills(op: Op, tiles: set[Value]) -> bool:
    if isinstance(op, NewStrided) or not tiles:
        return False
    reads = (isinstance(op, ReadBox) or op.regions) and not tiles.isdisjoint(inputs(op))
    return bool(reads) or any(inner.must_stay() for inner in op.walk())
