"""Peers of the products of int4, float4 and float8."""

import torch
import triton
import triton.language as tl

from benchmarks.peers.common import Library, Peers, banded_position, described
from benchmarks.workloads.quantised import GROUP, BlockScaled, Float4, Int4
from benchmarks.workloads.workload import PROCESSORS, Widened, table

# Each half of a byte becomes the low bits of the bfloat16 128, and then 136 is taken from both.
UNPACK = tl.constexpr("""{
    .reg .b32 pair, bias;
    mul.lo.u32 pair, $2, 0x1001;
    lop3.b32 pair, pair, 0x000f000f, 0x43004300, 0xea;
    mov.b32 bias, 0x43084308;
    sub.rn.bf16x2 pair, pair, bias;
    mov.b32 {$0, $1}, pair;
}""")


@triton.jit
def int4_matmul(
    a,
    packed,
    scales,
    c,
    m,
    n,
    k,
    IN_PAIRS: tl.constexpr,
    SCALE_SUMS: tl.constexpr,
    TM: tl.constexpr,
    TN: tl.constexpr,
    TK: tl.constexpr,
):
    """The weights are the left operand, so they stay in registers. `c` has a matrix a part."""
    i, j = banded_position(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    rows, columns = i * TM + tl.arange(0, TM), j * TN + tl.arange(0, TN)
    part, trips = tl.program_id(1), k // TK // tl.num_programs(1)
    acc = tl.zeros((TN, TM), tl.float32)
    for step in range(part * trips, (part + 1) * trips):
        pairs = packed.load([j * TN, step * (TK // 2)])
        if IN_PAIRS:
            low, high = tl.inline_asm_elementwise(
                UNPACK, "=h,=h,r", [pairs.to(tl.int32)], (a.dtype, a.dtype), is_pure=True, pack=1
            )
        else:
            low, high = (pairs & 15).to(a.dtype) - 8, (pairs >> 4).to(a.dtype) - 8
        weights, x = tl.join(low, high).reshape(TN, TK), a.load([i * TM, step * TK])
        scale = tl.load(scales + step * TK // 128 * n + columns)[:, None]
        if SCALE_SUMS:
            acc += tl.dot(weights, x.T) * scale
        else:
            acc = tl.dot(weights * scale, x.T, acc)
    tl.store(c + (part * m + rows[None, :]) * n + columns[:, None], acc, rows[None, :] < m)


@triton.jit
def float4_matmul(
    a, a_scales, b, b_scales, c, m, n, k, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr
):
    """It takes up to TM rows. `c` has a matrix a part."""
    rows, columns = tl.arange(0, TM), tl.program_id(0) * TN + tl.arange(0, TN)
    part, trips = tl.program_id(1), k // TK // tl.num_programs(1)
    acc = tl.zeros((TN, TM), tl.float32)
    for step in range(part * trips, (part + 1) * trips):
        pairs = step * (TK // 2) + tl.arange(0, TK // 2)
        runs = step * (TK // 32) + tl.arange(0, TK // 32)
        w = tl.load(b + columns[:, None] * (k // 2) + pairs[None, :])
        w_scale = tl.load(b_scales + columns[:, None] * (k // 32) + runs[None, :])
        x = tl.load(a + (rows % m)[None, :] * (k // 2) + pairs[:, None])
        x_scale = tl.load(a_scales + (rows % m)[:, None] * (k // 32) + runs[None, :])
        acc = tl.dot_scaled(w, w_scale, "e2m1", x, x_scale, "e2m1", acc)
    tl.store(c + (part * m + rows[None, :]) * n + columns[:, None], acc, rows[None, :] < m)


@triton.jit
def add_parts(parts, c, size, PARTS: tl.constexpr):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(
        c + at,
        tl.sum(tl.load(parts + tl.arange(0, PARTS)[:, None] * size + at, at < size), 0),
        at < size,
    )


@triton.jit
def block_scaled_matmul(a, b, a_scales, b_scales, c, m, n, k, PERSISTENT: tl.constexpr):
    TM: tl.constexpr = a.block_shape[0]
    TN: tl.constexpr = b.block_shape[0]
    rows, columns, trips = tl.cdiv(m, TM), tl.cdiv(n, TN), k // 128
    for t in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=PERSISTENT):
        i, j = banded_position(t, rows, columns)
        acc = tl.zeros((TM, TN), tl.float32)
        for step in tl.range(trips):
            scale = tl.load(a_scales + step * m + i * TM + tl.arange(0, TM))
            scale *= tl.load(b_scales + j * TN // 128 * trips + step)
            part = tl.dot(a.load([i * TM, step * 128]), b.load([j * TN, step * 128]).T)
            acc += part * scale[:, None]
        c.store([i * TM, j * TN], acc.to(c.dtype))


INT4_KEYS = "IN_PAIRS SCALE_SUMS TM TN TK PARTS num_warps num_stages"
FEW_ROWS = table(
    INT4_KEYS,
    (True, True, 16, 64, 128, 8, 4, 4),
    (True, True, 16, 64, 128, 4, 4, 6),
    (True, True, 16, 128, 128, 8, 4, 4),
    (True, True, 16, 128, 128, 8, 8, 4),
    (True, False, 16, 64, 128, 8, 4, 4),
    (True, False, 16, 128, 128, 8, 4, 4),
    (True, False, 16, 64, 128, 1, 4, 8),
    (False, True, 16, 64, 128, 8, 4, 4),
)
SOME_ROWS = table(
    INT4_KEYS,
    (True, False, 128, 128, 128, 2, 8, 4),
    (True, False, 128, 64, 128, 1, 4, 5),
    (True, False, 128, 128, 64, 4, 4, 4),
    (False, False, 128, 128, 128, 2, 8, 4),
)
MANY_ROWS = table(
    INT4_KEYS,
    (True, False, 256, 128, 64, 1, 8, 4),
    (True, False, 256, 128, 128, 1, 8, 3),
    (True, False, 128, 128, 64, 1, 4, 4),
    (True, False, 128, 256, 128, 1, 8, 3),
    (False, False, 256, 128, 128, 1, 8, 3),
)


class Int4Peers(Peers):
    copy_goal = 0.75

    @property
    def configs(self):
        return {128: SOME_ROWS, 4096: MANY_ROWS}.get(self.workload.m, FEW_ROWS)

    def triton(self, x, IN_PAIRS, SCALE_SUMS, TM, TN, TK, PARTS, **options):
        m, n, k = self.workload.m, self.workload.n, self.workload.k
        if not hasattr(x, "scales_by_group"):  # weights are laid out once, before any call
            x.scales_by_group = x.scales.T.contiguous()
        parts = x.c if PARTS == 1 else x.c.new_empty((PARTS, m, n), dtype=torch.float32)
        arrays = described(x.a, TM, TK), described(x.packed, TN, TK // 2), x.scales_by_group, parts
        grid = triton.cdiv(m, TM) * triton.cdiv(n, TN), PARTS
        int4_matmul[grid](*arrays, m, n, k, IN_PAIRS, SCALE_SUMS, TM, TN, TK, **options)
        if PARTS > 1:
            add_parts[triton.cdiv(m * n, 512),](parts, x.c, m * n, PARTS)

    def tinygemm(self, x):
        weights = torch._convert_weight_to_int4pack(x.packed << 4 | x.packed >> 4, 8)
        scales = torch.stack([x.scales.T, torch.zeros_like(x.scales.T)], -1).contiguous()
        return lambda: {"c": torch._weight_int4pack_mm(x.a, weights, GROUP, scales)}

    def unquantised(self, x):
        weights = self.workload.weights(torch, Widened(torch, x)).to(x.a.dtype)
        return lambda: torch.mm(x.a, weights.T, out=x.c)

    def libraries(self):
        m = self.workload.m
        cublas = Library("bfloat16 cuBLAS", self.unquantised, 0.9 if m == 4096 else None, False)
        return [Library("PyTorch", self.tinygemm)] * (m <= 128) + [cublas] * (m >= 128)


class Float4Peers(Peers):
    copy_goal = 0.7
    configs = table(
        "TM TN TK PARTS num_warps num_stages",
        (16, 64, 256, 4, 4, 4),
        (16, 128, 256, 4, 4, 3),
        (16, 128, 256, 8, 8, 3),
        (16, 64, 512, 4, 4, 3),
    )

    def triton(self, x, TM, TN, TK, PARTS, **options):
        m, n, k = self.workload.m, self.workload.n, self.workload.k
        parts = x.c.new_empty((PARTS, m, n), dtype=torch.float32)
        arrays = x.a, x.a_scales, x.b, x.b_scales, parts
        float4_matmul[n // TN, PARTS](*arrays, m, n, k, TM, TN, TK, **options)
        add_parts[triton.cdiv(m * n, 512),](parts, x.c, m * n, PARTS)


class BlockScaledPeers(Peers):
    configs = table(
        "PERSISTENT TM TN num_warps num_stages",
        (False, 128, 128, 8, 4),
        (False, 128, 128, 8, 3),
        (True, 128, 128, 8, 5),
        (False, 64, 128, 4, 3),
        (False, 64, 128, 4, 4),
        (False, 256, 128, 16, 3),
        (True, 256, 128, 16, 3),
        (False, 256, 64, 8, 4),
    )

    def triton(self, x, PERSISTENT, TM, TN, **options):
        m, n, k = self.workload.m, self.workload.n, self.workload.k
        a, b, c = described(x.a, TM, GROUP), described(x.b, TN, GROUP), described(x.c, TM, TN)
        grid = (PROCESSORS if PERSISTENT else triton.cdiv(m, TM) * triton.cdiv(n, TN),)
        block_scaled_matmul[grid](a, b, x.a_scales, x.b_scales, c, m, n, k, PERSISTENT, **options)

    def libraries(self):
        def cublas(x):
            operands = x.a, x.b.T, x.a_scales, x.b_scales.T
            return lambda: {"c": torch._scaled_mm(*operands, out_dtype=x.c.dtype)}

        return [Library("cuBLAS", cublas, 1.0)]


PEERS = {Int4: Int4Peers, Float4: Float4Peers, BlockScaled: BlockScaledPeers}
