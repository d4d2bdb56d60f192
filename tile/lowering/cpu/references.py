"""The general rule: an op with no native code has the runtime compute its NumPy `reference`.

That is how a kernel prints and fails an assertion. It is right for any op, and slow.
"""

from __future__ import annotations

from tile.ir.core import Op, Value
from tile.ir.types import TileType
from tile.lowering.cpu.axes import last_long_axis
from tile.lowering.cpu.context import Context, emit_op
from tile.lowering.cpu.program import WORD_BYTES, Event, framed_values
from tile.lowering.cpu.vectors import Vector
from tile.ops.debug import Assert


@emit_op.register
def refer(op: Op, context: Context) -> None:
    def words_of(value: Value) -> tuple[Vector, ...]:
        if not isinstance(value.type, TileType):
            return context.array(value).words
        is_result = value in op.results
        buffer = context.home(value, last_long_axis(value)) if is_result else context.in_rows(value)
        return (buffer.address,)

    words = [word for value in framed_values(op) for word in words_of(value)]
    frame = context.scratch.take(max(len(words), 1) * WORD_BYTES, context.now, context.now)
    for number, word in enumerate(words):
        (frame + number * WORD_BYTES).store(word)
    address = frame.convert("ptrtoint", "i64")
    context.events.tell(Event.REFER, context.numbers[op], context.block_number, address)


@emit_op.register
def _assert(op: Assert, context: Context) -> None:
    context.code.when(~context.scalar(op.condition), lambda: refer(op, context))
