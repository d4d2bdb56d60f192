"""Layouts of the tiles that lie in shared memory with plain strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tile.lowering.layouts.digits import Digit, Weight, sums
from tile.lowering.layouts.registers import Layout
from tile.lowering.layouts.shared import BANK_BYTES
from tile.lowering.program import VECTOR_BYTES

_WORD_BYTES = 4


class Strides(NamedTuple):
    """The element at `p` lies at `origin + sum(p * steps)`. All count bytes."""

    itemsize: int
    steps: tuple[int, ...]
    origin: int = 0
    size: int = 0

    def offset(self, coordinates: Sequence[int]) -> int:
        return self.origin + sum(
            at * step for at, step in zip(coordinates, self.steps, strict=True)
        )

    def box(self, corner: Sequence[int], steps: Sequence[int]) -> Strides:
        moved = tuple(own * step for own, step in zip(self.steps, steps, strict=True))
        return self._replace(steps=moved, origin=self.offset(corner))

    @property
    def weight(self) -> Weight:
        def weight(digit: Digit) -> int:
            return 0 if digit.is_copy else digit.step * self.steps[digit.axis]

        return weight

    def offsets(self, layout: Layout) -> list[int]:
        """Where the first thread's registers lie."""
        return list(map(int, sums(layout.register, self.weight) + self.origin))

    def vector_bytes(self, layout: Layout, shift: int = 0) -> int:
        """The widest access that is aligned for all threads if it is for the first.

        `shift` divides what is added to the addresses at run time.
        """
        return math.gcd(VECTOR_BYTES, shift, *map(self.weight, layout.thread))

    def passes(self, layout: Layout, size: int) -> int:
        """How many cycles the banks take to serve one access of a warp."""
        starts = sums(layout.lane, self.weight)[:, None]
        words = np.unique((starts + np.arange(0, size, _WORD_BYTES)) // _WORD_BYTES)
        return int(np.bincount(words % (BANK_BYTES // _WORD_BYTES)).max())
