"""The options that a kernel's author insists on. Each is obeyed, or refused with the reason."""

from __future__ import annotations

from tile.dtypes import float64
from tile.errors import TileUnsupportedFeatureError
from tile.ir.core import Function, Op
from tile.lowering.analysis.engines import products_of
from tile.lowering.analysis.registers import BESIDE_TILES
from tile.lowering.ops.products import Engine, Product, is_asynchronous
from tile.lowering.program import LARGEST_CLUSTER, Demands
from tile.lowering.schedule.plan import Plan
from tile.lowering.target import WARP, WARPGROUP, Feature, Target, thread_registers

# The registers without which ptxas refuses an instruction.
_BESIDE_WGMMA, _FOR_FLOAT64 = 32, 64
_MOST_THREADS = 1024  # of a block


def refusal(option: str, demands: Demands, reason: str, hint: str = "") -> Exception:
    message = f"{option}={getattr(demands, option)} cannot be obeyed: {reason}"
    return TileUnsupportedFeatureError(
        message, hint=hint or "Leave it out, and the compiler chooses."
    )


def shared_bytes(target: Target, demands: Demands) -> int:
    """The most that a block may have."""
    return target.shared_bytes_of(demands.blocks_per_sm or 1)


def check_warps(function: Function, demands: Demands, target: Target) -> int | None:
    if demands.warps and demands.warps > 4 * WARPGROUP and products_of(function):
        reason = "a kernel with matrix products has at most 16 warps beside its producer"
        raise refusal("warps", demands, reason)
    return demands.warps


def check_cluster(demands: Demands, target: Target) -> None:
    if not target.has(Feature.CLUSTERS):
        raise refusal("cluster", demands, f"{target.name} has no clusters")
    if demands.blocks_in_cluster > LARGEST_CLUSTER:
        raise refusal("cluster", demands, f"a cluster has at most {LARGEST_CLUSTER} blocks")


def check_demands(plan: Plan, target: Target, tile_registers: float) -> None:
    if stages := plan.demands.stages:
        _check_stages(plan, stages)
    if blocks := plan.demands.blocks_per_sm:
        _check_blocks(plan, blocks, target, tile_registers)


def _check_stages(plan: Plan, stages: int) -> None:
    if plan.threads > _MOST_THREADS:
        reason = "this loop needs warps that only load, and the block has no room for more"
        raise refusal("stages", plan.demands, reason, "Ask for fewer `warps`.")
    held = [ring.least_slots for ring in plan.rings if ring.in_loop]
    if stages > 1 and not held:
        reason = "no load in a loop can run ahead"
        raise refusal("stages", plan.demands, reason)
    if max(held, default=1) > stages:
        raise refusal("stages", plan.demands, f"the loop holds {max(held)} stages at a time")


def _check_blocks(plan: Plan, blocks: int, target: Target, tile_registers: float) -> None:
    if blocks > target.most_blocks:
        reason = f"a multiprocessor of {target.name} holds {target.most_blocks} blocks"
        raise refusal("blocks_per_sm", plan.demands, reason)
    if blocks * plan.threads > target.most_threads:
        reason = (
            f"a block has {plan.threads} threads, and a multiprocessor holds {target.most_threads}"
        )
        raise refusal("blocks_per_sm", plan.demands, reason, "Ask for fewer `warps`.")
    each, ops = thread_registers(plan.threads // WARP, blocks), plan.roles[0].function.body.walk()
    need = max((_least_registers(op, target, tile_registers) for op in ops), default=0)
    if blocks > 1 and need > each:
        reason = f"a thread would have {each} registers, and the tensor cores need {need} here"
        raise refusal("blocks_per_sm", plan.demands, reason, "Ask for fewer, or use smaller tiles.")


def _least_registers(op: Op, target: Target, tile_registers: float) -> int:
    """What a product cannot do without. Anything else can spill."""
    if not isinstance(op, Product):
        return 0
    if is_asynchronous(op):
        return max(int(tile_registers) + BESIDE_TILES, op.layout.registers + _BESIDE_WGMMA)
    is_wide = (
        target.has(Feature.WIDE_FLOAT64_MMA)
        and op.engine is Engine.WARP
        and op.acc.dtype is float64
    )
    return _FOR_FLOAT64 if is_wide else 0
