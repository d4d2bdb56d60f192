"""Branches, loops and jumps at run time."""

import contextlib
import random
from dataclasses import dataclass

import numpy as np
import pytest

import tile
from tests.frontend.support import define


def test_the_grid(device):
    @tile.kernel
    def coordinates(out):
        x, y, z = tile.bid(0), tile.bid(1), tile.bid(2)
        tile.grid_dependency_control_wait()
        sizes = tile.num_blocks(0) * 100 + tile.num_blocks(1) * 10 + tile.num_blocks(2)
        tile.store(out, (x, y, z), sizes * 1000 + x * 100 + y * 10 + z)
        tile.grid_dependency_control_launch_dependents()

    for grid in [(4, 3, 2), (3,)]:
        shape = (*grid, 1, 1)[:3]
        out = np.zeros((4, 3, 2), np.int32)[: shape[0], : shape[1], : shape[2]]
        coordinates[grid](out)
        sizes = np.dot(shape, [100, 10, 1])
        assert np.array_equal(out, sizes * 1000 + np.tensordot([100, 10, 1], np.indices(shape), 1))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_ranges_as_in_python_and_without_wrapping(device, dtype):
    @tile.kernel
    def walk(bounds, out):
        row = tile.bid(0)
        start, stop, step = tuple(
            tile.load(bounds, (row, i), ()) for i in tile.static_iter(range(3))
        )
        count = 0
        for i in range(start, stop, step):
            tile.store(out, (0, row, count), i)
            count = count + 1
        count = 0
        for i in range(start, stop, step):
            if count == 6:
                break
            tile.store(out, (1, row, count), i)
            count = count + 1

    top = int(np.iinfo(dtype).max)
    bounds = [(10, -1, -3), (3, 3, 1), (2, 6, -1), (0, 7, 2), (5, 9, 0), (9, 5, 0)]
    bounds += [(top - 5, top, 3), (4 - top, -top - 1, -3), (-top, top, top - 1)]
    out = np.full((2, len(bounds), 6), 99, dtype)
    walk[len(bounds)](np.array(bounds, dtype), out)
    expected = [[*(range(*each) if each[2] else ()), *[99] * 6][:6] for each in bounds]
    assert out.tolist() == [expected, expected]


def test_carried_variables_change_together(device):
    @tile.kernel
    def fibonacci(out, n):
        a, b, last = 0, 1, -1
        x, y = tile.zeros(4, tile.int32), tile.arange(4, dtype=tile.int32)
        for last in range(n):  # noqa: B007
            a, b = b, a + b
            x, y = y, x + y
        tile.store(out, 0, tile.astile((a, b, last, 0), dtype=tile.int32))
        tile.store(out, 1, y)

    out = np.zeros(8, np.int32)
    fibonacci[1](out, 5)
    assert out.tolist() == [5, 8, 4, 0, 0, 8, 16, 24]
    fibonacci[1](out, 0)
    assert out.tolist() == [0, 1, -1, 0, 0, 1, 2, 3]


def test_tiles_leave_loops_by_break_and_return(device):
    def first_row_above(rows, limit):
        for i in range(rows.shape[0]):
            row = tile.load(rows, (i, 0), (1, 8))
            if tile.max(row) > limit:
                return row, i
        return tile.zeros((1, 8), rows.dtype), -1

    @tile.kernel
    def search(rows, out):
        block = tile.bid(0)
        row, position = first_row_above(rows, block * 10)
        if position < 0:
            return
        while True:
            grown = row.astype(tile.float32) * 2
            if tile.sum(grown) > 500:
                break
            row *= 2
        tile.store(out, (block, 0), grown + position)

    rows = np.arange(24, dtype=np.int32).reshape(3, 8)
    out = np.full((4, 8), -1, np.float32)
    search[4](rows, out)
    assert np.array_equal(out, [rows[0] * 32, rows[1] * 8 + 1, rows[2] * 4 + 2, [-1] * 8])


def test_arrays_are_chosen_by_branches_and_swapped_by_loops(device):
    @dataclass(frozen=True)
    class Buffers:
        source: object
        target: object

    @tile.kernel
    def ping_pong(a, b, steps):
        buffers = Buffers(a, b) if steps > 0 else Buffers(b, a)
        for _ in range(abs(steps)):
            tile.store(buffers.target, 0, tile.load(buffers.source, 0, 64)[::-1] + 1)
            buffers = Buffers(buffers.target, buffers.source)

    start = np.arange(64, dtype=np.int32)
    a, b = start.copy(), np.zeros(128, np.int32)[::2]
    ping_pong[1](a, b, 3)
    assert np.array_equal(a, start + 2) and np.array_equal(b, start[::-1] + 3)
    ping_pong[1](a, b, -1)
    assert np.array_equal(a, start + 4)


def test_an_array_that_is_made_in_a_loop_can_leave_it(device):
    @tile.kernel
    def mark_first_gap(a):
        i = 0
        while True:
            rest = a.slice(0, i, a.shape[0])
            if tile.load(rest, 0, ()) == 0:
                break
            i += 1
        tile.store(rest, 0, tile.full(2, 9, a.dtype))

    a = np.array([3, 1, 0, 5, 0], np.int32)
    mark_first_gap[1](a)
    assert a.tolist() == [3, 1, 9, 9, 0]


def test_exit_code_runs_on_every_jump(device):
    @contextlib.contextmanager
    def logged(log, code):
        tile.scatter(log, tile.atomic_add(log, 0, 1), code)
        yield code
        tile.scatter(log, tile.atomic_add(log, 0, 1), -code)

    @tile.kernel
    def jumps(log, n):
        for i in range(1, 9):
            with logged(log, i) as code:
                if code == 1:
                    continue
                if code == n:
                    break
        with logged(log, 20), logged(log, 30):
            if n == 3:
                return
        tile.store(log, 0, 0)

    log = np.array([1] + [0] * 11, np.int32)
    jumps[1](log, 3)
    assert log.tolist() == [11, 1, -1, 2, -2, 3, -3, 20, 30, -30, -20, 0]


def test_and_and_or_skip_their_right_sides(device):
    @tile.kernel
    def short_circuit(counts):
        i = tile.bid(0)
        if i > 1 and tile.atomic_add(counts, 0, 1) < 0:
            return
        if i > 0 or tile.atomic_add(counts, 1, 1) < 0 < tile.atomic_add(counts, 2, 1):
            tile.atomic_add(counts, 3, 1)

    counts = np.zeros(4, np.int32)
    short_circuit[5](counts)
    assert counts.tolist() == [3, 1, 0, 4]


class RandomProgram:
    """Writes a function of `a` and `b` with nested branches, loops and jumps."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.counters = 0

    def source(self):
        body = "\n".join(self.block(3, "    ", in_loop=False))
        return f"def program(a, b):\n    c = 1\n{body}\n    return a + 101 * b + 10007 * c\n"

    def value(self):
        first, second = self.random.choices("abc", k=2)
        return f"({first} * {self.random.randint(1, 5)} + {second} + 1) % 97"

    def condition(self):
        simple = [f"{self.value()} % {self.random.randint(2, 3)} == 0" for _ in range(2)]
        return self.random.choice(
            [simple[0], " and ".join(simple), " or ".join(simple), "a < b < c"]
        )

    def block(self, depth, indent, in_loop):
        for _ in range(self.random.randint(1, 3)):
            yield from self.statement(depth, indent, in_loop)
        if indent != "    " and self.random.random() < 0.35:
            jumps = ["break", "continue"] * 2 * in_loop + [f"return {self.value()}"]
            yield indent + self.random.choice(jumps)

    def statement(self, depth, indent, in_loop):
        inner = indent + "    "
        kind = self.random.choice(
            ["assign", "if", "if", "else", "for", "while"] if depth else ["assign"]
        )
        if kind == "assign":
            yield f"{indent}{self.random.choice('abc')} = {self.value()}"
            return
        self.counters += 1
        counter = f"i{self.counters}"
        if kind == "for":
            yield f"{indent}for {self.random.choice([counter, 'c'])} in range({self.value()} % 4):"
        elif kind == "while":
            yield f"{indent}{counter} = 0"
            yield f"{indent}while {counter} < {self.value()} % 4:"
            yield f"{inner}{counter} += 1"
        else:
            yield f"{indent}if {self.condition()}:"
        yield from self.block(depth - 1, inner, in_loop or kind in ("for", "while"))
        if kind == "else":
            yield f"{indent}else:"
            yield from self.block(depth - 1, inner, in_loop)


def test_random_programs_agree_with_python(device):
    @tile.kernel
    def tabulate(program, out):
        tile.store(out, (tile.bid(0), tile.bid(1)), program(tile.bid(0), tile.bid(1) * 7))

    for seed in range(120 if device.kind == "interpreter" else 6):
        source = RandomProgram(seed).source()
        program = define(source)["program"]
        out = np.zeros((4, 3), np.int32)
        tabulate[out.shape](program, out)
        assert out.tolist() == [[program(a, b * 7) for b in range(3)] for a in range(4)], source
