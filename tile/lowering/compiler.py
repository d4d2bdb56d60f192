"""The order of the passes."""

from __future__ import annotations

from dataclasses import replace

from tile.errors import TileUnsupportedFeatureError
from tile.ir.core import Function
from tile.ir.rewrite import clone_function
from tile.lowering.analysis.engines import products_of
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.registers import fits_registers
from tile.lowering.analysis.sizes import largest_tile
from tile.lowering.emit.allocation import OutOfSharedMemory, check_capacity
from tile.lowering.emit.kernel import emit_kernel
from tile.lowering.emit.module import Module
from tile.lowering.llvm import compile_to_ptx
from tile.lowering.notes import Notes
from tile.lowering.passes.assertions import describe_assertions
from tile.lowering.passes.block_order import order_blocks
from tile.lowering.passes.carried_loads import sink_carried_loads
from tile.lowering.passes.clipping import clip_operands
from tile.lowering.passes.exits import part_threads
from tile.lowering.passes.exponentials import cheapen_exponentials, shorten_exponentials
from tile.lowering.passes.gathers import recognise_boxes
from tile.lowering.passes.halos import view_slices
from tile.lowering.passes.joins import recognise_joins
from tile.lowering.passes.loops import canonicalise_loops
from tile.lowering.passes.masks import guard_masks
from tile.lowering.passes.neighbours import join_neighbouring_atomics
from tile.lowering.passes.orders import relax_orders
from tile.lowering.passes.orientation import orient_products
from tile.lowering.passes.padding import pad_extents
from tile.lowering.passes.pairs import fuse_pairs
from tile.lowering.passes.product_pieces import split_deep_products, split_staged_products
from tile.lowering.passes.products import legalise_products
from tile.lowering.passes.records import merge_records
from tile.lowering.passes.reductions import join_reductions
from tile.lowering.passes.repeats import drop_distinct_indices, keep_packed_fields_whole
from tile.lowering.passes.shifted_loads import join_shifted_loads
from tile.lowering.passes.slices import separate_inner_stores
from tile.lowering.passes.small_products import expand_small_products
from tile.lowering.passes.splitting import split_oversized
from tile.lowering.passes.stacks import reduce_stacks
from tile.lowering.passes.tables import tabulate_constants
from tile.lowering.passes.unrolling import unroll_slicing_loops
from tile.lowering.program import Demands, Parameter, Program, Specialisation
from tile.lowering.schedule.reporting import report_rings, shared_memory_refusal
from tile.lowering.schedule.scheduler import schedule
from tile.lowering.schedule.stream_k import take_workspace
from tile.lowering.schedule.teams import suits_teams
from tile.lowering.target import Feature, Target
from tile.lowering.workarounds import work_around_ptxas
from tile.ops.control import Repeat
from tile.passes.origins import written_parameters
from tile.passes.simplify import simplify


def lower(
    function: Function, specialisation: Specialisation, target: Target, demands: Demands
) -> Program:
    """Compile an optimised kernel, which is left unchanged."""
    written = written_parameters(function)
    parameters = tuple(
        Parameter(facts, function.parameters[index].type.dtype.itemsize, index in written)
        for index, facts in enumerate(specialisation.arguments)
    )
    function, notes = clone_function(function), Notes()
    demands = replace(demands, workspace=take_workspace(function, notes))
    prepare(function, specialisation, target, notes)
    problem = specialisation, target, demands, notes
    if not (found := _in_crowded_registers(function, *problem)):
        _fit_to_card(function, specialisation, target, notes, may_crowd=False)
        found = _schedule_and_emit(function, *problem)
    module, shared_bytes = found
    llvm, slots = module.finish(is_alone=shared_bytes > target.shared_bytes_of(2))
    report_rings(module.plan, module.notes)
    return Program(
        parameters=parameters,
        entry=module.entry,
        ptx=work_around_ptxas(compile_to_ptx(llvm, target, module.writer.ptx_version)),
        llvm=llvm,
        schedule=str(module.plan),
        depends_on_blocks=suits_teams(function, target, demands),
        slots=slots,
        threads=module.plan.threads,
        shared_bytes=shared_bytes,
        persistent=module.plan.is_persistent,
        blocks_may_wait=module.plan.blocks_may_wait,
        starts_early=target.has(Feature.EARLY_LAUNCH),
        blocks_in_cluster=module.plan.blocks_in_cluster,
        neighbours=module.plan.neighbours,
        notes=module.notes.all(),
    )


def prepare(
    function: Function, specialisation: Specialisation, target: Target, notes: Notes
) -> None:
    """The passes from tile IR to tile IR, up to those that cut it to fit."""
    describe_assertions(function)
    relax_orders(function)
    expand_small_products(function, notes)
    if not (multiplies := bool(products_of(function))):
        if any(isinstance(op, Repeat) for op in function.body.walk()):
            canonicalise_loops(function, Facts(function, specialisation))
        unroll_slicing_loops(function)
        tabulate_constants(function)
        reduce_stacks(function)
        fuse_pairs(function, specialisation, target, notes)
    largest_tile(function)  # a tile past the limit is refused before any time is spent on it
    if multiplies:
        sink_carried_loads(function, specialisation, notes)
        canonicalise_loops(function, Facts(function, specialisation))
    drop_distinct_indices(function)
    recognise_boxes(function, specialisation)
    cheapen_exponentials(function)
    shorten_exponentials(function)
    simplify(function)
    join_neighbouring_atomics(function, specialisation)
    if not multiplies:
        order_blocks(function, specialisation, notes)
        join_shifted_loads(function, specialisation, notes)
        view_slices(function, specialisation, target, notes)
    keep_packed_fields_whole(function, specialisation)
    merge_records(function, Facts(function, specialisation))  # before fields are padded
    pad_extents(function, notes)
    if products_of(function):
        _prepare_products(function, specialisation, target, notes)
    else:
        join_reductions(function)


def _fit_to_card(
    function: Function,
    specialisation: Specialisation,
    target: Target,
    notes: Notes,
    may_crowd: bool,
) -> None:
    """The last passes from tile IR to tile IR, which depend on what a thread may hold."""
    split_oversized(function, specialisation, target, notes, may_crowd)
    split_deep_products(function, target, notes)
    guard_masks(function, notes)  # after the split, which cannot see into a guard
    if target.has(Feature.TMA) and products_of(function):
        separate_inner_stores(function, Facts(function, specialisation))
    if not products_of(function):
        part_threads(function, specialisation, notes)


def _prepare_products(
    function: Function, specialisation: Specialisation, target: Target, notes: Notes
) -> None:
    legalise_products(function, target)
    recognise_joins(function, notes)
    clip_operands(function, Facts(function, specialisation), notes)
    orient_products(function, target, notes)


def _in_crowded_registers(
    function: Function,
    specialisation: Specialisation,
    target: Target,
    demands: Demands,
    notes: Notes,
) -> tuple[Module, int] | None:
    """A large block of `mma.sync` takes fewer passes, if no producer takes its registers and its
    operands still have rings. Only its schedule shows that, so this is an attempt on a copy."""
    is_free = (demands.warps or 8) == 8 and (demands.blocks_per_sm or 1) == 1
    can_crowd = target.has(Feature.ASYNC_COPY) and not target.has(Feature.WGMMA)
    if not (is_free and can_crowd and products_of(function)) or fits_registers(function, target):
        return None
    function, notes = clone_function(function), notes.copy()
    _fit_to_card(function, specialisation, target, notes, may_crowd=True)
    try:
        module, size = _schedule_and_emit(function, specialisation, target, demands, notes)
    except TileUnsupportedFeatureError:  # smaller passes need less shared memory too
        return None
    return None if len(module.plan.roles) > 1 or module.plan.lacks_rings else (module, size)


def _schedule_and_emit(
    function: Function,
    specialisation: Specialisation,
    target: Target,
    demands: Demands,
    notes: Notes,
) -> tuple[Module, int]:
    """Only emission shows how much scratch memory the moves between layouts take. If that crowds
    the rings, the kernel is scheduled again with so much set aside, then with no rings, and at
    last with its products in pieces."""
    reserved, may_split = 0, not (demands.stages or demands.blocks_per_sm)
    while True:
        own_notes = notes.copy()
        plan = schedule(function, specialisation, target, demands, reserved, own_notes)
        module = Module(plan, specialisation, own_notes)
        try:
            check_capacity(plan, target)
            shared_bytes, scratch_bytes = emit_kernel(module, target)
            if reserved or not scratch_bytes or not plan.is_starved:
                return module, shared_bytes
        except OutOfSharedMemory as shortage:
            scratch_bytes, keeps_rings = shortage.scratch_bytes, (demands.stages or 1) > 1
            is_last = reserved >= (scratch_bytes if keeps_rings else target.shared_bytes)
            if is_last and may_split and split_staged_products(function, target, notes):
                reserved, may_split = 0, False
                continue
            if is_last or not (plan.rings or plan.bins or products_of(function)):
                raise shared_memory_refusal(plan, target, shortage.need, shortage.users) from None
        reserved = scratch_bytes if scratch_bytes > reserved else target.shared_bytes
