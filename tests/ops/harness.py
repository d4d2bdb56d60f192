"""Running a function of tiles as a kernel, and comparing what comes out."""

import ml_dtypes
import numpy as np

import tile
from tile.dtypes import Kind
from tile.ir.builder import appending_to
from tile.ir.core import Value
from tile.ir.types import TileType
from tile.library.builtin import builtin
from tile.library.promotion import as_tile

INTEGERS = [getattr(tile, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [tile.float16, tile.bfloat16, tile.float32, tile.float64]
FLOAT8S = [tile.float8_e4m3fn, tile.float8_e5m2]
SCALES = [tile.float8_e8m0fnu, *[tile.float8_e5m3fnu] * hasattr(ml_dtypes, "float8_e5m3fnu")]


def _kernel(function, inputs, finish):
    """A kernel that loads whole arrays, and gives what `function` makes of them to `finish`."""

    @builtin
    def body(arrays):
        pairs = zip(arrays, inputs, strict=False)
        results = function(*(tile.load(array, (0,) * x.ndim, x.shape) for array, x in pairs))
        finish(results, arrays[len(inputs) :])

    @tile.kernel
    def evaluated(arrays):
        body(arrays)

    return evaluated


def _named(results):
    if isinstance(results, dict):
        return results
    return dict(enumerate(results if isinstance(results, tuple | list) else [results]))


def evaluate(function, *inputs, **hints):
    """Run `function` on the arrays as tiles, in one kernel, and return its tiles as arrays.

    It is ordinary Python, which runs at compile time. It gives a tile, a list or a dict of them.
    """
    outputs, returned = {}, []

    def allocate(results, _):
        returned.append(results)
        for name, result in _named(results).items():
            result = as_tile(result)
            # Not np.full, with which NumPy 2.1.0 crashes on narrow floats.
            outputs[name] = np.ones(result.shape).astype(result.dtype.numpy)

    def store(results, arrays):
        for result, array in zip(_named(results).values(), arrays, strict=True):
            tile.store(array, (0,) * array.ndim, as_tile(result).astype(array.dtype))

    with tile.device("interpreter"):
        _kernel(function, inputs, allocate)[1](inputs)
    _kernel(function, inputs, store).replace_hints(**hints)[1]((*inputs, *outputs.values()))
    if isinstance(returned[0], dict):
        return outputs
    return list(outputs.values()) if isinstance(returned[0], tuple | list) else outputs[0]


def check(cases, *inputs, **hints):
    """Run many cases in one kernel. Each is a function of the tiles, and the array it must give."""
    results = evaluate(
        lambda *tiles: {k: f(*tiles) for k, (f, _) in cases.items()}, *inputs, **hints
    )
    for name, (_, expected) in cases.items():
        assert_same(results[name], expected, name)


def check_elementwise(cases, *inputs):
    """Code grows with a thread's elements, and four are enough to fill a word with bytes."""
    check(cases, *inputs, warps=max(1, inputs[0].size // 128))


def assert_same(actual, expected, name=""):
    """Equal in dtype, shape and bits, except that any NaN matches any other."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    wrong = (actual.view(bits) != expected.view(bits)) & ~both_nan
    assert not wrong.any(), (
        f"{name}: at {np.argwhere(wrong)[:5].tolist()} got {actual[wrong][:5].tolist()}, "
        f"not {expected[wrong][:5].tolist()}"
    )


def typed(function, *types):
    """What `function` gives at compile time for run-time tiles, each a dtype or (dtype, shape)."""
    types = [TileType(*each) if isinstance(each, tuple) else TileType(each) for each in types]
    with appending_to([]):
        return function(*(tile.Tile(Value(each)) for each in types))


def edges(dtype):
    """The values at which operations tend to go wrong."""
    if dtype.kind not in Kind.ANY_FLOAT:
        values, width = dtype.integers, dtype.bitwidth
        near_ends = [values[0], values[0] + 1, values[-1] - 1, values[-1], values[-1] // 2 + 1]
        small = [-7, -2, -1, 0, 1, 2, 3, 7, width - 1, width, 100]
        return np.array(sorted({n for n in near_ends + small if n in values}), dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    sizes = [
        0,
        info.smallest_subnormal,
        info.tiny,
        0.1,
        0.5,
        1,
        1 + info.eps,
        2.5,
        3,
        info.max,
        np.inf,
    ]
    sizes = np.array([float(size) for size in sizes])
    return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype.numpy)


def random_bits(dtype, shape, seed=0):
    """Values from the whole range of a dtype."""
    rng = np.random.default_rng(seed)
    if dtype is tile.bool_:
        return rng.random(shape) < 0.5
    word = np.dtype(f"u{dtype.itemsize}")
    return rng.integers(0, 2**dtype.bitwidth - 1, shape, word, endpoint=True).view(dtype.numpy)


def operand_pairs(dtype, size):
    """Every pair of edge values, and then random ones, half of them of similar magnitude."""
    pairs = [each.ravel() for each in np.meshgrid(edges(dtype), edges(dtype))]
    for seed, edge in enumerate(pairs):
        values = random_bits(dtype, size, seed)
        values[::2] = (np.random.default_rng(seed).random(size // 2) * 20).astype(dtype.numpy)
        values[: len(edge)] = edge
        yield values


def small_numbers(shape, dtype=np.float32, seed=0, limit=9):
    """Whole numbers, whose sums and products are exact in any order."""
    low = 0 if np.dtype(dtype).kind in "ub" else -limit
    return np.random.default_rng(seed).integers(low, limit + 1, shape).astype(dtype)
