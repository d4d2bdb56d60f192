"""Pointwise ops on vectors.

An elementwise function needs no code for the CPU. Its LLVM code for the GPU is widened to vectors,
with the C library in place of libdevice. Where that code is PTX, its float64 code serves.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from string import Template

from tile.dtypes import DType, Kind, float32, float64
from tile.errors import TileInternalError
from tile.ir.core import Op, Region, Value
from tile.lowering.cpu.buffers import read_items
from tile.lowering.cpu.composites import COMPOSITES
from tile.lowering.cpu.conversions import cast, flushed, sum_to_odd
from tile.lowering.cpu.mathematics import C_LIBRARY, VECTORISED, from_c_library
from tile.lowering.cpu.vectors import Code, Ramp, Vector, aligned, element_of, vector_type
from tile.ops.assembly import InlinePtx
from tile.ops.creation import Literal
from tile.ops.pointwise import Bitcast, Cast, Elementwise, Llvm, Pointwise, ScalarFunction
from tile.ops.rounding import DIRECTED, LEAST_NORMAL, is_narrow
from tile.ops.tables import Lookup, Table
from tile.ops.views import Broadcast

Formula = Callable[..., Vector]

_ELEMENT = r"\b(?:i1|i8|i16|i32|i64|float|double)\b"
_LIBDEVICE_CALL = re.compile(r"@__nv_(\w+?)(?:\$f)?\(")


def has_vector_code(op: Op) -> bool:
    """Whether `compute` takes an op."""
    match op:
        case Elementwise():
            return op.rounding not in DIRECTED and bool(_formula(op.function, op.inputs[-1].dtype))
        case InlinePtx():
            return is_lanewise(op.reference_body())
    return isinstance(op, Cast | Bitcast | Lookup)


def instructions_for(op: Op, lanes: int) -> int:
    """Roughly what one vector of an op takes."""
    if not isinstance(op, Elementwise):
        return 1
    if op.function.name in VECTORISED:
        return 16
    found = op.function.code(op.inputs[-1].dtype)
    return 32 * lanes if found and _LIBDEVICE_CALL.search(found[0].text) else 1


def is_lanewise(region: Region) -> bool:
    """Whether `compute_region` takes a region: each element depends on that element alone."""
    uniform: set[Value] = set()
    for op in region.ops:
        is_uniform = uniform.issuperset(op.operands)
        if not (has_vector_code(op) or (isinstance(op, Literal | Broadcast) and is_uniform)):
            return False
        uniform.update(op.results if is_uniform else ())
    return True


def constant(code: Code, op: Literal) -> Vector:
    if op.dtype.kind is Kind.BOOL:
        return code.constant(op.bits, "i1")
    return code.constant(op.bits, f"i{8 * op.dtype.itemsize}").view(element_of(op.dtype))


def compute(op: Pointwise, inputs: Sequence[Vector]) -> Vector:
    match op:
        case Elementwise():
            result = _elementwise(op, inputs)
            return replace(result, ramp=_ramp(op.function.name, inputs))
        case Cast():
            return cast(inputs[0], op.x.dtype, op.dtype, op.rounding)
        case Bitcast():
            return inputs[0].view(element_of(op.dtype))
        case Lookup():
            return _looked_up(op.table, inputs[0])
        case InlinePtx():
            return compute_region(op.reference_body(), inputs, {})[op.output]
    raise TileInternalError(f"no vector code for {type(op).__name__}", op.loc)


def compute_region(
    region: Region, arguments: Sequence[Vector], outside: Mapping[Value, Sequence[Vector]]
) -> list[Vector]:
    known = dict(zip(region.arguments, arguments, strict=True))

    def find(value: Value) -> Vector:
        return known.get(value) or outside[value][0]

    for op in region.ops:
        if isinstance(op, Literal):
            known[op.result] = constant(arguments[0].code, op)
        else:
            inputs = [find(each) for each in op.operands]
            known[op.result] = compute(op, inputs) if isinstance(op, Pointwise) else inputs[0]
    return [find(each) for each in region.yields]


def _looked_up(table: Table, index: Vector) -> Vector:
    code, name = index.code, f"@table{table.digest}"
    if name not in code.declarations:
        contents = f'[{len(table.data)} x i8] c"' + "\\" + table.data.hex("\\") + '"'
        code.declarations[name] = f"{name} = private constant {contents}"
    inside = index.call("smax", 0).call("smin", table.items.size - 1)
    return read_items(Vector(code, "ptr", 1, name), table.dtype, inside)


def _ramp(name: str, inputs: Sequence[Vector]) -> Ramp | None:
    """Indices that count along the lanes let a gather read a run of memory."""
    if name not in ("add", "sub", "mul") or not any(x.ramp for x in inputs):
        return None
    x, y = (each.ramp or (Ramp(each, 0) if each.lanes == 1 else None) for each in inputs)
    if x is None or y is None:
        return None
    if name == "add":
        return Ramp(x.first + y.first, x.step + y.step)
    if name == "sub":
        return Ramp(x.first - y.first, x.step - y.step)
    factor = inputs[0].number or inputs[1].number
    return Ramp(x.first * y.first, (x.step + y.step) * factor) if factor else None


def _elementwise(op: Elementwise, inputs: Sequence[Vector]) -> Vector:
    function, dtype = op.function, op.inputs[-1].dtype
    formula = _formula(function, dtype)
    assert formula is not None
    if not op.flush_to_zero:
        return formula(*inputs)
    inputs = [flushed(x) for x in inputs]
    result = flushed(formula(*inputs))
    if function.error is None or len(inputs) == 1:
        return result
    # The GPU rounds to 24 bits before it looks at the size. Doubling shows what that gives.
    scaled = function.addends or (0,)
    doubled = formula(*(x * 2.0 if k in scaled else x for k, x in enumerate(inputs)))
    was_below = abs(result).test("oeq", LEAST_NORMAL) & (abs(doubled) < 2 * LEAST_NORMAL)
    return was_below.select(result * 0.0, result)


@cache
def _formula(function: ScalarFunction, dtype: DType) -> Formula | None:
    """The code of a function for operands of `dtype`, if it has any that a CPU can run."""
    found = function.code(dtype)
    if found is None:
        return None
    code, computed_in = found
    if is_narrow(dtype) and function.name == "fma":
        return _through(float64, lambda x, y, z: sum_to_odd(x * y, z), function, dtype)
    if is_narrow(dtype) and Kind.ANY not in function.gpu:
        return _through(float32, _formula(function, float32), function, dtype)
    if dtype.kind is Kind.FLOAT and function.name in VECTORISED:
        return VECTORISED[function.name]
    if dtype is float32 and function.name in COMPOSITES:
        return _through(float64, COMPOSITES[function.name], function, dtype)
    if isinstance(code, Llvm) and _is_portable(code):
        return partial(_expand, code, computed_in)
    if dtype is float32:
        return _through(float64, _formula(function, float64), function, dtype)
    return None


def _through(
    wide: DType, formula: Formula | None, function: ScalarFunction, dtype: DType
) -> Formula | None:
    if formula is None:
        return None

    def widened(*inputs: Vector) -> Vector:
        result = formula(*(cast(x, dtype, wide) for x in inputs))
        return result if function.is_test else cast(result, wide, dtype)

    return widened


def _is_portable(code: Llvm) -> bool:
    callees = re.findall(r"@(?!llvm\.(?!nvvm))\S+?\(", code.text)
    calls = [_LIBDEVICE_CALL.fullmatch(each) for each in callees]
    has_narrow_floats = re.search(r"\b(half|bfloat)\b", code.text)
    return all(call and call[1] in C_LIBRARY for call in calls) and not has_narrow_floats


def _expand(code: Llvm, dtype: DType, *inputs: Vector) -> Vector:
    operands = aligned(*inputs)
    writer, lanes = operands[0].code, operands[0].lanes
    values = dict(zip("xyz", operands, strict=False))
    for name, element, instruction in _steps(code, dtype, lanes):
        text = instruction.substitute({key: value.name for key, value in values.items()})
        if call := _LIBDEVICE_CALL.search(instruction.template):
            arguments = re.findall(r"(splat \(.*?\)|[^ ]+?)(?:,|\)$)", text.partition("(")[2])
            function = VECTORISED.get(call[1], partial(from_c_library, call[1]))
            values[name] = function(*(Vector(writer, element, lanes, x) for x in arguments))
        else:
            values[name] = writer.vector(element, lanes, text)
    return values[""]


@cache
def _steps(code: Llvm, dtype: DType, lanes: int) -> list[tuple[str, str, Template]]:
    """Each line as the name that it defines, its element, and an instruction on vectors."""
    sign = "s" if dtype.kind is Kind.SIGNED else "u"
    names = {"T": element_of(dtype), "bits": dtype.bitwidth, "s": sign, "f": ""}
    # LLVM finds an intrinsic's suffix itself. Its `maxnum` leaves the order of the zeros open.
    text = re.sub(r"\.(\$suffix|\$T|[if]\d+)(?=[.(])", "", code.text)
    text = re.sub(r"llvm\.(min|max)num", r"llvm.\1imumnum", Template(text).safe_substitute(names))
    lines = [line.strip().rpartition(" = ") for line in text.splitlines() if line.strip()]
    return [
        (name.lstrip("$"), _result_element(line), Template(_on_vectors(line, lanes)))
        for name, _, line in lines
    ]


def _result_element(instruction: str) -> str:
    if instruction.startswith(("icmp", "fcmp")):
        return "i1"
    is_last = instruction.startswith("select") or " to " in instruction
    return str(re.findall(_ELEMENT, instruction)[-1 if is_last else 0])


def _on_vectors(instruction: str, lanes: int) -> str:
    """Types become vectors, and a constant takes the type that was named last."""
    if lanes == 1:
        return instruction
    element = ""

    def widen(match: re.Match[str]) -> str:
        nonlocal element
        if re.fullmatch(_ELEMENT, match[0]):
            element = match[0]
            return vector_type(element, lanes)
        return f"splat ({element} {match[0]})"

    # The last operand of an intrinsic such as `abs` is a flag, and no vector.
    operands, flag = re.split(r"(?=(?:, i1 (?:true|false)\))?$)", instruction, maxsplit=1)
    return re.sub(rf"{_ELEMENT}|(?<= )(?:-?\d[\w.+-]*|true\b|false\b)", widen, operands) + flag
