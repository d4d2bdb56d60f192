"""The element types. Each is a class, as in NumPy, so that it can stand in an annotation."""

from __future__ import annotations

from contextlib import suppress
from enum import Flag, auto
from functools import cache, singledispatch
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, cast

import numpy as np

from tile.errors import TileTypeError, TileUnsupportedFeatureError

if TYPE_CHECKING:
    from tile.library.values import Tile

    class _Scalar(Tile):
        """To a type checker, what is annotated with a dtype or made by calling one is a tile."""

        def __init__(self, value: Tile | float | str = 0) -> None: ...
else:
    _Scalar = object


class Kind(Flag):
    """The families of dtypes. A restricted float can be moved, cast and multiplied by `mma`."""

    NONE = 0
    BOOL = auto()
    SIGNED = auto()
    UNSIGNED = auto()
    FLOAT = auto()
    RESTRICTED = auto()
    RECORD = auto()  # only arrays have these
    INTEGER = SIGNED | UNSIGNED
    NUMBER = INTEGER | FLOAT
    ANY_FLOAT = FLOAT | RESTRICTED
    ANY = BOOL | NUMBER | RESTRICTED

    def __contains__(self, other: Kind) -> bool:
        return other._value_ & self._value_ == other._value_  # quicker than Flag's own


class DType(type):
    """The class of all dtypes."""

    kind: Kind
    bitwidth: int
    fraction_bits: int  # floats only

    @property
    def name(cls) -> str:
        return cls.__name__

    @property
    def itemsize(cls) -> int:
        """In bytes. A 4-bit float has a byte to itself, until `pack_to_bytes` pairs it."""
        return (cls.bitwidth + 7) // 8

    @property
    def numpy(cls) -> np.dtype[Any]:
        """How NumPy holds this dtype."""
        return _numpy_dtype("float32" if cls is tfloat32 else cls.name)

    __numpy_dtype__ = numpy

    @property
    def integers(cls) -> range:
        """The values of a bool or integer dtype."""
        return _integers(cls)

    def __call__(cls, value: Tile | float | str = 0) -> Tile:
        """In a kernel, convert one scalar, or the text of a number, to this dtype."""
        return construct(cls, value)

    def __getitem__(cls, shape: int | tuple[int, ...]) -> Any:
        """The type of a struct's field that is a fixed array, as in `tile.float32[3]`."""
        return Annotated[cls, shape]

    __iter__ = None

    def __str__(cls) -> str:
        return cls.name

    def __repr__(cls) -> str:
        return f"<DType '{cls.name}'>"


@singledispatch
def construct(dtype: DType, *arguments: Any) -> Tile:
    """What calling a dtype does. The library, which is built on dtypes, registers that."""
    raise NotImplementedError


@cache
def _integers(dtype: DType) -> range:
    if dtype.kind is Kind.SIGNED:
        return range(-(1 << (dtype.bitwidth - 1)), 1 << (dtype.bitwidth - 1))
    return range(2 if dtype.kind is Kind.BOOL else 1 << dtype.bitwidth)


@cache
def _numpy_dtype(name: str) -> np.dtype[Any]:
    if not hasattr(np, name):
        import_module("ml_dtypes")  # it adds its names to NumPy's, but is slow to load
    if name not in np.sctypeDict and name == float8_e5m3fnu.name:
        raise TileUnsupportedFeatureError(
            f"{name} needs ml_dtypes 0.7 or later", hint="Run `pip install -U ml_dtypes`."
        )
    return np.dtype(name)


class bool_(_Scalar, metaclass=DType):
    kind, bitwidth = Kind.BOOL, 8


class int8(_Scalar, metaclass=DType):
    kind, bitwidth = Kind.SIGNED, 8


class int16(_Scalar, metaclass=DType):
    kind, bitwidth = Kind.SIGNED, 16


class int32(_Scalar, metaclass=DType):
    kind, bitwidth = Kind.SIGNED, 32


class int64(_Scalar, metaclass=DType):
    kind, bitwidth = Kind.SIGNED, 64


class uint8(_Scalar, metaclass=DType):
    kind, bitwidth = Kind.UNSIGNED, 8


class uint16(_Scalar, metaclass=DType):
    kind, bitwidth = Kind.UNSIGNED, 16


class uint32(_Scalar, metaclass=DType):
    kind, bitwidth = Kind.UNSIGNED, 32


class uint64(_Scalar, metaclass=DType):
    kind, bitwidth = Kind.UNSIGNED, 64


class float16(_Scalar, metaclass=DType):
    kind, bitwidth, fraction_bits = Kind.FLOAT, 16, 10


class bfloat16(_Scalar, metaclass=DType):
    kind, bitwidth, fraction_bits = Kind.FLOAT, 16, 7


class float32(_Scalar, metaclass=DType):
    kind, bitwidth, fraction_bits = Kind.FLOAT, 32, 23


class float64(_Scalar, metaclass=DType):
    kind, bitwidth, fraction_bits = Kind.FLOAT, 64, 52


class tfloat32(_Scalar, metaclass=DType):
    kind, bitwidth, fraction_bits = Kind.RESTRICTED, 32, 10


class float8_e4m3fn(_Scalar, metaclass=DType):
    kind, bitwidth, fraction_bits = Kind.RESTRICTED, 8, 3


class float8_e5m2(_Scalar, metaclass=DType):
    kind, bitwidth, fraction_bits = Kind.RESTRICTED, 8, 2


class float8_e5m3fnu(_Scalar, metaclass=DType):
    kind, bitwidth, fraction_bits = Kind.RESTRICTED, 8, 3


class float8_e8m0fnu(_Scalar, metaclass=DType):
    kind, bitwidth, fraction_bits = Kind.RESTRICTED, 8, 0


class float4_e2m1fn(_Scalar, metaclass=DType):
    kind, bitwidth, fraction_bits = Kind.RESTRICTED, 4, 1


DTYPES: tuple[DType, ...] = tuple(each for each in globals().values() if isinstance(each, DType))

_BY_NAME = {dtype.name: dtype for dtype in DTYPES} | {"bool": bool_}
# Such as np.floating, for which older NumPy guesses a dtype.
_ABSTRACT_TYPES = {base for kind in np.sctypeDict.values() for base in kind.__mro__} - {
    *np.sctypeDict.values()
}


def find_dtype(value: object) -> DType | None:
    """The dtype that `value` stands for, if it is ours, NumPy's, ml_dtypes' or PyTorch's."""
    if isinstance(value, DType):
        return value
    if isinstance(value, type) and issubclass(value, np.generic):
        if value in _ABSTRACT_TYPES:
            return None
        value = np.dtype(value)
    if isinstance(value, np.dtype):
        return _BY_NAME.get(value.name) if value.isnative else None
    if (type(value).__module__, type(value).__name__) == ("torch", "dtype"):
        return _BY_NAME.get(str(value).removeprefix("torch."))
    return None


def spelled_dtype(value: object) -> object:
    """What NumPy makes of `int`, `"f4"` and the like. Anything else is left as it is."""
    if isinstance(value, str) and value in _BY_NAME:
        return _BY_NAME[value]
    if isinstance(value, str) or any(value is each for each in (bool, int, float, complex)):
        with suppress(TypeError, ValueError, SyntaxError):
            return np.dtype(cast(type, value))
    return value


def as_dtype(value: object) -> DType:
    """Check a dtype argument."""
    dtype = find_dtype(spelled_dtype(value))
    if dtype is None or dtype.kind is Kind.RECORD:
        raise TileTypeError(f"expected a dtype, such as tile.float32, not {value!r}")
    return dtype


def integer_dtype(bitwidth: int, kind: Kind = Kind.SIGNED) -> DType:
    return next(each for each in DTYPES if (each.kind, each.bitwidth) == (kind, bitwidth))
