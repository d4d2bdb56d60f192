"""Chooses how many warps compute a block, and which engine multiplies each pair of tiles."""

from __future__ import annotations

import math

from tile.dtypes import Kind, float32, float64
from tile.errors import TileUnsupportedFeatureError
from tile.ir.core import Function, Region, Value
from tile.ir.types import TileType
from tile.lowering.analysis.accesses import access_shape
from tile.lowering.layouts import products
from tile.lowering.layouts.registers import Layout
from tile.lowering.schedule.ops import Engine
from tile.lowering.target import WARP, WARPGROUP, Target
from tile.ops.matmul import Mma
from tile.ops.memory import Access
from tile.ops.reductions import Fold

MAX_TILE_ELEMENTS = 1 << 18
# Registers per thread that accumulators may take, by the number of warpgroups beside a producer.
ACCUMULATOR_REGISTERS = {1: 192, 2: 208, 3: 128}
_COMFORTABLE_REGISTERS = 128


def accumulator_words(region: Region) -> int:
    """The most 32-bit words of accumulators that one region keeps, with the regions inside it."""
    products_here = [op for op in region.ops if isinstance(op, Mma)]
    chained = {op.acc for op in products_here}
    sizes = [_words(op.result) for op in products_here if op.result not in chained]
    inner = [accumulator_words(each) for op in region.ops for each in op.regions]
    # Results that are not carried round a loop die as they are used: two at most are live.
    carried = sum(sizes) if region.yields else sum(sorted(sizes)[-2:])
    return max([carried, *inner])


def _words(value: Value) -> int:
    return value.tile_type.size * value.dtype.itemsize // 4


def choose_warps(function: Function, target: Target) -> int:
    mmas = [op for op in function.body.walk() if isinstance(op, Mma)]
    largest = _largest_tile(function)
    if not mmas:
        # A thread should move at least a vector, and hold at most a few dozen elements.
        wanted = max(
            min(largest // (WARP * 8), 4), min(largest // (WARP * 32), 8), largest // (WARP * 64)
        )
        return min(1 << max(wanted, 1).bit_length() - 1, 32)

    words = accumulator_words(function.body)
    rows = min(math.prod(op.acc.shape[:-1]) for op in mmas)
    if any(_suits_warpgroups(op, target) for op in mmas):
        if rows % 192 == 0 and rows % 128 and words <= 3 * 128 * ACCUMULATOR_REGISTERS[3]:
            return 3 * WARPGROUP
        fits_one = words <= 128 * (
            ACCUMULATOR_REGISTERS[1] if _has_row_work(function) else _COMFORTABLE_REGISTERS
        )
        return WARPGROUP if rows < 128 and fits_one else 2 * WARPGROUP
    work = max(words // 32, largest // 32)
    return 8 if words >= 128 * 128 else 4 if work >= 64 else 2 if work >= 16 else 1


def _largest_tile(function: Function) -> int:
    largest = 1
    for op in function.body.walk():
        shapes = [value.type.shape for value in op.results if isinstance(value.type, TileType)]
        for shape in [*shapes, access_shape(op)] if isinstance(op, Access) else shapes:
            largest = max(largest, math.prod(shape))
            if largest > MAX_TILE_ELEMENTS:
                raise TileUnsupportedFeatureError(
                    f"a tile of shape {shape} has {largest} elements, and the limit on the GPU is "
                    f"{MAX_TILE_ELEMENTS}",
                    op.loc,
                    hint="Walk the data in a loop of smaller tiles.",
                )
    return largest


def _has_row_work(function: Function) -> bool:
    return any(isinstance(op, Fold) for op in function.body.walk())


def _suits_warpgroups(op: Mma, target: Target) -> bool:
    (m, k), n, dtype = op.a.shape[-2:], op.b.shape[-1], op.a.dtype
    n_multiple = 16 if dtype.kind in Kind.INTEGER else 8
    is_whole = m % 64 == n % n_multiple == k % products.depth(dtype.itemsize) == 0
    return target.is_hopper and dtype not in (float32, float64) and is_whole


def choose_engine(op: Mma, function: Function, warps: int, target: Target) -> tuple[Engine, Layout]:
    shape, dtype = op.acc.shape, op.a.dtype
    if _suits_warpgroups(op, target) and warps % WARPGROUP == 0:
        layout = products.warpgroup_accumulator(shape, warps)
        # An accumulator in flight cannot spill.
        if layout.registers <= ACCUMULATOR_REGISTERS[warps // WARPGROUP]:
            return Engine.WARPGROUP, layout
    is_float8 = dtype.kind is Kind.RESTRICTED and dtype.itemsize == 1
    if dtype is float32 or is_float8 or op.a.shape[-1] % (products.depth(dtype.itemsize) // 2):
        return Engine.SCALAR, products.scalar_accumulator(shape, warps)
    return Engine.WARP, products.warp_accumulator(shape, warps, _has_row_work(function))
