"""Products of narrow numbers that share scales."""

from dataclasses import dataclass, replace

import tile
from benchmarks.workloads.gemm import Gemm
from benchmarks.workloads.workload import Int, Launch, table

GROUP = 128
RUN = 32  # the 4-bit floats that share a scale
FLOAT4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6]


def int4_weights(packed, scales, j, k, TN, TK):
    """A byte holds two neighbours along K, the first in its low half, and each as itself plus 8."""
    pairs = tile.load(packed, (j, k), (TN, TK // 2))[:, :, None]
    weights = tile.cat((pairs & 15, pairs >> 4), axis=2).astype(scales.dtype) - 8
    groups = tile.cdiv(TK, GROUP)
    scale = tile.load(scales, offset=(j * TN, k * TK // GROUP), shape=(TN, groups))
    return (weights.reshape((TN, groups, -1)) * scale[:, :, None]).reshape((TN, TK))


@tile.kernel
def int4_matmul(a, packed, scales, c, TM: Int, TN: Int, TK: Int):
    """`c = a @ w.T`."""
    i, j = tile.bid(0), tile.bid(1)
    acc = tile.zeros((TM, TN), tile.float32)
    for k in range(tile.cdiv(a.shape[1], TK)):
        w = int4_weights(packed, scales, j, k, TN, TK)
        acc = tile.mma(tile.load(a, (i, k), (TM, TK)), w.T, acc)
    tile.store(c, (i, j), acc.astype(c.dtype))


@tile.kernel
def int4_matmul_weights_first(a, packed, scales, c, TM: Int, TN: Int, TK: Int):
    """`c = (w @ a.T).T`."""
    i, j = tile.bid(0), tile.bid(1)
    acc = tile.zeros((TN, TM), tile.float32)
    for k in range(tile.cdiv(a.shape[1], TK)):
        w = int4_weights(packed, scales, j, k, TN, TK)
        acc = tile.mma(w, tile.load(a, (i, k), (TM, TK)).T, acc)
    tile.store(c, (i, j), acc.T.astype(c.dtype))


def float4_operand(packed, scales, i, k, ROWS, TK):
    pairs = tile.load(packed, (i, k), (ROWS, TK // 2)).reshape(-1)
    values = tile.unpack_from_bytes(pairs, tile.float4_e2m1fn).reshape((ROWS, TK))
    return values, tile.bitcast(tile.load(scales, (i, k), (ROWS, TK // RUN)), tile.float8_e8m0fnu)


@tile.kernel
def float4_matmul(a, a_scales, b, b_scales, c, TM: Int, TN: Int, TK: Int):
    """`c = a @ b.T`, both in MXFP4: 4-bit floats, with a power of two for each 32."""
    i, j = tile.bid(0), tile.bid(1)
    acc = tile.zeros((TM, TN), tile.float32)
    for k in range(tile.cdiv(a.shape[1], TK // 2)):
        x, x_scale = float4_operand(a, a_scales, i, k, TM, TK)
        w, w_scale = float4_operand(b, b_scales, j, k, TN, TK)
        acc = tile.mma_scaled(x, x_scale, w.T, w_scale.T, acc)
    tile.store(c, (i, j), acc.astype(c.dtype))


@tile.kernel
def block_scaled_matmul(a, b, a_scales, b_scales, c, TM: Int, TN: Int):
    """`c = a @ b.T`, with a scale for each 1x128 of `a` and for each 128x128 of `b`."""
    i, j, groups = tile.bid(0), tile.bid(1), tile.cdiv(TN, GROUP)
    acc = tile.zeros((TM, TN), tile.float32)
    for k in range(tile.cdiv(a.shape[1], GROUP)):
        x, y = tile.load(a, (i, k), (TM, GROUP)), tile.load(b, (j, k), (TN, GROUP))
        part = tile.mma(x, y.T, tile.zeros((TM, TN), tile.float32), use_fast_acc=True)
        right = tile.load(b_scales, offset=(j * TN // GROUP, k), shape=(groups, 1))
        scale = tile.load(a_scales, (i, k), (TM, 1)) * right.T
        acc += (part.reshape((TM, groups, -1)) * scale[:, :, None]).reshape((TM, TN))
    tile.store(c, (i, j), acc.astype(c.dtype))


class Int4(Gemm):
    tolerance = 5e-3

    @property
    def unit(self):
        return "GB/s" if self.m <= 16 else "TFLOP/s"

    def arrays(self, make):
        return {
            "a": make.normal(self.m, self.k),
            "packed": make.integers(256, self.n, self.k // 2, dtype="uint8"),
            "scales": make.normal(self.n, self.k // GROUP, scale=0.02),
            "c": make.output(self.m, self.n),
        }

    def launches(self, x, **tiles):
        return [Launch(self.kernel, self.grid(tiles), x.a, x.packed, x.scales, x.c, **tiles)]

    def weights(self, xp, x):
        values = xp.asarray(xp.stack([x.packed & 15, x.packed >> 4], -1), dtype=xp.float32) - 8
        return (values.reshape(self.n, -1, GROUP) * x.scales[..., None]).reshape(self.n, self.k)

    def reference(self, xp, x):
        return {"c": x.a @ self.weights(xp, x).T}

    def amount(self):
        weight_bytes = self.n * (self.k // 2 + 2 * self.k // GROUP)
        return weight_bytes if self.unit == "GB/s" else super().amount()

    def small(self):
        tiles = table("TM TN TK", (16, 64, 128))
        return replace(self, m=min(self.m, 16), n=64, k=256, tiles=tiles)


class Float4(Gemm):
    unit = "GB/s"

    def arrays(self, make):
        return {
            "a": make.integers(256, self.m, self.k // 2, dtype="uint8"),
            "a_scales": make.integers(8, self.m, self.k // RUN, dtype="uint8"),
            "b": make.integers(256, self.n, self.k // 2, dtype="uint8"),
            "b_scales": make.integers(8, self.n, self.k // RUN, dtype="uint8"),
            "c": make.output(self.m, self.n),
        }

    def complete(self, xp, x):
        for scales in (x.a_scales, x.b_scales):
            scales |= 120  # from 2^-7 to 1

    def launches(self, x, **tiles):
        arguments = x.a, x.a_scales, x.b, x.b_scales, x.c
        return [Launch(self.kernel, self.grid(tiles), *arguments, **tiles)]

    def values(self, xp, packed, scales):
        codes = xp.asarray(xp.stack([packed & 15, packed >> 4], -1), dtype=xp.int32)
        runs = xp.asarray(FLOAT4_VALUES, dtype=xp.float32)[codes].reshape(len(packed), -1, RUN)
        factors = 2.0 ** (xp.asarray(scales, dtype=xp.float32) - 127)
        return (runs * factors[..., None]).reshape(len(packed), self.k)

    def reference(self, xp, x):
        return {"c": self.values(xp, x.a, x.a_scales) @ self.values(xp, x.b, x.b_scales).T}

    def amount(self):
        return self.n * (self.k // 2 + self.k // RUN)

    def small(self):
        return replace(self, m=16, n=32, k=512, tiles=table("TM TN TK", (16, 32, 256)))


@dataclass(frozen=True)
class BlockScaled(Gemm):
    row_major_scales: bool = False  # cuBLAS takes those of `a` only in columns

    def arrays(self, make):
        groups = self.k // GROUP
        shape = (self.m, groups) if self.row_major_scales else (groups, self.m)
        a_scales = make.normal(*shape, dtype="float32")
        return {
            "a": make.normal(self.m, self.k, dtype="float8_e4m3fn"),
            "b": make.normal(self.n, self.k, dtype="float8_e4m3fn"),
            "a_scales": a_scales if self.row_major_scales else a_scales.T,
            "b_scales": make.normal(self.n // GROUP, groups, dtype="float32"),
            "c": make.output(self.m, self.n),
        }

    def launches(self, x, **tiles):
        arguments = x.a, x.b, x.a_scales, x.b_scales, x.c
        return [Launch(self.kernel, self.grid(tiles), *arguments, **tiles)]

    def reference(self, xp, x):
        a = x.a.reshape(self.m, -1, GROUP) * x.a_scales[:, :, None]
        b = x.b.reshape(self.n // GROUP, GROUP, -1, GROUP) * x.b_scales[:, None, :, None]
        return {"c": a.reshape(self.m, self.k) @ b.reshape(self.n, self.k).T}

    def small(self):
        return replace(self, m=64, n=128, k=384, tiles=table("TM TN", (64, 64)))


FEW_ROWS = table("TM TN TK", (16, 64, 512), (16, 64, 1024), (16, 32, 512), (8, 64, 512))
INT4_TILES = {
    1: FEW_ROWS,
    16: FEW_ROWS[:3],
    128: table("TM TN TK", (128, 64, 128), (128, 64, 256), (64, 128, 128)),
    4096: table("TM TN TK", (256, 128, 64), (128, 128, 128), (128, 256, 64), (256, 128, 128)),
}
INT4 = [
    Int4(f"int4_{m}_rows", int4_matmul, tiles, m=m, n=8192, k=8192)
    for m, tiles in INT4_TILES.items()
]
FLOAT8 = BlockScaled(
    "float8_block_scales",
    block_scaled_matmul,
    table("TM TN", (128, 128), (256, 128), (128, 256), (64, 128)),
    k=7168,
)
WORKLOADS = [
    *INT4,
    *(each.spelled(f"{each.name}_weights_first", int4_matmul_weights_first) for each in INT4),
    Float4("float4_1_rows", float4_matmul, FEW_ROWS[::-1], m=1, n=8192, k=8192),
    Float4("float4_16_rows", float4_matmul, FEW_ROWS[:3], m=16, n=8192, k=8192),
    FLOAT8,
    FLOAT8.spelled("float8_row_major_scales", row_major_scales=True),
]
