"""LLVM IR for one element of a pointwise op. The code of each function is beside its meaning."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping, Sequence
from functools import cache
from string import Template

from tile.dtypes import (
    DType,
    Kind,
    bfloat16,
    bool_,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int32,
    tfloat32,
)
from tile.enums import RoundingMode
from tile.errors import TileInternalError
from tile.lowering.emit.assembly import emit_inline_ptx
from tile.lowering.emit.small_floats import decoding, encoding
from tile.lowering.emit.tables import emit_lookup
from tile.lowering.emit.writer import Typed, Writer
from tile.lowering.target import Feature, Target
from tile.ops.assembly import InlinePtx
from tile.ops.creation import Literal
from tile.ops.pointwise import Bitcast, Cast, Code, Elementwise, Llvm, Pointwise, Ptx
from tile.ops.rounding import DIRECTED
from tile.ops.tables import Lookup

_SPECIAL_TYPES: dict[DType, str] = {
    bool_: "i1",
    float16: "half",
    bfloat16: "bfloat",
    float32: "float",
    tfloat32: "float",
    float64: "double",
}
_BOTH_WAYS = RoundingMode.RM, RoundingMode.RP
FLOAT8_PAIRS: dict[DType, str] = {float8_e4m3fn: "e4m3x2", float8_e5m2: "e5m2x2"}


def llvm_type(dtype: DType) -> str:
    """How a register holds a dtype: bool as i1, tfloat32 as float and smaller floats as i8."""
    return _SPECIAL_TYPES.get(dtype, f"i{8 * dtype.itemsize}")


def literal_text(op: Literal) -> str:
    match llvm_type(op.dtype):
        case "i1":
            return "true" if op.bits else "false"
        case "half":
            return f"0xH{op.bits:04X}"
        case "bfloat":
            return f"0xR{op.bits:04X}"
        case "double":
            return f"0x{op.bits:016X}"
        case "float":
            return f"0x{_float_as_double_bits(op.bits):016X}"
    sign = 1 << (8 * op.dtype.itemsize - 1)
    return str((op.bits ^ sign) - sign)


def _float_as_double_bits(bits: int) -> int:
    """LLVM spells a float as the double of equal value. A NaN must keep its payload."""
    if bits & 0x7F800000 == 0x7F800000:
        return (bits >> 31 << 63) | (0x7FF << 52) | ((bits & 0x7FFFFF) << 29)
    return int.from_bytes(struct.pack(">d", *struct.unpack(">f", bits.to_bytes(4))))


def emit_pointwise(writer: Writer, target: Target, op: Pointwise, inputs: Sequence[str]) -> str:
    """Compute one element of the result, with no control flow. Repeats share one result."""
    emitter = _Emitter(writer, target, op)
    match op:
        case Elementwise():
            return emitter.function(op, inputs)
        case Cast():
            return emitter.cast(inputs[0], op.x.dtype, op.dtype, op.rounding)
        case Bitcast():
            return emitter.convert("bitcast", inputs[0], op.x.dtype, op.dtype)
        case Lookup():
            return emit_lookup(writer, op, inputs[0], llvm_type(op.result.dtype))
        case InlinePtx():
            typed = [
                Typed(llvm_type(x.dtype), name) for x, name in zip(op.inputs, inputs, strict=True)
            ]
            return emit_inline_ptx(writer, op, typed, llvm_type(op.result.dtype))
    raise TileInternalError(f"no code for {type(op).__name__}", op.loc)


def _modifier(mode: RoundingMode | None) -> str:
    return f".{(mode or RoundingMode.RN).name.lower()}"


def _ptx_type(dtype: DType) -> str:
    letter = {Kind.SIGNED: "s", Kind.UNSIGNED: "u"}.get(dtype.kind, "f")
    return f".{'b' if dtype is bfloat16 else ''}{letter}{dtype.bitwidth}"


@cache
def _type_names(dtype: DType) -> Mapping[str, str]:
    """What the placeholders of `Llvm` code stand for."""
    is_float = dtype.kind is Kind.FLOAT
    return {
        "T": llvm_type(dtype),
        "bits": str(dtype.bitwidth),
        "suffix": _ptx_type(dtype)[1:] if is_float else llvm_type(dtype),
        "s": "s" if dtype.kind is Kind.SIGNED else "u",
        "f": "f" if dtype is float32 else "",
    }


@cache
def _llvm_steps(code: Llvm, dtype: DType) -> list[tuple[str, Template]]:
    """Each line as the name that it defines and an instruction that lacks only its operands."""
    text = Template(code.text).safe_substitute(_type_names(dtype))
    lines = [line.strip().rpartition(" = ") for line in text.splitlines() if line.strip()]
    return [(name.lstrip("$"), Template(instruction)) for name, _, instruction in lines]


@cache
def _assembly(code: Ptx, dtype: DType, mode: RoundingMode | None, flush: bool) -> str:
    """PTX code as inline assembly, in a scope that declares its temporaries."""
    modifiers = {
        "type": _ptx_type(dtype),
        "rounding": _modifier(mode),
        "ftz": ".ftz" if flush else "",
    }
    text = Template(code.text).safe_substitute(modifiers)
    text = re.sub(
        r"(?<=, )-?\d+(\.\d+(e-\d+)?|e-\d+)",
        lambda number: "0f" + struct.pack(">f", float(number[0])).hex().upper(),
        text,
    )
    operands = {"r": "$0", "x": "$1", "y": "$2", "z": "$3"}
    temporaries = {
        name: f"t_{name}" for name in Template(text).get_identifiers() if name not in operands
    }
    predicates = re.findall(r"setp\S* \$(\w+)", text)
    lines = [f".reg .{'pred' if name in predicates else 'b32'} t_{name}" for name in temporaries]
    lines += filter(
        None, map(str.strip, Template(text).substitute(operands | temporaries).split("\n"))
    )
    body = "; ".join(lines) + ";"
    return body if len(lines) == 1 else f"{{ {body} }}"


class _Emitter:
    def __init__(self, writer: Writer, target: Target, op: Pointwise) -> None:
        self.writer, self.target, self.op = writer, target, op

    def function(self, op: Elementwise, inputs: Sequence[str]) -> str:
        function, dtype = op.function, op.inputs[-1].dtype
        found = function.code(dtype)
        assert found is not None
        code, wide = found
        if op.flush_to_zero or op.rounding not in (None, *function.modes[:1]):
            assert function.modal is not None
            code, wide = function.modal, float64 if dtype is float64 else float32
        elif dtype is bfloat16 and function.name == "fma" and not self.target.has(Feature.BFLOAT16):
            assert function.modal is not None  # LLVM would round twice
            operands = [self.to_float32(x, dtype) for x in inputs]
            ends = [self.expand(function.modal, float32, operands, mode) for mode in _BOTH_WAYS]
            return self.from_float32(self.odd_one(ends), dtype, None)
        operands = [self.cast(x, dtype, wide) for x in inputs]
        result = self.expand(code, wide, operands, op.rounding, op.flush_to_zero)
        mode = op.rounding if op.rounding in DIRECTED else None
        return result if function.is_test else self.cast(result, wide, dtype, mode)

    def expand(
        self,
        code: Code,
        dtype: DType,
        operands: Sequence[str],
        mode: RoundingMode | None = None,
        flush: bool = False,
    ) -> str:
        if isinstance(code, Ptx):
            type = llvm_type(dtype)
            return self.asm(_assembly(code, dtype, mode, flush), type, type, *operands)
        names = dict(zip("xyz", operands, strict=False))
        for name, instruction in _llvm_steps(code, dtype):
            names[name] = self.instruction(instruction.substitute(names))
        return names[""]

    def instruction(self, text: str) -> str:
        if not text.startswith("call "):
            return self.writer.pure(text)
        result, function, arguments = re.split(r" @|\(", text.removeprefix("call ")[:-1])
        return self.writer.once(
            text, lambda: self.writer.call(result, function, *arguments.split(", "))
        )

    def asm(self, text: str, result: str, type: str, *operands: str) -> str:
        return self.writer.pure_ptx(text, result, *(Typed(type, x) for x in operands))

    def convert(self, instruction: str, x: str, source: DType, target: DType) -> str:
        old, new = llvm_type(source), llvm_type(target)
        return x if old == new else self.writer.pure(f"{instruction} {old} {x} to {new}")

    def cast(self, x: str, source: DType, target: DType, mode: RoundingMode | None = None) -> str:
        if source is target:
            return x
        if source.kind in Kind.ANY_FLOAT and source is not float64:
            x, source = self.to_float32(x, source), float32
        is_float = source.kind is Kind.FLOAT
        if target is bool_:
            return self.expand(
                Llvm("fcmp une $T $x, 0.0" if is_float else "icmp ne $T $x, 0"), source, [x]
            )
        sign = _type_names(source)["s"]
        if target.kind in Kind.INTEGER and source is float32 and target.bitwidth <= 32:
            # These saturate and give 0 for NaN by themselves, which LLVM does not know.
            whole = self.asm(
                f"cvt.rzi.{_type_names(target)['s']}{target.bitwidth}.f32 $0, $1;",
                "i32",
                "float",
                x,
            )
            return self.convert("trunc", whole, int32, target)
        if target.kind in Kind.INTEGER and is_float:
            names = _type_names(target)
            call = f"call {names['T']} @llvm.fpto{names['s']}i.sat.{names['T']}.$suffix($T $x)"
            return self.expand(Llvm(call), source, [x])
        if target.kind in Kind.INTEGER:
            extend = "sext" if source.kind is Kind.SIGNED else "zext"
            return self.convert(
                "trunc" if target.bitwidth < source.bitwidth else extend, x, source, target
            )
        if target is float64:
            return self.convert("fpext" if is_float else f"{sign}itofp", x, source, target)

        if source is float32:
            return self.from_float32(x, target, mode)
        if target is float32 and mode in DIRECTED:
            return self.rounded_to_float32(x, source, mode)
        # An integer that float32 must round is beyond the range of float16 and float8 anyway.
        rounds_twice = is_float or (source.bitwidth >= 32 and target in (bfloat16, tfloat32))
        if target is not float32 and rounds_twice:
            return self.from_float32(self.to_odd_float32(x, source), target, mode)
        x = self.convert("fptrunc" if is_float else f"{sign}itofp", x, source, float32)
        return self.from_float32(x, target, mode)

    def rounded_to_float32(self, x: str, source: DType, mode: RoundingMode | None) -> str:
        text = f"cvt{_modifier(mode)}.f32{_ptx_type(source)} $0, $1;"
        return self.asm(text, "float", llvm_type(source), x)

    def to_odd_float32(self, x: str, source: DType) -> str:
        return self.odd_one([self.rounded_to_float32(x, source, mode) for mode in _BOTH_WAYS])

    def odd_one(self, neighbours: Sequence[str]) -> str:
        """Of a number's two float32 neighbours, the odd one rounds as the number would."""
        choice = Llvm("""
            $pattern = bitcast float $x to i32
            $is_odd = trunc i32 $pattern to i1
            select i1 $is_odd, float $x, float $y
        """)
        return self.expand(choice, float32, neighbours)

    def to_float32(self, x: str, source: DType) -> str:
        if source in FLOAT8_PAIRS and self.target.has(Feature.FLOAT8):
            pair = self.writer.pure(f"zext i8 {x} to i16")
            halves = self.asm(f"cvt.rn.f16x2.{FLOAT8_PAIRS[source]} $0, $1;", "i32", "i16", pair)
            low = self.writer.pure(f"trunc i32 {halves} to i16")
            x, source = self.writer.pure(f"bitcast i16 {low} to half"), float16
        elif source.itemsize == 1:
            return self.expand(decoding(source), float32, [x])
        return self.convert("fpext", x, source, float32)

    def from_float32(self, x: str, target: DType, mode: RoundingMode | None) -> str:
        mode = mode or RoundingMode.RN
        if target in FLOAT8_PAIRS and self.target.has(Feature.FLOAT8):
            text = f"cvt.rn.satfinite.{FLOAT8_PAIRS[target]}.f32 $0, $1, $1;"
            return self.writer.pure(f"trunc i16 {self.asm(text, 'i16', 'float', x)} to i8")
        if target.itemsize == 1:
            return self.expand(encoding(target, mode), float32, [x])
        if target is float16 and mode in DIRECTED:
            bits = self.asm(f"cvt{_modifier(mode)}.f16.f32 $0, $1;", "i16", "float", x)
            return self.writer.pure(f"bitcast i16 {bits} to half")
        if target is float16 and mode is RoundingMode.RA:
            # The source is a narrow float, so this nudge moves only the ties across a boundary.
            x = self.writer.pure(f"fmul float {x}, 0x3FF0000020000000")
        elif (
            target is tfloat32
            and mode is RoundingMode.RN
            and self.target.has(Feature.TFLOAT32_TO_EVEN)
        ):
            bits = self.asm("cvt.rn.tf32.f32 $0, $1;", "i32", "float", x)
            return self.writer.pure(f"bitcast i32 {bits} to float")
        elif target is tfloat32 or (target is bfloat16 and mode is not RoundingMode.RN):
            x = self.expand(_shortened(target.fraction_bits, mode), float32, [x])
        return self.convert("fptrunc", x, float32, target)


@cache
def _shortened(fraction_bits: int, mode: RoundingMode) -> Llvm:
    """Round a float32 to fewer fraction bits, by adding to its bit pattern and masking it."""
    dropped = float32.fraction_bits - fraction_bits
    unit = 1 << dropped
    increment = {
        RoundingMode.RN: f"add i32 $last, {unit // 2 - 1}",
        RoundingMode.RA: f"add i32 0, {unit // 2}",
        RoundingMode.RZ: "add i32 0, 0",
        RoundingMode.RM: f"select i1 $is_negative, i32 {unit - 1}, i32 0",
        RoundingMode.RP: f"select i1 $is_negative, i32 0, i32 {unit - 1}",
    }[mode]
    return Llvm(f"""
        $pattern = bitcast float $x to i32
        $kept = lshr i32 $pattern, {dropped}
        $last = and i32 $kept, 1
        $is_negative = icmp slt i32 $pattern, 0
        $increment = {increment}
        $sum = add i32 $pattern, $increment
        $masked = and i32 $sum, {-unit}
        $rounded = bitcast i32 $masked to float
        $is_nan = fcmp uno float $x, $x
        select i1 $is_nan, float 0x7FF8000000000000, float $rounded
    """)
