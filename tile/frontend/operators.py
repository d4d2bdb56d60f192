"""Python's operators, on everything that a kernel can hold."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from types import BuiltinFunctionType, EllipsisType, FunctionType
from typing import Any

from tile.dtypes import Kind, bool_, float32
from tile.errors import TileTypeError
from tile.frontend.classes import compared_fields, is_generated, is_user_dataclass, special_method
from tile.frontend.containers import Dict, List, as_key
from tile.frontend.functions import is_function
from tile.frontend.iteration import Walk, items_of, part_of
from tile.frontend.limits import check_length
from tile.frontend.objects import HostObject, target_of
from tile.frontend.ranges import Range, make_range
from tile.frontend.sequences import entry_of, find_key, is_run_time, item_of, position
from tile.frontend.unrolling import unrolling
from tile.ir.core import Value
from tile.library import folds
from tile.library.aggregates import leaves
from tile.library.builtin import Inlinable, Native, call
from tile.library.constants import const_int, const_string, describe, known
from tile.library.constructors import astile
from tile.library.elementwise import arithmetic, bitwise, comparisons, powers
from tile.library.matmul import matmul
from tile.library.memory.arrays import LOAD_FIRST, Array, ArrayList
from tile.library.printing import Text, concatenate
from tile.library.promotion import Operand, as_tile, convert, fit, promote
from tile.library.records.complex_numbers import COMPLEX_FORMS
from tile.library.records.tiles import RecordTile, is_complex
from tile.library.values import Tile
from tile.ops.creation import Literal
from tile.ops.pointwise import Elementwise


@dataclass(frozen=True)
class Operator:
    symbol: str
    name: str  # of its special method, and of its function in the `operator` module
    reflected: str
    on_numbers: Callable[..., Any]

    @property
    def on_host(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(operator, f"__{self.name}__")
        return function


BINARY: dict[type[ast.AST], Operator] = {
    ast.Add: Operator("+", "add", "radd", arithmetic.add),
    ast.Sub: Operator("-", "sub", "rsub", arithmetic.sub),
    ast.Mult: Operator("*", "mul", "rmul", arithmetic.mul),
    ast.Div: Operator("/", "truediv", "rtruediv", arithmetic.truediv),
    ast.FloorDiv: Operator("//", "floordiv", "rfloordiv", arithmetic.floordiv),
    ast.Mod: Operator("%", "mod", "rmod", arithmetic.mod),
    ast.Pow: Operator("**", "pow", "rpow", powers.pow),
    ast.MatMult: Operator("@", "matmul", "rmatmul", matmul),
    ast.BitAnd: Operator("&", "and", "rand", bitwise.bitwise_and),
    ast.BitOr: Operator("|", "or", "ror", bitwise.bitwise_or),
    ast.BitXor: Operator("^", "xor", "rxor", bitwise.bitwise_xor),
    ast.LShift: Operator("<<", "lshift", "rlshift", bitwise.bitwise_lshift),
    ast.RShift: Operator(">>", "rshift", "rrshift", bitwise.bitwise_rshift),
    ast.Eq: Operator("==", "eq", "eq", comparisons.equal),
    ast.NotEq: Operator("!=", "ne", "ne", comparisons.not_equal),
    ast.Lt: Operator("<", "lt", "gt", comparisons.less),
    ast.LtE: Operator("<=", "le", "ge", comparisons.less_equal),
    ast.Gt: Operator(">", "gt", "lt", comparisons.greater),
    ast.GtE: Operator(">=", "ge", "le", comparisons.greater_equal),
}
UNARY: dict[type[ast.AST], Operator] = {
    ast.USub: Operator("-", "neg", "", arithmetic.negative),
    ast.UAdd: Operator("+", "pos", "", arithmetic.positive),
    ast.Invert: Operator("~", "invert", "", bitwise.bitwise_not),
}
DIVMOD = Operator("divmod", "divmod", "rdivmod", arithmetic.divmod)
ABS = Operator("abs", "abs", "", arithmetic.abs)

_EQUAL, _UNEQUAL = BINARY[ast.Eq], BINARY[ast.NotEq]
_ORDERINGS = [BINARY[kind] for kind in (ast.Lt, ast.LtE, ast.Gt, ast.GtE)]
_COMPARABLE = int, float, str, Enum, type, FunctionType, Inlinable, EllipsisType


def truth(value: Any) -> bool | Tile:
    """What `if` makes of a value: a bool, or a run-time bool scalar."""
    if isinstance(value, Tile):
        if value.shape:
            raise TileTypeError(
                f"a condition must be a scalar, not {describe(value)}",
                hint="Choose by element with `tile.where`, combine masks with `&` and `|`, or "
                "reduce one with `tile.any` or `tile.all`.",
            )
        test = Tile(convert(value, bool_))
        return test if isinstance(constant := known(test), Tile) else bool(constant)
    if isinstance(value, RecordTile) and is_complex(value):
        return truth(binary(_UNEQUAL, value, 0))
    if isinstance(value, Range):
        return truth(value.length())
    if isinstance(value, Native) and not is_function(value):
        raise TileTypeError(f"{describe(value)} is neither true nor false", hint=_hint_for(value))
    if method := special_method(value, "__bool__") or special_method(value, "__len__"):
        return truth(call(method, value))
    return bool(target_of(value))


def logical_not(value: Any) -> Any:
    return comparisons.logical_not(value if isinstance(value, Tile) else truth(value))


def unary(op: Operator, value: Any) -> Any:
    if method := special_method(value, f"__{op.name}__"):
        return call(method, value)
    if is_complex(value):
        return call(op.on_numbers, value)
    if not isinstance(value, Operand):
        message = f"cannot apply {op.symbol} to {describe(value)}"
        raise TileTypeError(message, hint=_hint_for(value))
    if op.name == "invert" and isinstance(value, bool):
        raise TileTypeError("`~` on a Python bool gives an integer", hint="Use `not`.")
    return op.on_numbers(value)


def binary(op: Operator, left: Any, right: Any) -> Any:
    if op.name == "pow" and type(left) is int and abs(left) > 1 and _is_run_time_int(right):
        unrolling.get().constant_if_negative(right)
        left = float(left) if _is_negated(right.value) else left
    if isinstance(left, Operand) and isinstance(right, Operand):
        return (powers.python_power if op.name == "pow" else op.on_numbers)(left, right)
    if all(isinstance(side, Operand) or is_complex(side) for side in (left, right)):
        if op.on_numbers not in COMPLEX_FORMS:
            raise TileTypeError(
                f"cannot apply {op.symbol} to complex numbers",
                hint="Apply it to their `abs`, or to their `.real` and `.imag`.",
            )
        return call(op.on_numbers, left, right)
    attempts = [(left, op.name, right), (right, op.reflected, left)]
    if type(left) is not type(right) and isinstance(right, type(left)):
        attempts.reverse()  # as in Python, a subclass goes first
    for record, name, other in attempts:
        if (result := _on_record(record, name, other)) is not NotImplemented:
            return result
    if (result := _on_plain_values(op, left, right)) is not NotImplemented:
        return result
    raise TileTypeError(
        f"cannot apply {op.symbol} to {describe(left)} and {describe(right)}",
        hint=_NO_POINTERS
        if op.symbol == "+" and isinstance(left, Array) and _is_integer(right)
        else _hint_for(left) or _hint_for(right),
    )


def _is_run_time_int(x: object) -> bool:
    return isinstance(x, Tile) and known(x) is x and not x.shape and x.dtype.kind is Kind.SIGNED


def _is_negated(exponent: Value) -> bool:
    """Whether it is written with a minus, as `-k` and `-2 * k - 1` are. Python gives a float."""
    match exponent.op:
        case Literal() as constant:
            return constant.number < 0
        case Elementwise(function, (first, second)) if function.name == "mul":
            return _is_negated(first) != _is_negated(second)
        case Elementwise(function, (first, *_)):
            return function.name == "negative" or (function.name == "sub" and _is_negated(first))
    return False


def compare(kind: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(kind, ast.Is | ast.IsNot):
        return is_identical(left, right) == isinstance(kind, ast.Is)
    if isinstance(kind, ast.In | ast.NotIn):
        found = contains(right, left)
        return found if isinstance(kind, ast.In) else logical_not(found)
    return binary(BINARY[type(kind)], left, right)


def is_identical(left: Any, right: Any) -> bool:
    sides = left, right
    unique = bool | type | Enum | FunctionType | BuiltinFunctionType | HostObject
    if any(side is None for side in sides) or all(isinstance(side, unique) for side in sides):
        return target_of(left) is target_of(right)
    message = f"`is` cannot compare {describe(left)} with {describe(right)}"
    raise TileTypeError(message, hint="Use `==`.")


def contains(container: Any, item: Any) -> Any:
    if method := special_method(container, "__contains__"):
        return truth(call(method, container, item))
    match container:
        case str():
            return const_string(item, "what is looked for") in container
        case dict() | frozenset() if is_run_time(item):
            return truth(find_key(container, _scalar(item))[2])
        case dict() | frozenset():
            return as_key(item) in container
        case tuple() | list() | Walk():
            return _any(scalar_test(_EQUAL, item, each) for each in items_of(container))
        case Range(start, stop, step) if isinstance(item, Operand):
            ahead = comparisons.where(step > 0, item < stop, item > stop)
            behind = comparisons.where(step > 0, item >= start, item <= start)
            return truth(_scalar(ahead & behind & (item % step == start % step)))
        case Tile() if container.shape and isinstance(item, Operand):
            return truth(folds.any(container == _scalar(item)))
    raise TileTypeError(f"`in` cannot look for {describe(item)} in {describe(container)}")


def get_item(container: Any, key: Any) -> Any:
    if isinstance(container, Operand):
        return as_tile(container)[key]
    if isinstance(container, ArrayList) and isinstance(key, slice):
        return part_of(container, key)
    if isinstance(container, Array | ArrayList | RecordTile):
        return container[key]
    if method := special_method(container, "__getitem__"):
        return call(method, container, key)
    if isinstance(container, tuple | list | str):
        return item_of(container, key)
    if isinstance(container, dict):
        return entry_of(container, key)
    if isinstance(container, Range) and (constant := container.constant()) is not None:
        part = constant[position(key, len(constant))]
        return make_range(part.start, part.stop, part.step) if isinstance(part, range) else part
    raise TileTypeError(f"{describe(container)} cannot be indexed", hint=_hint_for(container))


def _on_record(record: Any, name: str, other: Any) -> Any:
    if method := special_method(record, f"__{name}__"):
        return call(method, record, other)
    if name == "ne":
        equal = _on_record(record, "eq", other)
        return equal if equal is NotImplemented else logical_not(equal)
    is_alike = is_user_dataclass(record) and type(record) is type(other)
    if is_alike and is_generated(getattr(type(record), f"__{name}__", None)):
        op = next(op for op in BINARY.values() if op.name == name)
        return _compare_tuples(op, compared_fields(record), compared_fields(other))
    return NotImplemented


def _on_plain_values(op: Operator, left: Any, right: Any) -> Any:
    is_equality = op in (_EQUAL, _UNEQUAL)
    match left, op.symbol, right:
        case (tuple(), "+", tuple()) | (list(), "+", list()):
            return _repeated(left + right, 1)
        case (dict(), "|", dict()):
            return Dict({**left, **right})
        case (type() | tuple() | None, "|", type() | None):  # a union, for `isinstance`
            return left, right
        case (tuple() | list() | str(), "*", _) if not isinstance(right, Tile) or not right.shape:
            return _repeated(left, const_int(right, "the number of repeats"))
        case (_, "*", tuple() | list() | str()) if not isinstance(left, Tile) or not left.shape:
            return _repeated(right, const_int(left, "the number of repeats"))
        case (str() | Text(), "+", str() | Text()):
            return concatenate([left, right])
        case (tuple(), _, tuple()) | (list(), _, list()) if is_equality or op in _ORDERINGS:
            return _compare_tuples(op, tuple(left), tuple(right))
        case (tuple(), _, list()) | (list(), _, tuple()) if is_equality:
            return op is _UNEQUAL
        case (tuple() | list(), _, Tile()) if right.shape:  # as in NumPy, it becomes a tile
            return binary(op, _tile_like(left, right), right)
        case (Tile(), _, tuple() | list()) if left.shape:
            return binary(op, left, _tile_like(right, left))
        case (str(), _, str()) if op in _ORDERINGS:
            return op.on_host(left, right)
        case (None, _, _) | (_, _, None) if is_equality:
            return op.on_host(left is right, True)
    constants = known(left), known(right)
    if is_equality and all(isinstance(side, _COMPARABLE) for side in constants):
        return op.on_host(*constants)
    return NotImplemented


def _tile_like(items: Any, other: Tile) -> Any:
    """Python's numbers in a list are as loose as they are on their own."""
    numbers = list(leaves(items))
    if not all(isinstance(each, Operand) for each in numbers):
        return call(astile, items)
    dtype = promote(other, *numbers)
    for each in numbers if dtype.kind in Kind.INTEGER else ():
        fit(each, dtype)
    return astile(items) if dtype is float32 else astile(items, dtype=dtype)


def _repeated(items: Any, count: int) -> Any:
    check_length(len(items) * count)
    return List(items * count) if isinstance(items, list) else items * count


def _compare_tuples(op: Operator, left: tuple[Any, ...], right: tuple[Any, ...]) -> Any:
    pairs = list(zip(left, right, strict=False))
    if op in (_EQUAL, _UNEQUAL):
        differ = len(left) != len(right) or _any(scalar_test(_UNEQUAL, *pair) for pair in pairs)
        return differ if op is _UNEQUAL else logical_not(differ)
    result = op.on_host(len(left), len(right))
    for pair in reversed(pairs):
        result = comparisons.where(scalar_test(_EQUAL, *pair), result, scalar_test(op, *pair))
    return result


def scalar_test(op: Operator, left: Any, right: Any) -> bool | Tile:
    sequences = [isinstance(side, tuple | list) for side in (left, right)]
    if op in (_EQUAL, _UNEQUAL) and any(sequences) and not all(sequences):
        return op is _UNEQUAL
    return truth(_scalar(binary(op, left, right)))


def _scalar(x: Any) -> Any:
    if isinstance(x, Tile) and x.shape:
        raise TileTypeError(f"only scalars can be compared here, not tiles of shape {x.shape}")
    return x


def _any(tests: Iterable[bool | Tile]) -> Any:
    """It stops at the first that is sure to hold."""
    unknown = []
    for test in tests:
        if test is True:
            return True
        unknown += [test] if isinstance(test, Tile) else []
    return reduce(operator.or_, unknown) if unknown else False


_NO_POINTERS = (
    "An array is no pointer. For `load(p + offsets)`, write `tile.gather(p, offsets)`, or "
    "`tile.load(p, index, shape)` for a whole tile."
)


def _is_integer(x: object) -> bool:
    return isinstance(x, Tile) and x.dtype.kind in Kind.INTEGER


def _hint_for(value: object) -> str:
    if isinstance(value, RecordTile):
        return "Work on its fields, and put them together again with `tile.replace`."
    return LOAD_FIRST if isinstance(value, Array) else ""
