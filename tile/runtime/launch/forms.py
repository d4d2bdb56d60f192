"""The *form* of a call's arguments, and machine code that reads any arguments of that form.

A form has what is slow to find out and seldom changes: types, dtypes, ranks, devices, and how
tuples nest. Reading gives the operands, and a *key* with all else that decides the program:
constants, facts and settings. Extents, strides, addresses and scalars are in neither.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from tile.annotations import ArrayAnnotation
from tile.dtypes import DType
from tile.interop.libraries import Library
from tile.interop.writes import is_tensor
from tile.library.aggregates import is_dataclass_instance
from tile.records.dtypes import elements_of
from tile.runtime.binding.arguments import INT32, PARTS, Argument, geometry, is_object, stride_unit
from tile.runtime.binding.byte_order import NativeCopy
from tile.runtime.binding.constant_keys import constant_key, is_record
from tile.runtime.binding.facts import array_traits, integer_traits, overlap, span
from tile.runtime.host.python import BODY, PythonWriter
from tile.runtime.host.writer import WORD
from tile.runtime.launch.array_forms import Access, Marks, Path, access_to, dtype_path, marks_of
from tile.runtime.launch.packing import scalar_bits
from tile.runtime.settings import current_device, settings
from tile.runtime.terms import ArrayTerms, Number, Term, some, within

MAX_ARRAYS, MAX_VALUES = 48, 256  # in a form; code for more would take seconds to compile
# The machine code borrows references, which only Python's global lock makes safe.
_HAS_GLOBAL_LOCK = getattr(sys, "_is_gil_enabled", lambda: True)()


class Unset:
    """The type of a value that stands for no argument."""


class Reading:
    """Writes the code. That jumps to `other_form` for arguments that are not of the form."""

    def __init__(self, code: PythonWriter, forms: Sequence[Form], values: Sequence[Term]) -> None:
        self.code, self.other_form = code, code.label()
        self.operands: list[ArrayTerms | Term] = []
        self.arrays: list[tuple[ArrayForm, Term, ArrayTerms]] = []
        self.objects: list[Term] = []  # of the key
        self._numbers: list[tuple[Number, int]] = []  # of the key, with their sizes
        self.read_all(forms, values)

    def read_all(self, forms: Sequence[Form], values: Sequence[Term]) -> None:
        for form, value in zip(forms, values, strict=True):
            self.require(self.code.type_of(value) == self.code.object(form.kind))
        for form, value in zip(forms, values, strict=True):
            form.read(self, value)

    def require(self, condition: Number) -> None:
        self.code.unless(condition, self.other_form)

    def check(self, value: Term, marks: Marks) -> None:
        for path, known in marks:
            self.require(self.code.equals(self.code.follow(value, path), known))

    def note(self, *numbers: Number, size: int = 1) -> None:
        """Add to the key."""
        self._numbers += [(each, size) for each in numbers if isinstance(each, Term)]

    def key(self) -> Term:
        code, count = self.code, len(self.arrays)
        code.api("PyContextVar_Get", code.object(settings), 0, current := code.variable(), size=4)
        place = code.follow(code.owned(code.load(current)), ["place"])
        self.note(code.unsigned(place), size=4)
        if any(form.library is None for form, _, _ in self.arrays):
            self.objects.append(code.invoke(code.object(current_device)))

        size = sum(size for _, size in self._numbers) + count * (count - 1) // 2
        start = end = code.buffer(size)
        for number, length in self._numbers:
            code.store(end, number, length)
            end += length
        self._store_overlaps(end)
        data = code.owned(code.api("PyBytes_FromStringAndSize", start, size))
        return code.tuple_of([data, *self.objects]) if self.objects else data

    def _store_overlaps(self, address: Term) -> None:
        """A byte for each pair of arrays."""
        code = self.code
        spans = code.array([edge for _, _, array in self.arrays for edge in span(array)])

        def span_at(index: Term) -> tuple[Term, Term]:
            return code.load(spans + 2 * WORD * index), code.load(spans + 2 * WORD * index + WORD)

        with code.loop(len(self.arrays)) as i, code.loop(i) as j:
            code.store(address + ((i * (i - 1)) >> 1) + j, overlap(span_at(i), span_at(j)), 1)


class Constant(NamedTuple):
    kind: type

    def read(self, reading: Reading, value: Term) -> None:
        code, kind = reading.code, self.kind
        if kind is bool:
            reading.note(value == code.object(True))
        elif kind is int:
            reading.note(code.integer(value, reading.other_form), size=WORD)
        elif kind is float:
            reading.note(code.load(value + BODY), size=WORD)
        elif kind in (str, DType) or issubclass(kind, Enum):
            reading.objects.append(value)
        elif kind not in (type(None), Unset):
            reading.objects.append(code.follow(value, [constant_key]))


class Scalar(NamedTuple):
    kind: type
    is_noted: bool  # its value is in the key

    def read(self, reading: Reading, value: Term) -> None:
        code, kind = reading.code, self.kind
        if kind is bool:
            word = value == code.object(True)
        elif issubclass(kind, float):
            word = code.load(value + BODY)
        elif issubclass(kind, int | np.integer) and not issubclass(kind, np.timedelta64):
            word = code.integer(value, reading.other_form)
            reading.note(*integer_traits(word), within(word, INT32))
        else:
            word = code.unsigned(code.follow(value, [scalar_bits]))
        if self.is_noted:
            reading.note(word, size=WORD)
        reading.operands.append(word)


class ArrayForm(NamedTuple):
    kind: type
    access: Access
    rank: int
    itemsize: int
    stride_unit: int
    annotation: ArrayAnnotation
    library: Library | None  # which says on what stream it is used; None on the host
    tensor: Path | None  # to the tensor whose memory it is
    is_noted: bool  # its shape is in the key

    def read(self, reading: Reading, value: Term) -> None:
        array = self.access.read(reading.code, value, self.rank, self.itemsize, reading.other_form)
        reading.check(value, self.access.marks)
        reading.note(array.address == 0, some(extent == 0 for extent in array.shape))
        reading.note(*array_traits([array]), *geometry(array))
        axes = range(self.rank) if self.is_noted else self.annotation.static_shape_dims
        reading.note(*(array.shape[axis] for axis in axes), size=WORD)
        reading.note(*(array.strides[i] for i in self.annotation.static_stride_dims), size=WORD)
        if self.stride_unit != self.itemsize:  # the traits have no room for a record's divisors
            reading.note(*(stride % self.stride_unit for stride in array.strides), size=WORD)
        reading.operands.append(array)
        reading.arrays.append((self, value, array))


class Parts(NamedTuple):
    """A tuple, a dataclass with these `fields`, or a record with these `marks`."""

    kind: type
    parts: tuple[Form, ...]
    fields: tuple[str, ...] | None = None
    marks: Marks = ()

    def read(self, reading: Reading, value: Term) -> None:
        code = reading.code
        if self.fields is not None:
            reading.read_all(self.parts, [code.follow(value, [name]) for name in self.fields])
            return
        if self.marks:
            reading.check(value, self.marks)
            value = code.follow(value, [elements_of, tuple])
        reading.require(code.length(value) == len(self.parts))
        reading.read_all(self.parts, [code.item(value, i) for i in range(len(self.parts))])


Form = Constant | Scalar | ArrayForm | Parts


class _Unreadable(Exception):
    pass


def forms_of(
    given: Mapping[str, Any], arguments: Sequence[Argument], noted: Collection[str] = ()
) -> tuple[Form, ...] | None:
    """Of values by parameter, which were bound as `arguments`. None if code cannot read them.

    The numbers and shapes of the `noted` parameters go into the key.
    """
    by_name = {each.name: each for each in arguments}
    try:
        forms = tuple(_form(name, x, by_name, name in noted) for name, x in given.items())
    except _Unreadable:
        return None
    is_small = 0 < len(arrays_in(forms)) <= MAX_ARRAYS and len([*_leaves(forms)]) <= MAX_VALUES
    return forms if is_small and _HAS_GLOBAL_LOCK else None


def arrays_in(forms: Sequence[Form]) -> list[ArrayForm]:
    return [each for each in _leaves(forms) if isinstance(each, ArrayForm)]


def _leaves(forms: Sequence[Form]) -> Iterator[Form]:
    for form in forms:
        yield from _leaves(form.parts) if isinstance(form, Parts) else [form]


def _form(name: str, value: Any, arguments: Mapping[str, Argument], is_noted: bool) -> Form:
    kind = type(value)

    def parts(spelling: Callable[[Any], str], items: Any) -> tuple[Form, ...]:
        return tuple(_form(name + spelling(at), item, arguments, is_noted) for at, item in items)

    if kind is Unset:
        return Constant(kind)
    if argument := arguments.get(name):
        return _array(value, argument, is_noted) if argument.views else Scalar(kind, is_noted)
    if is_record(value):
        if f"{name}[0]" not in arguments:
            return Constant(kind)
        elements = parts("[{}]".format, enumerate(elements_of(value)))
        return Parts(kind, elements, marks=marks_of(value, dtype_path(value.dtype)))
    if kind is complex and f"{name}.real" in arguments:
        return Parts(kind, parts(".{}".format, ((x, getattr(value, x)) for x in PARTS)), PARTS)
    if isinstance(value, tuple):
        return Parts(kind, parts("[{}]".format, enumerate(value)))
    is_frozen = is_dataclass_instance(value) and value.__dataclass_params__.frozen
    if isinstance(value, list | dict) or (is_object(value) and (name == "self" or not is_frozen)):
        raise _Unreadable  # which of its parts are passed depends on what the kernel reads
    if is_frozen:
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        return Parts(kind, parts(".{}".format, fields.items()), tuple(fields))
    return Constant(kind)


def _array(array: Any, argument: Argument, is_noted: bool) -> ArrayForm:
    view = argument.views[0]
    is_copied = isinstance(view.owner, NativeCopy)
    if argument.is_list or is_copied or not (access := access_to(array, view)):
        raise _Unreadable
    to_owner: Path = () if view.owner is array else ("_view", "owner")
    return ArrayForm(
        type(array),
        access,
        len(view.shape),
        view.itemsize,
        stride_unit(view),
        argument.annotation,
        view.library,
        to_owner if is_tensor(view.owner) else None,
        is_noted,
    )
