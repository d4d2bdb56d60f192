"""Emits loads, stores, gathers and scatters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tile.dtypes import DType
from tile.enums import MemoryOrder
from tile.ir.core import Value
from tile.lowering.analysis.accesses import alignment_cure, is_field, pattern, suffers_misalignment
from tile.lowering.emit import packing
from tile.lowering.emit.addresses import Vector, indexed_vectors, lies_inside, vectors
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.convert import through_shared
from tile.lowering.emit.ordering import ordered, semantics
from tile.lowering.emit.realignment import Realigner
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.widening import Widening, widen
from tile.lowering.emit.writer import Typed
from tile.lowering.layouts.digits import Digits, span
from tile.lowering.layouts.patterns import Pattern
from tile.lowering.layouts.registers import Layout, blocked
from tile.lowering.ops.memory import Prefetch
from tile.lowering.program import VECTOR_BYTES
from tile.lowering.schedule.routes import Route
from tile.lowering.target import CACHE_LINE_BYTES
from tile.ops.memory import Access, Gather, IndexedAccess, Load, Scatter, Store

_MANY_VECTORS = 16


def _widening(context: Context, op: Access, access: Pattern, layout: Layout) -> Widening:
    if not isinstance(op, IndexedAccess):
        # The cache merges narrow reads, but each write to a part of a sector costs it a request.
        is_partial = op.writes and context.multiplies and op.array.dtype.itemsize < 4
        axis = access.axis if is_partial else None
        return widen(context, layout, axis, access.cut_width or access.width, op.array.dtype)
    cut_width = access.cut_width if op.mask in context.layouts.free else 0
    if access.cut_width > cut_width:  # each element's mask is needed, and those do not move
        return Widening(context, layout)
    return widen(context, layout, access.axis, cut_width or access.width, op.array.dtype)


def _is_also_read(context: Context, array: Value) -> bool:
    groups, ops = context.facts.groups, context.dependences.region
    return any(isinstance(op, Load) and groups(op.array) & groups(array) for op in ops)


def _space(op: Access, route: Route) -> str:
    return "global.cs" if route.is_streamed else semantics(op)


def _in_widest_vectors(
    context: Context,
    op: Access,
    access: Pattern,
    widening: Widening,
    move: Callable[[Iterator[Vector]], list[str]],
) -> list[str]:
    """Call `move` with the access's vectors, and give the elements that it read, if any.

    If the array's edge may cut a vector, or there are many to check, one test picks out the tiles
    that are wholly inside.
    """
    writer, dtype, layout = context.writer, op.array.dtype, widening.layout
    wide, narrow = (
        layout.vector(access.axis, n)
        for n in (access.cut_width or access.width, access.checked_width)
    )
    size = span(wide) * dtype.itemsize
    could_be_wider = span(wide) < layout.registers and suffers_misalignment(op, context.facts)
    name = type(op).__name__.lower() + (" of one field" if is_field(op.array) else "")
    cure = alignment_cure(op, context.facts) if could_be_wider else ""
    context.module.notes.add(op, f"{name} in {size}-byte accesses over {layout}", cure, layout)
    # Beside a product the checks cost little, and a second copy of the code would cost registers.
    checks = op.check_bounds and not context.multiplies
    has_many = checks and layout.registers // span(wide) >= _MANY_VECTORS
    if isinstance(op, IndexedAccess):
        return move(indexed_vectors(context, op, widening, wide, is_cut=wide != narrow))
    assert isinstance(op, Load | Store)
    if wide == narrow and not has_many:
        return move(vectors(context, op, layout, wide))

    def arm(digits: Digits, is_whole: bool) -> list[Typed]:
        elements = move(vectors(context, op, layout, digits, is_whole))
        if wide and elements:
            return packing.to_registers(writer, dtype, elements)
        return [Typed(llvm_type(dtype), element) for element in elements]

    merged = writer.branch(
        lies_inside(context, op), lambda: arm(wide, True), lambda: arm(narrow, False)
    )
    return (
        packing.from_registers(writer, dtype, layout.registers, iter(merged))
        if wide and merged
        else merged
    )


def _realigner(context: Context, op: Load | Store, access: Pattern) -> Realigner:
    text = f"{type(op).__name__.lower()} in {VECTOR_BYTES}-byte accesses, through shared memory"
    cure = alignment_cure(op, context.facts)
    context.module.notes.add(op, f"{text} since its rows are not aligned", cure)
    return Realigner(context, op, access)


def load_vector(
    op: Access, access: Pattern, vector: Vector, padding: Sequence[str], space: str = "global"
) -> list[str]:
    dtype, (_, address, offset, when) = op.array.dtype, vector
    if access.alignment == dtype.itemsize:
        return packing.load(space, address, offset, dtype, len(padding), when, padding)
    piece = packing.UNSIGNED[access.alignment]
    parts = [
        packing.load("global", address, offset + i * piece.itemsize, piece, 1, when, [part])[0]
        for i, part in enumerate(_split(vector, dtype, piece, padding[0]))
    ]
    type, joined = f"<{len(parts)} x {llvm_type(piece)}>", "poison"
    for i, part in enumerate(parts):
        joined = address.writer.value(
            f"insertelement {type} {joined}, {llvm_type(piece)} {part}, i32 {i}"
        )
    return [address.writer.value(f"bitcast {type} {joined} to {llvm_type(dtype)}")]


def _store_vector(
    op: Access, access: Pattern, vector: Vector, elements: Sequence[str], when: str, space: str
) -> None:
    dtype, (_, address, offset, _) = op.array.dtype, vector
    if access.alignment == dtype.itemsize:
        packing.store(space, address, offset, dtype, elements, when)
        return
    piece = packing.UNSIGNED[access.alignment]
    for i, part in enumerate(_split(vector, dtype, piece, elements[0])):
        packing.store("global", address, offset + i * piece.itemsize, piece, [part], when)


def _cutting_masks(
    context: Context, op: Access, access: Pattern, layout: Layout, vector: Vector
) -> list[str]:
    """The mask of each element of a vector, if they may differ."""
    if not isinstance(op, IndexedAccess) or len(vector.registers) <= access.width:
        return []
    return [context.element(op.mask, layout, register) for register in vector.registers]


def _store_cut_vector(
    op: Access, access: Pattern, vector: Vector, elements: list[str], masks: list[str], space: str
) -> None:
    writer, itemsize, when = vector.address.writer, op.array.dtype.itemsize, vector.is_active
    is_whole = writer.all_of(*masks)
    is_cut = writer.pure(f"xor i1 {writer.any_of(*masks)}, {is_whole}")

    def by_elements() -> None:
        for i, (element, mask) in enumerate(zip(elements, masks, strict=True)):
            one = vector._replace(offset=vector.offset + i * itemsize)
            _store_vector(op, access, one, [element], mask, space)

    _store_vector(op, access, vector, elements, writer.all_of(when, is_whole), space)
    writer.branch(writer.all_of(when, is_cut), by_elements)


def _split(vector: Vector, dtype: DType, piece: DType, element: str) -> list[str]:
    """A misaligned element as the aligned pieces that it is moved in."""
    writer, count = vector.address.writer, dtype.itemsize // piece.itemsize
    type = f"<{count} x {llvm_type(piece)}>"
    whole = writer.pure(f"bitcast {llvm_type(dtype)} {element} to {type}")
    return [writer.pure(f"extractelement {type} {whole}, i32 {i}") for i in range(count)]


@emit_op.register
def _load(op: Load | Gather, context: Context) -> None:
    threads, route, dtype = context.threads, context.routes[op], op.array.dtype
    access, space = route.access, _space(op, route)
    if isinstance(op, Load) and route.is_realigned:
        layout, padding = route.layout, context.scalar(op.padding)
        with ordered(context, op, layout):
            elements = _realigner(context, op, access).load(layout, padding, space)
        context.define(op.result, elements, layout)
        return
    widening = _widening(context, op, access, route.layout)
    layout = widening.layout
    # Threads that each read for themselves could disagree about a value that is changing, and
    # then take different branches.
    may_change = op.order is not MemoryOrder.WEAK or (
        op.result.tile_type.size == 1
        and bool(context.facts.groups(op.array) & context.facts.written)
    )
    writer = context.writer
    reader = threads.is_owner(layout) if may_change else "true"

    def move(pieces: Iterator[Vector]) -> list[str]:
        elements = [""] * layout.registers
        for vector in pieces:
            padding = [context.element(op.padding, layout, r) for r in vector.registers]
            masks = _cutting_masks(context, op, access, layout, vector)
            is_wanted = writer.any_of(*masks) if masks else "true"
            vector = vector._replace(is_active=writer.all_of(vector.is_active, is_wanted, reader))
            loaded = load_vector(op, access, vector, padding, space)
            for i, mask in enumerate(masks):
                loaded[i] = writer.select(mask, llvm_type(dtype), loaded[i], padding[i])
            for register, element in zip(vector.registers, loaded, strict=True):
                elements[register] = element
        return elements

    with ordered(context, op, layout):
        elements = _in_widest_vectors(context, op, access, widening, move)
    if reader != "true":
        elements = through_shared(threads, dtype, elements, layout, layout)
    context.define(op.result, widening.swapped(dtype, elements), widening.source)


@emit_op.register
def _store(op: Store | Scatter, context: Context) -> None:
    route = context.routes[op]
    access, layout, space = route.access, route.layout, _space(op, route)
    if isinstance(op, Store) and route.is_realigned:
        elements = list(context.tile(op.tile, layout))
        with ordered(context, op, layout):
            _realigner(context, op, access).store(layout, elements, space)
        return
    widening, owner = _widening(context, op, access, layout), context.threads.is_owner(layout)
    elements = widening.swapped(op.array.dtype, context.tile(op.tile, layout))
    if widening.swaps and _is_also_read(context, op.array):
        context.threads.sync_warp()  # a piece's old value was read by another lane

    def move(pieces: Iterator[Vector]) -> list[str]:
        for vector in pieces:
            when = context.writer.all_of(vector.is_active, owner)
            values = [elements[r] for r in vector.registers]
            if masks := _cutting_masks(context, op, access, widening.layout, vector):
                _store_cut_vector(op, access, vector._replace(is_active=when), values, masks, space)
            else:
                _store_vector(op, access, vector, values, when, space)
        return []

    with ordered(context, op, layout):
        _in_widest_vectors(context, op, access, widening, move)


@emit_op.register
def _prefetch(op: Prefetch, context: Context) -> None:
    axis = pattern(op, context.facts).axis
    per_line = CACHE_LINE_BYTES // op.array.dtype.itemsize
    layout = blocked(op.shape, context.threads.warps, axis, per_line, shrinks=False)
    for _, address, offset, is_active in vectors(
        context, op, layout, layout.vector(axis, per_line)
    ):
        when = context.writer.all_of(is_active, context.threads.is_owner(layout))
        context.writer.ptx(f"prefetch.global.L2 [$0+{offset}];", address, when=when)
