"""Each fast path that is declined has a note in `explain()`, and following its cure ends that.

A case is a kernel that meets the decline, or with `cured` has the cure applied. Its arrays are
large and blank, since it is only compiled.
"""

import math

import numpy as np
import pytest

import tile
from tests.lowering.support import product

Bool = tile.Constant[bool]
CASES = {}


def blank(*shape, dtype=np.float16):
    return np.empty(shape or (1024, 1024), dtype)


def decline(note, cure, arch="sm_90", arrays=None, options=None):
    """`arrays` and `options` are functions of `cured`, for what differs outside the kernel."""

    def add(function):
        def explain(cured):
            given = {"a": blank(), "b": blank(), "c": blank()} | (arrays(cured) if arrays else {})
            kernel = tile.kernel(function, **(options(cured) if options else {}))
            return kernel.compile(**given, cured=cured, arch=arch).explain()

        CASES[f"{function.__name__}: {note} on {arch}"] = explain, note, cure
        return function

    return add


def left(a, k, shape=(128, 64)):
    return tile.load(a, (tile.bid(0), k), shape)


def right(b, k, shape=(64, 128), **options):
    return tile.load(b, (k, tile.bid(1)), shape, **options)


def summed(a, step, shape=(128, 128)):
    """`step` takes the trip and the sum so far."""
    acc = tile.zeros(shape, tile.float32)
    for k in range(a.shape[1] // 64):
        acc = step(k, acc)
    return acc


def gemm(a, b, m=128, n=128, depth=64):
    return summed(
        a, lambda k, acc: tile.mma(left(a, k, (m, depth)), right(b, k, (depth, n)), acc), (m, n)
    )


def with_right(a, c, operand):
    finish(c, summed(a, lambda k, acc: tile.mma(left(a, k), operand(k), acc)))


def finish(c, acc):
    tile.store(c, (tile.bid(0), tile.bid(1)), acc.astype(c.dtype))


def positions(i, size):
    return i * size + tile.arange(size)


def attend(a, b, c, mask=lambda scores, j: scores, keys=128, size=64, stops=lambda *_: False):
    queries, acc = left(a, 0, (128, size)), tile.zeros((128, size), tile.float32)
    top = tile.full((128, 1), -math.inf, tile.float32)
    for j in range(b.shape[0] // keys):
        scores = mask(product(queries, tile.load(b, (j, 0), (keys, size)).T), j)
        new_top = tile.maximum(top, scores.max(1, keepdims=True))
        weights = tile.exp2(scores - new_top).astype(b.dtype)
        acc = tile.mma(weights, tile.load(b, (j, 1), (keys, size)), acc * tile.exp2(top - new_top))
        top = new_top
        if stops(top, acc):
            break
    finish(c, acc)


# Arrays


def misaligned(name):
    return lambda cured: {name: blank(1024, 1024 if cured else 1026)}


def of_dtype(bad, good, names="ab"):
    return lambda cured: {name: blank(dtype=good if cured else bad) for name in names}


@decline("(no TMA: the array's rows", "multiples of 16", arrays=misaligned("a"))
@decline("by cp.async in 4-byte", "multiples of 16", "sm_80", arrays=misaligned("a"))
@decline("store has no TMA: the array's rows", "multiples of 16", arrays=misaligned("c"))
@decline(
    "store has no TMA: the array has no contiguous axis",
    "contiguous",
    arrays=lambda cured: {"c": blank()[:, :: 1 if cured else 2]},
)
@decline(
    "rows do not end at multiples of 16",
    "length of the rows",
    arrays=lambda cured: {"c": blank()[:, : 1000 if cured else 1001]},
)
@decline(
    "a stride that is not positive",
    "copy",
    arrays=lambda cured: {"a": blank()[:: 1 if cured else -1]},
)
@decline("product by multiply-adds", "Tensor cores take", arrays=of_dtype(np.float32, np.float16))
@decline(
    "right operand goes through registers",
    "contiguous along K",
    arrays=lambda cured: (
        dict.fromkeys("ab", blank(dtype=tile.float8_e4m3fn.numpy))
        | ({"b": blank(dtype=tile.float8_e4m3fn.numpy).T} if cured else {})
    ),
)
@decline(
    "not a multiple of 4", "4, 8, 12 or 16", options=lambda cured: {"warps": 4 if cured else 2}
)
@decline("is done 3 times", "`warps`", options=lambda cured: {"warps": 8 if cured else 12})
@decline(
    "single stage",
    "`blocks_per_sm`",
    "sm_80",
    options=lambda cured: {"blocks_per_sm": 2 if cured else 3},
)
@decline(
    "bytes spilled",
    "`blocks_per_sm`",
    "sm_80",
    options=lambda cured: {"blocks_per_sm": 1 if cured else 3},
)
@decline("bytes spilled", "`warps`", options=lambda cured: {"warps": None if cured else 2})
def plain(a, b, c, cured: Bool):
    finish(c, gemm(a, b))


@decline("load in 4-byte accesses", "multiples of 16", arrays=misaligned("a"))
@decline("is done 3 times", "`warps`", options=lambda cured: {"warps": 4 if cured else 6})
def copy(a, b, c, cured: Bool):
    finish(c, left(a, 0, (32, 64)))


@decline(
    "a thread keeps more",
    "more `warps`",
    options=lambda cured: {"warps": 16 if cured else None},
)
def long_lived_rows(a, b, c, cured: Bool):
    x = left(a, 0, (1, 4096)).astype(tile.float32)
    rows = tuple(tile.sqrt(x + k) for k in tile.static_iter(range(12)))
    top = 0.0
    for row in tile.static_iter(rows):
        top = tile.max(row + top)
    for k in tile.static_iter(range(12)):
        tile.store(c, (k, 0), (rows[k] - top).astype(c.dtype))


@decline(
    "ptxas chose to spill",
    "blocks_per_sm=1",
    "sm_80",
    options=lambda cured: {"warps": 17, "blocks_per_sm": 1 if cured else None},
)
def few_registers(a, b, c, cured: Bool):
    x = left(a, 0, (4, 256)).astype(tile.float64)
    finish(c, tile.exp(x) / tile.log(x))


# Loads


@decline("its padding is not zero", "Pad with zero")
def padded(a, b, c, cured: Bool):
    with_right(a, c, lambda k: right(b, k, padding_value=0 if cured else 1))


@decline("it has a memory order", "separate atomic")
def ordered(a, b, c, cured: Bool):
    def operand(k):
        if cured:
            return right(b, k)
        return tile.load(b, (k, 0), (64, 128), memory_order="RELAXED", memory_scope="DEVICE")

    with_right(a, c, operand)


@decline("it is a gather", "boxes")
def gathered(a, b, c, cured: Bool):
    def gather(k):
        return tile.gather(b, ((positions(k, 64) % 1000)[:, None], tile.arange(128)[None, :]))

    with_right(a, c, lambda k: right(b, k) if cured else gather(k))


@decline("chosen by a branch", "Choose an index")
def chosen_array(a, b, c, cured: Bool):
    is_odd, source = tile.bid(2) % 2, b
    if is_odd and not cured:
        source = a
    with_right(a, c, lambda k: right(source, k + is_odd))


@decline("load waits for a write", "out of the loop")
def written_in_every_trip(a, b, c, cured: Bool):
    def operand(k):
        if not cured:
            tile.store(b, (k, 0), tile.zeros((1, 8), b.dtype))
        return right(b, k)

    with_right(a, c, operand)


@decline("it lies outside the loops of products", "on the way to one store")
def loaded_as_the_start_of_a_sum(a, b, c, cured: Bool):
    start = tile.load(b, (tile.bid(0), tile.bid(1)), (128, 128)).astype(tile.float32)
    acc = tile.zeros(start.shape, start.dtype) if cured else start
    for k in range(a.shape[1] // 64):
        acc = tile.mma(left(a, k), right(a, k), acc)
    finish(c, acc + start if cured else acc)


@decline(
    "load is not pipelined: the array's rows",
    "multiples of 16",
    arrays=lambda cured: {"b": blank(1024, 1024 if cured else 1025)},
)
def added_in_the_epilogue(a, b, c, cured: Bool):
    finish(c, gemm(a, a) + tile.load(b, (tile.bid(0), tile.bid(1)), (128, 128)))


# Operands that pass through registers


@decline("made in different ways", "load the tile just before")
def carried_from_zeros(a, b, c, cured: Bool):
    acc, y = tile.zeros((128, 128), tile.float32), tile.zeros((64, 128), b.dtype)
    for k in range(a.shape[1] // 64):
        acc = tile.mma(left(a, k), right(b, k - 1) if cured else y, acc)
        y = right(b, k)
    finish(c, acc)


@decline("may be written meanwhile", "does not write")
def carried_from_a_written_array(a, b, c, cured: Bool):
    source = b if cured else c
    acc, y = tile.zeros((128, 128), tile.float32), right(source, 0)
    for k in range(a.shape[1] // 64):
        acc, y = tile.mma(left(a, k), y, acc), right(source, k + 1)
    finish(c, acc)


def pages(b, k, *lengths):
    return tuple(
        tile.load(b, (3 * k + i, 0), (n, 128)) for i, n in tile.static_iter(enumerate(lengths))
    )


@decline("not all of them are loads", "`cat` the loads first")
def computed_pieces(a, b, c, cured: Bool):
    def operand(k):
        first, second = pages(b, k, 32, 32)
        return (
            abs(tile.cat((first, second), 0)) if cured else tile.cat((abs(first), abs(second)), 0)
        )

    with_right(a, c, operand)


@decline("their lengths differ", "one length")
def unequal_pieces(a, b, c, cured: Bool):
    lengths = (16, 16, 16, 16) if cured else (32, 16, 16)
    with_right(a, c, lambda k: tile.cat(pages(b, k, *lengths), 0))


@decline("does more than cut off the end", "positions < n")
def masked_from_the_start(a, b, c, cured: Bool):
    def operand(k):
        rows = positions(k, 64)[:, None]
        return tile.where(rows < tile.bid(2) if cured else rows >= tile.bid(2), right(b, k), 0)

    with_right(a, c, operand)


@decline("may fall inside 16 bytes", "multiple of 16 bytes")
def masked_within_rows(a, b, c, cured: Bool):
    bound = tile.bid(2) * (8 if cured else 1)
    with_right(a, c, lambda k: tile.where(tile.arange(128)[None, :] < bound, right(b, k), 0))


@decline("also used without it", "masked tile everywhere")
def masked_for_one_use(a, b, c, cured: Bool):
    def step(k, acc):
        y = right(b, k)
        masked = tile.where(positions(k, 64)[:, None] < tile.bid(2), y, 0)
        return tile.mma(left(a, k + 1), masked if cured else y, tile.mma(left(a, k), masked, acc))

    finish(c, summed(a, step))


@decline("masked in registers: its array is written", "another array")
def masked_in_place(a, b, c, cured: Bool):
    def operand(k):
        return tile.where(positions(k, 64)[:, None] < tile.bid(2), right(b, k), 0)

    with_right(a, c if cured else b, operand)


@decline("is not transposed", "columns a multiple of 64")
def narrow_computed_operand(a, b, c, cured: Bool):
    n = 64 if cured else 32
    step = lambda k, acc: tile.mma(left(a, k), abs(right(b, k, (64, n))), acc)  # noqa: E731
    finish(c, summed(a, step, (128, n)))


# Products


@decline("rows, not a multiple of 64", "multiple of 64")
def few_rows(a, b, c, cured: Bool):
    finish(c, gemm(a, b, m=64 if cured else 32))


@decline("product by multiply-adds", "inner size")
def shallow(a, b, c, cured: Bool):
    finish(c, gemm(a, b, 32, 32, 16 if cured else 4))


@decline("are not taken in parts", "smaller tile along K")
@decline("single stage", "smaller tiles")
def deep_and_shared(a, b, c, cured: Bool):
    def step(k, acc):
        x = left(a, k, (128, 64 if cured else 512))
        return tile.mma(x, x.T, acc) + x.max(1, keepdims=True)

    finish(c, summed(a, step))


@decline("needs all of an axis", "smaller tiles")
@decline("bytes spilled", "smaller tiles")
def reduced_both_ways(a, b, c, cured: Bool):
    acc = gemm(a, b, 128 if cured else 256, 128 if cured else 256, 16)
    finish(c, acc - acc.max())


@decline("lie under a branch", "before the products")
def products_in_both_arms(a, b, c, cured: Bool):
    def step(k, acc):
        if cured:
            return tile.mma(left(a, k), right(b, k if k % 3 else 0), acc)
        if k % 3:
            return tile.mma(left(a, k), right(b, k), acc)
        return tile.mma(left(a, k), right(b, 0), acc)

    finish(c, summed(a, step))


@decline("lie in an inner loop", "static_iter")
def nested_products(a, b, c, cured: Bool):
    def more(scores, j):
        for k in tile.static_iter(range(2 * cured)):
            scores = tile.mma(left(a, k + 1), right(b, j + k), scores)
        for k in range(0 if cured else 2):
            scores = tile.mma(left(a, k + 1), right(b, j + k), scores)
        return scores

    attend(a, b, c, more)


@decline("would not fit the registers", "smaller tiles")
def wide_attention(a, b, c, cured: Bool):
    attend(a, b, c, keys=128 if cured else 256)


@decline("whether the loop goes on", "counters")
def attention_with_a_late_exit(a, b, c, cured: Bool):
    attend(a, b, c, stops=lambda top, acc: tile.bid(2) > 9 if cured else tile.max(acc) > 9)


@decline("no test on scalars", "under an `if`")
def masked_by_inequality(a, b, c, cured: Bool):
    def mask(scores, j):
        if not cured or j == tile.bid(0):
            is_other = positions(tile.bid(0), 128)[:, None] != positions(j, 128)
            scores = tile.where(is_other, scores, -math.inf)
        return scores

    attend(a, b, c, mask)


@decline("does not cut: it is added", "where(mask, x, -inf)")
def masked_by_adding(a, b, c, cured: Bool):
    def mask(scores, j):
        seen = positions(tile.bid(0), 128)[:, None] >= positions(j, 128)
        if cured:
            return tile.where(seen, scores, -math.inf)
        return scores + tile.where(seen, 0.0, -math.inf)

    attend(a, b, c, mask)


@decline("ptxas: wgmma.mma_async instructions are serialized", "print")
def printing(a, b, c, cured: Bool):
    def operand(k):
        if not cured:
            print(k)
        return right(b, k)

    with_right(a, c, operand)


# Stores and atomics


@decline("rows are shorter than 32 bytes", "longer")
def short_rows(a, b, c, cured: Bool):
    finish(c, gemm(a, b, 512, 16 if cured else 8))


@decline("no room to stage it", "smaller tiles", options=lambda _: {"stages": 7})
def no_room_to_store(a, b, c, cured: Bool):
    finish(c, gemm(a, b, depth=32 if cured else 64))


@decline("there is no room for slots", "smaller tiles")
def no_room_for_what_is_read_once(a, b, c, cured: Bool):
    depth = 64 if cured else 256
    x = left(a, 0, (128, depth)) * left(a, 1, (128, depth)) + left(a, 2, (128, depth))
    finish(c, summed(a, lambda k, acc: tile.mma(x, right(b, k, (depth, 64)), acc), (128, 64)))


@decline("there is no room for slots", "smaller tiles", options=lambda _: {"stages": 7})
def no_room_for_a_side_input(a, b, c, cured: Bool):
    m = 64 if cured else 128

    def step(k, acc):
        x, y = left(a, k, (m, m // 2)), right(b, k, (m // 2, m))
        return tile.mma(x, y, acc) * left(b, k, (m, m))

    finish(c, summed(a, step, (m, m)))


@decline("no room for a second one", "smaller tiles", options=lambda _: {"stages": 7})
def no_room_for_a_computed_operand(a, b, c, cured: Bool):
    depth = 32 if cured else 48

    def step(k, acc):
        x, y = left(a, k, (128, depth)), right(b, k, (depth, 192))
        return tile.mma(abs(x), abs(y), acc)

    finish(c, summed(a, step, (128, 192)))


def box(stride=1):
    return positions(tile.bid(0), 128)[:, None] * stride, positions(tile.bid(1), 128)[None, :]


@decline("its old values are used", "result")
def fetching_atomic(a, b, c, cured: Bool):
    old = tile.atomic_add(c, box(), gemm(a, a).astype(c.dtype), memory_order="RELAXED")
    if not cured:
        finish(b, old)


@decline("it orders other accesses", "RELAXED")
def releasing_atomic(a, b, c, cured: Bool):
    tile.store(b, (0, 0), 1)
    order = "RELAXED" if cured else "RELEASE"
    tile.atomic_add(c, box(), gemm(a, a).astype(c.dtype), memory_order=order)


@decline("it has a mask, or its indices are not a box", "consecutive")
def strided_atomic(a, b, c, cured: Bool):
    tile.atomic_add(c, box(1 if cured else 2), gemm(a, b).astype(c.dtype))


@decline("TMA has no add of float64", "float32", arrays=of_dtype(np.float64, np.float32, "c"))
def atomic(a, b, c, cured: Bool):
    tile.atomic_add(c, box(), gemm(a, b).astype(c.dtype))


@pytest.mark.parametrize("name", CASES)
def test_a_decline_has_a_note_and_a_cure_that_works(name):
    explain, note, cure = CASES[name]
    sections = [text for text, _ in explain(False).sections if note in text]
    assert sections, explain(False)
    advice = [line for text in sections for line in text.splitlines() if line.startswith("  ->")]
    assert any(cure in line for line in advice), sections
    assert note not in explain(True)


def advice_for(kernel, *arguments, arch="sm_90"):
    return [
        x.advice
        for x in tile.kernel(kernel).compile(*arguments, arch=arch).program.notes
        if x.advice
    ]


def test_alignment_is_not_advised_where_it_would_not_help():
    def short_rows(x, out):
        tile.store(out, (0, 0), tile.load(x, (0, 0), (1024, 2)))

    def scattered(x, out):
        tile.store(out, 0, tile.gather(x, tile.arange(4096) * 7 % 1000))

    def relaxed(x, out):
        tile.store(out, 0, tile.load(x, 0, 4096, memory_order="RELAXED", memory_scope="DEVICE"))

    assert not advice_for(short_rows, blank(), blank())
    assert not advice_for(scattered, blank(4096), blank(4096))
    assert not advice_for(relaxed, blank(4096), blank(4096))
    assert not advice_for(gathered, blank(), blank(), blank(), False, arch="sm_80")


def test_a_refusal_lists_the_tiles_that_take_shared_memory():
    def transpose(x, out):
        tile.store(out, (0, 0), tile.load(x, (0, 0), (128, 128)).T)

    kernel, x = tile.kernel(transpose, blocks_per_sm=8, warps=8), blank(dtype=np.float32)
    with pytest.raises(tile.TileUnsupportedFeatureError, match=r"line \d+: float32\[128, 128\]"):
        kernel.compile(x, x.copy())
