"""Moves whole records at once, where a tile of them is one run of bytes.

The front end reads a record field by field. Here the reads of one tile become one op, for the
tiles that lie wholly inside their array; those at an edge keep the original reads:

    x = load(field(a, "x"), i)          if inside:  x, y = load_records(a, i)
    y = load(field(a, "y"), i)    ->    else:       x = load(...);  y = load(...)

The short rows of a plain array, such as one of shape (n, 3), are records too if they lie densely.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tile.dtypes import int64
from tile.enums import MemoryOrder
from tile.ir.builder import append, emit, new_region
from tile.ir.core import Function, Op, Region, Value, Values
from tile.ir.rewrite import clone, rewrite
from tile.ir.types import Shape
from tile.lowering.analysis.accesses import access_shape
from tile.lowering.analysis.dependence import all_regions, operand_sources
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import is_zero
from tile.lowering.ops.records import FieldLayout, LoadRecords, Records, StoreRecords
from tile.lowering.passes.building import all_of, lies_within
from tile.lowering.passes.padding import choose_padding
from tile.lowering.program import VECTOR_BYTES
from tile.ops.arrays import FieldArray, Stride
from tile.ops.control import If
from tile.ops.creation import Literal, literal
from tile.ops.memory import Access, Load, Store
from tile.ops.pointwise import apply

_TILE_BYTES = range(512, 64 * 1024 + 1)
_LONGEST_RECORD = 256
_LONGEST_PLAIN_ROW = 128


class _Place(NamedTuple):
    """What the accesses of one group have in common."""

    array: Value
    offsets: Values
    shape: Shape
    size: int
    writes: bool


Group = dict[Load | Store, FieldLayout]


def merge_records(function: Function, facts: Facts) -> None:
    padding, pipelined = choose_padding(function), operand_sources(function)
    plans: dict[Op, tuple[_Place, Group, Records]] = {}
    for region in all_regions(function):
        for place, group in _groups(region, facts, pipelined):
            records = Records(
                place.shape, place.size, _alignment(place, facts), tuple(group.values())
            )
            if _pays(records) and all(padding.shape(x) == x for x in map(access_shape, group)):
                plans.update(dict.fromkeys(group, (place, group, records)))
    if not plans:
        return
    loaded: dict[Op, Value] = {}
    current: dict[Value, Value] = {}

    def merge(each: Op) -> Sequence[Value] | None:
        if each not in plans:
            return None
        place, group, records = plans[each]
        accesses = list(group)
        # Loads join the first of their group, and stores the last.
        if each is accesses[-1 if place.writes else 0]:
            place = place._replace(
                array=current.get(place.array, place.array),
                offsets=tuple(current.get(x, x) for x in place.offsets),
            )
            results = _emit_group(place, accesses, records)
            loaded.update(zip(accesses, results, strict=False))
        return [] if place.writes else [loaded[each]]

    rewrite(function.body, merge, current)


def _groups(region: Region, facts: Facts, excluded: set[Op]) -> Iterator[tuple[_Place, Group]]:
    """Runs of accesses to one place, with nothing between them that could tell their order."""
    current: tuple[_Place, Group] | None = None
    for each in region.ops:
        found = (
            _as_field(each, facts)
            if isinstance(each, Load | Store) and each not in excluded
            else None
        )
        if current and found and found[0] == current[0] and not _overlaps(found[1], current):
            assert isinstance(each, Load | Store)
            current[1][each] = found[1]
        elif isinstance(each, Access) or each.must_stay() or each.regions:
            yield from [current] if current else []
            current = (
                (found[0], {each: found[1]}) if found and isinstance(each, Load | Store) else None
            )
    yield from [current] if current else []


def _overlaps(field: FieldLayout, group: tuple[_Place, Group]) -> bool:
    old, new = (
        Records((), group[0].size, 1, x).coverage() for x in (tuple(group[1].values()), (field,))
    )
    return group[0].writes and bool((old & new).any())


def _as_field(access: Load | Store, facts: Facts) -> tuple[_Place, FieldLayout] | None:
    view, shape, dtype = access.array.op, access_shape(access), access.array.dtype
    if isinstance(view, FieldArray):
        array, field, size = (
            view.array,
            FieldLayout(dtype, view.offset, view.extents, view.strides),
            view.array.dtype.itemsize,
        )
    elif (
        shape
        and (size := shape[-1] * dtype.itemsize) % VECTOR_BYTES
        and dtype.itemsize < size <= _LONGEST_PLAIN_ROW
    ):
        array, field = access.array, FieldLayout(dtype, 0, shape[-1:], (dtype.itemsize,))
    else:
        return None
    rank = len(shape) - len(field.extents)
    is_whole = shape[rank:] == field.extents and all(map(is_zero, access.offsets[rank:]))
    is_dense = rank > 0 and facts.array(array).contiguous_axis == array.array_type.rank - 1
    has_literal_padding = isinstance(access, Store) or isinstance(access.padding.op, Literal)
    if not (is_whole and is_dense and has_literal_padding) or isinstance(array.op, FieldArray):
        return None
    if access.order is not MemoryOrder.WEAK or size > _LONGEST_RECORD:
        return None
    return _Place(array, access.offsets[:rank], shape[:rank], size, access.writes), field


def _alignment(place: _Place, facts: Facts) -> int:
    known = facts.array(place.array)
    first, row = (n * place.size for n in (facts[place.offsets[-1]].divisor, place.shape[-1]))
    return math.gcd(
        VECTOR_BYTES, known.base_divisor, first, row, *known.stride_divisors[: len(place.shape) - 1]
    )


def _pays(records: Records) -> bool:
    """A lone aligned scalar is read as well with a stride."""
    dtype, offset, extents, _ = records.fields[0]
    is_lone = (
        len(records.fields) == 1
        and not extents
        and math.gcd(offset, records.size) % dtype.itemsize == 0
    )
    return records.bytes in _TILE_BYTES and records.alignment >= 4 and not is_lone


def _emit_group(place: _Place, accesses: Sequence[Load | Store], records: Records) -> Values:
    is_whole = _emit_test(place, records)
    with new_region() as wide:
        if place.writes:
            append(
                StoreRecords(
                    place.array, place.offsets, tuple(x.operands[-1] for x in accesses), records
                )
            )
        else:
            wide.yields = append(LoadRecords(place.array, place.offsets, records)).results
    with new_region() as narrow:
        for access in accesses:
            # A later load's constants and view may not be defined yet at the first one.
            copies = {
                x: emit(clone(x.op, {}))
                for x in access.operands
                if isinstance(x.op, Literal | FieldArray)
            }
            twin = append(clone(access, copies))
            twin.offsets = place.offsets + twin.offsets[len(place.offsets) :]
            if isinstance(view := twin.array.op, FieldArray):
                view.array = place.array
            narrow.yields += twin.results
    return append(If(is_whole, wide, narrow)).results


def _emit_test(place: _Place, records: Records) -> Value:
    array, rank = place.array, len(place.shape)
    tests = [
        lies_within(array, axis, place.offsets[axis], place.shape[axis]) for axis in range(rank)
    ]
    if rank < array.array_type.rank:
        tests.append(apply("equal", emit(Stride(array, rank - 1)), literal(place.size, int64)))
        tests.append(lies_within(array, rank, literal(0, int64), records.fields[0].extents[0]))
    return all_of(tests)
