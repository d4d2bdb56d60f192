"""Delays a loop's last product by one trip, so that vector work has tensor work to hide behind.

    for j:                                      head(first)
        s = product(q, k[j])                    for j after the first:
        p, scale = vector work on s      ->         s = product(q, k[j]);  o = product(p, v[j-1], o)
        o = product(p, v[j], o * scale)             await(s);  vector work on s
                                                    await(o);  o = o * scale;  p = ...
                                                o = product(p, v[last], o)

The arithmetic is unchanged. The warpgroups also take turns to issue their products, so that one's
vector work falls under another's tensor work.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tile.ir.builder import append, new_region
from tile.ir.core import Op, Region, Value, Values
from tile.ir.rewrite import clone
from tile.ir.types import TileType
from tile.lowering.analysis.dependence import inputs, use_counts
from tile.lowering.passes.building import is_call
from tile.lowering.schedule.ops import (
    Await,
    PassTurn,
    Product,
    Receive,
    Release,
    SharedType,
    SharedView,
    TakeTurn,
    ToShared,
    is_asynchronous,
    shape_of,
)
from tile.ops.control import For, If
from tile.ops.creation import Literal
from tile.ops.pointwise import apply

Copies = dict[Value, Value]
_SPECIAL_FUNCTIONS = ("exp", "exp2", "log", "log2", "tanh", "sigmoid", "rsqrt")
_MULTIPLY_ADDS_PER_SPECIAL = 192  # tensor work that hides one, with the arithmetic around it


@dataclass(frozen=True)
class Rotation:
    """A loop's body, in the parts that run between its waits."""

    loop: For
    slot: int  # the carried value that the last product updates
    early: list[Op]  # up to the first products, which are among them
    middle: list[Op]  # what can run while the last product is in flight
    late: list[Op]  # what needs its result, or overwrites its operand
    tail: list[Op]  # the last product, and the ring that only it reads
    last: Product

    @property
    def firsts(self) -> list[Op]:
        return [op for op in self.early if is_asynchronous(op)]

    @property
    def is_tensor_bound(self) -> bool:
        """If not, waiting for a turn at the tensor cores would only delay the vector work."""
        products = [op for op in (*self.firsts, self.last) if isinstance(op, Product)]
        tensor_work = sum(op.result.tile_type.size * shape_of(op.a)[-1] for op in products)
        results = (x for op in self.middle for inner in op.walk() for x in inner.results)
        special = sum(x.tile_type.size for x in results if is_call(x, *_SPECIAL_FUNCTIONS))
        return tensor_work >= special * _MULTIPLY_ADDS_PER_SPECIAL

    @property
    def registers(self) -> int:
        """What the products keep in each thread, with all of them in flight."""
        results = sum(
            op.layout.registers for op in (*self.firsts, self.last) if isinstance(op, Product)
        )
        a, threads = self.last.a, self.last.result.tile_type.size // self.last.layout.registers
        return results + (
            a.tile_type.size * a.dtype.itemsize // 4 // threads
            if isinstance(a.type, TileType)
            else 0
        )


def plan_rotation(loop: For) -> Rotation | None:
    ops, uses = loop.body.ops, use_counts(loop.body)
    products = [op for op in loop.body.walk() if is_asynchronous(op)]
    step = loop.step.op
    if (
        len(products) < 2
        or not set(products) <= set(ops)
        or not (isinstance(step, Literal) and step.bits == 1)
    ):
        return None
    *firsts, last = products
    assert isinstance(last, Product)
    if uses[last.result] != 1 or last.result not in loop.updated:
        return None
    if any(isinstance(op, ToShared) for op in loop.body.walk()):
        return None
    slot = loop.updated.index(last.result)

    shared = [x for x in (last.a, last.b) if isinstance(x.type, SharedType)]
    tail: list[Op] = [op for op in _upstream(ops, shared) if isinstance(op, SharedView | Receive)]
    rings = {op.ring for op in tail if isinstance(op, Receive)}
    tail += [last, *(op for op in ops if isinstance(op, Release) and op.ring in rings)]
    head = [op for op in ops if op not in tail]
    if _downstream(head, [x for op in tail for x in op.results]):
        return None

    start = max(map(head.index, firsts)) + 1
    early, rest = head[:start], head[start:]
    if _downstream(early, [loop.carried[slot], *(op.result for op in firsts)]):
        return None
    if any(isinstance(op, Release) for op in early) or loop.carried[slot] in loop.updated:
        return None
    operand = [op for op in rest if op is last.a.op]
    late = _downstream(rest, [loop.carried[slot]], operand)
    if any(inner.must_stay() for op in late for inner in op.walk()):
        return None
    return Rotation(loop, slot, early, [op for op in rest if op not in late], late, tail, last)


def _upstream(ops: Sequence[Op], values: Iterable[Value]) -> list[Op]:
    """Those of `ops` that `values` are made from."""
    wanted, found = set(values), list[Op]()
    for op in reversed(ops):
        if not wanted.isdisjoint(op.results):
            found.insert(0, op)
            wanted.update(inputs(op))
    return found


def _downstream(ops: Sequence[Op], values: Iterable[Value], roots: Sequence[Op] = ()) -> list[Op]:
    """Those of `ops` that are `roots`, or that need those or `values`."""
    reached, found = set(values), list[Op]()
    for op in ops:
        if op in roots or not reached.isdisjoint(inputs(op)):
            found.append(op)
            reached.update(op.results)
    return found


def rotate(plan: Rotation, takes_turns: bool) -> Sequence[Value]:
    """Emit the rotated loop, and return what stands for the results of the old one."""
    loop, last = plan.loop, plan.last
    # What one trip hands to the next: the loop's own values, with the last product's inputs in
    # place of its result.
    delayed = [x for x in (last.acc, last.a) if isinstance(x.type, TileType)]
    others = [x for slot, x in enumerate(loop.updated) if slot != plan.slot]

    def copy(ops: Iterable[Op], copies: Copies) -> None:
        for op in ops:
            append(clone(op, copies))

    def finish(ops: Sequence[Op], copies: Copies, pending: int, stays_late: bool = False) -> None:
        done = append(Await(tuple(copies[op.result] for op in ops), pending, stays_late))
        copies.update(zip((op.result for op in ops), done.results, strict=True))

    def handed_on(copies: Copies) -> Values:
        return tuple(copies.get(x, x) for x in (*delayed, *others))

    def unpacked(state: Values, accumulator: Value) -> list[Value]:
        rest = list(state[len(delayed) :])
        return [*rest[: plan.slot], accumulator, *rest[plan.slot :]]

    issue = [op for op in plan.tail if not isinstance(op, Release)]
    releases = [op for op in plan.tail if isinstance(op, Release)]
    for release in releases:
        release.ring.least_slots = 2

    with new_region() as rotated:
        copies = dict(zip(loop.body.arguments, (loop.start, *loop.initial), strict=True))
        copy(plan.early, copies)
        finish(plan.firsts, copies, 0)
        copy(plan.middle + plan.late, copies)
        initial = handed_on(copies)

        with new_region(loop.index.type, *(x.type for x in initial)) as body:
            index, state = body.arguments[0], body.arguments[1:]
            previous = dict(zip(delayed, state, strict=False))
            copies = dict(
                zip(loop.body.arguments, (index, *unpacked(state, state[0])), strict=True)
            )
            first = plan.early.index(plan.firsts[0])
            copy(plan.early[:first], copies)
            copy([TakeTurn()] * takes_turns + plan.early[first:], copies)
            copy(issue + [PassTurn()] * takes_turns, previous)
            finish(plan.firsts, copies, 1)
            copy(plan.middle, copies)
            finish([last], previous, 0, stays_late=True)
            copy(releases, previous)
            copies[loop.carried[plan.slot]] = previous[last.result]
            copy(plan.late, copies)
            body.yields = handed_on(copies)
        second = apply("add", loop.start, loop.step)
        final = append(For(second, loop.stop, loop.step, initial, body)).results

        previous = dict(zip(delayed, final, strict=False))
        copy(issue, previous)
        finish([last], previous, 0)
        copy(releases, previous)
        rotated.yields = tuple(unpacked(final, previous[last.result]))
    has_trips = apply("less", loop.start, loop.stop)
    return append(If(has_trips, rotated, Region(yields=loop.initial))).results
