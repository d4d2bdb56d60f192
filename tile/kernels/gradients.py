"""The backward passes, for `tile.differentiable`. They take PyTorch's tensors and use its methods.

Autograd sums each gradient over the axes that were broadcast, and gives it its tensor's dtype.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

import tile
from tile.kernels.arrays import FLOATS, Shape, chosen_dtype

Multiply = Callable[..., Any]


def _tensor(array: Any, like: Any) -> Any:
    """An argument may be of another library, or on the host."""
    return sys.modules["torch"].as_tensor(array, device=like.device)


def of_transpose(gradient: Any, dim0: int, dim1: int) -> Any:
    return gradient.transpose(dim0, dim1)


def of_sum(gradient: Any, shape: Shape, dim: int | Sequence[int] | None) -> Any:
    axes = normalize_axis_tuple(() if dim is None else dim, len(shape)) or range(len(shape))
    return gradient.reshape([1 if i in axes else n for i, n in enumerate(shape)]).expand(shape)


def of_left_factor(
    matmul: Multiply, gradient: Any, b: Any, shape: Shape, epilogue: Any, compute_dtype: Any
) -> Any:
    b = _tensor(b, gradient)
    gradient = _as_matrices(gradient, row=len(shape) == 1, column=b.ndim == 1)
    right = b[None] if b.ndim == 1 else b.mT
    target = (1, *shape) if len(shape) == 1 else shape
    return _product(matmul, gradient, right, target, epilogue, compute_dtype).reshape(shape)


def of_right_factor(
    matmul: Multiply, gradient: Any, a: Any, shape: Shape, epilogue: Any, compute_dtype: Any
) -> Any:
    gradient = _as_matrices(gradient, row=a.ndim == 1, column=len(shape) == 1)
    left = a[:, None] if a.ndim == 1 else a.mT
    target = (*shape, 1) if len(shape) == 1 else shape
    return _product(matmul, left, gradient, target, epilogue, compute_dtype).reshape(shape)


def _as_matrices(gradient: Any, row: bool, column: bool) -> Any:
    gradient = gradient.unsqueeze(-1) if column else gradient
    return gradient.unsqueeze(-2) if row else gradient


def _product(
    matmul: Multiply, left: Any, right: Any, shape: Shape, epilogue: Any, compute_dtype: Any
) -> Any:
    """`left @ right`, summed over the batch axes that `shape` lacks. Those join the inner axis."""
    if epilogue is not None:
        raise NotImplementedError("matmul() has no backward pass through an epilogue yet")
    chosen = None if compute_dtype is None else chosen_dtype(compute_dtype)
    if chosen not in (None, *FLOATS, tile.tfloat32) or 1 in (left.itemsize, right.itemsize):
        raise NotImplementedError("matmul() has no backward pass for 8-bit dtypes yet")
    torch = sys.modules["torch"]
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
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
    if chosen is None and left.dtype != right.dtype:
        chosen = tile.float64 if 8 in (left.itemsize, right.itemsize) else tile.float32
    # The operands may be wider than `compute_dtype`, and so may their gradients.
    wide = None if chosen in (None, tile.float64) else tile.float32
    return matmul(left, right, out_dtype=wide, compute_dtype=chosen)
