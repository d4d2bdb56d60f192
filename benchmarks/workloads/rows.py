"""Steps of training that are bound by memory, and loop over or along rows."""

import math
from dataclasses import dataclass, replace

import tile
from benchmarks.workloads.workload import PROCESSORS, Int, Launch, Widened, Workload, clear, table


@tile.kernel
def cross_entropy(logits, labels, losses, d_logits, TN: Int):
    """Each row's loss, and its gradient."""
    row, trips = tile.bid(0), tile.cdiv(logits.shape[1], TN)

    def part(j):
        return tile.load(logits, (row, j), (1, TN), padding_value=-math.inf).astype(tile.float32)

    top, total = -math.inf, 0.0
    for j in range(trips):
        x = part(j)
        new_top = tile.maximum(top, x.max())
        top, total = new_top, total * tile.exp(top - new_top) + tile.exp(x - new_top).sum()
    label, log_sum = tile.load(labels, row, ()), top + tile.log(total)
    tile.store(losses, row, log_sum - tile.load(logits, (row, label), ()))
    for j in range(trips):
        gradient = tile.exp(part(j) - log_sum) - (j * TN + tile.arange(TN) == label)
        tile.store(d_logits, (row, j), gradient.astype(d_logits.dtype))


@tile.kernel
def rms_norm_backward(x, weight, scales, d_y, d_x, d_weight, WIDTH: Int, TM: Int):
    """`scales` has each row's reciprocal root mean square. Adds to `d_weight`."""
    w = tile.load(weight, 0, WIDTH).astype(tile.float32)
    total = tile.zeros(WIDTH, tile.float32)
    for i in range(tile.bid(0), tile.cdiv(x.shape[0], TM), tile.num_blocks(0)):
        scale = tile.load(scales, i, TM)[:, None]
        normed = tile.load(x, (i, 0), (TM, WIDTH)) * scale
        gradient = tile.load(d_y, (i, 0), (TM, WIDTH)).astype(tile.float32)
        along = tile.mean(gradient * w * normed, axis=1, keepdims=True)
        tile.store(d_x, (i, 0), ((gradient * w - normed * along) * scale).astype(d_x.dtype))
        total += tile.sum(gradient * normed, axis=0)
    d_weight.tiled_view(WIDTH).atomic_store_add(0, total)


@tile.kernel
def layer_norm_weight_gradients(x, means, scales, d_y, d_weight, d_bias, TM: Int, TN: Int):
    """Adds to `d_weight` and `d_bias`."""
    j = tile.bid(0)
    for_weight, for_bias = tile.zeros((TM, TN), tile.float32), tile.zeros((TM, TN), tile.float32)
    for i in range(tile.bid(1), tile.cdiv(x.shape[0], TM), tile.num_blocks(1)):
        mean, scale = tile.load(means, i, TM)[:, None], tile.load(scales, i, TM)[:, None]
        gradient = tile.load(d_y, (i, j), (TM, TN)).astype(tile.float32)
        for_weight += gradient * (tile.load(x, (i, j), (TM, TN)) - mean) * scale
        for_bias += gradient
    d_weight.tiled_view(TN).atomic_store_add(j, for_weight.sum(axis=0))
    d_bias.tiled_view(TN).atomic_store_add(j, for_bias.sum(axis=0))


@dataclass(frozen=True)
class Rows(Workload):
    rows: int = 16384
    width: int = 4096

    unit = "GB/s"

    def small(self):
        extents = {"TM": 2, "TN": 128, "BLOCKS": 2}
        tiles = {name: extents[name] for name in self.tiles[0]}
        return replace(self, rows=6, width=min(self.width // 16, 320), tiles=(tiles,))


class CrossEntropy(Rows):
    def arrays(self, make):
        return {
            "logits": make.normal(self.rows, self.width, scale=4.0),
            "labels": make.integers(self.width, self.rows),
            "losses": make.output(self.rows, dtype="float32"),
            "d_logits": make.output(self.rows, self.width),
        }

    def launches(self, x, **tiles):
        return [Launch(self.kernel, self.rows, x.logits, x.labels, x.losses, x.d_logits, **tiles)]

    def reference(self, xp, x):
        weights, labelled = xp.exp(x.logits), (xp.arange(self.rows), x.labels)
        weights /= weights.sum(-1)[:, None]
        losses = -xp.log(weights[labelled])
        weights[labelled] -= 1
        return {"losses": losses, "d_logits": weights}

    def amount(self):
        return 4 * self.rows * self.width


class RmsNormBackward(Rows):
    def arrays(self, make):
        return {
            "x": make.normal(self.rows, self.width),
            "weight": make.normal(self.width),
            "scales": make.normal(self.rows, dtype="float32"),
            "d_y": make.normal(self.rows, self.width),
            "d_x": make.output(self.rows, self.width),
            "d_weight": make.output(self.width, dtype="float32"),
        }

    def complete(self, xp, x):
        x.scales[:] = (Widened(xp, x).x ** 2).mean(-1) ** -0.5

    def launches(self, x, BLOCKS, TM):
        arguments = x.x, x.weight, x.scales, x.d_y, x.d_x, x.d_weight, self.width, TM
        return [clear(x.d_weight), Launch(self.kernel, BLOCKS, *arguments)]

    def reference(self, xp, x):
        normed, weighted = x.x * x.scales[:, None], x.d_y * x.weight
        d_x = (weighted - normed * (weighted * normed).mean(-1)[:, None]) * x.scales[:, None]
        return {"d_x": d_x, "d_weight": (x.d_y * normed).sum(0)}

    def amount(self):
        return 6 * self.rows * self.width


class LayerNormWeightGradients(Rows):
    def arrays(self, make):
        return {
            "x": make.normal(self.rows, self.width),
            "means": make.normal(self.rows, dtype="float32"),
            "scales": make.normal(self.rows, dtype="float32"),
            "d_y": make.normal(self.rows, self.width),
            "sums": make.output(2, self.width, dtype="float32"),
        }

    def launches(self, x, BLOCKS, **tiles):
        columns = tile.cdiv(self.width, tiles["TN"])
        grid = columns, tile.cdiv(BLOCKS, columns)
        arguments = x.x, x.means, x.scales, x.d_y, *x.sums
        return [clear(x.sums), Launch(self.kernel, grid, *arguments, **tiles)]

    def reference(self, xp, x):
        normed = (x.x - x.means[:, None]) * x.scales[:, None]
        return {"sums": xp.stack([(x.d_y * normed).sum(0), x.d_y.sum(0)])}

    def amount(self):
        return 4 * self.rows * self.width


WHOLE_ROWS = table(
    "TM BLOCKS", (1, 4 * PROCESSORS), (1, 2 * PROCESSORS), (2, 2 * PROCESSORS), (2, PROCESSORS)
)
LAYER_NORM = LayerNormWeightGradients(
    "layer_norm_weight_gradients",
    layer_norm_weight_gradients,
    table("TM TN BLOCKS", (32, 128, 512), (8, 512, 512), (16, 128, 1024), (32, 256, 256)),
)
WORKLOADS = [
    CrossEntropy(
        "cross_entropy",
        cross_entropy,
        table("TN", (8192,), (4096,), (16384,), (32768,)),
        rows=2048,
        width=128256,
    ),
    RmsNormBackward("rms_norm_backward_4096", rms_norm_backward, WHOLE_ROWS),
    RmsNormBackward("rms_norm_backward_5120", rms_norm_backward, WHOLE_ROWS, width=5120),
    LAYER_NORM,
    LAYER_NORM.spelled("layer_norm_sums_of_32x1024", tiles=table("TM TN BLOCKS", (32, 1024, 128))),
]
