"""What a kernel checks, and what it promises."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from tile.dtypes import Kind, bool_
from tile.errors import TileTypeError
from tile.ir.builder import append, cursor, emit
from tile.ir.core import Op
from tile.ir.types import Shape
from tile.library import folds
from tile.library.aggregates import leaves
from tile.library.builtin import builtin, call
from tile.library.constants import const_int, const_string, describe
from tile.library.promotion import as_tile, constant_of, dtype_of, shape_of
from tile.library.values import Tile
from tile.ops.debug import Assert, AssumeDivisible
from tile.ops.matmul import Mma
from tile.ops.reductions import Fold
from tile.ops.scattering import ScatterInto
from tile.ops.views import Permute, Reshape, Take

IntegerT = TypeVar("IntegerT", Tile, int)


@builtin
def assert_(cond: Tile | bool, /, message: str | None = None) -> None:
    """Stop the launch unless every element of a bool tile is true. So does Python's `assert`."""
    if dtype_of(cond) is not bool_:
        raise TileTypeError(f"the condition must have dtype bool_, but is {describe(cond)}")
    text = "" if message is None else const_string(message, "the message")
    if constant_of(cond) is not True:
        append(Assert(all_true(as_tile(cond)).value, text))


def all_true(tile: Tile) -> Tile:
    return folds.all(tile) if tile.shape else tile


@builtin
def assume_divisible_by(x: IntegerT, divisor: int) -> IntegerT:
    """The integer scalar `x`, with a promise that `divisor` divides it, for wider accesses."""
    if shape_of(x) or dtype_of(x).kind not in Kind.INTEGER:
        raise TileTypeError(f"expected an integer scalar, not {describe(x)}")
    divisor = const_int(divisor, "the divisor")
    if divisor < 1:
        raise TileTypeError(f"the divisor must be positive, not {divisor}")
    number = constant_of(x)
    if number is not None and number % divisor:
        raise TileTypeError(f"{describe(x)} is not divisible by {divisor}")
    if isinstance(x, Tile) and number is None:
        return Tile(emit(AssumeDivisible(x.value, divisor)))
    return x


@builtin
def ensure_elementwise(function: Callable[..., Any], x: Tile, /, *others: Any) -> Any:
    """`function(x, *others)`, which may not reduce, scan, reorder or `mma` a tile like `x`.

    It is for kernels that take a function and choose the shape of its tiles themselves.
    """
    ops = cursor().ops
    start, result = len(ops), call(function, x, *others)
    refuse_mixing(leading_to(result, ops[start:]), shape_of(x))
    return result


def refuse_mixing(ops: Iterable[Op], shape: Shape) -> None:
    for op in ops:
        if _mixes(op, shape):
            raise TileTypeError(
                "this function must be elementwise, but here it combines or moves the elements "
                "of a tile, so its result would depend on how the array is cut into tiles",
                op.loc,
                hint="Do that in a kernel of its own.",
            )


def leading_to(result: Any, ops: list[Op]) -> Iterator[Op]:
    """Which leaves out what is only asserted or printed."""
    needed = {each.value for each in leaves(result) if isinstance(each, Tile)}
    for outer in reversed(ops):
        if needed.intersection(outer.results):
            for op in outer.walk():
                needed.update(op.operands, *(region.yields for region in op.regions))
                yield op


def _mixes(op: Op, shape: Shape) -> bool:
    if not isinstance(op, Fold | Mma | Permute | Take | ScatterInto):
        return False
    source = op.operands[0]
    while source.shape != shape and isinstance(source.op, Reshape):
        source = source.op.x
    return source.shape == shape
