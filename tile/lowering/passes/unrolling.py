"""Unrolls the short loops whose index chooses slices, which then cost no more than a renaming.

Loads that the index shifts by an element at a time count too: they become slices of one load.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import append_clones, rewrite
from tile.lowering.analysis.free import free_values
from tile.lowering.analysis.sizes import tile_elements
from tile.lowering.passes.building import is_call
from tile.ops.control import For
from tile.ops.creation import literal
from tile.ops.memory import Gather, Load
from tile.ops.pointwise import Cast, Pointwise
from tile.ops.views import TakeBox, View
from tile.passes.simplify import known_trips, simplify

_MOST_OPS, _MOST_ELEMENTS = 6000, 1 << 20  # that unrolling may add to a kernel
_MOST_SHIFTS = 16


def unroll_slicing_loops(function: Function) -> None:
    """The outermost go first, since their indices may be the bounds of others."""
    ops_left, elements_left = _MOST_OPS, _MOST_ELEMENTS
    while loops := [x for x in function.body.walk() if isinstance(x, For) and _chooses_slices(x)]:
        free, chosen, covered = free_values(function), set[Op](), set[Op]()
        for loop in (each for each in loops if each not in covered):
            ops, elements = _work(loop, free)
            if ops <= ops_left and elements <= elements_left:
                trips, own = _trips(loop), [x for x in loop.body.ops if not isinstance(x, For)]
                ops_left -= trips * len(own)
                elements_left -= trips * sum(_work(x, free)[1] for x in own)
                chosen.add(loop)
                covered.update(loop.walk())
        if not chosen:
            return
        rewrite(function.body, partial(_unrolled, chosen))
        simplify(function)


def _trips(loop: For) -> int:
    trips = known_trips(loop)
    return 1 if trips is None else len(trips[: _MOST_OPS + 1])


def _work(op: Op, free: set[Value]) -> tuple[int, int]:
    """The ops that unrolling all of this gives, and the elements that they compute."""
    if not op.regions:
        is_free = isinstance(op, View) or not free.isdisjoint(op.results)
        return 1, 0 if is_free else sum(map(tile_elements, op.results))
    inner = [_work(each, free) for region in op.regions for each in region.ops]
    trips = _trips(op) if isinstance(op, For) else 1
    own = sum(map(tile_elements, op.operands))
    return trips * sum(n for n, _ in inner), own + trips * sum(n for _, n in inner)


def _chooses_slices(loop: For) -> bool:
    if known_trips(loop) is None:
        return False
    counted, shifted = {loop.index}, {loop.index}
    has_edges = any(isinstance(op, Gather) for op in loop.body.walk())  # which cannot be joined
    for op in loop.body.walk():
        if isinstance(op, TakeBox) and not counted.isdisjoint(op.starts):
            return True
        if isinstance(op, Load) and op.check_bounds and not has_edges:
            pairs = zip(op.offsets, op.shape, strict=True)
            if any(at in shifted and _reach(loop) <= min(n, _MOST_SHIFTS) for at, n in pairs):
                return True
        if isinstance(op, For) and not counted.isdisjoint(op.steering()):
            counted.add(op.index)
        elif isinstance(op, Pointwise) and not counted.isdisjoint(op.operands):
            counted.add(op.result)
            is_shift = isinstance(op, Cast) or is_call(op.result, "add", "sub")
            shifted.update([op.result] if is_shift and not shifted.isdisjoint(op.operands) else [])
    return False


def _reach(loop: For) -> int:
    trips = known_trips(loop) or range(0)
    return abs(trips.stop - trips.start)


def _unrolled(chosen: set[Op], loop: Op) -> Sequence[Value] | None:
    if not isinstance(loop, For) or loop not in chosen:
        return None
    carried = loop.initial
    for index in known_trips(loop) or ():
        arguments = literal(index, loop.index.dtype), *carried
        copies = dict(zip(loop.body.arguments, arguments, strict=True))
        append_clones(loop.body.ops, copies)
        carried = tuple(copies.get(x, x) for x in loop.updated)
    return carried
