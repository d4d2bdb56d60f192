"""The size of a kernel's largest tile, and its limit."""

from __future__ import annotations

import math

from tile.errors import TileUnsupportedFeatureError
from tile.ir.core import Function, Value
from tile.ir.types import TileType
from tile.lowering.analysis.accesses import access_shape
from tile.lowering.ops.records import RecordAccess
from tile.lowering.ops.strided import Fill
from tile.ops.memory import Access

MAX_TILE_ELEMENTS = 1 << 18


def tile_elements(value: Value) -> int:
    return value.type.size if isinstance(value.type, TileType) else 0


def tile_bytes(tile: Value) -> int:
    return tile.tile_type.size * tile.dtype.itemsize


def largest_tile(function: Function) -> int:
    """The elements of the largest tile, which must be within the limit."""
    largest = 1
    for op in function.body.walk():
        shapes = [value.type.shape for value in op.results if isinstance(value.type, TileType)]
        if isinstance(op, RecordAccess):
            shapes.append((op.records.bytes // 4,))
        elif isinstance(op, Access) and not isinstance(op, Fill):
            shapes.append(access_shape(op))
        for shape in shapes:
            largest = max(largest, math.prod(shape))
            if largest > MAX_TILE_ELEMENTS:
                raise TileUnsupportedFeatureError(
                    f"a tile of shape {shape} has {largest} elements, and the limit on the GPU is "
                    f"{MAX_TILE_ELEMENTS}",
                    op.loc,
                    hint="Walk the data in a loop of smaller tiles.",
                )
    return largest
