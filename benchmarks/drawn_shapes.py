"""Matrix products of the kinds that people run, drawn from a seed."""

import math
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import tile

REPORTED_SEED = 1  # which no plan was fitted on
EACH_FAMILY = 16
MOST_OPERATIONS = 1.5e12  # of one product, so that a short run times each many times

# The width, the feed-forward width and the width of q, k and v together.
MODELS = {
    "GPT-2": (768, 3072, 2304),
    "BERT large": (1024, 4096, 3072),
    "Qwen2.5 1.5B": (1536, 8960, 2048),
    "Llama 3.2 1B": (2048, 8192, 3072),
    "Phi-3 mini": (3072, 8192, 9216),
    "Qwen2.5 7B": (3584, 18944, 4608),
    "Llama 2 7B": (4096, 11008, 12288),
    "Llama 3 8B": (4096, 14336, 6144),
    "Llama 2 13B": (5120, 13824, 15360),
    "DeepSeek-V3": (7168, 2048, 1536),  # an expert, and the latent queries
    "Llama 3 70B": (8192, 28672, 10240),
}


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    layout: str  # for a and for b: N if it is row-major, and T if it is a transposed view
    batch: int = 1

    def __str__(self):
        return f"{f'{self.batch} of ' * (self.batch > 1)}{self.m}x{self.n}x{self.k} {self.layout}"

    @property
    def operations(self):
        return 2 * self.batch * self.m * self.n * self.k

    def arrays(self, make):
        """a, b and the result, from a function that makes a row-major array of extents."""
        batch = (self.batch,) * (self.batch > 1)

        def matrix(rows, columns, order):
            if order == "N":
                return make(*batch, rows, columns)
            return make(*batch, columns, rows).mT

        a, b = matrix(self.m, self.k, self.layout[0]), matrix(self.k, self.n, self.layout[1])
        return a, b, matrix(self.m, self.n, "N")


class _Dice(random.Random):
    def size(self, low, high, multiple=1):
        """Each octave is as likely as any other."""
        size = math.exp(self.uniform(math.log(low), math.log(high)))
        return round(size / multiple) * multiple

    def layer(self):
        """Its outputs and its inputs."""
        width, inner, qkv = self.choice(list(MODELS.values()))
        return self.choice([(qkv, width), (width, width), (inner, width), (width, inner)])

    def layout(self):
        return self.choice(["NN", "NT", "TN", "TT"])

    def tokens(self, low, high):
        return Shape(self.size(low, high), *self.layer(), self.choice(["NT", "NT", "NN"]))

    def sizes(self, low, high, multiple):
        return Shape(*(self.size(low, high, multiple) for _ in range(3)), self.layout())

    def short(self):
        m, n = (self.size(1024, 16384, 64) for _ in range(2))
        return Shape(m, n, self.size(32, 512, 16), self.layout())


FAMILIES = {
    "decoding": lambda dice: dice.tokens(1, 64),
    "prompts": lambda dice: dice.tokens(100, 6000),
    "weight_gradients": lambda dice: Shape(*dice.layer(), dice.size(100, 6000), "TN"),
    "any_sizes": lambda dice: dice.sizes(256, 8192, 8),
    "short_k": _Dice.short,
    "batches": lambda dice: dice.sizes(64, 2048, 32)._replace(batch=dice.size(2, 128)),
    "odd_sizes": lambda dice: dice.sizes(256, 8192, 1),
}


def draw(family, seed):
    dice, shapes = _Dice(f"{family} {seed}"), {}
    while len(shapes) < EACH_FAMILY:
        if (shape := FAMILIES[family](dice)).operations <= MOST_OPERATIONS:
            shapes[shape] = None
    return list(shapes)


def _multiply_once(shape):
    tile.kernels.matmul(*shape.arrays(lambda *extents: tile.empty(extents, tile.bfloat16)))
    tile.synchronize()


def compile_all(shapes):
    """On all cores, which fills the disk caches."""
    workers = min(os.cpu_count(), 12)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_multiply_once, shapes))
