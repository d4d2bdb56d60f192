"""What must come before what, among the ops of one region."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tile.dtypes import bool_
from tile.ir.core import Op, Region, Value
from tile.ir.uses import inputs, use_counts
from tile.lowering.analysis.dependence import users, viewed
from tile.lowering.analysis.registers import is_matrix
from tile.lowering.ops.clusters import OfferParts
from tile.lowering.ops.products import Product, is_asynchronous
from tile.lowering.ops.rings import Receive, Release, Reserve, Ring, RingOp, Settle, SlotTile
from tile.lowering.ops.shared import FromShared, SharedType, SharedView
from tile.ops.control import Loop
from tile.ops.memory import Access
from tile.ops.pointwise import Pointwise
from tile.ops.views import View


def _buffer(tile: Value) -> Value:
    while isinstance(tile.op, SharedView):
        tile = tile.op.x
    return tile


def slot_of(tile: Value) -> Value | None:
    """The slot that a tile in shared memory lies in, if it is in a ring."""
    source = _buffer(tile).op
    return source.slot if isinstance(source, SlotTile) else None


def is_fence(op: Op) -> bool:
    """Whether an op has a schedule of its own inside, which nothing may be in flight across."""
    return isinstance(op, OfferParts) or any(
        is_asynchronous(inner) or isinstance(inner, RingOp)
        for region in op.regions
        for inner in region.walk()
    )


class Graph:
    """Any order of the ops that keeps to `after` and `awaits` means the same, and cannot hang.

    Waits on rings keep their order, which is the order in which the other roles serve them. A role
    holds at most `most_held` slots of a ring.
    """

    def __init__(self, region: Region, loop: Loop | None, most_held: int) -> None:
        self.region, self.ops = region, region.ops
        self.after: dict[Op, set[Op]] = {op: set() for op in self.ops}
        self.awaits: dict[Op, set[Op]] = {op: set() for op in self.ops}  # products that have ended
        self.products = [op for op in self.ops if is_asynchronous(op)]
        self.fences = {op for op in self.ops if is_fence(op)}
        self._uses = use_counts(region)
        self._follow_values()
        self._follow_memory()
        self._follow_rings(most_held)
        self._hold_back_masks()
        # The products that may stay in flight from one trip to the next, by their carried value.
        self.sums = dict(self._sums(loop)) if loop and most_held > 1 and not self.fences else {}
        self.streaming = {op for chain in self.sums.values() for op in chain}
        if loop:
            self._protect_carried(loop)
            self._protect_sums(loop)

    def _await(self, op: Op, product: Op) -> None:
        self.after[op].add(product)
        self.awaits[op].add(product)

    def _follow_values(self) -> None:
        started: list[Op] = []
        for op in self.ops:
            for value in inputs(op):
                if value.op in self.after and value.op is not op:
                    self.after[op].add(value.op)
                    if is_asynchronous(value.op) and not self.continues(op, value):
                        self.awaits[op].add(value.op)
            if op in self.fences:
                for earlier in started:
                    self._await(op, earlier)
            elif is_asynchronous(op):
                self.after[op].update(x for x in started if x in self.fences)
            if op in self.fences or is_asynchronous(op):
                started.append(op)
        for op in self.fences:
            self.awaits[op] -= self.fences

    def continues(self, op: Op, value: Value) -> bool:
        """Whether a product adds to `value`, and nothing else looks at that."""
        is_added_to = isinstance(op, Product) and op.acc is value and self._uses[value] == 1
        return is_added_to and is_asynchronous(op)

    def _follow_memory(self) -> None:
        """Effects keep their order, and reads their place among them.

        A ring's copy has landed once its slot is received, so that counts as the read. It may move
        up, since the producer keeps it behind whatever it could depend on.
        """
        effect: Op | None = None
        reads: list[Op] = []
        for op in self.ops:
            inner = [x for x in op.walk() if not isinstance(x, RingOp)]
            has_effect = any(x.must_stay() for x in inner) or op in self.fences
            is_read = any(isinstance(x, Access) for x in inner) or isinstance(op, Settle)
            if effect and (has_effect or is_read):
                self.after[op].add(effect)
            if has_effect:
                self.after[op].update(reads)
                effect, reads = op, []
            elif is_read or isinstance(op, Receive):
                reads.append(op)

    def _follow_rings(self, most_held: int) -> None:
        readers: dict[Value | None, list[Op]] = defaultdict(list)
        releases: dict[Ring, list[Op]] = defaultdict(list)
        previous: Op | None = None
        for op in self.ops:
            for slot in {slot_of(x) for x in inputs(op) if isinstance(x.type, SharedType)}:
                readers[slot].append(op)
            if isinstance(op, Release):
                self.after[op].update(readers[op.slot], releases[op.ring][-1:])
                self.awaits[op].update(filter(is_asynchronous, readers[op.slot]))
                self.after[op].update(x for x in self.fences if self._precedes(x, op))
                releases[op.ring].append(op)
            elif isinstance(op, RingOp) or op in self.fences:
                self.after[op].update([previous] if previous else [])
                previous = op
            if isinstance(op, Receive | Reserve) and len(releases[op.ring]) >= most_held:
                self.after[op].add(releases[op.ring][-most_held])
            elif op in self.fences:
                self.after[op].update(each[-1] for each in releases.values() if each)

    def _hold_back_masks(self) -> None:
        """A thread has few predicates, so a mask is made only once what it selects has ended."""
        takers = users(self.region)
        for op in reversed(self.ops):
            is_mask = isinstance(op, Pointwise | FromShared) and op.result.dtype is bool_
            if not (is_mask and is_matrix(op.result)):
                continue
            later, ended = self.descendants([op]), set(self.products)
            for user in takers[op.result]:
                earlier = self.ancestors([user]) if user in self.after else ()
                ended &= {product for each in earlier for product in self.awaits[each]}
            for product in ended - later:
                self._await(op, product)

    def _precedes(self, first: Op, second: Op) -> bool:
        return self.ops.index(first) < self.ops.index(second)

    def _sums(self, loop: Loop) -> Iterator[tuple[int, list[Op]]]:
        for place, (carried, value) in enumerate(zip(loop.carried, loop.updated, strict=True)):
            chain: list[Op] = []
            while (
                isinstance(op := value.op, Product)
                and op in self.products
                and self._uses[value] == 1
                and all(map(self._is_stable, (op.a, op.b)))
            ):
                chain.append(op)
                value = op.acc
            if chain and value is carried and self._uses[value] == 1:
                yield place, chain

    def _is_stable(self, operand: Value) -> bool:
        """Registers and a buffer that each trip writes would be overwritten while in use."""
        if not isinstance(operand.type, SharedType):
            return False
        slot = slot_of(operand)
        return slot not in self.region.yields if slot else _buffer(operand).op not in self.after

    def _protect_carried(self, loop: Loop) -> None:
        """A matrix for the next trip is made last, in registers that this trip is done with."""
        for value in filter(is_matrix, loop.updated):
            op = viewed(value).op
            if op in self.after and not isinstance(op, Product) and op is not None:
                later = self.descendants([op])
                for product in self.products:
                    if product not in later and product not in self.streaming:
                        self._await(op, product)

    def _protect_sums(self, loop: Loop) -> None:
        """ptxas waits for all products in flight before it reads a sum from the trip before."""
        sums = {
            x for x, new in zip(loop.carried, loop.updated, strict=True) if is_asynchronous(new.op)
        }
        for op in self.ops:
            is_read = not sums.isdisjoint(map(viewed, inputs(op)))
            if is_read and not isinstance(op, Product | View):
                earlier = self.ancestors([op])
                for product in self.products:
                    if product in earlier:
                        self._await(op, product)
                    else:
                        self.after[product].add(op)

    def descendants(self, roots: Sequence[Op]) -> set[Op]:
        found, count = set(roots), 0
        while count < len(found):  # again, since `_protect_carried` adds edges that point back
            count = len(found)
            for op in self.ops:
                if not found.isdisjoint(self.after[op]):
                    found.add(op)
        return found

    def ancestors(self, roots: Sequence[Op]) -> set[Op]:
        found, pending = set(roots), list(roots)
        while pending:
            news = self.after[pending.pop()] - found
            found |= news
            pending += news
        return found
