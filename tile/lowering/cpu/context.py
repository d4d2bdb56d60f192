"""Where each value of a kernel is while its code is written, and how ops read and define tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce, singledispatch
from typing import Any, NamedTuple, TypeGuard, TypeVar

from tile.dtypes import DType, Kind
from tile.ir.core import Function, Op, Region, Value
from tile.ir.types import Shape
from tile.lowering.analysis.dependence import operand_sources
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.integers import limits
from tile.lowering.cpu.axes import VectorAxes, last_long_axis
from tile.lowering.cpu.bounds import compare_positions, difference_of_positions
from tile.lowering.cpu.buffers import Buffer, Place, copy, each_place, place_at
from tile.lowering.cpu.events import Events
from tile.lowering.cpu.fusion import Fusion, is_tile
from tile.lowering.cpu.hazards import Hazards
from tile.lowering.cpu.pointwise import compute, compute_region, constant, has_vector_code
from tile.lowering.cpu.prefetching import Forecast
from tile.lowering.cpu.scratch import REGISTER_VECTORS, Scratch
from tile.lowering.cpu.vectors import Code, Ramp, Vector
from tile.ops.creation import Iota, Literal
from tile.ops.memory import Access
from tile.ops.pointwise import Cast, Elementwise, Pointwise
from tile.ops.reductions import Fold, Reduce

T = TypeVar("T")


class StridedArray(NamedTuple):
    elements: Buffer
    extents: tuple[Vector, ...]

    @property
    def words(self) -> tuple[Vector, ...]:
        return self.elements.address, *self.extents, *self.elements.strides


@singledispatch
def emit_op(op: Op, context: Context) -> None:
    """Write the code of an op that is not deferred, and say where its results are."""
    raise NotImplementedError  # `references` registers the rule for any op


class Context:
    def __init__(self, function: Function, facts: Facts, code: Code) -> None:
        self.function, self.facts, self.code = function, facts, code
        self.fusion = Fusion(function)
        self.axes = VectorAxes(function, facts, self.fusion, code.processor.lanes)
        self.hazards = Hazards(facts, self.fusion)
        self.scratch = Scratch(code, Vector(code, "ptr", 1, "%scratch"))
        self.events = Events(code)
        self.numbers = {op: number for number, op in enumerate(function.body.walk())}
        # A single element, the words of an array, or the length and the table of a list.
        self.registers: dict[Value, tuple[Vector, ...]] = {}
        self.buffers: dict[Value, Buffer] = {}  # of the tiles that are not deferred
        self._states: dict[object, Any] = {}
        self.grid: list[Vector] = []
        self.block: list[Vector] = []
        self.block_number = code.constant(0)
        self.digest: Vector | None = None  # see `waiting`
        self.operands = operand_sources(function)
        self.forecasts: list[Forecast] = []  # for the next product of this region to fetch
        self.now = 0  # the position of the op that is being emitted
        self.unrolled = 1  # the most vectors for which a tile's code has no loop

    def emit(self, region: Region) -> None:
        outer, self.forecasts = self.forecasts, []
        for op in region.ops:
            if self.fusion.deferred.isdisjoint(op.results):
                self.now = self.fusion.position[op]
                self.unrolled = REGISTER_VECTORS if self.fusion.loops_around(op) else 1
                self._emit_op(op)
        self.now, self.forecasts = self.fusion.position[region], outer

    def _emit_op(self, op: Op) -> None:
        if isinstance(op, Literal):
            self.registers[op.result] = (constant(self.code, op),)
        elif isinstance(op, Iota) or op in self.fusion.renamings or has_vector_code(op):
            self.define(op.result, lambda place: self._computed(op, place))
        else:
            emit_op(op, self)
        for single in (each for each in op.results if each in self.buffers and not is_tile(each)):
            self.registers[single] = (self.buffers.pop(single).read(self.origin(single)),)

    def state(self, kind: Callable[[Context], T]) -> T:
        """What one emitter keeps for the whole kernel. It is made on first use."""
        if kind not in self._states:
            self._states[kind] = kind(self)
        state: T = self._states[kind]
        return state

    def scalar(self, value: Value) -> Vector:
        return self.registers[value][0]

    def array(self, value: Value) -> StridedArray:
        address, *words = self.registers[value]
        extents, strides = words[: len(words) // 2], words[len(words) // 2 :]
        if (axis := self.facts.array(value).contiguous_axis) is not None:
            strides[axis] = self.code.constant(value.dtype.itemsize)
        return StridedArray(Buffer(address, tuple(strides), value.dtype), tuple(extents))

    def is_aligned(self, op: Access) -> bool:
        """Whether each element is at a multiple of its size, as a processor's atomics need."""
        known = self.facts.array(op.array)
        return min([known.base_divisor, *known.stride_divisors]) >= op.array.dtype.itemsize

    def origin(self, tile: Value) -> Place:
        return place_at([self.code.constant(0)] * len(tile.shape))

    def read(self, tile: Value, place: Place) -> Vector:
        """Some elements of any tile. A deferred one is computed here."""
        if not is_tile(tile):
            return self.scalar(tile)
        if tile.op and tile in self.fusion.deferred:
            op = tile.op
            return self.code.once((tile, place), lambda: self._computed(op, place))
        return self.code.once((tile, place), lambda: self.buffers[tile].read(place))

    def _computed(self, op: Op, place: Place) -> Vector:
        if renaming := self.fusion.renamings.get(op):
            return self.read(renaming.source, renaming.place(self.code, place))
        if isinstance(op, Iota):
            ((first, step),) = place.coordinates
            return self.code.ramp(first.resized("i32"), step, place.lanes)
        if isinstance(op, Reduce):
            steps = map(self.code.constant, range(op.tiles[0].shape[op.axis]))
            places = (place.moved(op.axis, step) for step in steps)
            return reduce(partial(self.folded, op), places, list[Vector]())[0]
        if isinstance(op, Elementwise) and (difference := difference_of_positions(op, self.facts)):
            return compare_positions(op, difference, place, self.code, self.registers)
        assert isinstance(op, Pointwise)
        inputs = [self.read(each, place) for each in op.operands]
        result = compute(op, inputs)
        if isinstance(op, Cast) and (ramp := inputs[0].ramp) and self._keeps_runs(op):
            return replace(result, ramp=Ramp(compute(op, [ramp.first]), ramp.step))
        return result

    def folded(self, op: Fold, totals: Sequence[Vector], place: Place) -> list[Vector]:
        """A fold's partial results, which start empty, after the elements at one more place."""
        if totals and (product := self._summed_product(op)):
            x, y = (self.read(each, place) for each in product.inputs)
            return [x.call("fmuladd", y, totals[0])]
        elements = [self.read(tile, place) for tile in op.tiles]
        if not totals:
            return elements
        return compute_region(op.combine, [*totals, *elements], self.registers)

    def _summed_product(self, op: Fold) -> Elementwise | None:
        """The multiplication whose results a float `sum` alone takes."""
        match op:
            case Reduce(tiles=(tile,), combine=Region(ops=[step]), is_builtin=True):
                is_fusible = tile in self.fusion.deferred and tile.dtype.kind is Kind.FLOAT
                if is_fusible and _is_plain(step, "add") and _is_plain(tile.op, "mul"):
                    return tile.op
        return None

    def _keeps_runs(self, op: Cast) -> bool:
        """Whether it widens integers whose arithmetic has not wrapped."""
        known, (least, most) = self.facts[op.x], limits(op.x.dtype)
        widens = op.dtype.kind is Kind.SIGNED and op.dtype.bitwidth > op.x.dtype.bitwidth
        return widens and least < known.low and known.high < most

    def allocate(self, dtype: DType, shape: Shape, axis: int | None, until: int = 0) -> Buffer:
        """A buffer in which `axis` is contiguous. By default it lasts only for the present op."""
        size = math.prod(shape) * dtype.itemsize
        address = self.scratch.take(size, self.now, max(until, self.now))
        return Buffer.dense(address, dtype, shape, axis)

    def home(self, tile: Value, axis: int | None = None, until: int = 0) -> Buffer:
        """The buffer to write a result to. It is a new one, unless a loop has lent its own."""
        if tile not in self.buffers:
            axis = self.axes[tile] if axis is None else axis
            until = max(until, self.fusion.last_read(tile))
            self.buffers[tile] = self.allocate(tile.dtype, tile.shape, axis, until)
        return self.buffers[tile]

    def define(self, tile: Value, elements: Callable[[Place], Vector]) -> None:
        """Compute a result, given the code for some of its elements."""
        if is_tile(tile):
            self.fill(self.home(tile), tile.shape, elements)
        else:
            self.registers[tile] = (elements(self.origin(tile)),)

    def fill(self, target: Buffer, shape: Shape, elements: Callable[[Place], Vector]) -> None:
        def write(place: Place) -> None:
            target.write(place, elements(place))

        each_place(self.code, shape, target.contiguous_axis(shape), write, self.unrolled)

    def assign(self, target: Buffer, tile: Value) -> None:
        """Write a tile to memory that it does not read."""
        is_in_line = self.axes[tile] == target.contiguous_axis(tile.shape)
        if self.view(tile) or not (is_in_line or tile in self.fusion.free or not is_tile(tile)):
            copy(self.stored(tile), target, tile.shape, self.unrolled)
        else:
            self.fill(target, tile.shape, lambda place: self.read(tile, place))

    def view(self, tile: Value) -> Buffer | None:
        """The memory that already holds a tile, if there is any."""
        if tile.op and tile in self.fusion.deferred:
            renaming = self.fusion.renamings.get(tile.op)
            source = renaming and self.view(renaming.source)
            return renaming.buffer(source, len(tile.shape)) if renaming and source else None
        return self.buffers[tile] if is_tile(tile) else None

    def stored(self, tile: Value) -> Buffer:
        """A tile in memory of any layout, for the present op."""
        if buffer := self.view(tile):
            return buffer
        buffer = self.allocate(tile.dtype, tile.shape, self.axes[tile])
        self.fill(buffer, tile.shape, lambda place: self.read(tile, place))
        return buffer

    def in_rows(self, tile: Value) -> Buffer:
        """A tile in row-major order, for the present op."""
        axis = last_long_axis(tile)
        if buffer := self.view(tile):
            dense = Buffer.dense(buffer.address, tile.dtype, tile.shape, None)
            columns = zip(tile.shape, buffer.strides, dense.strides, strict=True)
            if all(extent == 1 or stride == wanted for extent, stride, wanted in columns):
                return dense
        buffer = self.allocate(tile.dtype, tile.shape, axis)
        self.assign(buffer, tile)
        return buffer


def _is_plain(op: Op | None, name: str) -> TypeGuard[Elementwise]:
    if not isinstance(op, Elementwise):
        return False
    return (op.function.name, op.rounding, op.flush_to_zero) == (name, None, False)
