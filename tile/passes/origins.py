"""Which of a kernel's parameters each array value may be a view of."""

from __future__ import annotations

from collections import defaultdict

from tile.ir.core import Function, Value
from tile.ir.types import TileType
from tile.ops.arrays import DerivedArray
from tile.ops.control import Control, StreamK
from tile.ops.memory import Access


def array_origins(function: Function) -> dict[Value, set[int]]:
    """For each array or list in `function`, the positions of the parameters it may come from."""
    flows: dict[Value, list[Value]] = defaultdict(list)
    for op in function.body.walk():
        if isinstance(op, DerivedArray):
            flows[op.array].append(op.result)
        elif isinstance(op, Control):
            for holders, sources in op.merges():
                for source in sources:
                    flows[source] += holders

    origins: dict[Value, set[int]] = defaultdict(set)
    for position, parameter in enumerate(function.parameters):
        reached = [] if isinstance(parameter.type, TileType) else [parameter]
        while reached:
            value = reached.pop()
            if position not in origins[value]:
                origins[value].add(position)
                reached += flows[value]
    return origins


def written_parameters(function: Function) -> frozenset[int]:
    """The positions of the parameters that `function` may write to."""
    origins = array_origins(function)
    ops = function.body.walk()
    writes = (op for op in ops if isinstance(op, StreamK) or (isinstance(op, Access) and op.writes))
    return frozenset(position for op in writes for position in origins[op.array])
