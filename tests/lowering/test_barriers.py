"""Barriers stand wherever threads could race, and nowhere else; buffers share bytes only safely."""

import numpy as np
import pytest

import tile
from tests.lowering.support import assert_agrees, whole, zeros
from tile.lowering.emit.hazards import (
    Barrier,
    Buffer,
    InFlight,
    Nest,
    Touch,
    Turn,
    Use,
    flattened,
    has_barrier_in_turn,
    lifetimes,
    mark_hazards,
)

FIRST, SECOND, ACROSS = (Buffer(64, 16, None, offset) for offset in (0, 64, 32))
GLOBAL = frozenset([0])


def read(memory):
    return Touch(Use(memory, writes=False), [])


def write(memory, is_bulk=False):
    return Touch(Use(memory, True, is_bulk), [])


def loop(*events, **options):
    return Nest([list(events)], repeats=True, **options)


def marks(*events):
    """For each touch: `|` after a barrier, `!` after a drain too, or `.`."""
    mark_hazards(list(events))
    touches = (event for event in flattened(events) if isinstance(event, Touch))
    return "".join("!" if x.needs_drain else "|" if x.needs_barrier else "." for x in touches)


def test_only_overlapping_accesses_with_a_write_race():
    assert marks(read(FIRST), read(ACROSS), write(GLOBAL), read(frozenset([1]))) == "...."
    assert marks(write(FIRST), write(SECOND), read(FIRST), read(SECOND), write(ACROSS)) == "..|.|"
    assert marks(write(FIRST), Barrier(), read(FIRST)) == ".."


def test_a_barrier_in_one_arm_or_in_a_loop_may_not_run():
    assert marks(write(FIRST), Nest([[Barrier()], []]), read(FIRST)) == ".|"
    assert marks(write(FIRST), Nest([[Barrier()], [Barrier()]]), read(FIRST)) == ".."
    assert marks(write(FIRST), loop(Barrier()), read(FIRST)) == ".|"


def test_trips_race_with_each_other_but_blocks_only_in_shared_memory():
    assert marks(loop(write(FIRST), read(FIRST))) == "||"
    assert marks(loop(write(GLOBAL))) == "|"
    assert marks(loop(write(GLOBAL), is_block_loop=True)) == "."
    assert marks(loop(write(FIRST), is_block_loop=True)) == "|"


def test_accesses_that_outlast_a_barrier():
    assert marks(write(GLOBAL, is_bulk=True), Barrier(), read(GLOBAL), read(GLOBAL)) == ".!."
    assert marks(write(GLOBAL), Barrier(), InFlight(Use(GLOBAL, True)), read(GLOBAL)) == ".|"


def test_barriers_within_turns_are_found():
    take, hand_on = Turn(True, []), Turn(False, [])
    assert has_barrier_in_turn([loop(take, Nest([[], [Barrier()]]), hand_on)])
    assert not has_barrier_in_turn([loop(Barrier(), take, read(FIRST), hand_on, Barrier())])


def test_a_loop_keeps_an_older_buffer_alive():
    spans = lifetimes([write(FIRST), loop(read(FIRST), write(SECOND), read(SECOND)), write(ACROSS)])
    assert set(spans[SECOND]) <= set(spans[FIRST])
    assert spans[FIRST].stop <= spans[ACROSS].start


@pytest.mark.parametrize(
    ("function", "barriers"),
    [
        (lambda x: x + 1, 0),
        (lambda x: x - x.max(1, keepdims=True), 0),
        (lambda x: tile.cumsum(x, 1), 0),
        (lambda x: x - x.max(0), 1),
        (lambda x: x - x.sum(), 1),
        (lambda x: x.T, 1),
    ],
    ids=["pointwise", "rows", "scan", "columns", "everything", "transpose"],
)
def test_barrier_counts(function, barriers):
    @tile.kernel
    def kernel(x, out):
        tile.store(out, (0, 0), function(tile.load(x, (0, 0), (64, 64))))

    assert kernel.compile(zeros(64, 64), zeros(64, 64)).ptx.count("bar.sync") == barriers


@pytest.mark.devices("sim", "cuda")
def test_a_scatter_whose_indices_need_a_barrier_still_precedes_a_load(device):
    @tile.kernel
    def kernel(rows, columns, x, out):
        at = tile.load(rows, (0, 0), (32, 32)), tile.load(columns, (0, 0), (32, 32))
        tile.scatter(x, at, at[0])
        tile.store(out, (0, 0), tile.load(x, (0, 0), (32, 32)))

    places = np.random.default_rng(0).permutation(1024).astype(np.int32).reshape(32, 32)
    rows, columns = np.divmod(places, 32)
    assert_agrees(kernel, 1, rows, np.asfortranarray(columns), 0 * rows, 0 * rows)


@pytest.mark.devices("sim", "cuda", arch="sm_80")
def test_the_left_operand_is_not_overwritten_while_a_product_reads_it(device):
    @tile.kernel
    def kernel(a, b, c):
        x = tile.load(a, (0, 0), (64, 64)) + 1
        acc = tile.zeros((64, 64), tile.float32) + tile.load(c, (0, 0), (64, 64)).sum()
        for k in range(b.shape[0] // 64):
            acc = tile.mma(x, tile.load(b, (k, 0), (64, 64)) + 1, acc)
        tile.store(c, (0, 0), acc.astype(c.dtype).T.reshape(4096)[::-1].reshape(64, 64))

    assert_agrees(kernel, 1, whole(64, 64), whole(128, 64), whole(64, 64))
