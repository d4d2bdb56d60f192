"""Defining an elementwise operation, and applying one to a kernel's operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tile.dtypes import DType, Kind, bool_, float32
from tile.enums import RoundingMode
from tile.errors import TileTypeError, TileValueError
from tile.library.builtin import builtin
from tile.library.constants import const_bool, const_enum
from tile.library.promotion import (
    Number,
    constant_of,
    fit_together,
    operand,
    promote,
)
from tile.library.values import Tile
from tile.ops.pointwise import FUNCTIONS, Code, Elementwise, ScalarFunction
from tile.ops.provisional import emit_provisional
from tile.ops.rounding import DIRECTED
from tile.ops.views import broadcast_together

P = ParamSpec("P")
R = TypeVar("R")

Mode = RoundingMode | str | None

IEEE_MODES = (RoundingMode.RN, *DIRECTED)
MOST_CONSTANT_BITS = 512


def elementwise(
    numpy: Callable[..., Any],
    gpu: Mapping[DType | Kind, Code],
    *,
    host: bool = False,
    **details: Any,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Define the primitive behind a public operation, under that operation's name.

    The arguments are the fields of `ScalarFunction`. The operation applies it with `compute`.
    """

    def define(operation: Callable[P, R]) -> Callable[P, R]:
        name = operation.__name__
        FUNCTIONS[name] = ScalarFunction(name, numpy, gpu, **details)
        return builtin(host=host)(operation)

    return define


def in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """The meaning of a transcendental function: its float64 value, rounded to the dtype."""
    return lambda *inputs: function(*(x.astype(np.float64) for x in inputs))


def compute(
    name: str,
    *arguments: object,
    rounding_mode: Mode = None,
    flush_to_zero: bool = False,
    real: bool = False,
) -> Tile:
    """Promote and broadcast the operands of a primitive, and apply it.

    With `real`, integers and bools become float32. Loose constants give a loose constant, which
    a kernel can use wherever it can use a scalar tile.
    """
    function = FUNCTIONS[name]
    operands = [operand(x) for x in arguments]
    constants = [number for x in operands if (number := constant_of(x)) is not None]
    is_loose = not any(isinstance(x, Tile) for x in operands)
    if is_loose and function.python and rounding_mode is None and flush_to_zero is False:
        return _as_result(_fold(function, constants))

    dtype = promote(*operands)
    if real and dtype.kind not in Kind.ANY_FLOAT:
        dtype = float32
    require(function, dtype)
    mode, flush = float_options(function, dtype, rounding_mode, flush_to_zero)
    inputs = broadcast_together(*fit_together(operands, dtype))
    if len(constants) == len(operands) and (function.python or dtype.kind is Kind.FLOAT):
        exact = _fold(function, constants)
        if is_loose and mode not in DIRECTED and not flush:
            return _as_result(exact)
        if dtype.kind in function.checks_overflow and exact not in dtype.integers:
            raise TileValueError(f"{_call_text(function, constants)} overflows {dtype}")
    return Tile(emit_provisional(Elementwise(function, inputs, mode, flush)))


def require(function: ScalarFunction, dtype: DType, name: str = "") -> None:
    """Check that a primitive takes `dtype`. `name` is the operation that the user wrote."""
    if function.code(dtype):
        return
    if dtype is bool_:
        hint = "Combine masks with `&`, `|` and `~`, or convert them with `astype`."
    elif dtype.kind is Kind.RESTRICTED:
        hint = f"{dtype} is only for storage and matrix products: use `.astype(tile.float32)`."
    else:
        hint = "Convert it with `astype`."
    raise TileTypeError(f"`{name or function}` cannot take {dtype} operands", hint=hint)


def float_options(
    function: ScalarFunction, dtype: DType, rounding_mode: Mode, flush_to_zero: bool
) -> tuple[RoundingMode | None, bool]:
    """Check the `rounding_mode` and `flush_to_zero` arguments of an operation."""
    flush = const_bool(flush_to_zero, "flush_to_zero")
    if flush and dtype is not float32:
        raise TileTypeError(f"flush_to_zero can only be used for float32, not {dtype}")
    if rounding_mode is None:
        return None, flush
    mode = const_enum(rounding_mode, RoundingMode, "rounding_mode")
    if mode not in function.modes:
        raise TileTypeError(
            f"rounding mode {mode.name} is not supported for `{function}`",
            hint=f"It takes {', '.join(each.name for each in function.modes)}.",
        )
    if dtype.kind is not Kind.FLOAT or (mode not in IEEE_MODES and dtype is not float32):
        allowed = "floats" if mode in IEEE_MODES else "float32"
        raise TileTypeError(
            f"rounding mode {mode.name} can only be used for {allowed}, not {dtype}"
        )
    return mode, flush


def _as_result(number: Any) -> Tile:
    result: Tile = number
    return result


def _call_text(function: ScalarFunction, numbers: Sequence[Number]) -> str:
    return f"{function}({', '.join(map(repr, numbers))})"


def _fold(function: ScalarFunction, numbers: Sequence[Number]) -> Number:
    """The result for constants, by Python's rules."""
    call = _call_text(function, numbers)
    try:
        if function.python:
            result: Number = function.python(*numbers)
        else:
            with np.errstate(divide="raise", invalid="raise", over="ignore", under="ignore"):
                result = function.numpy(*(np.array(float(x)) for x in numbers)).item()
    except TypeError:
        raise TileTypeError(f"{call} needs integers") from None
    except ZeroDivisionError:
        raise TileValueError(f"{call} is a division by zero") from None
    except OverflowError:
        raise TileValueError(f"{call} is out of range") from None
    except (ValueError, FloatingPointError):
        raise TileValueError(f"{call} is outside the domain of the function") from None
    if isinstance(result, int) and result.bit_length() > MOST_CONSTANT_BITS:
        raise TileValueError(f"{call} is out of range")
    return result
