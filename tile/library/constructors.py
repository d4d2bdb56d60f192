"""Making tiles from scalars."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tile.dtypes import DType, as_dtype, bool_, float32, float64, int32
from tile.errors import TileTypeError
from tile.ir.builder import appending_to, emit
from tile.ir.types import Shape
from tile.library.builtin import builtin
from tile.library.constants import const_int, const_shape, describe
from tile.library.elementwise.comparisons import where
from tile.library.promotion import Operand, constant_of, convert, fit, promote, shape_of
from tile.library.tables import make_table, whole_table
from tile.library.values import Tile
from tile.ops.creation import Iota
from tile.ops.pointwise import cast
from tile.ops.provisional import ProvisionalCast, settled
from tile.ops.rounding import is_narrow
from tile.ops.views import broadcast

_MOST_CHOICES = 16  # more constants than this are read from a table


def _scalar(x: Operand, dtype: DType, name: str) -> Tile:
    if shape_of(x):
        raise TileTypeError(f"{name} must be a scalar, not {describe(x)}")
    return Tile(convert(x, dtype))


@builtin
def full(shape: int | Shape, fill_value: Operand, dtype: object) -> Tile:
    """A tile whose elements are all the scalar `fill_value`, converted as by `astype`."""
    scalar = _scalar(fill_value, as_dtype(dtype), "fill_value")
    return Tile(broadcast(settled(scalar.value), const_shape(shape)))


@builtin
def zeros(shape: int | Shape, dtype: object) -> Tile:
    """A tile of zeros."""
    return full(shape, 0, dtype)


@builtin
def ones(shape: int | Shape, dtype: object) -> Tile:
    """A tile of ones."""
    return full(shape, 1, dtype)


@builtin
def arange(size: int, /, *, dtype: object = int32, start: Operand = 0, step: Operand = 1) -> Tile:
    """The vector of `size` elements `start`, `start + step`, `start + 2 * step` and so on."""
    (length,) = const_shape(const_int(size, "size"), "size")
    target = as_dtype(dtype)
    wide = float32 if is_narrow(target) else int32 if target is bool_ else target
    start, step = _scalar(start, target, "start"), _scalar(step, target, "step")
    result = Tile(cast(emit(Iota(length)), wide))
    if constant_of(step) != 1:
        result *= Tile(convert(step, wide))
    if constant_of(start) != 0:
        result += Tile(convert(start, wide))
    return Tile(convert(result, target))


@builtin
def astile(value: Operand | Sequence[Any], /, *, dtype: object = None) -> Tile:
    """A tile from a scalar, or from nested tuples or lists of scalars.

    They may be run-time values. With no `dtype`, the items promote.
    """
    if isinstance(value, Tile) and value.shape:
        return value if dtype is None else value.astype(dtype)
    shape, items = _flatten(value)
    target = promote(*items) if dtype is None else as_dtype(dtype)
    is_constant = all(constant_of(item) is not None for item in items)
    if shape and is_constant and (dtype is None or len(items) > _MOST_CHOICES):
        return _table(items, shape, target, is_default=dtype is None)
    if dtype is None:
        items = [Tile(fit(item, target)) for item in items]
    result, *others = (_scalar(item, target, "each item") for item in items)
    if not shape:
        return result if dtype is None else result.astype(target)
    position = arange(len(items))
    for index, item in enumerate(others, 1):
        result = where(position == index, item, result)
    whole = result.value if dtype is None else settled(result.value)
    return Tile(broadcast(whole, (len(items),))).reshape(shape)


def table_of_numbers(items: Sequence[Any], shape: Shape) -> Tile:
    """A tile of Python's numbers. Floats keep their digits, for where they meet float64."""
    kinds = set(map(type, items))
    if float in kinds:
        doubles = whole_table(make_table(np.array(items, np.float64), float64), shape)
        return Tile(emit(ProvisionalCast(doubles, float32)))
    dtype = bool_ if kinds == {bool} else promote(int(min(items)), int(max(items)))
    fit(min(items), dtype)  # for its error, if uint64 is needed
    return Tile(whole_table(make_table(np.array(items, dtype.numpy), dtype), shape))


def _table(items: list[Operand], shape: Shape, dtype: DType, *, is_default: bool) -> Tile:
    if is_default and not any(isinstance(item, Tile) for item in items):
        return table_of_numbers(items, shape)
    with appending_to([]):
        literals: list[Any] = [(fit if is_default else convert)(x, dtype).op for x in items]
    array = np.array([each.bits for each in literals], f"u{dtype.itemsize}").view(dtype.numpy)
    return Tile(whole_table(make_table(array, dtype), shape))


def _flatten(value: Any) -> tuple[Shape, list[Operand]]:
    if not isinstance(value, tuple | list):
        return (), [value]
    rows = [_flatten(row) for row in value]
    if len({shape for shape, _ in rows}) != 1:
        raise TileTypeError("the rows of a tile must not be empty or differ in length")
    return (len(rows), *rows[0][0]), [item for _, items in rows for item in items]
