"""Struct classes on the host."""

from __future__ import annotations

import pickle
from typing import Annotated, ClassVar

import numpy as np
import pytest

import tile


@tile.struct
class Vector:
    xyz: tile.float32[3]
    count: tile.uint8 = 1

    def scaled(self, by):
        return tile.replace(self, xyz=self.xyz * by)


class Segment(tile.Struct):
    KIND: ClassVar[str] = "segment"
    flag: bool
    ends: Annotated[Vector, 2]
    centre: Vector
    matrix: Annotated[tile.float64, 2, 3]


def test_the_layout_is_that_of_c():
    vector = np.dtype([("xyz", "f4", 3), ("count", "u1")], align=True)
    fields = [("flag", "?"), ("ends", vector, 2), ("centre", vector), ("matrix", "f8", (2, 3))]
    assert Vector.dtype == vector
    assert np.zeros(2, dtype=Segment).dtype == Segment.dtype == np.dtype(fields, align=True)


def test_packing_and_stricter_alignment():
    @tile.struct(packed=True)
    class Packed:
        tag: tile.uint8
        value: tile.float64

    @tile.struct(align=16)
    class Wide:
        xyz: tile.float32[3]

    class Mixed(tile.Struct):
        tag: np.uint8
        packed: Packed
        wide: Wide[2]
        name: np.dtype("S3")
        z: np.complex64

    assert (Packed.dtype.itemsize, Wide.dtype.itemsize, Mixed.dtype.itemsize) == (9, 16, 64)
    assert [offset for _, offset in Mixed.dtype.fields.values()] == [0, 1, 16, 48, 56]


def test_a_subclass_adds_fields():
    @tile.struct
    class Coloured(Vector):
        colour: tile.int32 = 7

    assert Coloured.dtype.names == ("xyz", "count", "colour")
    assert repr(Coloured(2).scaled(2)) == "Coloured(xyz=[4.0, 4.0, 4.0], count=1, colour=7)"


def test_an_instance_is_an_immutable_record():
    segment = Segment(True, [Vector(1), Vector(2)], centre=Vector((1, 2, 3), 9), matrix=0)
    assert segment.centre.scaled(2) == Vector([2, 4, 6], count=9) != segment["centre"]
    assert pickle.loads(pickle.dumps(segment)) == segment
    array = np.zeros(2, Segment)
    array[1] = segment
    assert array["ends"]["xyz"][1].tolist() == [[1] * 3, [2] * 3]
    with pytest.raises(AttributeError, match="immutable"):
        segment.flag = False
    with pytest.raises(ValueError, match="read-only"):
        segment.matrix[0] = 1


def test_mistakes():
    for arguments, keywords, message in [
        ((), {}, "needs a value for `xyz`"),
        ((1, 2, 3), {}, "has 2 fields"),
        ((1,), {"xyz": 1}, "two values for `xyz`"),
        ((1,), {"cuont": 1}, "no field `cuont`"),
    ]:
        with pytest.raises(TypeError, match=message):
            Vector(*arguments, **keywords)
    for hint, message in [(float, "a dtype with a size"), (tile.int8[0], "positive extents")]:
        with pytest.raises(tile.TileTypeError, match=f"(?s)the field `x`.*{message}"):
            type("Bad", (tile.Struct,), {"__annotations__": {"x": hint}})
    with pytest.raises(ValueError, match="power of two"):
        tile.struct(align=12)(Vector)
