"""Translating a kernel for one set of arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from types import FunctionType
from typing import Any, cast

from tile.dtypes import float32
from tile.errors import (
    KindOfTypeError,
    TileError,
    TileInternalError,
    TileSyntaxError,
    TileTypeError,
)
from tile.frontend.calls import Inliner
from tile.frontend.expressions import At
from tile.frontend.host import admit
from tile.frontend.limits import check_limits
from tile.frontend.unrolling import Unrolling, unrolling
from tile.ir.builder import appending_to, emit
from tile.ir.core import Function, Region, Value
from tile.ir.recursion import room_to_compile
from tile.ir.types import ArrayType, TileType, Type
from tile.library.aggregates import split
from tile.library.builtin import Proxy, active_compiler
from tile.library.memory.arrays import Array, ArrayList, Geometry
from tile.library.records.tiles import from_elements, make_complex
from tile.library.values import Tile
from tile.ops.provisional import ProvisionalCast
from tile.passes.dead_code import remove_dead_code
from tile.passes.polling import check_polling
from tile.passes.time_units import check_time_units
from tile.passes.widening import widen
from tile.records.dtypes import RecordType
from tile.records.structs import Struct


@dataclass(frozen=True)
class Placeholder:
    """Stands for a run-time argument: a scalar, an array or a list of arrays.

    A scalar of a record dtype becomes a parameter for each element of each of its leaves.
    """

    type: Type
    static_extents: dict[int, int] = field(default_factory=dict)  # by axis, counted from 0
    static_strides: dict[int, int] = field(default_factory=dict)  # in elements
    is_python_float: bool = False  # a float64 or complex128 that promotes at half the width
    long_axes: frozenset[int] = frozenset()  # those whose extents do not fit in int32
    is_large: bool = False  # whether int32 is too narrow to number its elements
    stride_divisor: int = 0  # of its strides, in bytes
    only_field: str = ""  # an array of dates or text comes as records of this one field


def translate(kernel: FunctionType, arguments: Sequence[Any]) -> Function:
    """The IR of a kernel, with its constants built in.

    There is an argument for each parameter: a constant, a `Placeholder`, or a tuple or dataclass
    of these. The placeholders become the parameters of the result, in order.
    """
    loops, first_errors = Unrolling(), dict[Any, TileError]()
    while True:
        inliner = Inliner()
        compiler_token, loops_token = active_compiler.set(inliner), unrolling.set(loops)
        try:
            with room_to_compile(kernel.__name__):
                return _translate(inliner, kernel, arguments)
        except TileInternalError:
            raise
        except TileError as error:
            if isinstance(error, KindOfTypeError):  # users get only the public classes
                error.__class__ = cast(Any, TileTypeError)
            unknowns, error.unknowns, error.clashing = error.unknowns, (), ()
            if not loops.choose_for(unknowns):
                # Where unrolling has not helped, say what was wrong without it.
                plainest = first_errors.get(error.loc, error) if unknowns else error
                raise plainest.with_traceback(None) from plainest.__cause__  # without our frames
            first_errors.setdefault(error.loc, error)
        finally:
            active_compiler.reset(compiler_token)
            unrolling.reset(loops_token)


def _translate(inliner: Inliner, kernel: FunctionType, arguments: Sequence[Any]) -> Function:
    body = Region()
    is_large = any(each.is_large for each in _placeholders(arguments))
    with appending_to(body.ops) as cursor:
        function = inliner.closure(kernel)
        cursor.loc = function.file.locate(function.node, function.__name__, None)
        parameters = function.signature.parameters
        variables = {}
        with At(cursor.loc):
            if any(each.kind in _VARIADIC for each in parameters.values()):
                raise TileSyntaxError("a kernel cannot have `*` or `**` parameters", hint=_GROUP)
            for name, argument in zip(parameters, arguments, strict=True):
                variables[name] = admit(_with_proxies(argument, name, body, is_large), f"`{name}`")
        inliner.run(function, variables, None)
    translated = Function(kernel.__name__, body)
    check_polling(translated)
    remove_dead_code(translated)
    check_limits(body)
    check_time_units(translated)
    widen(translated, has_large_arrays=is_large)
    return translated


_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
_GROUP = "Pass a tuple or a frozen dataclass."


def _placeholders(arguments: Sequence[Any]) -> Iterator[Placeholder]:
    for argument in arguments:
        if isinstance(argument, Placeholder):
            yield argument
        elif parts := split(argument):
            yield from _placeholders(parts.items)


def _with_proxies(argument: Any, name: str, body: Region, is_large: bool) -> Any:
    if isinstance(argument, Placeholder):
        record = argument.type.dtype
        if isinstance(argument.type, TileType) and isinstance(record, RecordType):
            scalars = [
                Placeholder(TileType(leaf.dtype), is_python_float=argument.is_python_float)
                for leaf in record.leaves
                for _ in leaf.element_offsets
            ]
            elements = [_with_proxies(each, name, body, is_large) for each in scalars]
            is_python_complex = argument.is_python_float
            return make_complex(*elements) if is_python_complex else from_elements(record, elements)
        body.arguments += (Value(argument.type, name=name),)
        return _proxy(argument, body.arguments[-1], is_large)
    if not isinstance(argument, Struct) and (parts := split(argument)):
        return parts.rebuild([_with_proxies(item, name, body, is_large) for item in parts.items])
    return argument


def _proxy(placeholder: Placeholder, parameter: Value, is_large: bool) -> Proxy:
    if placeholder.is_python_float:
        scalar = emit(ProvisionalCast(parameter, float32))
        scalar.name = parameter.name
        return Tile(scalar)
    if isinstance(parameter.type, TileType):
        return Tile(parameter)
    geometry = Geometry(
        placeholder.static_extents,
        placeholder.static_strides,
        placeholder.long_axes,
        is_large,
        placeholder.stride_divisor,
    )
    if not isinstance(parameter.type, ArrayType):
        return ArrayList(parameter, geometry)
    array = Array(parameter, geometry)
    return array[placeholder.only_field] if placeholder.only_field else array
