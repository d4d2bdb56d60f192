"""The operands of products that threads read for themselves."""

from __future__ import annotations

from collections.abc import Sequence

from tile.ir.core import Value
from tile.lowering.emit.context import Context
from tile.lowering.emit.shared import Reader
from tile.lowering.emit.wgmma import operand_corner
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed, Writer
from tile.lowering.layouts.digits import Digits
from tile.lowering.layouts.registers import Layout
from tile.lowering.ops.products import Product


class Operand:
    """An operand in the layout that a product wants, read from shared memory as it is needed."""

    def __init__(
        self, context: Context, value: Value, layout: Layout, k_axis: int, shift: Word | int = 0
    ) -> None:
        self.layout, self.dtype, self.writer = layout, value.dtype, context.writer
        self._value, self._k_axis = value, k_axis
        self._register_at = {at: register for register, at in enumerate(layout.coordinates)}
        self._elements: Reader | Sequence[str]
        if tile := context.shared.get(value):
            context.threads.touch(tile.buffer, writes=False)
            self._elements = Reader(context.threads, tile, layout, shift)
        else:
            self._elements = context.tile(value, layout)

    def elements(self, corner: tuple[int, ...], k: int, digits: Digits = ()) -> list[str]:
        first = self._register_at[operand_corner(self._value, corner, self._k_axis, k)]
        return [self._elements[first + offset] for offset in self.layout.offsets(digits)]


def signed(op: Product, writer: Writer, element: Typed) -> Typed:
    """An element of the left operand, negated if the product subtracts."""
    if not op.subtracts:
        return element
    # LLVM would flip the bit, which ptxas cannot fold into the product.
    text = f"neg.f{op.a.dtype.bitwidth} $0, $1;"
    return Typed(element.type, writer.pure_ptx(text, element.type, element))
