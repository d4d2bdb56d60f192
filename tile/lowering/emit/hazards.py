"""Places barriers, from a trace of who touches which memory.

The emitters say what they read and write, and leave a gap in the code before each access. Once
buffers have addresses, one walk finds the accesses that could race, and fills their gaps.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tile.ir.core import Op
from tile.lowering.emit.words import LateConstant
from tile.lowering.emit.writer import Lines
from tile.lowering.ops.rings import Ring


@dataclass(eq=False)
class Buffer:
    """Bytes of shared memory."""

    size: int
    alignment: int
    address: LateConstant
    offset: int = 0

    def overlaps(self, other: Buffer) -> bool:
        return self.offset < other.offset + other.size and other.offset < self.offset + self.size


Memory = Buffer | Ring | frozenset[int]  # the last are alias groups of global memory


class Use(NamedTuple):
    memory: Memory
    writes: bool
    is_bulk: bool = False  # a TMA store, which goes on after the instruction
    # Uses with equal peers need no order: the pieces of one op, or one kind of commuting update.
    peers: Op | str | None = None

    def races(self, other: Use) -> bool:
        if not (self.writes or other.writes) or (self.peers and self.peers == other.peers):
            return False
        if isinstance(self.memory, Buffer):
            return isinstance(other.memory, Buffer) and self.memory.overlaps(other.memory)
        if isinstance(self.memory, Ring):
            return self.memory is other.memory
        return isinstance(other.memory, frozenset) and bool(self.memory & other.memory)


@dataclass(eq=False)
class Touch:
    use: Use
    gap: Lines
    needs_barrier: bool = False
    needs_drain: bool = False  # TMA stores must complete first


@dataclass(frozen=True)
class InFlight:
    """An earlier touch is still going on here, whatever barriers have come since."""

    use: Use


@dataclass(eq=False)
class Turn:
    """A warpgroup takes or passes its turn at the tensor cores, by the code in `lines`."""

    is_taken: bool
    lines: Lines


class Barrier:
    """A barrier that is there for reasons of its own."""


@dataclass(eq=False)
class Move:
    """A tile's elements go to other threads. Only `explain()` looks at this."""

    is_by_shuffles: bool = False


@dataclass
class Nest:
    """Control flow: one of the arms runs, or the only arm runs any number of times."""

    arms: list[list[Event]] = field(default_factory=list)
    repeats: bool = False
    is_block_loop: bool = False  # its trips are unordered blocks
    carried: frozenset[Use] = frozenset()  # from one trip into the next, as far as is known


Event = Touch | InFlight | Turn | Barrier | Move | Nest


def flattened(events: list[Event]) -> Iterator[Event]:
    for event in events:
        yield event
        for arm in event.arms if isinstance(event, Nest) else ():
            yield from flattened(arm)


def is_barrier(event: Event) -> bool:
    return isinstance(event, Barrier) or (isinstance(event, Touch) and event.needs_barrier)


def has_barrier_in_turn(events: list[Event]) -> bool:
    """Such a barrier would wait for ever, for the warpgroups that are waiting for their turn."""
    is_in_turn = False
    for event in flattened(events):
        if isinstance(event, Turn):
            is_in_turn = event.is_taken
        elif is_in_turn and is_barrier(event):
            return True
    return False


def mark_hazards(events: list[Event], pending: frozenset[Use] = frozenset()) -> frozenset[Use]:
    """Mark the touches that race with one since the last barrier, and return those left pending."""
    for event in events:
        if isinstance(event, Nest):
            pending = _mark_nest(event, pending)
            continue
        if isinstance(event, Touch):
            rivals = [use for use in pending if use.races(event.use)]
            event.needs_barrier |= bool(rivals)
            event.needs_drain |= any(use.is_bulk for use in rivals)
        if is_barrier(event):
            drained = isinstance(event, Touch) and event.needs_drain
            pending = frozenset(use for use in pending if use.is_bulk and not drained)
        if isinstance(event, Touch | InFlight):
            pending |= {event.use}
    return pending


def _mark_nest(nest: Nest, pending: frozenset[Use]) -> frozenset[Use]:
    if not nest.repeats:
        return frozenset().union(*(mark_hazards(arm, pending) for arm in nest.arms))
    while True:
        # An inner loop goes on from its last visit, or each level would double the work.
        pending |= nest.carried
        left = mark_hazards(nest.arms[0], pending)
        # The pieces of one trip do need an order with those of the next.
        left = frozenset(
            use._replace(peers=None) if isinstance(use.peers, Op) else use for use in left
        )
        if nest.is_block_loop:
            left = frozenset(use for use in left if not isinstance(use.memory, frozenset))
        if left <= pending:
            return pending
        nest.carried |= left - pending


def lifetimes(events: list[Event]) -> dict[Buffer, range]:
    """From each buffer's first touch to its last. A loop that uses an older buffer keeps it."""
    spans: dict[Buffer, range] = {}
    clock = 0

    def visit(arm: list[Event]) -> None:
        nonlocal clock
        for event in arm:
            start = clock = clock + 1
            if isinstance(event, Touch) and isinstance(buffer := event.use.memory, Buffer):
                spans[buffer] = range(spans[buffer].start if buffer in spans else clock, clock + 1)
            elif isinstance(event, Nest):
                for inner in event.arms:
                    visit(inner)
                for buffer, span in spans.items() if event.repeats else ():
                    if span.start < start < span.stop:
                        spans[buffer] = range(span.start, clock + 1)

    visit(events)
    return spans
