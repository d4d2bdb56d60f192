"""The family of ops that compute each element from the same element of their operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tile.dtypes import DType, bool_
from tile.enums import RoundingMode
from tile.ir.builder import emit
from tile.ir.core import Op, Value, Values, op
from tile.ir.types import TileType, Type


class Pointwise(Op):
    """All operands have the result's shape: broadcasts are explicit."""


@dataclass(frozen=True, eq=False)
class ScalarFunction:
    """One elementwise function: its name, types, meaning and GPU code."""

    name: str
    is_test: bool = False

    def __repr__(self) -> str:
        return self.name


FUNCTIONS: dict[str, ScalarFunction] = {
    **{
        name: ScalarFunction(name)
        for name in "add sub mul floordiv mod cdiv minimum maximum negative bitwise_and bitwise_or "
        "bitwise_xor bitwise_not bitwise_lshift bitwise_rshift where fma".split()
    },
    **{
        name: ScalarFunction(name, is_test=True)
        for name in "equal not_equal less less_equal greater greater_equal".split()
    },
}


@op
class Elementwise(Pointwise):
    """A function of operands of one dtype (but for the bool condition of `where`)."""

    function: ScalarFunction
    inputs: Values
    rounding: RoundingMode | None = None
    flush_to_zero: bool = False

    def result_types(self) -> Sequence[Type]:
        last = self.inputs[-1]
        return [TileType(bool_ if self.function.is_test else last.dtype, last.shape)]


def apply(name: str, *inputs: Value) -> Value:
    """Emit an elementwise function, by its public name, on operands that already match."""
    return emit(Elementwise(FUNCTIONS[name], inputs))


@op
class Cast(Pointwise):
    x: Value
    dtype: DType
    rounding: RoundingMode | None = None

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.dtype, self.x.shape)]


@op
class Bitcast(Pointwise):
    x: Value
    dtype: DType

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.dtype, self.x.shape)]
