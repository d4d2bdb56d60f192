"""Slices of halos are views of shared memory, however the stencil is written."""

import re

import numpy as np
import pytest

import tile
from tests.lowering.support import Int, assert_agrees, whole

pytestmark = pytest.mark.devices("sim", "cuda", arch="sm_90")


def cross(x):
    return x[:-2, 1:-1] + 2 * x[2:, 1:-1] + 3 * x[1:-1, :-2] + 4 * x[1:-1, 2:]


def halo(a, TM, TN, reach=1, **options):
    corner = tile.bid(0) * TM - reach, tile.bid(1) * TN - reach
    return tile.load(a, offset=corner, shape=(TM + 2 * reach, TN + 2 * reach), **options)


def plain(a, TM, TN):
    return cross(halo(a, TM, TN))


def padded(a, TM, TN):
    return cross(halo(a, TM, TN, padding_value=3))


def reflected(a, TM, TN):
    return cross(halo(a, TM, TN, padding_mode=("REFLECT", "WRAP")))


def periodic_by_gather(a, TM, TN):
    rows = (tile.bid(0) * TM - 1 + tile.arange(TM + 2)) % a.shape[0]
    columns = (tile.bid(1) * TN - 1 + tile.arange(TN + 2)) % a.shape[1]
    return cross(tile.gather(a, (rows[:, None], columns)))


def fluxes(a, TM, TN):
    x = halo(a, TM, TN).astype(tile.float32)
    across, down = x[1:-1, 1:] * x[1:-1, :-1], (x[1:] - x[:-1])[:, 1:-1] ** 2
    return across[:, 1:] - across[:, :-1] + down[1:] - down[:-1]


def twice(a, TM, TN):
    return cross(cross(halo(a, TM, TN, 2)))


def in_loops(a, TM, TN):
    x, weights = halo(a, TM, TN), tile.load(a, (0, 0), (3, 3))
    total = tile.zeros((TM, TN), x.dtype)
    for p in range(3):
        for q in range(3):
            total += weights[p, q] * x[p : p + TM, q : q + TN]
    return total


def at_a_run_time_place(a, TM, TN):
    x, total = halo(a, TM, TN), tile.zeros((TM, TN), a.dtype)
    for p in range(a.shape[0] % 3 + 1):
        total += x[p : p + TM, 1:-1]
    return total


def transposed_and_reversed(a, TM, TN):
    x = halo(a, TM, TN).T
    return (x[1:-1, 2:] + x[:1:-1, -3::-1]).T


def strided(a, TM, TN):
    x = tile.load(a, offset=(tile.bid(0) * TM, 2 * tile.bid(1) * TN - 1), shape=(TM, 2 * TN + 1))
    return x[:, :-1:2] + x[:, 1::2] - x[:, 2::2]


def rolled(a, TM, TN):
    x = halo(a, TM, TN)
    return (tile.roll(x, 1, 0) - tile.roll(x, -1, 1) * x)[1:-1, 1:-1]


def joined(a, TM, TN):
    x = halo(a, TM, TN)
    both = tile.stack([x, x * x])
    return cross(both[0]) + cross(both[1])


def of_complex_numbers(a, TM, TN):
    return cross(halo(a, TM, TN, padding_mode="SYMMETRIC") * (1 + 2j)).imag


def also_whole(a, TM, TN):
    x = halo(a, TM, TN)
    return cross(x - x.max())


def shifted(a, TM, TN, p, q):
    return tile.load(a, offset=(tile.bid(0) * TM + p, q + tile.bid(1) * TN), shape=(TM, TN))


def by_shifted_loads(a, TM, TN):
    return shifted(a, TM, TN, 0, 1) - 2 * shifted(a, TM, TN, -1, 0) * shifted(a, TM, TN, 0, -2)


def by_shifted_loads_in_loops(a, TM, TN):
    total = tile.zeros((TM, TN), a.dtype)
    for p in range(-1, 2):
        for q in range(2, -3, -2):
            total += (3 * p + q) * shifted(a, TM, TN, p, q)
    return total


def windows(x):
    rows, columns = x.shape
    return np.stack([x[p : p + rows - 2, q : q + columns - 2] for p in range(3) for q in range(3)])


def of_stacked_windows(a, TM, TN):
    eroded = windows(halo(a, TM, TN, 2)).min(0)
    return (windows(eroded) * tile.arange(9)[:, None, None]).sum(0) + windows(eroded).argmax(0)


SPELLINGS = [plain, padded, reflected, periodic_by_gather, fluxes, twice, in_loops]
SPELLINGS += [at_a_run_time_place, transposed_and_reversed, strided, rolled, joined]
SPELLINGS += [of_complex_numbers, also_whole]
SPELLINGS += [by_shifted_loads, by_shifted_loads_in_loops, of_stacked_windows]


def stencil_of(spelling):
    @tile.kernel
    def stencil(a, out, TM: Int, TN: Int):
        tile.store(out, (tile.bid(0), tile.bid(1)), spelling(a, TM, TN).astype(out.dtype))

    return stencil


def barriers(compiled):
    return len(re.findall(r"\bbar\.sync", compiled.ptx))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_are_right_and_meet_once(device, spelling):
    kernel, a = stencil_of(spelling), whole(19, 72, dtype=np.float32)
    assert_agrees(kernel, (2, 2), a, np.zeros_like(a), 16, 64)
    compiled = kernel.compile(a, np.zeros_like(a), 16, 64, arch="sm_90")
    assert "read_box" in compiled.schedule
    assert spelling is also_whole or barriers(compiled) == 1


@pytest.mark.parametrize(
    ("dtype", "columns", "order", "extents"),
    [
        (np.float64, 22, "C", (4, 16)),
        (np.float32, 21, "C", (6, 14)),
        (np.int16, 24, "C", (4, 16)),
        (np.int8, 19, "C", (3, 10)),
        (np.float32, 20, "F", (4, 16)),
    ],
)
@pytest.mark.parametrize("spelling", [plain, reflected])
def test_any_array_and_any_extents(device, spelling, dtype, columns, order, extents):
    a = np.asarray(whole(8, columns, dtype=dtype), order=order)
    assert_agrees(stencil_of(spelling), (3, 2), a, np.zeros_like(a), *extents)


@pytest.mark.parametrize("spelling", [plain, reflected])
def test_each_field_of_a_record_has_its_halo(device, spelling):
    a = whole(8, 44, dtype=np.float32).view(np.complex64)
    assert_agrees(stencil_of(spelling), (2, 2), a, np.zeros_like(a), 4, 16)


def test_a_vector_that_the_last_column_cuts(device):
    a = whole(6, 24, dtype=np.float32)[:, :22]
    assert_agrees(stencil_of(plain), (2, 2), a, np.zeros((6, 22), np.float32), 4, 16)


def test_a_star_leaves_its_corners_in_memory(device):
    @tile.kernel
    def star(a, out):
        x = tile.load(a, offset=(-3, -3, tile.bid(0) * 16 - 3), shape=(10, 10, 22))
        total = x[3:-3, 3:-3, 3:-3]
        for d in 0, 1, 5, 6:
            total += x[d : d + 4, 3:-3, 3:-3] + x[3:-3, d : d + 4, 3:-3] + x[3:-3, 3:-3, d : d + 16]
        tile.store(out, (0, 0, tile.bid(0)), total)

    a = whole(5, 7, 24, dtype=np.float32)
    assert_agrees(star, 2, a, np.zeros_like(a))
    assert star.compile(a, np.zeros_like(a), arch="sm_90").schedule.count(" fill(") == 5


def test_steps_in_place_see_the_step_before(device):
    @tile.kernel
    def relax(a, steps):
        for _ in range(steps):
            x = tile.load(a, offset=(-1, -1), shape=(10, 66))
            tile.store(a, (0, 0), x[1:-1, 1:-1] + 1)
            tile.store(a, (0, 0), cross(x) % 5)

    assert_agrees(relax, 1, whole(8, 64, dtype=np.int32), 3)


def test_shifted_loads_are_not_joined_across_a_store(device):
    @tile.kernel
    def kernel(a, out):
        before = shifted(a, 16, 64, 0, 1)
        tile.store(a, (0, 0), before + 5)
        tile.store(out, (0, 0), before * shifted(a, 16, 64, 0, -1))

    assert_agrees(kernel, 1, whole(16, 72, dtype=np.int16), np.zeros((16, 64), np.int16))


@pytest.mark.parametrize("start", [2**31 - 2, -(2**31), -1020, 3])
def test_shifted_loads_whose_offsets_wrap(device, start):
    @tile.kernel
    def kernel(a, out, start):
        loads = [tile.load(a, offset=start + k, shape=1024, padding_value=7) for k in (2, -1, 0, 3)]
        tile.store(out, 0, loads[0] + 2 * loads[1] + 3 * loads[2] + 4 * loads[3])

    assert_agrees(kernel, 1, whole(1000, dtype=np.int16), np.zeros(1024, np.int16), start)


def test_a_few_numbers_in_each_trip_take_no_barrier(device):
    @tile.kernel
    def field(points, sources, out):
        own, total = tile.load(points, (0, 0), (256, 3)), tile.zeros(256, tile.float32)
        for k in range(sources.shape[0]):
            source = tile.load(sources, (k, 0), (1, 4))
            total += source[0, 3] * ((own - source[:, :3]) ** 2).sum(1)
        tile.store(out, 0, total)

    arguments = whole(200, 3, dtype="f4"), whole(11, 4, dtype="f4"), np.zeros(200, np.float32)
    assert_agrees(field, 1, *arguments)
    assert "in each trip" not in field.compile(*arguments, arch="sm_90").explain()


def test_planes_that_a_loop_hands_on_are_carried_as_their_slices(device):
    @tile.kernel
    def march(a, out):
        def plane(z):
            return tile.load(a, offset=(z, -1, -1), shape=(1, 18, 66))[0]

        below, here = plane(-1), plane(0)
        for z in range(a.shape[0]):
            above = plane(z + 1)
            total = cross(here) + below[1:-1, 1:-1] - above[1:-1, 1:-1]
            tile.store(out, (z, 0, 0), total[None])
            below, here = here, above

    a = whole(3, 16, 64, dtype=np.float32)
    assert_agrees(march, 1, a, np.zeros_like(a))
    assert "take_box" not in march.compile(a, np.zeros_like(a), arch="sm_90").schedule


def test_slices_that_do_not_overlap_are_loads(device):
    @tile.kernel
    def stream(f, out):
        x = tile.load(f, offset=(0, -1, -1), shape=(3, 6, 34))
        tile.store(out, (0, 0), x[0, 1:-1, 1:-1] + x[1, 2:, :-2] - x[2, :-2, 2:])

    arguments = whole(3, 4, 32, dtype=np.float32), np.zeros((4, 32), np.float32)
    assert_agrees(stream, 1, *arguments)
    assert stream.compile(*arguments, arch="sm_90").program.shared_bytes == 0


@pytest.mark.devices("interpreter")
def test_a_large_halo_of_float64_is_not_padded(device):
    a = np.zeros((256, 256))
    compiled = stencil_of(plain).compile(a, a.copy(), 64, 128, arch="sm_90")
    assert compiled.program.shared_bytes < 1.05 * 66 * 130 * 8
    assert "cp.async.ca" in compiled.ptx


def test_records_may_be_sliced_before_their_fields_are_taken(device):
    @tile.kernel
    def step(cells, out):
        c = halo(cells, 8, 64)
        north, south, last = c[:-2, 1:-1], c[2:, 1:-1], c[1:-1, ::-1][:, 2:]
        flow = north.flow + 2 * south.flow[..., ::-1] + last.flow * last.height[..., None]
        tile.store(out, (tile.bid(0), tile.bid(1), 0), flow)

    cells = whole(11, 70 * 3, dtype=np.float32).view([("flow", "f4", 2), ("height", "f4")])
    arguments = cells, np.zeros((11, 70, 2), np.float32)
    step[2, 2](*arguments)
    flow, last = cells["flow"][:, :64], cells[1:-1, 62::-1]
    expected = flow[:-2] + 2 * flow[2:, :, ::-1]
    expected[:, :63] += last["flow"] * last["height"][..., None]
    np.testing.assert_array_equal(arguments[1][1:-1, :64], expected)
    assert "is padded" not in step.compile(*arguments, arch="sm_90").explain()
