"""Where values are used."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tile.ir.core import Op, Region, Value


def inputs(op: Op) -> Iterator[Value]:
    """Every use of a value by `op`, or inside it."""
    for inner in op.walk():
        yield from inner.operands
        for region in inner.regions:
            yield from region.yields


def use_counts(region: Region) -> Counter[Value]:
    return Counter([*(value for op in region.ops for value in inputs(op)), *region.yields])
