"""What all attention shares: which keys a query sees, its scores, and online softmax."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import tile
from tile.kernels.arrays import PLANS, Shape, dtype_of, lowest, require_floats, wide_float

LOG2_E = math.log2(math.e)
LARGEST_HEAD = 512
_UNLIMITED = 2**30


@dataclass(frozen=True)
class Mask:
    """A query sees the keys from `behind` places before its own to `ahead` places after it."""

    behind: int | None
    ahead: int | None
    from_end: bool  # the last query has the last key's place, not the first the first's

    def shift(self, queries: Any, keys: Any) -> Any:
        """The place of the first query."""
        return keys - queries if self.from_end else 0

    def mirrored(self) -> Mask:
        """The queries that a key is seen by."""
        return Mask(self.ahead, self.behind, self.from_end)

    def tiles(self, place: Any, count: int, length: Any, size: int) -> tuple[Any, Any]:
        """The range of the tiles of keys that `count` queries from `place` on see."""
        first = 0 if self.behind is None else max(place - self.behind, 0) // size
        end = length if self.ahead is None else min(place + count + self.ahead, length)
        return first, tile.cdiv(end, size)

    def visible(self, places: Any, keys: Any, length: Any) -> Any:
        is_seen = keys < length
        if self.ahead is not None:
            is_seen &= keys <= places + self.ahead
        if self.behind is not None:
            is_seen &= keys >= places - self.behind
        return is_seen


@lru_cache(maxsize=PLANS, typed=True)
def mask_of(causal: Any, window: Any, from_end: bool) -> Mask:
    """FlashAttention's masks are always `from_end`."""
    if causal not in (False, True, "top_left", "bottom_right"):
        raise ValueError(f'causal must be a bool, "top_left" or "bottom_right", not {causal!r}')
    try:
        sides = (
            window if isinstance(window, tuple) else (None if window is None else window - 1,) * 2
        )
        behind, ahead = (-1 if side is None else operator.index(side) for side in sides)
    except (TypeError, ValueError):
        raise TypeError(
            f"the window must be an integer or a pair of them, not {window!r}"
        ) from None
    if min(behind, ahead) < (-1 if window is None or isinstance(window, tuple) else 0):
        raise ValueError(f"the window {window} must be positive, or a pair in which -1 is no limit")
    limits = (side if 0 <= side < _UNLIMITED else None for side in (behind, 0 if causal else ahead))
    return Mask(next(limits), next(limits), from_end or causal == "bottom_right")


def hashable(window: Any) -> Any:
    return tuple(window) if isinstance(window, list) else window


def factors(scale: Any, softcap: Any, head_size: int) -> tuple[float, float | None]:
    """The scale and the cap, as the kernels take them."""
    if softcap and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, not {softcap}")
    scale = (head_size or 1) ** -0.5 if scale is None else float(scale)
    return scale, float(softcap) if softcap else None


def check_operands(
    q: tile.ArrayLayout, k: tile.ArrayLayout, v: tile.ArrayLayout, axes: tuple[str, ...]
) -> Shape:
    """The shape of the result. `axes` names those of `q`."""
    require_floats(dtype_of(q), "attention")
    if not q.dtype is k.dtype is v.dtype:
        raise TypeError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype}, {v.dtype}")
    heads = axes.index("heads")
    if not len(q.shape) == len(k.shape) == len(v.shape) == len(axes):
        problem = f"each must be ({', '.join(axes)})"
    elif k.shape[:-1] != v.shape[:-1]:
        problem = "k and v must have the same shape, but for the head size"
    elif q.shape[-1] != k.shape[-1]:
        problem = "q and k must have the same head size"
    elif axes[0] == "batch" and q.shape[0] != k.shape[0]:
        problem = "q and k must have the same batch"
    elif q.shape[heads] and (not k.shape[heads] or q.shape[heads] % k.shape[heads]):
        problem = "the heads of q must be a multiple of those of k"
    elif q.shape[-1] > LARGEST_HEAD or v.shape[-1] > LARGEST_HEAD:
        problem = f"attention takes head sizes of up to {LARGEST_HEAD}"
    else:
        return *q.shape[:-1], v.shape[-1]
    raise ValueError(f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}: {problem}")


def padded_head(size: int) -> int:
    """Tensor cores take 16 elements at a time. Large heads come in fewer sizes."""
    unit = 16 if size <= 128 else 32 if size <= 256 else 64
    return max(tile.cdiv(size, unit), 1) * unit


# The rest runs in kernels.


def positions(i: Any, size: int) -> Any:
    return i * size + tile.arange(size, dtype=tile.int32)


def product(a: Any, b: Any) -> Any:
    return tile.mma(
        a, b, tile.zeros((a.shape[0], b.shape[1]), tile.static_eval(wide_float(a.dtype)))
    )


def is_natural(bias: Any) -> Any:
    """Whether scores are in natural units, and not in powers of two.

    Floats may hide keys by any finite fill, which would overflow or round if it were scaled.
    """
    return bias is not None and bias.dtype is not tile.bool_


def scores_of(a: Any, b: Any, scale: Any, cap: Any, load_bias: Any = None) -> tuple[Any, Any]:
    """The scores of the rows of `a` with those of `b`, and the cap's slope."""
    x, factor = product(a, b.T), scale
    if cap is not None:
        mode = tile.RoundingMode.APPROX if a.dtype.itemsize == 2 else None
        x, factor = tile.tanh(x * (scale / cap), rounding_mode=mode), cap
    bias = load_bias and load_bias()  # any sooner, it would take registers from the cap
    if is_natural(bias):  # both passes must round alike, as one step may be huge
        scores = tile.fma(x, factor, _saturated(bias, x.dtype))
    else:
        scores = x * (factor * LOG2_E)
        if bias is not None:
            scores += tile.where(bias, 0.0, -math.inf).astype(x.dtype)
    return scores, None if cap is None else 1 - x * x


def _saturated(x: Any, dtype: tile.DType) -> Any:
    """`x` as `dtype`, where what is finite stays so."""
    if x.dtype.itemsize > dtype.itemsize:
        least = tile.static_eval(lowest(dtype))
        x = tile.where(tile.isfinite(x), tile.clip(x, least, -least), x)
    return x.astype(dtype)


def online_softmax(
    tiles: tuple[Any, Any],
    scores: Any,
    values: Any,
    shape: Shape,
    dtype: tile.DType,
    natural: bool = False,
) -> tuple[Any, Any, Any]:
    """`softmax(scores) @ values`, from a range of their tiles, and each row's log-sum-exp.

    Last comes its residual, if scores are `natural`: what rounding dropped from it.
    """
    wide, exp = tile.static_eval(wide_float(dtype)), tile.exp if natural else tile.exp2
    top = tile.full((shape[0], 1), tile.static_eval(lowest(wide)), wide)  # of each row's scores
    total = tile.zeros((shape[0], 1), wide)  # of its weights, which are relative to `top`
    acc = tile.zeros(shape, wide)
    for j in range(*tiles):
        new = scores(j)
        new_top = tile.maximum(top, tile.max(new, axis=1, keepdims=True))
        weights, shrink = exp(new - new_top), exp(top - new_top)
        top, total = new_top, total * shrink + tile.sum(weights, axis=1, keepdims=True)
        acc = tile.mma(weights.astype(dtype), values(j), acc * shrink)
    result = acc * tile.where(total == 0, 0, 1 / total)  # with no keys, the result is zero
    if not natural:
        return result, (top + tile.log2(total)) * math.log(2), None
    log_sums = top + tile.log(total)
    return result, log_sums, (top - log_sums) + tile.log(total)
