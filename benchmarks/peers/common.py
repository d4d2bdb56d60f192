"""What the peers of all workloads share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = tl.constexpr(1.4426950408889634)


@dataclass(frozen=True)
class Library:
    name: str
    prepare: (
        Callable  # takes operands and gives the call, which writes or returns a dict of results
    )
    goal: float | None = None
    is_rival: bool = True  # or else it does other work, and is only a yardstick


@dataclass(frozen=True)
class Peers:
    workload: object

    configs = ()  # of the kernel in Triton or CUDA C
    copy_goal = None  # for a workload whose unit is GB/s: the least share of a copy's rate

    def triton(self, x, **config):
        raise NotImplementedError

    def cuda(self, x, **config):
        """The call, as `Library.prepare` gives it."""
        raise NotImplementedError

    def libraries(self):
        return []


def described(tensor, *block):
    return TensorDescriptor.from_tensor(tensor, list(block))


def as_matrix(tensor):
    return tensor.view(-1, tensor.shape[-1])


def allocate_descriptors_with_torch():
    """Kernels whose warps are specialised make their descriptors on the device."""
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))


@triton.jit
def banded_position(t, rows, columns):
    first = t // (8 * columns) * 8
    height, within = tl.minimum(rows - first, 8), t % (8 * columns)
    return first + within % height, within // height


@triton.jit
def start(ROWS: tl.constexpr, D: tl.constexpr):
    top = tl.full((ROWS,), -1e30, tl.float32)
    return top, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, D), tl.float32)


@triton.jit
def absorb(top, total, acc, scores, scale, values):
    """One step of online softmax. `scores * scale` is in powers of two."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, shrink = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
    acc = tl.dot(weights.to(values.dtype), values, acc * shrink[:, None])
    return new_top, total * shrink + tl.sum(weights, 1), acc
