"""Records on their way into a launch, and between libraries."""

import pickle

import numpy as np
import pytest

import tile
from tests.runtime.common import copy, run_python

pytestmark = pytest.mark.devices(arch="sm_90")

PADDED = np.dtype([("x", "f8"), ("id", "i4")], align=True)
PACKED = np.dtype([("tag", "u1"), ("value", "f8")])


@tile.struct
class Square:
    side: tile.float32

    def size(self):
        return self.side * self.side


@tile.struct
class Cube:
    side: tile.float32

    def size(self):
        return self.side * self.side * self.side


@tile.kernel
def sizes(shapes, extra, out):
    tile.store(out, 0, tile.load(shapes, 0, 4).size() + extra.size())


@tile.kernel
def put_record(out, record):
    tile.store(out, 0, record)


@tile.kernel
def put_constant(out, record: tile.Constant):
    tile.store(out, 0, record)


def test_classes_of_one_layout_keep_their_methods(device):
    out = tile.empty(4, tile.float32)
    for array_class, value_class in [(Square, Square)] * 3 + [(Cube, Square), (Cube, Cube)] * 3:
        shapes = tile.to_device(np.array([(2,)] * 4, array_class))
        sizes[1](shapes, value_class(3), out)
        assert set(out.to_numpy()) == {array_class(2).size() + value_class(3).size()}


@pytest.mark.parametrize("kernel", [put_record, put_constant], ids=["value", "constant"])
def test_records_by_value(device, kernel):
    for dtype in [PACKED, np.dtype(PACKED.descr, align=True), np.dtype(np.complex64)]:
        out = tile.empty(1, dtype)
        for number in [16, 32, 48, 3] if kernel is put_record else [16, 3]:
            record = np.array((number, 0.1) if dtype.names else number + 0.5j, dtype)[()]
            kernel[1](out, record)
            assert out.to_numpy()[0] == record


@pytest.mark.devices("sim", arch="sm_90")
def test_bad_fields_are_named(device):
    records = np.zeros(2, [("good", "f4"), ("bad", "O")])
    with pytest.raises(tile.TileTypeError, match=r"argument 'x': the field `bad` .*Python objects"):
        copy[1](records, records)
    records = tile.to_device(np.zeros(2, [("good", "f4"), ("bad", ">f4")]))
    with pytest.raises(tile.TileTypeError, match=r"argument 'x': the field `bad` .*byte order"):
        copy[1](records, records)


def test_bytes_viewed_as_records(device):
    storage = tile.to_device(np.full(3 * 16, 255, np.uint8))
    copy[1](np.array([(0.5, 1), (1.5, 2), (2.5, 3)], PADDED), storage.view(PADDED))
    result = storage.to_numpy()
    assert result.view(PADDED)["id"].tolist() == [1, 2, 3]
    assert (result.reshape(3, 16)[:, 12:] == 255).all()


def test_asarray_shares_memory():
    storage = np.zeros(32, np.uint8)
    tile.asarray(storage).view(PADDED)["id"].fill(7)
    assert storage.view(PADDED)["id"].tolist() == [7, 7]
    storage.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        tile.asarray(storage).fill(0)


@pytest.mark.parametrize(
    "header", ["@tile.struct(packed=True)\nclass Pair", "class Pair(tile.Struct, align=16)"]
)
def test_structs_of_a_script_pickle_by_value(tmp_path, header):
    script, saved = tmp_path / "script.py", str(tmp_path / "saved")
    script.write_text(f"""
import cloudpickle, numpy as np, tile

{header}:
    a: tile.int8
    b: tile.float32[2]

    def total(self):
        return self.a + tile.sum(self.b)

@tile.kernel
def totals(pairs, extra, out):
    tile.store(out, 0, tile.load(pairs, 0, ()).total() + extra.total())

pairs = np.array([Pair(1, [2, 3])], Pair)
open({saved!r}, "wb", 0).write(cloudpickle.dumps((totals, pairs, Pair(10, [20, 30]))))
""")
    run_python(script)
    script.unlink()
    with open(saved, "rb") as file:
        totals, *arguments = pickle.load(file)
    out = np.zeros(1)
    totals[1](*arguments, out)
    assert out == 66
    assert pickle.loads(pickle.dumps(Square(2))) == Square(2)


@pytest.mark.cuda
def test_cupy_and_torch(device):
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    with_array = np.dtype([("pos", "f4", 3), ("id", "i4")])
    for dtype in [PADDED, with_array, np.dtype([("tag", "u1"), ("id", "i4")])]:
        host = np.zeros(3, dtype)
        host["id"] = [1, 2, 3]
        source = cupy.asarray(host)
        out, ours = tile.empty_like(source), tile.empty(3, dtype)
        storage = torch.zeros(3 * dtype.itemsize, dtype=torch.uint8, device="cuda")
        copy[1](source, out)
        copy[1](out, tile.asarray(storage).view(dtype))
        copy[1](tile.asarray(storage).view(dtype), ours)
        back = cupy.asarray(ours.view(np.uint8)).view(dtype)
        assert (back.strides, back.dtype) == ((dtype.itemsize,), dtype)
        assert back.get()["id"].tolist() == [1, 2, 3]

    ours = tile.to_device(np.array([(0, 1), (0, 2), (0, 3)], PADDED))
    direct = cupy.asarray(ours)
    assert (direct.strides, direct.dtype.names) == ((16,), ("x", "id"))
    assert direct["id"].tolist() == torch.from_dlpack(ours["id"]).tolist() == [1, 2, 3]
