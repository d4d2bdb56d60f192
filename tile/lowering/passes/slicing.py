"""Computes a tile piece by piece, by cutting everything that it is made of.

A piece is chosen by fixing some digits of the index: the topmost of their axes. Views rename
those digits, a broadcast drops them, and a load moves its corner. What cannot be cut is computed
whole, and a `Piece` is taken from it.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tile.dtypes import int32, int64
from tile.ir.builder import emit
from tile.ir.core import Op, Region, Value, Values
from tile.ir.rewrite import applied_to
from tile.ir.types import Shape, TileType
from tile.lowering.layouts.digits import Digit, Digits, axis_digits, span
from tile.lowering.layouts.views import operand_digits
from tile.lowering.ops.pieces import Piece
from tile.ops.creation import Iota, literal
from tile.ops.matmul import Mma
from tile.ops.memory import Gather, Load
from tile.ops.pointwise import Pointwise, apply
from tile.ops.views import Broadcast, Permute, View

Cut = tuple[tuple[Digit, int], ...]  # the value of each fixed digit


def cuts(digits: Digits) -> Iterator[Cut]:
    """Every piece. The first digit runs slowest."""
    for values in itertools.product(*(range(digit.radix) for digit in digits)):
        yield tuple(zip(digits, values, strict=True))


def are_topmost(digits: Sequence[Digit], shape: Shape) -> bool:
    counts = Counter(digit.axis for digit in digits)
    return all(set(axis_digits(shape, axis)[-n:]) <= set(digits) for axis, n in counts.items())


def piece_shape(shape: Shape, cut: Cut) -> Shape:
    return tuple(n // span(d for d, _ in cut if d.axis == axis) for axis, n in enumerate(shape))


def piece_corner(shape: Shape, cut: Cut) -> tuple[int, ...]:
    return tuple(sum(d.step * n for d, n in cut if d.axis == axis) for axis in range(len(shape)))


def shifted(offsets: Values, corner: Sequence[int]) -> Values:
    pairs = zip(offsets, corner, strict=True)
    return tuple(apply("add", at, literal(n, int64)) if n else at for at, n in pairs)


def exclusive_makers(
    region: Region,
    user: Op,
    tiles: Sequence[Value],
    uses: Counter[Value],
    takes_products: bool = False,
) -> set[Op]:
    """The ops that make `tiles` for `user` alone, and that could run at its place."""
    needs, found, may_read = Counter(tiles), set[Op](), True
    for op in reversed(region.ops[: region.ops.index(user)]):
        may_read &= not any(inner.must_stay() for inner in op.walk())
        can_be_cut = (
            isinstance(op, Pointwise | View)
            or (may_read and isinstance(op, Load | Gather))
            or (takes_products and isinstance(op, Mma))
        )
        if can_be_cut and op.result.shape and needs[op.result] == uses[op.result] > 0:
            found.add(op)
            needs.update(op.operands)
    return found


class Slicer:
    """Emits pieces. Only the ops that `may_cut` allows are cut, and views, which cost nothing."""

    def __init__(self, may_cut: Callable[[Op], bool]) -> None:
        self._may_cut = may_cut
        self._pieces: dict[tuple[Value, Cut], Value] = {}

    def piece(self, tile: Value, cut: Cut) -> Value:
        pending = [(tile, cut)]
        while pending:  # not by recursion: a chain of ops may be long
            value, own = pending[-1]
            parts = self._operand_cuts(value, own)
            if missing := [x for x in parts or () if x[1] and x not in self._pieces]:
                pending += reversed(missing)
            elif pending.pop() not in self._pieces:
                operands = None if parts is None else [self._pieces.get(x, x[0]) for x in parts]
                self._pieces[value, own] = self._emit(value, own, operands)
        return self._pieces[tile, cut]

    def _operand_cuts(self, tile: Value, cut: Cut) -> list[tuple[Value, Cut]] | None:
        op = tile.op
        if isinstance(op, View) and (renaming := operand_digits(op)) is not None:
            inner = tuple((renaming[digit], n) for digit, n in cut if digit in renaming)
            return [(op.x, inner)] if are_topmost([d for d, _ in inner], op.x.shape) else None
        if op is None or not self._may_cut(op):
            return None
        if isinstance(op, Pointwise | Gather):
            return [(x, cut if isinstance(x.type, TileType) else ()) for x in op.operands]
        if isinstance(op, Mma) and len(tile.shape) == 2:
            rows, columns = (tuple(x for x in cut if x[0].axis == axis) for axis in range(2))
            return [(op.a, rows), (op.b, columns), (op.acc, cut)]
        return [] if isinstance(op, Load | Iota) else None

    def _emit(self, tile: Value, cut: Cut, operands: list[Value] | None) -> Value:
        op, shape, corner = tile.op, piece_shape(tile.shape, cut), piece_corner(tile.shape, cut)
        if op is None or operands is None:
            return emit(Piece(tile, corner, shape))
        if isinstance(op, Iota):
            first = emit(Broadcast(literal(corner[0], int32), shape))
            return apply("add", emit(Iota(*shape)), first)
        twin: Op
        if isinstance(op, Load):
            twin = replace(op, offsets=shifted(op.offsets, corner), shape=shape)
        elif isinstance(op, View) and not isinstance(op, Permute):
            twin = replace(op, x=operands[0], shape=shape)  # type: ignore[type-var]
        else:
            twin = applied_to(op, operands)
        twin.loc = op.loc
        return emit(twin)
