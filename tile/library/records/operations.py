"""What the operations on tiles mean for tiles of records. Axes are always those of the records."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tile.dtypes import DType, int32
from tile.errors import TileTypeError
from tile.ir.builder import new_region
from tile.ir.core import Value
from tile.ir.types import Shape, TileType
from tile.library import constructors, conversion, folds, indexing, shapes, subscripts
from tile.library.builtin import Native, builtin, call
from tile.library.constants import const_axis, const_shape, describe
from tile.library.elementwise import comparisons
from tile.library.matrices import diagonal
from tile.library.promotion import as_value, convert, dtype_of, is_operand, shape_of
from tile.library.records.complex_numbers import COMPLEX_FORMS, as_complex
from tile.library.records.scalarisation import Scalariser
from tile.library.records.tiles import (
    RecordTile,
    across_field,
    broadcast_leaves,
    complex_parts,
    extents_of,
    from_leaves,
    is_complex,
    make_complex,
    make_records,
    rearrange,
    to_leaves,
    to_leaves_or_fill,
)
from tile.library.values import Tile
from tile.ops.provisional import settled
from tile.ops.views import broadcast_shapes
from tile.records.dtypes import find_record_dtype, leaves_of
from tile.records.structs import Struct

T = TypeVar("T")
Operation = Callable[..., Any]


@builtin(host=True)
def replace(value: T, /, **changes: Any) -> T:
    """A copy of a record, a tile of records or a frozen dataclass with some fields changed.

    In a tile, the new fields and the old broadcast together.
    """
    result: Any
    if isinstance(value, RecordTile):
        current = {name: value[name] for name in value.dtype.fields}
        result = make_records(value.dtype, (), current | changes)
    elif isinstance(value, Struct):
        result = type(value)(**dict(zip(value._members, value, strict=True)) | changes)
    else:
        result = dataclasses.replace(value, **changes)  # type: ignore[type-var]
    return result  # type: ignore[no-any-return]


def where(cond: Any, x: Any, y: Any, /) -> Tile:
    if is_complex(cond):
        cond = call(comparisons.not_equal, cond, 0)
    if all(is_complex(each) or is_operand(each) for each in (x, y)):
        if not (is_complex(x) or is_complex(y)):
            return comparisons.where(cond, x, y)
        x, y = as_complex(x, y)
    records = [each for each in (x, y) if isinstance(each, RecordTile)]
    shape = broadcast_shapes(shape_of(cond), extents_of(x), extents_of(y))
    dtype = records[0].dtype
    sides = (to_leaves_or_fill(each, dtype, "the other choice")[1] for each in (x, y))
    columns = zip(
        dtype.leaves, *(broadcast_leaves(side, dtype, shape) for side in sides), strict=True
    )
    chosen = (
        comparisons.where(Tile(across_field(as_value(cond), leaf)), Tile(first), Tile(second))
        for leaf, first, second in columns
    )
    return from_leaves(dtype, shape, [each.value for each in chosen])


def cat(tiles: Any, /, axis: int) -> RecordTile:
    if isinstance(tiles, tuple) and all(is_complex(each) or is_operand(each) for each in tiles):
        tiles = as_complex(*tiles)
    if not isinstance(tiles, tuple) or not isinstance(tiles[0], RecordTile):
        raise TileTypeError("`cat` needs a tuple of tiles that all hold records, or none")
    dtype, axis = tiles[0].dtype, const_axis(axis, tiles[0].ndim)
    columns = zip(*(to_leaves(each, dtype, "each tile")[1] for each in tiles), strict=True)
    leaves = tuple(indexing.cat(tuple(map(Tile, column)), axis) for column in columns)
    return RecordTile(dtype, leaves[0].shape[: tiles[0].ndim], leaves)


def full(shape: Any, fill_value: Any, dtype: Any) -> RecordTile:
    records, extents = find_record_dtype(dtype), const_shape(shape)
    if records is None or extents_of(fill_value):
        raise TileTypeError(f"cannot fill a tile of {describe(dtype)} with {describe(fill_value)}")
    _, values = to_leaves_or_fill(fill_value, records, "the fill", lambda x, to, _: convert(x, to))
    return RecordTile(
        records, extents, tuple(map(Tile, broadcast_leaves(values, records, extents)))
    )


def _astype(x: Any, /, dtype: Any) -> RecordTile:
    target = find_record_dtype(dtype)
    if target and target.is_complex and not isinstance(x, RecordTile):
        shape, values = to_leaves(x, target, "the tile", lambda x, to, _: settled(convert(x, to)))
        return RecordTile(target, shape, tuple(map(Tile, values)))
    if not isinstance(x, RecordTile):
        raise TileTypeError(
            f"{describe(x)} cannot be converted to records", hint="Call the struct."
        )
    return x.astype(dtype)


def _insert(x: Any, /, index: Any, value: Any) -> RecordTile:
    if not isinstance(x, RecordTile):
        raise TileTypeError(f"cannot insert {describe(value)} into {describe(x)}")
    return x.insert(index, value)


def _astile(value: Any, /, *, dtype: Any = None) -> RecordTile:
    target = find_record_dtype(dtype)
    if dtype is not None and not (target and target.is_complex):
        raise TileTypeError(f"`astile` cannot make this a tile of {describe(dtype)}")

    def part(item: Any, index: int) -> Any:
        if isinstance(item, tuple):
            return tuple(part(each, index) for each in item)
        return complex_parts(item)[index]

    width = target.leaves[0].dtype if target else None
    parts = (constructors.astile(part(value, index), dtype=width) for index in range(2))
    return make_complex(*parts)  # type: ignore[no-any-return]


def with_item(records: RecordTile, key: Any, value: Any) -> RecordTile:
    """What a tile of records is after `records[key] = value`. A string names a field."""
    if isinstance(key, str):
        changed = replace(records, **{records.dtype.field(key).name: value})
        if changed.shape != records.shape:
            raise TileTypeError(
                f"cannot assign {describe(value)} to a field of {describe(records)}"
            )
        return changed
    shape, values = to_leaves_or_fill(value, records.dtype, "the assigned value")
    numbers = constructors.arange(math.prod(shape)).reshape(shape)
    source = subscripts.with_item(constructors.full(records.shape, -1, int32), key, numbers)
    part: Any = from_leaves(records.dtype, shape, values)
    spread = part.reshape(-1)[source] if shape else part
    return where(source >= 0, spread, records)  # type: ignore[return-value]


def _rearranging(operation: Operation) -> Operation:
    def on_records(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = as_complex(x)[0] if isinstance(x, complex) else x
        if not isinstance(x, RecordTile):
            return operation(x, *args, **kwargs)
        return rearrange(x, lambda tile: operation(tile, *args, **kwargs))

    return on_records


class _Lanes(Native):
    """A fold of tiles and records, as a fold of one plain tile for each element of each leaf."""

    def __init__(self, x: Any, func: Any) -> None:
        self._func, self._is_tuple = func, isinstance(x, tuple)
        self._inputs = x if self._is_tuple else (x,)
        self._dtypes = [e.dtype if isinstance(e, RecordTile) else dtype_of(e) for e in self._inputs]

    def fold(self, operation: Operation, axis: Any, identity: Any, options: Any) -> Any:
        tiles = tuple(self._split(self._inputs, "x"))
        identities = tuple(self._split(self._one_each(identity, "identity"), "the identity"))
        results = operation(tiles, axis, self.combine, identities, **options)
        return self._joined(iter(results), results[0].shape)

    def combine(self, *scalars: Tile) -> tuple[Tile, ...]:
        """Call the user's function on whole records, and unroll its work on array fields."""
        unroller, remaining = Scalariser(), iter(scalars)

        def gathered(dtype: DType) -> Any:
            values = [Value(TileType(leaf.dtype, leaf.shape)) for leaf in leaves_of(dtype)]
            for value in values:
                lanes = itertools.islice(remaining, value.tile_type.size)
                unroller.define(value, [lane.value for lane in lanes])
            return from_leaves(dtype, (), values)

        with new_region() as body:
            results = call(self._func, *map(gathered, self._dtypes * 2))
            outputs = self._one_each(results, "the result of func")
            if any(map(extents_of, outputs)):
                raise TileTypeError("func must return scalars, or single records")
            pairs = zip(outputs, self._dtypes, strict=True)
            values = [v for pair in pairs for v in to_leaves(*pair, "the result of func")[1]]
        body.yields = tuple(values)
        folds.flatten_branches(body)
        unroller.run(body.ops)
        return tuple(Tile(element) for value in body.yields for element in unroller[value].flat)

    def _one_each(self, given: Any, what: str) -> Sequence[Any]:
        items = given if isinstance(given, tuple) else (given,)
        if len(items) != len(self._inputs):
            raise TileTypeError(f"{what} needs {len(self._inputs)} items, but has {len(items)}")
        return items

    def _split(self, items: Sequence[Any], what: str) -> Iterator[Tile]:
        for item, dtype in zip(items, self._dtypes, strict=True):
            shape, values = to_leaves_or_fill(item, dtype, what, lambda x, to, _: convert(x, to))
            for value, leaf in zip(values, leaves_of(dtype), strict=True):
                rows = Tile(value).reshape((*shape, -1))
                for i in range(rows.shape[-1]):
                    yield rows[..., i] if leaf.shape else Tile(value)

    def _joined(self, lanes: Iterator[Tile], shape: Shape) -> Any:
        def joined(leaf: Any) -> Value:
            columns = tuple(next(lanes)[..., None] for _ in leaf.element_offsets)
            return indexing.cat(columns, -1).reshape(shape + leaf.shape).value

        results = tuple(
            from_leaves(dtype, shape, [joined(leaf) for leaf in leaves_of(dtype)])
            for dtype in self._dtypes
        )
        return results if self._is_tuple else results[0]


def _folding(operation: Operation) -> Operation:
    def on_records(x: Any, /, axis: Any, func: Any, identity: Any, **options: Any) -> Any:
        return _Lanes(x, func).fold(operation, axis, identity, options)

    return on_records


_MOVES: list[Operation] = [
    *(shapes.reshape, shapes.expand_dims, shapes.broadcast_to, shapes.permute, shapes.transpose),
    *(indexing.extract, indexing.flip, indexing.roll, indexing.take_along_axis, diagonal),
]
_FORMS: dict[Operation, Operation] = {
    **{operation: _rearranging(operation) for operation in _MOVES},
    folds.reduce: _folding(folds.reduce),
    folds.scan: _folding(folds.scan),
    comparisons.where: where,
    constructors.astile: _astile,
    constructors.full: full,
    constructors.ones: lambda shape, dtype: full(shape, 1, dtype),
    constructors.zeros: lambda shape, dtype: full(shape, 0, dtype),
    conversion.astype: _astype,
    indexing.cat: cat,
    indexing.insert: _insert,
}


def form_for(operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Operation:
    """The form of an operation that suits its arguments: plain, for records, or complex."""
    arguments = (*args, *kwargs.values())
    if operation in COMPLEX_FORMS and any(map(is_complex, arguments)):
        return COMPLEX_FORMS[operation]
    return _FORMS[operation] if operation in _FORMS and _has_records(arguments) else operation


def _has_records(x: object) -> bool:
    if isinstance(x, tuple):
        return any(map(_has_records, x))
    return isinstance(x, RecordTile | complex) or bool(find_record_dtype(x))
