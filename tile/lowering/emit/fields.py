"""Follows whole numbers back to the bits that they were cut from.

`((word >> 4) & 15) - 8` is a `BitField` of `word`, however it is spelled and whichever dtypes it
passes through. `packed.py` makes floats straight from fields, and the steps between become dead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tile.dtypes import DType, Kind
from tile.enums import RoundingMode
from tile.ir.core import Op, Value
from tile.lowering.analysis.assignment import Layouts
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.integers import limits
from tile.lowering.emit import packing
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.writer import Typed, Writer
from tile.lowering.layouts.digits import binary_part
from tile.ops.pointwise import Bitcast, Cast, Elementwise, Pointwise
from tile.passes.identities import uniform_literal

_DEEPEST = 24


@dataclass(frozen=True)
class BitField:
    """The number `(bits of word from shift on) ^ flip + bias - minus`.

    A signed field has its top bit flipped, and a bias of minus that bit.
    """

    word: Typed
    width: int  # the word's bits above these are zero
    shift: int
    bits: int
    flip: int = 0
    bias: int = 0
    minus: BitField | None = None
    # An i32 less a constant, which adds whole bytes to `shift` and differs between threads.
    varying: tuple[str, int] | None = None
    # These two describe a step on the way to a number.
    zeros: int = 0  # it is shifted left by so much
    is_partial: bool = False  # only its low `bits` are right

    @property
    def is_number(self) -> bool:
        return not self.zeros and not self.is_partial

    @property
    def limits(self) -> tuple[int, int]:
        low, high = self.minus.limits if self.minus else (0, 0)
        return self.bias - high, self.bias + (1 << self.bits) - 1 - low

    def fits(self, dtype: DType) -> bool:
        """Whether `dtype` holds every value exactly."""
        if dtype.kind is Kind.FLOAT:
            return max(map(abs, self.limits)) <= 2 << dtype.fraction_bits
        low, high = limits(dtype)
        return dtype.kind in Kind.INTEGER and low <= self.limits[0] and self.limits[1] <= high

    @property
    def is_signed(self) -> bool:
        return self.bias == -(1 << (self.bits - 1))

    @property
    def is_pattern(self) -> bool:
        """Whether it is just its bits, as a signed or an unsigned number."""
        return self.minus is None and (self.bias == 0 or self.is_signed)

    def cut(self, start: int, bits: int, is_signed: bool) -> BitField | None:
        """Some of the bits of the number's two's complement."""
        start -= self.zeros
        if not self.is_pattern or start < 0 or not 0 < bits <= self.bits - start:
            return None
        flip = ((self.flip ^ -self.bias) >> start) & ((1 << bits) - 1)
        top = 1 << (bits - 1) if is_signed else 0
        return BitField(
            self.word, self.width, self.shift + start, bits, flip ^ top, -top, None, self.varying
        )


class Element(NamedTuple):
    """One register of a tile, in the layout of the op that takes or makes it."""

    name: str
    tile: Value
    op: Pointwise
    register: int


class Origins:
    """Remembers how each element was computed, and works out on demand what that makes it."""

    def __init__(self, writer: Writer, layouts: Layouts, facts: Facts) -> None:
        self._writer, self._layouts, self._facts = writer, layouts, facts
        self._made: dict[tuple[str, DType], tuple[Pointwise, Sequence[str], int]] = {}
        self._fields: dict[tuple[str, DType], BitField | None] = {}
        self._tables: dict[tuple[Value, Op], Any] = {}

    def record(self, name: str, op: Pointwise, inputs: Sequence[str], register: int) -> None:
        if name not in inputs or op.operands[-1].dtype is not op.result.dtype:
            self._made.setdefault((name, op.result.dtype), (op, inputs, register))

    def chosen(self, x: Element) -> Element:
        """The element that `x` is, past any `where` with a constant condition, as `cat` makes."""
        while (made := self._made.get((x.name, x.tile.dtype))) and function_name(
            made[0]
        ) == "where":
            condition, yes, no = operands(*made)
            if (choice := self.constant(condition)) is None:
                break
            x = yes if choice else no
        return x

    def origin(self, x: Element) -> tuple[Pointwise, list[Element]] | None:
        """The op that made an element, and its operands."""
        x = self.chosen(x)
        made = self._made.get((x.name, x.tile.dtype))
        return made and (made[0], operands(*made))

    def constant(self, x: Element) -> Any:
        """An element's value, if that is known and the same in all threads."""
        if literal := uniform_literal(x.tile):
            return literal.number
        table = self._table(x)
        if table is None or (table[:, x.register] != table[0, x.register]).any():
            return None
        return table[0, x.register].item()

    def _table(self, x: Element) -> Any:
        """A constant tile's element in each thread (row) and register (column)."""
        if x.tile not in self._layouts.free:
            return None
        if (x.tile, x.op) not in self._tables:
            known, layout = self._layouts.constants[x.tile], self._layouts[x.op.result]
            self._tables[x.tile, x.op] = None if known is None else known.ravel()[layout.elements]
        return self._tables[x.tile, x.op]

    def number(self, x: Element, depth: int = 0) -> BitField | None:
        """An integer or a float as a field, if it is one."""
        field = self._field(x, depth)
        return field if field is None or field.is_number else self._own_bits(x)

    def pattern(self, x: Element) -> BitField:
        """The bits of a small float."""
        bits, origin = x.tile.dtype.bitwidth, self.origin(x)
        if origin and isinstance(origin[0], Bitcast):
            whole = self.number(origin[1][0])
            if (field := whole and whole.cut(0, bits, is_signed=False)) and not field.flip:
                return field
        word, shift, width = packing.place_of(self._writer, x.name) or (Typed("i8", x.name), 0, 8)
        return BitField(word, width, shift, bits)

    def _field(self, x: Element, depth: int) -> BitField | None:
        x = self.chosen(x)
        key = x.name, x.tile.dtype
        if key not in self._fields:
            origin = self.origin(x) if depth < _DEEPEST else None
            field = origin and self.derive(*origin, depth + 1)
            self._fields[key] = field or self._own_bits(x, origin[0].result if origin else x.tile)
        return self._fields[key]

    def _own_bits(self, x: Element, tile: Value | None = None) -> BitField | None:
        """An integer as the bits of its own register, or of the word that it was unpacked from."""
        dtype = x.tile.dtype
        if dtype.kind not in Kind.INTEGER or dtype.bitwidth > 32:
            return None
        known = self._facts[tile or x.tile]
        bits = max(1, max(known.high, ~known.low).bit_length() + (known.low < 0))
        top = 1 << (bits - 1) if known.low < 0 else 0
        own = Typed(llvm_type(dtype), x.name), 0, dtype.bitwidth if top else bits
        word, shift, width = packing.place_of(self._writer, x.name) or own
        return BitField(word, width, shift, bits, top, -top)

    def derive(self, op: Pointwise, inputs: Sequence[Element], depth: int = 0) -> BitField | None:
        """What an op makes of its operands."""
        dtype, name = op.result.dtype, function_name(op)
        is_integer = dtype.kind in Kind.INTEGER and op.operands[0].dtype.kind in Kind.INTEGER
        if isinstance(op, Cast | Bitcast) and is_integer:
            field = self._field(inputs[0], depth)
            return field and _wrapped(field, dtype)
        if isinstance(op, Cast):
            field = self.number(inputs[0], depth)
        elif name in ("add", "sub"):
            field = self._sum(name, inputs, depth)
        elif is_integer and len(inputs) == 2:
            field = self._field(inputs[0], depth)
            return field and self._bit_operation(name, field, inputs[1])
        else:
            return None
        return field if field and field.fits(dtype) else None

    def _sum(self, name: str, inputs: Sequence[Element], depth: int) -> BitField | None:
        first, second = inputs
        if (field := self.number(first, depth)) is None:
            return None
        if (constant := self.constant(second)) is not None:
            if not float(constant).is_integer():
                return None
            return replace(field, bias=field.bias + int(constant) * (1 if name == "add" else -1))
        other = self.number(second, depth) if name == "sub" and not field.minus else None
        return replace(field, minus=other) if other and not other.minus else None

    def _bit_operation(self, name: str, field: BitField, operand: Element) -> BitField | None:
        dtype, constant = operand.tile.dtype, self.constant(operand)
        if constant is None:
            return self._shifted_by_thread(field, operand) if name == "bitwise_rshift" else None
        n = int(constant)
        if n < 0:
            return None
        if name in ("floordiv", "mod") and n.bit_count() == 1:
            is_quotient = name == "floordiv"
            name, n = (
                ("bitwise_rshift", n.bit_length() - 1) if is_quotient else ("bitwise_and", n - 1)
            )
        match name:
            case "bitwise_rshift":
                shifted = field.cut(n, field.bits + field.zeros - n, field.is_signed)
                return shifted and replace(shifted, is_partial=field.is_partial)
            case "bitwise_lshift" if not field.zeros:
                kept = field.cut(0, dtype.bitwidth - n, dtype.kind is Kind.SIGNED)
                return kept and replace(kept, zeros=n)
            case "bitwise_and" if n and (n + binary_part(n)).bit_count() == 1:  # one run of ones
                zeros = binary_part(n).bit_length() - 1
                kept = field.cut(zeros, n.bit_count(), is_signed=False)
                return kept and replace(kept, zeros=zeros)
            case "bitwise_xor" if field.is_number and field.is_pattern and not field.bias:
                return None if n >> field.bits else replace(field, flip=field.flip ^ n)
        return None

    def _shifted_by_thread(self, field: BitField, count: Element) -> BitField | None:
        """A shift by a constant tile, where neighbouring lanes take the bytes of one word."""
        table = self._table(count)
        if table is None or count.tile.dtype.bitwidth != 32 or field.varying or field.zeros:
            return None
        counts = table[:, count.register].astype("i8")
        least, most = int(counts.min()), int(counts.max())
        if least < 0 or ((counts - least) % 8).any() or field.flip ^ -field.bias:
            return None
        kept = field.cut(least, field.bits - most, is_signed=False)
        return kept and replace(kept, varying=(count.name, least), is_partial=True)


def operands(op: Pointwise, inputs: Sequence[str], register: int) -> list[Element]:
    return [Element(x, tile, op, register) for x, tile in zip(inputs, op.operands, strict=True)]


def function_name(op: Pointwise) -> str:
    """The elementwise function that an op applies in the usual way, if any."""
    if not isinstance(op, Elementwise) or op.flush_to_zero:
        return ""
    return op.function.name if op.rounding in (None, RoundingMode.RN) else ""


def _wrapped(field: BitField, dtype: DType) -> BitField | None:
    """A field converted to an integer dtype, which keeps its low bits."""
    if field.is_number and field.fits(dtype):
        return field
    return field.cut(0, dtype.bitwidth, dtype.kind is Kind.SIGNED)
