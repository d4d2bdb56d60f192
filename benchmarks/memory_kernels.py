"""Kernels bound by memory, each written the obvious way.

With GATHER they use `gather` and `scatter` on `arange` indices in place of `load` and `store`.
With CHECK false, the caller promises that every tile lies inside its array.
"""

import math

import tile

Int = tile.Constant[int]
Bool = tile.Constant[bool]


def positions(index, shape):
    first = index[0] * shape[0] + tile.arange(shape[0], dtype=tile.int32)
    if len(shape) == 1:
        return first
    second = index[1] * shape[1] + tile.arange(shape[1], dtype=tile.int32)
    return first[:, None], second[None, :]


def read(x, index, shape, GATHER, CHECK, padding=0):
    if GATHER:
        data = tile.gather(x, positions(index, shape), padding_value=padding, check_bounds=CHECK)
    else:
        mode = tile.PaddingMode.NEG_INF if padding else tile.PaddingMode.ZERO
        data = tile.load(x, index, shape, padding_mode=mode, check_bounds=CHECK)
    return data.astype(tile.float32)


def write(out, index, data, GATHER, CHECK):
    if GATHER:
        tile.scatter(out, positions(index, data.shape), data.astype(out.dtype), check_bounds=CHECK)
    else:
        tile.store(out, index, data.astype(out.dtype), check_bounds=CHECK)


@tile.kernel
def add(x, y, out, GATHER: Bool, CHECK: Bool, TILE: Int = 1024):
    at = (tile.bid(0),)
    total = read(x, at, (TILE,), GATHER, CHECK) + read(y, at, (TILE,), GATHER, CHECK)
    write(out, at, total, GATHER, CHECK)


@tile.kernel
def softmax(x, out, GATHER: Bool, CHECK: Bool, WIDTH: Int = 4096):
    at = tile.bid(0), 0
    row = read(x, at, (1, WIDTH), GATHER, CHECK, -math.inf)
    weights = tile.exp(row - tile.max(row))
    write(out, at, weights / tile.sum(weights), GATHER, CHECK)


@tile.kernel
def long_softmax(x, out, GATHER: Bool, CHECK: Bool, TILE: Int = 8192):
    """One walk along the row for its maximum and its sum, and one to write it."""
    row, steps = tile.bid(0), tile.cdiv(x.shape[1], TILE)
    top, total = tile.float32(-math.inf), tile.float32(0)
    for step in range(steps):
        part = read(x, (row, step), (1, TILE), GATHER, CHECK, -math.inf)
        new_top = tile.maximum(top, tile.max(part))
        total = total * tile.exp(top - new_top) + tile.sum(tile.exp(part - new_top))
        top = new_top
    for step in range(steps):
        part = read(x, (row, step), (1, TILE), GATHER, CHECK)
        write(out, (row, step), tile.exp(part - top) / total, GATHER, CHECK)


@tile.kernel
def rms_norm(x, weight, out, GATHER: Bool, CHECK: Bool, WIDTH: Int = 4096, eps=1e-5):
    at = tile.bid(0), 0
    row = read(x, at, (1, WIDTH), GATHER, CHECK)
    scale = tile.rsqrt(tile.sum(row * row) / x.shape[1] + eps)
    write(out, at, row * scale * read(weight, (0,), (WIDTH,), GATHER, CHECK), GATHER, CHECK)


@tile.kernel
def layer_norm(x, weight, bias, out, GATHER: Bool, CHECK: Bool, WIDTH: Int = 4096, eps=1e-5):
    at, width = (tile.bid(0), 0), x.shape[1]
    row = read(x, at, (1, WIDTH), GATHER, CHECK)
    is_real = tile.arange(WIDTH, dtype=tile.int32) < width
    centred = tile.where(is_real, row - tile.sum(row) / width, 0)
    normal = centred * tile.rsqrt(tile.sum(centred * centred) / width + eps)
    scaled = normal * read(weight, (0,), (WIDTH,), GATHER, CHECK)
    write(out, at, scaled + read(bias, (0,), (WIDTH,), GATHER, CHECK), GATHER, CHECK)


@tile.kernel
def transpose(x, out, GATHER: Bool, CHECK: Bool, TILE: Int = 64):
    i, j = tile.bid(0), tile.bid(1)
    write(out, (j, i), read(x, (i, j), (TILE, TILE), GATHER, CHECK).transpose(), GATHER, CHECK)


@tile.kernel
def total(x, out, GATHER: Bool, CHECK: Bool, TILE: Int = 8192):
    """Adds the sum of `x` to out[0]."""
    tile.atomic_add(out, 0, tile.sum(read(x, (tile.bid(0),), (TILE,), GATHER, CHECK)))
