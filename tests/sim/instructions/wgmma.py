"""A warpgroup's instructions: `wgmma` and `setmaxnreg`.

A wgmma is computed when it is issued. Until the wait that retires it, its shared operands count
as being read and its registers as busy, so nothing can tell that it finished early.
"""

from collections import defaultdict, deque
from functools import lru_cache

import numpy as np

from ..block import STOP, Unit
from ..decoder import DTYPES, Decoder, instruction, uniform
from ..errors import RaceError, UnsupportedError, UsageError
from ..memory import swizzled
from .matrix import accumulate, check_fragment, operand_matrix, shape_of, values_of
from .warp import collective

_SWIZZLE_SPANS = (16, 128, 64, 32)  # by the top two bits of a descriptor
_ACCUMULATORS = {"f16": ("f16", "f32"), "bf16": ("f32",), "tf32": ("f32",)}
_ACCUMULATORS |= dict.fromkeys(("e4m3", "e5m2"), ("f16", "f32")) | dict.fromkeys(
    ("s8", "u8"), ("s32",)
)


class Warpgroup:
    def __init__(self):
        self.fenced = False
        self.groups = deque()  # of (time of commit, what is known once the group is over)
        self.issued = 0
        self.retired = 0
        self.results = {}  # register to the time of the wgmma that writes it
        self.inputs = {}  # register to the time of the wgmma that reads it


class Warpgroups(Unit):
    def __init__(self, block):
        super().__init__(block)
        self.states = defaultdict(Warpgroup)

    def each(self, lanes):
        """(number, state, threads) of each warpgroup among `lanes`, which holds them whole."""
        for number, threads in zip(lanes.units(128), lanes.index.reshape(-1, 128), strict=True):
            yield number, self.states[number], threads


def _mask_of(block, number):
    return np.arange(block.size) >> 7 == number


@lru_cache(maxsize=1024)
def _chunk_addresses(descriptor, rows, transposed):
    """The 16-byte chunks of an operand: [row, half of k], or [8 rows, k] if it is MN-major."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = _SWIZZLE_SPANS[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise UnsupportedError("the simulator does not know descriptors with a base offset")
    if transposed:
        chunk, k = np.ogrid[: rows // 8, :16]
        across, down = (stride, leading) if span == 16 else (leading, stride)
        offsets = chunk * 16 % span + chunk * 16 // span * across + k % 8 * span + k // 8 * down
    else:
        row, half = np.ogrid[:rows, :2]
        offsets = row % 8 * span + row // 8 * stride + half * (leading if span == 16 else 16)
    return swizzled(start + offsets.ravel(), span)


def _shared_operand(d, operand, kind, rows, transposed, per_warp):
    """A reader of an operand in shared memory, as [row, k]. Each warp reads all of B."""
    descriptor = d.source(operand, "b64")

    def read(block, number, threads):
        chosen = uniform(descriptor(block.registers)[threads], "a wgmma descriptor")
        addresses = _chunk_addresses(chosen, rows, transposed)
        agents = np.full(len(addresses), block.clocks.wgmma + number)
        if per_warp:
            readers = [threads[::32].repeat(len(addresses) // 4)]
        else:
            readers = [
                np.full(len(addresses), t) for t in block.clocks.representatives(threads[::32])
            ]
        for reader in readers:
            chunks = block.spaces.load("shared", addresses, 16, reader, agents, async_proxy=True)
        values = values_of(chunks, kind)
        return (values.reshape(-1, 16, 8).transpose(0, 2, 1) if transposed else values).reshape(
            rows, -1
        )

    return read


def _register_operand(d, operand, kind):
    fragment = d.sources(operand, "b32")
    return lambda block, _, threads: operand_matrix(
        fragment(block.registers).take(threads, axis=1), kind, 16
    )


def _options(d, a_kind, a_in_registers):
    """The sign of the product, and whether A and B are MN-major."""
    options = [d.integer(operand) for operand in d.operands[4:]]
    signs = 0 if a_kind in ("s8", "u8") else 2
    transposes = (1 if a_in_registers else 2) if a_kind in ("f16", "bf16") else 0
    if len(options) != signs + transposes:
        raise UsageError(f"expected {4 + signs + transposes} operands")
    a_transposed, b_transposed = [0, 0, *options[signs:]][-2:]
    return int(np.prod(options[:signs])), a_transposed, b_transposed


@instruction("wgmma.mma_async.sync.aligned")
def multiply(d):
    d.needs_hopper(exactly=True)
    (m, n, k), saturates = shape_of(d), d.take("satfinite")
    kind, a_kind, b_kind = d.type(), d.type(), d.type()
    n_step = 16 if kind == "s32" and n > 32 else 8
    valid_shape = m == 64 and n % n_step == 0 and n <= 256 and k * DTYPES[a_kind].itemsize == 32
    if not valid_shape or kind not in _ACCUMULATORS.get(a_kind, ()):
        raise UsageError("wgmma has no such shape for these types")
    result, a, b, keep = d.operands[:4]
    check_fragment(d, result, kind, 16 * n)
    sign, a_transposed, b_transposed = _options(d, a_kind, a[0] == "{")
    if a[0] == "{":
        check_fragment(d, a, a_kind, 16 * k)
        read_a, inputs = _register_operand(d, a, a_kind), list(d.read)
    else:
        read_a, inputs = _shared_operand(d, a, a_kind, m, a_transposed, per_warp=True), []
    read_b = _shared_operand(d, b, b_kind, n, b_transposed, per_warp=False)
    keeps, keys = d.source(keep, "pred"), [d.register(name).key for name in d.elements(result)]

    def run(block, lanes):
        registers = block.registers
        accumulator = np.frombuffer(bytearray().join([registers[key] for key in keys]), np.uint32)
        accumulator = accumulator.reshape(len(keys), -1)
        for number, state, threads in block.unit(Warpgroups).each(lanes):
            if not state.fenced:
                raise UsageError("the warpgroup's first wgmma comes before any wgmma.fence")
            _check_idle(block, state.results, inputs, state.retired, "reads")
            product = (
                read_a(block, number, threads).reshape(m, k) @ read_b(block, number, threads).T
            )
            own = accumulator[:, threads[0] : threads[0] + 128]
            kept = own if uniform(keeps(registers)[threads], "scale-d") else None
            own[:] = accumulate(
                kept, (product if sign > 0 else -product).reshape(4, 16, n), kind, saturates
            )
            state.issued = block.clocks.now
            state.results.update(dict.fromkeys(keys, state.issued))
            state.inputs.update(dict.fromkeys(inputs, state.issued))
        registers.update(zip(keys, accumulator, strict=True))

    return collective(run, 128)


@instruction("wgmma.fence.sync.aligned")
def fence(d):
    d.needs_hopper(exactly=True)

    def run(block, lanes):
        for _, state, _ in block.unit(Warpgroups).each(lanes):
            state.fenced = True

    return collective(run, 128)


@instruction("wgmma.commit_group.sync.aligned")
def commit(d):
    def run(block, lanes):
        clocks = block.clocks
        for number, state, _ in block.unit(Warpgroups).each(lanes):
            clock = clocks.empty()
            clock[0, clocks.wgmma + number] = state.issued
            if state.inputs:  # it cannot end before all four warps have loaded their part of A
                clock[0, clocks.any_lane + 4 * number :][:4] = state.issued
            state.groups.append((state.issued, clock))

    return collective(run, 128)


@instruction("wgmma.wait_group.sync.aligned")
def wait(d):
    pending = d.integer(d.operands[0])

    def run(block, lanes):
        for number, state, _ in block.unit(Warpgroups).each(lanes):
            while len(state.groups) > pending:
                state.retired, clock = state.groups.popleft()
                block.clocks.acquire(_mask_of(block, number), clock)

    return collective(run, 128)


def _is_copy(d):
    return d.name == "mov" and all(map(d.is_register, d.operands))


def registers_to_watch(program):
    """The registers of every wgmma, and those that moves copy them to."""
    if "wgmma" not in program.module.text:
        return set()
    watched, copies = set(), defaultdict(list)
    for pc, statement in enumerate(program.statements):
        if "wgmma.mma_async" in statement.text:
            d = Decoder(program, pc)
            fragments = (d.elements(operand) for operand in d.operands[:2] if operand[0] == "{")
            watched.update(d.register(name).key for names in fragments for name in names)
        elif statement.text.startswith("mov") and _is_copy(d := Decoder(program, pc)):
            copies[d.register(d.operands[1]).key].append(d.register(d.operands[0]).key)
    unvisited = list(watched)
    while unvisited:
        found = set(copies[unvisited.pop()]) - watched
        watched |= found
        unvisited += found
    return watched


def _check_idle(block, busy, keys, retired, verb):
    for key in keys:
        if busy.get(key, 0) > retired:
            raise RaceError(
                f"this {verb} {key.partition('#')[0]} before the wait for the wgmma that uses it"
                f"\n  earlier: {block.program.describe(block.clocks.history[busy[key]])}"
            )


def watch_registers(d, step):
    """Wrap a step that uses a wgmma's registers, to check that they are not busy.

    LLVM copies accumulators that are in flight, and ptxas removes those copies. So a plain move
    is allowed, and makes its target busy too.
    """
    watched = d.program.wgmma_registers
    if not watched or d.name.startswith("wgmma"):
        return step
    read, written = ([key for key in keys if key in watched] for keys in (d.read, d.written))
    if not read and not written:
        return step
    is_copy = _is_copy(d)

    def run(block, lanes):
        for number, state in block.unit(Warpgroups).states.items():
            if state.issued > state.retired and number in lanes.warpgroups:
                _check_idle(block, state.inputs, written, state.retired, "writes")
                if is_copy:
                    state.results[written[0]] = state.results.get(d.read[0], 0)
                else:
                    _check_idle(block, state.results, read, state.retired, "reads")
                    _check_idle(block, state.results, written, state.retired, "writes")
        return step(block, lanes)

    return run


class RegisterPool(Unit):
    """Registers for each thread of a warpgroup. The pool holds only what the block gave up."""

    def __init__(self, block):
        super().__init__(block)
        tuning = block.program.kernel.tuning
        if not {"maxnreg", "reqntid", "maxntid"} & set(tuning):
            raise UsageError("setmaxnreg needs a kernel that declares its threads or its registers")
        fitting = 65536 // (block.size * tuning.get("minnctapersm", (1,))[0]) // 8 * 8
        at_launch = min(fitting, 256, *tuning.get("maxnreg", ()))
        self.held = defaultdict(lambda: at_launch)
        self.free = 0

    def __str__(self):
        return f"registers, of which {self.free} are free; warpgroups hold {dict(self.held)}"


@instruction("setmaxnreg")
def set_register_count(d):
    d.needs_hopper(exactly=True)
    for modifier in ("sync", "aligned", "u32"):
        d.expect(modifier)
    sign, count = 1 if d.expect("inc", "dec") == "inc" else -1, d.integer(d.operands[0])
    if count % 8 or not 24 <= count <= 256:
        raise UsageError("the register count must be a multiple of 8 from 24 to 256")

    def run(block, lanes):
        pool = block.unit(RegisterPool)
        for number in lanes.units(128):
            extra = count - pool.held[number]
            if extra * sign < 0:
                raise UsageError(
                    f"the warpgroup holds {pool.held[number]} registers for each thread"
                )
            if extra > pool.free:
                block.park(pool, _mask_of(block, number))
                continue
            pool.held[number], pool.free = count, pool.free - extra
            block.resume(d.pc + 1, _mask_of(block, number))
        if sign < 0:
            block.wake(pool)
        return STOP

    return collective(run, 128)
