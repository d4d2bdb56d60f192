"""Sums, extremes and custom combinations along the axes of a tile."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tile.dtypes import DType, Kind, bool_, float32, int32
from tile.enums import RoundingMode
from tile.errors import TileSyntaxError, TileTypeError, TooManyArgumentsError
from tile.ir.builder import append, emit, new_region
from tile.ir.core import Op, Region, Value, Values
from tile.ir.rewrite import clone_region, rewrite
from tile.ir.types import TileType
from tile.library.builtin import builtin, call
from tile.library.constants import const_axes, const_axis, const_bool, describe
from tile.library.constructors import zeros
from tile.library.elementwise.arithmetic import extremum_name, positive
from tile.library.elementwise.comparisons import where
from tile.library.elementwise.defining import Mode, float_options, require
from tile.library.indexing import positions
from tile.library.promotion import Number, Operand, as_tile, as_value, convert, fit, shape_of
from tile.library.values import Tile
from tile.ops.control import If
from tile.ops.memory import Access
from tile.ops.pointwise import FUNCTIONS, Elementwise, Pointwise, cast
from tile.ops.provisional import is_settling
from tile.ops.reductions import Reduce, Scan
from tile.ops.rounding import DIRECTED, is_narrow
from tile.ops.views import broadcast_together

Axes = int | tuple[int, ...] | None


def identity_of(primitive: str, dtype: DType, mode: RoundingMode | None) -> Number:
    """The value that a primitive can take in without effect."""
    if dtype.kind is Kind.FLOAT:
        zero = 0.0 if mode is RoundingMode.RM else -0.0
        infinities = {"maximum_or_nan": -math.inf, "minimum_or_nan": math.inf}
        return {"add": zero, "mul": 1.0, **infinities}.get(primitive, math.nan)
    values = dtype.integers
    limits = {"maximum": values[0], "minimum": values[-1], "bitwise_and": values[-1]}
    return {"mul": 1, **limits}.get(primitive, 0)


class _Accumulation:
    """A tile on its way through a built-in reduction or scan. Narrow floats go in float32."""

    def __init__(
        self,
        name: str,
        primitive: str,
        x: Tile,
        rounding_mode: Mode = None,
        flush_to_zero: bool = False,
    ) -> None:
        self.function, self.dtype = FUNCTIONS[primitive], x.dtype
        require(self.function, x.dtype, name)
        mode, self.flush = float_options(self.function, x.dtype, rounding_mode, flush_to_zero)
        self.mode = mode if mode in DIRECTED else None
        self.value = cast(x.value, float32) if is_narrow(x.dtype) else x.value

    def _parts(self) -> tuple[Values, Values, Region]:
        dtype = self.value.dtype
        identity = convert(identity_of(self.function.name, dtype, self.mode), dtype)
        with new_region(TileType(dtype), TileType(dtype)) as combine:
            step = Elementwise(self.function, combine.arguments, self.mode, self.flush)
            combine.yields = (emit(step),)
        return (self.value,), (identity,), combine

    def _result(self) -> Tile:
        return Tile(cast(self.value, self.dtype, self.mode))

    def reduce(self, axis: Axes, keepdims: bool) -> Tile:
        axes = sorted(const_axes(axis, len(self.value.shape)))
        for each in reversed(axes):  # rows lie within warps, so they shrink most cheaply
            if self.value.shape[each] > 1:
                self.value = emit(Reduce(*self._parts(), each, commutes=True, is_builtin=True))
        return _dropping(self._result(), axes, keepdims)

    def scan(self, axis: int, reverse: bool) -> Tile:
        axis = const_axis(axis, len(self.value.shape))
        reverse = const_bool(reverse, "reverse")
        self.value = emit(Scan(*self._parts(), axis, reverse, is_builtin=True))
        return self._result()


def _dropping(x: Tile, axes: Sequence[int], keepdims: bool) -> Tile:
    if const_bool(keepdims, "keepdims"):
        return x
    return x.reshape(tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes))


def _numeric(x: Operand) -> Tile:
    return positive(as_tile(x))


@builtin
def sum(
    x: Operand,
    /,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    rounding_mode: Mode = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The sum along some axes, by default all. It has the dtype of `x`; bools give int32.

    An integer sum that meets a wider dtype is computed in that, and so has not wrapped.
    """
    adding = _Accumulation("sum", "add", _numeric(x), rounding_mode, flush_to_zero)
    return adding.reduce(axis, keepdims)


@builtin
def prod(
    x: Operand,
    /,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    rounding_mode: Mode = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The product along some axes, by default all. Its dtype is as for `sum`."""
    multiplying = _Accumulation("prod", "mul", _numeric(x), rounding_mode, flush_to_zero)
    return multiplying.reduce(axis, keepdims)


@builtin
def mean(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """The average along some axes, by default all. Integers and bools give float32."""
    x = _numeric(x)
    require(FUNCTIONS["add"], x.dtype, "mean")
    dtype = x.dtype if x.dtype.kind is Kind.FLOAT else float32
    total = sum(Tile(fit(x, float32 if is_narrow(dtype) else dtype)), axis, keepdims=keepdims)
    return Tile(convert(total / (x.size // total.size), dtype))


@builtin
def max(
    x: Operand,
    /,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    flush_to_zero: bool = False,
    propagate_nan: bool = False,
) -> Tile:
    """The greatest element along some axes. NaNs are skipped, unless `propagate_nan`."""
    primitive = extremum_name("maximum", propagate_nan, x)
    return _Accumulation("max", primitive, _numeric(x), None, flush_to_zero).reduce(axis, keepdims)


@builtin
def min(
    x: Operand,
    /,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    flush_to_zero: bool = False,
    propagate_nan: bool = False,
) -> Tile:
    """The least element along some axes. NaNs are skipped, unless `propagate_nan`."""
    primitive = extremum_name("minimum", propagate_nan, x)
    return _Accumulation("min", primitive, _numeric(x), None, flush_to_zero).reduce(axis, keepdims)


@builtin
def any(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """Whether some element along the axes is true or nonzero."""
    return _Accumulation("any", "bitwise_or", Tile(convert(x, bool_))).reduce(axis, keepdims)


@builtin
def all(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """Whether every element along the axes is true or nonzero."""
    return _Accumulation("all", "bitwise_and", Tile(convert(x, bool_))).reduce(axis, keepdims)


def _first_place(x: Tile, best: Tile, axis: int | None, keepdims: bool) -> Tile:
    """Where `x` first equals `best`, counting along one axis or in row-major order."""
    place = zeros((), int32)
    for each in range(x.ndim) if axis is None else [const_axis(axis, x.ndim)]:
        place = place * x.shape[each] + positions(x.shape[each], each, x.ndim)
    matches = x == best
    if x.dtype.kind is Kind.FLOAT:
        matches |= (x != x) & (best != best)
    return min(where(matches, place, x.size), axis, keepdims=keepdims)


@builtin
def argmax(
    x: Operand, /, axis: int | None = None, *, keepdims: bool = False, propagate_nan: bool = False
) -> Tile:
    """The int32 position of the first greatest element, along an axis or in the flat tile."""
    best = max(x, axis, keepdims=True, propagate_nan=propagate_nan)
    return _first_place(as_tile(x), best, axis, keepdims)


@builtin
def argmin(
    x: Operand, /, axis: int | None = None, *, keepdims: bool = False, propagate_nan: bool = False
) -> Tile:
    """The int32 position of the first least element, along an axis or in the flat tile."""
    best = min(x, axis, keepdims=True, propagate_nan=propagate_nan)
    return _first_place(as_tile(x), best, axis, keepdims)


@builtin
def cumsum(
    x: Operand,
    /,
    axis: int = 0,
    *,
    reverse: bool = False,
    rounding_mode: Mode = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The running sum along an axis, from its start or, with `reverse`, from its end."""
    adding = _Accumulation("cumsum", "add", _numeric(x), rounding_mode, flush_to_zero)
    return adding.scan(axis, reverse)


@builtin
def cumprod(
    x: Operand,
    /,
    axis: int = 0,
    *,
    reverse: bool = False,
    rounding_mode: Mode = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The running product along an axis, from its start or, with `reverse`, from its end."""
    multiplying = _Accumulation("cumprod", "mul", _numeric(x), rounding_mode, flush_to_zero)
    return multiplying.scan(axis, reverse)


def _as_tuple(x: Any) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) else (x,)


def _one_each(items: Any, tiles: Values, what: str) -> list[tuple[Any, DType]]:
    """Pair the scalars in `items` with the dtypes of the tiles that they belong to."""
    scalars = _as_tuple(items)
    if len(scalars) != len(tiles):
        raise TileTypeError(f"{what} must be {len(tiles)} scalar(s), not {describe(items)}")
    for scalar in scalars:
        if shape_of(scalar):
            raise TileTypeError(f"{what} must be a scalar, not {describe(scalar)}")
    return [(scalar, tile.dtype) for scalar, tile in zip(scalars, tiles, strict=True)]


def _custom_parts(x: Any, func: Callable[..., Any], identity: Any) -> tuple[Values, Values, Region]:
    tiles = broadcast_together(*map(as_value, _as_tuple(x)))
    if not tiles:
        raise TileTypeError("there must be at least one tile to combine")
    identities = tuple(convert(*each) for each in _one_each(identity, tiles, "identity"))
    with new_region(*(TileType(tile.dtype) for tile in tiles * 2)) as combine:
        try:
            results = call(func, *map(Tile, combine.arguments))
        except TooManyArgumentsError as error:
            if len(tiles) > 1:
                error.hint = f"`func` takes {len(tiles)} earlier scalars, then as many later ones."
            raise
        what = "the result of func"
        combine.yields = tuple(fit(*each, what) for each in _one_each(results, tiles, what))
    _keep_pointwise(combine)
    return tiles, identities, combine


def flatten_branches(region: Region) -> None:
    """Compute both arms of each branch, and choose. The fold refuses any with an effect."""

    def flatten(op: Op) -> Values | None:
        if not isinstance(op, If) or {type(x.type) for x in op.results} - {TileType}:
            return None
        for inner in (*op.then.ops, *op.otherwise.ops):
            append(inner)
        pairs = zip(op.then.yields, op.otherwise.yields, strict=True)
        return tuple(where(Tile(op.condition), Tile(x), Tile(y)).value for x, y in pairs)

    rewrite(region, flatten)


def _keep_pointwise(combine: Region) -> None:
    """Move out what does not depend on the arguments, and refuse all but scalar arithmetic."""
    varying: set[Value] = set(combine.arguments)
    flatten_branches(combine)
    ops, combine.ops = combine.ops, []
    for op in ops:
        varies = not varying.isdisjoint(op.operands)
        is_scalar_arithmetic = isinstance(op, Pointwise) and op.result.is_scalar
        if op.regions or op.must_stay() or isinstance(op, Access) or varies > is_scalar_arithmetic:
            raise TileSyntaxError(
                "the function of a reduction or scan can only compute with scalars",
                op.loc,
                hint="It cannot loop at run time, print, assert, access memory or reduce.",
            )
        if varies:
            varying.update(op.results)
            combine.ops.append(op)
        else:
            append(op)


def _commutes(combine: Region) -> bool:
    steps = [op for op in combine.ops if not is_settling(op)]
    results = tuple(x.op.operands[0] if x.op and is_settling(x.op) else x for x in combine.yields)
    match steps:
        case [Elementwise(function, inputs) as step] if results == step.results:
            return function.commutes and set(inputs) == set(combine.arguments)
    return False


@builtin
def reduce(
    x: Any, /, axis: Axes, func: Callable[..., Any], identity: Any, *, keepdims: bool = False
) -> Any:
    """Combine the elements along an axis with an associative function, which need not commute.

    `x` is a tile, or a tuple of N tiles. `func` takes N earlier scalars and then N later ones,
    and returns N. `identity` holds the N scalars that `func` can take in without effect.
    Several axes, or with None all, are taken in row-major order.
    """
    tiles, identities, combine = _custom_parts(x, func, identity)
    axes, commutes = sorted(const_axes(axis, len(tiles[0].shape))), _commutes(combine)
    for each in reversed(axes):
        step = combine if each == axes[0] else clone_region(combine, {})
        tiles = append(Reduce(tiles, identities, step, each, commutes)).results
    results = tuple(_dropping(Tile(result), axes, keepdims) for result in tiles)
    return results if isinstance(x, tuple) else results[0]


@builtin
def scan(
    x: Any, /, axis: int, func: Callable[..., Any], identity: Any, *, reverse: bool = False
) -> Any:
    """The running form of `reduce`. With `reverse`, the far end counts as the earlier one."""
    tiles, identities, combine = _custom_parts(x, func, identity)
    axis = const_axis(axis, len(tiles[0].shape))
    op = append(Scan(tiles, identities, combine, axis, const_bool(reverse, "reverse")))
    results = tuple(map(Tile, op.results))
    return results if isinstance(x, tuple) else results[0]
