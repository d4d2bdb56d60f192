"""Loads, stores and atomics."""

import numpy as np

from ..decoder import DTYPES, SCOPES, instruction, no_effect
from ..floats import odd_sum
from ..parser import Variable
from ..races import ATOMIC_READ, ATOMIC_WRITE, READ, WRITE
from .clusters import Member
from .floating import format_of, is_float, maximum, minimum

_ORDERS = ("relaxed", "acquire", "release", "acq_rel", "volatile")


def _common_modifiers(d, address_operand):
    """The space, the type, the vector's length, and whether the access is a strong one."""
    space, strong = d.space(), d.take(*_ORDERS)
    d.take(*SCOPES)
    d.take("weak")
    d.take("ca", "cg", "cs", "lu", "cv", "wb", "wt")
    d.drop_cache_hints()
    base = d.scope.find(d.address_parts(address_operand)[0])
    if space == "param" and isinstance(base, Variable):
        space = d.program.space_of(base)
    return space, d.type(), int((d.take("v2", "v4", "v8") or "v1")[1:]), bool(strong)


def _rows(values, threads):
    """[element, thread] values as a row of bytes for each active thread."""
    return values.T.take(threads, axis=0).view(np.uint8)


@instruction("ld", "ldu")
def load(d):
    is_remote = "shared::cluster" in d.modifiers
    space, kind, count, strong = _common_modifiers(d, d.operands[1])
    d.take("nc")
    address, write = d.address(d.operands[1], space), d.targets(d.operands[0], kind)
    dtype, access = DTYPES[kind], ATOMIC_READ if strong else READ

    def run(block, lanes):
        addresses = address(block.registers, lanes.index)
        size = count * dtype.itemsize
        if is_remote:
            rows = block.unit(Member).load(addresses, size, lanes.index)
        else:
            rows = block.spaces.load(space, addresses, size, lanes.index, kind=access)
        write(block.registers, lanes, rows.view(dtype).T)
        block.polled |= strong

    return run


@instruction("st")
def store(d):
    space, kind, _, strong = _common_modifiers(d, d.operands[0])
    address, read = d.address(d.operands[0], space), d.sources(d.operands[1], kind)
    access = ATOMIC_WRITE if strong else WRITE

    def run(block, lanes):
        rows = _rows(read(block.registers), lanes.index)
        block.spaces.store(
            space, address(block.registers, lanes.index), rows, lanes.index, kind=access
        )

    return run


_UPDATES = {
    "add": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def update_function(name, kind, flush):
    """What an atomic leaves in memory, from the old value and its operands."""
    if not is_float(kind):
        return _UPDATES[name]
    form = format_of(kind)
    function = {"add": np.add if kind == "f64" else odd_sum, "min": minimum, "max": maximum}[name]
    tidy = form.flush if flush and kind == "f32" else lambda x: x

    def update(*operands):
        result = function(*(tidy(form.decode(operand.view(form.bits))) for operand in operands))
        return form.encode(tidy(result)).view(DTYPES[kind])

    return update


def _turns(offsets, random):
    """Index sets in which no offset repeats, so that colliding threads go one after another."""
    order = random.permutation(len(offsets)) if random else np.arange(len(offsets))
    order = order[np.argsort(offsets[order], kind="stable")]
    ordered = offsets[order]
    rank = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return [order[rank == turn] for turn in range(rank.max() + 1)]


def _note_bytes(spaces, buffer, offsets, threads, expected, desired):
    """A byte that is swapped for itself, beside one that changes, is not written.

    It may lie just past the end of an allocation, which the hardware maps in whole pages.
    """
    differs = (expected ^ desired).view(np.uint8) != 0
    for byte in range(2):
        counts = differs[:, byte] | ~differs.any(axis=1) & (offsets + byte < buffer.size)
        if counts.any():
            places = buffer.offsets(buffer.base + offsets[counts] + byte, 1, threads[counts])
            spaces.note(buffer, ATOMIC_WRITE, places, 1, threads[counts])


@instruction("atom", "red")
def atomic(d):
    result = d.operands.pop(0) if d.name == "atom" else None
    space, kind, count, _ = _common_modifiers(d, d.operands[0])
    name = d.expect(*_UPDATES)
    d.take("noftz")
    # Adding float32 flushes subnormals in global memory, and keeps them in shared memory.
    in_shared, in_global = (update_function(name, kind, flush) for flush in (False, True))
    address = d.address(d.operands[0], space)
    readers = [d.sources(operand, kind) for operand in d.operands[1:]]
    write, dtype = result and d.targets(result, kind), DTYPES[kind]
    size = count * dtype.itemsize
    swaps_bytes = name == "cas" and size == 2

    def run(block, lanes):
        registers, spaces, threads = block.registers, block.spaces, lanes.index
        operands = [_rows(read(registers), threads).view(dtype) for read in readers]
        seen = np.empty((len(threads), count), dtype)
        for buffer, offsets, part in spaces.locate(
            space, address(registers, threads), 1 if swaps_bytes else size, threads, size
        ):
            update = in_shared if buffer is spaces.shared else in_global
            positions = np.arange(len(threads))[part]
            if swaps_bytes:
                _note_bytes(spaces, buffer, offsets, threads[part], *(x[part] for x in operands))
            else:
                spaces.note(buffer, ATOMIC_WRITE, offsets, size, threads, part=part)
            for turn in _turns(offsets, block.launch.random):
                seen[positions[turn]] = old = buffer.read(offsets[turn], size).view(dtype)
                new = update(old, *(operand[positions[turn]] for operand in operands))
                buffer.write(offsets[turn], new.view(np.uint8))
                if new.tobytes() != old.tobytes():
                    block.launch.note_progress()
        if write:
            write(registers, lanes, seen.T)
            block.polled = True

    return run


@instruction("prefetch", "prefetchu")
def prefetch(d):
    d.space()
    d.take("L1", "L2", "tensormap")
    d.drop_cache_hints()
    return no_effect


@instruction("createpolicy")
def create_cache_policy(d):
    d.modifiers.clear()
    d.operands[1:] = ["0"]
    return d.compute(lambda policy: policy, "b64", "b64")
