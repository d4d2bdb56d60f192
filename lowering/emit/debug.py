"""Emits printing and assertions. One thread speaks for the block."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from tile.errors import Location, TileUnsupportedFeatureError
from tile.ir.types import Shape
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.shared import SharedTile
from tile.lowering.emit.tiles import to_dense
from tile.lowering.emit.writer import Typed
from tile.lowering.ops.debug import PaddedPrint
from tile.ops.debug import Assert, Breakpoint, Print

_MAX_ARGUMENTS = 32  # of one call of the device's printf
Piece = str | tuple[str, Callable[[], Typed]]  # text, or a conversion and how to get its value


@emit_op.register
def _print(op: Print, context: Context) -> None:
    shapes = op.shapes if isinstance(op, PaddedPrint) else [tile.shape for tile in op.tiles]
    pieces: list[Piece] = [op.texts[0].replace("%", "%%")]
    stored = {tile: to_dense(context, tile) for tile in op.tiles if tile.shape}
    for tile, shape, conversion, text in zip(
        op.tiles, shapes, op.conversions, op.texts[1:], strict=True
    ):
        if tile in stored:
            context.threads.touch(stored[tile].buffer, writes=False)
            pieces += _nested(stored[tile], shape, conversion, 0, 0)
        else:
            scalar = Typed(llvm_type(tile.dtype), context.scalar(tile))
            pieces.append((conversion, lambda scalar=scalar: scalar))  # type: ignore[misc]
        pieces.append(text.replace("%", "%%"))
    context.writer.branch(context.threads.is_first, lambda: _write(context, pieces))


def _nested(
    tile: SharedTile, shape: Shape, conversion: str, axis: int, index: int
) -> Iterator[Piece]:
    if axis == len(shape):
        offset, type = index * tile.dtype.itemsize, llvm_type(tile.dtype)
        yield (
            conversion,
            lambda: Typed(type, packing.load("shared", tile.address, offset, tile.dtype, 1)[0]),
        )
        return
    for i in range(shape[axis]):
        yield ", " if i else "["
        yield from _nested(
            tile, shape, conversion, axis + 1, index + i * math.prod(tile.layout.shape[axis + 1 :])
        )
    yield "]"


def _write(context: Context, pieces: Sequence[Piece]) -> None:
    text, arguments = "", list[Typed]()
    for piece in pieces:
        if isinstance(piece, str):
            text += piece
            continue
        if len(arguments) == _MAX_ARGUMENTS:
            _printf(context, text, arguments)
            text, arguments = "", []
        text += piece[0]
        arguments.append(piece[1]())
    _printf(context, text, arguments)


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
        hint="Launch it in a `with tile.checked():` block, which uses the CPU executor.",
    )


@emit_op.register
def _assert(op: Assert, context: Context) -> None:
    writer, threads, loc = context.writer, context.threads, op.loc or Location("", "", 0)

    def report() -> None:
        message, file, function = (
            f"ptr {context.module.string(x)}" for x in (op.message, loc.file, loc.function)
        )
        writer.call("void", "__assertfail", message, file, f"i32 {loc.line}", function, "i64 1")

    def fail() -> None:
        writer.branch(threads.is_first, report)
        threads.barrier()  # the others must not go on to write anything

    context.branch(context.scalar(op.condition), lambda: None, fail)
