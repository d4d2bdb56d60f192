"""Tiles of records in kernels."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tile
from tests.frontend.support import ir_of, ops_of
from tile.ops.memory import Load


@tile.struct
class Span:
    low: tile.int16
    high: tile.int16 = 99


@tile.struct
class Particle:
    pos: tile.float32[3]
    vel: tile.float32[3]
    mass: tile.float32
    spans: Span[2] = Span(0)
    DRAG = 0.5

    @property
    def energy(self):
        return self.mass * tile.sum(self.vel * self.vel, -1) / 2

    def moved(self, dt):
        return tile.replace(self, pos=self.pos + self.vel * dt)

    def __mul__(self, factor):
        return tile.replace(self, vel=self.vel * factor)


def particles(*shape):
    array, random = np.zeros(shape, Particle), np.random.default_rng(0)
    for view in (
        array["pos"],
        array["vel"],
        array["mass"],
        *(array["spans"][n] for n in Span.dtype.names),
    ):
        view[...] = random.integers(-8, 9, view.shape)
    return array


def test_methods_through_loops_branches_and_calls(device):
    @tile.kernel
    def simulate(array, energies, steps):
        p = start = tile.load(array, tile.bid(0), 32)
        for step in range(steps):
            p = p.moved(2.0)
            if step == 1:
                p = p * p.DRAG
        tile.store(array, tile.bid(0), p)
        tile.store(energies, tile.bid(0), start.energy)

    start = particles(50)
    array, energies = start.copy(), np.zeros(50, np.float32)
    simulate[2](array, energies, 3)
    assert_array_equal(energies, start["mass"] * (start["vel"] ** 2).sum(-1) / 2)
    start["pos"] += start["vel"] * 5
    start["vel"] /= 2
    assert_array_equal(array, start)


def test_constructors_broadcast_and_take_tuples_and_defaults(device):
    @tile.kernel
    def build(out, template):
        i = tile.arange(3)
        tile.store(out, 0, Particle(pos=(i, 1, i * 2), vel=i.astype(tile.float32), mass=7))
        spans = Span(i.astype(tile.int16)[:, None], template.spans.high)
        tile.store(out, 1, tile.replace(template, mass=i, spans=spans))
        tile.store(out, 2, tile.zeros(3, Particle))
        tile.store(out, 9, tile.full((), template, out.dtype))

    out, template = particles(10), Particle((1, 2, 3), 4, 5, [Span(6, 7), Span(8, 9)])
    build[1](out, template)
    expected = np.zeros(10, Particle)
    for i in range(3):
        expected[i] = Particle((i, 1, 2 * i), (0, 1, 2), 7)
        expected[3 + i] = tile.replace(template, mass=i, spans=[Span(i, 7), Span(i, 9)])
    expected[9] = template
    assert_array_equal(out, expected)


def test_axes_are_those_of_the_records(device):
    moves = (
        (lambda p: p.T, lambda a: a.T),
        (lambda p: tile.reshape(p, (2, -1)).permute((1, 0)), lambda a: a.reshape(2, -1).T),
        (lambda p: tile.broadcast_to(p[1][None], (2, 3)), lambda a: a[[1, 1]]),
        (lambda p: tile.roll(tile.flip(p, 0), 1, -1), lambda a: np.roll(a[::-1], 1, -1)),
        (lambda p: tile.cat((p[:, :1], p[:, ::2]), -1), lambda a: a[:, [0, 0, 2]]),
        (
            lambda p: tile.take_along_axis(p, tile.argsort(p.mass), -1),
            lambda a: np.take_along_axis(a, a["mass"].argsort(kind="stable"), -1),
        ),
        (
            lambda p: tile.where(p.mass > 0, p, p.extract((0, 1), ())),
            lambda a: np.where(a["mass"] > 0, a, a[0, 1]),
        ),
    )
    in_kernel = tuple(move for move, _ in moves)

    @tile.kernel
    def rearrange(array, outs):
        p = tile.load(array, (0, 0), (2, 3), order="F")
        for move, out in tile.static_iter(zip(in_kernel, outs, strict=True)):
            tile.store(out, (0, 0), move(p))

    array = particles(3, 2)
    expected = [move(array.T) for _, move in moves]
    outs = tuple(np.zeros(each.shape, Particle) for each in expected)
    rearrange[1](array, outs)
    for out, each in zip(outs, expected, strict=True):
        assert_array_equal(out, each)


def test_padding_and_masks(device):
    @tile.kernel
    def pad(array, out, filler):
        i = tile.arange(4)
        tile.store(out, 0, tile.load(array, 0, 4))
        tile.store(out, 1, tile.load(array, offset=-1, shape=4, padding_value=filler))
        tile.scatter(
            out, 8 + i, tile.gather(array, i, mask=i > 0, padding_value=filler), mask=i < 3
        )

    array, filler = particles(2), Particle((1, 2, 3), 4, 5)
    out = np.ones(12, Particle)
    pad[1](array, out, filler)
    choices = np.array([*array, np.zeros((), Particle), filler, np.ones((), Particle)], Particle)
    assert_array_equal(out, choices[[0, 1, 2, 2, 3, 0, 1, 3, 3, 1, 3, 4]])


@tile.struct
class Affine:
    matrix: tile.float32[2, 2]
    shift: tile.float32[2]

    def then(self, other):
        shift = tile.sum(other.matrix * self.shift, -1) + other.shift
        return Affine(other.matrix @ self.matrix, (shift[0], shift[-1]))


def test_custom_scans_and_reductions(device):
    identity = Affine(np.eye(2), 0)

    def heavier(a, i, b, j):
        wins = (a.mass > b.mass) | ((a.mass == b.mass) & (i < j))
        return tile.where(wins, a, b), tile.where(wins, i, j)

    @tile.kernel
    def fold(maps, array, out, position):
        tile.store(maps, 0, tile.scan(tile.load(maps, 0, 6), 0, Affine.then, identity))
        candidates = tile.load(array, 0, 20), tile.arange(20)
        best, index = tile.reduce(candidates, 0, heavier, (-99, 99))
        tile.store(out, 0, best)
        tile.store(position, 0, index)

    maps = np.random.default_rng(0).integers(-2, 3, 36).astype(np.float32).view(Affine)
    expected = maps.copy()
    for before, after in itertools.pairwise(expected):
        after["shift"] += after["matrix"] @ before["shift"]
        after["matrix"] = after["matrix"] @ before["matrix"]
    array, out, position = particles(20), particles(1), np.zeros(1, np.int32)
    fold[1](maps, array, out, position)
    assert_array_equal(maps, expected)
    assert position == array["mass"].argmax() and out == array[position]


def test_field_views_work_wherever_arrays_do(device):
    @tile.struct
    class Row:
        id: tile.int32
        shape: tile.float16[16]
        span: Span

    @tile.kernel
    def use(rows, product):
        tile.static_assert(rows["shape"].shape[1] == 16 and rows.dtype == Row)
        x = tile.load(rows["shape"], (0, 0), (16, 16))
        y = tile.load(rows, 0, 16)
        tile.static_assert(y.shape == (16,))
        tile.store(product, (0, 0), tile.mma(x, y["shape"].T, tile.zeros((16, 16), tile.float32)))
        tile.atomic_add(rows.slice(0, 1, 3)["id"], tile.arange(8) % 4, 1)
        tile.store(rows["span"]["high"], 0, y.span.low + 1)

    rows, product = np.zeros(10, Row), np.zeros((10, 10), np.float32)
    rows["shape"], rows["span"] = np.arange(160).reshape(10, 16) % 7, Span(4)
    expected = rows.copy()
    use[1](rows, product)
    assert_array_equal(product, rows["shape"] @ rows["shape"].T)
    expected["id"][1:3], expected["span"]["high"] = 2, 5
    assert_array_equal(rows, expected)


def test_two_structs_of_one_layout_keep_their_own_methods():
    class Metres(tile.Struct):
        amount: tile.float32

        def length(self):
            return self.amount

    class Feet(tile.Struct):
        amount: tile.float32

        def length(self):
            return self.amount / 4

    @tile.kernel
    def measure(array, out):
        tile.store(out, 0, tile.load(array, 0, ()).length())

    out = np.zeros(1, np.float32)
    for cls, expected in [(Metres, 1), (Feet, 0.25)]:
        measure[1](np.ones(1, cls), out)
        assert out == expected
    with pytest.raises(tile.TileTypeError, match="layout of Metres and of Feet"):
        measure[1](np.ones(1, [("amount", "f4")]), out)


def test_a_dtype_that_lost_its_class_finds_it_by_layout(capsys):
    @tile.kernel
    def show(array):
        print(tile.load(array["spans"], (0, 0), (1, 2)), tile.load(array, 0, ()).energy)

    show[1](np.ones(1, np.dtype(Particle.dtype.descr, align=True)))
    assert capsys.readouterr().out == "record(low=[[1, 1]], high=[[1, 1]]) 1.500000\n"


def test_a_field_that_is_never_read_is_not_loaded():
    assert len(ops_of(ir_of("tile.store(a, 0, tile.load(records, 0, 8).mass)"), Load)) == 1


def test_insert(device):
    @tile.kernel
    def patch(array, row):
        whole = tile.load(array, (0, 0), (4, 6))
        patched = tile.insert(whole, (row, 1), whole[:2, :3]).insert((0, 5), whole[3, 0])
        tile.store(array, (0, 0), patched)

    array, expected = particles(4, 6), particles(4, 6)
    expected[2:, 3:], expected[0, 5] = array[:2, :3], array[3, 0]
    patch[1](array, 1)
    assert_array_equal(array, expected)
    with pytest.raises(tile.TileTypeError, match="has 2 entries, but the tile has rank 1"):
        ir_of("x = tile.load(records, 0, 4)\ntile.insert(x, (0, 0), x)")
