"""Emits the scalings whose slow path is behind a branch, which changes registers in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tile.dtypes import float32
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.scalar import literal_text
from tile.lowering.emit.writer import Typed, Writer
from tile.lowering.ops.scaling import LARGEST_FUSED_OFFSET, Rescale, ScaledDifference
from tile.ops.creation import Literal


@emit_op.register
def _rescale(op: Rescale, context: Context) -> None:
    writer, layout = context.writer, context.layouts[op.result]
    elements, factor = context.tile(op.x, layout), context.element(op.factor, layout, 0)
    is_needed = writer.pure(f"fcmp une float {factor}, 1.0")
    scaled = _rarely(
        writer, is_needed, lambda: [_mul(writer, x, factor) for x in elements], elements
    )
    context.define(op.result, scaled)


@emit_op.register
def _scaled_difference(op: ScaledDifference, context: Context) -> None:
    """The slow path leaves the last `fma` less to do, so that it can stay among its readers."""
    writer, layout = context.writer, context.layouts[op.result]
    elements, offsets = context.tile(op.x, layout), context.tile(op.offset, layout)
    scale, base = context.element(op.scale, layout, 0), _number(op.base)
    distinct = list(dict.fromkeys(offsets))

    def exact() -> list[str]:
        scaled = [_mul(writer, x, scale) for x in elements]
        if op.base == 1:
            return [*scaled, base, *distinct]
        # A huge offset times the base would overflow, or round in its turn.
        differences = (f"fsub float {x}, {y}" for x, y in zip(scaled, offsets, strict=True))
        return [*map(writer.pure, differences), base, *["0.0"] * len(distinct)]

    fused = [*elements, *(_mul(writer, x, base) for x in (scale, *distinct))]
    merged = _rarely(writer, _is_any_large(writer, distinct), exact, fused)
    factor, *subtrahends = merged[len(elements) :]
    addends = {
        x: writer.pure(f"fneg float {y}") for x, y in zip(distinct, subtrahends, strict=True)
    }
    triples = ((x, factor, addends[y]) for x, y in zip(merged, offsets, strict=False))
    context.define(
        op.result, [writer.call("float", "llvm.fma.f32", *_floats(each)) for each in triples]
    )


def _is_any_large(writer: Writer, offsets: Sequence[str]) -> str:
    """In the whole warp, whose lanes so stay together."""
    sizes = [writer.call("float", "llvm.fabs.f32", Typed("float", x)) for x in offsets]
    while len(sizes) > 1:  # as a tree, since each step of a chain would wait for the last
        sizes = [*sizes[2:], writer.call("float", "llvm.maxnum.f32", *_floats(sizes[:2]))]
    is_large = writer.pure(f"fcmp ugt float {sizes[0]}, {_number(LARGEST_FUSED_OFFSET)}")
    return writer.ptx("vote.sync.any.pred $0, $1, -1;", Typed("i1", is_large), outputs=["i1"])[0]


def _rarely(
    writer: Writer, condition: str, rare: Callable[[], list[str]], usual: Sequence[str]
) -> list[str]:
    def arm() -> list[Typed]:
        writer.ptx("")  # or LLVM would compute a short arm on every path
        return _floats(rare())

    return writer.branch(condition, arm, lambda: _floats(usual))


def _mul(writer: Writer, x: str, y: str) -> str:
    return writer.pure(f"fmul float {x}, {y}")


def _floats(names: Sequence[str]) -> list[Typed]:
    return [Typed("float", name) for name in names]


def _number(number: float) -> str:
    return literal_text(Literal.of(number, float32))
