"""IR as text. The text is a complete description, so that it can serve as a cache key."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum

from tile.dtypes import DType
from tile.ir.core import Function, Op, Region, Value


def format_function(
    function: Function,
    describe: Callable[[object], str] = repr,
    comments: Mapping[Op, object] | None = None,
) -> str:
    """`describe` writes the attributes that are neither enums nor dtypes."""
    printer = _Printer(describe, comments or {})
    return "\n".join(printer.region(f"kernel {function.name}", function.body, ""))


def op_name(op: Op) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", type(op).__name__).lower()


class _Printer:
    def __init__(self, describe: Callable[[object], str], comments: Mapping[Op, object]) -> None:
        self.names: dict[Value, str] = {}
        self.describe, self.comments = describe, comments

    def attribute(self, value: object) -> str:
        return str(value.name) if isinstance(value, Enum | DType) else self.describe(value)

    def uses(self, values: Iterable[Value]) -> list[str]:
        return [self.names.get(value, "%undefined") for value in values]

    def definitions(self, values: Iterable[Value]) -> str:
        for value in values:
            self.names[value] = f"%{value.name}{'.' if value.name else ''}{len(self.names)}"
        return ", ".join(f"{self.names[value]}: {value.type}" for value in values)

    def region(self, title: str, region: Region, indent: str) -> Iterator[str]:
        yield f"{indent}{title}({self.definitions(region.arguments)}):"
        for op in region.ops:
            yield from self.op(op, indent + "  ")
        if region.yields:
            yield f"{indent}  yield {', '.join(self.uses(region.yields))}"

    def op(self, op: Op, indent: str) -> Iterator[str]:
        inputs = self.uses(op.operands)
        inputs += [f"{name}={self.attribute(value)}" for name, value in op.attributes.items()]
        results = f"{self.definitions(op.results)} = " if op.results else ""
        comment = f"  # {self.comments[op]}" if op in self.comments else ""
        yield f"{indent}{results}{op_name(op)}({', '.join(inputs)}){comment}"
        for region in op.regions:
            yield from self.region("do", region, indent + "  ")
