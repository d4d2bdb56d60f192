"""Python's operators, on everything that a kernel can hold."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from types import EllipsisType, FunctionType
from typing import Any

from tile.builtin import Inlinable, Native, call
from tile.dtypes import bool_
from tile.errors import TileTypeError, TileUnsupportedFeatureError
from tile.frontend.classes import compared_fields, is_generated, is_user_dataclass, special_method
from tile.frontend.limits import MAX_EXPRESSIONS
from tile.library.constants import const_int, const_slice, const_string, describe, known
from tile.library.elementwise import arithmetic, bitwise, comparisons, powers
from tile.library.matmul import matmul
from tile.library.memory.arrays import LOAD_FIRST, Array, ArrayList
from tile.library.printing import Text, concatenate
from tile.library.promotion import Operand, as_tile, convert
from tile.library.records.tiles import RecordTile
from tile.library.values import Tile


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
    if isinstance(value, Native):
        raise TileTypeError(f"{describe(value)} is neither true nor false", hint=_hint_for(value))
    if method := special_method(value, "__bool__") or special_method(value, "__len__"):
        return truth(call(method, value))
    return bool(value)


def logical_not(value: Any) -> Any:
    return comparisons.logical_not(value if isinstance(value, Tile) else truth(value))


def unary(op: Operator, value: Any) -> Any:
    if method := special_method(value, f"__{op.name}__"):
        return call(method, value)
    if not isinstance(value, Operand):
        message = f"cannot apply {op.symbol} to {describe(value)}"
        raise TileTypeError(message, hint=_hint_for(value))
    if op.name == "invert" and isinstance(value, bool):
        raise TileTypeError("`~` on a Python bool gives an integer", hint="Use `not`.")
    return op.on_numbers(value)


def binary(op: Operator, left: Any, right: Any) -> Any:
    if isinstance(left, Operand) and isinstance(right, Operand):
        return op.on_numbers(left, right)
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
        hint=_hint_for(left) or _hint_for(right),
    )


def compare(kind: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(kind, ast.Is | ast.IsNot):
        return is_identical(left, right) == isinstance(kind, ast.Is)
    if isinstance(kind, ast.In | ast.NotIn):
        found = contains(right, left)
        return found if isinstance(kind, ast.In) else logical_not(found)
    return binary(BINARY[type(kind)], left, right)


def is_identical(left: Any, right: Any) -> bool:
    sides = left, right
    if any(side is None for side in sides) or all(isinstance(s, bool | type | Enum) for s in sides):
        return left is right
    message = f"`is` cannot compare {describe(left)} with {describe(right)}"
    raise TileTypeError(message, hint="Use `==`.")


def contains(container: Any, item: Any) -> Any:
    if isinstance(container, dict | str):
        return const_string(item, "what is looked for") in container
    if isinstance(container, tuple):
        return _any([_scalar_test(_EQUAL, item, each) for each in container])
    if method := special_method(container, "__contains__"):
        return truth(call(method, container, item))
    raise TileTypeError(f"`in` needs a tuple on its right, not {describe(container)}")


def get_item(container: Any, key: Any) -> Any:
    if isinstance(container, Operand):
        return as_tile(container)[key]
    if isinstance(container, Array | ArrayList | RecordTile):
        return container[key]
    if isinstance(container, tuple | str):
        return container[_position(key, len(container))]
    if isinstance(container, dict):
        if const_string(key, "a key") not in container:
            raise TileTypeError(f"there is no key {key!r}, only {list(container)}")
        return container[key]
    if method := special_method(container, "__getitem__"):
        return call(method, container, key)
    raise TileTypeError(f"{describe(container)} cannot be indexed", hint=_hint_for(container))


def set_item(container: Any, key: Any, value: Any) -> None:
    method = special_method(container, "__setitem__")
    if method is None:
        is_array = isinstance(container, Array)
        raise TileTypeError(
            f"cannot assign to an item of {describe(container)}",
            hint="Write to an array with `tile.store` or `tile.scatter`."
            if is_array
            else "Values are immutable. For a changed tile, use `tile.where` or `tile.insert`.",
        )
    call(method, container, key, value)


def _position(key: Any, length: int) -> int | slice:
    if isinstance(key, slice):
        return const_slice(key)
    index = int(key) if isinstance(key, bool) else const_int(key, "an index into a tuple")
    if not -length <= index < length:
        raise TileTypeError(f"index {index} is out of range for length {length}")
    return index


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
        case (tuple(), "+", tuple()):
            return _repeated(left + right, 1)
        case (tuple() | str() as items, "*", count) | (count, "*", tuple() | str() as items):
            return _repeated(items, const_int(count, "the number of repeats"))
        case (str() | Text(), "+", str() | Text()):
            return concatenate([left, right])
        case (tuple(), _, tuple()) if is_equality or op in _ORDERINGS:
            return _compare_tuples(op, left, right)
        case (str(), _, str()) if op in _ORDERINGS:
            return op.on_host(left, right)
        case (None, _, _) | (_, _, None) if is_equality:
            return op.on_host(left is right, True)
    constants = known(left), known(right)
    if is_equality and all(isinstance(side, _COMPARABLE) for side in constants):
        return op.on_host(*constants)
    return NotImplemented


def _repeated(items: tuple[Any, ...] | str, count: int) -> tuple[Any, ...] | str:
    if len(items) * count > MAX_EXPRESSIONS:
        raise TileUnsupportedFeatureError(
            f"this has {len(items) * count:,} items, and the limit is {MAX_EXPRESSIONS:,}"
        )
    return items * count


def _compare_tuples(op: Operator, left: tuple[Any, ...], right: tuple[Any, ...]) -> Any:
    pairs = list(zip(left, right, strict=False))
    if op in (_EQUAL, _UNEQUAL):
        differ = len(left) != len(right) or _any([_scalar_test(_UNEQUAL, *pair) for pair in pairs])
        return differ if op is _UNEQUAL else logical_not(differ)
    result = op.on_host(len(left), len(right))
    for pair in reversed(pairs):
        result = comparisons.where(_scalar_test(_EQUAL, *pair), result, _scalar_test(op, *pair))
    return result


def _scalar_test(op: Operator, left: Any, right: Any) -> bool | Tile:
    if op in (_EQUAL, _UNEQUAL) and isinstance(left, tuple) != isinstance(right, tuple):
        return op is _UNEQUAL
    result = binary(op, left, right)
    if isinstance(result, Tile) and result.shape:
        raise TileTypeError(f"only scalars can be compared here, not tiles of shape {result.shape}")
    return truth(result)


def _any(tests: Sequence[bool | Tile]) -> Any:
    if any(test is True for test in tests):
        return True
    unknown = [test for test in tests if isinstance(test, Tile)]
    return reduce(operator.or_, unknown) if unknown else False


def _hint_for(value: object) -> str:
    if isinstance(value, RecordTile):
        return "Work on its fields, and put them together again with `tile.replace`."
    return LOAD_FIRST if isinstance(value, Array) else ""
