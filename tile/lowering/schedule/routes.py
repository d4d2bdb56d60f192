"""How each load and store that the threads make is made: in which layout, and by which way."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from tile.enums import MemoryOrder
from tile.ir.core import Op, Value
from tile.lowering.analysis.accesses import pattern
from tile.lowering.analysis.assignment import Layouts
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.layouts.digits import binary_part, span, without
from tile.lowering.layouts.patterns import Pattern
from tile.lowering.layouts.registers import LANE_DIGITS, Layout
from tile.lowering.ops.products import Product
from tile.lowering.program import VECTOR_BYTES
from tile.lowering.target import WARP, Target
from tile.ops.control import Loop
from tile.ops.memory import Access, Gather, IndexedAccess, Load, Scatter, Store

_WORD_BYTES = 4  # accesses as wide as this keep enough bytes in flight as they are
_LEAST_ROW_BYTES, _LEAST_TILE_BYTES = 512, 2048  # that are worth realigning
_MOST_OF_SHARED = 0.6
_MOST_APART = 32  # bytes between the vectors of neighbouring lanes


class Route(NamedTuple):
    access: Pattern
    layout: Layout
    is_realigned: bool  # in whole vectors, through shared memory
    is_streamed: bool  # so that the cache keeps other data first

    def __str__(self) -> str:
        ways = {"realigned": self.is_realigned, "streamed": self.is_streamed}
        chosen = (name for name, is_chosen in ways.items() if is_chosen)
        return ", ".join([f"over {self.layout}", f"width {self.access.width}", *chosen])


def choose_routes(
    dependences: Dependences, facts: Facts, layouts: Layouts, warps: int, target: Target
) -> dict[Op, Route]:
    multiplies = any(isinstance(op, Product) for op in dependences.region)
    routes: dict[Op, Route] = {}

    def held(tile: Value) -> Layout:
        return routes[tile.op].layout if tile.op in routes else layouts[tile]

    def choose_layout(op: Access, access: Pattern, data: Value) -> Layout:
        """The data's own layout, unless a warp's accesses would be too scattered in it."""
        own, given = access.layout(warps), held(data)
        if isinstance(op, IndexedAccess):
            if computed := [x for x in (*op.indices, op.mask) if x not in layouts.free]:
                is_by_elements = op.writes and data.shape and access.axis is None and not multiplies
                return _side_by_side(held(computed[0])) if is_by_elements else held(computed[0])
        elif data in layouts.free:
            return own
        if access.axis is None or data.tile_type.size <= WARP * warps:
            return given
        # Beside tensor cores, registers and shared memory are dearer than half-used sectors.
        enough = (16 if multiplies else 128) // data.dtype.itemsize
        runs = [span(x.run(access.axis, x.register + x.lane)) for x in (given, own)]
        # Where threads have long runs or whole rows, each lane takes a cache line of its own.
        own_bytes = span(given.run(access.axis, given.register)) * data.dtype.itemsize
        has_rows = all(digit.axis != access.axis and not digit.is_copy for digit in given.lane)
        is_apart = (
            (own_bytes > _MOST_APART or has_rows) and given.lane != own.lane and not multiplies
        )
        return given if runs[0] >= min(enough, runs[1]) and not is_apart else own

    for op in dependences.region:
        if type(op) in (Load, Store, Gather, Scatter) and isinstance(op, Access):
            access = pattern(op, facts)
            data = op.tile if isinstance(op, Store | Scatter) else op.result
            # Beside a product, shared memory is better spent on its operands. In a loop, the
            # barriers would keep one trip's accesses from overlapping the next one's work.
            may_realign = not multiplies and not dependences.loops(op)
            is_realigned = may_realign and _gains_by_realigning(op, access, target)
            layout = held(data) if is_realigned else choose_layout(op, access, data)
            routes[op] = Route(access, layout, is_realigned, _is_last_walk(op, dependences))
    return routes


def _side_by_side(layout: Layout) -> Layout:
    """Neighbours often go to neighbouring places, as in a compaction, so lanes should hold them."""
    vector = layout.vector(len(layout.shape) - 1, VECTOR_BYTES)
    run = layout.run(len(layout.shape) - 1, vector + layout.lane)
    if len(run) < len(vector) + LANE_DIGITS:
        return layout
    register = run[LANE_DIGITS:] + without(layout.register, vector)
    return replace(layout, register=register, lane=run[:LANE_DIGITS])


def _gains_by_realigning(op: Access, access: Pattern, target: Target) -> bool:
    if access.axis is None or op.order is not MemoryOrder.WEAK or isinstance(op, IndexedAccess):
        return False
    itemsize = op.array.dtype.itemsize
    row, size = access.shape[access.axis] * itemsize, math.prod(access.shape) * itemsize
    is_narrow = access.width * itemsize < _WORD_BYTES and access.alignment == itemsize
    has_long_rows = row >= _LEAST_ROW_BYTES and binary_part(row) >= VECTOR_BYTES
    fits = _LEAST_TILE_BYTES <= size <= target.shared_bytes * _MOST_OF_SHARED
    return is_narrow and has_long_rows and fits


def _is_last_walk(op: Access, dependences: Dependences) -> bool:
    """A loop that walks over an array again streams its accesses, as they are the last ones.

    That keeps in the cache what other blocks, still on their first walk, will come back for.
    """

    def walked(loop: Op) -> set[Value]:
        return {x.array for x in loop.walk() if isinstance(x, Access) and not x.writes}

    if op.order is not MemoryOrder.WEAK or not (loops := dependences.loops(op)):
        return False
    beside = dependences.region[loops[0]].ops
    walks = [x for x in beside if isinstance(x, Loop) and walked(x) & walked(loops[0])]
    return len(walks) > 1 and loops[0] is walks[-1] and (op.writes or op.array in walked(walks[0]))
