"""Scalings that cost no instruction of their own, but for rare values that take a branch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tile.ir.core import Value, op
from tile.ir.types import Type
from tile.ops.pointwise import Pointwise
from tile.ops.rounding import NumpyArray

LARGEST_FUSED_OFFSET = 256.0


@op
class ScaledDifference(Pointwise):
    """`(x * scale - offset) * base` in float32, as the exponent of a power of two.

    It may be one `fma` while the offset is small. That skips the rounding of `x * scale`, whose
    error grows with it: the largest of some huge scores would no longer cancel its own offset.
    """

    x: Value
    scale: Value
    offset: Value
    base: float

    def result_types(self) -> Sequence[Type]:
        return [self.x.type]

    def evaluate(self, *inputs: NumpyArray) -> NumpyArray:
        x, scale, offset = inputs
        return np.asarray((x * scale - offset) * np.float32(self.base))


@op
class Rescale(Pointwise):
    """`x * factor` in float32, where the factor is one number, and nearly always 1."""

    x: Value
    factor: Value

    def result_types(self) -> Sequence[Type]:
        return [self.x.type]

    def evaluate(self, *inputs: NumpyArray) -> NumpyArray:
        return np.asarray(inputs[0] * inputs[1])
