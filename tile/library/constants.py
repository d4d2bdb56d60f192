"""Reading the arguments of operations that must be known at compile time."""

from __future__ import annotations

import math
from enum import Enum
from types import FunctionType, ModuleType
from typing import TypeVar

import numpy as np

from tile.dtypes import DType
from tile.errors import Location, TileTypeError, TileUnsupportedFeatureError
from tile.ir.core import Value
from tile.ir.types import Shape, TileType
from tile.library.builtin import Inlinable, Native, Opaque, Proxy
from tile.ops.creation import Literal
from tile.ops.provisional import ProvisionalLiteral

E = TypeVar("E", bound=Enum)

MAX_TILE_ELEMENTS = 2**24  # on any device; a GPU's limit is lower

_MAKE_CONSTANT = (
    "Annotate a parameter `tile.Constant[int]` to make it one. The extents of arrays are known "
    "only at run time, and so are the variables of long loops, unless those are over `static_iter`."
)


def describe(x: object) -> str:
    """Name a value in a message: "the run-time int32 scalar `n`", "the constant 3"."""
    value = getattr(x, "value", None) if isinstance(x, Proxy) else None
    if isinstance(value, Value):
        if isinstance(value.op, Literal):
            return f"the {value.dtype} constant {known(x)}"
        if isinstance(value.type, TileType):
            noun = f"{value.type} tile" if value.shape else f"run-time {value.dtype} scalar"
        else:
            noun = str(x).strip("<>")
        return f"the {noun} `{value.name}`" if value.name else with_article(noun)
    match x:
        case None:
            return "None"
        case Enum():
            return f"{type(x).__name__}.{x.name}"
        case bool() | int() | float() | complex():
            return f"the constant {x!r}"
        case str():
            return f"the string {x!r}"
        case DType():
            return f"the dtype {getattr(x, 'label', x)}"
        case Native() | Inlinable() | Opaque() if repr(x).startswith("<"):
            return with_article(repr(x).strip("<>"))
        case tuple() if type(x) is tuple:
            return f"a tuple of length {len(x)}"
        case list():
            return f"a list of length {len(x)}"
        case dict():
            return f"a dict with the keys {list(x)}" if 0 < len(x) <= 8 else "a dict"
        case type():
            return f"the class {x.__name__}"
        case FunctionType() | ModuleType():
            return f"the {type(x).__name__} {x.__name__}"
    return with_article("NumPy array" if isinstance(x, np.ndarray) else type(x).__name__)


def with_article(noun: str) -> str:
    return f"{'an' if noun[0].lower() in 'aeio' else 'a'} {noun}"


def known(x: object) -> object:
    """The Python number in a typed constant. Anything else comes back as it is."""
    value = getattr(x, "value", None) if isinstance(x, Proxy) else None
    if not (isinstance(value, Value) and isinstance(value.op, Literal)):
        return x
    return value.op.number


def precisely_known(x: object) -> object:
    """As `known`, but with all the digits of a constant that is float32 only by default."""
    made = x.value.op if isinstance(x, Proxy) else None
    return made.exact if isinstance(made, ProvisionalLiteral) else known(x)


def not_constant(x: object, name: str, expected: str) -> TileTypeError:
    hint = _MAKE_CONSTANT if isinstance(known(x), Proxy) and not getattr(x, "ndim", 1) else ""
    return needs_constant(f"{name} must be {expected}, not {describe(x)}", hint, x)


def needs_constant(message: str, hint: str, *culprits: object) -> TileTypeError:
    """An error that the front end cures, if unrolling a loop makes the `culprits` constants."""
    error = TileTypeError(message, hint=hint)
    error.unknowns = tuple(each.value for each in culprits if isinstance(each, Proxy))
    return error


def const_int(x: object, name: str) -> int:
    number = known(x)
    if not isinstance(number, int) or isinstance(number, bool):
        raise not_constant(x, name, "a constant integer")
    return int(number)


def const_bool(x: object, name: str) -> bool:
    truth = known(x)
    if not isinstance(truth, bool):
        raise not_constant(x, name, "a constant bool")
    return truth


def const_string(x: object, name: str) -> str:
    if not isinstance(x, str):
        raise not_constant(x, name, "a constant string")
    return x


def const_ints(x: object, name: str) -> tuple[int, ...]:
    """A tuple of constant integers. A bare integer counts as a tuple of one."""
    if not isinstance(x, tuple):
        return (const_int(x, name),)
    return tuple(const_int(item, f"each entry of {name}") for item in x)


def const_shape(x: object, name: str = "shape") -> Shape:
    shape = const_ints(x, name)
    if any(extent < 1 for extent in shape):
        raise TileTypeError(f"the extents of a tile must be positive, but {name} is {shape}")
    check_size(shape)
    return shape


def check_size(shape: Shape, loc: Location | None = None) -> None:
    if math.prod(shape) > MAX_TILE_ELEMENTS:
        raise TileUnsupportedFeatureError(
            f"a tile of shape {shape} has {math.prod(shape):,} elements, and the limit is "
            f"{MAX_TILE_ELEMENTS:,}",
            loc,
            hint="Work on smaller tiles, in a loop or in more blocks.",
        )


def const_axis(x: object, rank: int, name: str = "axis") -> int:
    """An axis in `range(rank)`. A negative one counts from the end."""
    axis = const_int(x, name)
    if not -rank <= axis < rank:
        raise TileTypeError(f"{name} {axis} is out of range for rank {rank}")
    return axis % rank


def const_axes(axis: int | tuple[int, ...] | None, rank: int) -> list[int]:
    """The distinct axes that an argument names, in its order. None names them all."""
    if axis is None:
        return list(range(rank))
    axes = [const_axis(each, rank) for each in const_ints(axis, "axis")]
    if len(set(axes)) < len(axes):
        raise TileTypeError(f"an axis is repeated in {tuple(axes)}")
    return axes


def const_slice(key: slice) -> slice:
    parts = key.start, key.stop, key.step
    start, stop, step = (None if n is None else const_int(n, "a slice bound") for n in parts)
    if step == 0:
        raise TileTypeError("the step of a slice cannot be zero")
    return slice(start, stop, step)


def const_enum(x: object, enum: type[E], name: str) -> E:
    """A member of `enum`, which may be given by its name."""
    if isinstance(x, enum):
        return x
    if isinstance(x, str) and x in enum.__members__:
        return enum[x]
    raise TileTypeError(
        f"{name} must be a {enum.__name__}, not {describe(x)}",
        hint=f"Its members are {', '.join(enum.__members__)}.",
    )
