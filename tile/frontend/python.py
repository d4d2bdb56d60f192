"""What Python's builtins, and its `math` and `operator` modules, mean in a kernel."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from enum import EnumType
from functools import partial, reduce
from types import BuiltinFunctionType
from typing import Any

from tile.dtypes import Kind, float32, float64, int32, int64
from tile.errors import TileTypeError
from tile.frontend import classes, iterables, operators, reflection, strings
from tile.frontend.containers import List, as_key
from tile.frontend.folding import Meaning, folding
from tile.frontend.functions import Partial, is_function
from tile.frontend.iteration import Walk, enumerate_, items_of, map_, reversed_, walk_of, zip_
from tile.frontend.methods import make_dict
from tile.frontend.numpy_meanings import MEANINGS
from tile.frontend.objects import target_of
from tile.frontend.places import Place, nowhere
from tile.frontend.ranges import Range, make_range
from tile.ir.builder import emit
from tile.library.builtin import call, is_builtin
from tile.library.constants import describe, known
from tile.library.conversion import astype
from tile.library.elementwise import arithmetic, comparisons, mathematics, powers, special
from tile.library.memory.arrays import Array, ArrayList
from tile.library.promotion import as_int, dtype_of, fit
from tile.library.records import operations as record_operations
from tile.library.records.complex_numbers import COMPLEX_FORMS, angle, as_complex
from tile.library.records.tiles import RecordTile, is_complex, make_complex
from tile.library.values import Tile
from tile.ops.provisional import ProvisionalCast, PythonInt, emit_provisional


def meaning_of(function: Callable[..., Any]) -> Meaning | None:
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    if isinstance(function, BuiltinFunctionType) and module in ("math", "cmath"):
        ours = vars(mathematics).get(name) or vars(special).get(name)
        special_case = (_MATH if module == "math" else _CMATH).get(name)
        if module == "cmath" and not special_case:
            ours = ours if ours in COMPLEX_FORMS else None
            return folding(function, ours and (lambda z, /: call(ours, *as_complex(z))))
        return folding(function, special_case or (ours if ours and is_builtin(ours) else None))
    if module == "itertools" and name in iterables.ITERTOOLS:
        return partial(iterables.combinatorial, function, iterables.ITERTOOLS[name])
    return _MEANINGS.get(function)


def _scalar(x: object) -> Tile:
    if not isinstance(x, Tile) or x.shape:
        hint = "Convert a tile with `astype`." if isinstance(x, Tile) else ""
        raise TileTypeError(f"expected a scalar, not {describe(x)}", hint=hint)
    return x


def _int(x: object) -> Tile:
    x = _scalar(x)
    if x.dtype.kind in Kind.INTEGER:
        x = as_int(x)
        is_open = x.dtype is int32 and known(x) is x
        return Tile(emit(PythonInt(x.value, int32))) if is_open else x
    if x.dtype is float64:
        return astype(x, int64)
    return Tile(emit_provisional(ProvisionalCast(x.value, int32)))


def _float(x: object) -> Tile:
    x = _scalar(x)
    return x if x.dtype in (float32, float64) else Tile(fit(x, float32))


def _to_integer(rounding: Meaning) -> Meaning:
    """Python rounds a scalar to an `int`. A tile keeps its dtype, as in NumPy."""

    def rounded(x: Tile) -> Tile:
        whole = rounding(x) if dtype_of(x).kind in Kind.ANY_FLOAT else x
        return whole if whole.shape else _int(whole)

    return rounded


def _round(x: Tile, digits: Any = None, /) -> Any:
    return _to_integer(mathematics.round)(x) if digits is None else MEANINGS["round"](x, digits)


def _log(x: Tile, base: Any = None) -> Tile:
    return mathematics.log(x) if base is None else mathematics.log(x) / mathematics.log(base)


def _len(value: Any, /) -> Any:
    if method := classes.special_method(value, "__len__"):
        return call(method, value)
    if isinstance(value, tuple | list | dict | str | frozenset):
        return len(value)
    if isinstance(value, Tile | RecordTile | Array) and value.ndim:
        return value.shape[0]
    if isinstance(value, ArrayList | Range | EnumType | Walk):
        return walk_of(value).length
    raise TileTypeError(f"{describe(value)} has no len()")


def _complex(real: Any = 0, imag: Any = 0) -> Any:
    if is_complex(real) or is_complex(imag):
        return call(arithmetic.add, real, call(arithmetic.mul, imag, 1j))
    return make_complex(real, imag)


def _slice(first: Any, second: Any = ..., step: Any = None, /) -> slice:
    return slice(*map(known, (first,) if second is ... else (first, second, step)))


def _item(x: Any) -> Any:
    return x.item() if isinstance(x, Tile) and not x.shape else x


def _hypot(*coordinates: Any) -> Any:
    return reduce(special.hypot, coordinates) if coordinates[1:] else abs(coordinates[0] * 1.0)


# Those of `math` that differ from our function of the same name in `mathematics`.
_MATH: dict[str, Meaning] = {
    **{name: getattr(comparisons, name) for name in ("isfinite", "isinf", "isnan")},
    **{name: _to_integer(getattr(mathematics, name)) for name in ("ceil", "floor", "trunc")},
    "fabs": lambda x: arithmetic.abs(x * 1.0),
    "fma": arithmetic.fma,
    "log": _log,
    "pow": lambda x, y: powers.pow(x * 1.0, y),
    "prod": lambda items, /, *, start=1: iterables.reduce_(arithmetic.mul, items, start),
    "degrees": lambda x, /: x * (180 / math.pi),
    "dist": lambda p, q, /: _hypot(*(a * 1.0 - b for a, b in zip_(p, q, strict=True))),
    "gcd": lambda *numbers: reduce(MEANINGS["gcd"], numbers),
    "hypot": _hypot,
    "lcm": lambda *numbers: reduce(MEANINGS["lcm"], map(_item, numbers)),
    "modf": MEANINGS["modf"],
    "radians": lambda x, /: x * (math.pi / 180),
}
_CMATH: dict[str, Meaning] = {
    **{name: partial(call, getattr(comparisons, name)) for name in ("isfinite", "isinf", "isnan")},
    "phase": angle,
    "polar": lambda z, /: (call(arithmetic.abs, z), angle(z)),
    "rect": lambda r, phi, /: make_complex(r * mathematics.cos(phi), r * mathematics.sin(phi)),
}

_MEANINGS: dict[Callable[..., Any], Meaning] = {
    **{op.on_host: partial(operators.binary, op) for op in operators.BINARY.values()},
    **{op.on_host: partial(operators.unary, op) for op in operators.UNARY.values()},
    operator.abs: partial(operators.unary, operators.ABS),
    operator.contains: operators.contains,
    operator.getitem: operators.get_item,
    operator.inv: partial(operators.unary, operators.UNARY[ast.Invert]),
    operator.is_: partial(operators.compare, ast.Is()),
    operator.is_not: partial(operators.compare, ast.IsNot()),
    operator.not_: operators.logical_not,
    operator.setitem: lambda owner, key, value, /: Place(owner, nowhere("this")).set_item(
        key, value
    ),
    functools.partial: lambda function, /, *args, **keywords: Partial(function, args, keywords),
    functools.reduce: iterables.reduce_,
    **{each: folding(each, None) for each in (bin, chr, hex, issubclass, oct, ord, operator.index)},
    all: partial(iterables.any_or_all, True),
    any: partial(iterables.any_or_all, False),
    callable: lambda value, /: (
        is_function(value)
        or callable(target_of(value))
        or bool(classes.special_method(value, "__call__"))
    ),
    complex: folding(complex, _complex),
    dict: make_dict,
    enumerate: enumerate_,
    filter: iterables.filter_,
    format: lambda value, spec="", /: strings.format_field(value, -1, spec),
    hasattr: reflection.has_attribute,
    isinstance: reflection.is_instance,
    list: lambda items=(), /: List(items_of(items)),
    map: map_,
    reversed: reversed_,
    sorted: iterables.sorted_,
    sum: iterables.sum_,
    type: reflection.type_,
    zip: zip_,
    **dict.fromkeys((set, frozenset), lambda items=(), /: frozenset(map(as_key, items_of(items)))),
    operator.truth: operators.truth,
    abs: partial(operators.unary, operators.ABS),
    bool: lambda value=False, /: operators.truth(value),
    builtins.print: strings.print,
    dataclasses.replace: classes.replace,
    record_operations.replace: classes.replace,
    divmod: partial(operators.binary, operators.DIVMOD),
    float: folding(float, _float),
    getattr: reflection.get_or_default,
    int: folding(int, _int),
    len: _len,
    max: partial(iterables.extremum, "max"),
    min: partial(iterables.extremum, "min"),
    pow: partial(operators.binary, operators.BINARY[ast.Pow]),
    range: make_range,
    repr: strings.to_repr,
    round: folding(round, _round),
    slice: _slice,
    str: strings.to_str,
    tuple: lambda items=(), /: items_of(items),
}
