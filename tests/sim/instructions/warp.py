"""Instructions that the lanes of a warp run together, and the waiting that this takes."""

import numpy as np

from ..block import STOP, Lanes, Unit
from ..decoder import instruction

_REST_OF = {32: "the rest of their warp", 128: "the rest of their warpgroup"}
_ALL_LANES = 0xFFFFFFFF


class Convergence(Unit):
    def threads_exited(self):
        self.block.wake(_REST_OF[32])


def _ballot(mask):
    """For each thread, the bits of `mask` in its warp."""
    return np.packbits(mask, bitorder="little").view(np.uint32).repeat(32)


def _whole_units(mask, size):
    padded = np.concatenate([mask, np.zeros(-len(mask) % size, bool)])
    return padded.reshape(-1, size).all(axis=1).repeat(size)[: len(mask)]


def collective(step, size=32, members=None):
    """Hold threads back until their whole warp (or warpgroup) is here, and then run `step`.

    With `members`, a reader of a member mask, only the named lanes that still live are awaited.
    """
    awaited = _REST_OF[size]

    def run(block, lanes):
        if size in lanes.converged:
            return step(block, lanes)
        is_everyone = len(lanes.index) == block.size and not block.size % size
        if is_everyone or np.array_equal(_whole_units(lanes.mask, size), lanes.mask):
            lanes.converged.add(size)
            return step(block, lanes)
        earlier = block.unpark_here(awaited)
        here = lanes.mask if earlier is None else lanes.mask | earlier
        if members:
            ready = here & (members(block.registers) & _ballot(block.live & ~here) == 0)
        else:
            ready = _whole_units(here, size)
        if earlier is None and np.array_equal(ready, here):
            return step(block, lanes)
        if (here & ~ready).any():
            block.unit(Convergence)
            block.park(awaited, here & ~ready)
        if ready.any() and step(block, Lanes(ready)) is None:
            block.resume(block.pc + 1, ready)
        return STOP

    return run


def live_warp(step):
    """`collective`, for every lane that has not exited."""
    return collective(step, members=lambda registers: np.uint32(_ALL_LANES))


def _result_and_predicate(d, kind):
    value, _, predicate = (name.strip() for name in d.operands[0].partition("|"))
    return d.target(value, kind), d.target(predicate or "_", "pred")


@instruction("shfl.sync")
def shuffle(d):
    mode, kind = d.expect("up", "down", "bfly", "idx"), d.type()
    write, write_valid = _result_and_predicate(d, kind)
    value, selector, limits, members = (d.source(operand, kind) for operand in d.operands[1:])
    thread = np.arange(d.program.size)
    lane = thread & 31

    def route(registers):
        b, c = selector(registers) & 31, limits(registers)
        segment = c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        source = {
            "up": lane - b,
            "down": lane + b,
            "bfly": lane ^ b,
            "idx": lane & segment | b & ~segment,
        }[mode]
        valid = source >= bound if mode == "up" else source <= bound
        return np.where(valid, thread - lane + source, thread), valid

    fixed_route = None if any(map(d.is_register, d.operands[2:4])) else route(None)

    def run(block, lanes):
        sources, valid = fixed_route or route(block.registers)
        values = value(block.registers).take(sources)
        if 32 not in lanes.converged:  # a lane that is not here gives nothing useful
            values[~lanes.mask[sources]] = _ALL_LANES
        write(block.registers, lanes, values)
        write_valid(block.registers, lanes, valid)

    return collective(run, members=members)


@instruction("vote.sync")
def vote(d):
    mode, kind = d.expect("all", "any", "uni", "ballot"), d.type()
    write = d.target(d.operands[0], kind)
    choice, members = d.source(d.operands[1], "pred"), d.source(d.operands[2], "b32")

    def run(block, lanes):
        voters = _ballot(lanes.mask) & members(block.registers)
        ayes = _ballot(choice(block.registers)) & voters
        outcomes = {"all": ayes == voters, "any": ayes != 0, "ballot": ayes}
        write(
            block.registers,
            lanes,
            (ayes == voters) | (ayes == 0) if mode == "uni" else outcomes[mode],
        )

    return collective(run, members=members)


def _teams(lanes, members):
    """The threads that name the same members of the same warp, as masks."""
    names = np.where(lanes.mask, np.arange(len(members)) >> 5 << 32 | members, -1)
    return [names == name for name in np.unique(names[lanes.index])]


@instruction("redux.sync")
def reduce(d):
    functions = {"add": np.add, "min": np.minimum, "max": np.maximum}
    functions |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    function, kind = functions[d.expect(*functions)], d.expect("s32", "u32", "b32")
    write = d.target(d.operands[0], kind)
    value, members = d.source(d.operands[1], kind), d.source(d.operands[2], "b32")

    def run(block, lanes):
        values = value(block.registers).copy()
        for team in _teams(lanes, members(block.registers)):
            values[team] = function.reduce(values[team], dtype=values.dtype)
        write(block.registers, lanes, values)

    return collective(run, members=members)


@instruction("elect.sync")
def elect(d):
    d.needs_hopper()
    write, write_elected = _result_and_predicate(d, "b32")
    members, lane = d.source(d.operands[1], "b32"), np.arange(d.program.size) & 31

    def run(block, lanes):
        present = _ballot(lanes.mask) & members(block.registers)
        lowest = np.bitwise_count(~present & present - 1).astype(np.uint32)
        write(block.registers, lanes, lowest)
        write_elected(block.registers, lanes, lane == lowest)

    return collective(run, members=members)


@instruction("activemask")
def active_mask(d):
    write = d.target(d.operands[0], d.type())
    return lambda block, lanes: write(block.registers, lanes, _ballot(lanes.mask))


@instruction("bar.warp.sync")
def synchronise_warp(d):
    members = d.source(d.operands[0], "b32")

    def run(block, lanes):
        for team in _teams(lanes, members(block.registers)):
            block.clocks.synchronise(team)

    return collective(run, members=members)
