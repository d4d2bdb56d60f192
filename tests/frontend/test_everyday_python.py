"""Lists, dicts, loops over them, objects and functions as values mean what they do in Python.

Each program is a function of an integer `n`, which is run as Python and as a kernel.
"""

import cmath
import collections
import contextlib
import enum
import functools
import itertools
import math
import numbers
import operator
import types
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import tile

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


class Side(enum.Enum):
    LEFT, RIGHT = 1, 2


class Span(NamedTuple):
    start: int
    size: int = 4

    @property
    def stop(self):
        return self.start + self.size


class Model:
    SCALE = 3

    def __init__(self):
        self.rate, self.sizes, self.inner = 0.5, [2, 3], types.SimpleNamespace(depth=7)

    @property
    def double(self):
        return 2 * self.rate

    def step(self, x):
        return x * self.rate + self.SCALE

    def __call__(self, x):
        return self.step(x) + self.inner.depth


@dataclass
class Settings:
    taps: list


PRIMES = [2, 3, 5, 7, 11, 13]
WEIGHTS = [0.1, 0.2, 0.7, 1e-30, 5.5, 1 / 3]
STENCIL = [(0, 1, 0.5), (1, 0, 0.25), (-1, -1, 2.0)] * 2
SQUARES = {k * 3: k * k for k in range(-1, 30)}
OPTIONS = {"scale": 2, "name": "a", Side.LEFT: [1, 2], (1, 2): 9, "unused": 2**100}
GRID = np.arange(60).reshape(6, 10) ** 2
ROWS = GRID.tolist()
MODEL, SETTINGS, TRIPLE = Model(), Settings([1, 2, 1]), functools.partial(operator.mul, 3)
SPANS, EVENS, LUCKY = [Span(k, k + 1) for k in range(6)], range(0, 8, 2), {3, 7}


@program
def numbers_where_paths_meet(n):
    total, long, later, first = 0, 0, 0, True
    for i in range(n):
        later += total
        total += i / 4
        long += np.int64(2**40) * i
        first = 0 if first else 2.5
    return total, long, later, first, 1 if n > 0 else 2.5, (True, 0) if n else (7, 0.5 * n)


@program
def a_number_leaves_a_loop_by_break(n):
    found = -1
    for i in range(9):
        if i * i > n:
            found = i / 2
            break
    else:
        found = 99
    while n < 4:
        n += 1.5
    else:
        n += 100
    return found, n


@program
def loops_over_constants(n):
    total = 0
    for i, (p, w) in enumerate(zip(PRIMES, reversed(WEIGHTS), strict=True), start=1):
        if p == n:
            continue
        if i > n + 1:
            break
        total += p * w * i
    for key, side in zip("ab", Side, strict=False):
        total += side.value * (key == "a")
    for dx, dy in itertools.product((-1, 1), EVENS):
        total += dx * dy * dy + n
    return total, i, p


@program
def a_long_unrolled_loop_with_a_break(n):
    for value in list(range(150)):
        if value > n * 20:
            break
    return (value,)


@program
def returning_from_an_unrolled_loop(n):
    for p in PRIMES:
        for q in (1, 2):
            if p * q > n:
                return p, q
    return 0, 0


@program
def run_time_iterators(n):
    total = 0
    for i, k in enumerate(reversed(range(1, n * 3, 2))):
        total = total * 2 + i * k
    for k, p in zip(range(n), PRIMES, strict=False):
        total += k * p
    for k in map(TRIPLE, range(n, -4, -3)):
        total -= k
    return total, len(range(n, 4, 2)), n in range(1, 6, 2), n in EVENS, EVENS[-1]


@program
def lists(n):
    items = [n, 1]
    same, other = items, items[:]
    items.append(n * 2)
    items += (5, 6)
    items.insert(0, items.pop())
    items[1], items[-1] = items[-1], items[1]
    items[2:3] = [7, 8]
    items.reverse()
    first, *middle, last = items
    return *same, *other, first, *middle[::2], last, items == same, [n] * 2 < [n, 4], len(middle)


def accumulate(sums, value):
    sums[0] += value
    sums[1] = max(sums[1], value)


@program
def lists_change_under_run_time_control(n):
    sums, grid = [0, -9], [[0] * 2 for _ in range(3)]
    for i in range(n):
        accumulate(sums, i * 0.5)
        if i % 2:
            grid[1][0] += i
        grid[i % 3][i % 2] += 10
        for row in grid:
            row[1] += 1
    return *sums, *(x for row in grid for x in row)


@program
def two_names_for_a_list_outlive_a_branch(n):
    items = [1, 2]
    alias = items
    if n > 0:
        items[0] = n
    alias[1] = 5
    return *items, *alias


@program
def a_loop_sees_changes_to_its_list(n):
    items = [1, 2, 3, 4]
    for _ in range(n):
        for i, x in enumerate(items):
            if i < 3:
                items[i + 1] += x
    return items


@program
def lists_swapped_by_a_loop(n):
    old, new = [1, 2], [0, 0]
    for _ in range(n):
        new[0], new[1] = old[1], old[0] + old[1]
        old, new = new, old
    return *old, *new


@program
def short_loops_unroll_where_they_must(n):
    items, pairs, size = [], (), 1
    for i in range(3):
        for j in range(i + 1):
            items.append(n * i + j)
        pairs += (i,)
    while size < 8:
        pairs += (len(items[:size]),)
        size *= 2
    for i in range(2):
        n += OPTIONS["scale"] * len(("ab", (1,))[i])
    return *items, *pairs, size, n


@program
def comprehensions(n):
    squares = {k: k * n for k in range(4) if k != 2}
    rows = [[x * y for x in squares.values()] for y in (1, n)]
    tests = any(x > 4 for x in rows[1]), all(x < 9 for x in rows[1]), n in {k + 1 for k in squares}
    return *rows[1], sum(x for row in rows for x in row), max(rows[0]), *tests


@program
def generators_with_run_time_filters_and_lengths(n):
    odd = sum(i * j for i in range(n) for j in range(i) if (i + j) % 2)
    tests = any(PRIMES[i] > 6 for i in range(n)), all(p > n for p in PRIMES if p != 2)
    return odd, *tests, sum((w for w in WEIGHTS if w > n), 10)


@program
def a_short_loop_may_set_a_variable_or_change_its_shape(n):
    total, x = None, np.arange(8) * n
    for i in range(3):
        half = len(x) // 2
        x = x[:half] + x[half:]
        total = i if total is None else total + x.sum()
    return total, x[0], half


def set_first(items):
    items[0] = 10
    return 1


@program
def what_was_evaluated_earlier_sees_a_change(n):
    items, named, result = [1, 2], {"a": 1, "b": 2}, 0
    if n > 0:
        result = (lambda first, second: first[0] + second)(items, set_first(items))
        items.append(items.pop() + 1)
    for value in named.values():
        named["b"] += 5
        result += value
    items.sort()
    return result, *items


@program
def dicts(n):
    state = dict(a=n, b=2) | {"c": 3, **{"d": 4}}  # noqa: PIE800, C408
    for _ in range(n):
        state["a"] += state["b"]
    state.update(e=state.pop("d"))
    state.setdefault("a", 0)
    known = OPTIONS[Side.LEFT][1], OPTIONS[1, 2], OPTIONS.get("x", 8), "name" in OPTIONS
    return *state.values(), len(state), *known


@program
def tables_at_run_time(n):
    dx, _, weight = STENCIL[n]
    mixed = (n, 7, n * 0.5, 1, 2, 3)[n]
    sparse = SQUARES.get(n, -1), SQUARES[n * 3 + 6], n in SQUARES, n in LUCKY
    return PRIMES[n], WEIGHTS[n], dx, weight, mixed, SPANS[n].stop, *sparse


@program
def numpy_tables(n):
    constant = GRID[2, 3], len(GRID), GRID.shape[1], GRID[1:, ::2][1][2], np.sum(GRID)
    return (
        *constant,
        len(ROWS[n] * 2),
        GRID[n, n],
        GRID[n][n + 1],
        ROWS[n][n + 1],
        GRID[n].sum(),
        sum(GRID)[n],
    )


@program
def objects(n):
    model = MODEL
    taps = sum(t * n for t in SETTINGS.taps)
    return model.rate, model.double, model.step(n), model(n), model.sizes[n % 2], taps


@program
def named_tuples(n):
    span = Span(n)._replace(size=2)
    return span.stop, Span(size=1, start=n).stop, span._asdict()["size"], *span


@program
def partial_functions(n):
    add = functools.partial(lambda a, b, c=0: a + 10 * b + 100 * c, n, c=1)
    folded = functools.reduce(operator.mul, (n, 2, 3)), math.prod([n, 2], start=2)
    return add(2), add(2, c=3), TRIPLE(n), *folded


@program
def reflection(n):
    scalars = isinstance(n, int), isinstance(n, float), isinstance(n * 0.5, int | float)
    groups = isinstance([n], list | tuple), isinstance(Span(1), Span), isinstance(MODEL, Model)
    others = isinstance(n, numbers.Integral), isinstance(None, str | None), type(n) is int
    named = hasattr(MODEL, "rate"), hasattr(MODEL, "x"), getattr(MODEL, "x", 4), callable(TRIPLE)
    return *scalars, *groups, *others, *named


def adder(amount):
    return lambda x: x + amount


@program
def functions_chosen_by_branches(n):
    same = adder(n) if n > 0 else adder(100.5)
    if n == 0:
        other = abs
    elif n == 3:
        other = adder(n * 2)
    else:
        other = functools.partial(max, n)
    return same(1), other(-7), (abs, TRIPLE, adder(n))[n % 3](-2)


@program
def a_closure_keeps_what_only_its_branch_sets(n):
    if n > 3:
        scale = n * 2

        def f(x):
            return x * scale
    elif n > 0:
        shift = 0.5
        f = lambda x: x + shift  # noqa: E731
    else:
        f = abs
    return (f(-3),)


@program
def functions_carried_by_loops(n):
    f, g, h = adder(0), abs, TRIPLE
    for i in range(n):
        f = adder(f(i))
        g, h = h, g
        if i == 3:
            g = adder(i)
    return f(1), g(-2), h(-2)


def counter():
    state = [0]

    def draw():
        value = state[0]
        state[0] += 1
        return value

    return draw


@program
def a_closure_keeps_a_list(n):
    draw, total = counter(), 0
    for i in range(n):
        total += draw() * i
    return total, draw()


def running_total(x, n):
    total = 0
    for _ in range(n):
        total += x.sum()
        x[0] += 1
    return total


@program
def a_later_trip_reads_a_changed_parameter(n):
    return (running_total(np.arange(4), n),)


@program
def a_recursive_closure_outlives_its_maker(n):
    def make(base):
        def power(k):
            return base * power(k - 1) if k else 1

        return power

    return (make(n)(3),)


@contextlib.contextmanager
def counting(counts):
    yield
    counts[0] += 1


@program
def a_context_manager_changes_a_list(n):
    counts = [0]
    for i in range(n):
        with counting(counts):
            if i == 3:
                break
    return counts


@program
def functions_of_iterables(n):
    best = max([(n, 1), (2, 5), (4, 0)], key=lambda pair: pair[0] + pair[1])
    ordered = *sorted([n, 4, -1]), *sorted("ba", key=ord)[:0], sorted(PRIMES, reverse=True)[1]
    return *best, *ordered, min((n, 1), (3, 0))[1], PRIMES.index(5), [n, 3].count(3), sum((), 4)


@program
def members_of_constants(n):
    return (100).bit_length(), "ab".upper() == "AB", ["a", "b"][1] == "b", 1 in (1, GRID)


@program
def numpy_on_scalars(n):
    limits = np.finfo(np.float32).eps, np.iinfo(np.int8).min, np.finfo(np.float64).tiny
    integers = math.gcd(n * 6, -4), math.lcm(n, 4), round(n / 8, 2)
    return (
        *limits,
        *integers,
        np.sqrt(2.0),
        np.maximum(n, 1),
        np.hypot(n, 4),
        np.array([n, 2]).sum(),
    )


@program
def complex_scalars(n):
    z = 0
    for i in range(n):
        z = z * (0.5 - 0.25j) + complex(i, 1)
    w = 1j if n else 2
    parts = z.real, z.imag, abs(z), (w * w).real, cmath.exp(n * 1j).imag, (1 + 2j).conjugate().imag
    return *parts, cmath.phase(w), z == 0


@tile.kernel
def evaluate(function, n, out):
    for i, value in enumerate(flat(function(n))):
        tile.store(out, i, value)


def flat(results):
    return [x for each in results for x in (each if isinstance(each, tuple) else [each])]


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_agrees_with_python(function):
    for n in (-3, 0, 3, 5):
        expected = flat(function(n))
        out = np.full(len(expected), np.nan)
        evaluate[1](function, n, out)
        np.testing.assert_allclose(out, np.array(expected, float), rtol=1e-14, err_msg=str(n))


@pytest.mark.devices("sim", "cuda", arch="sm_90")
@pytest.mark.parametrize(
    "function", [tables_at_run_time, numpy_tables, functions_carried_by_loops, run_time_iterators]
)
def test_agrees_with_python_on_a_gpu(device, function):
    test_agrees_with_python(function)


def test_a_change_to_a_table_or_an_object_is_seen(monkeypatch):
    table, array = [1, 2], GRID[0].copy()
    monkeypatch.setitem(OPTIONS, "array", array)

    def function(n):
        return table[n], OPTIONS["array"][n], MODEL.step(n), OPTIONS["scale"], TRIPLE(n)

    for change in (
        lambda: None,
        lambda: table.__setitem__(1, 5),
        lambda: array.fill(7),
        lambda: monkeypatch.setattr(MODEL, "rate", 4.0),
        lambda: monkeypatch.setattr(Model, "SCALE", 4),
        lambda: monkeypatch.setitem(OPTIONS, "scale", 6),
    ):
        change()
        out = np.zeros(5)
        evaluate[1](function, 1, out)
        assert out.tolist() == list(function(1))


@dataclass(frozen=True)
class Length:
    metres: float

    def __format__(self, spec):
        return f"{self.metres:.1f} {spec or 'm'}"


@dataclass(frozen=True, repr=False)
class Secret(Length):
    key: int = 0


def test_printing(capfd):
    def show(n):
        print(("it's", f"it's {n}", f"a\n{n}"), [n, "b"], {1: n}, Span(n), f"{'a'!r:>5}{n:{2 + 2}}")
        print(f"{Length(n * 1.0)}, {Length(2.0):km}", repr(Secret(2.5, n)), range(n))
        return ()

    show(3)
    expected = capfd.readouterr().out
    evaluate[1](show, 3, np.zeros(1))
    assert capfd.readouterr().out == expected


def test_a_loop_runs_over_a_list_of_arrays(device):
    @tile.kernel
    def weigh(sources, targets, out):
        total = 0
        for a in sources:
            total += tile.load(a, 0, 8)
        for i, (a, b) in enumerate(zip(reversed(sources), targets, strict=True)):
            tile.store(b, 0, tile.load(a, 0, 8) * i)
        tile.store(out, 0, total)
        tile.store(out, 1, sum(tile.load(a, 0, 8) for a in sources[1:]))
        tile.store(out, 2, sum(tile.load(a, 0, 8) * i for i, a in enumerate(sources[-2::-1])))

    sources = list(np.arange(24, dtype=np.float32).reshape(3, 8))
    targets, out = [np.ones(8, np.float32) for _ in sources], np.zeros(24, np.float32)
    weigh[1](sources, targets, out)
    assert np.array_equal(out, np.concatenate([sum(sources), sum(sources[1:]), sources[0]]))
    assert np.array_equal(targets, np.array(sources)[::-1] * [[0], [1], [2]])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64, np.uint32])
def test_a_number_takes_the_type_of_the_tile_that_it_meets(dtype):
    def fold(rows, count):
        total, largest, previous, steps = 0, 0, 0, 0
        for i in range(count):
            for _ in range(2):
                total += rows[i]
            largest = np.maximum(largest, 0 if i == 1 else rows[i])
            steps += rows[i] - previous
            previous = rows[i]
        return total + largest + steps + rows[0]

    @tile.kernel
    def kernel(a, out, count):
        tile.store(out, 0, fold(tile.load(a, (0, 0), (4, 8)), count))

    a = np.arange(32).reshape(4, 8).astype(dtype)
    for count in (0, 2, 4):
        kernel[1](a, out := np.zeros(8, dtype), count)
        assert np.array_equal(out, fold(a, count))


def test_a_float_argument_leaves_float16_as_it_is(device):
    @tile.kernel
    def scaled(a, out, scale, count):
        x, total = tile.load(a, (0, 0), (16, 16)), 0.0
        if count > 1:
            x = x * scale
        for _ in range(count):
            x = x * scale + 1
            total += x
        tile.static_assert(x.dtype == tile.float16)
        tile.store(out, (0, 0), tile.mma(x, x, 0))
        tile.store(a, (0, 0), total * scale)

    for count in (1, 2):
        a = x = (np.arange(256).reshape(16, 16) % 8).astype(np.float16)
        x, total = x * (0.5 if count > 1 else 1), 0.0
        for _ in range(count):
            x = x * 0.5 + 1
            total += x
        scaled[1](a, out := np.zeros((16, 16), np.float32), 0.5, count)
        assert np.array_equal(out, x.astype(np.float32) @ x) and np.array_equal(a, total * 0.5)


def test_a_list_of_accumulators_is_carried_as_separate_tiles():
    @tile.kernel
    def products(a, b, out):
        sums = [0] * 2
        for k in range(tile.num_tiles(a, 1, [64, 64])):
            x = tile.load(a, [0, k], [64, 64])
            for j in range(2):
                sums[j] = tile.mma(x, tile.load(b, [k, j], [64, 64]), sums[j])
        tile.store(out, (0, 0), tile.cat(sums, 1))

    a, b = (np.arange(n * 128).reshape(n, 128).astype(np.float16) % 3 for n in (64, 128))
    for dtype in (np.float64, np.float32):
        products[1](a, b, out := np.zeros((64, 128), dtype))
        assert np.array_equal(out, a.astype(dtype) @ b)
    text = products.compile(a, b, out).ir
    assert text.count("for(") == 1 and "if(" not in text


Pair = collections.namedtuple("Pair", "left right")


def test_assigning_to_a_part_rebinds_the_variable(device):
    @tile.struct
    class Body:
        pos: tile.float32[3]
        mass: tile.float32

    @tile.kernel
    def push(bodies, out, steps):
        p = before = tile.load(bodies, 0, 8)
        pair = Pair(p.mass, 1)
        for i in range(steps):
            p.pos[:, 0] += p.mass
            p.mass *= 2
            pair.left[i] = -1
            pair.right += 1
        p[6:] = before[0]
        p[[1, 2]] = p[[2, 1]]
        p.pos[0] = (7, 8, 9)
        tile.store(bodies, 0, p)
        tile.store(out, 0, pair.left + before.mass * pair.right)

    bodies, out = np.zeros(8, Body), np.zeros(8, np.float32)
    bodies["mass"] = mass = np.arange(8)
    expected = bodies.copy()
    expected["pos"][:, 0], expected["mass"] = 3 * mass, 4 * mass
    expected[6:], expected[[1, 2]] = bodies[0], expected[[2, 1]]
    expected["pos"][0] = 7, 8, 9
    push[1](bodies, out, 2)
    assert np.array_equal(bodies, expected)
    assert np.array_equal(out, np.where(mass < 2, -1, mass) + 3 * mass)
