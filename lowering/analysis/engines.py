"""Which engines can multiply a pair of tiles, and whether the results fit in the registers."""

from __future__ import annotations

from tile.dtypes import Kind, float32, float64, int32
from tile.ir.core import Function, Op, Region, Value
from tile.ir.types import TileType
from tile.lowering.analysis.dependence import elementwise_sources
from tile.lowering.layouts import products
from tile.lowering.target import WARP, WARPGROUP, Target
from tile.ops.control import Loop
from tile.ops.matmul import Mma
from tile.ops.memory import Load

GROUP_THREADS = WARPGROUP * WARP
# The registers a thread that accumulators may take, by the warpgroups that run beside a producer.
ACCUMULATOR_REGISTERS = {1: 192, 2: 208, 3: 128}
COMFORTABLE_REGISTERS = 128
DEEPEST_UNROLLED = 2048  # tensor cores unroll all of K; multiply-adds run in a loop


def suits_tensor_cores(op: Mma) -> bool:
    half_depth = products.depth(op.a.dtype.itemsize) // 2
    k = op.a.shape[-1]
    return op.a.dtype not in (float32, int32) and k % half_depth == 0 and k <= DEEPEST_UNROLLED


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
    words, mmas = accumulator_words(function.body), products_of(function)
    if any(suits_warpgroups(op, target) for op in mmas):
        return words <= 2 * GROUP_THREADS * ACCUMULATOR_REGISTERS[2]
    # With no registers from the producer, there is no room for a tile that the epilogue loads.
    operands = {source for op in mmas for x in (op.a, op.b) for source in elementwise_sources(x)}
    loads = (op for op in function.body.walk() if isinstance(op, Load) and op not in operands)
    extra = max((_words(op.result) for op in loads), default=0) if mmas else 0
    return words + extra <= 2 * GROUP_THREADS * COMFORTABLE_REGISTERS


def accumulator_words(region: Region, owner: Op | None = None) -> int:
    """The most 32-bit words that products, and the loops around them, keep at one time."""
    here = [op for op in region.ops if isinstance(op, Mma)]
    inner = [accumulator_words(each, op) for op in region.ops for each in op.regions]
    carried = owner.updated if here and isinstance(owner, Loop) else ()
    continued = {*carried, *(op.acc for op in here)}
    # A result that is not carried dies as it is used, so two at most are live.
    passing = sorted(_words(op.result) for op in here if op.result not in continued)[-2:]
    return max([sum(passing) + sum(map(_words, carried)), *inner])


def _words(value: Value) -> int:
    is_matrix = isinstance(value.type, TileType) and sum(extent > 1 for extent in value.shape) > 1
    return value.tile_type.size * value.dtype.itemsize // 4 if is_matrix else 0


def products_of(function: Function) -> list[Mma]:
    return [op for op in function.body.walk() if isinstance(op, Mma)]
