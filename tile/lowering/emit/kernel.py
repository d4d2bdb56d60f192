"""Emits a whole kernel: its prologue, then each role on its own warps."""

from __future__ import annotations

from tile.lowering.emit import (  # noqa: F401  (these register their ops with `emit_op`)
    atomics,
    bulk_store,
    control,
    copies,
    debug,
    fills,
    folds,
    grid,
    memory,
    pieces,
    pointwise,
    products,
    records,
    repeats,
    scaling,
    suspension,
    tiles,
)
from tile.lowering.emit.allocation import SharedMemory
from tile.lowering.emit.arrays import bind_parameters
from tile.lowering.emit.bins import keeping_bins
from tile.lowering.emit.clusters import meet_cluster
from tile.lowering.emit.context import Context
from tile.lowering.emit.counters import borrow_counter
from tile.lowering.emit.module import SHARED_BASE, Module
from tile.lowering.emit.reporting import report_trace
from tile.lowering.emit.rings import initialise_barriers
from tile.lowering.emit.teams import start_teams
from tile.lowering.emit.threads import Threads
from tile.lowering.emit.wgmma import start_turns
from tile.lowering.emit.words import Word, special_register, uniform
from tile.lowering.emit.writer import Typed
from tile.lowering.ops.products import Product
from tile.lowering.schedule.roles import Role
from tile.lowering.target import WARP, Feature, Target
from tile.ops.assembly import InlinePtx
from tile.ops.debug import Assert, Print
from tile.ops.memory import Atomic
from tile.ops.scattering import ScatterInto

# After a loop of atomics that they leave one by one, lanes may never meet again. Code that is not
# ours may have one.
_MAY_PART_LANES = Atomic, ScatterInto, InlinePtx, Print, Assert


def emit_kernel(module: Module, target: Target) -> tuple[int, int]:
    """Write the body into `module`. Give its bytes of shared memory, and those that are scratch."""
    writer, roles, rings = module.writer, module.plan.roles, module.plan.rings
    module.locate(next((op.loc for op in roles[0].function.body.walk() if op.loc), None))
    shared = SharedMemory(writer, module.plan, target)
    mask = (1 << (module.plan.threads - 1).bit_length()) - 1
    with writer.at(writer.entry, writer.known):
        thread = special_register(writer, "tid.x") & mask  # so that LLVM knows its range
        team, _ = _team_and_warp(roles[0], thread >> 5)  # for addresses that every role uses
    lane, warp = thread & (WARP - 1), thread >> 5
    if rings:
        warp = uniform(warp, target) & 31
    block = Threads(
        shared, target, lane, warp, module.plan.threads // WARP, barrier_id=0, stays_converged=True
    )
    prefetches, known = writer.placeholder(), writer.known.copy()
    if not all(ring.is_lockstep for ring in rings):
        initialise_barriers(block, module.plan)
        if target.has(Feature.TMA):
            writer.ptx("fence.mbarrier_init.release.cluster;")
        if module.plan.neighbours:
            meet_cluster(block)
        else:
            block.barrier()

    threads = [
        Threads(
            shared,
            target,
            lane,
            warp,
            role.warps,
            barrier_id=1 + sum(x.teams for x in roles[:i]),
            stays_converged=_stays_converged(role, is_alone=len(roles) == 1),
        )
        for i, role in enumerate(roles)
    ]

    def emit_from(i: int) -> None:
        if i == 1 and roles[i].registers:  # one instruction for the warpgroup that the rest share
            writer.ptx(f"setmaxnreg.dec.sync.aligned.u32 {roles[i].registers};")
        if i == len(roles) - 1:
            _emit_role(module, roles[i], threads[i], warp)
            return
        is_own = warp < roles[i + 1].first_warp
        writer.branch(
            is_own, lambda: _emit_role(module, roles[i], threads[i], warp), lambda: emit_from(i + 1)
        )

    emit_from(0)
    with writer.at(prefetches, known):
        for name in module.tensor_maps():
            is_leader = writer.all_of(block.is_elected, block.warp.equals(0))
            writer.ptx("prefetch.tensormap [$0];", Typed("ptr", name), when=is_leader)

    size = shared.allocate([each.trace for each in threads], SHARED_BASE, team)
    for each in threads:
        if each.place_barriers():
            text = "warpgroups do not take turns at the tensor cores: they must meet during a turn"
            module.notes.add(None, text)
        report_trace(each, module.notes)
    return size, shared.scratch_bytes


def _stays_converged(role: Role, is_alone: bool) -> bool:
    """Whether that is sure, and matters: in a role that only copies, or among products that do."""
    if not is_alone:
        return role.first_warp > 0 and role.warps == 1
    ops = list(role.function.body.walk())
    multiplies = any(isinstance(op, Product) for op in ops)
    return multiplies and not any(isinstance(op, _MAY_PART_LANES) for op in ops)


def _team_and_warp(role: Role, warp: Word) -> tuple[Word, Word]:
    """The team that one of the block's warps is in, and its number there."""
    own = warp - role.first_warp if role.warps * role.teams > 1 else warp.like(0)
    return (own // role.warps, own % role.warps) if role.teams > 1 else (warp.like(0), own)


def _emit_role(module: Module, role: Role, threads: Threads, warp: Word) -> None:
    writer = module.writer
    if role.registers and not role.first_warp:
        writer.ptx(f"setmaxnreg.inc.sync.aligned.u32 {role.registers};")
    threads.team, threads.warp = _team_and_warp(role, warp)

    def run() -> None:
        context = Context(role, threads, module)
        bind_parameters(context)
        start_turns(context)
        start_teams(context)
        if threads.target.has(Feature.EARLY_LAUNCH):
            writer.ptx("griddepcontrol.wait;")
        borrow_counter(context)
        with keeping_bins(context):
            context.run(role.function.body)
        for instruction in context.at_exit:
            writer.ptx(instruction)
        if module.plan.blocks_in_cluster > 1 and not role.first_warp:
            meet_cluster(threads)  # the others may still be using this block's shared memory

    if role.idle_warps:
        writer.branch(warp < role.first_warp + role.warps, run)
    else:
        run()
