"""Converts and combines narrow numbers two at a time, with exactly the results of `scalar.py`.

A field of a few bits becomes a float with no conversion instruction. Laid over the zero fraction
of 1024, say, it makes the float16 `1024 + field`, and one subtraction takes off the 1024 along
with any zero point. Sums and products of 16-bit floats have packed instructions, which round
once; computing in float32 and rounding that gives the same, since it has twice the digits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tile.dtypes import (
    DType,
    bfloat16,
    float4_e2m1fn,
    float8_e5m2,
    float8_e8m0fnu,
    float16,
    float32,
)
from tile.enums import RoundingMode
from tile.ir.core import Value
from tile.ir.types import TileType
from tile.lowering.emit import packing
from tile.lowering.emit.fields import BitField, Element, Origins, function_name, operands
from tile.lowering.emit.scalar import FLOAT8_PAIRS, emit_pointwise, literal_text, llvm_type
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed, Writer
from tile.lowering.target import Feature, Target
from tile.ops.creation import Literal
from tile.ops.pointwise import Cast, Pointwise
from tile.ops.rounding import FORMATS, LEAST_SCALE

_HALVES = float16, bfloat16
_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "negative": "fneg"}
_AND_XOR = 0x6A  # the table of `lop3` for (a & b) ^ c
_CHOOSE = 0xE4  # and that for a where c is set, else b
_FLOAT4_SIZES = 0x01DC01DC  # where the exponents and fractions of a byte's two floats go


def works_in_pairs(op: Pointwise, target: Target) -> bool:
    source, dtype = op.operands[0].dtype, op.result.dtype
    if dtype is bfloat16 and not target.has(Feature.BFLOAT16):
        return False
    if not isinstance(op, Cast):
        return dtype in _HALVES and function_name(op) in (*_INSTRUCTIONS, "fma")
    if op.rounding not in (None, RoundingMode.RN):
        return False
    if source in FLOAT8_PAIRS or dtype in FLOAT8_PAIRS:
        has_pairs = target.has(Feature.FLOAT8) or source in FLOAT8_PAIRS
        return has_pairs and bool({source, dtype} & {*_HALVES, float32})
    return dtype in _HALVES


class Packer:
    def __init__(self, writer: Writer, target: Target, origins: Origins) -> None:
        self._writer, self._target, self._origins = writer, target, origins

    def single(self, op: Pointwise, inputs: Sequence[str], register: int) -> str | None:
        """A float32 result that is a field, unless the conversion instruction does as well."""
        if op.result.dtype is not float32:
            return None
        field = self._origins.derive(op, operands(op, inputs, register))
        is_bare = field and field.bits == field.width and field.word.type == "i32"
        return None if not field or is_bare else self._float32(field)

    def pair(
        self, op: Pointwise, low: Sequence[str], high: Sequence[str], register: int
    ) -> list[str] | None:
        """The results for `register` and the next one, given the operands of each."""
        dtype, sides = (
            op.result.dtype,
            (operands(op, low, register), operands(op, high, register + 1)),
        )
        if dtype in FLOAT8_PAIRS or op.operands[0].dtype in FLOAT8_PAIRS:
            return self._float8(op.operands[0].dtype, dtype, [low[0], high[0]])
        word = self._small_floats(dtype, sides[0][0], sides[1][0]) or self._halves(
            dtype, *(self._origins.derive(op, side) for side in sides)
        )
        if word is None and isinstance(op, Cast):
            word = self._narrowed(dtype, sides[0][0], sides[1][0])
        elif word is None:
            words = [self._operand(dtype, *each) for each in zip(*sides, strict=True)]
            word = self.apply(function_name(op), dtype, *filter(None, words))
        return packing.unpack(self._writer, dtype, [word], 2) if word else None

    def _small_floats(self, dtype: DType, low: Element, high: Element) -> str | None:
        """Two 4-bit floats or two powers of two, as a word of `dtype`."""
        if low.tile.dtype is float4_e2m1fn:
            return self.float4(dtype, self._origins.pattern(low), self._origins.pattern(high))
        if low.tile.dtype is float8_e8m0fnu and dtype is bfloat16:
            return self._powers_of_two(self._origins.pattern(low), self._origins.pattern(high))
        return None

    def float4(self, dtype: DType, low: BitField, high: BitField) -> str:
        return self.apply("mul", dtype, self.tiny_float4(dtype, low, high), float4_factor(dtype))

    def tiny_float4(self, dtype: DType, low: BitField, high: BitField) -> str:
        """Moved to the lowest exponents of `dtype`, each is too small by `float4_factor`."""
        is_level = low.word == high.word and high.shift - low.shift == 16
        size, sign = 1 << (dtype.fraction_bits - 1), 1 << 12
        kept = _joined([7 * size + 8 * sign] * 2)
        if dtype is bfloat16 and is_level and not (low.shift % 4 or low.varying or high.varying):
            # Both floats of a byte get their signs apart at once, the first 4 bits too low.
            word, text = self._word(low), f"lop3.b32 $0, $1, $2, {_FLOAT4_SIZES}, {_CHOOSE};"
            copies = (word << 2, word << 8) if low.shift < 8 else (word >> 6, word)
            both = word.like(self._writer.pure_ptx(text, "i32", *(x.typed for x in copies)))
            return ((both << 4 - low.shift % 8) & kept).name
        word, (place, _) = self._side_by_side(low, high, 8 if is_level else 4)
        # Hidden from LLVM, which would make two shifts of the multiplication that copies them.
        bits = word.like(self._lay(word, _joined([15 << place] * 2), 0))
        if dtype is bfloat16:
            spread = bits * ((size + sign) >> place)
        else:  # the two copies overlap, so a sum would carry
            spread = (bits * (size >> place)) | (bits * (sign >> place))
        return (spread & kept).name

    def _powers_of_two(self, low: BitField, high: BitField) -> str:
        """As exponents, only the two ends are wrong: a zero, and an infinity that must be NaN."""
        word, _ = self._side_by_side(low, high, 8)
        moved = (word & 0x00FF00FF) * (1 << bfloat16.fraction_bits)
        least = word.like(_joined([_bits(LEAST_SCALE, bfloat16)] * 2))
        raised = self._writer.pure_ptx("max.bf16x2 $0, $1, $2;", "i32", moved.typed, least.typed)
        return self.apply("fma", bfloat16, moved.name, "0", raised)

    def _operand(self, dtype: DType, low: Element, high: Element) -> str | None:
        """Two elements as a word of `dtype`, if that surely holds them."""
        if word := self._halves(dtype, self._origins.number(low), self._origins.number(high)):
            return word
        names = [name for each in (low, high) if (name := self._as_half(dtype, each))]
        return packing.pack(self._writer, dtype, names)[0].name if len(names) == 2 else None

    def _as_half(self, dtype: DType, x: Element) -> str | None:
        if x.tile.dtype is dtype:
            return self._origins.chosen(x).name
        if (number := self._origins.constant(x)) is not None:
            is_exact = abs(number) < 2**15 and Literal.of(number, dtype).number == number
            return literal_text(Literal.of(number, dtype)) if is_exact else None
        op, inputs = self._origins.origin(x) or (None, [])
        return inputs[0].name if isinstance(op, Cast) and op.x.dtype is dtype else None

    def _narrowed(self, dtype: DType, low: Element, high: Element) -> str | None:
        """A float32 sum or product of numbers that `dtype` holds, computed in `dtype` instead."""
        first, second = self._origins.origin(low), self._origins.origin(high)
        if low.tile.dtype is not float32 or not first or not second:
            return None
        name = function_name(first[0])
        if name not in ("add", "sub", "mul") or function_name(second[0]) != name:
            return None
        a, b = (self._operand(dtype, *each) for each in zip(first[1], second[1], strict=True))
        return a and b and self.apply(name, dtype, a, b)

    def apply(self, name: str, dtype: DType, *words: str) -> str:
        writer, type = self._writer, f"<2 x {llvm_type(dtype)}>"
        vectors = [writer.pure(f"bitcast i32 {word} to {type}") for word in words]
        if name == "fma":
            intrinsic = f"llvm.fma.v2{'bf16' if dtype is bfloat16 else 'f16'}"
            result = writer.call(type, intrinsic, *(Typed(type, each) for each in vectors))
        else:
            result = writer.pure(f"{_INSTRUCTIONS[name]} {type} {', '.join(vectors)}")
        return writer.pure(f"bitcast {type} {result} to i32")

    def _halves(self, dtype: DType, low: BitField | None, high: BitField | None) -> str | None:
        """Two fields as a word of 16-bit floats."""
        if not (low and high and low.fits(dtype) and high.fits(dtype)):
            return None
        if bool(low.minus) != bool(high.minus):
            return None
        fields, fraction = (low, high), dtype.fraction_bits
        if max(low.bits, high.bits) <= fraction:
            word, places = self._side_by_side(low, high, fraction)
            bases = [1 << (fraction - place) for place in places]
            pairs = list(zip(fields, bases, strict=True))
            if low.minus:
                taken = self._halves(dtype, *(_subtrahend(*pair) for pair in pairs))
            else:
                taken = _constants(dtype, [base - field.bias for field, base in pairs])
            if taken:
                masks = [((1 << f.bits) - 1) << at for f, at in zip(fields, places, strict=True)]
                flips = [f.flip << at for f, at in zip(fields, places, strict=True)]
                laid = _joined([_bits(base, dtype) for base in bases]) | _joined(flips)
                return self.apply("sub", dtype, self._lay(word, _joined(masks), laid), taken)
        if low.minus:
            whole = self._halves(dtype, *(replace(field, minus=None) for field in fields))
            taken = self._halves(dtype, low.minus, high.minus)
            return whole and taken and self.apply("sub", dtype, whole, taken)
        is_byte = dtype is bfloat16 and low.bits == high.bits == 8
        return self._bytes_as_bfloat16(low, high) if is_byte else None

    def _bytes_as_bfloat16(self, low: BitField, high: BitField) -> str | None:
        """Seven bits go over 128. The eighth lands in the exponent, and picks 128 or 256."""
        word, _ = self._side_by_side(low, high, 8)
        base, flips = _joined([_bits(128, bfloat16)] * 2), _joined([low.flip, high.flip])
        rest = self._lay(word, 0x007F007F, base | (flips & 0x007F007F))
        top = self._lay(word, 0x00800080, base | (~flips & 0x00800080))
        signed, biases = self.apply("sub", bfloat16, rest, top), [low.bias + 128, high.bias + 128]
        added = _constants(bfloat16, biases)
        return added and self.apply("add", bfloat16, signed, added) if any(biases) else signed

    def _side_by_side(self, low: BitField, high: BitField, room: int) -> tuple[Word, list[int]]:
        """A word with a field in the lowest `room` bits of each half, and where each starts."""
        distance, bits = high.shift - low.shift, max(low.bits, high.bits)
        if low.word == high.word and not (low.varying or high.varying):
            if distance == 16:
                place = low.shift % 8 if low.shift % 8 + bits <= room else 0
                return self._word(low) >> (low.shift - place), [place, place]
            if 0 < distance <= 16 - low.width and low.shift + bits <= room:
                return self._word(low) * (1 + (1 << (16 - distance))), [low.shift] * 2
        words, places, selector = [], [], Word(self._writer, "i32", "0")
        for half, field in enumerate((low, high)):
            place = field.shift % 8 if field.shift % 8 + field.bits <= room else 0
            words.append(self._word(field) >> (field.shift % 8 - place))
            places.append(place)
            byte = (self._varying(field) >> 3 if field.varying else selector.like(0)) * 0x11
            selector += (byte + (0x11 * (4 * half + field.shift // 8) + 0x10)) * (1 << (8 * half))
        permuted = self._writer.once(
            ("prmt", *(each.name for each in (*words, selector))),
            lambda: self._writer.call(
                "i32", "llvm.nvvm.prmt", *(x.typed for x in (*words, selector))
            ),
        )
        return selector.like(permuted), places

    def _float32(self, field: BitField) -> str | None:
        fraction = float32.fraction_bits
        if field.bits > fraction:
            return None
        place = next(n for n in (field.shift, field.shift % 16, 0) if n + field.bits <= fraction)
        base = 1 << (fraction - place)
        if field.minus:
            subtrahend = _subtrahend(field, base)
            taken = self._float32(subtrahend) if subtrahend.fits(float32) else None
        else:
            is_exact = abs(base - field.bias) <= 2 << fraction
            taken = literal_text(Literal.of(base - field.bias, float32)) if is_exact else None
        if taken is None:
            return None
        word = self._word(field) >> self._varying(field) if field.varying else self._word(field)
        laid = self._lay(
            word >> (field.shift - place),
            ((1 << field.bits) - 1) << place,
            _bits(base, float32) | (field.flip << place),
        )
        number = self._writer.pure(f"bitcast i32 {laid} to float")
        return self._writer.pure(f"fsub float {number}, {taken}")

    def _word(self, field: BitField) -> Word:
        type, name = field.word
        wide = name if type == "i32" else self._writer.pure(f"zext {field.word} to i32")
        return Word(self._writer, "i32", wide)

    def _varying(self, field: BitField) -> Word:
        assert field.varying is not None
        name, least = field.varying
        return Word(self._writer, "i32", name) - least

    def _lay(self, word: Word, mask: int, pattern: int) -> str:
        """`(word & mask) ^ pattern`. Left to itself, ptxas would take two instructions."""
        text = f"lop3.b32 $0, $1, {mask}, {pattern}, {_AND_XOR};"
        return self._writer.pure_ptx(text, "i32", word.typed)

    def _float8(self, source: DType, dtype: DType, elements: list[str]) -> list[str]:
        if source in FLOAT8_PAIRS:  # float16 holds every float8
            word = self._widened_float8(source, *packing.pack(self._writer, source, elements))
            halves = packing.unpack(self._writer, float16, [word], 2)
            return [self._cast(half, float16, dtype) for half in halves]
        instruction = f"cvt.rn.satfinite.{FLOAT8_PAIRS[dtype]}"
        if source is float16:
            inputs, text = packing.pack(self._writer, source, elements), "f16x2 $0, $1;"
        else:
            inputs = [Typed("float", self._cast(x, source, float32)) for x in elements]
            text = "f32 $0, $2, $1;"
        word = self._writer.pure_ptx(f"{instruction}.{text}", "i16", *inputs)
        return packing.unpack(self._writer, dtype, [word], 2)

    def _widened_float8(self, source: DType, pair: Typed) -> str:
        """As a word of float16. With no instruction, each byte becomes the upper one of a half."""
        writer = self._writer
        if self._target.has(Feature.FLOAT8):
            return writer.pure_ptx(f"cvt.rn.f16x2.{FLOAT8_PAIRS[source]} $0, $1;", "i32", pair)
        wide = Typed("i32", writer.pure(f"zext {pair} to i32"))
        word = Word(writer, "i32", writer.pure_ptx("prmt.b32 $0, $1, 0, 0x1404;", "i32", wide))
        if source is float8_e5m2:
            return word.name
        signs, size = _joined([0x8000] * 2), word & _joined([0x7F00] * 2)
        is_nan = (size + _joined([0x0100] * 2)) & signs  # which fills the exponent, once shifted
        small = ((size | is_nan) >> 1) | (word & signs)
        factor = _bits(2 ** (FORMATS[float16].bias - FORMATS[source].bias), float16)
        return self.apply("mul", float16, small.name, str(_joined([factor] * 2)))

    def _cast(self, name: str, source: DType, dtype: DType) -> str:
        op = Cast(Value(TileType(source)), dtype)
        return emit_pointwise(self._writer, self._target, op, [name])


def float4_factor(dtype: DType) -> str:
    factor = _bits(2 ** (FORMATS[dtype].bias - FORMATS[float4_e2m1fn].bias), dtype)
    return str(_joined([factor] * 2))


def _subtrahend(field: BitField, base: int) -> BitField:
    """What to take from `base` plus a field's bits, to leave its number."""
    assert field.minus is not None
    return replace(field.minus, bias=field.minus.bias + base - field.bias)


def _constants(dtype: DType, numbers: Sequence[int]) -> str | None:
    """Two whole numbers as a word of `dtype`, if it holds them."""
    if max(map(abs, numbers)) > 2 << dtype.fraction_bits:
        return None
    return str(_joined([_bits(number, dtype) for number in numbers]))


def _bits(number: float, dtype: DType) -> int:
    return Literal.of(float(number), dtype).bits


def _joined(halves: Sequence[int]) -> int:
    return halves[0] | (halves[1] << 16)
