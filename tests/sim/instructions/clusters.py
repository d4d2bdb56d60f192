"""The barrier of a cluster, and its blocks' accesses to each other's shared memory.

Clocks are each block's own. So a block publishes its clock when it arrives, and a remote read may
see only the writes that this covers. The bytes that are read must then stay, and their block too,
until the reader has arrived again. A remote write needs the clock that an arrival on an mbarrier
brought from the block that it goes to.
"""

import numpy as np

from ..block import STOP, Unit
from ..clocks import AGENT_MASK, TIME_SHIFT
from ..decoder import instruction, uniform
from ..errors import AccessError, RaceError, UsageError
from ..races import WRITE, Access
from .warp import live_warp

_RANK_SHIFT = 24  # an address from `mapa` has the block's rank, plus one, above this bit


def rank_and_address(mapped):
    """The rank is -1 for an address that did not come from `mapa`."""
    return (mapped >> _RANK_SHIFT) - 1, mapped % (1 << _RANK_SHIFT)


def _covers(clock, stamps):
    return ((0 if clock is None else clock[0, stamps & AGENT_MASK]) >= stamps >> TIME_SHIFT).all()


class Cluster:
    def __init__(self, size):
        self.size, self.members, self.phase = size, {}, 0

    def __str__(self):
        return f"phase {self.phase} of the cluster's barrier"

    def join(self, block):
        self.members[block.index[0] % self.size] = block.unit(Member)

    def has_ended(self):
        return len(self.members) == self.size and all(x.has_ended for x in self.members.values())

    def settle(self):
        """Threads that have ended are not waited for."""
        members = self.members.values()
        if len(members) < self.size or not any(x.arrived.any() for x in members):
            return
        if any((x.block.live & ~x.arrived).any() for x in members):
            return
        self.phase += 1
        for member in members:
            member.end_phase()

    def check_unread(self, block, offsets, size):
        read = block.unit(Member).read_remotely
        if read is not None and read[offsets[:, None] + np.arange(size)].any():
            raise RaceError("race: a write to shared memory that another block may be reading")


class Member(Unit):
    def __init__(self, block):
        super().__init__(block)
        self.arrived = np.zeros(block.size, bool)
        self.passed = np.zeros(block.size, bool)  # their phase has ended, and they have yet to wait
        self.gathered = self.published = self.read_remotely = None
        self.has_ended = False
        self.known = {}  # clocks of the other members, from their arrivals on mbarriers here

    def arrive(self, mask, releases):
        if (mask & (self.arrived | self.passed)).any():
            raise UsageError("a thread arrives twice at the cluster's barrier, and has not waited")
        self.arrived |= mask
        if releases:
            clock = self.block.clocks.release(mask)
            self.gathered = clock if self.gathered is None else np.maximum(self.gathered, clock)
        self.block.cluster.settle()

    def end_phase(self):
        self.passed, self.arrived = self.arrived, np.zeros_like(self.arrived)
        self.published, self.read_remotely = self.gathered, None
        self.block.launch.note_progress()
        self.block.wake(self.block.cluster)

    def wait(self, mask):
        if self.passed[mask].all():
            self.passed &= ~mask
            if self.published is not None:
                self.block.clocks.acquire(mask, self.published)
            return None
        if not self.arrived[mask].all():
            raise UsageError("a thread waits at the cluster's barrier, and has not arrived")
        self.block.park(self.block.cluster, mask)
        return STOP

    def reach(self, rank, threads):
        """The member of that rank, which must now stay until the barrier's phase ends."""
        owner = self.block.cluster.members.get(rank)
        if owner is None or owner.has_ended or not self.block.cluster.phase:
            raise AccessError(f"block {rank} of the cluster is not known to be running")
        if (self.arrived | self.passed)[threads].any():
            raise RaceError("race: a remote access between an arrival and its wait")
        if owner.read_remotely is None:
            owner.read_remotely = np.zeros(len(owner.block.spaces.shared.bytes), bool)
        return owner

    def write(self, owner, addresses, rows, agent):
        """By TMA, as an `agent` of the other block."""
        shared, size = owner.block.spaces.shared, rows.shape[1]
        offsets, shadow = shared.offsets(addresses, size, 0), owner.block.spaces.shadow(shared)
        earlier = shadow.last_writes(offsets, size), shadow.last_reads(offsets, size)
        if not _covers(self.known.get(owner), np.concatenate(earlier)):
            raise RaceError("race: a multicast to bytes that the other block may still be using")
        stamps = np.full(len(offsets), owner.block.clocks.tick(self.block.pc) | agent)
        shadow.apply(Access(WRITE, offsets, size, np.zeros_like(offsets), stamps), check=False)
        shared.write(offsets, rows)

    def load(self, addresses, size, threads):
        ranks, addresses = rank_and_address(addresses)
        owner = self.reach(rank := uniform(ranks, "the block of a remote read"), threads)
        spaces, shared = owner.block.spaces, owner.block.spaces.shared
        offsets = shared.offsets(addresses, size, threads)
        stamps = spaces.shadow(shared).last_writes(offsets, size)
        if not stamps.all() or not _covers(owner.published, stamps):
            raise RaceError(f"race: a read of bytes that block {rank} has not published")
        owner.read_remotely[offsets[:, None] + np.arange(size)] = True
        return shared.read(offsets, size)

    def threads_exited(self):
        self.block.cluster.settle()

    def block_ended(self):
        if self.read_remotely is not None:
            raise RaceError("race: the block ends while another may be using its shared memory")
        self.has_ended = True


@instruction("barrier.cluster.arrive")
def arrive(d):
    d.needs_hopper()
    d.take("aligned")
    releases = d.take("release", "relaxed") != "relaxed"
    return live_warp(lambda block, lanes: block.unit(Member).arrive(lanes.mask, releases))


@instruction("barrier.cluster.wait")
def wait(d):
    d.needs_hopper()
    d.take("aligned")
    d.take("acquire")
    return live_warp(lambda block, lanes: block.unit(Member).wait(lanes.mask))


@instruction("mapa")
def map_address(d):
    d.needs_hopper()
    d.expect("shared::cluster")
    kind = d.expect("u32")
    write, (address, rank) = (
        d.target(d.operands[0], kind),
        (d.source(x, kind) for x in d.operands[1:]),
    )

    def run(block, lanes):
        ranks = rank(block.registers)
        if (ranks[lanes.index] >= block.cluster.size).any():
            raise UsageError(f"the cluster has only {block.cluster.size} blocks")
        write(block.registers, lanes, address(block.registers) | (ranks + 1) << _RANK_SHIFT)

    return run
