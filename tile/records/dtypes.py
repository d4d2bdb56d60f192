"""The dtypes of records. NumPy's dtype is the only truth about a record's layout."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from tile.dtypes import DType, Kind, construct, find_dtype, int64, uint8, uint32
from tile.errors import TileTypeError
from tile.ir.types import Shape


@dataclass(frozen=True)
class Field:
    """Part of a record: `shape` elements of `dtype`, `strides` bytes apart from `offset` on."""

    path: tuple[str, ...]  # the names that lead to it
    dtype: DType
    offset: int = 0
    shape: Shape = ()
    strides: tuple[int, ...] = ()
    encoded: np.dtype[Any] | None = None  # what its integers stand for, such as a date or text

    @property
    def time_unit(self) -> str:
        is_time = self.encoded is not None and self.encoded.kind in "mM"
        return str(self.encoded).partition("[")[2].rstrip("]") if is_time else ""

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def within(self, outer: Field) -> Field:
        return Field(
            outer.path + self.path,
            self.dtype,
            outer.offset + self.offset,
            outer.shape + self.shape,
            outer.strides + self.strides,
            outer.encoded if self.encoded is None else self.encoded,
        )

    @cached_property
    def element_offsets(self) -> list[int]:
        """Where each element starts, in row-major order."""
        axes = (range(0, n * step, step) for n, step in zip(self.shape, self.strides, strict=True))
        return [self.offset + sum(steps) for steps in itertools.product(*axes)]


class RecordType(DType):
    """The dtype of an array of records. No IR tile has it: the front end splits it into leaves.

    Two are equal if their layouts are, which their names spell out in full.
    """

    layout: np.dtype[Any]
    fields: dict[str, Field]
    leaves: tuple[Field, ...]  # the innermost fields, whose dtypes are not records
    spans: dict[str, slice]  # each field's leaves
    encodings: str  # of the leaves that hold dates or text
    struct: type | None  # the class whose own dtype object this came from

    @property
    def name(cls) -> str:
        return cls.__name__ + cls.encodings

    @property
    def numpy(cls) -> np.dtype[Any]:
        return cls.layout

    __numpy_dtype__ = numpy

    @property
    def is_complex(cls) -> bool:
        return cls.layout.kind == "c"

    @property
    def label(cls) -> str:
        """A short name for messages."""
        if cls.is_complex:
            return cls.layout.name
        return cls.struct.__name__ if cls.struct else "record"

    def field(cls, name: object) -> Field:
        if not isinstance(name, str) or name not in cls.fields:
            raise TileTypeError(
                f"{cls.label} has no field {name!r}",
                hint=f"Its fields are {', '.join(cls.fields)}.",
            )
        return cls.fields[name]

    def __call__(cls, /, *values: Any, **named: Any) -> Any:
        """In a kernel, make a tile of records from its fields."""
        return construct(cls, values, named)

    def __eq__(cls, other: object) -> bool:
        other = find_record_dtype(other)
        return other is not None and cls.name == other.name

    def __hash__(cls) -> int:
        return hash(cls.name)


# Those of struct classes, by the identity of the NumPy dtype, which arrays and their views keep.
_declared: dict[int, RecordType] = {}
_TORCH_COMPLEX = "torch.complex64", "torch.complex128"


def is_record_layout(dtype: np.dtype[Any]) -> bool:
    return dtype.names is not None or dtype.kind == "c"


def record_dtype(layout: np.dtype[Any]) -> RecordType:
    """The dtype for a structured or complex NumPy dtype. Raises if kernels cannot use a field."""
    return _declared.get(id(layout)) or _anonymous(layout)


def find_record_dtype(value: object) -> RecordType | None:
    """The record dtype that a struct class or a NumPy dtype stands for, or None."""
    if isinstance(value, RecordType):
        return value
    if value is np.complex64 or value is np.complex128:
        value = np.dtype(value)
    elif isinstance(value, type):
        value = vars(value).get("dtype")
    elif type(value).__module__ == "torch" and str(value) in _TORCH_COMPLEX:
        value = np.dtype(str(value).removeprefix("torch."))
    return record_dtype(value) if isinstance(value, np.dtype) and is_record_layout(value) else None


def declare(struct: type, layout: np.dtype[Any]) -> None:
    _declared[id(layout)] = _make(layout, struct, ())


def classes_of(dtype: RecordType) -> list[type]:
    """The struct classes that records may belong to. A redefined class replaces the old one."""
    if dtype.struct:
        return [dtype.struct]
    alike = (each.struct for each in list(_declared.values()) if each == dtype and each.struct)
    return list({(cls.__module__, cls.__qualname__): cls for cls in alike}.values())


def leaves_of(dtype: DType) -> tuple[Field, ...]:
    """The innermost fields of a record. Any other dtype is its own single leaf."""
    return dtype.leaves if isinstance(dtype, RecordType) else (Field((), dtype),)


def overlapping_fields(dtype: DType) -> tuple[str, str] | None:
    """The names of two fields that share a byte, if there are any."""
    spans = sorted(
        (start, start + leaf.dtype.itemsize, leaf.name)
        for leaf in leaves_of(dtype)
        for start in leaf.element_offsets
    )
    clashes = ((a[2], b[2]) for a, b in itertools.pairwise(spans) if b[0] < a[1])
    return next(clashes, None)


@cache
def _anonymous(layout: np.dtype[Any]) -> RecordType:
    return _make(layout, None, ())


def _make(layout: np.dtype[Any], struct: type | None, path: tuple[str, ...]) -> RecordType:
    entries: list[tuple[str, Any, int]]
    if layout.kind == "c":
        part = np.dtype(f"{layout.byteorder}f{layout.itemsize // 2}")
        entries = [("real", part, 0), ("imag", part, part.itemsize)]
    else:
        described: Any = layout.fields
        entries = [(name, described[name][0], described[name][1]) for name in layout.names or ()]
    fields = {
        name: _field(inner, offset, (*path, name), struct is not None)
        for name, inner, offset in entries
        if inner.itemsize
    }
    if not fields:
        raise TileTypeError(f"the record {'.'.join(path) or layout} has no fields")
    spelled = ", ".join(
        f"{name!r}: {field.dtype}{list(field.shape) or ''} at {field.offset}"
        for name, field in fields.items()
    )
    leaves: list[Field] = []
    spans = {}
    for name, field in fields.items():
        start = len(leaves)
        leaves += (leaf.within(field) for leaf in leaves_of(field.dtype))
        spans[name] = slice(start, len(leaves))
    encoded = (f", {leaf.name} as {leaf.encoded}" for leaf in leaves if leaf.encoded is not None)
    members = {
        "kind": Kind.RECORD,
        "bitwidth": 8 * layout.itemsize,
        "layout": layout,
        "fields": fields,
        "leaves": tuple(leaves),
        "spans": spans,
        "encodings": "".join(encoded),
        "struct": struct,
    }
    return RecordType(f"record({spelled}; {layout.itemsize} bytes)", (), members)


def _field(layout: np.dtype[Any], offset: int, path: tuple[str, ...], is_declared: bool) -> Field:
    shape: Shape = ()
    while layout.shape:
        layout, shape = layout.base, shape + layout.shape
    dtype: DType | None
    encoded = None
    if is_record_layout(layout):
        dtype = record_dtype(layout) if is_declared else _make(layout, None, path)
    elif layout.hasobject:
        raise TileTypeError(f"the field `{'.'.join(path)}` holds Python objects, not numbers")
    elif not layout.isnative:
        raise TileTypeError(
            f"the field `{'.'.join(path)}` is not in this machine's byte order",
            hint="Convert the array with `a.astype(a.dtype.newbyteorder('='))`.",
        )
    elif layout.kind in "mM":
        dtype, encoded = int64, layout
    elif (dtype := find_dtype(layout)) is None:  # text and the like are carried, unread
        dtype = uint32 if layout.kind == "U" else uint8
        shape += (layout.itemsize // dtype.itemsize,)
        encoded = None if layout.kind == "V" else layout
    strides = [dtype.itemsize]
    for extent in reversed(shape):
        strides.insert(0, strides[0] * extent)
    return Field(path[-1:], dtype, offset, shape, tuple(strides[1:]), encoded)


def elements_of(record: Any) -> list[np.generic]:
    """Every number in one record, leaf by leaf. It is a struct instance or a NumPy scalar."""
    array = np.asarray(record)
    data = array.tobytes()
    return [
        np.frombuffer(data, leaf.dtype.numpy, 1, offset)[0]
        for leaf in record_dtype(array.dtype).leaves
        for offset in leaf.element_offsets
    ]


complex64, complex128 = (record_dtype(np.dtype(each)) for each in (np.complex64, np.complex128))
