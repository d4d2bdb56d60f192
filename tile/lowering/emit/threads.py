"""The threads of one role: who each one is, and how they meet."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tile.ir.core import Op
from tile.lowering.emit import hazards
from tile.lowering.emit.allocation import SharedMemory
from tile.lowering.emit.hazards import Barrier, Buffer, Event, InFlight, Nest, Touch, Turn, Use
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Lines, Writer
from tile.lowering.layouts.digits import Digit, Weight
from tile.lowering.layouts.registers import Layout
from tile.lowering.target import WARP, Feature, Target

FIRST_TURN_BARRIER = 5  # after the block's own, and one for each team of each role


class _Preheader(NamedTuple):
    """A place just before a loop, for work that need not be repeated."""

    lines: Lines
    known: ChainMap[Hashable, Any]
    events: list[Event]


class Threads:
    def __init__(
        self,
        memory: SharedMemory,
        target: Target,
        lane: Word,
        warp: Word,
        warps: int,
        barrier_id: int,
        stays_converged: bool,
    ) -> None:
        self.writer: Writer = lane.writer
        self.memory = memory
        self.target = target
        self.lane, self.warp, self.warps = lane, warp, warps
        self.stays_converged = stays_converged
        self.trace: list[Event] = []
        self.causes: dict[Event, Op | None] = {}  # the op that was being emitted
        self._events = self.trace
        self._preheaders: list[_Preheader] = []
        self._pieces: Op | None = None
        self._divided: dict[Buffer, str] = {}
        self._barrier_id, self.team = barrier_id, lane.like(0)

    def word(self, name: str | int, type: str = "i32") -> Word:
        return Word(self.writer, type, str(name))

    @property
    def is_first(self) -> str:
        return (self.lane | self.warp).equals(0)

    @property
    def is_elected(self) -> str:
        """One lane of each warp, and always the same.

        After `elect.sync`, ptxas needs no loop over the lanes around a TMA instruction. But it
        then drops the predicate, so if the warp has diverged, each part runs the instruction.
        """
        if not (self.stays_converged and self.target.has(Feature.TMA)):
            return self.lane.equals(0)
        elect = "elect.sync _|$0, -1;"
        return self.writer.once(elect, lambda: self.writer.ptx(elect, outputs=["i1"])[0])

    def sum(self, layout: Layout, weight: Weight) -> Word:
        """The weighted sum of this thread's digits."""
        return digit_sum(self.lane, layout.lane, weight) + digit_sum(self.warp, layout.warp, weight)

    def is_owner(self, layout: Layout) -> str:
        """Of the threads that hold the same elements, whether this is the one that writes them."""
        if not layout.has_copies:
            return "true"
        masks = (
            sum((-1 if d.radix > 2 else 1) << i for i, d in enumerate(digits) if d.is_copy)
            for digits in (layout.lane, layout.warp)
        )
        return ((self.lane & next(masks)) | (self.warp & next(masks))).equals(0)

    def record(self, event: Event) -> None:
        self._events.append(event)
        if not isinstance(event, Nest):
            self.causes[event] = self.memory.user

    @contextmanager
    def recording_into(self, events: list[Event]) -> Iterator[None]:
        outer, self._events = self._events, events
        yield
        self._events = outer

    @contextmanager
    def loop(self, is_block_loop: bool = False) -> Iterator[None]:
        """Around the code of a loop, from just before its first branch."""
        before: list[Event] = []
        body: list[Event] = []
        self._preheaders.append(_Preheader(self.writer.placeholder(), self.writer.known, before))
        self.record(Nest([before]))
        self.record(Nest([body], repeats=True, is_block_loop=is_block_loop))
        with self.recording_into(body):
            yield
        self._preheaders.pop()

    @property
    def loop_depth(self) -> int:
        return len(self._preheaders)

    @contextmanager
    def outside_loops(self, depth: int) -> Iterator[None]:
        """Around code that goes before all the open loops but the `depth` outermost."""
        if depth >= self.loop_depth:
            yield
            return
        lines, known, events = self._preheaders[depth]
        with self.writer.at(lines, known), self.recording_into(events):
            yield

    @contextmanager
    def unordered(self, pieces: Op) -> Iterator[None]:
        """Around accesses to global memory that need no order among themselves."""
        self._pieces = pieces
        yield
        self._pieces = None

    def divide_among_warps(self, buffer: Buffer) -> None:
        """Each byte of the buffer is always touched by the same warp. It is claimed before the
        loop, so that no trip needs a barrier against an earlier tenant."""
        self._divided[buffer] = self.writer.fresh()
        if self.loop_depth:
            with self.outside_loops(self.loop_depth - 1):
                self.touch(buffer, writes=True)

    def _use(
        self,
        memory: hazards.Memory,
        writes: bool,
        is_bulk: bool = False,
        commutes_as: str | None = None,
    ) -> Use:
        if isinstance(memory, Buffer):
            return Use(memory, writes, is_bulk, self._divided.get(memory))
        return Use(memory, writes, is_bulk, commutes_as or self._pieces)

    def touch(
        self,
        memory: hazards.Memory | None,
        writes: bool,
        is_bulk: bool = False,
        commutes_as: str | None = None,
    ) -> None:
        """Announce an access. A ring's slot has no buffer: the ring's own ops order it."""
        if memory is not None:
            self.announce(self._use(memory, writes, is_bulk, commutes_as))
            if memory in self._divided:
                self.sync_warp()

    def make_visible(self, buffer: Buffer | None) -> Buffer | None:
        """Have any barrier that its readers need stand here, and not in a loop of theirs."""
        self.touch(buffer, writes=False)
        return buffer

    def announce(self, use: Use) -> None:
        self.record(Touch(use, self.writer.placeholder()))

    @contextmanager
    def touching(
        self, memory: hazards.Memory, writes: bool, commutes_as: str | None = None
    ) -> Iterator[None]:
        """Around an access that makes other touches on its way, any of which may be a barrier."""
        self.touch(memory, writes, commutes_as=commutes_as)
        yield
        self.record(InFlight(self._use(memory, writes, commutes_as=commutes_as)))

    @contextmanager
    def turn(self, is_taken: bool) -> Iterator[None]:
        """Around code that takes or passes a turn, which is dropped if turns could deadlock."""
        turn = Turn(is_taken, self.writer.placeholder())
        self.record(turn)
        with self.writer.at(turn.lines, self.writer.known.new_child()):
            yield

    def barrier(self) -> None:
        self.record(Barrier())
        self._sync()

    def sync_warp(self) -> None:
        self.writer.ptx("bar.warp.sync -1;")

    def _sync(self) -> None:
        if self.warps == 1:
            self.sync_warp()
        elif self.team.name == "0":
            self.writer.ptx(f"bar.sync {self._barrier_id}, {self.warps * WARP};")
        else:
            self.writer.ptx(f"bar.sync $0, {self.warps * WARP};", self.team + self._barrier_id)

    def drain_bulk_stores(self) -> None:
        self.writer.ptx("cp.async.bulk.wait_group 0; fence.proxy.async;")

    def place_barriers(self) -> bool:
        """Say whether that cost the warpgroups their turns."""
        hazards.mark_hazards(self.trace)
        drops_turns = hazards.has_barrier_in_turn(self.trace)
        for event in hazards.flattened(self.trace):
            if isinstance(event, Turn) and drops_turns:
                event.lines.clear()
            elif isinstance(event, Touch):
                with self.writer.at(event.gap, self.writer.known.new_child()):
                    if event.needs_drain:
                        self.drain_bulk_stores()
                    if event.needs_barrier:
                        self._sync()
        return drops_turns


def digit_sum(number: Word, digits: Sequence[Digit], weight: Weight) -> Word:
    """Read `number` as `digits`, of which only the last may be odd, and add up their weights."""
    total, position = number.like(0), 0
    while position < len(digits):
        # Digits whose weights double are one bit field.
        first, end = weight(digits[position]), position + 1
        while end < len(digits) and weight(digits[end]) == first << (end - position):
            end += 1
        if first:
            field = number >> position
            total += (
                field if end == len(digits) else field & ((1 << (end - position)) - 1)
            ) * first
        position = end
    return total
