"""The cases. Our launch and the peer's call each write to the array that they are given."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numba
import numpy as np
import torch

from benchmarks import gemm_kernels
from benchmarks.cpu import kernels, peers


class Case(NamedTuple):
    result: np.ndarray
    ours: Callable
    theirs: Callable
    peer: str = "Numba"
    goal: float = 0.7
    tolerance: float = 1e-5  # of the results' difference, over their norm


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def alike(name, grid, result, *operands, **details):
    """A case whose two kernels take the same arguments."""
    ours, theirs = getattr(kernels, name)[grid], getattr(peers, name)
    return Case(result, partial(ours, *operands), partial(theirs, *operands), **details)


def add(size=1 << 24):
    return alike("add", size // 4096, np.empty(size, np.float32), random(size), random(size) + 1)


def softmax(rows=4096, width=1024):
    x = random(rows, width)
    return Case(
        np.empty_like(x), partial(kernels.softmax[rows], x, WIDTH=width), partial(peers.softmax, x)
    )


def stencil(size=2048):
    a = random(size, size)
    return alike("stencil", (size // 4, size // 256), np.empty_like(a), a)


def nbody(count=4096):
    position, mass = random(count, 3), abs(random(count))
    return alike("nbody", count // 128, np.empty_like(position), position, mass)


def histogram(size=1 << 22):
    values = np.random.default_rng(0).integers(0, 256, size, np.int32)
    return Case(
        np.zeros(256, np.int32),
        partial(kernels.histogram[size // 1024], values),
        lambda bins: peers.histogram(values, bins, numba.get_num_threads()),
        tolerance=0,
    )


def spmv(rows=65536, per_row=32):
    starts = np.arange(rows + 1, dtype=np.int32) * per_row
    columns = np.sort(np.random.default_rng(0).integers(0, rows, (rows, per_row), np.int32)).ravel()
    matrix = starts, columns, random(rows * per_row)
    return alike("spmv", rows // 16, np.empty(rows, np.float32), *matrix, random(rows))


def mandelbrot(size=512):
    # Points on the set's edge amplify the differences in rounding.
    return alike("mandelbrot", (size, size // 32), np.empty((size, size), np.int32), tolerance=0.02)


def monte_carlo(blocks=4096):
    return Case(
        np.empty(blocks, np.float32),
        partial(kernels.monte_carlo[blocks], 7),
        lambda out: peers.monte_carlo(7, out, 1024),
    )


def gemm(size):
    a, b = random(size, size), random(size, size).T.copy()
    ours = partial(gemm_kernels.matmul[size // 128, size // 256], a, b)
    return Case(np.empty_like(a), ours, partial(np.matmul, a, b), "NumPy's BLAS", 0.75)


def attention(heads, length, size):
    q, k, v = random(3, heads, length, size)
    tensors = [torch.from_numpy(each)[None] for each in (q, k, v)]
    return Case(
        np.empty_like(q),
        partial(kernels.attention[length // 128, heads], q, k, v, D=size),
        lambda _: torch.nn.functional.scaled_dot_product_attention(*tensors)[0].numpy(),
        "PyTorch",
        0.8,
    )


CASES = {
    "add, 2^24": add,
    "softmax, 4096x1024": softmax,
    "stencil, 2048^2": stencil,
    "n-body, 4096": nbody,
    "histogram, 2^22": histogram,
    "SpMV, 65536 rows of 32": spmv,
    "Mandelbrot, 512^2": mandelbrot,
    "Monte Carlo, 2^22": monte_carlo,
    "GEMM, 1024^3": partial(gemm, 1024),
    "GEMM, 2048^3": partial(gemm, 2048),
    "attention, 8x2048x64": partial(attention, 8, 2048, 64),
    "attention, 8x1024x128": partial(attention, 8, 1024, 128),
}
