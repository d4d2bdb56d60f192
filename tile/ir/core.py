"""Values, ops, regions and functions.

Control flow is fully structured: a region runs from its first op to its last and then yields
its results. The front end has turned `break`, `continue` and `return` into conditions. Every
condition is a scalar, so all the threads of a block take the same path.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Protocol, TypeVar, dataclass_transform, get_args

from tile.dtypes import DType
from tile.errors import Location, TileInternalError
from tile.ir.types import ArrayType, Shape, TileType, Type


class Value:
    """The result of an op, or an argument of a region. Values compare by identity."""

    __slots__ = ("name", "op", "type")

    def __init__(self, type: Type, op: Op | None = None, name: str = "") -> None:
        self.type = type
        self.op = op
        self.name = name  # the user's name for it, if any: for the printer and for messages

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def tile_type(self) -> TileType:
        if not isinstance(self.type, TileType):
            raise TileInternalError(f"expected a tile, not {self.type}")
        return self.type

    @property
    def array_type(self) -> ArrayType:
        if not isinstance(self.type, ArrayType):
            raise TileInternalError(f"expected an array, not {self.type}")
        return self.type

    @property
    def shape(self) -> Shape:
        kind = self.type  # passes ask so often that one call fewer shows
        return (kind if isinstance(kind, TileType) else self.tile_type).shape

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.type, TileType) and not self.type.shape

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.type}>"


Values = tuple[Value, ...]


@dataclass(eq=False)
class Region:
    """A sequence of ops, which may also use any value defined before it in an outer region."""

    arguments: Values = ()
    ops: list[Op] = field(default_factory=list)
    yields: Values = ()

    def walk(self) -> Iterator[Op]:
        """Every op in program order, each before those that it contains."""
        pending = [iter(self.ops)]  # nested generators would take time for each level
        while pending:
            for op in pending[-1]:
                yield op
                if op._region_names:
                    pending += [iter(region.ops) for region in reversed(op.regions)]
                    break
            else:
                pending.pop()


class Execution(Protocol):
    """What `Op.reference` sees of a running block. Tiles and arrays are both NumPy arrays."""

    @property
    def block(self) -> tuple[int, int, int]: ...

    @property
    def grid(self) -> tuple[int, int, int]: ...

    def __getitem__(self, value: Value) -> Any: ...

    def call(self, region: Region, *arguments: Any) -> Sequence[Any]:
        """Run a region and return what it yields."""


class Op:
    """An operation. Subclasses are dataclasses, declared with `@op`.

    Fields annotated `Value` or `Values` are the operands, those annotated `Region` are the
    regions, and the rest are attributes, which must be hashable.
    """

    results: Values
    loc: Location | None

    # An op with an effect stays even if nothing uses its results.
    has_effect: ClassVar[bool] = False
    _field_types: ClassVar[dict[str, Any]] = {}
    _operand_names: ClassVar[tuple[tuple[str, bool], ...]]  # and whether each is a single value
    _region_names: ClassVar[tuple[str, ...]]

    def result_types(self) -> Sequence[Type]:
        """The type rule. It raises `TileTypeError` if the operands do not suit the op."""
        raise NotImplementedError

    def reference(self, run: Execution) -> Sequence[Any]:
        """The meaning: the results, computed with NumPy."""
        raise NotImplementedError

    def must_stay(self) -> bool:
        """Whether the op matters beyond its results, not counting the ops in its regions."""
        return self.has_effect

    def __post_init__(self) -> None:
        self.loc = None
        self.results = tuple([Value(type, self) for type in self.result_types()])

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def operands(self) -> list[Value]:
        operands: list[Value] = []
        for name, is_one in self._operand_names:
            if is_one:
                operands.append(getattr(self, name))
            else:
                operands += getattr(self, name)
        return operands

    @property
    def regions(self) -> list[Region]:
        names = self._region_names
        return [getattr(self, name) for name in names] if names else []

    @property
    def attributes(self) -> dict[str, Any]:
        return {n: getattr(self, n) for n, x in self._field_types.items() if x not in _STRUCTURAL}

    def map_operands(self, change: Callable[[Value], Value]) -> None:
        for name, is_one in self._operand_names:
            given = getattr(self, name)
            setattr(self, name, change(given) if is_one else tuple(map(change, given)))

    def map_regions(self, change: Callable[[Region], Region]) -> None:
        for name in self._region_names:
            setattr(self, name, change(getattr(self, name)))

    def walk(self) -> Iterator[Op]:
        yield self
        for region in self.regions:
            yield from region.walk()


OpT = TypeVar("OpT", bound=Op)
_STRUCTURAL = Value, Values, Region


@dataclass_transform(eq_default=False)
def op(cls: type[OpT]) -> type[OpT]:
    """Declare an op."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` spends long on making one up
    declared: Any = dataclass(eq=False, repr=False)(cls)
    known = inspect.get_annotations(cls, eval_str=True)
    for base in cls.__mro__:
        known = getattr(base, "_field_types", {}) | known
    cls._field_types = types = {each.name: known[each.name] for each in fields(declared)}
    for name, kind in types.items():
        if kind not in _STRUCTURAL and _mentions_structure(kind):
            raise TypeError(f"{cls.__name__}.{name} must be a Value, Values or a Region: {kind}")
    cls._operand_names = tuple((n, x is Value) for n, x in types.items() if x in (Value, Values))
    cls._region_names = tuple(name for name, kind in types.items() if kind is Region)
    return cls


def _mentions_structure(kind: Any) -> bool:
    """As `Value | None` does. Passes would overlook such an operand."""
    return kind in _STRUCTURAL or any(map(_mentions_structure, get_args(kind)))


@dataclass(eq=False)
class Function:
    """A kernel, specialised on its constants. The body's arguments are its parameters."""

    name: str
    body: Region

    @property
    def parameters(self) -> Values:
        return self.body.arguments
