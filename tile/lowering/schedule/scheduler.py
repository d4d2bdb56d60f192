"""The order of the passes that decide who does what, and when."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tile.ir.core import Function
from tile.ir.rewrite import clone_function
from tile.ir.types import Shape, TileType
from tile.lowering.analysis.assignment import Layouts
from tile.lowering.analysis.engines import products_of
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.registers import (
    BESIDE_TILES,
    COMFORTABLE_REGISTERS,
    RegisterModel,
    peak_words,
    tile_registers,
)
from tile.lowering.notes import Notes
from tile.lowering.ops.products import is_asynchronous
from tile.lowering.ops.rings import PRODUCER
from tile.lowering.passes.prefetch import prefetch_loads
from tile.lowering.passes.products import legalise_products
from tile.lowering.program import Demands, Specialisation
from tile.lowering.schedule.batches import load_in_batches
from tile.lowering.schedule.bins import Bins, choose_bins, teams_for_bins
from tile.lowering.schedule.budget import Budget
from tile.lowering.schedule.clusters import share_sums
from tile.lowering.schedule.demands import check_cluster, check_demands, check_warps, shared_bytes
from tile.lowering.schedule.depth_parts import share_depth
from tile.lowering.schedule.distribution import Distribution, choose_distribution
from tile.lowering.schedule.epilogues import split_epilogues, split_updates
from tile.lowering.schedule.fragments import hold_last_steps
from tile.lowering.schedule.lookahead import fill_ahead, find_fills, strides_over_grid
from tile.lowering.schedule.mixing import complete_operands, prepare_sums_first
from tile.lowering.schedule.multicast import group_neighbours
from tile.lowering.schedule.multistage import choose_slots, keep_in_step, run_ahead
from tile.lowering.schedule.operands import place_operands
from tile.lowering.schedule.ordering import Machine
from tile.lowering.schedule.partial_sums import keep_partial_sums
from tile.lowering.schedule.plan import Analysis, Plan
from tile.lowering.schedule.reporting import report_idle_warps
from tile.lowering.schedule.rings import Pipelines, form_rings
from tile.lowering.schedule.roles import Role, copies_by_threads, move_registers, split_roles
from tile.lowering.schedule.slots import (
    count_held_slots,
    join_waits,
    place_releases,
    read_after_loops,
)
from tile.lowering.schedule.stages import choose_stages
from tile.lowering.schedule.stores import plan_stores
from tile.lowering.schedule.stream_k import let_loop_be_cut
from tile.lowering.schedule.teams import TEAMS, suits_teams
from tile.lowering.schedule.verifier import verify_schedule
from tile.lowering.schedule.waits import place_waits
from tile.lowering.schedule.warps import choose_engines, choose_warps
from tile.lowering.target import WARP, WARPGROUP, Feature, Target, thread_registers
from tile.ops.memory import Atomic
from tile.ops.reductions import Fold
from tile.passes.dead_code import remove_dead_code

_FEW_REGISTERS = 64  # with more, ptxas would rather spill than lose the occupancy that it hopes for


class _Scheduler:
    """One attempt, which changes the function. A step that gives False has spoilt it."""

    def __init__(
        self,
        function: Function,
        specialisation: Specialisation,
        target: Target,
        demands: Demands,
        scratch_bytes: int,
        notes: Notes,
    ) -> None:
        self.function, self.specialisation, self.target = function, specialisation, target
        self.demands, self.notes = demands, notes
        self.budget = Budget(shared_bytes(target, demands), scratch_bytes, demands.stages)
        self.warps = check_warps(function, demands, target) or choose_warps(
            function, self.facts(), target
        )
        self.teams, self.multiplies = 1, bool(products_of(function))
        self.pipelines, self.bins = Pipelines([], {}, 0), list[Bins]()
        self.is_crowded = False  # a large block of one role, whose tiles leave few registers
        self.in_clusters = demands.blocks_in_cluster > 1
        if self.in_clusters:
            check_cluster(demands, target)
            share_sums(function, specialisation, demands, self.warps, notes)
        workspace = None if self.in_clusters else demands.workspace
        self.is_streamed = workspace is not None and let_loop_be_cut(
            function, self.facts(), workspace, notes
        )

    def facts(self) -> Facts:
        return Facts(self.function, self.specialisation)

    def distribute(self) -> None:
        """A cluster does one of the user's blocks, so the card chooses their order."""
        self.distribution = (
            Distribution()
            if self.in_clusters
            else choose_distribution(self.function, self.target.costs, self.notes)
        )

    def with_products(self) -> bool:
        function, target, warps, budget, notes = (
            self.function,
            self.target,
            self.warps,
            self.budget,
            self.notes,
        )
        legalise_products(function, target, warps)  # again, now that sizes and warps are final
        is_thin = share_depth(function, self.specialisation, warps, target, notes)
        in_tiles = peak_words(function) / (warps * WARP)
        each = thread_registers(warps, self.demands.blocks_per_sm or 1)
        choose_engines(function, warps, target, notes)
        keep_partial_sums(function, self.specialisation, warps)
        if not self.in_clusters:  # whose ending is in pieces already, and may use no ring
            split_epilogues(function, self.facts(), warps)
            split_updates(function, self.specialisation, warps)
        # The pieces of an epilogue need a producer, which is dear unless registers move.
        takes_epilogues = self.teams == 1 and target.has(Feature.MOVABLE_REGISTERS)
        self.pipelines = form_rings(function, self.facts(), target, budget, notes, takes_epilogues)
        rings = self.pipelines.rings
        for ring in rings if is_thin else ():
            # Unpacking is the limit, and would start late behind all the requests of a deep ring.
            ring.most_slots = target.costs.enough_slots
        rings += place_operands(function, self.facts(), warps, budget, notes)
        remove_dead_code(function)  # so that a slot is not held for a read that nothing uses
        read_after_loops(function)
        is_alone = self._needs_no_producer()
        if target.has(Feature.TMA) and not self.in_clusters:
            self._plan_stores(is_alone)
        place_releases(function.body)
        self.distribute()
        self._group_neighbours()
        if is_alone:
            self._fill_own_rings()
            if in_tiles > COMFORTABLE_REGISTERS:
                prepare_sums_first(function)
                self.is_crowded = warps > WARPGROUP
            if warps <= WARPGROUP:
                complete_operands(function)
            # Copies that pass through registers need as many again for addresses and conditions.
            in_copies = 0 if self.pipelines.is_asynchronous else self.pipelines.thread_bytes / 2
            hold_last_steps(function, each - BESIDE_TILES - in_tiles - in_copies / (warps * WARP))
        return True

    def _plan_stores(self, is_alone: bool) -> None:
        rings, warps, budget = self.pipelines.rings, self.warps, self.budget
        has_producer = not is_alone and any(ring.writer == PRODUCER for ring in rings)
        has_spare_warp = has_producer and self.pipelines.copying_warps(warps) == 1
        # A warp that fills one of only two slots must first wait for all the other warps.
        trip_bytes = sum(ring.slot_bytes for ring in rings if ring.in_loop)
        with budget.keeping_back(trip_bytes if is_alone and not budget.stages else 0):
            rings += plan_stores(
                self.function,
                self.specialisation,
                warps,
                self.teams,
                has_spare_warp,
                trip_bytes if has_producer else 0,
                self.target,
                budget,
                self.notes,
            )

    def _group_neighbours(self) -> None:
        wanted, distribution = self.demands.multicast or 1, self.distribution
        if wanted != 1 and not self.in_clusters and self.target.has(Feature.CLUSTERS):
            extents = group_neighbours(
                self.function, self.facts(), distribution, wanted, self.notes
            )
            self.distribution = replace(distribution, neighbours=extents)

    def _needs_no_producer(self) -> bool:
        """Where one would take registers from the consumers, if they can do without it."""
        if self.target.has(Feature.MOVABLE_REGISTERS) or not self.pipelines.rings:
            return False
        can_overlap = self.pipelines.is_asynchronous and find_fills(self.function)[1]
        return can_overlap or not self.target.has(Feature.MBARRIER)

    def _fill_own_rings(self) -> None:
        function, rings = self.function, self.pipelines.rings
        keep_in_step(function, rings)
        choose_slots(function, rings, self.budget, self.warps, self.target)
        run_ahead(function, self.facts(), find_fills(function)[0])

    def in_teams(self) -> bool:
        self.warps, self.teams = WARPGROUP, TEAMS
        self.with_products()
        self.notes.add(None, "two teams take alternate blocks, to hide each other's epilogues")
        writers = {ring.writer for ring in self.pipelines.rings}
        is_fed = writers == {PRODUCER} and self.pipelines.is_asynchronous
        return is_fed and not self.distribution.may_wait

    def without_rings(self) -> bool:
        prefetch_loads(self.function)
        self._without_products()
        if not self.in_clusters:
            load_in_batches(self.function, self.facts(), self.warps, self.notes)
        return True

    def with_bins(self) -> bool:
        demands, room = self.demands, shared_bytes(self.target, self.demands)
        self.bins = choose_bins(self.function, self.facts(), room, self.notes)
        self.teams = 1 if demands.warps or demands.blocks_per_sm else teams_for_bins(self.warps)
        return bool(self.bins) and self.without_rings()

    def with_streams(self) -> bool:
        """Unless stages are demanded, only where that takes no producer, and no thread waits."""
        function, budget = self.function, self.budget
        self._without_products()
        self.pipelines = form_rings(function, self.facts(), self.target, budget, self.notes, True)
        place_releases(function.body)
        if not self.target.has(Feature.MBARRIER):
            self._fill_own_rings()
            return bool(self.demands.stages)
        is_alone = fill_ahead(function, self.facts(), rings := self.pipelines.rings)
        if not is_alone:
            self.distribute()
        for ring in (ring for ring in rings if ring.in_loop):
            ring.most_slots = max(self.target.costs.stream_bytes // ring.slot_bytes, 2)
        is_cheap = bool(rings) and budget.room >= 0 and self.pipelines.is_asynchronous
        return bool(self.demands.stages) or (is_alone and is_cheap)

    def _without_products(self) -> None:
        keep_partial_sums(self.function, self.specialisation, self.warps)
        if self.demands.warps:
            report_idle_warps(self.function, self.warps, self.notes)
        self.distribute()

    def finish(self) -> Plan:
        function, target, demands = self.function, self.target, self.demands
        roles, rings = (
            split_roles(function, self.pipelines, self.warps, self.teams),
            self.pipelines.rings,
        )
        sharing, warps = demands.blocks_per_sm or 1, self.warps * self.teams
        if any(map(is_asynchronous, roles[0].function.body.walk())):
            registers = _overlap(
                roles, self.specialisation, target, self.budget, sharing, self.notes
            )
        else:
            registers = peak_words(function, (Fold,), only_matrices=False) / (self.warps * WARP)
        are_warpgroups = warps >= 2 * WARPGROUP and warps % WARPGROUP == 0 and self.multiplies
        if (
            len(roles) > 1
            and target.has(Feature.MOVABLE_REGISTERS)
            and are_warpgroups
            and sharing == 1
        ):
            roles = move_registers(roles, registers)
        # The walk orders blocks for the cache's sake, but its state takes registers.
        is_ordered = self.multiplies and bool(rings) and not self.is_crowded
        would_walk = (len(roles) > 1 or is_ordered or bool(self.bins)) and not self.in_clusters
        is_persistent = would_walk or self.is_streamed or self.specialisation.large_grid
        if is_persistent and self.in_clusters:
            self.distribution.take_one(roles)
        elif is_persistent:
            rings += self.distribution.walk(roles)
            if self.distribution.is_uneven and not self.is_streamed:
                self.notes.add(None, "blocks differ in their work, so each is drawn from a counter")
        elif self.is_crowded:
            self.distribution.renumber(function)
        for role in roles:
            join_waits(role.function)
            verify_schedule(role.function)
            count_held_slots(role.function.body)
            self.notes.add(None, str(role))
        blocks = demands.blocks_per_sm or (1 if rings or registers > _FEW_REGISTERS else None)
        analyses = {role.name: Analysis(role, self.specialisation, target) for role in roles}
        plan = Plan(
            roles,
            analyses,
            rings,
            is_persistent,
            self.distribution.may_wait,
            blocks,
            demands,
            self.bins,
            self.distribution.neighbours,
        )
        check_demands(plan, target, registers)
        return plan


def schedule(
    function: Function,
    specialisation: Specialisation,
    target: Target,
    demands: Demands,
    scratch_bytes: int,
    notes: Notes,
) -> Plan:
    """`scratch_bytes` of shared memory are left for the tiles that move between warps."""
    for way in _ways(function, specialisation, target, demands, bool(scratch_bytes)):
        own_notes = notes.copy()
        scheduler = _Scheduler(
            clone_function(function), specialisation, target, demands, scratch_bytes, own_notes
        )
        if way(scheduler):
            break
    plan = scheduler.finish()
    notes.extend(own_notes)
    return plan


def _ways(
    function: Function,
    specialisation: Specialisation,
    target: Target,
    demands: Demands,
    is_crowded: bool,
) -> Iterator[Callable[[_Scheduler], bool]]:
    """The best first. The last always works."""
    if products_of(function):
        if not specialisation.has_few_blocks and suits_teams(function, target, demands):
            yield _Scheduler.in_teams
        yield _Scheduler.with_products
    elif demands.blocks_in_cluster > 1:
        yield _Scheduler.without_rings
    else:
        has_atomics = any(isinstance(op, Atomic) for op in function.body.walk())
        if has_atomics and not (is_crowded or demands.stages):
            yield _Scheduler.with_bins
        if demands.stages > 1 if demands.stages else strides_over_grid(function):
            yield _Scheduler.with_streams
        yield _Scheduler.without_rings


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
    registers = tile_registers(roles[0].launched_warps, copies_by_threads(roles))
    if blocks > 1:  # which share the registers, and move none
        each = thread_registers(sum(role.warps for role in roles), blocks)
        registers = min(registers, each - BESIDE_TILES)

    def machine() -> Machine:
        model = RegisterModel(function, warps * WARP, elements)
        return Machine(target.costs, model, warps // WARPGROUP, registers, budget.most_held)

    turns = choose_stages(function, machine(), notes)
    remove_dead_code(function)
    return place_waits(function, machine(), turns, notes)
