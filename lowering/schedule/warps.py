"""Chooses how many warps compute a block, and which engine multiplies each pair of tiles."""

from __future__ import annotations

import math

from tile.dtypes import Kind, float32, float64, int32
from tile.errors import TileUnsupportedFeatureError
from tile.ir.core import Function, Op, Region, Value
from tile.ir.types import TileType
from tile.lowering.analysis.accesses import access_shape, is_narrow
from tile.lowering.analysis.dependence import elementwise_sources
from tile.lowering.analysis.facts import Facts
from tile.lowering.layouts import products
from tile.lowering.layouts.registers import Layout
from tile.lowering.passes.records import RecordAccess
from tile.lowering.schedule.ops import Engine
from tile.lowering.target import WARP, WARPGROUP, Target
from tile.ops.control import Loop
from tile.ops.matmul import Mma
from tile.ops.memory import Access, Load
from tile.ops.reductions import Fold

MAX_TILE_ELEMENTS = 1 << 18
_GROUP_THREADS = WARPGROUP * WARP
# The registers a thread that accumulators may take, by the warpgroups that run beside a producer.
ACCUMULATOR_REGISTERS = {1: 192, 2: 208, 3: 128}
_COMFORTABLE_REGISTERS = 128
_DEEPEST_UNROLLED = 2048  # tensor cores unroll all of K; multiply-adds run in a loop


def choose_warps(function: Function, facts: Facts, target: Target) -> int:
    mmas, largest = _products(function), largest_tile(function)
    if not mmas:
        # A thread should move at least a vector, and hold at most a few dozen elements.
        # Shuffles and barriers cost the same however few it holds, so folds want fewer threads.
        per_lane, least = largest // WARP, 32 if _has_folds(function) else 8
        wanted = max(1, min(per_lane // least, 4), min(per_lane // 32, 8), min(per_lane // 64, 32))
        if any(isinstance(op, Load) and is_narrow(op, facts) for op in function.body.walk()):
            wanted = max(wanted, min(per_lane // 16, 16))  # or too few bytes are in flight
        return 1 << wanted.bit_length() - 1

    words = _accumulator_words(function.body)
    if not any(suits_warpgroups(op, target) for op in mmas):
        per_lane = max(words, largest) // WARP
        is_large = words >= 128 * 128 or per_lane >= 1024
        return 8 if is_large else 4 if per_lane >= 64 else 2 if per_lane >= 16 else 1
    rows = min(math.prod(op.acc.shape[:-1]) for op in mmas)
    if rows % 192 == 0 and rows % 128 and words <= 3 * _GROUP_THREADS * ACCUMULATOR_REGISTERS[3]:
        return 3 * WARPGROUP
    # Warpgroups that share rows would have to exchange every row's reductions.
    alone = ACCUMULATOR_REGISTERS[1] if _has_folds(function) else _COMFORTABLE_REGISTERS
    return WARPGROUP if rows < 128 and words <= _GROUP_THREADS * alone else 2 * WARPGROUP


def choose_engine(op: Mma, function: Function, warps: int, target: Target) -> tuple[Engine, Layout]:
    shape = op.acc.shape
    if fits_warpgroups(op, warps, target):
        return Engine.WARPGROUP, products.warpgroup_accumulator(shape, warps)
    if suits_tensor_cores(op):
        return Engine.WARP, products.warp_accumulator(shape, warps, _has_folds(function))
    return Engine.SCALAR, products.scalar_accumulator(shape, warps)


def engine_advice(op: Mma, engine: Engine, target: Target) -> str:
    if op.a.dtype is float32:
        return "Tensor cores take float16, bfloat16, or float32 after `astype(tile.tfloat32)`."
    if engine is Engine.SCALAR:
        return f"Make the inner size a multiple of 32 bytes, and at most {_DEEPEST_UNROLLED}."
    if engine is Engine.WARP and target.is_hopper and op.a.dtype is not float64:
        return "`wgmma` is faster. It needs rows in multiples of 64, and at most 128x256 results."
    return ""


def suits_tensor_cores(op: Mma) -> bool:
    half_depth = products.depth(op.a.dtype.itemsize) // 2
    k = op.a.shape[-1]
    return op.a.dtype not in (float32, int32) and k % half_depth == 0 and k <= _DEEPEST_UNROLLED


def suits_warpgroups(op: Mma, target: Target) -> bool:
    (m, k), n, dtype = op.a.shape[-2:], op.b.shape[-1], op.a.dtype
    n_multiple = 16 if dtype.kind in Kind.INTEGER else 8
    is_whole = m % 64 == n % n_multiple == k % products.depth(dtype.itemsize) == 0
    is_mixed = op.b.dtype is not dtype  # which `wgmma` takes only in a later PTX version
    return (
        target.is_hopper
        and is_whole
        and not is_mixed
        and suits_tensor_cores(op)
        and dtype is not float64
    )


def fits_warpgroups(op: Mma, warps: int, target: Target) -> bool:
    """An accumulator in flight cannot spill."""
    if not suits_warpgroups(op, target):
        return False
    registers = products.warpgroup_accumulator(op.acc.shape, warps).registers
    return registers <= ACCUMULATOR_REGISTERS[warps // WARPGROUP]


def accumulators_fit(function: Function, target: Target) -> bool:
    words, mmas = _accumulator_words(function.body), _products(function)
    if any(suits_warpgroups(op, target) for op in mmas):
        return words <= 2 * _GROUP_THREADS * ACCUMULATOR_REGISTERS[2]
    # With no registers from the producer, there is no room for a tile that the epilogue loads.
    operands = {source for op in mmas for x in (op.a, op.b) for source in elementwise_sources(x)}
    loads = (op for op in function.body.walk() if isinstance(op, Load) and op not in operands)
    extra = max((_words(op.result) for op in loads), default=0) if mmas else 0
    return words + extra <= 2 * _GROUP_THREADS * _COMFORTABLE_REGISTERS


def _accumulator_words(region: Region, owner: Op | None = None) -> int:
    """The most 32-bit words that products, and the loops around them, keep at one time."""
    here = [op for op in region.ops if isinstance(op, Mma)]
    inner = [_accumulator_words(each, op) for op in region.ops for each in op.regions]
    carried = owner.updated if here and isinstance(owner, Loop) else ()
    continued = {*carried, *(op.acc for op in here)}
    # A result that is not carried dies as it is used, so two at most are live.
    passing = sorted(_words(op.result) for op in here if op.result not in continued)[-2:]
    return max([sum(passing) + sum(map(_words, carried)), *inner])


def _words(value: Value) -> int:
    is_matrix = isinstance(value.type, TileType) and sum(extent > 1 for extent in value.shape) > 1
    return value.tile_type.size * value.dtype.itemsize // 4 if is_matrix else 0


def largest_tile(function: Function) -> int:
    """The elements of the largest tile, which must be within the limit."""
    largest = 1
    for op in function.body.walk():
        shapes = [value.type.shape for value in op.results if isinstance(value.type, TileType)]
        if isinstance(op, RecordAccess):
            shapes.append((op.records.bytes // 4,))
        elif isinstance(op, Access):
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


def _products(function: Function) -> list[Mma]:
    return [op for op in function.body.walk() if isinstance(op, Mma)]


def _has_folds(function: Function) -> bool:
    return any(isinstance(op, Fold) for op in function.body.walk())
