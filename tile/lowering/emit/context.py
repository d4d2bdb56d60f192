"""The state of emitting one role: what each IR value has become."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial, singledispatch
from typing import Any, NamedTuple, TypeVar

from tile.dtypes import Kind
from tile.errors import TileInternalError
from tile.ir.core import Op, Region, Value
from tile.ir.uses import use_counts
from tile.lowering.analysis.sharing import representatives
from tile.lowering.emit.convert import convert
from tile.lowering.emit.hazards import Event, Nest
from tile.lowering.emit.module import Module
from tile.lowering.emit.scalar import emit_pointwise, llvm_type
from tile.lowering.emit.shared import SharedTile
from tile.lowering.emit.threads import Threads
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed
from tile.lowering.layouts.digits import along, copies
from tile.lowering.layouts.registers import Layout
from tile.lowering.layouts.views import operand_digits
from tile.lowering.ops.products import Product
from tile.lowering.schedule.roles import Role
from tile.ops.creation import Iota
from tile.ops.pointwise import Pointwise
from tile.ops.views import View

_LONGEST_CHAIN = 32
T = TypeVar("T")


class ArrayInRegisters(NamedTuple):
    """An array, or a list of them: then `base` is its table, and its one extent its length."""

    base: Word
    extents: tuple[Word, ...]
    strides: tuple[Word, ...]


class _Held(NamedTuple):
    elements: Sequence[str]
    layout: Layout
    loop_depth: int


@singledispatch
def emit_op(op: Op, context: Context) -> None:
    """Emit an op and define its results. Each family of ops registers its own way."""
    raise TileInternalError(f"no GPU code for {type(op).__name__}", op.loc)


class Context:
    def __init__(self, role: Role, threads: Threads, module: Module) -> None:
        self.threads, self.module = threads, module
        self.writer, self.target = threads.writer, threads.target
        self.role, self.function = role, role.function
        analysis = module.plan.analyses[role.name]
        self.facts, self.layouts = analysis.facts, analysis.layouts
        self.dependences, self.routes = analysis.dependences, analysis.routes
        self.strides = analysis.strides
        self.multiplies = any(isinstance(op, Product) for op in self.dependences.region)
        self.uses = use_counts(role.function.body)
        self.arrays: dict[Value, ArrayInRegisters] = {}
        self.shared: dict[Value, SharedTile] = {}
        self.at_exit: dict[str, None] = {}  # instructions to run before the role ends
        self._tiles: dict[Value, _Held] = {}
        self._depths: dict[Value, int] = {}  # in loops, where each was defined
        self._chain_depths: dict[str, int] = {}
        self._state: dict[Hashable, Any] = {}

    def state(self, key: Hashable, create: Callable[[], Any]) -> Any:
        """Something that lasts for the whole role, such as a ring's counters."""
        if key not in self._state:
            self._state[key] = create()
        return self._state[key]

    def run(self, region: Region) -> None:
        for op in region.ops:
            self.run_op(op)

    def run_op(self, op: Op) -> None:
        if len(op.results) != 1 or op.result not in self.layouts.free:
            self.module.locate(op.loc)
            memory = self.threads.memory
            outer, memory.user = memory.user, op
            emit_op(op, self)
            memory.user = outer
        self._depths.update(dict.fromkeys(op.results, self.threads.loop_depth))

    def define(self, value: Value, elements: Sequence[str], layout: Layout | None = None) -> None:
        self._tiles[value] = _Held(elements, layout or self.layouts[value], self.threads.loop_depth)

    def scalar(self, value: Value) -> str:
        return self._tiles[value].elements[0]

    def word(self, value: Value) -> Word:
        return self.threads.word(self.scalar(value), llvm_type(value.dtype))

    def held_layout(self, value: Value) -> Layout:
        """The layout in which a tile can be had at no cost, unless another is worth its cost."""
        is_held = value in self._tiles and not self.layouts.is_improved(value)
        return self._tiles[value].layout if is_held else self.layouts[value]

    def tile(self, value: Value, layout: Layout) -> Sequence[str]:
        """A tile's elements in `layout`."""
        if value in self.layouts.free:
            return [self.element(value, layout, register) for register in range(layout.registers)]
        held = self._tiles[value]
        if held.layout == layout:
            return held.elements
        move = partial(convert, self.threads, value.dtype, held.elements, held.layout, layout)
        return self.once_for(value, layout, move)

    def once_for(self, value: Value, purpose: Hashable, compute: Callable[[], T]) -> T:
        """Emit what depends on one tile alone, outside the loops in which that does not change."""
        held = self._tiles.get(value)
        with self.threads.outside_loops(held.loop_depth if held else self._depths[value]):
            return self.writer.once((value, purpose), compute)

    def element(self, value: Value, layout: Layout, register: int) -> str:
        """One element. Of a free tile, only the elements that are asked for are ever computed."""
        if value not in self.layouts.free:
            return self.scalar(value) if value.is_scalar else self.tile(value, layout)[register]
        match value.op:
            case Iota():
                return (self.threads.sum(layout, along(0)) + layout.coordinates[register][0]).name
            case View() as view:
                source, registers = self.state(
                    (view, layout), lambda: operand_registers(view, layout)
                )
                return self.element(view.x, source, registers[register])
            case Pointwise() as op:
                register = self.state(
                    (op, layout), lambda: representatives(value, layout, self.facts)
                )[register]
                # An index is cheaper to rebuild than to keep, and so is anything beside a product.
                is_kept = value.dtype.kind is Kind.FLOAT and not self.multiplies
                depth = self._depths[value] if is_kept else self.threads.loop_depth
                with self.threads.outside_loops(depth):
                    return self.writer.once(
                        (value, layout, register),
                        lambda: self.compute(
                            op, [self.element(x, layout, register) for x in op.operands]
                        ),
                    )
        raise TileInternalError(f"{value} is not free")

    def compute(self, op: Pointwise, inputs: Sequence[str]) -> str:
        return self.writer.once((op, *inputs), lambda: self._compute(op, inputs))

    def _compute(self, op: Pointwise, inputs: Sequence[str]) -> str:
        result, dtype = emit_pointwise(self.writer, self.target, op, inputs), op.result.dtype
        depth = 1 + max(self._chain_depths.get(name, 0) for name in inputs)
        if depth < _LONGEST_CHAIN or dtype.kind not in Kind.INTEGER or dtype.itemsize == 1:
            self._chain_depths[result] = depth
            return result
        # LLVM's analyses of integers take time quadratic in a chain's length, so hide its start.
        return self.writer.hidden(Typed(llvm_type(dtype), result))

    def branch(self, condition: str, *arms: Callable[[], Sequence[Typed] | None]) -> list[str]:
        """A branch that all threads take alike, so that its arms may hold barriers."""
        nest = Nest([[], []])
        self.threads.record(nest)

        def recorded(
            events: list[Event], arm: Callable[[], Sequence[Typed] | None]
        ) -> Sequence[Typed] | None:
            with self.threads.recording_into(events):
                return arm()

        return self.writer.branch(
            condition, *(partial(recorded, *pair) for pair in zip(nest.arms, arms, strict=True))
        )


def operand_registers(view: View, layout: Layout) -> tuple[Layout, list[int]]:
    """The layout of a view's operand in which nothing moves, and each register's source in it."""
    renaming = operand_digits(view)
    assert renaming is not None
    source = layout.renamed(view.x.shape, renaming)
    return source, source.offsets([renaming.get(d, copies(d.radix)) for d in layout.register])
