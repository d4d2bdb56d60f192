"""The element types. Each is a class, as in NumPy, so that it can stand in an annotation."""

from __future__ import annotations

from enum import Flag, auto
from typing import Any

import numpy as np


class Kind(Flag):
    """The families of dtypes. A restricted float can be moved, cast and multiplied by `mma`."""

    BOOL = auto()
    SIGNED = auto()
    UNSIGNED = auto()
    FLOAT = auto()
    RESTRICTED = auto()
    INTEGER = SIGNED | UNSIGNED


class DType(type):
    """The class of all dtypes."""

    kind: Kind
    bitwidth: int

    @property
    def name(cls) -> str:
        return cls.__name__

    @property
    def itemsize(cls) -> int:
        return cls.bitwidth // 8

    @property
    def numpy(cls) -> np.dtype[Any]:
        """How NumPy holds this dtype. ml_dtypes is imported only for those that need it."""
        name = "float32" if cls is tfloat32 else cls.name
        if hasattr(np, name):
            return np.dtype(getattr(np, name))
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))

    def __str__(cls) -> str:
        return cls.name

    def __repr__(cls) -> str:
        return f"<DType '{cls.name}'>"


class bool_(metaclass=DType):
    kind, bitwidth = Kind.BOOL, 8


class int8(metaclass=DType):
    kind, bitwidth = Kind.SIGNED, 8


class int16(metaclass=DType):
    kind, bitwidth = Kind.SIGNED, 16


class int32(metaclass=DType):
    kind, bitwidth = Kind.SIGNED, 32


class int64(metaclass=DType):
    kind, bitwidth = Kind.SIGNED, 64


class uint8(metaclass=DType):
    kind, bitwidth = Kind.UNSIGNED, 8


class uint16(metaclass=DType):
    kind, bitwidth = Kind.UNSIGNED, 16


class uint32(metaclass=DType):
    kind, bitwidth = Kind.UNSIGNED, 32


class uint64(metaclass=DType):
    kind, bitwidth = Kind.UNSIGNED, 64


class float16(metaclass=DType):
    kind, bitwidth = Kind.FLOAT, 16


class bfloat16(metaclass=DType):
    kind, bitwidth = Kind.FLOAT, 16


class float32(metaclass=DType):
    kind, bitwidth = Kind.FLOAT, 32


class float64(metaclass=DType):
    kind, bitwidth = Kind.FLOAT, 64


class tfloat32(metaclass=DType):
    kind, bitwidth = Kind.RESTRICTED, 32


class float8_e4m3fn(metaclass=DType):
    kind, bitwidth = Kind.RESTRICTED, 8


class float8_e5m2(metaclass=DType):
    kind, bitwidth = Kind.RESTRICTED, 8
