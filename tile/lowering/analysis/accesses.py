"""How wide the accesses to global memory can be, and which need bounds checks."""

from __future__ import annotations

import math
from collections import Counter

from tile.enums import MemoryOrder
from tile.ir.core import Op, Value
from tile.ir.types import Shape
from tile.lowering.analysis.dependence import Dependences, elementwise_sources
from tile.lowering.analysis.facts import Facts
from tile.lowering.layouts.digits import binary_part
from tile.lowering.layouts.patterns import Pattern
from tile.lowering.notes import ALIGN_OFFSET, ALIGN_ROWS
from tile.lowering.ops.pieces import Piecewise
from tile.lowering.program import VECTOR_BYTES
from tile.ops.arrays import Extent, FieldArray, SliceArray
from tile.ops.control import For
from tile.ops.creation import Iota, Literal
from tile.ops.memory import Access, Atomic, Gather, IndexedAccess, Load, Scatter, Store
from tile.ops.pointwise import Cast, Elementwise, Pointwise
from tile.ops.views import View

_LARGE_TILE = 512  # elements


def access_shape(op: Access) -> Shape:
    if isinstance(op, IndexedAccess):
        return op.mask.shape
    assert isinstance(op, Load | Store)
    return op.shape if isinstance(op, Load) else op.tile.shape


def pattern(op: Access, facts: Facts, atomic_bytes: int = 0) -> Pattern:
    """An atomic or ordered access moves one element at a time, or else up to `atomic_bytes`."""
    array, shape, itemsize = facts.array(op.array), access_shape(op), op.array.dtype.itemsize
    alignment = min(itemsize, array.base_divisor, *array.stride_divisors)
    contiguous = array.contiguous_axis
    if contiguous is None or not shape:
        return Pattern(shape, None, 1, 1, alignment)

    axis: int | None
    if isinstance(op, IndexedAccess):
        runs = facts[op.indices[contiguous]].runs
        axis = max(reversed(range(len(shape))), key=lambda each: runs[each].rising)
        steady = [index for i, index in enumerate(op.indices) if i != contiguous]
        run = min(
            [runs[axis].rising, runs[axis].start, *(facts[t].runs[axis].equal for t in steady)]
        )
        multiples = [facts[index].divisor for index in op.indices]
        axis = axis if runs[axis].rising > 1 else None
    else:
        assert isinstance(op, Load | Store)
        run = min(binary_part(shape[contiguous]), facts[op.offsets[contiguous]].divisor)
        multiples = [
            facts[at].divisor if n == 1 else 1 for at, n in zip(op.offsets, shape, strict=True)
        ]
        axis = contiguous if shape[contiguous] > 1 else None

    others = [n * array.stride_divisors[i] for i, n in enumerate(multiples) if i != contiguous]
    width = max(1, min(run, min(VECTOR_BYTES, array.base_divisor, *others) // itemsize))
    if op.order is not MemoryOrder.WEAK:
        width = min(width, max(1, atomic_bytes // itemsize))
    if alignment < itemsize:
        width = 1
    checked_width = min(width, array.extent_divisors[contiguous]) if op.check_bounds else width
    if not isinstance(op, IndexedAccess):
        return Pattern(shape, axis, width, checked_width, alignment)
    # There is no one test that all of a gather is inside.
    width = 1 if axis is None else min(checked_width, facts[op.mask].runs[axis].equal)
    cut_width = checked_width if width < checked_width and _may_cut_vectors(op) else 0
    return Pattern(shape, axis, width, width, alignment, cut_width)


def suffers_misalignment(op: Access, facts: Facts) -> bool:
    """Whether it could move more at once, if the array were contiguous and aligned."""
    shape, width = access_shape(op), pattern(op, facts)
    contiguous, itemsize = facts.array(op.array).contiguous_axis, op.array.dtype.itemsize
    if op.order is not MemoryOrder.WEAK or not shape:
        return False
    if not isinstance(op, IndexedAccess):
        runs = [binary_part(n) for axis, n in enumerate(shape) if width.axis in (None, axis)]
    else:
        masks = facts[op.mask].runs
        runs = [
            min(run.rising, run.rising if _may_cut_vectors(op) else mask.equal)
            for axis, index in enumerate(op.indices)
            if contiguous in (None, axis)
            for run, mask in zip(facts[index].runs, masks, strict=True)
        ]
    return max(width.width, width.cut_width) < min(max(runs), VECTOR_BYTES // itemsize)


def is_field(array: Value) -> bool:
    while isinstance(array.op, SliceArray):
        array = array.op.array
    return isinstance(array.op, FieldArray)


def alignment_cure(op: Access, facts: Facts) -> str:
    """What would align an access that is not, where the user has the choice."""
    array, shape = facts.array(op.array), access_shape(op)
    if is_field(op.array) or math.prod(shape) < _LARGE_TILE:
        return ""
    minor = array.contiguous_axis
    strides = (divisor for axis, divisor in enumerate(array.stride_divisors) if axis != minor)
    is_aligned = min([array.base_divisor, *strides]) >= VECTOR_BYTES
    if minor is None or not is_aligned or pattern(op, facts).axis is None:
        return ALIGN_ROWS
    if not isinstance(op, Load | Store):  # either its rows are cut, or its data choose the places
        row_divisor = array.extent_divisors[minor] * op.array.dtype.itemsize
        return ALIGN_ROWS if row_divisor < VECTOR_BYTES else ""
    return "" if _is_shifted(op.offsets[minor], facts) else ALIGN_OFFSET


def _is_shifted(offset: Value, facts: Facts) -> bool:
    """Whether a constant keeps an offset from being aligned, as it does that of a halo."""
    match offset.op:
        case Cast(x):
            return _is_shifted(x, facts)
        case Elementwise(function, (x, y)) if function.name in ("add", "sub"):
            least = min((x, y), key=lambda term: facts[term].divisor)
            return _is_shifted(least, facts)
    return isinstance(offset.op, Literal)


def _may_cut_vectors(op: IndexedAccess) -> bool:
    """A gather can read a whole vector and drop a part, if all of it is known to exist.

    A scatter must write a cut vector by elements. A mask made of positions alone cuts few.
    """
    if isinstance(op, Gather):
        return op.check_bounds
    sources = elementwise_sources(op.mask)
    return isinstance(op, Scatter) and all(isinstance(x, Iota | Pointwise | View) for x in sources)


def is_reduction(op: Access, uses: Counter[Value]) -> bool:
    """Whether an access is an update that commutes, and whose old values nothing uses."""
    return isinstance(op, Atomic) and op.kind not in ("exch", "cas") and not uses[op.result]


def is_narrow(load: Load, facts: Facts) -> bool:
    """Whether a large load runs along memory, but is too misaligned for vectors."""
    access, is_weak = pattern(load, facts), load.order is MemoryOrder.WEAK
    is_large = load.result.tile_type.size >= _LARGE_TILE
    return is_weak and is_large and access.axis is not None and access.width == 1


def is_inside(op: Load | Store, axis: int, facts: Facts, loops: list[For]) -> bool:
    """Whether a tile is proved to lie inside its array along an axis.

    That is so when it is at most as long as the array's extent is divisible, and is indexed by
    one of the enclosing `loops` over that extent: `for k in range(cdiv(extent, size))`.
    """
    size = access_shape(op)[axis]
    if not op.check_bounds:
        return True
    if facts[op.offsets[axis]].low < 0 or facts.array(op.array).extent_divisors[axis] % size:
        return False
    index = _unscaled(op.offsets[axis], "mul", size)
    for loop in loops:
        if loop.index is index and facts[loop.step].low > 0:
            limit = _unscaled(loop.stop, "cdiv", size)
            source = limit.op if limit else None
            return isinstance(source, Extent) and (source.array, source.axis) == (op.array, axis)
    return False


def peers_of(op: Op, dependences: Dependences) -> str | None:
    """A name for a store and its fellow pieces, if no two of their trips can touch one element.

    That is so when each loop around it steps along an axis by at least the tile's extent.
    """
    loops = dependences.loops(op)
    if not loops or not isinstance(op, Store) or op.array.op:
        return None
    places = list(zip(op.offsets, op.tile.shape, strict=True))
    for loop in loops:
        if not isinstance(loop, For) or not any(_keeps_apart(loop, *place) for place in places):
            return None
    whole = next((x for x in dependences.enclosing(op) if isinstance(x, Piecewise)), op)
    return f"tiles of op {dependences.position[whole]}"


def _keeps_apart(loop: For, offset: Value, size: int) -> bool:
    """Whether a piece of this size lies within the tile that a loop's index chooses."""
    within = 0
    match offset.op:
        case Elementwise(applied, (start, Value(op=Literal() as shift))) if applied.name == "add":
            offset, within = start, int(shift.array)
    match offset.op:
        case Elementwise(_, (_, Value(op=Literal() as factor))):
            step = int(factor.array)
        case _:
            step = 1
    is_exact = offset.dtype.bitwidth > loop.index.dtype.bitwidth  # or it could wrap around
    return is_exact and 0 <= within <= step - size and _unscaled(offset, "mul", step) is loop.index


def _unscaled(value: Value, function: str, size: int) -> Value | None:
    """The `x` of `function(x, size)`, looking through a cast to 64 bits."""
    match value.op:
        case Elementwise(applied, (x, Value(op=Literal() as factor))) if applied.name == function:
            if int(factor.array) != size:
                return None
            value = x
        case _ if size != 1:
            return None
    is_widened = isinstance(value.op, Cast) and value.dtype.bitwidth == 64
    return value.op.operands[0] if value.op and is_widened else value
