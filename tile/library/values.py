"""Tiles, as kernels see them. Their operators and methods are the operations of the same name."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tile.dtypes import DType, spelled_dtype
from tile.errors import TileTypeError
from tile.ir.builder import emit
from tile.ir.core import Value
from tile.ir.types import Shape
from tile.library.builtin import Proxy, call
from tile.library.constants import describe, known
from tile.library.registry import operations
from tile.ops.provisional import PythonInt, is_short
from tile.records.dtypes import find_record_dtype

if TYPE_CHECKING:
    from tile.library.elementwise.defining import Mode
    from tile.library.folds import Axes
    from tile.library.promotion import Operand


def _operator(name: str, *, reflected: bool = False) -> Callable[[Tile, object], Tile]:
    def method(self: Tile, other: object) -> Any:
        if not operations.is_operand(other):
            return NotImplemented
        return getattr(operations, name)(*((other, self) if reflected else (self, other)))

    return method


def _operators(name: str) -> tuple[Callable[[Tile, object], Tile], Callable[[Tile, object], Tile]]:
    return _operator(name), _operator(name, reflected=True)


def _as_tuple(arguments: tuple[Any, ...], keyword: Any) -> Any:
    """A sequence that may be given as one argument, as several, or by keyword."""
    if keyword is not None:
        return keyword
    return arguments[0] if len(arguments) == 1 else arguments


class Tile(Proxy):
    """An immutable block of values with a constant shape and dtype. A scalar has shape `()`."""

    __array_ufunc__ = None  # so that a NumPy scalar leaves its operators to ours
    __iter__ = None

    def __init__(self, value: Value) -> None:
        self.value = value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        number = known(self)
        return f"<tile {self.value.type}>" if number is self else repr(number)

    def _constant(self) -> float:
        number = known(self)
        if not isinstance(number, int | float):
            raise TypeError(f"{describe(self)} has no value at compile time")
        return number

    def __bool__(self) -> bool:
        return bool(self._constant())

    def __hash__(self) -> int:
        return hash(self._constant())

    def __format__(self, spec: str) -> str:
        return format(self._constant(), spec) if spec else repr(self)

    def __index__(self) -> int:
        return operator.index(self._constant())  # type: ignore[arg-type]

    def __int__(self) -> int:
        return int(self._constant())

    def __float__(self) -> float:
        return float(self._constant())

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("truediv")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")
    __divmod__, __rdivmod__ = _operators("divmod")
    __pow__, __rpow__ = _operators("pow")
    __matmul__, __rmatmul__ = _operators("matmul")
    __lshift__, __rlshift__ = _operators("bitwise_lshift")
    __rshift__, __rrshift__ = _operators("bitwise_rshift")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")

    def __neg__(self) -> Tile:
        return operations.negative(self)

    def __pos__(self) -> Tile:
        return operations.positive(self)

    def __abs__(self) -> Tile:
        return operations.abs(self)

    def __invert__(self) -> Tile:
        return operations.bitwise_not(self)

    if TYPE_CHECKING:  # a tile of records also has fields, and the methods of its struct

        def __getattr__(self, name: str) -> Any: ...

        def __setitem__(self, key: Any, value: object) -> None: ...

    def __getitem__(self, key: Any) -> Tile:
        return operations.subscript(self, key)

    def item(self) -> Tile:
        """The one element of this tile, as a scalar of its dtype.

        Arithmetic on an integer of 8 or 16 bits then has its true value where a sum would.
        """
        if self.size != 1:
            raise TileTypeError(f"`item` needs one element, but {describe(self)} has {self.size}")
        scalar = self.reshape(()) if self.shape else self
        if is_short(self.dtype) and known(scalar) is scalar:
            return Tile(emit(PythonInt(scalar.value, self.dtype)))
        return scalar

    @property
    def T(self) -> Tile:
        """This tile with its axes in reverse order."""
        return self.permute(tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Tile:
        """This tile with its last two axes swapped."""
        return self.transpose(-2, -1)

    def astype(self, dtype: object, *, rounding_mode: Mode = None) -> Tile:
        if find_record_dtype(dtype := spelled_dtype(dtype)) and rounding_mode is None:
            return call(operations.astype, self, dtype)  # type: ignore[no-any-return]
        return operations.astype(self, dtype, rounding_mode=rounding_mode)

    @property
    def real(self) -> Tile:
        return self

    @property
    def imag(self) -> Tile:
        return operations.imag(self)

    def conj(self) -> Tile:
        return self

    conjugate = conj

    def copy(self) -> Tile:
        """This tile. An assignment to an item changes one variable, so none needs a copy."""
        return self

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tile:
        return operations.diagonal(self, offset, axis1, axis2)

    def reshape(self, *extents: int | Shape, shape: Shape | None = None) -> Tile:
        return operations.reshape(self, _as_tuple(extents, shape))

    def permute(self, *order: int | Shape, axes: Shape | None = None) -> Tile:
        return operations.permute(self, _as_tuple(order, axes))

    def transpose(self, axis0: Axes = None, axis1: int | None = None, *more: int) -> Tile:
        """Swap two axes. Given a tuple, or more than two, it is `permute`, as in NumPy."""
        if more or isinstance(axis0, tuple):
            return operations.permute(self, axis0 if axis1 is None else (axis0, axis1, *more))
        return operations.transpose(self, axis0, axis1)

    def extract(self, index: Operand | tuple[Operand, ...], shape: int | Shape) -> Tile:
        return operations.extract(self, index, shape)

    def insert(self, index: Operand | tuple[Operand, ...], value: Operand) -> Tile:
        return operations.insert(self, index, value)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tile:
        return operations.clip(self, min, max)

    def sum(self, axis: Axes = None, dtype: object = None, **options: Any) -> Tile:
        return operations.sum(self._in(dtype), axis, **options)

    def prod(self, axis: Axes = None, dtype: object = None, **options: Any) -> Tile:
        return operations.prod(self._in(dtype), axis, **options)

    def mean(self, axis: Axes = None, dtype: object = None, **options: Any) -> Tile:
        return operations.mean(self._in(dtype), axis, **options)

    def max(self, axis: Axes = None, **options: Any) -> Tile:
        return operations.max(self, axis, **options)

    def min(self, axis: Axes = None, **options: Any) -> Tile:
        return operations.min(self, axis, **options)

    def any(self, axis: Axes = None, **options: Any) -> Tile:
        return operations.any(self, axis, **options)

    def all(self, axis: Axes = None, **options: Any) -> Tile:
        return operations.all(self, axis, **options)

    def argmax(self, axis: int | None = None, **options: Any) -> Tile:
        return operations.argmax(self, axis, **options)

    def argmin(self, axis: int | None = None, **options: Any) -> Tile:
        return operations.argmin(self, axis, **options)

    def cumsum(self, axis: int | None = None, dtype: object = None, **options: Any) -> Tile:
        return operations.cumsum(self._in(dtype), running_axis(self.shape, axis), **options)

    def cumprod(self, axis: int | None = None, dtype: object = None, **options: Any) -> Tile:
        return operations.cumprod(self._in(dtype), running_axis(self.shape, axis), **options)

    def _in(self, dtype: object) -> Tile:
        return self if dtype is None else self.astype(dtype)


def running_axis(shape: Shape, axis: int | None) -> int:
    """NumPy's methods would run along all of a row, and ours would silently do nothing."""
    if axis is None and shape[:1] == (1,) and math.prod(shape) > 1:
        raise TileTypeError(
            f"with no axis this runs along axis 0, which has one element in a tile of {shape}",
            hint="Give the axis, as in `x.cumsum(-1)`.",
        )
    return 0 if axis is None else axis
