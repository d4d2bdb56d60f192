"""How many queries and keys a tile of attention has, on each card."""

from __future__ import annotations

import math
from functools import lru_cache

import tile
from tile.kernels.arrays import PLANS, PROCESSORS
from tile.kernels.attention_forward import Form
from tile.kernels.cards import Family, family_of, is_small
from tile.kernels.scoring import Mask, padded_head

Tile = tuple[int, int]

# By bytes in an element and the largest head size.
_TILES: dict[int, dict[int, Tile]] = {
    2: {64: (128, 128), 128: (128, 128), 256: (128, 64), 512: (64, 32)},
    4: {64: (64, 64), 128: (64, 32), 256: (32, 32), 512: (16, 16)},
    8: {64: (32, 32), 128: (32, 32), 256: (16, 16), 512: (8, 8)},
}
# What 16-bit floats take instead, by family and whether its shared memory is small. A warp of
# `mma.sync` wants 32 queries: in two blocks of 128, or else in one of 256.
_OWN_TILES: dict[tuple[Family, bool], dict[int, Tile]] = {
    (Family.TURING, True): {64: (128, 96), 128: (128, 64), 256: (128, 32)},
    (Family.AMPERE, False): {64: (128, 80), 128: (128, 64)},
    (Family.AMPERE, True): {64: (128, 96), 256: (128, 32)},
    (Family.BLACKWELL, False): {64: (128, 96)},
    (Family.BLACKWELL, True): {64: (128, 96), 256: (128, 32)},
}
_TALL_TILES: dict[tuple[Family, bool], dict[int, Tile]] = {
    (Family.AMPERE, True): {128: (256, 64)},
    (Family.HOPPER, False): {64: (192, 128)},
    (Family.BLACKWELL, False): {128: (256, 64)},
    (Family.BLACKWELL, True): {128: (256, 64)},
}
# By bytes in an element and the largest head size: the queries and keys in a tile of
# `differentiate`, and in one of `differentiate_queries`.
_BACKWARD_TILES: dict[int, dict[int, tuple[Tile, Tile]]] = {
    2: {
        128: ((64, 128), (128, 64)),
        192: ((64, 64), (128, 64)),
        256: ((64, 64), (128, 32)),
        512: ((32, 32), (64, 16)),
    },
    4: {
        64: ((32, 64), (64, 32)),
        128: ((32, 32),) * 2,
        256: ((16, 32), (32, 16)),
        512: ((16, 16),) * 2,
    },
    8: {64: ((32, 32),) * 2, 128: ((16, 16),) * 2, 256: ((8, 16), (16, 8)), 512: ((8, 8),) * 2},
}
_BACKWARD_ON_TURING = {64: ((32, 128), (128, 32)), 256: ((32, 32), (32, 32))}
_SHORT_SEQUENCE = 256  # up to which large tiles of packed sequences are mostly padding


@lru_cache(maxsize=PLANS)
def _forms(
    itemsize: int,
    size: int,
    value_size: int,
    repeats: tuple[bool, ...],
    mask: Mask,
    has_cap: bool,
    kind: tuple[Family, bool],
) -> tuple[Form, Form, Form, Form]:
    """The tallest; those of at most 128 and 64 queries; and that of at most 64 keys too."""
    size, value_size = padded_head(size), padded_head(value_size)
    largest = value_size if value_size == 128 and size <= 192 else max(size, value_size)
    head = next(most for most in _TILES[itemsize] if most >= largest)
    own, taller = (x.get(kind, {}) if itemsize == 2 else {} for x in (_OWN_TILES, _TALL_TILES))
    queries, keys = own.get(head, _TILES[itemsize][head])
    has_room = size <= head and not ((has_cap or repeats) and head > 64)
    tall = taller[head] if has_room and head in taller else (queries, keys)
    if repeats[-2:] == (False, False):  # the tiles of the bias need room too
        tall = queries, keys = queries, min(keys, 64)

    def form(rows: int, columns: int) -> Form:
        return Form(rows, columns, size, value_size, mask, repeats)

    few = min(queries, 64)
    return form(*tall), form(queries, keys), form(few, keys), form(few, min(keys, 64))


def choose_form(
    q: tile.ArrayLayout,
    v: tile.ArrayLayout,
    bias: tile.ArrayLayout | None,
    mask: Mask,
    has_cap: bool,
    length: int,
) -> Form:
    """`length` is that of the queries, or their mean if they are packed."""
    shape, repeats = q.shape, tuple(extent == 1 for extent in bias.shape) if bias else ()
    sizes, card = (q.dtype.itemsize, shape[-1], v.shape[-1]), q.card
    kind = family_of(card), is_small(card)
    tall, medium, short, small = _forms(*sizes, repeats, mask, has_cap, kind)
    if (is_packed := len(shape) == 3) and length <= _SHORT_SEQUENCE:
        return small
    if length <= 64 or math.prod(shape[:-1]) <= 64 * PROCESSORS:
        return short
    # What the taller tile adds.
    padding = (tall.queries - 128) // 2 if is_packed else -length % tall.queries - -length % 128
    return medium if padding > length // 12 else tall


def backward_tiles(q: tile.ArrayLayout, size: int, has_bias: bool) -> tuple[Tile, Tile]:
    """`size` is the larger of the heads', padded."""
    card, table = q.card, _BACKWARD_TILES[q.dtype.itemsize]
    family = family_of(card)
    if family is Family.TURING and q.dtype.itemsize == 2:
        table = table | _BACKWARD_ON_TURING
    own, other = table[min(most for most in table if most >= size)]
    is_orin = card is not None and card.arch == "sm_87"  # where ptxas spills the larger tile
    is_tight = is_small(card) or is_orin or (has_bias and family is not Family.HOPPER)
    # With fewer queries, there is room for all the keys at once.
    return (32, 128) if is_tight and own == (64, 128) and size > 64 else own, other
