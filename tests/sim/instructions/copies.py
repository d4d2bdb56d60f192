"""Asynchronous copies: `cp.async`, and the bulk tensor copies of TMA.

A copy takes its source when it is issued, and counts as in flight until a wait ends it: any
access that is not ordered after that wait is a race. A bulk store reaches global memory only at
its wait, or when the block ends.
"""

import numpy as np

from ..block import Unit
from ..clocks import BULK_READ, BULK_WRITE, COPY
from ..decoder import DTYPES, instruction, no_effect
from ..errors import AccessError, RaceError, UnsupportedError, UsageError
from ..memory import PARAMETERS, REGION_BITS, swizzled
from ..parser import split_operands
from ..races import ATOMIC_WRITE, WRITE
from ..tensor_map import TensorMap
from .access import update_function
from .barriers import MBarriers
from .clusters import Member

_GROUPS_KEPT = 64
_KINDS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "int32": "s32", "uint32": "u32"}
_FLOAT_REDUCTIONS = {"f32": ("add",), **dict.fromkeys(("f16", "bf16"), ("add", "min", "max"))}


class CopyGroups(Unit):
    """For each thread, the times of its latest commits, newest first."""

    def __init__(self, block):
        super().__init__(block)
        self.commits = np.zeros((block.size, _GROUPS_KEPT), np.int32)

    def commit(self, threads):
        self.commits[threads, 1:] = self.commits[threads, :-1]
        self.commits[threads, 0] = self.block.clocks.now

    def wait(self, kind, threads, pending):
        self.block.clocks.finish(kind, threads, self.commits[threads, pending])


class BulkGroups(CopyGroups):
    def __init__(self, block):
        super().__init__(block)
        self.stores = []  # of (thread, time, buffer, offsets, rows, how), not yet in global memory

    def land(self, finished):
        for thread, time, buffer, offsets, rows, combine in self.stores:
            if time <= finished[thread] and buffer:
                buffer.write(offsets, combine(buffer.read(offsets, rows.shape[1]), rows))
        self.stores = [store for store in self.stores if store[1] > finished[store[0]]]

    def block_ended(self):
        clocks = self.block.clocks
        for thread, time, *_ in self.stores:
            if time > clocks.finished(BULK_READ)[thread]:
                raise RaceError(
                    f"the block ends while a bulk store of thread {thread} may still read "
                    f"shared memory\n  earlier: {self.block.program.describe(clocks.history[time])}"
                )
        self.land(np.full(self.block.size, clocks.now))


@instruction("cp.async.ca", "cp.async.cg")
def copy(d):
    d.drop_cache_hints()
    d.expect("shared", "shared::cta")
    d.expect("global")
    target, source = d.address(d.operands[0], "shared"), d.address(d.operands[1], "global")
    size = d.integer(d.operands[2])
    if size not in ((4, 8, 16) if d.name.endswith("ca") else (16,)):
        raise UsageError(f"{d.name} cannot copy {size} bytes")
    last = d.operands[-1]
    ignores = d.is_register(last) and d.register(last).bits == 1
    amount = d.source(last, "pred" if ignores else "u32")

    def run(block, lanes):
        registers, spaces, threads = block.registers, block.spaces, lanes.index
        amounts = amount(registers).take(threads)
        amounts = size * ~amounts if ignores else amounts
        addresses, agents = source(registers, threads), block.clocks.agent(COPY, threads)
        rows = np.zeros((len(threads), size), np.uint8)
        for length in set(amounts.tolist()) - {0}:
            if length > size:
                raise UsageError(f"cp.async is told to read {length} of its {size} bytes")
            part = amounts == length
            rows[part, :length] = _read_prefix(
                spaces, addresses[part], length, size, threads[part], agents[part]
            )
        spaces.store("shared", target(registers, threads), rows, threads, agents)

    return run


def _read_prefix(spaces, addresses, length, size, threads, agents):
    if length == size:
        return spaces.load("global", addresses, size, threads, agents)
    spaces.locate("global", addresses, length, threads, alignment=size)
    piece = length & -length
    count = length // piece
    pieces = (addresses[:, None] + piece * np.arange(count)).ravel()
    return spaces.load(
        "global", pieces, piece, threads.repeat(count), agents.repeat(count)
    ).reshape(-1, length)


@instruction("cp.async.commit_group", "cp.async.bulk.commit_group")
def commit(d):
    groups = BulkGroups if "bulk" in d.name else CopyGroups
    return lambda block, lanes: block.unit(groups).commit(lanes.index)


@instruction("cp.async.wait_group")
def wait_for_copies(d):
    pending = d.integer(d.operands[0])
    return lambda block, lanes: block.unit(CopyGroups).wait(COPY, lanes.index, pending)


@instruction("cp.async.wait_all")
def wait_for_all_copies(d):
    def run(block, lanes):
        block.unit(CopyGroups).commit(lanes.index)
        block.unit(CopyGroups).wait(COPY, lanes.index, 0)

    return run


@instruction("cp.async.bulk.wait_group")
def wait_for_bulk_stores(d):
    d.needs_hopper()
    only_reads, pending = d.take("read"), d.integer(d.operands[0])

    def run(block, lanes):
        groups = block.unit(BulkGroups)
        groups.wait(BULK_READ, lanes.index, pending)
        if not only_reads:
            groups.wait(BULK_WRITE, lanes.index, pending)
            groups.land(block.clocks.finished(BULK_WRITE))

    return run


@instruction("cp.async.bulk.prefetch")
def bulk_prefetch(d):
    d.needs_hopper()
    d.modifiers.clear()
    return no_effect


class AcquiredMaps(Unit):
    """TMA caches the maps in global memory, so a thread must fence each one before it uses it."""

    def __init__(self, block):
        super().__init__(block)
        self.known = set()  # of (thread, address)

    def check(self, thread, address):
        is_parameter = address >> REGION_BITS == PARAMETERS >> REGION_BITS
        if not is_parameter and (thread, address) not in self.known:
            raise RaceError(
                f"race: thread {thread} uses a tensor map in global memory, "
                "with no fence.proxy.tensormap of its own before that"
            )


@instruction("fence.proxy.tensormap::generic")
def acquire_map(d):
    d.needs_hopper()
    d.expect("acquire")
    d.expect("gpu", "sys")
    address = d.address(d.operands[0])
    if d.integer(d.operands[1]) != 128:
        raise UsageError("a tensor map has 128 bytes")

    def run(block, lanes):
        addresses = address(block.registers, lanes.index).tolist()
        block.unit(AcquiredMaps).known.update(zip(lanes.index.tolist(), addresses, strict=True))

    return run


class _Box:
    """One thread's tensor copy: where its box lies in global and in shared memory."""

    def __init__(self, block, thread, map_address, corner, shared_address, stores):
        self.block, self.thread = block, thread
        if map_address % 64:
            raise AccessError("misaligned: a tensor map must lie at a multiple of 64 bytes")
        block.unit(AcquiredMaps).check(thread, map_address)
        self.map = TensorMap.decode(block.launch.memory.view(map_address, 128).tobytes())
        self.corner = corner
        self._check(shared_address)
        block.launch.memory.view(self.map.address, 1)  # an H100 touches it for a box outside
        self.piece, addresses, self.inside = self.map.pieces(corner, stores)
        self.addresses = addresses[self.inside]
        chunks = shared_address + np.arange(0, self.map.box_bytes, 16)
        self.chunks = swizzled(chunks, self.map.swizzle or 16)

    def _check(self, shared_address):
        tensor = self.map
        if len(self.corner) != len(tensor.shape):
            raise UsageError(
                f"{len(self.corner)} coordinates for a map of {len(tensor.shape)} axes"
            )
        if shared_address % 128:
            raise AccessError(
                f"misaligned: a box at shared address {shared_address}, not a multiple of 128"
            )
        if self.corner[0] * tensor.item_size % 16:
            raise AccessError(f"misaligned: the box at {self.corner} does not start on 16 bytes")
        if tensor.swizzle not in (0, tensor.box[0] * tensor.item_size):
            raise UnsupportedError("the simulator knows only swizzles as wide as the box's rows")

    def _actors(self, addresses, agent):
        return np.full(len(addresses), self.thread), np.full(len(addresses), agent)

    def load(self, barrier_address, ranks):
        spaces, tensor = self.block.spaces, self.map
        barrier = self.block.unit(MBarriers).find(barrier_address, np.array([self.thread]))
        agent = self.block.clocks.mbarrier_agent(barrier_address)
        rows = np.zeros((len(self.inside), self.piece), np.uint8)
        if len(self.addresses):
            actors = self._actors(self.addresses, agent)
            rows[self.inside] = spaces.load(
                "global", self.addresses, self.piece, *actors, async_proxy=True
            )
        if tensor.element == "tfloat32":  # to nearest even, as measured on an H100
            words = rows.view(np.uint32)
            is_nan = np.isnan(words.view(np.float32))
            words[...] = np.where(is_nan, 0x7FFFFFFF, words + 0xFFF + (words >> 13 & 1)) >> 13 << 13
        actors = self._actors(self.chunks, agent)
        spaces.store("shared", self.chunks, rows.reshape(-1, 16), *actors, async_proxy=True)
        barrier.signal_later(0, tensor.box_bytes, agent, self.thread)
        member = self.block.unit(Member)
        owners = [member.reach(rank, self.thread) for rank in ranks]
        if owners and member not in owners:
            raise UnsupportedError("the simulator knows only multicasts that include their sender")
        for owner in (owner for owner in owners if owner is not member):
            agent = owner.block.clocks.mbarrier_agent(barrier_address)
            member.write(owner, self.chunks, rows.reshape(-1, 16), agent)
            remote = owner.block.unit(MBarriers).find(barrier_address, None)
            remote.land_later(tensor.box_bytes, agent)

    def _combiner(self, reduction):
        if not reduction:
            return lambda old, new: new
        if self.map.element not in _KINDS:
            raise UsageError(f"a reduction needs a map of numbers, not {self.map}")
        kind = _KINDS[self.map.element]
        if reduction not in _FLOAT_REDUCTIONS.get(kind, (reduction,)):
            raise UsageError(f"a reduction cannot {reduction} {self.map.element}")
        update, dtype = update_function(reduction, kind, flush=False), DTYPES[kind]
        return lambda *rows: update(*(x.view(dtype) for x in rows)).astype(dtype).view(np.uint8)

    def store(self, reduction):
        spaces, clocks = self.block.spaces, self.block.clocks
        if min(self.corner) < 0:
            raise AccessError(f"out of bounds: a tensor store cannot start at {self.corner}")
        actors = self._actors(self.chunks, clocks.agent(BULK_READ, self.thread))
        rows = spaces.load("shared", self.chunks, 16, *actors, async_proxy=True)
        buffer = offsets = None
        if len(self.addresses):
            actors = self._actors(self.addresses, clocks.agent(BULK_WRITE, self.thread))
            [(buffer, offsets, _)] = spaces.locate("global", self.addresses, self.piece, actors[0])
            kind = ATOMIC_WRITE if reduction else WRITE
            spaces.note(buffer, kind, offsets, self.piece, *actors, async_proxy=True)
        rows = rows.reshape(-1, self.piece)[self.inside]
        store = self.thread, clocks.now, buffer, offsets, rows, self._combiner(reduction)
        self.block.unit(BulkGroups).stores.append(store)


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def tensor_copy(d):
    d.needs_hopper()
    d.drop_cache_hints()
    d.take("tile")
    rank, loads = int(d.expect("1d", "2d", "3d", "4d", "5d")[0]), d.space() == "shared"
    d.space()
    reduction = "reduce" in d.name and d.expect("add", "min", "max", "and", "or", "xor")
    d.expect("mbarrier::complete_tx::bytes" if loads else "bulk_group")
    map_operand, corner_operand = split_operands(d.operands[loads][1:-1])
    if len(d.elements(corner_operand)) != rank:
        raise UsageError(f"expected {rank} coordinates")
    tensor, corner = d.address(f"[{map_operand}]"), d.sources(corner_operand, "s32")
    shared = d.address(d.operands[not loads], "shared")
    barrier = d.address(d.operands[2], "shared") if loads else None
    masks = d.take("multicast::cluster") and d.source(d.operands[3], "u16")

    def run(block, lanes):
        registers = block.registers
        for thread in lanes.index:
            coordinates = corner(registers)[:, thread].tolist()
            map_address, address = int(tensor(registers, thread)), int(shared(registers, thread))
            box = _Box(block, thread, map_address, coordinates, address, stores=not loads)
            if loads:
                mask = int(masks(registers)[thread]) if masks else 0
                ranks = [rank for rank in range(mask.bit_length()) if mask >> rank & 1]
                box.load(int(barrier(registers, thread)), ranks)
            else:
                box.store(reduction)

    return run
