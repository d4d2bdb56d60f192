"""From a launch's Python values to constants, which are compiled in, and run-time arguments."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any

import numpy as np

from tile.aggregates import check_attributes, make_instance
from tile.annotations import ArrayAnnotation, ListAnnotation, ScalarAnnotation
from tile.dtypes import DType, bool_, find_dtype, float64, int32, int64
from tile.errors import TileError, TileTypeError
from tile.frontend import Placeholder
from tile.interop.arrays import is_array, view_of
from tile.interop.view import ArrayView
from tile.ir.types import ArrayType, ListType, TileType
from tile.record_types import (
    RecordType,
    elements_of,
    find_record_dtype,
    is_record_layout,
    record_dtype,
)
from tile.runtime.binding.constant_keys import constant_key, dtype_key, is_record
from tile.runtime.binding.parameters import Rule
from tile.runtime.terms import Number, Strided, greatest, some, within

INT32 = range(-(2**31), 2**31)
INT64 = range(-(2**63), 2**63)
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
        try:
            pairs = zip(rules.items(), values, strict=True)
            self.template = [self._bind(name, rule, value) for (name, rule), value in pairs]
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
        if isinstance(value, list):
            return self._list(rule, value)
        if not isinstance(value, np.generic) and is_array(value):
            return self._array(rule, value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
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

    def _tuple(self, name: str, rule: Rule, value: tuple[Any, ...]) -> tuple[Any, ...]:
        if type(value) is not tuple and type(value).__name__ != "Size":
            raise TypeError(f"{_a(value)} is not a plain tuple; pass tuple(...) of it")
        self._keys.append((tuple, len(value)))
        items = enumerate(zip(rule.for_items(len(value)), value, strict=True))
        return tuple(self._bind(f"{name}[{i}]", rule, item) for i, (rule, item) in items)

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
        elif not (value is None or isinstance(value, float | str | Enum) or callable(value)):
            raise TypeError(
                f"{_a(value)} cannot be passed to a kernel, which takes arrays, numbers, tuples, "
                "frozen dataclasses, lists of arrays, functions, dtypes, enums, strings and None"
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
        if not value or not all(is_array(item) for item in value):
            raise TypeError("a list must hold one or more arrays; pass other values in a tuple")
        return self._arrays(rule.marker.element if rule.marker else _PLAIN_ARRAY, value, True)

    def _arrays(self, annotation: ArrayAnnotation, arrays: list[Any], is_list: bool) -> Placeholder:
        views = [view_of(array, self._stream) for array in arrays]
        dtype, rank = _element_dtype(views[0].element), len(views[0].shape)
        for view in views:
            if _element_dtype(view.element) != dtype or len(view.shape) != rank:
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
            (is_list, dtype_key(dtype), rank, index_dtype, statics, is_large, divisor)
        )
        return Placeholder(
            ListType(dtype, array_type) if is_list else array_type,
            static_extents=extents,
            static_strides=strides,
            long_axes=frozenset(long_axes),
            is_large=is_large,
            stride_divisor=divisor,
        )

    def _geometry(self, views: Sequence[ArrayView]) -> list[bool]:
        return list(map(any, zip(*map(geometry, views), strict=True)))

    def _stride_divisor(self, views: Sequence[ArrayView]) -> int:
        return math.gcd(stride_unit(views[0]), *(step for view in views for step in view.strides))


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
    is_record_array = isinstance(_element_dtype(view.element), RecordType)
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
