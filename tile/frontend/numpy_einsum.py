"""`np.einsum` on tiles. It takes its operands from left to right."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tile.errors import TileTypeError
from tile.frontend.numpy_meanings import as_array, operation

_LEAST_MATRIX = 16  # rows, columns and depth. A smaller product is quicker as a sum of terms


class _Term(NamedTuple):
    tile: Any
    labels: str  # a character for each axis

    @property
    def extents(self) -> dict[str, int]:
        return dict(zip(self.labels, self.tile.shape, strict=True))

    def arranged(self, groups: Sequence[str]) -> Any:
        """With one axis for each group of labels. Those that it lacks have extent 1."""
        order = tuple(self.labels.index(x) for x in "".join(groups) if x in self.labels)
        shape = tuple(math.prod(self.extents.get(x, 1) for x in group) for group in groups)
        return operation("permute", self.tile, order).reshape(shape)

    def summed(self, kept: str) -> _Term:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        labels = "".join(label for label in self.labels if label in kept)
        return _Term(operation("sum", self.tile, axes), labels) if axes else self


def _unnamed(count: int) -> str:
    """Labels for the axes of an ellipsis, which line up from the last."""
    return "".join(chr(0x100 + axis) for axis in reversed(range(count)))


def _terms(inputs: list[str], tiles: list[Any]) -> Iterator[_Term]:
    for text, tile in zip(inputs, tiles, strict=True):
        labels = text.replace("...", _unnamed(tile.ndim - len(text) + len("...")))
        if len(labels) != tile.ndim:
            raise TileTypeError(f"einsum(): `{text}` does not fit a tile of shape {tile.shape}")
        while twice := next((x for x in labels if labels.count(x) > 1), None):
            first, last = labels.index(twice), labels.rindex(twice)
            if tile.shape[first] != tile.shape[last]:
                raise TileTypeError(f"einsum(): the axes `{twice}` of {tile.shape} differ")
            tile = operation("diagonal", tile, 0, first, last)
            labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + twice
        yield _Term(tile, labels)


def _product(a: _Term, b: _Term, kept: str) -> _Term:
    a, b = a.summed(kept + b.labels), b.summed(kept + a.labels)
    both = [x for x in a.labels if x in b.labels]
    batch, inner = ("".join(x for x in both if (x in kept) == is_kept) for is_kept in (True, False))
    rows, columns = ("".join(x for x in each.labels if x not in both) for each in (a, b))
    extents, labels = a.extents | b.extents, batch + rows + columns
    sizes = (math.prod(extents[x] for x in group) for group in (rows, inner, columns))
    if min(sizes) >= _LEAST_MATRIX and all(a.extents[x] == b.extents[x] for x in both):
        left, right = a.arranged([*batch, rows, inner]), b.arranged([*batch, inner, columns])
        shape = tuple(extents[x] for x in labels)
        return _Term(operation("matmul", left, right).reshape(shape), labels)
    labels += inner
    return _Term(operation("mul", a.arranged(labels), b.arranged(labels)), labels).summed(kept)


def einsum(subscripts: Any, /, *operands: Any, optimize: Any = False) -> Any:
    one = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
    text = subscripts.replace(" ", "") if isinstance(subscripts, str) else "?"
    if not re.fullmatch(rf"{one}(,{one})*(->{one})?", text):
        raise TileTypeError('einsum() needs subscripts such as "nij,nj->ni" first')
    left, arrow, output = text.partition("->")
    if len(inputs := left.split(",")) != len(operands):
        raise TileTypeError(f"einsum(): `{text}` takes {len(inputs)} operands, not {len(operands)}")
    terms = list(_terms(inputs, list(map(as_array, operands))))
    present = set().union(*(term.labels for term in terms))
    if not arrow:
        output = "..." + "".join(sorted(x for x in present if left.count(x) == 1))
    unnamed = _unnamed(sum(not x.isascii() for x in present))
    output = output.replace("...", unnamed)
    if len(set(output)) < len(output) or not set(unnamed) <= set(output) <= present:
        raise TileTypeError(
            f"einsum(): the result of `{text}` must name axes of the operands, each at most once, "
            "and keep any `...`"
        )
    total, *others = terms
    while others:
        term, *others = others
        total = _product(total, term, output + "".join(each.labels for each in others))
    return total.summed(output).arranged(output)
