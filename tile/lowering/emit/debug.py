"""Emits printing and assertions. One thread speaks for the block."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tile.errors import Location, TileUnsupportedFeatureError
from tile.ir.types import Shape
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.shared import SharedTile
from tile.lowering.emit.tiles import to_dense
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed
from tile.lowering.ops.debug import PaddedPrint
from tile.lowering.passes.assertions import as_c_text
from tile.ops.debug import Assert, Breakpoint, Print

_MAX_ARGUMENTS = 32  # of one call of the device's printf


@emit_op.register
def _print(op: Print, context: Context) -> None:
    for text in op.texts:
        if as_c_text(text) != text:
            raise TileUnsupportedFeatureError(
                f"the GPU cannot print {text!r}, since it has a NUL or a lone surrogate",
                op.loc,
                hint="Leave that character out, or print an escape in its place.",
            )
    shapes = op.shapes if isinstance(op, PaddedPrint) else [tile.shape for tile in op.tiles]
    stored = {tile: to_dense(context, tile) for tile in op.tiles if tile.shape}
    for each in stored.values():
        context.threads.touch(each.buffer, writes=False)

    def speak() -> None:
        line = _Line(context)
        line.add_text(op.texts[0])
        for tile, shape, conversion, text in zip(
            op.tiles, shapes, op.conversions, op.texts[1:], strict=True
        ):
            if tile in stored:
                line.add_tile(conversion, stored[tile], shape, stored[tile].address)
            else:
                line.add_value(conversion, Typed(llvm_type(tile.dtype), context.scalar(tile)))
            line.add_text(text)
        line.flush()

    context.writer.branch(context.threads.is_first, speak)


class _Line:
    """Collects text and values into as few calls of printf as it can."""

    def __init__(self, context: Context) -> None:
        self._context, self._format, self._arguments = context, "", list[Typed]()

    def add_text(self, text: str) -> None:
        self._format += text.replace("%", "%%")

    def add_value(self, conversion: str, value: Typed) -> None:
        if len(self._arguments) == _MAX_ARGUMENTS:
            self.flush()
        self._format += conversion
        self._arguments.append(value)

    def add_tile(self, conversion: str, tile: SharedTile, shape: Shape, address: Word) -> None:
        """The part of a tile that starts at `address`, and has its last axes, in brackets."""
        if not shape:
            (element,) = packing.load("shared", address, 0, tile.dtype, 1)
            self.add_value(conversion, Typed(llvm_type(tile.dtype), element))
            return
        stored = tile.layout.shape[-len(shape) :]
        stride = math.prod(stored[1:]) * tile.dtype.itemsize

        def add_items(start: Word, items: range) -> None:
            for i in items:
                self.add_text(", " if i else "")
                self.add_tile(conversion, tile, shape[1:], start + i * stride)

        # What takes several calls is a loop, so that the code does not grow with the tile.
        each_trip = max(1, _MAX_ARGUMENTS // math.prod(shape[1:]))
        trips = shape[0] // each_trip if shape[0] > each_trip else 0
        self.add_text("[")
        if trips:
            self._repeat(
                trips, lambda k: add_items(address + k * (each_trip * stride), range(each_trip))
            )
        add_items(address, range(trips * each_trip, shape[0]))
        self.add_text("]")

    def _repeat(self, trips: int, add: Callable[[Word], None]) -> None:
        """Print what `add` makes of each trip's number, with commas between."""
        writer = self._context.writer

        def trip(carried: list[str]) -> tuple[str, list[str]]:
            number = self._context.threads.word(carried[0])
            writer.branch(number > 0, lambda: _printf(self._context, ", ", []))
            add(number)
            self.flush()
            return number + 1 < trips, [(number + 1).name]

        self.flush()
        writer.repeat([Typed("i32", "0")], trip)

    def flush(self) -> None:
        if self._format:
            _printf(self._context, self._format, self._arguments)
        self._format, self._arguments = "", []


def _printf(context: Context, text: str, arguments: Sequence[Typed]) -> None:
    writer = context.writer

    def allocate() -> str:
        name = f"%{writer.fresh()}"
        writer.entry.append(f"{name} = alloca [{_MAX_ARGUMENTS} x i64], align 8")
        return name

    record, buffer = (
        "{" + ", ".join(each.type for each in arguments) + "}",
        context.state(Print, allocate),
    )
    for i, argument in enumerate(arguments):
        field = writer.value(f"getelementptr {record}, ptr {buffer}, i32 0, i32 {i}")
        writer.statement(f"store {argument}, ptr {field}")
    writer.call("i32", "vprintf", f"ptr {context.module.string(text)}", f"ptr {buffer}")


@emit_op.register
def _breakpoint(op: Breakpoint, context: Context) -> None:
    raise TileUnsupportedFeatureError(
        "breakpoint() cannot stop a kernel on the GPU",
        op.loc,
        hint="Launch it in a `with tile.checked():` block, which uses the interpreter.",
    )


@emit_op.register
def _assert(op: Assert, context: Context) -> None:
    writer, threads, loc = context.writer, context.threads, op.loc or Location("", "", 0)

    def report() -> None:
        message, file, function = (
            f"ptr {context.module.string(as_c_text(x))}"
            for x in (op.message, loc.file, loc.function)
        )
        writer.call("void", "__assertfail", message, file, f"i32 {loc.line}", function, "i64 1")

    def fail() -> None:
        writer.branch(threads.is_first, report)
        threads.barrier()  # the others must not go on to write anything

    context.branch(context.scalar(op.condition), lambda: None, fail)
