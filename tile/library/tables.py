"""Tiles of constants. One stays in memory, so that indexing it reads only what is asked for."""

from __future__ import annotations

from typing import Any

import numpy as np

from tile.dtypes import DType
from tile.errors import TileUnsupportedFeatureError
from tile.ir.builder import emit
from tile.ir.core import Value, Values
from tile.ir.types import Shape
from tile.library.constants import const_shape
from tile.ops.creation import Iota, Literal
from tile.ops.pointwise import Pointwise, emit_folded
from tile.ops.provisional import ProvisionalCast, TableItem
from tile.ops.rounding import NumpyArray
from tile.ops.tables import Lookup, Table
from tile.ops.views import Reshape, Take, TakeBox, View, reshaped

MAX_TABLE_BYTES = 2**22


def make_table(items: NumpyArray, dtype: DType) -> Table:
    if items.nbytes > MAX_TABLE_BYTES:
        raise TileUnsupportedFeatureError(
            f"this table takes {items.nbytes:,} bytes, and a kernel's own may take "
            f"{MAX_TABLE_BYTES:,}",
            hint="Pass it to the kernel as an argument, and read it with `tile.gather`.",
        )
    return Table(items, dtype)


def whole_table(table: Table, shape: Shape) -> Value:
    if not const_shape(shape):
        return emit(TableItem.of(table.items[0], table.dtype))
    return reshaped(emit(Lookup(emit(Iota(table.items.size)), table)), shape)


def table_in(x: Value) -> Table | None:
    """The table whose items are those of `x`, in order."""
    match x.op:
        case Reshape(x=source):
            return table_in(source)
        case Lookup(index=Value(op=Iota(size)), table=table) if size == table.items.size:
            return table
    return None


def constants_in(x: Value) -> NumpyArray | None:
    table = table_in(x)
    return table.items.reshape(x.shape) if table else None


def evaluated(x: Value) -> NumpyArray | None:
    """The elements of `x`, if it is arithmetic on constants."""
    found: Any = {}  # it stands in for an execution, of which these ops only read values
    pending = [x]
    while pending:
        made = pending[-1].op
        is_pure = isinstance(made, Pointwise) and made.is_foldable
        if made is None or not (is_pure or isinstance(made, Literal | Iota | View | Take)):
            return None
        if missing := [each for each in made.operands if each not in found]:
            pending += missing
        else:
            with np.errstate(all="ignore"):
                (found[pending.pop()],) = made.reference(found)
    return np.asarray(found[x])


def taken(x: Value, index: Value, starts: Values = (), steps: tuple[int, ...] = ()) -> Value:
    """The elements of the flattened `x` at the int32 positions `index`, which may be a box's."""
    if table := table_in(x):
        return emit_folded(Lookup(index, table))
    if isinstance(x.op, ProvisionalCast) and table_in(x.op.x):  # a table of Python floats
        return emit(ProvisionalCast(taken(x.op.x, index), x.dtype))
    return emit(TakeBox(x, index, starts, steps) if starts else Take(x, index))
