"""Any NumPy structured dtype works as it is, and no byte outside its fields ever changes."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tile


class FromC(ctypes.Structure):
    _fields_ = (("tag", ctypes.c_char * 3), ("x", ctypes.c_double), ("v", ctypes.c_int16 * 3))


INNER = np.dtype([("a", "i1"), ("b", "f4", 2)], align=True)
LAYOUTS = {
    "packed": np.dtype([("tag", "u1"), ("x", "f8")]),
    "aligned": np.dtype([("tag", "u1"), ("x", "f8")], align=True),
    "out of order": np.dtype(
        {"names": ["z", "y"], "formats": ["i2", "f4"], "offsets": [9, 1], "itemsize": 14}
    ),
    "nested": np.dtype([("one", INNER), ("many", INNER, (2, 2)), ("z", "c8")]),
    "text and time": np.dtype([("s", "S5"), ("u", "U2"), ("t", "M8[s]"), ("none", "f4", 0)]),
    "ctypes": np.dtype(FromC),
    "some fields": np.dtype([("x", "f4"), ("y", "f4"), ("z", "f4")])[["x", "z"]],
    "complex": np.dtype("c16"),
}


def field_bytes(dtype):
    """Which bytes of a record belong to a field."""
    if dtype.shape:
        return np.tile(field_bytes(dtype.base), np.prod(dtype.shape))
    used = np.full(dtype.itemsize, dtype.names is None)
    for inner, offset in (dtype.fields or {}).values():
        used[offset : offset + inner.itemsize] |= field_bytes(inner)
    return used


@tile.kernel
def copy_and_reverse(source, copied, reversed_):
    tile.store(copied, tile.bid(0), tile.load(source, tile.bid(0), 32))
    i = tile.bid(0) * 32 + tile.arange(32)
    tile.scatter(reversed_, i, tile.gather(source, source.shape[0] - 1 - i))


@pytest.mark.parametrize("dtype", LAYOUTS.values(), ids=LAYOUTS)
def test_copies_touch_only_the_fields(device, dtype):
    count = 45
    source = np.random.default_rng(0).integers(0, 100, (count, dtype.itemsize), np.uint8)
    targets = np.full((2, count + 2, dtype.itemsize), 255, np.uint8)
    views = (each.view(dtype)[:, 0] for each in (source, *targets[:, 1:-1]))
    copy_and_reverse[2](*views)
    expected = np.full_like(targets, 255)
    expected[:, 1:-1] = np.where(field_bytes(dtype), [source, source[::-1]], 255)
    assert_array_equal(targets, expected)


@pytest.mark.parametrize("name", ["packed", "aligned"])
def test_a_record_as_an_array_an_argument_and_a_constant(device, name):
    records = np.array([(1, 0.1), (2, 0.2), (3, 0.3)], LAYOUTS[name]).view(np.recarray)
    first, second = records[:2].copy()

    @tile.kernel
    def total(array, value, constant: tile.Constant, out):
        loaded = tile.load(array, 2, ())
        tile.store(out, 0, loaded.x + value.x + constant.x + second["x"])
        tile.store(out, 1, loaded.tag + value.tag + constant.tag)

    out = np.zeros(2)
    total[1](records, first, second, out)
    assert out.tolist() == [0.3 + 0.1 + 0.2 + 0.2, 6]


def test_a_misaligned_field_view_from_the_host_and_from_the_kernel(device):
    @tile.kernel
    def double(view, records):
        tile.store(view, 0, tile.load(view, 0, 16) * 2)
        field = records.slice(0, 2, 4)["x"]
        tile.store(field, 0, tile.load(field, 0, 16) + 1)

    records = np.array([(7, i, 9) for i in range(5)], [("a", "u1"), ("x", "f4"), ("b", "i2")])
    double[1](records["x"], records)
    assert records.tolist() == [(7, x, 9) for x in (0, 2, 5, 7, 8)]


def test_records_convert_between_layouts_by_name(device):
    @tile.kernel
    def convert(source, wider, narrower):
        records = tile.load(source, 0, 4)
        tile.store(wider, 0, records)
        tile.store(narrower, 0, records.astype(narrower.dtype))

    source = np.array([(1, 1.5), (2, -2.5)], [("tag", "u1"), ("x", "f4")])
    wider, narrower = np.zeros(2, [("x", "f8"), ("tag", "u4")]), np.zeros(2, "i1,i2")
    narrower.dtype.names = "tag", "x"
    convert[1](source, wider, narrower)
    assert (wider.tolist(), narrower.tolist()) == ([(1.5, 1), (-2.5, 2)], [(1, 1), (2, -2)])


def test_complex_numbers_are_records(device):
    @tile.kernel
    def multiply(a, z):
        x = tile.load(a, 0, 4)
        real, imag = x.real * z.real - x.imag * z.imag, x.real * z.imag + x.imag * z.real
        tile.store(a, 0, a.dtype(real, imag=imag))

    a = np.array([1 + 2j, -3j, 4], np.complex64)
    multiply[1](a, np.complex64(2 - 1j))
    assert a.tolist() == [4 + 3j, -3 - 6j, 8 - 4j]


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        ([("x", "f4"), ("inner", [("thing", "O")])], "`inner.thing` holds Python objects"),
        (
            {"names": ["word", "half"], "formats": ["i4", "i2"], "offsets": [0, 2]},
            "`word` and `half` overlap",
        ),
    ],
)
def test_refused_fields_are_named(dtype, message):
    array = np.zeros(4, dtype)
    with pytest.raises(tile.TileTypeError, match=message):
        copy_and_reverse[1](array, array, array)


def test_overlapping_fields_can_be_read_and_written_singly(device):
    @tile.kernel
    def swap_halves(union):
        x = tile.load(union, 0, 2)
        tile.store(union["halves"], (0, 0), x.halves[:, ::-1] + (x.word == 0x20001)[:, None])

    union = np.zeros(2, {"names": ["word", "halves"], "formats": ["i4", "2i2"], "offsets": [0, 0]})
    union["word"] = 0x20001, 0x50004
    swap_halves[1](union)
    assert union["halves"].tolist() == [[3, 2], [5, 4]]
