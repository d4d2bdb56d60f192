"""One thread block, and the order in which its threads run.

Threads at the same instruction run together. When they diverge, the lowest instruction goes
first, which brings them together again. A seed other than 0 also deals the warps into cohorts
that take turns, so that some warps run far ahead of others.
"""

from functools import cached_property

import numpy as np

from .clocks import Clocks
from .errors import DeadlockError, SimulationError
from .spaces import Spaces

STOP = -1  # what a step returns when it has parked, moved or ended its threads
_TRIPS_PER_TURN = 256


class Lanes:
    """The threads that run an instruction together."""

    def __init__(self, mask, whole=False):
        self.mask = mask
        self.index = mask.nonzero()[0]
        self.whole = whole  # there are no other threads whose registers matter
        self.converged = set()  # the unit sizes (32, 128) of which these are known to be whole

    @cached_property
    def warpgroups(self):
        return set((self.index >> 7).tolist())

    def units(self, size):
        """The warps (32) or warpgroups (128) present, when each is present in full."""
        return (self.index[::size] // size).tolist()


class Registers(dict):
    """An array over the block's threads for each register. Arrays are replaced, never changed."""

    def __init__(self, block):
        self.block = block

    def __missing__(self, key):
        self[key] = self.block.program.initial_value(key, self.block)
        return self[key]


class Block:
    def __init__(self, launch, index, cluster):
        self.launch, self.index, self.program = launch, index, launch.program
        self.size = self.program.size
        self.live = np.arange(self.size) < self.program.threads
        self.registers = Registers(self)
        self.clocks = Clocks(self.live)
        self.spaces = Spaces(self, self.program.static_shared_bytes + launch.shared_bytes)
        self.pc = 0
        self.polled = False  # the running threads looked at something that another may change
        self._units = {}
        self._ready = {self.program.entry: self.live.copy()}
        self._resting = {}
        self._parked = {}  # (what is awaited, pc) to threads
        self._live_count = self.program.threads
        self.cluster = cluster
        cluster.join(self)

    def unit(self, kind):
        """This block's instance of a piece of hardware, such as its mbarriers."""
        if kind not in self._units:
            self._units[kind] = kind(self)
        return self._units[kind]

    def resume(self, pc, mask):
        _merge(self._ready, pc, mask)

    def park(self, awaited, mask):
        """Hold threads at this instruction. `awaited` describes itself for deadlock reports."""
        _merge(self._parked, (awaited, self.pc), mask)

    def wake(self, awaited, advance=0):
        for key in [key for key in self._parked if key[0] == awaited]:
            self.resume(key[1] + advance, self._parked.pop(key))

    def unpark_here(self, awaited):
        return self._parked.pop((awaited, self.pc), None)

    def exit(self, mask):
        self.live &= ~mask
        self._live_count = np.count_nonzero(self.live)
        for unit in self._units.values():
            unit.threads_exited()

    def run(self):
        """Run until the block ends (True) or can only wait for other blocks (False)."""
        for pc, mask in self._resting.items():
            self.resume(pc, mask)
        self._resting = {}
        try:
            while self._ready:
                self._run_threads(*self._choose())
            if self._resting:
                return False
            if not self._parked:
                for unit in self._units.values():
                    unit.block_ended()
                return True
            if self.cluster.size > 1:  # another block may yet wake them
                self.launch.note_trip(polled=True)
                return False
        except SimulationError as error:
            where = f"\n  at: {self.program.describe(self.pc)}\n  in: {self._title}"
            raise type(error)(f"{error}{where}") from None
        raise DeadlockError(f"deadlock: every thread waits\n{self.describe_waits()}")

    def describe_waits(self):
        waits = [(mask, f"wait for {awaited}", pc) for (awaited, pc), mask in self._parked.items()]
        waits += [(mask, "go round a loop", pc) for pc, mask in self._resting.items()]
        lines = [
            f"  threads {_ranges(mask)} {what}\n    at: {self.program.describe(pc)}"
            for mask, what, pc in waits
        ]
        return "\n".join([*lines, f"  in: {self._title}"])

    @property
    def _title(self):
        return f"block {self.index} of {self.program.name}"

    @cached_property
    def _cohorts(self):
        random = self.launch.random
        if random is None:
            return []
        count = random.integers(2, 4)
        cohort_of = random.integers(count, size=self.size // 32).repeat(32)
        return [cohort_of == cohort for cohort in range(count)]

    def _choose(self):
        if not self._cohorts:
            pc = min(self._ready)
            return pc, self._ready.pop(pc)
        if self.launch.random.random() < 0.25:
            self._cohorts.append(self._cohorts.pop(0))
        cohort, pc = next(
            (cohort, pc)
            for cohort in self._cohorts
            for pc in sorted(self._ready)
            if (self._ready[pc] & cohort).any()
        )
        mask = self._ready.pop(pc)
        if (mask & ~cohort).any():
            self._ready[pc] = mask & ~cohort
        return pc, mask & cohort

    def _run_threads(self, pc, mask):
        lanes = Lanes(mask)
        lanes.whole = len(lanes.index) == self._live_count
        steps, trips = self.program.steps, 0
        meeting = self._next_meeting(pc)
        while pc < meeting:
            self.pc = pc
            target = steps[pc](self, lanes)
            if target is None:
                pc += 1
            elif target == STOP:
                return
            elif target > pc:
                pc = target
            else:
                pc, trips = target, trips + 1
                polled, self.polled = self.polled, False  # a barrier may lie between the two
                self.launch.note_trip(polled)
                if polled or trips == _TRIPS_PER_TURN:
                    _merge(self._resting, pc, mask)
                    return
                meeting = self._next_meeting(pc - 1)
        self.resume(pc, mask)

    def _next_meeting(self, pc):
        return min((other for other in self._ready if other > pc), default=len(self.program.steps))


class Unit:
    """State that one family of instructions keeps for a block."""

    def __init__(self, block):
        self.block = block

    def threads_exited(self):
        pass

    def block_ended(self):
        pass


def _merge(groups, key, mask):
    groups[key] = groups[key] | mask if key in groups else mask


def _ranges(mask):
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    spans = [f"{start}-{stop - 1}" if stop - start > 1 else str(start) for start, stop in edges]
    return ", ".join(spans[:6]) + (", ..." if len(spans) > 6 else "")
