"""Takes a loop's work out from under a branch, so that every trip runs it.

A `while` arrives as a loop whose body sits under its test. If it counts, it becomes a `For`:

    while k * 64 < n:  work;  k += 1     ->    for k in range(k, cdiv(n, 64)):  work

Otherwise the test moves to the end. Trips that only skip a product get a loop of their own:

    for k in range(n):                         k = the first with wanted(k)
        if wanted(k):  work              ->    if there is one, repeat:
                                                   work;  k = the next with wanted(k)
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from tile.dtypes import bool_, int32, int64
from tile.ir.builder import append, emit, new_region
from tile.ir.core import Function, Op, Region, Value, Values
from tile.ir.rewrite import append_clones, rewrite
from tile.ir.uses import use_counts
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.integers import limits
from tile.lowering.analysis.sizes import tile_elements
from tile.lowering.ops.hints import InRange
from tile.lowering.passes.building import is_call, next_index, precedes
from tile.ops.control import For, If, Loop, Repeat
from tile.ops.creation import Literal, literal
from tile.ops.matmul import Mma
from tile.ops.memory import Access
from tile.ops.pointwise import apply
from tile.ops.reductions import Fold
from tile.passes.simplify import simplify


def canonicalise_loops(function: Function, facts: Facts) -> None:
    def canonicalise(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Loop) or not (guarded := _guarded(op, facts)):
            return None
        return _as_counted(guarded, facts) or _as_seeking(guarded, uses)

    replaced, uses = dict[Value, Value](), use_counts(function.body)
    rewrite(function.body, canonicalise, replaced)
    for _ in range(3 * bool(replaced)):  # each shows the next that a carried value never changes
        simplify(function)


def _multiplies(ops: Sequence[Op]) -> bool:
    return any(isinstance(inner, Mma) for op in ops for inner in op.walk())


@dataclass(frozen=True)
class _Guarded:
    """A loop with all its products and effects in one arm of a branch.

    Its state is the arguments of its body: a `For`'s index, and the carried values.
    """

    loop: Loop
    branch: If
    works_when: bool
    index_range: tuple[int, int]

    @property
    def arm(self) -> Region:
        return self.branch.then if self.works_when else self.branch.otherwise

    @property
    def idle_arm(self) -> Region:
        return self.branch.otherwise if self.works_when else self.branch.then

    def in_arm(self, value: Value, works: bool) -> Value:
        """What a value of the body is in the trips that work, or in those that do not."""
        if value.op is not self.branch:
            return value
        return (self.arm if works else self.idle_arm).yields[self.branch.results.index(value)]

    def goes_on(self, works: bool) -> bool | None:
        """Whether a `Repeat` makes another trip after such a one, if that is known."""
        if not isinstance(self.loop, Repeat):
            return None
        again = self.in_arm(self.loop.body.yields[0], works)
        if again is self.branch.condition:
            return works == self.works_when
        return bool(again.op.bits) if isinstance(again.op, Literal) else None

    def before_branch(self, state: Values) -> dict[Value, Value]:
        copies = dict(zip(self.loop.body.arguments, state, strict=True))
        if isinstance(self.loop, For):
            copies[self.loop.index] = emit(InRange(state[0], *self.index_range))
        ops = self.loop.body.ops
        append_clones(ops[: ops.index(self.branch)], copies)
        return copies

    def emit_works(self, state: Values) -> Value:
        condition = self.before_branch(state).get(self.branch.condition, self.branch.condition)
        return condition if self.works_when else apply("bitwise_not", condition)

    def emit_trip(self, state: Values, works: bool) -> tuple[Value, Values]:
        """Whether the loop goes on after a trip that works or does not, and its state then."""
        loop, arm, copies = (
            self.loop,
            self.arm if works else self.idle_arm,
            self.before_branch(state),
        )
        copies[self.branch.condition] = literal(works == self.works_when, bool_)
        append_clones(arm.ops, copies)
        copies.update(zip(self.branch.results, [copies.get(x, x) for x in arm.yields], strict=True))
        append_clones(loop.body.ops[loop.body.ops.index(self.branch) + 1 :], copies)
        yields = tuple(copies.get(x, x) for x in loop.body.yields)
        if not isinstance(loop, For):
            return yields[0], yields[1:]
        following, exists = next_index(state[0], loop.stop, loop.step)
        return exists, (following, *yields)


def _guarded(loop: Loop, facts: Facts) -> _Guarded | None:
    holders = [op for op in loop.body.ops if _multiplies([op])]
    if not holders and isinstance(loop, Repeat):
        return _guarded_tiles(loop)
    if len(holders) != 1 or not isinstance(branch := holders[0], If):
        return None
    known = facts[loop.index] if isinstance(loop, For) else None
    index_range = (known.low, known.high) if known else (0, 0)
    guarded = _Guarded(loop, branch, _multiplies(branch.then.ops), index_range)
    rest = [*(op for op in loop.body.ops if op is not branch), *guarded.idle_arm.ops]
    if _multiplies(rest) or any(inner.must_stay() for op in rest for inner in op.walk()):
        return None
    return guarded


def _guarded_tiles(loop: Repeat) -> _Guarded | None:
    """A `while` that updates tiles, which would otherwise be merged twice on every trip."""
    branches = [op for op in loop.body.ops if op.regions and not isinstance(op, Fold)]
    if len(branches) != 1 or not isinstance(branch := branches[0], If):
        return None
    guarded = _Guarded(loop, branch, True, (0, 0))
    rest = [*(op for op in loop.body.ops if op is not branch), *branch.otherwise.walk()]
    is_plain = not any(op.must_stay() or isinstance(op, Access) for op in rest)
    has_tiles = any(tile_elements(result) > 1 for result in branch.results)
    return guarded if is_plain and has_tiles and guarded.goes_on(works=False) is False else None


def _as_counted(guarded: _Guarded, facts: Facts) -> Sequence[Value] | None:
    loop, condition = guarded.loop, guarded.branch.condition
    test = condition.op
    is_while = (guarded.goes_on(True), guarded.goes_on(False)) == (True, False)
    if not (is_while and guarded.works_when and test and is_call(condition, "less")):
        return None
    (position, end), idle = test.operands, [guarded.in_arm(x, False) for x in loop.updated]
    counter, scale = _with_constant(position, "mul") or (position, 1)
    if counter not in loop.carried or counter.dtype not in (int32, int64):
        return None
    slot = loop.carried.index(counter)
    stepped, step = _with_constant(guarded.in_arm(loop.updated[slot], True), "add") or (None, 0)
    if stepped is not counter or idle != list(loop.carried) or not _is_invariant(end, loop):
        return None
    start, (least, most) = facts[loop.initial[slot]], limits(counter.dtype)
    furthest = max(start.high * scale, facts[end].high - 1 + step * scale)
    if start.low * scale < least or furthest > most:
        return None

    end = guarded.before_branch(loop.initial).get(end, end)
    stop = apply("cdiv", end, literal(scale, end.dtype))
    with new_region(counter.type, *(x.type for x in loop.initial)) as body:
        index, *state = body.arguments
        state[slot] = index
        _, body.yields = guarded.emit_trip(tuple(state), works=True)
    return append(
        For(loop.initial[slot], stop, literal(step, end.dtype), loop.initial, body)
    ).results


def _with_constant(value: Value, function: str) -> tuple[Value, int] | None:
    """The `x` and the positive `n` of `function(x, n)`."""
    if value.op and is_call(value, function):
        for x, other in (value.op.operands, value.op.operands[::-1]):
            if isinstance(other.op, Literal) and other.op.number > 0:
                return x, int(other.op.number)
    return None


def _is_invariant(value: Value, loop: Loop) -> bool:
    changing = set(loop.body.arguments)
    for op in loop.body.ops:
        if op.regions or isinstance(op, Access) or not changing.isdisjoint(op.operands):
            changing.update(op.results)
    return value not in changing


def _as_seeking(guarded: _Guarded, used: Container[Value]) -> Sequence[Value]:
    loop = guarded.loop
    state, is_running = loop.initial, literal(True, bool_)
    if isinstance(loop, For):
        state, is_running = (loop.start, *state), precedes(loop.start, loop.stop, loop.step)
    is_running, state = _seek(guarded, used, is_running, state)
    with new_region() as entered:
        with new_region(*(x.type for x in state)) as body:
            again, updated = _seek(guarded, used, *guarded.emit_trip(body.arguments, works=True))
            body.yields = (again, *updated)
        entered.yields = append(Repeat(state, body)).results
    return append(If(is_running, entered, Region(yields=state))).results[isinstance(loop, For) :]


def _seek(
    guarded: _Guarded, used: Container[Value], is_running: Value, state: Values
) -> tuple[Value, Values]:
    """Run the trips that do no work. Give whether one that does follows, and the state then."""

    def is_idle(is_running: Value, state: Values) -> Value:
        with new_region() as test:
            test.yields = (apply("bitwise_not", guarded.emit_works(state)),)
        return emit(If(is_running, test, Region(yields=(is_running,))))

    skips = is_idle(is_running, state)
    with new_region() as skipping:
        if guarded.goes_on(works=False) is False:
            last = guarded.emit_trip(state, works=False)[1]
            columns = zip(guarded.loop.results, last, state, strict=True)
            final = (new if result in used else old for result, new, old in columns)
            skipping.yields = (literal(False, bool_), *final)
        else:
            with new_region(is_running.type, *(x.type for x in state)) as body:
                again, updated = guarded.emit_trip(body.arguments[1:], works=False)
                body.yields = (is_idle(again, updated), again, *updated)
            skipping.yields = append(Repeat((is_running, *state), body)).results
    found, *rest = append(If(skips, skipping, Region(yields=(is_running, *state)))).results
    return found, tuple(rest)
