"""Elementwise PTX, for instructions that the language has no name for."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from tile.dtypes import DType, as_dtype, bool_, float32, float64, int16, int32, int64, tfloat32
from tile.errors import TileTypeError, TileValueError
from tile.ir.builder import emit, new_region
from tile.ir.core import Function, Region, Value, Values
from tile.ir.rewrite import clone, rewrite
from tile.ir.uses import inputs
from tile.library.builtin import builtin, call
from tile.library.constants import const_string, describe
from tile.library.promotion import Operand, as_value, fit, operand, shape_of
from tile.library.values import Tile
from tile.ops.assembly import InlinePtx, Reference
from tile.ops.control import BlockCount, BlockId
from tile.ops.creation import Literal
from tile.ops.views import broadcast, broadcast_together, stretches
from tile.passes.widening import widen

# Each kind of register, with the dtype that a Python number takes in it.
_REGISTERS = {"b": bool_, "h": int16, "r": int32, "l": int64, "f": float32, "d": float64}
_OPERAND = re.compile(r"\$\$|%%|[$%](\d+)|\$\{(\d+)\}")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?(\*/|\Z)", re.DOTALL)
_LONGEST_TEXT = 1 << 16


@builtin
def inline_ptx(
    text: str,
    constraints: str,
    /,
    *args: Operand,
    dtype: object,
    reference: Callable[..., Any] | None = None,
) -> Any:
    """Run PTX on each element of `args`, which broadcast together, and give a tile of `dtype`.

    `constraints` names each operand's register, results first, as in "=f,f,r": `h`, `r` and `l`
    hold any dtype of 16, 32 and 64 bits, `f` a float32, `d` a float64 and `b` a bool. `text` calls
    the operands `$0`, `$1` or `%0`, `%1`, and may declare registers and labels. With a tuple of
    dtypes the result is a tuple.

    The results must depend on the operands alone: the code may be moved, repeated or dropped, and
    runs on padding too. The CPU calls `reference(*args)` in its place.
    """
    is_tuple = isinstance(dtype, tuple)
    dtypes = tuple(map(as_dtype, dtype if isinstance(dtype, tuple) else (dtype,)))
    registers = _registers(const_string(constraints, "constraints"), len(dtypes), len(args))
    pieces = _pieces(const_string(text, "the PTX"), len(registers))
    values = broadcast_together(*map(_input, args, registers[len(dtypes) :]))
    for number, held in enumerate((*dtypes, *(value.dtype for value in values))):
        _check_fits(held, registers[number], number)
    on_cpu = None if reference is None else _traced(reference, values, dtypes, is_tuple)
    results = tuple(
        Tile(emit(InlinePtx(values, pieces, registers, dtypes, output, on_cpu)))
        for output in range(len(dtypes))
    )
    return results if is_tuple else results[0]


def _registers(constraints: str, results: int, arguments: int) -> str:
    """The letter of each operand."""
    if not results or not arguments:
        raise TileTypeError("`inline_ptx` needs at least one argument and one result")
    items = [item.strip() for item in constraints.split(",")]
    for item in items:
        if not re.fullmatch(f"(=&?)?[{''.join(_REGISTERS)}]", item):
            raise TileValueError(
                f"{item!r} in {constraints!r} is not a constraint",
                hint=f"Each is one of {', '.join(_REGISTERS)}, with `=` in front for a result.",
            )
    if [item[0] == "=" for item in items] != [True] * results + [False] * arguments:
        raise TileTypeError(
            f"the constraints {constraints!r} must be for {results} result(s) and then "
            f"{arguments} argument(s)",
            hint=f"For example {','.join(['=r'] * results + ['r'] * arguments)!r}.",
        )
    return "".join(item[-1] for item in items)


def _input(x: Operand, register: str) -> Value:
    x = operand(x)
    bits = _REGISTERS[register].bitwidth
    if isinstance(x, int) and register in "hrl" and 0 <= x < 1 << bits:
        x -= (x >> (bits - 1)) << bits  # a mask such as 0xFFFF0000 keeps its bits
    if isinstance(x, Tile) or (isinstance(x, float) and register == "r"):
        return as_value(x)
    return fit(x, _REGISTERS[register], f"the argument for constraint {register!r}")


def _check_fits(dtype: DType, register: str, number: int) -> None:
    suitable = [
        letter
        for letter, own in _REGISTERS.items()
        if own is (float32 if dtype is tfloat32 else dtype)
        or (letter in "hrl" and own.itemsize == dtype.itemsize)
    ]
    if register not in suitable:
        raise TileTypeError(
            f"operand {number} of the PTX is {dtype}, which does not suit constraint {register!r}",
            hint=f"Use {' or '.join(map(repr, suitable))}."
            if suitable
            else "PTX has no 8-bit registers: convert it to or from a 16-bit dtype.",
        )


def _pieces(text: str, operands: int) -> tuple[str | int, ...]:
    """The text without its comments, cut at each operand. It stays within its own braces."""
    if len(text) > _LONGEST_TEXT:
        raise TileValueError(f"the PTX has {len(text)} characters, and may have {_LONGEST_TEXT}")
    if any(found[1] == "" for found in _COMMENT.finditer(text)):
        raise TileValueError("the PTX has a comment that is never closed")
    text = _COMMENT.sub(" ", text)
    if stray := re.search(r'[^\t\n\r -~]|["#\\]', text):
        raise TileValueError(f"the PTX cannot hold the character {stray[0]!r}")
    depths = [0, *accumulate((letter == "{") - (letter == "}") for letter in text)]
    if min(depths) < 0 or depths[-1]:
        raise TileValueError("the braces in the PTX do not match")
    pieces: list[str | int] = []
    end = 0
    for found in _OPERAND.finditer(text):
        digits = found[1] or found[2]
        if digits and (len(digits) > 9 or int(digits) >= operands):
            raise TileValueError(
                f"the PTX uses {found[0]}, but its operands are numbered 0 to {operands - 1}"
            )
        pieces += text[end : found.start()], int(digits) if digits else found[0][0]
        end = found.end()
    return (*pieces, text[end:])


def _traced(
    function: Callable[..., Any], values: Values, dtypes: tuple[DType, ...], is_tuple: bool
) -> Reference:
    shape = values[0].shape
    with new_region(*(value.type for value in values)) as body:
        returned = call(function, *map(Tile, body.arguments))
        results = returned if is_tuple and isinstance(returned, tuple) else (returned,)
        if len(results) != len(dtypes) or not all(stretches(shape_of(x), shape) for x in results):
            raise TileTypeError(
                f"the reference must give {len(dtypes)} tile(s) of shape {shape}, "
                f"not {describe(returned)}"
            )
        body.yields = tuple(
            broadcast(fit(x, dtype, "the result of the reference"), shape)
            for x, dtype in zip(results, dtypes, strict=True)
        )
    _close(body)
    widen(Function("reference", body), has_large_arrays=False)
    return Reference(body)


def _close(body: Region) -> None:
    """Copy in the constants that a region uses, and refuse whatever else comes from outside."""
    ops = list(body.walk())
    regions = (body, *(region for op in ops for region in op.regions))
    own = {x for op in ops for x in op.results} | {x for each in regions for x in each.arguments}
    used = (*(x for op in body.ops for x in inputs(op)), *body.yields)
    outside = [x for x in dict.fromkeys(used) if x not in own]
    constants = [x.op for x in outside if isinstance(x.op, Literal)]
    has_effects = any(op.must_stay() or isinstance(op, BlockId | BlockCount) for op in ops)
    if has_effects or len(constants) < len(outside):
        raise TileTypeError(
            "the reference can only compute with its arguments and with constants",
            hint="Like the PTX, it must get every run-time value as an argument.",
        )
    copies: dict[Value, Value] = {}
    body.ops[:0] = [clone(constant, copies) for constant in constants]
    rewrite(body, lambda op: None, copies)
