"""A dtype that a value has only by default gives way when the value meets a wider one."""

import math
import re

import numpy as np
import pytest

import tile

POSITIONS = np.arange(8)


def launch(body, dtype, *arguments, size=8):
    """What `body` returns for the arguments, stored in an array of `dtype`."""

    @tile.kernel
    def kernel(out, body, arguments):
        tile.store(out, 0, tile.broadcast_to(body(*arguments), size))

    out = np.zeros(size, dtype)
    kernel[1](out, body, arguments)
    return out


def stepped(dx, n):
    t = 0.0
    for _ in range(n):
        t += dx
    return t


def stepped_to_one(dx, n):
    t, steps = 0.0, 0
    while t < 1.0:
        t, steps = t + dx, steps + 1
    return t + steps


def left_early(dx, n):
    for i in range(n):
        x = i * dx
        if i == 7:
            return x
    return 0.3


def branched(dx, n):
    if n > 5:
        scale = 0.1
    elif n > 2:
        scale = dx
    else:
        scale = 1 / 3
    return scale * tile.arange(8)


def nested(dx, n):
    row = tile.arange(8) * 0.1
    for i in range(3):
        for j in range(3):
            row = row * 0.7 + (i + j) / 7
    return row


def nested_in_numpy():
    row = POSITIONS * 0.1
    for i, j in np.ndindex(3, 3):
        row = row * 0.7 + (i + j) / 7
    return row


def tenths():
    return tile.arange(8) * 0.1


TENTHS = POSITIONS * 0.1
FLOATS = {
    "arange": (lambda dx, n: tenths(), TENTHS),
    "loop": (stepped, stepped(0.1, 1000)),
    "while": (stepped_to_one, stepped_to_one(0.1, 0)),
    "return": (left_early, 7 * 0.1),
    "branch": (branched, TENTHS),
    "nested": (nested, nested_in_numpy()),
    "quotient": (lambda dx, n: tile.arange(8) / 3 + 1 / n, POSITIONS / 3 + 1 / 1000),
    "where": (
        lambda dx, n: tile.where(tenths() > 0.3, 0.1, dx / 3),
        np.where(TENTHS > 0.3, 0.1, 0.1 / 3),
    ),
    "floor": (lambda dx, n: int(n * 16777.217) * tile.float64(1), int(1000 * 16777.217)),
    "functions": (
        lambda dx, n: tile.sqrt(tile.arange(8)) + math.sqrt(n),
        np.sqrt(POSITIONS) + 1000**0.5,
    ),
    "power": (lambda dx, n: tenths() ** 3 + tenths() ** 0, TENTHS**3 + 1),
    "float": (lambda dx, n: float(n * 16777 + 217) / 3, 16777217 / 3),
    "folds": (
        lambda dx, n: tenths().cumsum() + tenths().sum() + tenths().max(),
        TENTHS.cumsum() + 3.5,
    ),
    "mean": (lambda dx, n: tile.mean(tile.arange(3) // 2) + tenths().mean(), 1 / 3 + 0.35),
    "reduce": (
        lambda dx, n: tile.reduce(tenths(), 0, lambda a, b: a + b + a * b, 0),
        np.prod(1 + TENTHS) - 1,
    ),
    "moves": (
        lambda dx, n: tile.cat((tenths()[4:], tile.flip(tenths())[4:]), 0),
        TENTHS[[4, 5, 6, 7, 3, 2, 1, 0]],
    ),
    "product": (
        lambda dx, n: tenths() @ (tenths()[:, None] + tenths()),
        TENTHS @ (TENTHS[:, None] + TENTHS),
    ),
    "typed constants": (
        lambda dx, n: tile.int32(3) * 0.1 + math.sqrt(tile.int32(1) / 3),
        0.3 + 3**-0.5,
    ),
    "range": (lambda dx, n: n * 1e300 * dx, 1e302),
    "astype": (lambda dx, n: tenths().astype(tile.float64), TENTHS),
}


@pytest.mark.parametrize("name", FLOATS)
def test_python_floats_have_their_digits_in_float64(device, name):
    body, expected = FLOATS[name]
    np.testing.assert_allclose(launch(body, np.float64, 0.1, 1000), expected, rtol=1e-15)


SINGLES = POSITIONS.astype(np.float32) * np.float32(0.1)


@pytest.mark.parametrize(
    "body",
    [
        lambda: tenths().astype(tile.float32),
        lambda: tile.arange(8, dtype=tile.float32) * 0.1,
        lambda: tile.arange(8) * tile.float32(0.1),
        lambda: tile.arange(8) * tile.full((), 0.1, tile.float32),
        lambda: tenths() + tile.zeros(8, tile.float32),
    ],
)
def test_a_float32_that_was_asked_for_stays_one(body):
    assert launch(body, np.float64).tolist() == SINGLES.tolist()


def test_one_value_serves_float32_and_float64(device):
    @tile.kernel
    def both(singles, doubles, dx):
        t = stepped(dx, 1000)
        tile.store(singles, 0, t)
        tile.store(doubles, 0, t)

    singles, doubles = np.zeros(1, np.float32), np.zeros(1)
    both[1](singles, doubles, 0.1)
    assert singles[0] == np.full(1000, 0.1, np.float32).cumsum()[-1]
    assert doubles[0] == stepped(0.1, 1000)


def steps_until_break(dx, n):
    t = 0.0
    for i in range(n):
        if t >= 1.0:
            return i
        t += dx
    return n


def outputs_on_the_way(dx, n):
    t, count = 0.0, 0
    for _ in range(n):
        t += dx
        count += int(t)
    return count


@pytest.mark.parametrize("body", [stepped_to_one, steps_until_break, outputs_on_the_way])
def test_a_time_loop_takes_pythons_steps(device, body):
    np.testing.assert_allclose(launch(body, np.float32, 0.1, 1000), body(0.1, 1000), rtol=1e-7)


def doubled_tile(dx):
    x = tile.arange(8) * dx
    while x.max() < 100:
        x *= 2
    return x


def test_a_kernel_with_no_float64_computes_none():
    @tile.kernel
    def single(out, dx):
        tile.store(out, 0, nested(dx, 3) + stepped(dx, 3) + doubled_tile(dx))

    ir = single.compile(np.zeros(8, np.float32), 0.1).ir
    assert ir.count("float64") == 1  # the parameter


def whole(x):
    return tile.load(x, 0, 64)


def summed_in_a_loop(x):
    total = x.dtype(0)
    for i in range(4):
        total += tile.load(x, i, 16).sum()
    return total


SUMS = {
    "sum": (lambda x: whole(x).sum(), lambda x: x.sum()),
    "axes": (lambda x: whole(x).reshape(8, 8).sum(1), lambda x: x.reshape(8, 8).sum(1)),
    "both axes": (lambda x: whole(x).reshape(8, 8).sum(), lambda x: x.sum()),
    "cumsum": (lambda x: whole(x).cumsum()[7::8], lambda x: x.cumsum()[7::8]),
    "prod": (lambda x: whole(x)[:2].prod(), lambda x: x[:2].prod()),
    "cumprod": (lambda x: whole(x)[:2].cumprod()[1], lambda x: x[:2].prod()),
    "arithmetic": (lambda x: (whole(x).sum() + 3) // 2, lambda x: (x.sum() + 3) // 2),
    "loop": (summed_in_a_loop, lambda x: x.sum()),
    "reduce": (lambda x: tile.reduce(whole(x), 0, lambda a, b: a + b, 0), lambda x: x.sum()),
    "quotient": (lambda x: whole(x).sum() / 64, lambda x: x.mean()),
}


@pytest.mark.devices("interpreter", "cpu", "sim", "cuda", arch="sm_90")
@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("fill", [np.uint8(200), np.int16(-30000), np.int32(2**30 + 1)], ids=str)
def test_a_sum_that_meets_a_wider_dtype_has_not_wrapped(device, name, fill):
    body, in_numpy = SUMS[name]
    x, dtype = np.full(64, fill), np.uint64 if fill.dtype.kind == "u" else np.int64
    result = launch(body, np.float64 if name == "quotient" else dtype, x)
    assert (result == in_numpy(x.astype(np.int64))).all()


def test_unsigned_sums_meet_signed_integers_and_python_ones(device):
    x = np.full(64, 200, np.uint8)
    assert launch(lambda x: whole(x).sum().astype(tile.int64), np.int64, x)[0] == 12800
    assert launch(lambda x: whole(x).sum() > 100, np.bool_, x).all()
    assert launch(lambda x: bool(whole(x).sum()), np.bool_, x).all()
    assert (
        launch(lambda x, y: tile.gather(y, whole(x).sum()), np.int64, x, np.arange(20000))[0]
        == 12800
    )


def test_what_stays_narrow_wraps(device):
    x = np.full(64, 201, np.uint8)
    wrapped = 201 * 64 % 256
    assert launch(lambda x: whole(x).sum(), np.uint8, x)[0] == wrapped
    assert launch(lambda x: whole(x).sum().astype(x.dtype) // 2, np.uint8, x)[0] == wrapped // 2
    checksum = np.uint8([wrapped])
    assert launch(lambda x, y: whole(x).sum() == tile.load(y, 0, ()), np.bool_, x, checksum)[0]
    assert launch(lambda x: whole(x).sum().astype(x.dtype), np.uint64, x)[0] == wrapped
    assert launch(lambda x: (whole(x) + whole(x))[0], np.uint64, x)[0] == 146
    assert (
        launch(lambda x: tile.reduce(whole(x), 0, tile.wrapping_add, 0), np.uint64, x)[0] == wrapped
    )
    assert launch(lambda n: n * n, np.int64, 2**16)[0] == 0


@pytest.mark.parametrize("fill", [np.int16(-30000), np.uint16(60000), np.uint8(255)], ids=str)
def test_short_sums_go_on_past_32_bits(device, fill):
    x, dtype = np.full(64, fill), np.uint64 if fill.dtype.kind == "u" else np.int64
    count, total = 8 // fill.itemsize - 1, 64 * int(fill)
    assert launch(lambda x: whole(x)[:count].prod(), dtype, x)[0] == int(fill) ** count
    assert launch(lambda x: whole(x).sum() ** 2 * 64, dtype, x)[0] == total**2 * 64
    assert launch(lambda x: whole(x).sum() ** 2 / 4, np.float64, x)[0] == total**2 / 4
    assert launch(lambda x: whole(x).sum() ** 2 * 64 > 2**33, np.bool_, x)[0]


# Each takes the 8 sums of rows. NumPy computes them in int64.
OF_SUMS = {
    "//": lambda s: s // 8,
    "large divisor": lambda s: (s + 35000) // 70000,
    "%": lambda s: s % 7,
    ">>": lambda s: (s & -16) >> 3,
    "minimum": lambda s: np.minimum(s, 100),
    "clip": lambda s: np.clip(s - 300, 0, 100),
    "abs": lambda s: abs(s - s[::-1]) // 8,
    "round": lambda s: np.round(s, -1) // 8,
    "order": lambda s: (s > 500) | (s < s[::-1]),
    "equality": lambda s: s == s + 65536,
    "where": lambda s: np.where(s > 500, 500, s) // 8,
    "extremes": lambda s: (s.max() - s[:5].min()) // 16,
    "argmax": lambda s: np.argmax(s) * 8 + np.argmin(s[:7]),
    "sort": lambda s: np.sort(s) // 8,
    "argsort": lambda s: np.argsort(s, kind="stable"),
    "searchsorted": lambda s: np.searchsorted(np.sort(s), s),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_short_sums_have_their_true_values_where_high_bits_matter(device, dtype):
    def results(sums):
        return [np.broadcast_to(each(sums), (8,)).astype(dtype) for each in OF_SUMS.values()]

    @tile.kernel
    def kernel(x, out):
        tile.store(out, (0, 0), np.stack(results(whole(x).reshape(8, 8).sum(1))))

    limits = np.iinfo(dtype)
    x = np.random.default_rng(1).integers(limits.min, limits.max, 64, dtype)
    out = np.zeros((len(OF_SUMS), 8), dtype)
    kernel[1](x, out)
    expected = results(x.reshape(8, 8).sum(1, np.int64))
    for name, row, wanted in zip(OF_SUMS, out, expected, strict=True):
        assert row.tolist() == wanted.tolist(), name


def test_many_short_sums_in_order():
    def sums(x):
        return tile.load(x, (0, 0), (70, 4)).sum(1)

    x = np.random.default_rng(2).integers(0, 256, (70, 4), np.uint8)
    ordered = np.sort(x.sum(1))
    assert (launch(lambda x: tile.sort(sums(x)), np.uint64, x, size=70) == ordered).all()
    assert (launch(lambda x: tile.topk(sums(x), 8)[0], np.uint64, x) == ordered[:-9:-1]).all()
    assert (launch(lambda x: tile.arange(1024)[sums(x)], np.int32, x, size=70) == x.sum(1)).all()


def test_only_a_sum_meets_a_number_beyond_its_dtype():
    with pytest.raises(tile.TileValueError, match="500 is out of range for uint8"):
        launch(lambda x: whole(x).max() > 500, np.bool_, np.zeros(64, np.uint8))


@pytest.mark.parametrize("x", [np.uint8([255, 200]), np.int32([2**31 - 1, 9])], ids=["u8", "i32"])
def test_int_does_not_wrap_on_its_way_to_a_wider_dtype(device, x):
    def joined(x):
        a, b = int(tile.load(x, 0, ())), int(tile.load(x, 1, ()))
        return (a << 24 | b) + a * b

    a, b = x.tolist()
    assert launch(joined, np.int64, x)[0] == (a << 24 | b) + a * b


def test_an_average_of_bytes_stays_in_32_bits():
    @tile.kernel
    def pooled(x, out):
        tile.store(out, 0, (whole(x).reshape(16, 4).sum(1) + 2) // 4)

    assert "int64[" not in pooled.compile(*np.zeros((2, 64), np.uint8)).ir


@pytest.mark.parametrize(
    "x", [np.uint8([10, 200, 250]), np.int16([-30000, 30000, 30000]), np.uint32([7, 2**32 - 1, 9])],
    ids=lambda x: x.dtype.name,
)  # fmt: skip
def test_int_computes_as_in_python(device, x):
    def results(x):
        a, b, total = int(tile.load(x, 0, ())), int(tile.load(x, 1, ())), 0
        for i in range(len(x)):
            total += int(tile.load(x, i, ()))
        return tile.stack((abs(a - b), a * b, total, (a - b) // 2))

    a, b, c = x.tolist()
    expected = [abs(a - b), a * b, a + b + c, (a - b) // 2]
    assert launch(results, np.int64, x, size=4).tolist() == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_int_goes_back_to_unsigned_dtypes(dtype):
    def mean(x):
        return (int(tile.load(x, 0, ())) + int(tile.load(x, 1, ()))) // 2

    x, y = np.uint8([200, 250]), np.arange(64, dtype=dtype)
    assert launch(mean, dtype, x)[0] == 225
    assert launch(lambda x, y: mean(x) + whole(y)[:8], dtype, x, y)[7] == 232
    assert launch(lambda x, y: 2 * mean(x) - 194 > whole(y)[:8], np.bool_, x, y).all()


@pytest.mark.parametrize("x", [np.uint8([10, 250]), np.int16([-30000, 30000])], ids=["u8", "i16"])
def test_an_item_keeps_its_dtype_and_does_not_wrap(device, x):
    def results(x):
        a, b = (tile.load(x, i, 1).item() for i in (0, 1))
        tile.static_assert(a.dtype == x.dtype)
        return tile.stack((abs(a - b), (b + b) // 2, b * b, whole(x).sum(keepdims=True).item()))

    a, b = x.tolist()
    wide = np.int64 if x.dtype.kind == "i" else np.uint64
    assert launch(results, wide, x, size=4).tolist() == [b - a, b, b * b, a + b]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
def test_unsigned_bounds_of_a_range(device, dtype):
    def total(x):
        result = 0
        for i in range(tile.load(x, 0, ()), tile.load(x, 1, ())):
            result += i
        return result

    assert launch(total, np.int64, np.array([100, 200], dtype))[0] == sum(range(100, 200))


def test_a_matrix_product_of_narrow_integers(device):
    def product(x):
        return whole(x)[:8] @ whole(x).reshape(8, 8)

    x = np.full(64, 101, np.int8)
    assert launch(product, np.int32, x).tolist() == [101 * 101 * 8] * 8
    assert launch(product, np.int8, x).tolist() == (x[:8] @ x.reshape(8, 8)).tolist()


def test_the_integer_part_of_a_python_float(device):
    assert launch(lambda x: int(x), np.int64, 3e9)[0] == 3_000_000_000
    assert launch(lambda x: int(x), np.int32, 3e9)[0] == 2**31 - 1


def test_the_sum_of_a_mask_stays_in_32_bits():
    @tile.kernel
    def share(x, out):
        tile.store(out, 0, (whole(x) > 0).sum() / (x.shape[0] - 1) + whole(x).sum())

    assert "int64[" not in share.compile(np.zeros(64, np.int8), np.zeros(1, np.float32)).ir


def walked(a):
    position, trips = 0, 0
    while position < a.shape[0] * a.shape[1]:
        position, trips = position + 2**30, trips + 1
    return trips


def counted(a):
    last = tile.int64(0)
    for start in range(0, a.shape[0] * a.shape[1], 2**30):
        last = tile.int64(start)
    return last


def counted_with_a_break(a):
    for start in range(0, a.shape[0] * a.shape[1], 2**30):
        if start // 2**30 == 3:
            return start
    return 0


SIZE = 65536 * 65537
SIZES = {
    "product": (lambda a: a.shape[0] * a.shape[1], SIZE),
    "math.prod": (lambda a: math.prod(a.shape) * 4, SIZE * 4),
    "tiles": (lambda a: tile.cdiv(a.shape[0] * a.shape[1], 1024), SIZE // 1024),
    "num_tiles": (lambda a: tile.num_tiles(a, 0, (1, 1)) * tile.num_tiles(a, 1, (1, 1)), SIZE),
    "row": (lambda a: (tile.bid(0) + 4) * 2**30 // a.shape[1], 2**32 // 65537),
    "mask": (lambda a: (tile.arange(8) * 2**30 < len(a) * a.shape[1]).sum(), 5),
    "min": (lambda a: min(a.shape[0] * a.shape[1], 2**20), 2**20),
    "while": (walked, 5),
    "for": (counted, 2**32),
    "break": (counted_with_a_break, 3 * 2**30),
}


@pytest.mark.parametrize("name", SIZES)
def test_sizes_of_a_large_array(device, name):
    body, expected = SIZES[name]
    assert launch(body, np.int64, np.broadcast_to(np.int8(1), (65536, 65537)))[0] == expected


def test_a_product_of_ordinary_extents(device):
    a = np.zeros(70000, np.int8)
    assert launch(lambda a: len(a) * len(a), np.int64, a)[0] == 70000**2
    assert launch(lambda a: 1 / (len(a) * len(a)), np.float32, a)[0] == 1 / np.float32(70000**2)


def test_a_size_is_printed_in_full(capsys):
    def show(a):
        print(a.shape[0] * a.shape[1])
        return 0

    launch(show, np.int32, np.broadcast_to(np.int8(1), (65536, 65537)))
    assert capsys.readouterr().out == f"{SIZE}\n"


def far_in_a_loop(x, k):
    position = 0
    for _ in range(k):
        position += 2**30
    return tile.load(x, offset=position, shape=8)


FAR = {
    "offset": lambda x, k: tile.load(x, offset=k * 2**30, shape=8),
    "index": lambda x, k: tile.load(x, k * 2**30, ()),
    "slice": lambda x, k: tile.load(x.slice(0, k * 2**30, k * 2**30 + 8), 0, 8),
    "tiles of a slice": lambda x, k: tile.num_tiles(x.slice(0, 0, k * 2**30), 0, 1) // (k * 2**30),
    "in_bounds": lambda x, k: tile.in_bounds(x, offset=k << 30, shape=8),
    "gather": lambda x, k: tile.gather(x, (k * 2**30 + tile.arange(8)).astype(tile.int64)),
    "data": lambda x, k: tile.load(
        x, offset=tile.load(x, 0, ()).astype(tile.int32) * 2**30 * 3, shape=8
    ),
    "loop": far_in_a_loop,
}


@pytest.mark.parametrize("name", FAR)
def test_the_far_part_of_a_long_array(device, name):
    assert launch(FAR[name], np.int64, np.broadcast_to(np.int8(1), 2**32), 3).tolist() == [1] * 8


def test_an_offset_past_a_long_array_does_not_wrap_into_it(device):
    assert not launch(FAR["offset"], np.int64, np.broadcast_to(np.int8(1), 2**32), 4).any()


@pytest.mark.devices("interpreter", "cpu")
def test_raw_offsets_into_a_large_array(device):
    def corner(a):
        return a.get_raw_memory().load_offset((a.shape[0] - 1) * a.strides[0] + tile.arange(8))

    a = np.zeros((2**16, 2**15 + 8), np.int8)
    a[-1, :8] = POSITIONS
    assert launch(corner, np.int8, a).tolist() == POSITIONS.tolist()


def test_an_ordinary_array_keeps_its_32_bit_arithmetic():
    @tile.kernel
    def rows(a, out):
        start = tile.bid(0) * a.shape[0]
        x = tile.load(a, offset=start, shape=8) + tile.gather(a, start + tile.arange(8))
        tile.store(out, 0, tile.where(start < a.shape[0] * 2, x, 0))

    def product_dtypes(a):
        ir = rows.compile(a, np.zeros(8, np.float32)).ir
        return set(re.findall(r": (\w+) = .*function=mul", ir))

    assert product_dtypes(np.zeros(64, np.float32)) == {"int32"}
    assert product_dtypes(np.broadcast_to(np.float32(0), 2**31 - 1)) == {"int64"}
