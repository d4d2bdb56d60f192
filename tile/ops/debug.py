"""The ops for printing, run-time checks, promises and breakpoints."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from tile.errors import TileAssertionError
from tile.ir.core import Execution, Op, Value, Values, op
from tile.ir.types import Type
from tile.ops.formatting import render


@op
class Print(Op):
    """Write `texts[0]`, then each tile followed by the next text, once per block.

    `conversions` has a C conversion such as "%8.3f" or "%lld" per tile, which applies to each
    element. Tiles are int32, uint32, int64, uint64 or float64, to match it. The texts are literal.
    """

    tiles: Values
    texts: tuple[str, ...]
    conversions: tuple[str, ...]

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []

    def reference(self, run: Execution) -> Sequence[Any]:
        pieces = [self.texts[0]]
        for tile, conversion, text in zip(
            self.tiles, self.conversions, self.texts[1:], strict=True
        ):
            pieces += render(conversion, run[tile].tolist()), text
        sys.stdout.write("".join(pieces))
        return []


@op
class Assert(Op):
    """Stop the launch, with the message, the line and the block, unless a bool scalar is true."""

    condition: Value
    message: str

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []

    def reference(self, run: Execution) -> Sequence[Any]:
        if not run[self.condition]:
            detail = f": {self.message}" if self.message else ""
            raise TileAssertionError(f"assertion failed in block {run.block}{detail}", self.loc)
        return []


@op
class Breakpoint(Op):
    """Hand the values to a function that opens the debugger. Only the interpreter can."""

    values: Values
    stop: Callable[[Sequence[Any]], None]

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []

    def reference(self, run: Execution) -> Sequence[Any]:
        self.stop([run[value] for value in self.values])
        return []


@op
class AssumeDivisible(Op):
    """An integer scalar, with the user's promise that `divisor` divides it."""

    x: Value
    divisor: int

    def result_types(self) -> Sequence[Type]:
        return [self.x.type]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [run[self.x]]
