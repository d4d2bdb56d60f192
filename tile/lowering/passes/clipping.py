"""Zeroes the end of an operand by not loading it, so that it need not pass through registers.

where(64 * j + arange(64)[:, None] < n, load(v, (j, 0)), 0)   ->   load(slice(v, 0, n), (j, 0))
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tile.dtypes import int32, int64
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import applied_to, rewrite
from tile.ir.uses import use_counts
from tile.lowering.analysis.dependence import operand_sources, viewed
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import is_zero
from tile.lowering.analysis.registers import is_matrix
from tile.lowering.layouts.digits import axis_digits
from tile.lowering.layouts.views import operand_digits
from tile.lowering.notes import Notes, Obstacle
from tile.lowering.ops.pieces import Join
from tile.lowering.passes.affine import Affine
from tile.lowering.passes.bounds import Bound, emit_bounds
from tile.lowering.passes.building import is_call
from tile.lowering.program import VECTOR_BYTES
from tile.ops.arrays import SliceArray
from tile.ops.creation import literal
from tile.ops.memory import Load
from tile.ops.pointwise import apply
from tile.ops.views import Permute, Reshape
from tile.passes.dead_code import remove_dead_code

_NO_BOUND = Obstacle(
    "the mask does more than cut off the end of an axis",
    "A mask such as `positions < n` costs nothing. To cut off the start, begin the load there.",
)


def clip_operands(function: Function, facts: Facts, notes: Notes) -> None:
    feeding = operand_sources(function)
    masking = {op for op in feeding if len(op.results) == 1 and is_call(op.result, "where")}
    uses = use_counts(function.body)
    clipper = _Clipper(facts, uses)

    def clip(op: Op) -> Sequence[Value] | None:
        if op not in masking or not is_zero(op.operands[2]):
            return None
        mask, tile, _ = op.operands
        axes = range(len(tile.shape))
        positions = [Affine(int32, (), tuple(int(a == axis) for a in axes)) for axis in axes]
        bounds = emit_bounds(mask, positions, False, facts)
        obstacle: Obstacle | None = _NO_BOUND
        if bounds and all(bound.is_upper for bound in bounds):
            steps = _steps(mask, facts)
            obstacle = _first(clipper.obstacle(tile, x.axis, steps[x.axis]) for x in bounds)
            if obstacle is None:
                uses[clipped := clipper.clipped(tile, bounds)] = uses[op.result]
                return [clipped]
        if obstacle and isinstance(viewed(tile).op, Load | Join) and is_matrix(viewed(tile)):
            notes.decline(op, "an operand is masked in registers", obstacle)
        return None

    if masking:
        rewrite(function.body, clip)
        remove_dead_code(function)


def _first(obstacles: Iterable[Obstacle | None]) -> Obstacle | None:
    return next(filter(None, obstacles), None)


def _steps(mask: Value, facts: Facts) -> list[int]:
    """Along each axis, the mask changes only at multiples of so many elements."""
    return [run.equal for run in facts[mask].runs]


def _source_axis(view: Permute | Reshape, axis: int) -> int | None:
    """The axis of a view's operand that is all of this one."""
    renaming, digits = operand_digits(view), axis_digits(view.result.shape, axis)
    if renaming is None or not digits:
        return None
    source = renaming[digits[0]].axis
    return source if tuple(map(renaming.get, digits)) == axis_digits(view.x.shape, source) else None


class _Clipper:
    def __init__(self, facts: Facts, uses: Counter[Value]) -> None:
        self._facts, self._uses = facts, uses
        self._unclipped: dict[Value, Value] = {}  # for the slices made here, which have no facts

    def obstacle(self, tile: Value, axis: int, step: int) -> Obstacle | None:
        if self._uses[tile] > 1:
            return Obstacle("the tile is also used without it", "Use the masked tile everywhere.")
        match tile.op:
            case Permute() | Reshape() as view if (source := _source_axis(view, axis)) is not None:
                return self.obstacle(view.x, source, step)
            case Join(pieces):
                return _first(self.obstacle(piece, axis, step) for piece in pieces)
            case Load() as load:
                return self._load_obstacle(load, axis, step)
        return Obstacle("its axis is not one of the load's", "Mask the tile before reshaping it.")

    def _load_obstacle(self, load: Load, axis: int, step: int) -> Obstacle | None:
        facts, array = self._facts, self._unclipped.get(load.array, load.array)
        if not is_zero(load.padding):
            return Obstacle("the load's padding is not zero", "Pad with zero.")
        if load.must_stay() or facts.groups(array) & facts.written:
            cure = "Write the results to another array."
            return Obstacle("its array is written, or the load has a memory order", cure)
        cuts_rows = facts.array(array).contiguous_axis == axis
        if cuts_rows and step * load.result.dtype.itemsize < VECTOR_BYTES:
            cure = "Make the bound a multiple of 16 bytes."
            return Obstacle("the bound may fall inside 16 bytes of a row", cure)
        return None

    def clipped(self, tile: Value, bounds: Sequence[Bound]) -> Value:
        """The tile with zeros from each bound on."""
        op = tile.op
        if isinstance(op, Permute | Reshape):
            inner = [bound._replace(axis=_source_axis(op, bound.axis) or 0) for bound in bounds]
            return emit(applied_to(op, [self.clipped(op.x, inner)]))
        if isinstance(op, Join):
            pieces = (
                self.clipped(piece, [_from(corner[bound.axis], bound) for bound in bounds])
                for piece, corner in zip(op.pieces, op.corners(), strict=True)
            )
            return emit(Join(tuple(pieces), op.axis))
        assert isinstance(op, Load)
        array = op.array
        for axis, limit, _ in bounds:
            stop = apply("add", op.offsets[axis], limit)
            array = emit(SliceArray(array, literal(0, int64), stop, axis))
        self._unclipped[array] = self._unclipped.get(op.array, op.array)
        load = replace(op, array=array, check_bounds=True)
        load.loc = op.loc
        return emit(load)


def _from(start: int, bound: Bound) -> Bound:
    return bound._replace(limit=apply("sub", bound.limit, literal(start, int64)))
