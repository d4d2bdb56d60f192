"""How the ops that rearrange tiles rename digits."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tile.ir.types import Shape
from tile.lowering.layouts.digits import Digit, Renaming, all_digits, match_digits, row_major
from tile.ops.views import Permute, Reshape, View


def operand_digits(op: View) -> Renaming | None:
    """For each digit of a view's result, the digit of its operand that it stands for.

    Digits that a broadcast adds are absent. A reshape that regroups an odd factor, such as
    (2, 3) to (3, 2), is no renaming at all and gives None.
    """
    axes = op.axes if isinstance(op, Permute) else None
    return _renaming(op.x.shape, op.result.shape, axes, isinstance(op, Reshape))


@lru_cache(maxsize=4096)
def _renaming(
    source: Shape, result: Shape, axes: tuple[int, ...] | None, is_reshaped: bool
) -> Renaming | None:
    digits = all_digits(result)
    if axes is not None:
        return {digit: digit._replace(axis=axes[digit.axis]) for digit in digits}
    if is_reshaped:
        renaming = match_digits(result, row_major(result), source)
        return renaming if len(renaming) == len(digits) else None
    return {digit: digit for digit in all_digits(source)}


def taken_digits(index: NDArray[np.int64], source: Shape) -> Renaming:
    """The same for a gather from a tile with a constant `index`, as far as it goes.

    It is only a guess at a layout in which little moves: it looks at one step of each digit.
    """
    flat, position = index.ravel(), row_major(index.shape)

    def distance(digit: Digit) -> int:
        return abs(int(flat[position(digit)]) - int(flat[0]))

    return match_digits(index.shape, distance, source)
