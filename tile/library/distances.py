"""How far apart two run-time integers are, if that is constant: as in `t[i * 4 : i * 4 + 4]`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from tile.dtypes import Kind
from tile.ir.core import Value
from tile.ops.arrays import Extent
from tile.ops.control import BlockCount, BlockId
from tile.ops.creation import Iota, Literal
from tile.ops.pointwise import Cast, Elementwise, Pointwise
from tile.ops.views import Take, View

_ONE = -1  # the term that stands for the number 1
_Sum = Counter[int]  # the factor of each term


def distance(start: Value, stop: Value) -> int | None:
    """`stop - start`, if it is the same whatever the run-time values are."""
    sums = _Sums()
    difference = _combined((1, sums.of(stop)), (-1, sums.of(start)))
    return difference[_ONE] if _is_constant(difference) else None


def _is_constant(terms: _Sum) -> bool:
    return terms.keys() <= {_ONE}


def _combined(*scaled: tuple[int, _Sum]) -> _Sum:
    total: _Sum = Counter()
    for factor, terms in scaled:
        total.update({term: factor * each for term, each in terms.items()})
    return Counter({term: each for term, each in total.items() if each})


class _Sums:
    """Writes integers as sums of terms. What is computed alike, twice over, is one term."""

    def __init__(self) -> None:
        self._terms: dict[Hashable, int] = {}
        self._known: dict[Value, _Sum] = {}

    def of(self, value: Value) -> _Sum:
        if value not in self._known:
            linear = self._linear(value) if value.dtype.kind in Kind.INTEGER else None
            self._known[value] = self._term(value) if linear is None else linear
        return self._known[value]

    def _linear(self, value: Value) -> _Sum | None:
        match value.op:
            case Literal() as constant:
                return _combined((int(constant.number), Counter({_ONE: 1})))
            case Cast(x, dtype) if (
                x.dtype.kind is dtype.kind and x.dtype.bitwidth <= dtype.bitwidth
            ):
                return self.of(x)
            case Elementwise(function, (x, y)) if function.name in ("add", "sub"):
                return _combined((1, self.of(x)), (1 if function.name == "add" else -1, self.of(y)))
            case Elementwise(function, (x, y)) if function.name == "mul":
                for factor, other in ((self.of(x), self.of(y)), (self.of(y), self.of(x))):
                    if _is_constant(factor):
                        return _combined((factor[_ONE], other))
        return None

    def _term(self, value: Value) -> _Sum:
        op = value.op
        key: Hashable = value
        if isinstance(op, Pointwise | Literal | Iota | View | Take | BlockId | BlockCount | Extent):
            operands = ((x.type, frozenset(self.of(x).items())) for x in op.operands)
            key = type(op).__name__, *op.attributes.values(), *operands
        return Counter({self._terms.setdefault(key, len(self._terms)): 1})
