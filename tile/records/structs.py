"""Record types that are declared once, for NumPy, CuPy and kernels."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar, overload

import numpy as np

from tile.dtypes import DType
from tile.errors import TileTypeError
from tile.ir.types import Shape
from tile.records.dtypes import declare

T = TypeVar("T")

# NumPy takes a tuple for a record, so `array[i] = Particle(...)` works.
_Tuple: Any = object if TYPE_CHECKING else tuple


class Struct(_Tuple):  # type: ignore[misc]
    """The base of record types. Subclassing it does what `@tile.struct` does.

    The class is a NumPy dtype, with its annotated fields laid out as in C. An instance is one
    immutable record, which can be passed to a kernel. In a kernel, calling the class makes a tile
    of records, and such tiles have its methods and properties.
    """

    dtype: ClassVar[np.dtype[Any]]
    _members: ClassVar[dict[str, _Member]] = {}
    _defaults: ClassVar[dict[str, Any]] = {}
    _alignment: ClassVar[int]
    _declaration: ClassVar[_Declaration]

    def __init_subclass__(cls, *, packed: bool = False, align: int = 1) -> None:
        if type(align) is not int or align < 1 or align & (align - 1):
            raise ValueError(f"align must be a power of two, not {align!r}")
        added = dict(_declared_members(cls))
        cls._members = cls._members | added
        cls._defaults = cls._defaults | {
            name: base.__dict__[name]
            for base in _own_classes(cls)
            for name in added
            if name in vars(base)
        }
        if not cls._members:
            return  # a base with only methods, or a class that cloudpickle is about to fill in
        cls.dtype, cls._alignment = _lay_out(cls._members, packed, align)
        cls._declaration = _Declaration(cls, cls.dtype)
        for name in added.keys() - {"dtype"}:
            setattr(cls, name, property(partial(_field_of, name=name)))

    def __class_getitem__(cls, shape: int | Shape) -> Any:
        return Annotated[cls, shape]

    def __new__(cls, /, *values: Any, **named: Any) -> Self:
        record = np.zeros((), cls.dtype)
        given = bind_fields(cls.__name__, list(cls._members), cls._defaults, values, named)
        for name, value in given.items():
            record[name] = value
        record.flags.writeable = False
        items = (member.wrap(record[name][()]) for name, member in cls._members.items())
        instance: Self = tuple.__new__(cls, items)
        return instance

    def __getitem__(self, key: str | int) -> Any:
        """A field, by its name or its position."""
        position = list(self._members).index(key) if isinstance(key, str) else key
        return tuple.__getitem__(self, position)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a record is immutable; `tile.replace` makes a changed copy")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        record = np.zeros((), self.dtype)
        record[()] = self
        return record if dtype is None else record.astype(dtype, copy=False)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and np.array(self).tobytes() == np.array(other).tobytes()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(np.array(self).tobytes())

    def __repr__(self) -> str:
        shown = (value if isinstance(value, Struct) else value.tolist() for value in self)
        fields = (f"{name}={value!r}" for name, value in zip(self._members, shown, strict=True))
        return f"{type(self).__name__}({', '.join(fields)})"


@overload
def struct(cls: type, /) -> Any: ...
@overload
def struct(*, packed: bool = False, align: int = 1) -> Callable[[type], Any]: ...
def struct(cls: type | None = None, /, *, packed: bool = False, align: int = 1) -> Any:
    """Make a class with annotated fields a record type: see `Struct`.

    A field is a dtype, a struct, or a fixed array such as `tile.float32[3]`. With `packed` there
    is no padding between fields. `align` pads a record's size to a multiple of that many bytes.
    """
    if cls is None:
        return partial(struct, packed=packed, align=align)
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    bases = (cls,) if issubclass(cls, Struct) else (cls, Struct)
    options = {"packed": packed, "align": align}
    declared: Any = types.new_class(cls.__name__, bases, options, lambda body: body.update(names))
    if not declared._members:
        raise TypeError(f"{cls.__name__} needs at least one annotated field")
    return declared


def bind_fields(
    owner: str,
    names: Sequence[str],
    defaults: Mapping[str, Any],
    values: Sequence[Any],
    named: Mapping[str, Any],
) -> dict[str, Any]:
    """Match the arguments of a constructor to the fields, in the order of those."""
    given = dict(zip(names, values, strict=False))
    if len(values) > len(names):
        raise TypeError(f"{owner} has {len(names)} fields, but got {len(values)} values")
    for name in named:
        if name not in names or name in given:
            problem = "got two values for" if name in given else "has no field"
            raise TypeError(f"{owner} {problem} `{name}`")
    given = {**defaults, **given, **named}
    if missing := [name for name in names if name not in given]:
        raise TypeError(f"{owner} needs a value for `{missing[0]}`")
    return {name: given[name] for name in names}


class _Declaration:
    """Ties a dtype to its class, also in a process that gets the class by value."""

    def __init__(self, struct: type, layout: np.dtype[Any]) -> None:
        self.parts = struct, layout
        declare(struct, layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Declaration, self.parts


class _Member:
    """A field as it was declared."""

    def __init__(self, name: str, hint: Any) -> None:
        shape: tuple[Any, ...] = ()
        if typing.get_origin(hint) is Annotated:
            hint, *extras = typing.get_args(hint)
            for extents in (each for each in extras if isinstance(each, int | tuple)):
                shape += extents if isinstance(extents, tuple) else (extents,)
        if not all(isinstance(extent, int) and extent > 0 for extent in shape):
            raise TileTypeError(f"the field `{name}` needs positive extents, not {shape}")
        self.shape: Shape = shape
        self.struct = hint if isinstance(hint, type) and issubclass(hint, Struct) else None
        is_numpy = isinstance(hint, np.dtype) or (
            isinstance(hint, type) and issubclass(hint, np.generic)
        )
        if not (self.struct or is_numpy or isinstance(hint, DType) or hint is bool):
            raise TileTypeError(
                f"the field `{name}` cannot have the type {hint!r}",
                hint="Give it a dtype with a size, such as `tile.float32` or `tile.int32[3]`.",
            )
        self.element = self.struct.dtype if self.struct else np.dtype(getattr(hint, "numpy", hint))

    @property
    def alignment(self) -> int:
        if self.struct:
            return self.struct._alignment
        # CUDA aligns a complex number to its whole size, and NumPy only to half.
        return self.element.itemsize if self.element.kind == "c" else self.element.alignment

    def wrap(self, value: Any) -> Any:
        return self.struct(*value) if self.struct and not self.shape else value


def _field_of(record: Struct, name: str) -> Any:
    return Struct.__getitem__(record, name)


def _own_classes(cls: type) -> list[type]:
    """The class and those bases whose fields no struct has yet taken in, outermost first."""
    taken = {each for base in cls.__mro__[1:] if issubclass(base, Struct) for each in base.__mro__}
    return [base for base in reversed(cls.__mro__) if base not in taken]


def _declared_members(cls: type) -> Iterator[tuple[str, _Member]]:
    frame = inspect.currentframe()
    while frame and frame.f_globals["__name__"] in (__name__, types.__name__):
        frame = frame.f_back
    # A postponed annotation may name a struct that is local to the declaring function.
    local_names = dict(frame.f_locals) if frame else {}
    for base in _own_classes(cls):
        hints = inspect.get_annotations(base, locals=local_names, eval_str=True)
        for name, hint in hints.items():
            if ClassVar not in (hint, typing.get_origin(hint)):
                yield name, _Member(name, hint)


def _lay_out(members: dict[str, _Member], packed: bool, align: int) -> tuple[np.dtype[Any], int]:
    formats, offsets, size = [], [], 0
    for member in members.values():
        alignment = 1 if packed else member.alignment
        align = max(align, alignment)
        formats.append(np.dtype((member.element, member.shape)) if member.shape else member.element)
        offsets.append(size + -size % alignment)
        size = offsets[-1] + formats[-1].itemsize
    description: Any = {
        "names": list(members),
        "formats": formats,
        "offsets": offsets,
        "itemsize": size + -size % align,
    }
    return np.dtype(description, align=not packed), align
