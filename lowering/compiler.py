"""The order of the passes."""

from __future__ import annotations

from tile.errors import TileUnsupportedFeatureError
from tile.ir.core import Function
from tile.ir.rewrite import clone_function
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.sizes import largest_tile
from tile.lowering.emit.allocation import OutOfSharedMemory, check_capacity
from tile.lowering.emit.kernel import emit_kernel
from tile.lowering.emit.module import Module
from tile.lowering.llvm import compile_to_ptx
from tile.lowering.notes import Notes
from tile.lowering.passes.assertions import describe_assertions
from tile.lowering.passes.exponentials import cheapen_exponentials, shorten_exponentials
from tile.lowering.passes.gathers import recognise_boxes
from tile.lowering.passes.masks import guard_masks
from tile.lowering.passes.padding import pad_extents
from tile.lowering.passes.prefetch import prefetch_loads
from tile.lowering.passes.products import legalise_products
from tile.lowering.passes.records import merge_records
from tile.lowering.passes.slices import separate_inner_stores
from tile.lowering.passes.splitting import split_oversized
from tile.lowering.program import Program, Specialisation
from tile.lowering.schedule.operands import plan_products
from tile.lowering.schedule.order import choose_order
from tile.lowering.schedule.overlap import place_waits
from tile.lowering.schedule.persistence import make_persistent
from tile.lowering.schedule.plan import Options, Plan
from tile.lowering.schedule.rings import form_rings, place_releases
from tile.lowering.schedule.roles import split_roles
from tile.lowering.schedule.warps import choose_warps
from tile.lowering.target import Target
from tile.lowering.workarounds import hide_negations
from tile.ops.matmul import Mma
from tile.passes.dead_code import remove_dead_code
from tile.passes.simplify import simplify

_ATTEMPTS = (
    Options(),
    Options(bulk_stores=False),
    Options(bulk_stores=False, overlap=False),
    Options(bulk_stores=False, overlap=False, rings=False),
)


def lower(function: Function, specialisation: Specialisation, target: Target) -> Program:
    """Compile an optimised kernel, which is left unchanged."""
    function, notes = clone_function(function), Notes()
    prepare(function, specialisation, target, notes)
    has_products = any(isinstance(op, Mma) for op in function.body.walk())
    for options in _ATTEMPTS if has_products else _ATTEMPTS[:1]:
        own_notes = notes.copy()
        plan = schedule(clone_function(function), specialisation, target, options, own_notes)
        try:
            return _emit(plan, specialisation, target, own_notes)
        except OutOfSharedMemory as shortage:
            need = shortage.need
    raise TileUnsupportedFeatureError(
        f"kernel `{function.name}` needs {need} bytes of shared memory, and {target.name} "
        f"has {target.shared_bytes}",
        hint="Use smaller tiles.",
    )


def prepare(
    function: Function, specialisation: Specialisation, target: Target, notes: Notes
) -> None:
    """The passes from tile IR to tile IR."""
    largest_tile(function)  # a tile past the limit is refused before any time is spent on it
    describe_assertions(function)
    recognise_boxes(function)
    cheapen_exponentials(function)
    shorten_exponentials(function)
    simplify(function)
    merge_records(function, Facts(function, specialisation))  # before fields are padded
    pad_extents(function)
    legalise_products(function, target)
    split_oversized(function, specialisation, target, notes)
    guard_masks(function)  # after the split, which cannot see into a guard
    if target.is_hopper:
        separate_inner_stores(function, Facts(function, specialisation))


def schedule(
    function: Function,
    specialisation: Specialisation,
    target: Target,
    options: Options,
    notes: Notes,
) -> Plan:
    """Decide who does what, and when."""
    facts = Facts(function, specialisation)
    warps = choose_warps(function, facts, target)
    legalise_products(function, target, warps)  # again, now that sizes and warps are final
    rings = form_rings(function, facts, target, notes) if options.rings else []
    prefetch_loads(function, facts)
    plan_products(function, facts, warps, target, notes)
    remove_dead_code(function)  # so that a slot is not held for a read that nothing uses
    place_releases(function.body)
    order = choose_order(function, notes)
    roles = split_roles(function, rings, warps, target)
    is_persistent = bool(rings) or specialisation.large_grid
    if is_persistent:
        rings += make_persistent(roles, order)
    place_waits(roles[0].function, warps, options.overlap, notes)
    for role in roles:
        notes.add(None, str(role))
    return Plan(roles, rings, is_persistent, order.may_wait, options)


def _emit(plan: Plan, specialisation: Specialisation, target: Target, notes: Notes) -> Program:
    check_capacity(plan.roles, plan.rings, target)
    module = Module(plan, specialisation, notes)
    shared_bytes = emit_kernel(module, target)
    llvm, slots = module.finish()
    return Program(
        entry=module.entry,
        ptx=hide_negations(compile_to_ptx(llvm, target)),
        llvm=llvm,
        slots=slots,
        threads=plan.threads,
        shared_bytes=shared_bytes,
        persistent=plan.is_persistent,
        blocks_may_wait=plan.blocks_may_wait,
        starts_early=target.is_hopper,
        notes=notes.all(),
    )
