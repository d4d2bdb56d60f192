"""The op that runs a user's own PTX."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tile.dtypes import DType
from tile.errors import TileUnsupportedFeatureError
from tile.ir.core import Function, Region, Value, Values, op
from tile.ir.printer import format_function
from tile.ir.types import TileType, Type
from tile.ops.pointwise import Pointwise
from tile.ops.rounding import NumpyArray


@dataclass(frozen=True, eq=False)
class Reference:
    """What the CPU runs in place of some PTX: a region that uses nothing but its arguments."""

    body: Region

    def __repr__(self) -> str:
        """A digest, since the text of a kernel must tell it from one with another reference."""
        import hashlib  # slow to load

        text = format_function(Function("reference", self.body))
        return f"<{hashlib.sha256(text.encode()).hexdigest()[:32]}>"


class _Evaluation:
    """The `Execution` of a `Reference`."""

    block = grid = (0, 0, 0)

    def __init__(self) -> None:
        self._values: dict[Value, Any] = {}

    def __getitem__(self, value: Value) -> Any:
        return self._values[value]

    def call(self, region: Region, *arguments: Any) -> Sequence[Any]:
        self._values.update(zip(region.arguments, arguments, strict=True))
        for step in region.ops:
            self._values.update(zip(step.results, step.reference(self), strict=True))
        return [self[value] for value in region.yields]


@op
class InlinePtx(Pointwise):
    """Result number `output` of some PTX, whose results have `dtypes`.

    `pieces` is its text, with a number for each operand: the results come first, then the inputs.
    `registers` has the letter of each operand's kind of register, in that order.
    """

    inputs: Values
    pieces: tuple[str | int, ...]
    registers: str
    dtypes: tuple[DType, ...]
    output: int
    on_cpu: Reference | None

    is_foldable = False  # or constants would run the reference even on a GPU

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.dtypes[self.output], self.inputs[0].shape)]

    def reference_body(self) -> Region:
        if self.on_cpu is None:
            raise TileUnsupportedFeatureError(
                "the CPU cannot run PTX, and this `inline_ptx` has no `reference`",
                self.loc,
                hint="Give it `reference=`, a function of tiles that computes the same.",
            )
        return self.on_cpu.body

    def evaluate(self, *inputs: NumpyArray) -> NumpyArray:
        """A pass or a fold may have changed the shape, so the elements go in batches."""
        body, arrays = self.reference_body(), np.broadcast_arrays(*inputs)
        batch, size = body.arguments[0].tile_type, arrays[0].size
        columns = (np.resize(x, (-(-size // batch.size), *batch.shape)) for x in arrays)
        results = [_Evaluation().call(body, *x)[self.output] for x in zip(*columns, strict=True)]
        return np.array(results, self.result.dtype.numpy).ravel()[:size].reshape(arrays[0].shape)
