"""The backward passes, for `tile.differentiable`. They take PyTorch's tensors and use its methods.

Autograd sums each gradient over the axes that were broadcast, and gives it its tensor's dtype.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

import tile
from tile.kernels.arrays import FLOATS, Shape, chosen_dtype

Multiply = Callable[..., Any]
FLOAT8 = tile.float8_e4m3fn, tile.float8_e5m2


def as_tensor(array: Any, like: Any) -> Any:
    """An argument may be of another library, or on the host."""
    return sys.modules["torch"].as_tensor(array, device=like.device)


def without_autocast(like: Any) -> Any:
    """A backward pass may run under autocast, as in `torch.func.grad`, but picks its dtypes."""
    torch, kind = sys.modules["torch"], like.device.type
    is_on = torch._C._is_any_autocast_enabled()
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def of_transpose(gradient: Any, dim0: int, dim1: int) -> Any:
    return gradient.transpose(dim0, dim1)


def of_sum(gradient: Any, shape: Shape, dim: int | Sequence[int] | None) -> Any:
    axes = normalize_axis_tuple(() if dim is None else dim, len(shape)) or range(len(shape))
    return gradient.reshape([1 if i in axes else n for i, n in enumerate(shape)]).expand(shape)


def through_epilogue(matmul: Multiply) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(("a", "b", "epilogue_args"), partial(_of_all_operands, matmul))


def _of_all_operands(
    matmul: Multiply,
    gradient: Any,
    a: Any,
    b: Any,
    epilogue: Any,
    epilogue_args: Sequence[Any],
    compute_dtype: Any,
    wanted: Sequence[Any],
) -> dict[Any, Any]:
    """The sums were never stored, so each derivative of the epilogue ends a product of its own."""
    torch, b, found = sys.modules["torch"], as_tensor(b, gradient), dict[Any, Any]()
    floats = [x.dtype for x in (gradient, a, b) if x.is_floating_point() and x.itemsize > 1]
    common = reduce(torch.promote_types, floats or [torch.bfloat16])

    def pulled(by: int, dtype: Any) -> Any:
        def chain_rule(acc: Any, pull: Any, *extras: Any) -> Any:
            slope = tile.derivative(epilogue, acc, *extras, by=by)
            return slope * pull.astype(tile.float64 if pull.dtype is tile.float64 else slope.dtype)

        ending = {"epilogue": chain_rule, "epilogue_args": (gradient, *epilogue_args)}
        with without_autocast(gradient):
            return matmul(a, b, out_dtype=dtype, compute_dtype=compute_dtype, **ending)

    of_sums = pulled(0, common) if "a" in wanted or "b" in wanted else None
    if "a" in wanted:
        found["a"] = of_left_factor(matmul, of_sums, b, a.shape, compute_dtype)
    if "b" in wanted:
        found["b"] = of_right_factor(matmul, of_sums, a, b.shape, compute_dtype)
    for k, x in enumerate(epilogue_args):
        if ("epilogue_args", k) in wanted:
            is_final = x.shape == gradient.shape and x.itemsize > 1
            dtype = x.dtype if is_final else torch.promote_types(common, torch.float32)
            found["epilogue_args", k] = pulled(k + 1, dtype).sum_to_size(x.shape)
    return found


def of_left_factor(
    matmul: Multiply, gradient: Any, b: Any, shape: Shape, compute_dtype: Any
) -> Any:
    gradient, b, options = _operands(gradient, as_tensor(b, gradient), compute_dtype)
    gradient = _as_matrices(gradient, row=len(shape) == 1, column=b.ndim == 1)
    right = b[None] if b.ndim == 1 else b.mT
    target = (1, *shape) if len(shape) == 1 else shape
    return _product(matmul, gradient, right, target, options).reshape(shape)


def of_right_factor(
    matmul: Multiply, gradient: Any, a: Any, shape: Shape, compute_dtype: Any
) -> Any:
    gradient, a, options = _operands(gradient, a, compute_dtype)
    gradient = _as_matrices(gradient, row=a.ndim == 1, column=len(shape) == 1)
    left = a[:, None] if a.ndim == 1 else a.mT
    target = (*shape, 1) if len(shape) == 1 else shape
    return _product(matmul, left, gradient, target, options).reshape(shape)


def _operands(gradient: Any, factor: Any, compute_dtype: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The result's gradient and the other factor, and the options for their product."""
    torch = sys.modules["torch"]
    chosen = None if compute_dtype is None else chosen_dtype(compute_dtype)
    if (chosen or chosen_dtype(factor.dtype)) in FLOAT8:
        # Unscaled, a gradient would underflow in float8. Either of these holds the factor exactly.
        half = torch.float16 if gradient.dtype == torch.float16 else torch.bfloat16
        factor = factor.to(half) if chosen is None else _rounded(factor, chosen, half)
        return gradient.to(half), factor, {"out_dtype": tile.float32}
    if chosen not in (None, *FLOATS, tile.tfloat32):
        raise NotImplementedError(f"matmul() has no backward pass for compute_dtype={chosen}")
    if chosen is None and gradient.itemsize == 1:
        gradient = gradient.to(factor.dtype)
    if chosen is None and gradient.dtype != factor.dtype:
        chosen = tile.float64 if 8 in (gradient.itemsize, factor.itemsize) else tile.float32
    # The operands may be wider than `compute_dtype`, and so may their gradients.
    wide = None if chosen in (None, tile.float64) else tile.float32
    return gradient, factor, {"out_dtype": wide, "compute_dtype": chosen}


def _rounded(x: Any, float8: tile.DType, dtype: Any) -> Any:
    """The values that the kernel multiplied, in `dtype`. Its conversion saturates."""
    torch = sys.modules["torch"]
    narrow = getattr(torch, float8.name)
    x, most = x if x.is_floating_point() and x.itemsize > 1 else x.float(), torch.finfo(narrow).max
    rounded = x.detach().clamp(-most, most).to(narrow).to(dtype)
    if torch.is_grad_enabled() and x.requires_grad:  # a second derivative passes straight through
        return rounded + (x - x.detach()).nan_to_num().to(dtype)
    return rounded


def _as_matrices(gradient: Any, row: bool, column: bool) -> Any:
    gradient = gradient.unsqueeze(-1) if column else gradient
    return gradient.unsqueeze(-2) if row else gradient


def _product(matmul: Multiply, left: Any, right: Any, shape: Shape, options: Any) -> Any:
    """`left @ right`, summed over the batch axes that `shape` lacks. Those join the inner axis."""
    batch = sys.modules["torch"].broadcast_shapes(left.shape[:-2], right.shape[:-2])
    own = (1,) * (len(batch) + 2 - len(shape)) + tuple(shape[:-2])
    summed = [axis for axis, extent in enumerate(batch) if own[axis] != extent]
    if summed:
        depth = left.shape[-1] * math.prod(batch[axis] for axis in summed)
        places = list(range(-len(summed) - 1, -1))
        left, right = (
            x.expand(*batch, -1, -1).movedim(summed, places).reshape(*own, x.shape[-2], depth)
            for x in (left, right.mT)
        )
        right = right.mT
    with without_autocast(left):
        return matmul(left, right, **options)
