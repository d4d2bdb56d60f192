"""Delays a loop's last product by one trip, so that vector work has tensor work to hide behind.

    for j:                                      head(first)
        s = product(q, k[j])                    for j after the first:
        p, scale = vector work on s      ->         s = product(q, k[j]);  o = product(p, v[j-1], o)
        o = product(p, v[j], o * scale)             await(s);  vector work on s
                                                    await(o);  o = o * scale;  p = ...
                                                o = product(p, v[last], o)

The arithmetic is unchanged. If the tensor cores are the limit, the warpgroups take turns to issue
their products, so that one's vector work falls under another's tensor work. If the vector work is
the limit, its second part is delayed too, and runs while the next `s` is in flight. Turns would
then hold it up, so only the first trip takes one. That sets the warpgroups apart, and they stay so.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tile.enums import RELEASES
from tile.ir.builder import append, new_region
from tile.ir.core import Op, Region, Value, Values
from tile.ir.rewrite import clone
from tile.ir.types import TileType
from tile.ir.uses import inputs, use_counts
from tile.lowering.analysis.dependence import elementwise_sources
from tile.lowering.ops.products import Await, PassTurn, Product, TakeTurn, is_asynchronous
from tile.lowering.ops.rings import Receive, Release, Ring
from tile.lowering.ops.shared import SharedType, SharedView, ToShared, shape_of
from tile.lowering.passes.building import is_call
from tile.ops.control import For, If
from tile.ops.creation import Literal
from tile.ops.memory import Access
from tile.ops.pointwise import apply

Copies = dict[Value, Value]
_MOST_HELD = 4  # slots of one ring
_SPECIAL_FUNCTIONS = ("exp", "exp2", "log", "log2", "tanh", "sigmoid", "rsqrt")
_MULTIPLY_ADDS_PER_SPECIAL = 192  # tensor work that hides one, with the arithmetic around it


@dataclass(frozen=True)
class Rotation:
    """A loop's body, in the parts that run between its waits."""

    loop: For
    early: list[Op]  # up to the first products, which are among them
    middle: list[Op]  # what can run while the last product is in flight
    late: list[Op]  # what needs a result of the tail, or overwrites what that reads
    tail: list[Op]  # what runs a trip later: the last product, and the ring that only it reads
    releases: list[Release]  # of that ring
    last: Product
    is_tensor_bound: bool

    @property
    def firsts(self) -> list[Op]:
        """The first products, but for those that another continues."""
        continued = {op.acc for op in self.early if isinstance(op, Product)}
        return [op for op in self.early if is_asynchronous(op) and op.result not in continued]

    @property
    def may_take_turns(self) -> bool:
        """Whoever has the turn must not wait for a slot that the others have yet to release."""
        head = self.early if self.is_tensor_bound else [*self.early, *self.middle, *self.late]
        waits = {inner for op in head for inner in op.walk() if isinstance(inner, Receive)}
        return waits <= set(self.early)

    @property
    def crossing(self) -> list[Value]:
        """The values of its own trip that the tail needs."""
        head = (self.early, self.middle, self.late)
        own = {*self.loop.body.arguments, *(x for ops in head for op in ops for x in op.results)}
        return [x for x in dict.fromkeys(x for op in self.tail for x in inputs(op)) if x in own]

    @property
    def registers(self) -> int:
        """What the large tiles keep in each thread, with all the products in flight."""
        threads = self.last.result.tile_type.size // self.last.layout.registers
        tiles = [*self.crossing, *(op.result for op in self.firsts)]
        sizes = (x.type.size * x.dtype.itemsize for x in tiles if isinstance(x.type, TileType))
        return sum(size // 4 // threads for size in sizes)


def plan_rotation(loop: For, register_budget: int) -> Rotation | None:
    ops, step = loop.body.ops, loop.step.op
    products = [op for op in loop.body.walk() if isinstance(op, Product) and is_asynchronous(op)]
    is_ascending = isinstance(step, Literal) and step.number > 0
    if len(products) < 2 or not set(products) <= set(ops) or not is_ascending:
        return None
    if use_counts(loop.body)[products[-1].result] != 1 or products[-1].result not in loop.updated:
        return None
    if any(isinstance(op, ToShared) for op in loop.body.walk()):
        return None
    if any(isinstance(op, Access) and op.order in RELEASES for op in loop.body.walk()):
        return None  # the delayed load might land after it

    special = [op for op in ops if len(op.results) == 1 and is_call(op.result, *_SPECIAL_FUNCTIONS)]
    tensor_work = sum(op.result.tile_type.size * shape_of(op.a)[-1] for op in products)
    special_work = sum(op.result.tile_type.size for op in special)
    is_tensor_bound = tensor_work >= special_work * _MULTIPLY_ADDS_PER_SPECIAL
    weights = [op for op in elementwise_sources(products[-1].a) if op in special][:1]
    for delayed in [[]] if is_tensor_bound else [weights, []]:
        plan = _cut(loop, products, delayed, is_tensor_bound)
        if plan and plan.registers <= register_budget:
            return plan
    return None


def _cut(
    loop: For, products: list[Product], delayed: list[Op], is_tensor_bound: bool
) -> Rotation | None:
    """Delay the last product, and with it `delayed` and all that needs them."""
    ops, (*firsts, last) = loop.body.ops, products
    shared = [x for x in (last.a, last.b) if isinstance(x.type, SharedType)]
    feeding = [op for op in _upstream(ops, shared) if isinstance(op, SharedView | Receive)]
    rings = [op.ring for op in feeding if isinstance(op, Receive)]
    releases = [op for op in ops if isinstance(op, Release) and op.ring in rings]
    tail = _downstream(ops, [], [*feeding, *delayed, last])
    results = {x for op in tail for x in op.results}
    lagging = [
        x for x, updated in zip(loop.carried, loop.updated, strict=True) if updated in results
    ]
    if len(releases) != len(rings) or set(tail) & set(firsts) or set(lagging) & set(loop.updated):
        return None
    if not all(op in feeding or _may_wait(op) for op in tail):
        return None

    head = [op for op in ops if op not in tail and op not in releases]
    start = max(map(head.index, firsts)) + 1
    early = [op for op in head[:start] if not isinstance(op, Release)]
    rest = [op for op in head if op not in early]
    in_flight = {op.result for op in firsts}
    for op in early:  # only another product may take a result in flight, as its accumulator
        needs = {op.a, op.b} if isinstance(op, Product) and op in firsts else set(inputs(op))
        if needs & in_flight or not set(inputs(op)).isdisjoint(lagging):
            return None
    uses = use_counts(loop.body)
    if any(op.acc in in_flight and uses[op.acc] > 1 for op in firsts):
        return None
    operands = delayed[0].operands if delayed else [last.a]
    late = _downstream(
        rest, lagging, [op for op in rest if not set(op.results).isdisjoint(operands)]
    )
    if not all(map(_may_wait, late)) or max(_slots_held(early).values(), default=0) > _MOST_HELD:
        return None
    middle = [op for op in rest if op not in late]
    return Rotation(loop, early, middle, late, tail, releases, last, is_tensor_bound)


def _may_wait(op: Op) -> bool:
    """Whether an op may run later than it stands. A load could come to see a later store."""
    return not any(inner.must_stay() or isinstance(inner, Access) for inner in op.walk())


def _slots_held(early: Sequence[Op]) -> Counter[Ring]:
    """No slot is released until all the first products are done."""
    return Counter(op.ring for op in early if isinstance(op, Receive))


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


def rotate(plan: Rotation, warpgroups: int) -> Sequence[Value]:
    """Emit the rotated loop, and return what stands for the results of the old one."""
    loop, last = plan.loop, plan.last
    takes_turns = warpgroups > 1 and plan.may_take_turns
    each_trip, first_trip = (takes_turns, False) if plan.is_tensor_bound else (False, takes_turns)
    # A trip hands on what the tail needs, and the carried values that do not wait for the tail.
    delayed = {x for op in plan.tail for x in op.results}
    crossing = plan.crossing
    prompt = {
        x: updated
        for x, updated in zip(loop.carried, loop.updated, strict=True)
        if updated not in delayed
    }

    def copy(ops: Iterable[Op], copies: Copies) -> None:
        for op in ops:
            append(clone(op, copies))

    def finish(ops: Sequence[Op], copies: Copies, pending: int, stays_late: bool = False) -> None:
        done = append(Await(tuple(copies[op.result] for op in ops), pending, stays_late))
        copies.update(zip((op.result for op in ops), done.results, strict=True))

    def handed_on(copies: Copies) -> Values:
        return tuple(copies.get(x, x) for x in (*crossing, *prompt.values()))

    def taken_over(state: Values) -> tuple[Copies, Copies]:
        """The values of the trip before, and those of this one."""
        previous = dict(zip(crossing, state, strict=False))
        return previous, dict(zip(prompt, state[len(crossing) :], strict=True))

    def finish_tail(previous: Copies, copies: Copies, stays_late: bool) -> None:
        finish([last], previous, 0, stays_late)
        copy(plan.releases, previous)
        pairs = zip(loop.carried, loop.updated, strict=True)
        copies.update({x: previous[updated] for x, updated in pairs if x not in prompt})

    for release in plan.releases:
        release.ring.require(2)
    for ring, held in _slots_held(plan.early).items():
        ring.require(held)

    with new_region() as rotated:
        copies = dict(zip(loop.body.arguments, (loop.start, *loop.initial), strict=True))
        copy([TakeTurn()] * first_trip + plan.early, copies)
        finish(plan.firsts, copies, 0)
        copy(plan.middle + plan.late + [PassTurn()] * first_trip, copies)
        initial = handed_on(copies)

        with new_region(loop.index.type, *(x.type for x in initial)) as body:
            previous, copies = taken_over(body.arguments[1:])
            copies[loop.index] = body.arguments[0]
            first = next(i for i, op in enumerate(plan.early) if is_asynchronous(op))
            copy(plan.early[:first], copies)
            copy([TakeTurn()] * each_trip + plan.early[first:], copies)
            copy(plan.tail + [PassTurn()] * each_trip, previous)
            finish(plan.firsts, copies, 1)
            copy(plan.middle, copies)
            finish_tail(previous, copies, stays_late=True)
            copy(plan.late, copies)
            body.yields = handed_on(copies)
        second = apply("add", loop.start, loop.step)
        stop = loop.stop
        if not (isinstance(loop.step.op, Literal) and loop.step.op.number == 1):  # it may wrap
            stop = apply("where", apply("less", loop.start, second), stop, second)

        previous, copies = taken_over(append(For(second, stop, loop.step, initial, body)).results)
        copy(plan.tail, previous)
        finish_tail(previous, copies, stays_late=False)
        rotated.yields = tuple(copies[x] for x in loop.carried)
    has_trips = apply("less", loop.start, loop.stop)
    return append(If(has_trips, rotated, Region(yields=loop.initial))).results
