"""Where values are used."""

from __future__ import annotations

from collections import Counter

from tile.ir.core import Op, Region, Value


def inputs(op: Op) -> list[Value]:
    """Every use of a value by `op`, or inside it."""
    if not op.regions:
        return op.operands
    yields = (x for inner in op.walk() for region in inner.regions for x in region.yields)
    return [*(x for inner in op.walk() for x in inner.operands), *yields]


def use_counts(region: Region) -> Counter[Value]:
    return Counter([*(value for op in region.ops for value in inputs(op)), *region.yields])
