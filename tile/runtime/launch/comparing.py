"""Finding on the GPU which parts of a large output a kernel changed, so that less has to travel."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from types import FunctionType
from typing import Any, cast

import numpy as np

from tile.dtypes import int32
from tile.enums import PaddingMode
from tile.frontend import translate
from tile.interop.arrays import OwnArray
from tile.interop.view import ArrayView
from tile.library.constructors import zeros
from tile.library.grid import bid
from tile.library.memory.tiled import load, store
from tile.runtime.binding.arguments import Binding
from tile.runtime.binding.facts import specialise
from tile.runtime.binding.parameters import parameter_rules
from tile.runtime.compiling.translation import Translation
from tile.runtime.gpu import Gpu
from tile.runtime.launch.packing import pack

PART_WORDS, _TILE_WORDS = 1 << 18, 1 << 12
_known: dict[Hashable, Translation] = {}  # one for each size of word and of index


def _count_changes(after: Any, before: Any, counts: Any, tiles: Any) -> None:
    count = zeros(_TILE_WORDS, int32)
    for step in range(tiles):
        at = bid(0) * tiles + step
        new = load(after, at, _TILE_WORDS, padding_mode=PaddingMode.ZERO)
        old = load(before, at, _TILE_WORDS, padding_mode=PaddingMode.ZERO)
        count += (new != old).astype(int32)
    store(counts, bid(0), count.sum())


def changed_parts(
    gpu: Gpu, after: int, before: int, size: int, word: int, stream: int
) -> Iterator[tuple[int, int, bool]]:
    """The start and end of each stretch of bytes with changes, and whether every word changed."""
    words, driver = size // word, gpu.driver
    counts = np.empty(-(-words // PART_WORDS), np.int32)

    def vector(address: int, length: int, dtype: np.dtype[Any]) -> OwnArray:
        return OwnArray(ArrayView(address, (length,), (dtype.itemsize,), dtype, None))

    address = driver.allocate(counts.nbytes, stream)
    try:
        compared = (vector(each, words, np.dtype(f"u{word}")) for each in (after, before))
        values = *compared, vector(address, counts.size, counts.dtype), PART_WORDS // _TILE_WORDS
        binding, grid = (
            Binding(parameter_rules(_count_changes), values, stream),
            (counts.size, 1, 1),
        )
        if binding.key not in _known:
            function = cast(FunctionType, _count_changes)
            _known[binding.key] = Translation(translate(function, binding.template))
        program = _known[binding.key].program(specialise(binding.arguments, grid), gpu.target())
        driver.launch(pack(gpu, program, binding.arguments, {}, grid, stream))
        driver.download(counts.view(np.uint8), address, stream)
    finally:
        driver.free(address, stream)

    edges = np.minimum(np.arange(counts.size + 1) * PART_WORDS, words)
    kinds = (counts > 0).astype(int) + (counts == np.diff(edges))
    first = 0
    for kind, group in itertools.groupby(kinds):
        last = first + len(list(group))
        if kind:
            yield int(edges[first]) * word, int(edges[last]) * word, kind == 2
        first = last
