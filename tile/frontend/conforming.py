"""The one type that the values of several paths can take, and converting each of them to it.

A number takes the dtype and shape of the tile that it meets. Scalars promote. A tile that is wide
only because of a Python number goes with the tile that it was made from. Functions become a choice.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tile.dtypes import DType, Kind, float32, float64
from tile.errors import TileTypeError
from tile.frontend.functions import Choice, is_function
from tile.frontend.values import Mismatch, blank, is_same_constant, paired_leaves, proxy_for
from tile.ir.core import Value
from tile.ir.types import Shape, TileType
from tile.library.aggregates import split
from tile.library.builtin import Proxy
from tile.library.constants import known
from tile.library.elementwise.comparisons import where
from tile.library.promotion import Operand, dtype_of, fit, promote
from tile.library.records.tiles import complex_parts, extents_of, is_complex, make_complex
from tile.library.values import Tile
from tile.ops.memory import Access
from tile.ops.pointwise import Pointwise
from tile.ops.provisional import is_wide_by_default
from tile.ops.views import broadcast


class Common:
    """The type of some values. Raises `Mismatch` if they have none."""

    @staticmethod
    def of(values: Sequence[Any]) -> Common:
        if all(isinstance(each, Operand) or is_complex(each) for each in values):
            return _Number(values)
        if not all(map(is_function, values)):
            return _alike(values)
        if not any(isinstance(each, Choice) for each in values):
            try:
                return _alike(values)
            except Mismatch:
                pass
        return _Functions(values)

    def convert(self, value: Any) -> Any:
        """One of those values, in this type."""
        raise NotImplementedError

    def blank(self) -> Any:
        """A value of this type, for a path that never reads it."""
        raise NotImplementedError


def _alike(values: Sequence[Any]) -> Common:
    return _Group(values) if split(values[0]) else _Fixed(values)


class _Fixed(Common):
    """Arrays of one type, or one constant."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.first = values[0]
        for each in values[1:]:
            list(paired_leaves(self.first, each))

    def convert(self, value: Any) -> Any:
        return value

    def blank(self) -> Any:
        first = self.first
        return (
            proxy_for(blank(first.value.type), first, first) if isinstance(first, Proxy) else first
        )


class _Group(Common):
    def __init__(self, values: Sequence[Any]) -> None:
        parts = [split(each) for each in values]
        assert parts[0] is not None
        self.rebuild = parts[0].rebuild
        for each, value in zip(parts, values, strict=True):
            if each is None or each.form != parts[0].form:
                raise Mismatch(values[0], value)
        self.items = [
            Common.of(column) for column in zip(*(x.items for x in parts if x), strict=True)
        ]

    def convert(self, value: Any) -> Any:
        parts = split(value)
        assert parts is not None
        items = [each.convert(item) for each, item in zip(self.items, parts.items, strict=True)]
        is_same = all(new is old for new, old in zip(items, parts.items, strict=True))
        return value if is_same else parts.rebuild(items)

    def blank(self) -> Any:
        return self.rebuild([each.blank() for each in self.items])


class _Number(Common):
    def __init__(self, values: Sequence[Any]) -> None:
        self.values, self.is_complex = values, any(map(is_complex, values))
        shape = _common_shape(values)
        dtype = _common_dtype([complex_parts(each)[0] for each in values], self.is_complex)
        if shape is None or dtype is None:
            types = [(is_complex(x), dtype_of(complex_parts(x)[0]), extents_of(x)) for x in values]
            raise Mismatch(values[0], values[max(k for k, x in enumerate(types) if x != types[0])])
        self.type = TileType(dtype, shape)

    def _part(self, part: Any) -> Tile:
        return Tile(broadcast(fit(part, self.type.dtype), self.type.shape))

    def convert(self, value: Any) -> Any:
        if self.is_complex:
            return make_complex(*map(self._part, complex_parts(value)))
        return (
            value
            if TileType(dtype_of(value), extents_of(value)) == self.type
            else self._part(value)
        )

    def blank(self) -> Any:
        first = self.values[0]
        if isinstance(first, int | float) and all(is_same_constant(first, x) for x in self.values):
            return first
        part = Tile(blank(self.type))
        return make_complex(part, part) if self.is_complex else part


def _common_shape(values: Sequence[Any]) -> Shape | None:
    shapes = {extents_of(each) for each in values} - {()}
    if not shapes:
        return ()
    scalars = (complex_parts(each)[0] for each in values if not extents_of(each))
    stretch = all(not isinstance(x, Tile) or _is_a_number(x.value) for x in scalars)
    return shapes.pop() if len(shapes) == 1 and stretch else None


def _is_a_number(scalar: Value) -> bool:
    """Whether it comes from no tile. One that does was more likely reduced by mistake."""
    pending, seen = [scalar], set()
    while pending:
        if (value := pending.pop()) not in seen and value.op:
            seen.add(value)
            if isinstance(value.op, Access) or not value.is_scalar:
                return False
            if isinstance(value.op, Pointwise) or not value.op.regions:
                pending += (each for each in value.op.operands if isinstance(each.type, TileType))
    return True


def _common_dtype(values: Sequence[Operand], is_of_complex: bool) -> DType | None:
    tiles = [each for each in values if isinstance(each, Tile)]
    dtypes = {each.dtype for each in tiles}
    narrowest = min(dtypes, key=lambda dtype: dtype.bitwidth, default=None)
    is_by_default = all(
        each.dtype is narrowest or (narrowest and is_wide_by_default(each.value, narrowest))
        for each in tiles
    )
    if not is_by_default and all(extents_of(each) for each in values):
        return None
    if is_of_complex:
        return float64 if float64 in dtypes else float32
    if is_by_default and narrowest and narrowest.kind is Kind.FLOAT:
        return narrowest
    try:
        dtype = promote(*values)
        for number in (each for each in values if type(each) is int):
            if dtype.kind in Kind.INTEGER and number not in dtype.integers:
                dtype = promote(*(Tile(Value(TileType(x))) for x in (dtype, dtype_of(number))))
    except TileTypeError:
        return None
    return dtype


class _Functions(Common):
    def __init__(self, values: Sequence[Any]) -> None:
        self.kinds: list[list[Any]] = []  # the functions that differ only in the values they hold
        for value in values:
            taken: list[list[Any]] = []
            for option in _options(value):
                free = (each for each in self.kinds if not any(each is other for other in taken))
                kind = next((each for each in free if _are_alike([*each, option])), [])
                self.kinds += [] if kind else [kind]
                kind.append(option)
                taken.append(kind)
        self.types = [_alike(kind) for kind in self.kinds]

    def convert(self, value: Any) -> Any:
        options: dict[int, Any] = {}
        which: Any = 0
        for old, option in enumerate(_options(value)):
            holders = (k for k, kind in enumerate(self.kinds) if any(x is option for x in kind))
            new = next(k for k in holders if k not in options)
            options[new] = self.types[new].convert(option)
            which = where(value.which == old, new, which) if old else new
        filled = (options[k] if k in options else x.blank() for k, x in enumerate(self.types))
        return Choice(known(which), tuple(filled))

    def blank(self) -> Any:
        return Choice(0, tuple(each.blank() for each in self.types))


def _options(function: Any) -> tuple[Any, ...]:
    return function.options if isinstance(function, Choice) else (function,)


def _are_alike(functions: Sequence[Any]) -> bool:
    try:
        _alike(functions)
    except Mismatch:
        return False
    return True
