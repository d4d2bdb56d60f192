"""Random kernels that are a single loop, since some schedules are only for such kernels."""

import tile
from tests.fuzz.epilogues import finish
from tests.fuzz.operands import Matrix, Side
from tests.fuzz.trips import maybe_interrupt, trips
from tests.fuzz.writer import Term


def activated_product(w):
    """A product with a long epilogue, which two teams would take turns at."""
    w.blocks = w.pick([5, 3, 1])
    dtype, (m, n) = w.pick([tile.float16, tile.bfloat16]), w.pick([(128, 128), (64, 192)])
    depth, count = w.pick([32, 16, 64]), w.pick([2, 1, 3, 7])
    left = Matrix(w, dtype, (m, depth), (w.blocks, count))
    right = Matrix(w, dtype, (depth, n), (count, 1))
    acc = Term("acc", tile.float32, (m, n))
    w.line(f"acc = tile.zeros({m, n}, tile.float32)")
    with trips(w, count, [acc]) as step:
        w.line(f"acc = tile.mma({left('tile.bid(0)', step)}, {right(step, 0)}, acc)")
    w.line("acc = tile.minimum(tile.maximum(abs(acc - 1) - 3, 1) * 2, 99)")
    finish(w, acc, 0, 1)


_WALKED = [(8, 256), (32, 32), (16, 24), (128, 64), (8, 8), (2, 1280), (3, 512)]


def walk_over_grid(w):
    """A loop with no product, whose trips are dealt out to the blocks."""
    shape, count = w.pick(_WALKED), w.pick([7, 2, 11])
    total = Term("total", tile.float32, shape)
    w.line(f"total = tile.zeros({shape}, tile.float32)")
    for _ in range(w.pick([1, 1, 2])):
        bounds = [f"tile.bid(0), n + {count}, tile.num_blocks(0)"] * 3
        bounds += [f"{count}, tile.bid(0), -tile.num_blocks(0)", "0, 9, 2 * tile.num_blocks(0)"]
        with w.block(f"for i in range({w.pick(bounds)}):"):
            for _ in range(w.pick([1, 2, 3])):
                dtype = w.pick([tile.float32, tile.float16, tile.bfloat16, tile.float64])
                x = Matrix(w, dtype, shape, (count, 1))("i", 0).to(tile.float32)
                factor = Side(w, tile.float32, shape, (count, 1))("i", 0) if w.one_in(3) else 1
                fold = w.pick(["", "", ".max(1, keepdims=True)", ".sum(0)"])
                w.line(f"total = ({x} * {factor}){fold} - total + 1")
                maybe_interrupt(w, "i", [total])
            if w.one_in(3):
                finish(w, total, "i", count)
    finish(w, total, 0, 1)
