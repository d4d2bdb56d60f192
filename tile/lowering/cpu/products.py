"""Matrix products, by a block of the result that stays in registers for the whole of K.

The block is some rows of a few vectors each. One operand gives those vectors, from a panel that is
packed to stay in the first-level cache. The other gives a factor for each row. Which is which
follows the layout of the result: "rows" here are its columns if those are contiguous.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tile.dtypes import DType, Kind, int32, int64
from tile.ir.core import Value
from tile.lowering.cpu.buffers import Buffer, Place, copy, each_index, place_at
from tile.lowering.cpu.context import Context, emit_op
from tile.lowering.cpu.vectors import Code, Vector, element_of
from tile.ops.matmul import Mma

_MOST_ROWS = 12
_DEEPEST_INT32_SUM = (1 << 31) // (255 * 255)  # of bytes' products, that cannot overflow


@emit_op.register
def _mma(op: Mma, context: Context) -> None:
    product, batch = _Product(op, context), op.result.shape[:-2]
    each_index(context.code, batch, [1] * len(batch), product.multiply)
    context.forecasts.clear()


def _in_parts(code: Code, extent: int, size: int, body: Callable[[Vector, int], None]) -> None:
    """Call `body` with the start and the size of each part. The last may be smaller."""
    count, rest = divmod(extent, size)
    if count:
        code.loop(count, lambda index: body(index * size, size))
    if rest:
        body(code.constant(count * size), rest)


class _Product:
    def __init__(self, op: Mma, context: Context) -> None:
        self.op, self.context, self.code = op, context, context.code
        self.target, self.depth = context.home(op.result), op.a.shape[-1]
        shape, processor = op.result.shape, self.code.processor
        self.dtype: DType = op.result.dtype
        if self.dtype is int32 and self.depth > _DEEPEST_INT32_SUM:
            self.dtype = int64

        # K lies where the result has its rows in the one operand, and its vectors in the other.
        self.down, self.across = len(shape) - 2, len(shape) - 1
        factors, vectors = op.a, op.b
        if self.target.contiguous_axis(shape) == self.down:
            self.down, self.across, factors, vectors = self.across, self.down, op.b, op.a

        lanes = processor.lanes * 4 // self.dtype.itemsize
        self.width = min(shape[self.across], lanes * processor.registers // 8)
        per_row = -(-self.width // lanes)
        most = min((processor.registers - per_row - 2) // per_row, _MOST_ROWS)
        self.height = -(-shape[self.down] // -(-shape[self.down] // most))

        self.factors = _stretched(self._packed(factors), factors)
        self.vectors = _stretched(context.stored(vectors), vectors)
        self.panel = context.allocate(self.dtype, self._panel_shape(self.width), self.across)

    def _packed(self, tile: Value) -> Buffer:
        """A tile in the dtype of the sums, and with constant strides."""
        stored = self.context.stored(tile)
        if stored.dtype is self.dtype and all(x.number is not None for x in stored.strides):
            return stored
        packed = self.context.allocate(self.dtype, tile.shape, stored.contiguous_axis(tile.shape))
        copy(stored, packed, tile.shape)
        return packed

    def _panel_shape(self, width: int) -> tuple[int, ...]:
        extents = {self.down: self.depth, self.across: width}
        return tuple(extents.get(axis, 1) for axis in range(len(self.op.result.shape)))

    def _indices(self, batch: list[Vector], down: Vector, across: Vector) -> list[Vector]:
        return [*batch, down, across] if self.down < self.across else [*batch, across, down]

    def multiply(self, batch: list[Vector]) -> None:
        code, shape, zero = self.code, self.op.result.shape, self.code.constant(0)

        def one_panel(column: Vector, width: int) -> None:
            source = self.vectors.moved(self._indices(batch, zero, column))
            copy(source, self.panel, self._panel_shape(width))

            def one_block(row: Vector, height: int) -> None:
                self._prefetch(row, column)
                rows = [self._indices(batch, row + k, column) for k in range(height)]
                self._block([place_at(each, self.across, width) for each in rows])

            _in_parts(code, shape[self.down], self.height, one_block)

        _in_parts(code, shape[self.across], self.width, one_panel)

    def _prefetch(self, row: Vector, column: Vector) -> None:
        """Each block fetches its share of the next trip's operands."""
        shape = self.op.result.shape
        down, across = -(-shape[self.down] // self.height), -(-shape[self.across] // self.width)
        number = column.apply("udiv", self.width) * down + row.apply("udiv", self.height)
        for forecast in self.context.forecasts:
            forecast.fetch(number, down * across)

    def _block(self, rows: list[Place]) -> None:
        code, width, zero = self.code, rows[0].lanes, self.code.constant(0)
        in_panel = place_at([zero] * len(self.op.result.shape), self.across, width)

        def before(row: Place) -> Vector:
            return self.context.read(self.op.acc, row).spread(width)

        def step(k: Vector, *sums: Vector) -> list[Vector]:
            vector = self.panel.read(in_panel.moved(self.down, k))
            factors = (self.factors.read(row.moved(self.across, k)) for row in rows)
            return [
                x.call("fmuladd", vector, total) if x.is_float else x * vector + total
                for x, total in zip(factors, sums, strict=True)
            ]

        if self.dtype.kind is Kind.FLOAT:
            totals = code.loop(self.depth, step, *map(before, rows))
        else:
            nothing = code.constant(0, element_of(self.dtype)).spread(width)
            sums = code.loop(self.depth, step, *[nothing] * len(rows))
            totals = [_saturated_sum(before(row), x) for row, x in zip(rows, sums, strict=True)]
        for row, total in zip(rows, totals, strict=True):
            self.target.write(row, total)


def _stretched(buffer: Buffer, tile: Value) -> Buffer:
    """A batch axis of extent 1 serves every product."""
    pairs = zip(buffer.strides, tile.shape, strict=True)
    return replace(buffer, strides=tuple(stride * int(extent > 1) for stride, extent in pairs))


def _saturated_sum(first: Vector, products: Vector) -> Vector:
    total = first.resized("i64") + products.resized("i64")
    return total.call("smax", int32.integers[0]).call("smin", int32.integers[-1]).resized("i32")
