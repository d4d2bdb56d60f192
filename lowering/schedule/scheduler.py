"""The order of the passes that decide who does what, and when."""

from __future__ import annotations

from tile.ir.core import Function
from tile.ir.types import Shape, TileType
from tile.lowering.analysis.assignment import Layouts
from tile.lowering.analysis.engines import products_of
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.registers import BESIDE_TILES, RegisterModel, peak_words, tile_registers
from tile.lowering.notes import Notes
from tile.lowering.ops.products import is_asynchronous
from tile.lowering.ops.rings import PRODUCER
from tile.lowering.passes.prefetch import prefetch_loads
from tile.lowering.passes.products import legalise_products
from tile.lowering.program import Demands, Specialisation
from tile.lowering.schedule.budget import Budget
from tile.lowering.schedule.demands import check_demands, check_warps, shared_bytes
from tile.lowering.schedule.distribution import choose_distribution
from tile.lowering.schedule.epilogues import split_epilogues, split_updates
from tile.lowering.schedule.lookahead import fill_ahead
from tile.lowering.schedule.operands import place_operands
from tile.lowering.schedule.ordering import Machine
from tile.lowering.schedule.partial_sums import keep_partial_sums
from tile.lowering.schedule.plan import Plan
from tile.lowering.schedule.reporting import report_idle_warps
from tile.lowering.schedule.rings import Pipelines, form_rings
from tile.lowering.schedule.roles import Role, copies_by_threads, move_registers, split_roles
from tile.lowering.schedule.slots import count_held_slots, join_waits, place_releases
from tile.lowering.schedule.stages import choose_stages
from tile.lowering.schedule.stores import plan_stores
from tile.lowering.schedule.verifier import verify_schedule
from tile.lowering.schedule.waits import place_waits
from tile.lowering.schedule.warps import choose_engines, choose_warps
from tile.lowering.target import WARP, WARPGROUP, Target, thread_registers
from tile.ops.reductions import Fold
from tile.passes.dead_code import remove_dead_code

_FEW_REGISTERS = 64  # with more, ptxas would rather spill than lose the occupancy that it hopes for


def schedule(
    function: Function,
    specialisation: Specialisation,
    target: Target,
    demands: Demands,
    scratch_bytes: int,
    notes: Notes,
) -> Plan:
    """`scratch_bytes` of shared memory are left for the tiles that move between warps."""
    facts = Facts(function, specialisation)
    warps = check_warps(function, demands, target) or choose_warps(function, facts, target)
    budget = Budget(shared_bytes(target, demands) - scratch_bytes, demands.stages)
    pipelines, multiplies = Pipelines([], {}, 0), bool(products_of(function))
    if multiplies:
        legalise_products(function, target, warps)  # again, now that sizes and warps are final
        choose_engines(function, warps, target, notes)
        keep_partial_sums(function, specialisation, warps)
        split_epilogues(function, Facts(function, specialisation), warps)
        split_updates(function, specialisation, warps)
        pipelines = form_rings(function, Facts(function, specialisation), target, budget, notes)
        facts = Facts(function, specialisation)
        pipelines.rings.extend(place_operands(function, facts, warps, budget, notes))
        remove_dead_code(function)  # so that a slot is not held for a read that nothing uses
        if target.is_hopper:
            has_producer = any(ring.writer == PRODUCER for ring in pipelines.rings)
            has_spare_warp = has_producer and pipelines.copying_warps(warps) == 1
            pipelines.rings.extend(
                plan_stores(function, specialisation, warps, has_spare_warp, target, budget, notes)
            )
        place_releases(function.body)
    else:
        if (demands.stages or 1) == 1:
            prefetch_loads(function)
        keep_partial_sums(function, specialisation, warps)
        if (demands.stages or 1) > 1:
            pipelines = form_rings(function, Facts(function, specialisation), target, budget, notes)
            place_releases(function.body)
        if demands.warps:
            report_idle_warps(function, warps, notes)
    distribution = choose_distribution(function, target.costs, notes)
    if pipelines.rings and not (multiplies and target.is_hopper):
        fill_ahead(function, Facts(function, specialisation), pipelines.rings, budget)
    roles, rings = split_roles(function, pipelines, warps), pipelines.rings

    sharing = demands.blocks_per_sm or 1
    if any(map(is_asynchronous, roles[0].function.body.walk())):
        registers = _overlap(roles, specialisation, target, budget, sharing, notes)
    else:
        registers = peak_words(function, (Fold,), only_matrices=False) / (warps * WARP)
    are_warpgroups = warps >= 2 * WARPGROUP and warps % WARPGROUP == 0
    if len(roles) > 1 and target.is_hopper and multiplies and are_warpgroups and sharing == 1:
        roles = move_registers(roles, registers)
    is_persistent = len(roles) > 1 or specialisation.large_grid or bool(rings and multiplies)
    if is_persistent:
        rings += distribution.walk(roles)
    for role in roles:
        join_waits(role.function)
        verify_schedule(role.function)
        count_held_slots(role.function.body)
        notes.add(None, str(role))
    blocks = demands.blocks_per_sm or (1 if rings or registers > _FEW_REGISTERS else None)
    plan = Plan(roles, rings, is_persistent, distribution.may_wait, blocks, demands)
    check_demands(plan, target, registers)
    return plan


def _overlap(
    roles: list[Role],
    specialisation: Specialisation,
    target: Target,
    budget: Budget,
    blocks: int,
    notes: Notes,
) -> float:
    """Let the consumers' products run in the background. Give the registers that tiles take."""
    function, warps = roles[0].function, roles[0].warps
    layouts = Layouts(function, Facts(function, specialisation), warps)
    elements: dict[Shape, int] = {}
    for tile in (x for op in function.body.walk() for x in op.results):
        if isinstance(tile.type, TileType) and tile.shape and tile not in layouts.free:
            elements[tile.shape] = max(elements.get(tile.shape, 0), layouts[tile].registers)
    registers = tile_registers(warps, copies_by_threads(roles))
    if blocks > 1:  # which share the registers, and move none
        each = thread_registers(sum(role.warps for role in roles), blocks)
        registers = min(registers, each - BESIDE_TILES)

    def machine() -> Machine:
        model = RegisterModel(function, warps * WARP, elements)
        return Machine(target.costs, model, warps // WARPGROUP, registers, budget.most_held)

    turns = choose_stages(function, machine(), notes)
    remove_dead_code(function)
    return place_waits(function, machine(), turns, notes)
