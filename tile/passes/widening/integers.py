"""Sums and sizes have their true values where they meet a wider dtype.

A *count* is the sum or product of a tile, an array's extent or stride, or arithmetic on one. In a
kernel with an array that int32 cannot number, so is whatever says where a block is in it. There a
count has its true value in comparisons, divisions and the bounds of loops too, and one of 8 or 16
bits has in any kernel.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator

from tile.dtypes import DType, Kind, bool_, int8, int16, int32, int64, uint8, uint16, uint32
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ops.arrays import Extent
from tile.ops.control import BlockCount, BlockId, Control, For, Loop
from tile.ops.creation import Iota, Literal
from tile.ops.debug import AssumeDivisible, Print
from tile.ops.pointwise import Cast, Elementwise
from tile.ops.provisional import Position, ProvisionalCast, PythonInt, is_short, totals
from tile.ops.reductions import Fold
from tile.ops.views import Take, View
from tile.passes.identities import uniform_literal
from tile.passes.widening.twins import Edges, Twins, reached, reversed_edges, sources_of

_SCALING = {"mul", "bitwise_lshift"}
_GROWING = {*_SCALING, "add", "sub", "negative"}
# The low bits of these results depend only on the low bits of the operands.
_MODULAR = {*_GROWING, "where", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"}
_REDUCING = {"floordiv", "cdiv", "mod", "bitwise_rshift", "minimum", "maximum", "abs"}


def widen_integers(function: Function, has_large_arrays: bool) -> bool:
    """Say whether anything changed."""
    first = _widen(function, [int8, uint8, int16, uint16], int32)
    exact = first.served if first else ()  # int32 may be too narrow for these as well
    second = _widen(function, [int32, uint32], int64, has_large_arrays, exact)
    return bool(first or second)


def _widen(
    function: Function,
    narrow: list[DType],
    wide: DType,
    is_large: bool = False,
    exact: Collection[Op | None] = (),
) -> Twins | None:
    ops = list(function.body.walk())
    origins = [value for op in ops for value in _counts(op, is_large)]
    if is_large:
        origins += function.parameters
    elif not any(value.dtype in narrow for value in origins):
        return None
    sources = sources_of(function, narrow, _has_twin)
    loops = [op for op in ops if isinstance(op, For) and is_large and op.index.dtype is int32]
    sources |= {loop.index: list(loop.steering()) for loop in loops}
    counts, wrapping = _may_wrap(ops, origins, sources, is_large)
    if is_large:
        rewrite(function.body, lambda op: _print_in_full(op, wrapping))
        ops = list(function.body.walk())

    def takes_twins(op: Op) -> bool:
        is_exact = is_large or wide is int32 or op in exact
        if isinstance(op, Cast):
            is_wider = op.dtype.kind in Kind.ANY_FLOAT or op.dtype.bitwidth > op.x.dtype.bitwidth
            return is_wider or (op.dtype is bool_ and is_exact)
        if _name(op) in ("equal", "not_equal") and wide is int32:  # a stored checksum has wrapped
            return all(x in counts or uniform_literal(x) for x in op.operands)
        if isinstance(op, Elementwise) and op.function.is_test:
            return is_exact
        return is_exact and _name(op) in _REDUCING and op.result in wrapping

    takers = {op for op in ops if not wrapping.isdisjoint(op.operands) and takes_twins(op)}
    needs = [value for op in takers for value in (*op.operands, *op.results)]
    needs += [loop.index for loop in loops]
    if not (wanted := reached(needs, sources, wrapping.__contains__)):
        return None
    twins = Twins(narrow, wide, wanted, takers)
    twins.add_to(function.body)
    return twins


def _name(op: Op | None) -> str:
    return op.function.name if isinstance(op, Elementwise) else ""


def _has_twin(op: Op) -> bool:
    moves = isinstance(op, View | Take | AssumeDivisible | PythonInt)
    return moves or _name(op) in _MODULAR | _REDUCING


def _counts(op: Op, is_large: bool) -> Iterator[Value]:
    yield from totals(op)
    if isinstance(op, Extent):
        yield from op.results
    elif is_large and isinstance(op, BlockId | BlockCount | Iota):
        yield op.result
    elif is_large and isinstance(op, Loop):
        pairs = zip(op.carried, op.initial, strict=True)
        yield from (carried for carried, initial in pairs if isinstance(initial.op, Literal))
        yield from [op.index] if isinstance(op, For) else []


def _may_wrap(
    ops: list[Op], origins: list[Value], sources: Edges, is_large: bool
) -> tuple[set[Value], set[Value]]:
    """The counts, and those of them that may differ from their true values."""
    users = reversed_edges(sources)

    def counts_from(starts: Iterable[Value]) -> set[Value]:
        return reached(starts, users, lambda x: _name(x.op) != "bitwise_xor")  # that makes a hash

    counts = counts_from(origins)
    counts |= reached((op.x for op in ops if isinstance(op, Position)), sources, _is_modular)
    # The extent of an ordinary array leaves room for what is added to it.
    sums = (x for x in origins if isinstance(x.op, Fold | PythonInt))
    unbounded = counts if is_large else counts_from(sums)
    growing = (
        value
        for value in counts & (sources.keys() - _fitting(ops))
        if _name(value.op) in (_GROWING if value in unbounded else _SCALING)
        or isinstance(value.op, ProvisionalCast)
    )
    return counts, reached(growing, users, counts.__contains__)


def _is_modular(value: Value) -> bool:
    moves = isinstance(value.op, View | Take | AssumeDivisible | Control | None)
    return moves or _name(value.op) in _MODULAR


def _fitting(ops: list[Op]) -> set[Value]:
    """The integers that surely fit their dtypes, such as the sum of a mask."""
    bounds: dict[Value, int] = {}  # on the true magnitudes of their elements

    def bound(value: Value) -> int:
        return bounds.get(value, 1 << value.dtype.bitwidth)

    def note(value: Value, largest: int) -> None:
        if value.dtype.kind in Kind.INTEGER and largest <= value.dtype.integers[-1]:
            bounds[value] = largest

    for op in ops:
        name = _name(op)
        if isinstance(op, Fold):
            for lane, tile in enumerate(op.tiles):
                for value in (op.results[lane], op.combine.yields[lane]):
                    if op.step(lane) == "add":
                        note(value, bound(tile) * tile.shape[op.axis])
        elif isinstance(op, Literal) and op.dtype.kind in Kind.INTEGER:
            note(op.result, abs(int(op.number)))
        elif isinstance(op, Cast) and op.x.dtype is bool_:
            note(op.result, 1)
        elif isinstance(op, Cast) and is_short(op.x.dtype) and not is_short(op.dtype):
            note(op.result, 1 << op.x.dtype.bitwidth)  # the first step has served any short sum
        elif isinstance(op, View | Take | PythonInt):
            note(op.result, bound(op.x))
        elif name == "where":
            note(op.result, max(map(bound, op.operands[1:])))
        elif name in ("add", "mul") or (name == "sub" and op.result.dtype.kind is Kind.SIGNED):
            note(op.result, (math.prod if name == "mul" else sum)(map(bound, op.operands)))
    return set(bounds)


def _print_in_full(op: Op, wrapping: set[Value]) -> None:
    if isinstance(op, Print):
        fields = [
            (emit(Cast(tile, int64)), f"{conversion[:-1]}ll{conversion[-1]}")
            if tile in wrapping
            else (tile, conversion)
            for tile, conversion in zip(op.tiles, op.conversions, strict=True)
        ]
        op.tiles, op.conversions = tuple(x for x, _ in fields), tuple(c for _, c in fields)
