"""Tiles of records. One is a tile for each leaf field, so the IR never sees a record.

A leaf's tile has the axes of the records, then the field's own: in 256 particles, `mass` has the
shape (256,) and `pos` has (256, 3). Everything here treats a plain tile as a record of one leaf.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from tile.dtypes import DType, construct, float64, int32
from tile.errors import TileTypeError
from tile.ir.core import Value, Values
from tile.ir.types import Shape
from tile.library.aggregates import STATIC
from tile.library.builtin import Native
from tile.library.constants import describe
from tile.library.constructors import arange, astile
from tile.library.indexing import cat, insert
from tile.library.promotion import as_tile, convert, dtype_of, fit, is_operand, operand, shape_of
from tile.library.tables import make_table, taken, whole_table
from tile.library.values import Tile
from tile.ops.creation import literal
from tile.ops.provisional import settled
from tile.ops.views import (
    Broadcast,
    Permute,
    Reshape,
    TakeBox,
    broadcast,
    broadcast_shapes,
    broadcast_together,
    permuted,
    reshaped,
    stretches,
)
from tile.records.dtypes import (
    Field,
    RecordType,
    complex64,
    complex128,
    elements_of,
    find_record_dtype,
    leaves_of,
    record_dtype,
)
from tile.records.structs import Struct, bind_fields

Conversion = Callable[[Any, DType, str], Value]


@dataclass(frozen=True, eq=False, repr=False)
class RecordTile(Native):
    """An immutable block of records. `p.mass` and `p["mass"]` give a field of each."""

    dtype: RecordType = field(metadata=STATIC)
    shape: Shape = field(metadata=STATIC)
    _leaves: tuple[Tile, ...]

    __iter__ = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def copy(self) -> RecordTile:
        return self

    @property
    def T(self) -> RecordTile:
        return rearrange(self, lambda x: x.T)

    @property
    def mT(self) -> RecordTile:
        return self.transpose(-2, -1)

    def reshape(self, *extents: int | Shape, shape: Shape | None = None) -> RecordTile:
        return rearrange(self, lambda x: x.reshape(*extents, shape=shape))

    def permute(self, *order: int | Shape, axes: Shape | None = None) -> RecordTile:
        return rearrange(self, lambda x: x.permute(*order, axes=axes))

    def transpose(self, axis0: Any = None, axis1: int | None = None, *more: int) -> RecordTile:
        return rearrange(self, lambda x: x.transpose(axis0, axis1, *more))

    def extract(self, index: Any, shape: int | Shape) -> RecordTile:
        return rearrange(self, lambda x: x.extract(index, shape))

    def insert(self, index: Any, value: object) -> RecordTile:
        shape, parts = to_leaves(value, self.dtype, "the inserted tile")
        self.extract(index, shape)  # for its errors, which count only the axes of the records
        cell, extents = index if isinstance(index, tuple) else (index,), shape or (1,) * self.ndim
        leaves = (
            insert(whole, cell + (0,) * len(leaf.shape), Tile(reshaped(part, extents + leaf.shape)))
            for leaf, whole, part in zip(self.dtype.leaves, self._leaves, parts, strict=True)
        )
        return RecordTile(self.dtype, self.shape, tuple(leaves))

    def item(self) -> RecordTile:
        return rearrange(self, Tile.item)

    def astype(self, dtype: object) -> RecordTile:
        """Convert to records with the same field names, field by field."""
        target = find_record_dtype(dtype)
        if target is None:
            raise TileTypeError(
                f"{describe(self)} cannot be converted to {describe(dtype)}",
                hint="Take its `.real`, its `.imag` or its `abs`." if self.dtype.is_complex else "",
            )
        shape, values = to_leaves(self, target, "the tile", lambda x, to, _: convert(x, to))
        return RecordTile(target, shape, tuple(map(Tile, values)))

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return rearrange(self, lambda x: x[key])
        member = self.dtype.field(key)
        values = [tile.value for tile in self._leaves[self.dtype.spans[key]]]
        return from_leaves(member.dtype, self.shape + member.shape, values)

    def __getattr__(self, name: str) -> Any:
        if "dtype" not in vars(self) or name not in self.dtype.fields:
            raise AttributeError(f"{describe(self)} has no attribute `{name}`")
        return self[name]

    def __repr__(self) -> str:
        label = self.dtype.label
        return f"<{label}{list(self.shape)} tile>" if self.shape else f"<{label} scalar>"


def from_leaves(dtype: DType, shape: Shape, values: Sequence[Value]) -> Tile:
    """A tile of records or a plain tile. Users' type checkers know both as `Tile`."""
    if isinstance(dtype, RecordType):
        return cast(Tile, RecordTile(dtype, shape, tuple(map(Tile, values))))
    (value,) = values
    return Tile(value)


def from_elements(dtype: RecordType, elements: Sequence[Tile]) -> RecordTile:
    """One record, from a scalar for each element of each leaf."""
    remaining = iter(elements)
    leaves = []
    for leaf in dtype.leaves:
        scalars = tuple(next(remaining) for _ in leaf.element_offsets)
        whole = astile(scalars, dtype=leaf.dtype).reshape(leaf.shape) if leaf.shape else scalars[0]
        leaves.append(whole)
    return RecordTile(dtype, (), tuple(leaves))


def constant_record(record: Any) -> RecordTile:
    """A struct instance, or a NumPy record or complex scalar, as constants."""
    elements = [as_tile(element) for element in elements_of(record)]
    return from_elements(record_dtype(record.dtype), elements)


def constant_records(array: np.ndarray[Any, Any]) -> RecordTile:
    """A NumPy array of records or complex numbers, as a table for each leaf."""
    dtype, leaves = record_dtype(array.dtype), []
    data = np.ascontiguousarray(array)
    for leaf in dtype.leaves:
        shape, strides = data.shape + leaf.shape, data.strides + leaf.strides
        items: Any = np.ndarray(shape, leaf.dtype.numpy, data.tobytes(), leaf.offset, strides)
        leaves.append(Tile(whole_table(make_table(items, leaf.dtype), array.shape + leaf.shape)))
    return RecordTile(dtype, array.shape, tuple(leaves))


def is_complex(x: object) -> bool:
    return isinstance(x, complex) or (isinstance(x, RecordTile) and x.dtype.is_complex)


def complex_parts(x: Any) -> tuple[Any, Any]:
    """The real and imaginary parts of a number or a tile, which need not be complex."""
    return (x.real, x.imag) if is_complex(x) else (operand(x), 0)


def make_complex(real: Any, imag: Any) -> Any:
    """Two Python numbers give a Python number."""
    parts = operand(real), operand(imag)
    if not any(isinstance(each, Tile) for each in parts):
        return complex(*parts)
    dtype = complex128 if any(dtype_of(each) is float64 for each in parts) else complex64
    values = broadcast_together(*(fit(each, dtype.leaves[0].dtype) for each in parts))
    return RecordTile(dtype, values[0].shape, tuple(map(Tile, values)))


def extents_of(x: object) -> Shape:
    """The shape of a number, a tile or a tile of records."""
    if isinstance(x, complex):
        return ()
    return x.shape if isinstance(x, RecordTile) else shape_of(x)


def to_leaves(
    x: object, dtype: DType, what: str, conversion: Conversion = fit
) -> tuple[Shape, Values]:
    """The shape of `x`, and its leaves as those of `dtype`. Fields are matched by name."""
    if not isinstance(dtype, RecordType):
        if is_complex(x):
            raise TileTypeError(
                f"{what} is {describe(x)}, which cannot be cast to {dtype}",
                hint="Take its `.real`, its `.imag` or its `abs`.",
            )
        return shape_of(x), (conversion(x, dtype, what),)
    if dtype.is_complex and (isinstance(x, complex) or is_operand(x)):
        parts = (conversion(each, dtype.leaves[0].dtype, what) for each in complex_parts(x))
        return extents_of(x), broadcast_together(*parts)
    if not isinstance(x, RecordTile) or x.dtype.fields.keys() != dtype.fields.keys():
        raise TileTypeError(
            f"{what} must be records with the fields {', '.join(dtype.fields)}, not {describe(x)}",
            hint='For one field of an array, use a view such as `array["name"]`.',
        )
    values: list[Value] = []
    for name, member in dtype.fields.items():
        _check_encoding(x.dtype.fields[name], member)
        shape, leaves = to_leaves(x[name], member.dtype, f"the field `{name}`", conversion)
        if shape != x.shape + member.shape:
            raise TileTypeError(
                f"the field `{name}` of {what} has shape {shape[x.ndim :]}, not {member.shape}"
            )
        values += leaves
    return x.shape, tuple(values)


def _check_encoding(source: Field, target: Field) -> None:
    """Dates and text go only to their like, or to and from the integers that hold them."""
    encodings = [each.encoded for each in (source, target) if each.encoded is not None]
    if encodings and (encodings[0] != encodings[-1] or source.dtype is not target.dtype):
        given, wanted = (x.dtype if x.encoded is None else x.encoded for x in (source, target))
        raise TileTypeError(
            f"the field `{target.name}` cannot be converted from {given} to {wanted} in a kernel",
            hint="Convert the array with NumPy's `astype`, or compute the field's new integers.",
        )


def to_leaves_or_fill(
    x: object, dtype: DType, what: str, conversion: Conversion = fit
) -> tuple[Shape, Values]:
    """As `to_leaves`, but a number or a plain tile stands for records with that in every field."""
    if isinstance(x, RecordTile) or not isinstance(dtype, RecordType) or dtype.is_complex:
        return to_leaves(x, dtype, what, conversion)
    values = (conversion(x, leaf.dtype, f"{what} of `{leaf.name}`") for leaf in dtype.leaves)
    return shape_of(x), tuple(map(across_field, values, dtype.leaves))


def across_field(value: Value, leaf: Field) -> Value:
    """Give a tile with one element per record the axes of a leaf too."""
    if not value.shape:
        return broadcast(value, leaf.shape)
    return broadcast(
        reshaped(value, value.shape + (1,) * len(leaf.shape)), value.shape + leaf.shape
    )


def broadcast_leaves(values: Sequence[Value], dtype: DType, shape: Shape) -> Values:
    pairs = zip(values, leaves_of(dtype), strict=True)
    return tuple(broadcast(value, shape + leaf.shape) for value, leaf in pairs)


@construct.register(RecordType)
def make_records(dtype: RecordType, values: Sequence[Any], named: Mapping[str, Any]) -> RecordTile:
    """What calling a struct does in a kernel. The fields broadcast together."""
    defaults = getattr(dtype.struct, "_defaults", {})
    try:
        given = bind_fields(dtype.label, list(dtype.fields), defaults, values, named)
    except TypeError as error:
        hint = f"Its fields are {', '.join(dtype.fields)}."
        raise TileTypeError(str(error), hint=hint) from None
    parts = {name: _field_value(given[name], member) for name, member in dtype.fields.items()}
    shape = broadcast_shapes(*(shape for shape, _ in parts.values()))
    leaves = [settled(value) for _, values in parts.values() for value in values]
    return RecordTile(dtype, shape, tuple(map(Tile, broadcast_leaves(leaves, dtype, shape))))


def _field_value(x: object, member: Field) -> tuple[Shape, Values]:
    """The shape of the records that `x` gives a field of, and its leaves."""
    what, rank = f"the field `{member.name}`", len(member.shape)
    if isinstance(x, Struct):  # a default
        x = constant_record(x)
    if isinstance(x, tuple) and member.shape[:1] == (len(x),):
        inner = Field(member.path, member.dtype, shape=member.shape[1:])
        return _stack([_field_value(item, inner) for item in x], inner)
    if isinstance(x, tuple):
        raise TileTypeError(f"{what} has shape {member.shape}, so it cannot be {describe(x)}")
    full, values = to_leaves_or_fill(x, member.dtype, what)
    shape, own = full[: max(len(full) - rank, 0)], full[max(len(full) - rank, 0) :]
    if not stretches(own, member.shape):
        raise TileTypeError(
            f"{what} has shape {member.shape} in each record, but its value has shape {full}",
            hint="The field's own axes come last. Add one with `x[..., None]` to broadcast.",
        )
    return shape, broadcast_leaves(values, member.dtype, shape + member.shape)


def _stack(rows: list[tuple[Shape, Values]], row: Field) -> tuple[Shape, Values]:
    """Join values of a field along a new axis, which comes first among its own."""
    shape = broadcast_shapes(*(shape for shape, _ in rows))
    stretched = (broadcast_leaves(values, row.dtype, shape + row.shape) for _, values in rows)
    new_axis = (slice(None),) * len(shape) + (None,)
    columns = zip(*stretched, strict=True)
    stacks = (cat(tuple(Tile(v)[new_axis] for v in column), len(shape)) for column in columns)
    return shape, tuple(stack.value for stack in stacks)


def rearrange(records: RecordTile, operation: Callable[[Tile], Tile]) -> RecordTile:
    """Apply an operation that only moves elements. It sees the axes of the records alone."""
    positions = arange(math.prod(records.shape)).reshape(records.shape)
    moved = operation(positions)

    def move(value: Value, leaf: Value, own: Shape) -> Value:
        """Do to a leaf what turned the positions into `value`, keeping plain views plain."""
        match value.op:
            case _ if value is positions.value:
                return leaf
            case Reshape(x, shape):
                return reshaped(move(x, leaf, own), shape + own)
            case Permute(x, axes):
                return permuted(move(x, leaf, own), (*axes, *range(len(axes), len(axes + own))))
            case Broadcast(x, shape):
                return broadcast(move(x, leaf, own), shape + own)
            case TakeBox(x, index, starts, steps):
                corner, ones = (literal(0, int32),) * len(own), (1,) * len(own)
                return taken(move(x, leaf, own), within(index, own), starts + corner, steps + ones)
        return taken(leaf, within(value, own))

    def within(places: Value, own: Shape) -> Value:
        """Where the elements of a leaf are, for the records at these places."""
        size = math.prod(own)
        return reshaped((Tile(places)[..., None] * size + arange(size)).value, places.shape + own)

    leaves = (
        Tile(move(moved.value, tile.value, leaf.shape)) if leaf.shape else operation(tile)
        for leaf, tile in zip(records.dtype.leaves, records._leaves, strict=True)
    )
    return RecordTile(records.dtype, moved.shape, tuple(leaves))
