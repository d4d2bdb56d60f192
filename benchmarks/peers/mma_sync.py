"""Triton as it is written for Ampere: with pointers, which it pipelines by `cp.async`."""

import os
from unittest import mock

import triton
import triton.language as tl

from benchmarks.peers.common import LOG2_E, absorb, banded_position, start
from benchmarks.workloads.workload import table

GEMM_CONFIGS = table(
    "TM TN TK num_warps num_stages",
    (128, 256, 64, 8, 3),
    (256, 128, 64, 8, 3),
    (128, 256, 32, 8, 4),
    (128, 128, 64, 4, 3),
    (128, 128, 32, 4, 4),
    (128, 128, 64, 8, 3),
)
ATTENTION_CONFIGS = table(
    "TM TN num_warps num_stages",
    (128, 64, 4, 2),
    (128, 64, 4, 3),
    (128, 32, 4, 3),
    (128, 64, 8, 3),
    (128, 128, 8, 2),
    (64, 64, 4, 2),
)


@triton.jit
def _matmul(a, b, c, m, n, k, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr):
    """For whole tiles, so nothing is masked."""
    i, j = banded_position(tl.program_id(0), m // TM, n // TN)
    rows, columns = i * TM + tl.arange(0, TM)[:, None], j * TN + tl.arange(0, TN)[None, :]
    a += rows * k + tl.arange(0, TK)[None, :]
    b += tl.arange(0, TK)[:, None] * n + columns
    acc = tl.zeros((TM, TN), tl.float32)
    for _ in range(k // TK):
        acc = tl.dot(tl.load(a), tl.load(b), acc)
        a, b = a + TK, b + TK * n
    tl.store(c + rows * n + columns, acc.to(c.dtype.element_ty))


@triton.jit
def _attention(
    q,
    k,
    v,
    out,
    length,
    scale,
    D: tl.constexpr,
    CAUSAL: tl.constexpr,
    TM: tl.constexpr,
    TN: tl.constexpr,
):
    i, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1) * length * D
    rows, keys, dims = i * TM + tl.arange(0, TM), tl.arange(0, TN), tl.arange(0, D)[None, :]
    queries, at = tl.load(q + head + rows[:, None] * D + dims), head + keys[:, None] * D + dims
    top, total, acc = start(TM, D)
    for first in range(0, i * TM if CAUSAL else length, TN):
        scores = tl.dot(queries, tl.load(k + first * D + at).T)
        top, total, acc = absorb(
            top, total, acc, scores, scale * LOG2_E, tl.load(v + first * D + at)
        )
    if CAUSAL:
        for first in range(i * TM, (i + 1) * TM, TN):
            scores = tl.dot(queries, tl.load(k + first * D + at).T)
            scores = tl.where(first + keys[None, :] <= rows[:, None], scores, -1e30)
            values = tl.load(v + first * D + at)
            top, total, acc = absorb(top, total, acc, scores, scale * LOG2_E, values)
    tl.store(out + head + rows[:, None] * D + dims, (acc / total[:, None]).to(out.dtype.element_ty))


def _launch(kernel, *arguments, **config):
    with mock.patch.dict(os.environ, DISABLE_MMA_V3="1"):
        ptx = kernel(*arguments, **config).asm["ptx"]
    assert "mma.sync" in ptx and "wgmma" not in ptx


def matmul(a, b, c, **config):
    (m, k), n = a.shape, b.shape[1]
    _launch(_matmul[m // config["TM"] * (n // config["TN"]),], a, b, c, m, n, k, **config)


def attention(q, k, v, out, causal, **config):
    batch, heads, length, size = q.shape
    kernel = _attention[length // config["TM"], batch * heads]
    _launch(kernel, q, k, v, out, length, size**-0.5, size, causal, **config)
