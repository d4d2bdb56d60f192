"""Checks that IR is well formed. A failure is a fault in the compiler, never in the kernel."""

from __future__ import annotations

from tile.dtypes import bool_, int32, int64
from tile.errors import TileInternalError, TileTypeError
from tile.ir.core import Function, Op, Region, Value
from tile.ir.printer import op_name
from tile.ir.types import TileType
from tile.ops.control import Control, For, If, Loop, Repeat
from tile.ops.creation import Literal
from tile.ops.pointwise import Pointwise
from tile.ops.reductions import Fold


def verify(function: Function) -> None:
    """Check that each value is defined once, before its uses, and that types follow the rules."""
    if function.body.yields:
        raise TileInternalError("invalid IR: a kernel yields nothing")
    _Verifier().region(function.body, None)


def _require(condition: object, op: Op | None, problem: str) -> None:
    if not condition:
        place = op_name(op) if op else "the kernel"
        raise TileInternalError(f"invalid IR in {place}: {problem}", op.loc if op else None)


class _Verifier:
    def __init__(self) -> None:
        self.defined: set[Value] = set()
        self.visible: set[Value] = set()

    def region(self, region: Region, owner: Op | None) -> None:
        self.define(region.arguments, owner)
        for op in region.ops:
            self.use(op.operands, op)
            for inner in op.regions:
                self.region(inner, op)
            _check_types(op)
            self.define(op.results, op)
        self.use(list(region.yields), owner)
        self.visible.difference_update(region.arguments, *(op.results for op in region.ops))

    def define(self, values: tuple[Value, ...], op: Op | None) -> None:
        for value in values:
            _require(value not in self.defined, op, f"{value} is defined twice")
            self.defined.add(value)
            self.visible.add(value)

    def use(self, values: list[Value], op: Op | None) -> None:
        for value in values:
            _require(value in self.visible, op, f"{value} is used where it is not defined")


def _check_types(op: Op) -> None:
    _require(all(result.op is op for result in op.results), op, "a result belongs to another op")
    try:
        expected = list(op.result_types())
    except TileTypeError as error:
        raise TileInternalError(f"invalid IR in {op_name(op)}: {error.message}", op.loc) from error
    found = [result.type for result in op.results]
    _require(found == expected, op, f"the results are {op.results}, but should be {expected}")
    if isinstance(op, Control):
        _check_control(op)
    elif isinstance(op, Fold):
        is_plain = all(isinstance(each, Pointwise | Literal) for each in op.combine.ops)
        _require(is_plain, op, "its function is not pointwise")


def _check_control(op: Control) -> None:
    count = len(op.results)
    match op:
        case If():
            signature = [(len(arm.arguments), len(arm.yields)) for arm in op.regions]
            _require(signature == [(0, count)] * 2, op, "an arm does not match the results")
        case For():
            types = {value.type for value in (*op.steering(), *op.body.arguments[:1])}
            _require(types in ({TileType(int32)}, {TileType(int64)}), op, f"its bounds are {types}")
    if isinstance(op, Loop):
        lengths = count + isinstance(op, For), count + isinstance(op, Repeat)
        matches = (len(op.body.arguments), len(op.body.yields)) == lengths
        _require(matches or not isinstance(op, For | Repeat), op, "its body does not match it")
    if isinstance(op, If | Repeat):
        (condition,) = op.steering()
        _require(condition.type == TileType(bool_), op, f"its condition is {condition}")
    for holders, sources in op.merges():
        merged = (*holders, *sources)
        _require(len({value.type for value in merged}) == 1, op, f"it merges {merged}")
