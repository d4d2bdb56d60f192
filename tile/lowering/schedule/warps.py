"""Chooses how many warps compute a block, and which engine multiplies each pair of tiles."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tile.dtypes import bfloat16, float32, float64, tfloat32
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.types import Shape
from tile.ir.uses import use_counts
from tile.lowering.analysis.dependence import Dependences, is_loaded
from tile.lowering.analysis.engines import (
    DEEPEST_UNROLLED,
    has_tensor_cores,
    products_of,
    suits_tensor_cores,
    suits_warpgroups,
)
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.registers import (
    COMFORTABLE_REGISTERS,
    GROUP_THREADS,
    fits_crowded,
    fits_warpgroups,
    peak_words,
    suits_twelve_warps,
    tile_registers,
)
from tile.lowering.analysis.sizes import MAX_TILE_ELEMENTS, largest_tile
from tile.lowering.layouts import products
from tile.lowering.layouts.registers import Layout
from tile.lowering.notes import SMALLER_TILES, Notes, Obstacle
from tile.lowering.ops.products import Engine, Product
from tile.lowering.passes.building import is_plain_call
from tile.lowering.passes.products import needs_wider_sum
from tile.lowering.schedule.depth_parts import PARTS, thin_sum
from tile.lowering.schedule.occupancy import warps_without_products
from tile.lowering.schedule.reporting import report_repeats
from tile.lowering.target import WARP, WARPGROUP, Feature, Target
from tile.ops.matmul import Mma
from tile.ops.pointwise import Cast, Elementwise
from tile.ops.reductions import Fold
from tile.passes.dead_code import remove_dead_code

_WHOLE_ROWS = MAX_TILE_ELEMENTS
_WIDTH_IF_COMPUTED = 3  # warps side by side each compute the same left operand


def choose_warps(function: Function, facts: Facts, target: Target) -> int:
    mmas, largest = products_of(function), largest_tile(function)
    if not mmas:
        return warps_without_products(function, facts)

    if thin_sum(function, target):
        return PARTS
    words = peak_words(function)
    if not any(suits_warpgroups(op, target) for op in mmas):
        return _warps_without_wgmma(function, words, largest, target)
    rows = min(math.prod(op.acc.shape[:-1]) for op in mmas)
    if (
        rows % 192 == 0
        and rows % 128
        and words <= 3 * GROUP_THREADS * tile_registers(3 * WARPGROUP)
    ):
        return 3 * WARPGROUP
    largest_result = max((op.acc for op in mmas), key=lambda acc: acc.tile_type.size)
    if rows >= 128 or (math.prod(largest_result.shape[:-1]) >= 128 and not _has_folds(function)):
        return 2 * WARPGROUP
    # Warpgroups that share rows would have to exchange every row's reductions.
    alone = tile_registers(WARPGROUP) if _has_folds(function) else COMFORTABLE_REGISTERS
    can_share = largest_result.tile_type.size >= 2 * 64 * 64
    return 2 * WARPGROUP if can_share and words > GROUP_THREADS * alone else WARPGROUP


def _warps_without_wgmma(function: Function, words: int, largest: int, target: Target) -> int:
    per_lane = max(words, largest) // WARP
    if words < 128 * 128 and per_lane < 1024:
        return 4 if per_lane >= 64 else 2 if per_lane >= 16 else 1
    # Warps that reduce rows keep them whole, so each reads all of the other operand. Half as many
    # warps halve those reads, and a second block on the multiprocessor fills their gaps.
    rows = {op.acc.shape[-2] for op in products_of(function)}
    if _has_folds(function) and rows <= {64, 128} and fits_crowded(function, 4, target):
        return 4
    return 12 if suits_twelve_warps(function, target) else 8


def choose_engines(function: Function, warps: int, target: Target, notes: Notes) -> None:
    """Turn each `Mma` into a `Product`."""
    dependences = Dependences(function)
    widths = _widths(function, dependences, warps)
    # These must be whole in a warpgroup, which may do the same work as the next to have them so.
    operands = (x for op in products_of(function) for x in (op.a, op.b))
    folded = (x for op in dependences.region if isinstance(op, Fold) for x in op.tiles)
    reused = dependences.needed_for([*operands, *folded], ignores_control=True)

    def choose(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Mma):
            return _as_subtraction(op, uses)
        engine, layout = _engine(op, warps, target, widths[op.acc.shape], op in reused)
        text = f"product by {engine.value}; its result is spread over {layout}"
        notes.add(op, text, layout=layout)
        if obstacle := _why_slower(op, engine, warps, target):
            faster = "tensor cores" if engine is Engine.SCALAR else "`wgmma`"
            notes.decline(op, f"product has no {faster}", obstacle)
        report_repeats(op, layout, notes)
        sums_outside = engine is Engine.WARP and needs_wider_sum(op)
        result = emit(Product(op.a, op.b, op.acc, engine, layout, sums_outside))
        uses[result] = uses[op.result]
        return [result]

    uses = use_counts(function.body)
    rewrite(function.body, choose)
    if any(isinstance(op, Product) and op.subtracts for op in function.body.walk()):
        remove_dead_code(function)


def _widths(function: Function, dependences: Dependences, warps: int) -> dict[Shape, int]:
    """For `mma.sync`: how many times as wide as high each warp's part of a result should be.

    It has whole rows if they are reduced, or can pass from product to product in registers.
    Results of one shape may be added to each other, so they are spread alike.
    """
    mmas = products_of(function)
    # After the loop, warps can afford to join their parts of a row.
    folds = [set(dependences.loops(op)) for op in dependences.region if isinstance(op, Fold)]
    if any(around >= set(dependences.loops(op)) for around in folds for op in mmas):
        return {op.acc.shape: _WHOLE_ROWS for op in mmas}
    widths = {op.acc.shape: 1 for op in mmas}
    widths |= {op.acc.shape: _WIDTH_IF_COMPUTED for op in mmas if not is_loaded(op.a)}
    tall = [op for op in mmas if op.acc.shape[-2] % (16 * warps) == 0]
    for op in tall:
        sources = dependences.needed_for([op.a], ignores_control=True)
        if feeders := [x for x in tall if x in sources]:
            widths |= {x.acc.shape: _WHOLE_ROWS for x in (op, *feeders)}
    return widths


def _as_subtraction(op: Op, uses: Counter[Value]) -> Sequence[Value] | None:
    """-(a @ b + -acc), as complex products have it. An operand in registers is negated for free."""
    if not (isinstance(op, Elementwise) and is_plain_call(op.result, "negative")):
        return None
    product = op.inputs[0].op
    if not isinstance(product, Product) or uses[product.result] > 1:
        return None
    is_wide = product.a.dtype in (float32, float64)
    if not (is_wide and product.acc.op and is_plain_call(product.acc, "negative")):
        return None
    twin = replace(product, acc=product.acc.op.operands[0], subtracts=True)
    twin.loc = product.loc
    return [emit(twin)]


def _engine(
    op: Mma, warps: int, target: Target, width: int, is_reused: bool
) -> tuple[Engine, Layout]:
    shape = op.acc.shape
    if fits_warpgroups(op, warps, target):
        return Engine.WARPGROUP, products.warpgroup_accumulator(
            shape, warps, 64 if is_reused else 32
        )
    if suits_tensor_cores(op, target):
        return Engine.WARP, products.warp_accumulator(shape, warps, width)
    return Engine.SCALAR, products.scalar_accumulator(shape, warps)


def _why_slower(op: Mma, engine: Engine, warps: int, target: Target) -> Obstacle | None:
    """Why the next faster engine does not take a product."""
    (m, k), n, dtype = op.a.shape[-2:], op.b.shape[-1], op.a.dtype
    if engine is Engine.SCALAR:
        given = op.a.op.x.dtype if isinstance(op.a.op, Cast) else dtype  # before it was widened
        if given in (bfloat16, tfloat32, float64) and not has_tensor_cores(given, target):
            return Obstacle(f"those of {target.name} do not take {given}", "Use float16.")
        if k % (products.depth(given.itemsize) // 2) or k > DEEPEST_UNROLLED:
            cure = f"Make the inner size a multiple of 32 bytes, and at most {DEEPEST_UNROLLED}."
            return Obstacle(f"its inner size is {k}", cure)
        cure = "Tensor cores take float16, bfloat16, or float32 after `astype(tile.tfloat32)`."
        return Obstacle(f"its operands are {dtype}", cure if dtype is float32 else "Use int8.")
    if engine is Engine.WARPGROUP or not target.has(Feature.WGMMA) or dtype is float64:
        return None
    if m % 64:
        cure = "If the problem has so many, make the rows a multiple of 64."
        return Obstacle(f"it has {m} rows, not a multiple of 64", cure)
    if op.b.dtype.kind is not dtype.kind:
        return Obstacle("its operands differ in dtype", "Give them one dtype.")
    if not suits_warpgroups(op, target):
        cure = "Make the columns a multiple of 16, and the inner size a multiple of 32 bytes."
        return Obstacle(f"it has {n} columns and an inner size of {k}", cure)
    if warps % WARPGROUP:
        return Obstacle(
            f"its {warps} warps are not a multiple of 4", "Ask for 4, 8, 12 or 16 `warps`."
        )
    return Obstacle(f"its result is too large for the registers of {warps} warps", SMALLER_TILES)


def _has_folds(function: Function) -> bool:
    return any(isinstance(op, Fold) for op in function.body.walk())
