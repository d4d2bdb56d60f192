"""What a kernel's signature can say about its parameters, and per-architecture options."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Protocol, TypeAlias, TypeVar, get_args, get_origin

from tile.dtypes import DType, int32, int64

T = TypeVar("T")


@dataclass(frozen=True)
class ConstantAnnotation:
    """The argument is built into the kernel, which is compiled anew for each value."""


@dataclass(frozen=True)
class ScalarAnnotation:
    """A run-time integer arrives as `dtype`."""

    dtype: DType


@dataclass(frozen=True, kw_only=True)
class ArrayAnnotation:
    """The dtype of an array's extents, and the axes whose extents or strides are constants."""

    index_dtype: DType = int32
    static_shape_dims: tuple[int, ...] = ()
    static_stride_dims: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.index_dtype not in (int32, int64):
            raise ValueError(f"index_dtype must be int32 or int64, not {self.index_dtype}")
        for name in ("static_shape_dims", "static_stride_dims"):
            axes = getattr(self, name)
            if not isinstance(axes, tuple | list) or any(type(axis) is not int for axis in axes):
                raise TypeError(f"{name} must be a tuple of integers, not {axes!r}")
            object.__setattr__(self, name, tuple(axes))


@dataclass(frozen=True, init=False)
class ListAnnotation:
    """An `ArrayAnnotation`, or an `Annotated` type that holds one, for each item of a list."""

    element: ArrayAnnotation

    def __init__(self, *, element: Any) -> None:
        metadata = get_args(element)[1:] if get_origin(element) is Annotated else (element,)
        found = [each for each in metadata if isinstance(each, ArrayAnnotation)]
        if len(found) != 1:
            raise TypeError(f"element must be or hold one ArrayAnnotation, not {element!r}")
        object.__setattr__(self, "element", found[0])


Constant: TypeAlias = Annotated[T, ConstantAnnotation()]
IndexedWithInt64: TypeAlias = Annotated[T, ArrayAnnotation(index_dtype=int64)]
ScalarInt64: TypeAlias = Annotated[int, ScalarAnnotation(int64)]


class ScalarProtocol(Protocol):
    """A tile of shape `()`."""

    @property
    def dtype(self) -> DType: ...


Scalar: TypeAlias = int | float | ScalarProtocol

UNSPECIFIED: Any = ...


class ByTarget(Generic[T]):
    """A kernel option that depends on the architecture: `ByTarget(sm_90=2, default=1)`."""

    def __init__(self, *, default: T = UNSPECIFIED, **value_by_target: T) -> None:
        for target in value_by_target:
            if not re.fullmatch(r"sm_\d+", target):
                raise ValueError(f"{target!r} is not an architecture such as 'sm_90'")
        self.default = default
        self.value_by_target = value_by_target

    def values(self) -> list[T]:
        """Every value that it can take."""
        defaults = [] if self.default is UNSPECIFIED else [self.default]
        return [*self.value_by_target.values(), *defaults]

    def resolve(self, target: str, fallback: T) -> T:
        """The value for an architecture such as "sm_90". `fallback` is the option's own default."""
        default = fallback if self.default is UNSPECIFIED else self.default
        return self.value_by_target.get(target, default)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByTarget) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.default, frozenset(self.value_by_target.items())))

    def __repr__(self) -> str:
        default = {} if self.default is UNSPECIFIED else {"default": self.default}
        entries = {**self.value_by_target, **default}
        return f"ByTarget({', '.join(f'{key}={value!r}' for key, value in entries.items())})"
