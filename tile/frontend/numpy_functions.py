"""Calls of NumPy's functions. Any works on constants, and the common ones on tiles."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import numpy as np

from tile.dtypes import find_dtype, int32, tfloat32
from tile.errors import TileTypeError
from tile.frontend.containers import List, as_tuples
from tile.frontend.folding import Meaning, folding
from tile.frontend.functions import Direct, Partial
from tile.frontend.numpy_einsum import einsum
from tile.frontend.numpy_fourier import TRANSFORMS
from tile.frontend.numpy_meanings import MEANINGS, OF_SCIPY, as_array, operation
from tile.frontend.numpy_series import OF_SERIES
from tile.frontend.objects import HostObject
from tile.library.aggregates import leaves, map_leaves
from tile.library.builtin import call
from tile.library.elementwise.comparisons import where
from tile.library.indexing import cat
from tile.library.matrices import in_common_dtype
from tile.library.shapes import reshape
from tile.library.tables import make_table, whole_table
from tile.library.values import Tile

# These only move the elements of their first argument, or fill with zeros.
_MOVES = """
    array_split atleast_1d atleast_2d block column_stack diag dstack fliplr flipud hsplit hstack
    matrix_transpose moveaxis repeat rot90 split tile unstack vsplit vstack
"""
_FOLDS = {
    "add": ("sum", "cumsum"),
    "multiply": ("prod", "cumprod"),
    "maximum": ("max", "maximum.accumulate"),
    "minimum": ("min", "minimum.accumulate"),
    "logical_and": ("all", None),
    "logical_or": ("any", None),
}


def _move(function: Meaning, data: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Let NumPy move the elements' numbers, and take the elements from where those came."""
    tiles = [as_array(each) for each in leaves(data)]
    flat = call(cat, in_common_dtype(tuple(call(reshape, x, -1) for x in tiles), "NumPy"), 0)
    sizes = [int(np.prod(each.shape)) for each in tiles]
    parts = np.split(np.arange(1, sum(sizes) + 1), np.cumsum(sizes)[:-1])
    numbers = (part.reshape(each.shape) for part, each in zip(parts, tiles, strict=True))

    def moved(*options: Any, **named: Any) -> Any:
        result = function(_as_lists(map_leaves(lambda _: next(numbers), data)), *options, **named)
        results.append(result)

    results: list[Any] = []
    moved.__name__ = function.__name__
    folding(moved, None, is_numpy=True)(*args, **kwargs)

    def taken(places: Any) -> Any:
        if len(tiles) == 1 and (box := _box_of(places - 1, tiles[0].shape)):
            return call(reshape, tiles[0][box], places.shape)
        index = Tile(whole_table(make_table(np.maximum(places - 1, 0), int32), places.shape))
        if places.all():
            return flat[index]
        is_kept = Tile(whole_table(make_table(places, int32), places.shape))
        return call(where, is_kept, flat[index], False)

    (result,) = results
    return taken(result) if isinstance(result, np.ndarray) else List(map(taken, result))


def _box_of(places: Any, shape: tuple[int, ...]) -> tuple[slice, ...] | None:
    """The slices that give these flat positions in this order, which compile to far less."""
    if not places.size or places.min() < 0:
        return None
    corners = (np.unravel_index(places.flat[end], shape) for end in (0, -1))
    box = tuple(slice(int(first), int(last) + 1) for first, last in zip(*corners, strict=True))
    inside = np.arange(int(np.prod(shape))).reshape(shape)[box]
    return box if np.array_equal(inside.ravel(), places.ravel()) else None


def _as_lists(value: Any) -> Any:
    return list(map(_as_lists, value)) if isinstance(value, tuple) else value


@cache
def _on_tiles() -> dict[Any, Meaning]:
    meanings = {getattr(np, name): each for name, each in MEANINGS.items() if "." not in name}
    meanings |= {f: partial(_move, f) for f in (getattr(np, name) for name in _MOVES.split())}
    meanings[np.meshgrid] = lambda *axes, **options: _move(
        lambda vectors, **named: np.meshgrid(*vectors, **named), axes, **options
    )
    meanings |= {getattr(np.fft, name): each for name, each in TRANSFORMS.items()}
    meanings |= {f: partial(_move, f) for f in (np.fft.fftshift, np.fft.ifftshift)} | OF_SERIES
    return meanings | {np.linalg.norm: MEANINGS["linalg.norm"], np.einsum: einsum}


def _limits(name: str, dtype: Any) -> HostObject:
    """`finfo` or `iinfo`, of our dtypes too."""
    import ml_dtypes  # slow to load

    ours = dtype.dtype if isinstance(dtype, Tile) else find_dtype(dtype)
    try:
        if ours is tfloat32:
            raise ValueError("NumPy does not describe tfloat32")
        return HostObject(getattr(ml_dtypes, name)(ours.numpy if ours else dtype))
    except (TypeError, ValueError) as error:
        raise TileTypeError(f"{name}(): {error}") from None


def numpy_meaning(function: Any) -> Meaning | None:
    package, _, module = str(getattr(function, "__module__", "")).partition(".")
    name, is_ufunc = getattr(function, "__name__", ""), isinstance(function, np.ufunc)
    if name in ("finfo", "iinfo") and package in ("numpy", "ml_dtypes", "torch"):
        return lambda dtype: _limits(name, dtype)
    if not is_ufunc and (package != "numpy" or module.startswith("random")):
        return None
    function = {np.empty: np.zeros, np.empty_like: np.zeros_like}.get(function, function)
    on_tiles = _on_tiles().get(function)
    if on_tiles is None and is_ufunc and name in OF_SCIPY:
        on_tiles = partial(operation, OF_SCIPY[name])

    def with_tiles(*args: Any, **kwargs: Any) -> Any:
        assert on_tiles is not None
        if "out" in kwargs or (is_ufunc and len(args) > function.nin):
            raise TileTypeError(f"{name}() has no `out` in a kernel", hint="Assign its result.")
        operands = as_tuples(args)
        if is_ufunc:
            dtype = kwargs.pop("dtype", None)
            operands = [
                as_array(x, dtype) if dtype or isinstance(x, tuple) else x for x in operands
            ]
        return on_tiles(*operands, **{key: as_tuples(each) for key, each in kwargs.items()})

    return folding(function, on_tiles and with_tiles, is_numpy=True)


def numpy_method(owner: Any, name: str) -> Any:
    """A method of a ufunc, or one of NumPy's arrays that a tile lacks. Otherwise None."""
    if not isinstance(owner, np.ufunc):
        function = getattr(np, "ravel" if name == "flatten" else name, None)
        is_method = callable(getattr(np.ndarray, name, None)) and name != "sort"  # that is in place
        return Partial(function, (owner,), {}) if is_method and function in _on_tiles() else None
    fold = dict(zip(("reduce", "accumulate"), _FOLDS.get(owner.__name__, ()), strict=False)).get(
        name
    )
    if fold:
        return Direct(
            lambda x, axis=0, **options: MEANINGS[fold](as_tuples(x), axis, **options), name
        )
    if not callable(getattr(owner, name, None)):
        return None
    if name == "outer":
        return Direct(lambda x, y, /: _outer(owner, *map(as_array, as_tuples((x, y)))), name)
    raise TileTypeError(
        f"np.{owner.__name__}.{name} does not work in a kernel",
        hint="Use `x = tile.scatter_add(x, index, update)`, or on an array an atomic."
        if name == "at"
        else "`tile.reduce` and `tile.scan` take any function.",
    )


def _outer(ufunc: np.ufunc, x: Any, y: Any) -> Any:
    return call(ufunc, x.reshape(x.shape + (1,) * y.ndim), y)
