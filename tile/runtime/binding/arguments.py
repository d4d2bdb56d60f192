"""From a launch's Python values to constants, which are compiled in, and run-time arguments."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from types import MethodType
from typing import Any

import numpy as np

from tile.annotations import ArrayAnnotation, ListAnnotation, ScalarAnnotation
from tile.dtypes import DType, bool_, find_dtype, float64, int32, int64
from tile.errors import TileError, TileTypeError
from tile.frontend import Placeholder
from tile.frontend.objects import OwnMethod, PassedObject
from tile.interop.arrays import is_array, view_of
from tile.interop.view import ArrayView
from tile.ir.types import ArrayType, ListType, TileType
from tile.library.aggregates import check_attributes, is_dataclass_instance, make_instance
from tile.records.dtypes import (
    RecordType,
    complex128,
    elements_of,
    find_record_dtype,
    is_record_layout,
    record_dtype,
)
from tile.runtime.binding.byte_order import native_element, use_native_copies
from tile.runtime.binding.constant_keys import constant_key, dtype_key, is_record
from tile.runtime.binding.parameters import Rule
from tile.runtime.terms import Number, Strided, greatest, some, within

INT32 = range(-(2**31), 2**31)
INT64 = range(-(2**63), 2**63)
PARTS = "real", "imag"  # of a Python complex number
_CONSTANT_KINDS = float, complex, str, Enum, range, slice
_NO_OBJECTS = int, tuple, type, np.generic, np.dtype, np.ufunc, type(np.sum), partial
_LACKING = object()
_PLAIN_ARRAY = ArrayAnnotation()
_MOST_ORDINARY_ELEMENTS = 2**31 - 2**24  # which leaves room for the largest tile past the end


@dataclass(slots=True)
class Argument:
    """A run-time argument, of which the kernel's IR has one parameter each."""

    name: str  # such as "x", "sizes[1]" or "options.bias"
    scalar: np.generic | None = None
    views: Sequence[ArrayView] = ()
    is_list: bool = False
    annotation: ArrayAnnotation = _PLAIN_ARRAY


class Binding:
    """A launch's arguments, taken apart.

    `template` has a `Placeholder` in place of each of `arguments`, and is what the front end
    sees. Launches with equal `key`s have the same IR. With `as_cutile`, a NumPy float64 counts as
    the Python float that it derives from, and not as a typed value.
    """

    def __init__(
        self,
        rules: Mapping[str, Rule],
        values: Sequence[Any],
        stream: int | None = None,
        *,
        as_cutile: bool = False,
    ) -> None:
        self.arguments: list[Argument] = []
        self._keys: list[Any] = []
        self._stream, self._as_cutile = stream, as_cutile
        self._name = ""
        self.has_objects = False  # so it may lack attributes that the kernel reads
        try:
            pairs = zip(rules.items(), values, strict=True)
            self.template = [self._bind(name, rule, value) for (name, rule), value in pairs]
            use_native_copies(self.views)
        except (TypeError, ValueError, OverflowError) as error:
            kind = next(k for k in (TypeError, OverflowError, ValueError) if isinstance(error, k))
            raise kind(f"argument '{self._name}': {error}") from None
        except TileError as error:
            raise type(error)(
                f"argument '{self._name}': {error.message}", hint=error.hint
            ) from None
        self.key = tuple(self._keys)

    @property
    def views(self) -> list[ArrayView]:
        return [view for argument in self.arguments for view in argument.views]

    def _bind(self, name: str, rule: Rule, value: Any) -> Any:
        self._name = name
        if rule.conflict:
            raise TypeError(rule.conflict)
        if isinstance(value, float) and (self._as_cutile or not isinstance(value, np.generic)):
            value = float(value)
        if is_record(value):
            return self._record(name, rule, value)
        if isinstance(value, tuple):
            return self._tuple(name, rule, value)
        if rule.items is not None:
            raise TypeError(f"its annotation asks for a tuple, not {_a(value)}")
        if isinstance(value, int | float | np.generic) and not rule.is_constant:
            return self._scalar(rule, value)
        if type(value) is complex and not rule.is_constant:
            return self._complex(name, value)
        if rule.reads and isinstance(value, list | dict) and not _is_list_of_arrays(value):
            return self._container(name, rule, value)
        if isinstance(value, list):
            return self._list(rule, value)
        if not isinstance(value, np.generic) and is_array(value):
            return self._array(rule, value)
        is_dataclass = is_dataclass_instance(value)
        is_by_field = is_dataclass and rule.is_constant and value.__dataclass_params__.frozen
        if rule.reads and is_object(value) and not is_by_field:
            return self._object(name, rule, value)
        if is_dataclass:
            return self._dataclass(name, rule, value)
        return self._constant(value)

    def _record(self, name: str, rule: Rule, value: Any) -> Any:
        if rule.is_constant:
            self._keys.append(constant_key(value))
            return value
        dtype = _element_dtype(np.asarray(value).dtype)
        elements = enumerate(elements_of(value))
        self.arguments += [Argument(f"{name}[{index}]", element) for index, element in elements]
        self._keys.append((Placeholder, dtype_key(dtype)))
        return Placeholder(TileType(dtype))

    def _tuple(self, name: str, rule: Rule, value: tuple[Any, ...]) -> Any:
        kind: Any = type(value) if hasattr(value, "_make") else tuple
        self._keys.append((kind, len(value)))
        items = enumerate(zip(rule.for_items(len(value)), value, strict=True))
        bound = [self._bind(f"{name}[{i}]", rule, item) for i, (rule, item) in items]
        return tuple.__new__(kind, bound)

    def _complex(self, name: str, value: complex) -> Placeholder:
        self.arguments += [Argument(f"{name}.{x}", np.float64(getattr(value, x))) for x in PARTS]
        self._keys.append(complex)
        return Placeholder(TileType(complex128), is_python_float=True)

    def _container(self, name: str, rule: Rule, value: list[Any] | dict[Any, Any]) -> Any:
        """Numbers in one are constants, so that a long table takes no parameters."""
        keys = list(value) if isinstance(value, dict) else range(len(value))
        self._keys.append((type(value), constant_key(keys)))
        items = [self._member(f"{name}[{key!r}]", rule, value[key], floats=False) for key in keys]
        return dict(zip(keys, items, strict=True)) if isinstance(value, dict) else items

    def _object(self, name: str, rule: Rule, value: Any) -> PassedObject:
        assert rule.reads is not None
        self.has_objects = True
        attributes, lacks = {}, set()
        for key, reads in list(rule.reads.names.items()):
            found = getattr(value, key, _LACKING)
            self._keys.append((key, found is _LACKING))
            if found is _LACKING:
                lacks.add(key)
            elif isinstance(found, MethodType) and found.__self__ is value:
                attributes[key] = OwnMethod(self._constant(found.__func__))
            else:
                inner = Rule(rule.marker if rule.is_constant else None, reads=reads)
                attributes[key] = self._member(f"{name}.{key}", inner, found)
        self._keys.append(type(value))
        return PassedObject(type(value), rule.reads, frozenset(lacks), attributes)

    def _member(self, name: str, rule: Rule, value: Any, *, floats: bool = True) -> Any:
        """Within an object, integers are constants, as they are likely to be sizes."""
        if isinstance(value, int if floats else int | float | complex):
            self._name = name
            return self._constant(value)
        if isinstance(value, tuple) and not is_record(value):
            items = self._container(name, rule, list(value))
            self._keys.append(kind := type(value) if hasattr(value, "_make") else tuple)
            return tuple.__new__(kind, items)
        return self._bind(name, rule, value)

    def _dataclass(self, name: str, rule: Rule, value: Any) -> Any:
        if not value.__dataclass_params__.frozen:
            raise TileTypeError("only a frozen dataclass can be passed")
        check_attributes(value)
        self._keys.append(type(value))
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        bound = {key: self._bind(f"{name}.{key}", rule, item) for key, item in fields.items()}
        return make_instance(type(value), bound)

    def _constant(self, value: Any) -> Any:
        if isinstance(value, int):
            if not -(2**63) <= value < 2**64:
                raise OverflowError(f"{value} does not fit in 64 bits")
        elif isinstance(value, np.generic):
            _element_dtype(value.dtype)
        elif dtype := find_dtype(value) or find_record_dtype(value):
            value = dtype
        elif not (value is None or isinstance(value, _CONSTANT_KINDS) or callable(value)):
            raise TypeError(
                f"{_a(value)} cannot be passed to a kernel, which takes arrays, numbers, tuples, "
                "frozen dataclasses, lists of arrays, functions, dtypes, enums, strings and "
                "None; annotate the parameter `tile.Constant` for other objects, lists and dicts"
            )
        self._keys.append(constant_key(value))
        return value

    def _scalar(self, rule: Rule, value: int | float | np.generic) -> Placeholder:
        if isinstance(rule.marker, ArrayAnnotation | ListAnnotation):
            raise TypeError(f"its annotation asks for an array, not {_a(value)}")
        dtype: DType
        if isinstance(value, bool):
            dtype = bool_
        elif isinstance(value, float):
            dtype = float64
        elif isinstance(value, int):
            value = int(value)
            if value not in INT64:
                raise OverflowError(f"{value} does not fit in int64")
            is_long = isinstance(rule.marker, ScalarAnnotation) or value not in INT32
            dtype = int64 if is_long else int32
        else:
            dtype = _element_dtype(value.dtype)
        is_python_float = type(value) is float
        self.arguments.append(Argument(self._name, dtype.numpy.type(value)))
        self._keys.append((Placeholder, dtype, is_python_float))
        return Placeholder(TileType(dtype), is_python_float=is_python_float)

    def _array(self, rule: Rule, value: Any) -> Placeholder:
        annotation = rule.marker or _PLAIN_ARRAY
        if not isinstance(annotation, ArrayAnnotation):
            raise TypeError(f"an array cannot be annotated with {type(annotation).__name__}")
        return self._arrays(annotation, [value], is_list=False)

    def _list(self, rule: Rule, value: list[Any]) -> Placeholder:
        if not isinstance(rule.marker, ListAnnotation | None):
            marker = type(rule.marker).__name__
            raise TypeError(f"a list cannot be annotated with {marker}; pass a tuple")
        if not _is_list_of_arrays(value):
            raise TypeError(
                "a list must hold one or more arrays; pass other values in a tuple, or annotate "
                "the parameter `tile.Constant`"
            )
        return self._arrays(rule.marker.element if rule.marker else _PLAIN_ARRAY, value, True)

    def _arrays(self, annotation: ArrayAnnotation, arrays: list[Any], is_list: bool) -> Placeholder:
        views = [view_of(array, self._stream) for array in arrays]
        only_field = _as_records(views[0]) if not is_list else ""
        dtype, rank = _element_dtype(native_element(views[0])), len(views[0].shape)
        for view in views:
            if _element_dtype(native_element(view)) != dtype or len(view.shape) != rank:
                raise TypeError(
                    f"the arrays of a list must have one dtype and rank, not {dtype} of rank "
                    f"{rank} and {view.dtype} of rank {len(view.shape)}"
                )
        is_large, has_long_stride, *is_long = self._geometry(views)
        long_axes = [axis for axis in range(rank) if is_long[axis]]
        index_dtype = int64 if long_axes or has_long_stride else annotation.index_dtype

        extents = _static(annotation.static_shape_dims, [view.shape for view in views], 1)
        strides = _static(annotation.static_stride_dims, [v.strides for v in views], dtype.itemsize)
        array_type = ArrayType(dtype, rank, index_dtype)
        self.arguments.append(Argument(self._name, None, views, is_list, annotation))
        statics = tuple(extents.items()), tuple(strides.items()), frozenset(long_axes)
        divisor = self._stride_divisor(views)
        self._keys.append(
            (is_list, dtype_key(dtype), rank, index_dtype, statics, is_large, divisor, only_field)
        )
        return Placeholder(
            ListType(dtype, array_type) if is_list else array_type,
            static_extents=extents,
            static_strides=strides,
            long_axes=frozenset(long_axes),
            is_large=is_large,
            stride_divisor=divisor,
            only_field=only_field,
        )

    def _geometry(self, views: Sequence[ArrayView]) -> list[bool]:
        return list(map(any, zip(*map(geometry, views), strict=True)))

    def _stride_divisor(self, views: Sequence[ArrayView]) -> int:
        return math.gcd(stride_unit(views[0]), *(step for view in views for step in view.strides))


def is_object(value: Any) -> bool:
    """Whether a kernel that takes it would take it by its attributes."""
    is_plain = isinstance(value, (*_CONSTANT_KINDS, *_NO_OBJECTS)) or find_dtype(value)
    return not is_plain and type(value).__module__ != "builtins" and not inspect.isroutine(value)


def _is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_array, value))


def _as_records(view: ArrayView) -> str:
    """Make a view of dates or text one of records, which can hold them. Give the field's name."""
    if not isinstance(view.element, np.dtype) or view.element.kind not in "mMSU":
        return ""
    view.element = _record_of(view.element)
    return "item"


@cache
def _record_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([("item", dtype)])


def geometry(array: Strided) -> list[Number]:
    """Whether int32 may be too narrow for an element's number or its distance from the first,
    whether it is for a stride, and then whether it is for each extent."""
    shape, strides, size = array.shape, array.strides, array.itemsize
    reach = sum((n - 1) * greatest(step, -step) for n, step in zip(shape, strides, strict=True))
    counts = (count > _MOST_ORDINARY_ELEMENTS for count in (math.prod(shape), *shape))
    short_strides = range(INT32.start * size, INT32.stop * size)
    return [
        some(counts) | (reach >= (_MOST_ORDINARY_ELEMENTS + 1) * size),
        some(within(stride, short_strides) == 0 for stride in strides),
        *(extent >= INT32.stop for extent in shape),
    ]


def stride_unit(view: ArrayView) -> int:
    """Strides are counted in elements, and those of a field in the field's own."""
    is_record_array = isinstance(_element_dtype(native_element(view)), RecordType)
    return view.itemsize * (int64.itemsize if is_record_array else 1)


def _static(axes: tuple[int, ...], rows: list[tuple[int, ...]], unit: int) -> dict[int, int]:
    """The entries that an annotation makes constant, which every array of a list must share."""
    rank, static = len(rows[0]), {}
    for axis in axes:
        if not -rank <= axis < rank:
            raise ValueError(f"static axis {axis} is out of range for an array of rank {rank}")
        if axis % rank in static:
            raise ValueError(f"static axis {axis} is listed twice")
        if any(row[axis] != rows[0][axis] for row in rows):
            raise ValueError(f"the arrays of the list differ along static axis {axis}")
        if rows[0][axis] % unit:
            raise ValueError(f"the stride of static axis {axis} is not a whole number of elements")
        static[axis % rank] = rows[0][axis] // unit
    return static


def _element_dtype(dtype: np.dtype[Any] | DType) -> DType:
    if isinstance(dtype, DType):
        return dtype
    return record_dtype(dtype) if is_record_layout(dtype) else _number_dtype(dtype)


@cache
def _number_dtype(dtype: np.dtype[Any]) -> DType:
    if found := find_dtype(dtype):
        return found
    if not dtype.isnative:
        raise TypeError(f"its dtype {dtype.str} has another byte order than this machine's")
    if dtype.type is np.void and dtype.itemsize <= 2:
        raise TypeError(
            f"its items are {dtype.itemsize} untyped bytes; the CUDA array interface cannot name "
            "bfloat16 or float8, so pass the library's own array or export it with DLPack"
        )
    raise TypeError(f"dtype {dtype} is not supported")


def _a(value: object) -> str:
    return f"a value of type {type(value).__name__}"
