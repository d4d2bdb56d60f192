"""Adding into a tile at positions that the data give."""

from __future__ import annotations

from tile.dtypes import Kind, float32, int32, int64
from tile.errors import TileTypeError
from tile.ir.builder import emit
from tile.library.builtin import builtin
from tile.library.constants import describe
from tile.library.constructors import zeros
from tile.library.elementwise.comparisons import where
from tile.library.memory.indexed import lane_mask
from tile.library.memory.positions import Index, integer_tile
from tile.library.promotion import Operand, as_tile, fit, shape_of
from tile.library.values import Tile
from tile.ops.pointwise import cast
from tile.ops.scattering import ScatterInto
from tile.ops.views import broadcast, broadcast_shapes, reshaped


@builtin
def scatter_add(base: Tile, /, index: Index, update: Operand, mask: Operand | None = None) -> Tile:
    """A new tile: `base` with `update` added at `index`, repeats included, like `np.add.at`.

    `index` has an integer tile for each axis of `base`. Those, `update` and `mask` broadcast
    together. Nothing is added where `mask` is false, or where an index is negative or too large.
    Floats are added in any order, and those of 16 bits in float32.
    """
    base, entries = as_tile(base), index if isinstance(index, tuple) else (index,)
    if base.dtype.kind not in Kind.INTEGER | Kind.FLOAT or not base.shape:
        raise TileTypeError(f"`scatter_add` needs a tile of numbers, not {describe(base)}")
    if len(entries) != base.ndim:
        raise TileTypeError(
            f"the index has {len(entries)} entries, but the tile has rank {base.ndim}"
        )
    indices = [integer_tile(entry, "an index") for entry in entries]
    shape = broadcast_shapes(*map(shape_of, (*indices, update, True if mask is None else mask)))
    is_added, flat = Tile(lane_mask(True if mask is None else mask, shape)), zeros((), int32)
    for along, extent in zip(indices, base.shape, strict=True):
        wide = along.astype(
            int64 if along.dtype.itemsize == 8 else int32
        )  # huge ones turn negative
        is_added &= (wide >= 0) & (wide < extent)
        flat = flat * extent + wide.astype(int32)
    dtype = base.dtype
    if dtype.itemsize < 4:
        dtype = float32 if dtype.kind is Kind.FLOAT else int32
    terms = broadcast(cast(fit(update, base.dtype, "the update"), dtype), shape)
    places, terms = (reshaped(x, shape or (1,)) for x in (where(is_added, flat, -1).value, terms))
    return Tile(cast(emit(ScatterInto(cast(base.value, dtype), places, terms)), base.dtype))
