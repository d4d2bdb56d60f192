"""Cross-entropy. The logits are read once for the loss, and once more for its gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import tile
from tile.kernels.arrays import (
    PLANS,
    Shape,
    describe,
    describe_if_given,
    dtype_of,
    host_values,
    lowest,
    order_like,
    require_floats,
    require_integers,
    wide_float,
)
from tile.kernels.summing import sum
from tile.kernels.tiling import along, coordinates, count_tiles, row_index, row_tiles

Layout = tile.ArrayLayout
LOG2_E = math.log2(math.e)
BLOCKS_AT_A_TIME = 4096  # whose sums are added


@dataclass(frozen=True)
class Classes:
    """A block's rows of logits. Its fields are constants."""

    shape: Shape  # of a tile
    axis: int
    dtype: tile.DType  # to compute in

    def index(self, x: Any, step: Any) -> Any:
        return row_index(x.shape, self.shape, (self.axis,), step)

    def without_axis(self, items: Any) -> Any:
        return *items[: self.axis], *items[self.axis + 1 :]

    def load_per_row(self, per_row: Any, x: Any, padding: Any = 0) -> Any:
        index, shape = self.without_axis(self.index(x, 0)), self.without_axis(self.shape)
        return tile.expand_dims(tile.load(per_row, index, shape, padding_value=padding), self.axis)

    def store_per_row(self, per_row: Any, x: Any, values: Any) -> None:
        index, shape = self.without_axis(self.index(x, 0)), self.without_axis(self.shape)
        tile.store(per_row, index, values.reshape(shape))

    def weights(self, weight: Any, x: Any, classes: Any) -> Any:
        """Zero for what is not a class."""
        if weight is None:
            return ((classes >= 0) & (classes < x.shape[self.axis])).astype(self.dtype)
        return tile.gather(weight, classes).astype(self.dtype)

    def targets(self, target: Any, x: Any, ignored: Any) -> tuple[Any, Any]:
        """Each row's class, and whether it counts."""
        labels = self.load_per_row(target, x).astype(tile.int64)
        index, shape = self.without_axis(self.index(x, 0)), self.without_axis(self.shape)
        is_real = tile.expand_dims(tile.in_bounds(target, index, shape), self.axis)
        return labels, is_real & (labels != ignored)


def _exp(x: Any) -> Any:
    return tile.exp(x) if x.dtype is tile.float64 else tile.exp2(x * LOG2_E, flush_to_zero=True)


@tile.kernel
def row_losses(
    x: Any,
    target: Any,
    weight: Any,
    out: Any,
    tops: Any,
    totals: Any,
    ignored: int,
    smoothing: Any,
    rows: tile.Constant[Classes],
    REDUCES: tile.Constant[bool],
) -> None:
    """With REDUCES, column `bid` of `out` takes the sums of the block's losses and weights."""
    if REDUCES:
        tile.grid_dependency_control_launch_dependents()
    axis, count = rows.axis, x.shape[rows.axis]
    labels, counts = rows.targets(target, x, ignored)
    top = tile.full(labels.shape, tile.static_eval(lowest(rows.dtype)), rows.dtype)
    total = spread = mass = tile.zeros(labels.shape, rows.dtype)
    for step in range(count_tiles(x.shape, rows.shape, (axis,))):
        piece = tile.load(x, rows.index(x, step), rows.shape, padding_value=-math.inf)
        piece = piece.astype(rows.dtype)
        new_top = tile.maximum(top, tile.max(piece, axis, keepdims=True))
        added = tile.sum(_exp(piece - new_top), axis, keepdims=True)
        if smoothing is not None:  # `spread` is the weighted sum of the distances below the top
            classes = along(rows.index(x, step), rows.shape, axis)
            shares = rows.weights(weight, x, classes)
            weighted = tile.where(classes < count, (new_top - piece) * shares, 0)
            spread += tile.where(mass == 0, 0, (new_top - top) * mass)
            spread, mass = spread + tile.sum(weighted, axis, keepdims=True), mass + tile.sum(shares)
        top, total = new_top, total * _exp(top - new_top) + added

    at = coordinates(rows.index(x, 0), rows.shape, axis, labels)
    chosen = tile.gather(x, at, padding_value=math.nan).astype(rows.dtype)  # NaN if it is no class
    weights, log_total = rows.weights(weight, x, labels), tile.log(total)
    losses = (top - chosen + log_total) * weights
    if smoothing is not None:
        losses = losses * (1 - smoothing) + (log_total * mass + spread) * (smoothing / count)
    losses = tile.where(counts, losses, 0)
    if tops is not None:  # in one log-sum-exp, a huge top would round the total away
        rows.store_per_row(tops, x, top)
        rows.store_per_row(totals, x, total)
    if REDUCES:
        tile.store(out, (0, tile.bid(0)), tile.sum(losses))
        tile.store(out, (1, tile.bid(0)), tile.sum(tile.where(counts, weights, 0)))
    else:
        rows.store_per_row(out, x, losses)


@tile.kernel
def reduce_losses(sums: Any, out: Any, divisor: Any, AVERAGES: tile.Constant[bool]) -> None:
    pieces = tile.zeros((2, BLOCKS_AT_A_TIME), sums.dtype)
    for step in range(tile.cdiv(sums.shape[1], BLOCKS_AT_A_TIME)):
        pieces += tile.load(sums, (0, step), pieces.shape)
    loss, weight = tile.sum(pieces[0]), tile.sum(pieces[1])
    tile.store(out, (), loss / weight if AVERAGES else loss)
    if divisor is not None:
        tile.store(divisor, (), weight)


@tile.kernel
def logit_gradients(
    x: Any,
    target: Any,
    weight: Any,
    mass: Any,
    tops: Any,
    totals: Any,
    pull: Any,
    divisor: Any,
    d_x: Any,
    ignored: int,
    smoothing: Any,
    rows: tile.Constant[Classes],
) -> None:
    """Grid axis 1 has the pieces of a row. `mass` is the sum of `weight`."""
    index, count = rows.index(x, tile.bid(1)), x.shape[rows.axis]
    classes = along(index, rows.shape, rows.axis)
    labels, counts = rows.targets(target, x, ignored)
    factor = rows.load_per_row(pull, x) if pull.ndim else tile.load(pull, (), ())
    if divisor is not None:
        factor /= tile.load(divisor, (), ())
    factor = tile.where((labels >= 0) & (labels < count), factor, math.nan)
    logits = tile.load(x, index, rows.shape).astype(rows.dtype)
    chances = _exp(logits - rows.load_per_row(tops, x)) * (1 / rows.load_per_row(totals, x))
    own = rows.weights(weight, x, labels) * factor
    found = (chances - (classes == labels.astype(tile.int32))) * own
    if smoothing is not None:
        total = count if weight is None else tile.load(mass, (), ())
        spread = chances * total - rows.weights(weight, x, classes)
        found = found * (1 - smoothing) + spread * (factor * (smoothing / count))
    tile.store(d_x, index, tile.where(counts, found, 0).astype(d_x.dtype))


def _checked(x: Layout, target: Layout, weight: Layout | None, reduction: str) -> int:
    """The axis of the classes."""
    require_floats(dtype_of(x), "cross_entropy")
    require_integers(target, "target")
    if not x.shape:
        raise ValueError("input must have an axis of classes")
    axis = min(len(x.shape) - 1, 1)
    if target.shape != (expected := (*x.shape[:axis], *x.shape[axis + 1 :])):
        raise ValueError(
            f"target has shape {target.shape}, but must be {expected}: input is {x.shape}, "
            f"with its classes along axis {axis}"
        )
    if weight:
        require_floats(dtype_of(weight), "weight")
        if weight.shape != (x.shape[axis],):
            raise ValueError(
                f"weight has shape {weight.shape}, but there are {x.shape[axis]} classes"
            )
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    return axis


def _described(input: Any, target: Any, weight: Any) -> tuple[Layout, Layout, Layout | None]:
    return describe(input, "input"), describe(target, "target"), describe_if_given(weight, "weight")


@lru_cache(maxsize=PLANS)
def _plan(x: Layout, *rest: Any) -> tuple[int, int, Classes]:
    axis = _checked(x, *rest)
    shape, blocks, pieces = row_tiles(x, (axis,))
    return blocks, pieces, Classes(shape, axis, wide_float(x.dtype))


def _results(
    input: Any, target: Any, weight: Any, reduction: str, saves: bool, *options: Any
) -> Any:
    """The loss, and for its gradient each row's top and total, and what a mean was divided by."""
    x, rows, weights = _described(input, target, weight)
    _checked(x, rows, weights, reduction)
    shapes = rows.shape if reduction == "none" else (), rows.shape, rows.shape, ()
    needs = True, saves, saves, saves and reduction == "mean"
    return tuple(
        tile.empty_like(input, shape, wide_float(x.dtype)) if is_needed else None
        for shape, is_needed in zip(shapes, needs, strict=True)
    )


@tile.opaque(_results)
def _losses(
    input: Any,
    target: Any,
    weight: Any,
    reduction: str,
    saves: bool,
    ignored: int,
    smoothing: float,
) -> Any:
    x, labels, _ = layouts = _described(input, target, weight)
    blocks, _, rows = _plan(*layouts, reduction)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must lie between 0 and 1, not {smoothing}")
    if labels.on_host:
        values, count = host_values(target), x.shape[rows.axis]
        for bad in values[(values != ignored) & ((values < 0) | (values >= count))][:1]:
            raise IndexError(f"target has the class {bad}, but there are {count} classes")
    out, *per_row, divisor = results = _results(input, target, weight, reduction, saves)
    options = ignored, float(smoothing) or None, rows
    if reduction == "none":
        row_losses[blocks](input, target, weight, out, *per_row, *options, False)
    else:
        with tile.scratch(input, (2, blocks), rows.dtype) as sums:
            row_losses[blocks](input, target, weight, sums, *per_row, *options, True)
            reduce_losses[1](sums, out, divisor, reduction == "mean")
    return results


def _empty_gradient(input: Any, *rest: Any) -> Any:
    layout = describe(input, "input")
    if len(layout.shape) > 2 and layout.strides[1] == layout.dtype.itemsize:  # a transposed view
        return tile.empty_like(input, order=(0, *range(2, len(layout.shape)), 1))
    return tile.empty_like(input, order=order_like(layout))


@tile.differentiable()
@tile.opaque(_empty_gradient)
def cross_entropy_backward(
    input: Any,
    target: Any,
    weight: Any,
    gradient: Any,
    ignored: int,
    smoothing: float,
    tops: Any,
    totals: Any,
    divisor: Any = None,
) -> Any:
    blocks, pieces, rows = _plan(*_described(input, target, weight), "none")
    mass = sum(weight, dtype=rows.dtype) if smoothing and weight is not None else None
    d_input, options = _empty_gradient(input), (ignored, float(smoothing) or None, rows)
    arrays = input, target, weight, mass, tops, totals, gradient, divisor, d_input
    logit_gradients[blocks, pieces](*arrays, *options)
    return d_input


def _of_input(
    input: Any,
    target: Any,
    weight: Any,
    gradient: Any,
    saved: Any,
    ignore_index: int,
    label_smoothing: float,
) -> Any:
    return cross_entropy_backward(
        input, target, weight, gradient, ignore_index, label_smoothing, *saved
    )


def _saving(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    loss, *saved = _losses(input, target, weight, reduction, True, ignore_index, label_smoothing)
    return loss, tuple(x for x in saved if x is not None)


def _result(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", **_: Any
) -> Any:
    return _results(input, target, weight, reduction, False)[0]


@tile.differentiable(forward=_saving, input=_of_input)
@tile.opaque(_result)
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """PyTorch's loss, for logits of (classes,) or (batch, classes, ...) and integer targets.

    The result is float32, or float64 for such logits. On a GPU, a target out of range gives NaN.
    """
    return _losses(input, target, weight, reduction, False, ignore_index, label_smoothing)[0]
