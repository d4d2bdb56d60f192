"""The op that combines values into a tile at any positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tile.ir.core import Execution, Op, Value, op
from tile.ir.types import Type


@op
class ScatterInto(Op):
    """`base`, with each element of `update` added at its `index` into `base` flattened.

    `index` is an int32 tile of the shape of `update`. It is inside `base`, or else negative, and
    then nothing is added. The dtype has 32 or 64 bits, and the order of the additions is open.
    """

    base: Value
    index: Value
    update: Value
    kind: Literal["add", "max"] = "add"  # the second only for int32

    def result_types(self) -> Sequence[Type]:
        return [self.base.type]

    def reference(self, run: Execution) -> Sequence[Any]:
        total, index = np.array(run[self.base], order="C"), np.asarray(run[self.index])
        combine = np.add if self.kind == "add" else np.maximum
        combine.at(total.reshape(-1), index[index >= 0], np.asarray(run[self.update])[index >= 0])
        return [total]
