"""Named barriers, mbarriers and fences."""

from collections import deque

import numpy as np

from ..block import STOP, Lanes, Unit
from ..clocks import COPY
from ..decoder import DTYPES, SCOPES, Decoder, instruction, no_effect, uniform
from ..errors import RaceError, UsageError
from ..memory import SHARED_WINDOW
from .clusters import Member, rank_and_address
from .control import label
from .warp import live_warp

_MAX_COUNT = 2**20 - 1
_MBARRIER_MARK = np.frombuffer(b"mbarrier", np.uint8)[None]


class NamedBarrier:
    """One use of a barrier, from its first arrival to its last. A count of 0 is every thread."""

    def __init__(self, block, number, count):
        self.block, self.number, self.count = block, number, count
        self.warps = np.zeros(block.size // 32, bool)
        self.waiting = np.zeros(block.size, bool)
        self.votes = np.zeros(block.size, bool)
        self.clock = block.clocks.empty()
        self.deliveries = []

    def __str__(self):
        return (
            f"barrier {self.number}, where {32 * self.warps.sum()} of {self.expected} have arrived"
        )

    @property
    def expected(self):
        return self.count or 32 * (self.block.live.reshape(-1, 32).any(axis=1) | self.warps).sum()

    def open_if_full(self):
        if 32 * np.count_nonzero(self.warps) < self.expected:
            return False
        clocks = self.block.clocks
        if not self.count and not self.block.live.all():
            np.maximum(self.clock, clocks.release(~self.block.live), out=self.clock)
        clocks.acquire(self.waiting, self.clock)
        for deliver in self.deliveries:
            deliver(self)
        self.block.wake(self, advance=1)
        return True


class NamedBarriers(Unit):
    def __init__(self, block):
        super().__init__(block)
        self.open = {}

    def arrive(self, number, count, mask, waits):
        if not 0 <= number < 16 or count % 32 or count > self.block.size:
            raise UsageError(f"barrier {number} for {count} threads is not valid in this block")
        if number not in self.open:
            self.open[number] = NamedBarrier(self.block, number, count)
        barrier, warps = self.open[number], mask.reshape(-1, 32).any(axis=1)
        if (count or self.block.size) != (barrier.count or self.block.size):
            raise UsageError(f"this arrival counts {count or 'all'} threads at {barrier}")
        if (barrier.warps & warps).any():
            raise UsageError(f"a warp arrives twice at {barrier}")
        barrier.warps |= warps
        if 32 * np.count_nonzero(barrier.warps) > barrier.expected:
            raise UsageError(f"too many threads arrive at {barrier}")
        np.maximum(barrier.clock, self.block.clocks.release(mask), out=barrier.clock)
        if waits:
            barrier.waiting |= mask
            self.block.park(barrier, mask)
        return barrier

    def settle(self):
        self.open = {number: b for number, b in self.open.items() if not b.open_if_full()}

    threads_exited = settle


@instruction("bar", "barrier")
def named_barrier(d):
    d.take("cta")
    d.take("aligned")
    mode = d.expect("sync", "arrive", "red")
    reduction = _barrier_reduction(d) if mode == "red" else None
    number, count = (d.source(operand, "u32") for operand in [*d.operands, "0"][:2])

    def run(block, lanes):
        barriers, numbers = block.unit(NamedBarriers), number(block.registers)
        for chosen in set(numbers[lanes.index].tolist()):
            mask = lanes.mask & (numbers == chosen)
            expected = uniform(count(block.registers)[mask], "the barrier's thread count")
            barrier = barriers.arrive(chosen, expected, mask, waits=mode != "arrive")
            if reduction:
                reduction(block, barrier, mask)
        barriers.settle()
        return None if mode == "arrive" else STOP

    return live_warp(run)


def _barrier_reduction(d):
    function = {"and": np.all, "or": np.any, "popc": np.sum}[d.expect("and", "or", "popc")]
    kind = d.type()
    write, vote = d.target(d.operands.pop(0), kind), d.source(d.operands.pop(), "pred")

    def contribute(block, barrier, mask):
        def deliver(barrier):
            outcome = function(barrier.votes[barrier.waiting])
            write(block.registers, Lanes(mask), np.full(block.size, outcome, DTYPES[kind]))

        barrier.votes |= vote(block.registers) & mask
        barrier.deliveries.append(deliver)

    return contribute


class MBarrier:
    """Asynchronous arrivals and bytes stay `in_flight` until a thread cannot go on without them."""

    def __init__(self, block, address, count, stamp):
        self.block, self.address, self.count, self.stamp = block, address, count, stamp
        self.phase, self.pending, self.bytes = 0, count, 0
        self.in_flight = deque()  # of (arrivals, bytes, clock)
        self.gathered = block.clocks.empty()
        self.published = None
        self.remote, self.published_remote = {}, {}  # the same, for each other block's clock
        self.waits = np.zeros(block.clocks.warps, np.int32)  # when each warp last got through

    def __str__(self):
        return (
            f"phase {self.phase} of the mbarrier at shared address {self.address}, "
            f"which lacks {self.pending} of {self.count} arrivals and {self.bytes} bytes"
        )

    def update(self, arrivals=0, expected_bytes=0):
        if arrivals > self.pending:
            raise UsageError(f"{arrivals} arrivals are too many for {self}")
        self.pending -= arrivals
        self.bytes += expected_bytes
        if abs(self.bytes) > _MAX_COUNT:
            raise UsageError(f"the byte count overflows in {self}")
        if not self.pending and not self.bytes:
            self._check_no_warp_is_lapped()
            self.phase, self.pending = self.phase + 1, self.count
            self.published, self.published_remote = self.gathered.copy(), self.remote.copy()
            self.block.launch.note_progress()
            self.block.wake(self)

    def _check_no_warp_is_lapped(self):
        """A wait names only a parity, so one that could start after the next phase might hang."""
        clocks = self.block.clocks
        lapped = np.flatnonzero(clocks.warp_times(self.gathered) < self.waits)
        if len(lapped):
            earlier = self.block.program.describe(clocks.history[self.waits[lapped[0]]])
            raise RaceError(
                f"race: phase {self.phase} of the mbarrier at shared address {self.address} can "
                f"end before warp {lapped[0]} has waited for the phase before\n  earlier: {earlier}"
            )

    def let_through(self, mask):
        clocks = self.block.clocks
        clocks.tick(self.block.pc)
        self.waits[mask.reshape(-1, 32).any(axis=1)] = clocks.now
        if self.published is not None:
            clocks.acquire(mask, self.published)
        known = self.block.unit(Member).known
        for member, clock in self.published_remote.items():
            known[member] = np.maximum(known.get(member, 0), clock)

    def land_later(self, landed_bytes, agent):
        """Bytes from another block, which say nothing of how far this one's warps have come."""
        clock = self.block.clocks.empty()
        clock[0, agent] = self.block.clocks.now
        self.in_flight.append((0, landed_bytes, clock))
        self.block.wake(self)

    def signal_later(self, arrivals, landed_bytes, agents, threads):
        clock = self.block.clocks.signal(_mask_of(self.block, threads), agents)
        self.in_flight.append((arrivals, landed_bytes, clock))
        self.block.wake(self)

    def has_passed(self, parity):
        while self.phase & 1 == parity and self.in_flight:
            arrivals, landed_bytes, clock = self.in_flight.popleft()
            np.maximum(self.gathered, clock, out=self.gathered)
            self.update(arrivals, -landed_bytes)
        return self.phase & 1 != parity


class MBarriers(Unit):
    def __init__(self, block):
        super().__init__(block)
        self.at = {}

    def initialise(self, address, count, thread):
        if not 1 <= count <= _MAX_COUNT:
            raise UsageError(f"an mbarrier cannot count {count} arrivals")
        self.block.spaces.shared.write(self._offset(address, thread), _MBARRIER_MARK)
        stamp = self.block.clocks.tick(self.block.pc) | thread
        self.at[address] = MBarrier(self.block, address, count, stamp)

    def find(self, address, threads):
        thread = 0 if threads is None else threads[0]
        held = self.block.spaces.shared.read(self._offset(address, thread), 8)
        if address not in self.at or held.tobytes() != _MBARRIER_MARK.tobytes():
            raise RaceError(
                f"the mbarrier at shared address {address} is not initialised, or was overwritten"
            )
        barrier = self.at[address]
        if threads is None:
            return barrier
        late = self.block.clocks.unordered(threads, np.full(len(threads), barrier.stamp))
        if len(late):
            raise RaceError(
                f"race: thread {threads[late[0]]} uses the mbarrier at shared address {address}, "
                "and no barrier orders that after its initialisation"
            )
        return barrier

    def _offset(self, address, thread):
        return self.block.spaces.shared.offsets(np.array([address]), 8, thread)

    def block_ended(self):
        for barrier in self.at.values():
            if any(landed_bytes for _, landed_bytes, _ in barrier.in_flight):
                raise RaceError(
                    f"the block ends, and nothing has waited for the bulk load of {barrier}"
                )


def _mbarrier_address(d, operand):
    space = d.space()
    address = d.address(operand, space)
    window = SHARED_WINDOW if space == "generic" else 0
    return lambda registers, threads: address(registers, threads) - window


def _mbarrier_operand(d, operand):
    """A function that gives each mbarrier that the active threads name, with those threads."""
    may_be_remote = "shared::cluster" in d.modifiers
    address = _mbarrier_address(d, operand)
    d.take("release", "acquire")
    d.take(*SCOPES)
    d.expect("b64")

    def each(block, lanes):
        addresses = address(block.registers, lanes.index)
        for chosen in sorted(set(addresses.tolist())):
            threads = lanes.index[addresses == chosen]
            rank, own = rank_and_address(chosen) if may_be_remote else (-1, chosen)
            owner = block if rank < 0 else block.unit(Member).reach(rank, threads).block
            # The cluster's barrier has ordered another block's after its initialisation.
            yield owner.unit(MBarriers).find(own, threads if owner is block else None), threads

    return each


def _mask_of(block, threads):
    mask = np.zeros(block.size, bool)
    mask[threads] = True
    return mask


@instruction("mbarrier.init")
def initialise_mbarrier(d):
    address, count = _mbarrier_address(d, d.operands[0]), d.source(d.operands[1], "u32")
    d.expect("b64")

    def run(block, lanes):
        for thread, chosen in zip(lanes.index, address(block.registers, lanes.index), strict=True):
            block.unit(MBarriers).initialise(
                int(chosen), int(count(block.registers)[thread]), thread
            )

    return run


@instruction("mbarrier.inval")
def invalidate_mbarrier(d):
    each = _mbarrier_operand(d, d.operands[0])

    def run(block, lanes):
        for barrier, _ in each(block, lanes):
            del block.unit(MBarriers).at[barrier.address]

    return run


@instruction("mbarrier.arrive")
def arrive(d):
    expects_bytes, relaxed = d.take("expect_tx"), d.take("relaxed")
    if len(d.operands) > 2:
        d.needs_hopper()
    each, write = _mbarrier_operand(d, d.operands[1]), d.target(d.operands[0], "b64")
    amount = d.source([*d.operands, "1"][2], "u32")

    def run(block, lanes):
        states = np.zeros(block.size, np.uint64)
        for barrier, threads in each(block, lanes):
            states[threads] = barrier.phase
            total = int(amount(block.registers)[threads].sum())
            if not relaxed:
                known = block.clocks.release(_mask_of(block, threads))
                if barrier.block is block:
                    np.maximum(barrier.gathered, known, out=barrier.gathered)
                else:
                    member = block.unit(Member)
                    barrier.remote[member] = np.maximum(barrier.remote.get(member, 0), known)
            barrier.update(*((len(threads), total) if expects_bytes else (total, 0)))
        write(block.registers, lanes, states)

    return run


@instruction("mbarrier.expect_tx")
def expect_bytes(d):
    d.needs_hopper()
    d.take("relaxed")
    each, amount = _mbarrier_operand(d, d.operands[0]), d.source(d.operands[1], "u32")

    def run(block, lanes):
        for barrier, threads in each(block, lanes):
            barrier.update(expected_bytes=int(amount(block.registers)[threads].sum()))

    return run


@instruction("cp.async.mbarrier.arrive")
def arrive_after_copies(d):
    counted_already, each = d.take("noinc"), _mbarrier_operand(d, d.operands[0])

    def run(block, lanes):
        for barrier, threads in each(block, lanes):
            barrier.pending += 0 if counted_already else len(threads)
            barrier.signal_later(len(threads), 0, block.clocks.agent(COPY, threads), threads)

    return run


def _is_retried_at_once(d):
    following = Decoder(d.program, d.pc + 1)
    if following.name == "nanosleep":
        following = Decoder(d.program, d.pc + 2)
    retries = following.name == "bra" and following.guard == f"!{d.operands[0]}"
    return retries and label(following, following.operands[0]) == d.pc


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def wait(d):
    if d.name == "mbarrier.try_wait":
        d.needs_hopper()
    phase = d.source(d.operands[2], "u32" if d.take("parity") else "b64")
    each, write = _mbarrier_operand(d, d.operands[1]), d.target(d.operands[0], "pred")
    parks = _is_retried_at_once(d)  # spinning would come to the same, slowly

    def run(block, lanes):
        passed, parities = np.zeros(block.size, bool), phase(block.registers) & 1
        for barrier, threads in each(block, lanes):
            for parity in set(parities[threads].tolist()):
                mask = _mask_of(block, threads) & (parities == parity)
                if barrier.has_passed(parity):
                    passed |= mask
                    barrier.let_through(mask)
                elif parks:
                    block.park(barrier, mask)
        write(block.registers, lanes, passed)
        if np.count_nonzero(passed) == len(lanes.index):
            return None
        if not parks:
            block.polled = True
            return None
        if passed.any():
            block.resume(d.pc + 1, passed)
        return STOP

    return run


@instruction("fence", "membar")
def fence(d):
    """Memory is sequentially consistent here, so a fence between threads has nothing to do."""
    d.take("mbarrier_init")
    d.take("sc", "acq_rel", "acquire", "release")
    d.expect(*SCOPES, "gl")
    return no_effect


@instruction("fence.proxy.async")
def proxy_fence(d):
    d.needs_hopper()
    d.space()
    return lambda block, lanes: block.clocks.proxy_fence(lanes.mask)
