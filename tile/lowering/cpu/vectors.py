"""LLVM values with Python's operators, and the writer that they add their instructions to."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple, TypeAlias

from tile.dtypes import DType, bool_, float32, float64, tfloat32
from tile.lowering.cpu.program import Processor
from tile.lowering.emit.writer import Typed, Writer

Operand: TypeAlias = "Vector | int | float"

_ELEMENTS: dict[DType, str] = {bool_: "i1", float32: "float", tfloat32: "float", float64: "double"}
_BITS = {"float": 32, "double": 64, "half": 16, "ptr": 64}


def element_of(dtype: DType) -> str:
    """How a register holds a dtype. Floats of fewer than 32 bits are held as their bits."""
    return _ELEMENTS.get(dtype, f"i{8 * dtype.itemsize}")


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Ramp(NamedTuple):
    """Integers that count from `first` in steps of `step`, and wrap as their type does."""

    first: Vector
    step: int


@dataclass(frozen=True, slots=True)
class Vector:
    """A value in each of some lanes. One with a single lane stands for that value in all lanes.

    Integers compare and shift as signed, and floats compare as ordered. A pointer adds bytes.
    """

    code: Code = field(compare=False)
    element: str
    lanes: int
    name: str
    ramp: Ramp | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    @property
    def bits(self) -> int:
        return _BITS.get(self.element) or int(self.element[1:])

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def number(self) -> int | None:
        """Its value, if it is an integer constant."""
        return int(self.name) if self.name.lstrip("-").isdecimal() else None

    def like(self, other: Operand) -> Vector:
        """A Python number takes this one's type."""
        return other if isinstance(other, Vector) else self.code.constant(other, self.element)

    def spread(self, lanes: int) -> Vector:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        if not self.name.startswith("%"):
            return Vector(self.code, self.element, lanes, f"splat ({self})")
        type = vector_type(self.element, lanes)
        first = self.code.pure(f"insertelement {type} poison, {self}, i32 0")
        text = f"shufflevector {type} {first}, {type} poison, <{lanes} x i32> zeroinitializer"
        return self.code.vector(self.element, lanes, text)

    def shuffled(self, lanes: Sequence[int], following: Vector | None = None) -> Vector:
        """Some of its lanes. Those of `following` are numbered after its own."""
        if len(lanes) == 1:
            return self.code.vector(self.element, 1, f"extractelement {self}, i32 {lanes[0]}")
        text = f"shufflevector {self}, {following or self}, {self.code.numbers(lanes, 'i32')}"
        return self.code.vector(self.element, len(lanes), text)

    def halves(self) -> list[Vector]:
        return [self.shuffled(range(k, k + self.lanes // 2)) for k in (0, self.lanes // 2)]

    def split(self, lanes: int = 1) -> list[Vector]:
        """Each lane by itself. Through memory, which LLVM must not undo, that takes no shuffles."""
        if self.lanes == 1:
            return [self] * lanes
        code, size = self.code, self.bits // 8
        memory = code.spill_room(size * self.lanes)
        code.statement(f"store volatile {self}, {memory}, align {size}")
        texts = (f"load volatile {self.element}, {memory + k * size}" for k in range(self.lanes))
        return [code.effect(self.element, 1, text) for text in texts]

    def convert(self, instruction: str, element: str) -> Vector:
        if element == self.element:
            return self
        text = f"{instruction} {self} to {vector_type(element, self.lanes)}"
        return self.code.vector(element, self.lanes, text)

    def resized(self, element: str, is_signed: bool = True) -> Vector:
        """An integer of another width."""
        is_shorter = int(element[1:]) < self.bits
        return self.convert("trunc" if is_shorter else "sext" if is_signed else "zext", element)

    def view(self, element: str = "") -> Vector:
        """The same bits as another type, by default as an integer."""
        return self.convert("bitcast", element or f"i{self.bits}")

    def apply(self, instruction: str, other: Operand, element: str = "") -> Vector:
        x, y = aligned(self, self.like(other))
        return self.code.vector(element or x.element, x.lanes, f"{instruction} {x}, {y.name}")

    def test(self, predicate: str, other: Operand) -> Vector:
        return self.apply(f"{'fcmp' if self.is_float else 'icmp'} {predicate}", other, "i1")

    def call(self, intrinsic: str, *others: Operand) -> Vector:
        """An intrinsic whose operands and result have one type."""
        operands = aligned(self, *map(self.like, others))
        text = f"call {operands[0].type} @llvm.{intrinsic}({', '.join(map(str, operands))})"
        return self.code.vector(self.element, operands[0].lanes, text)

    def select(self, yes: Vector, no: Operand) -> Vector:
        if self.number is not None:
            return yes if self.number else yes.like(no)
        condition, yes, other = aligned(self, yes, yes.like(no))
        return self.code.vector(yes.element, yes.lanes, f"select {condition}, {yes}, {other}")

    def anywhere(self) -> Vector:
        """Whether a condition holds in some lane."""
        if self.lanes == 1:
            return self
        return self.code.vector("i1", 1, f"call i1 @llvm.vector.reduce.or({self})")

    def __add__(self, other: Operand) -> Vector:
        if self.element == "ptr":
            return self.indexed("i8", self.code.index(other))
        other = self.like(other)
        if self.number is not None and other.number is not None:
            return self.like(self.number + other.number)
        if 0 in (self.number, other.number):
            return other if self.number == 0 else self
        return self.apply("fadd" if self.is_float else "add", other)

    def __mul__(self, other: Operand) -> Vector:
        other = self.like(other)
        if self.number is not None and other.number is not None:
            return self.like(self.number * other.number)
        if 0 in (self.number, other.number):
            return self.like(0)
        if 1 in (self.number, other.number):
            return other if self.number == 1 else self
        return self.apply("fmul" if self.is_float else "mul", other)

    def indexed(self, element: str, index: Vector) -> Vector:
        """A pointer, moved by so many elements."""
        if index.number == 0:
            return self
        lanes = max(self.lanes, index.lanes)
        return self.code.vector("ptr", lanes, f"getelementptr {element}, {self}, {index}")

    def __sub__(self, other: Operand) -> Vector:
        return self.apply("fsub" if self.is_float else "sub", other)

    def __truediv__(self, other: Operand) -> Vector:
        return self.apply("fdiv", other)

    def __neg__(self) -> Vector:
        if self.is_float:
            return self.code.vector(self.element, self.lanes, f"fneg {self}")
        return self.like(0) - self

    def __abs__(self) -> Vector:
        return self.call("fabs")

    def __and__(self, other: Operand) -> Vector:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Vector:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Vector:
        return self.apply("xor", other)

    def __invert__(self) -> Vector:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Vector:
        return self.apply("shl", other)

    def __rshift__(self, other: Operand) -> Vector:
        return self.apply("ashr", other)

    def __lt__(self, other: Operand) -> Vector:
        return self.test("olt" if self.is_float else "slt", other)

    def __le__(self, other: Operand) -> Vector:
        return self.test("ole" if self.is_float else "sle", other)

    def __gt__(self, other: Operand) -> Vector:
        return self.test("ogt" if self.is_float else "sgt", other)

    def __ge__(self, other: Operand) -> Vector:
        return self.test("oge" if self.is_float else "sge", other)

    def is_nan(self) -> Vector:
        return self.test("uno", self)

    def load(self, element: str, lanes: int = 1) -> Vector:
        text = f"load {vector_type(element, lanes)}, {self}, align 1"
        return self.code.effect(element, lanes, text)

    def load_atomically(self, element: str) -> Vector:
        size = self.code.constant(0, element).bits // 8
        return self.code.effect(
            element, 1, f"load atomic {element}, {self} monotonic, align {size}"
        )

    def modify(self, instruction: str, x: Vector) -> Vector:
        """Update memory atomically, and give its old value."""
        return self.code.effect(x.element, 1, f"atomicrmw {instruction} {self}, {x} monotonic")

    def prefetch(self, level: int = 1) -> None:
        """Into a level of the cache. The address need not exist."""
        self.code.statement(f"call void @llvm.prefetch({self}, i32 0, i32 {4 - level}, i32 1)")

    def store(self, value: Vector) -> None:
        self.code.statement(f"store {value}, {self}, align 1")


def aligned(*vectors: Vector) -> list[Vector]:
    lanes = max(each.lanes for each in vectors)
    return [each.spread(lanes) for each in vectors]


Results = Sequence[Vector] | None


class Code(Writer):
    """The body of a function for the CPU."""

    def __init__(self, processor: Processor) -> None:
        super().__init__()
        self.processor = processor
        self._variable_bytes = 0
        self._spill_rooms: dict[int, Vector] = {}

    def vector(self, element: str, lanes: int, instruction: str) -> Vector:
        """The result of an instruction whose repeats can share it."""
        return Vector(self, element, lanes, self.pure(instruction))

    def effect(self, element: str, lanes: int, instruction: str) -> Vector:
        return Vector(self, element, lanes, self.value(instruction))

    def constant(self, number: float, element: str = "i64") -> Vector:
        if element == "float":
            (number,) = struct.unpack("f", struct.pack("f", number))
        if element in ("float", "double"):
            return Vector(self, element, 1, f"0x{struct.pack('>d', number).hex()}")
        sign = 1 << (int(element[1:]) - 1)
        return Vector(self, element, 1, str((int(number) + sign) % (2 * sign) - sign))

    def index(self, number: Operand) -> Vector:
        return number if isinstance(number, Vector) else self.constant(number)

    def numbers(self, numbers: Sequence[int], element: str) -> Vector:
        listed = ", ".join(f"{element} {each}" for each in numbers)
        return Vector(self, element, len(numbers), f"<{listed}>")

    def ramp(self, first: Vector, step: int, lanes: int) -> Vector:
        if step == 0 or lanes == 1:
            return first
        steps = self.numbers([lane * step for lane in range(lanes)], first.element)
        return replace(first + steps, ramp=Ramp(first, step))

    def joined(self, lanes: Sequence[Vector]) -> Vector:
        if len(lanes) == 1:
            return lanes[0]
        result = Vector(self, lanes[0].element, len(lanes), "poison")
        for number, lane in enumerate(lanes):
            text = f"insertelement {result}, {lane}, i32 {number}"
            result = self.vector(result.element, result.lanes, text)
        return result

    def every(self, *conditions: Vector) -> Vector:
        open_ones = [each for each in conditions if not each.number]
        return reduce(Vector.__and__, open_ones) if open_ones else self.constant(True, "i1")

    def stack(self, size: int, alignment: int = 8) -> Vector:
        """So many bytes on the stack, which LLVM keeps in registers if it can."""
        name = f"%{self.fresh()}"
        self.entry.append(f"{name} = alloca [{size} x i8], align {alignment}")
        return Vector(self, "ptr", 1, name)

    def variable(self, size: int) -> Vector:
        """Stack memory that starts as zeros, and keeps its value from one block to the next."""
        self._variable_bytes += size
        return Vector(self, "ptr", 1, "%variables") + (self._variable_bytes - size)

    def text(self) -> str:
        return (
            f"%variables = alloca [{self._variable_bytes} x i8], align 8\n"
            f"call void @llvm.memset(ptr %variables, i8 0, i64 {self._variable_bytes}, i1 false)\n"
        ) + super().text()

    def spill_room(self, size: int) -> Vector:
        """Stack memory that any few instructions may use for themselves."""
        if size not in self._spill_rooms:
            self._spill_rooms[size] = self.stack(size, math.gcd(size, 64))
        return self._spill_rooms[size]

    def call_outlined(self, body: Callable[..., Vector], *arguments: Vector) -> Vector:
        """Give an int64 function one copy of its code, however often it is called."""
        name = f"@{body.__name__}"
        if name not in self.declarations:
            own = Code(self.processor)
            parameters = [Vector(own, x.element, x.lanes, f"%{own.fresh()}") for x in arguments]
            own.statement(f"ret {body(*parameters)}")
            head = f"define internal i64 {name}({', '.join(map(str, parameters))}) nounwind"
            self.declarations[name] = f"{head} {{\n{own.text()}\n}}"
        return self.effect("i64", 1, f"call i64 {name}({', '.join(map(str, arguments))})")

    def when(
        self,
        condition: Vector,
        then: Callable[[], Results],
        otherwise: Callable[[], Results] = lambda: None,
    ) -> list[Vector]:
        """Emit both arms, and merge what they return."""
        merged: list[Vector] = []

        def arm(body: Callable[[], Results]) -> list[Typed]:
            merged[:] = body() or ()
            return [Typed(each.type, each.name) for each in merged]

        names = self.branch(condition.name, lambda: arm(then), lambda: arm(otherwise))
        return self._renamed(merged, names)

    def until(
        self, initial: Sequence[Vector], body: Callable[..., tuple[Vector, Sequence[Vector]]]
    ) -> list[Vector]:
        """`body` takes the carried values, and returns whether it is done and their next ones."""

        def trip(names: list[str]) -> tuple[str, list[str]]:
            is_done, updated = body(*self._renamed(initial, names))
            pairs = zip(updated, initial, strict=True)
            return (~is_done).name, [new.spread(old.lanes).name for new, old in pairs]

        return self._renamed(initial, self.repeat([Typed(x.type, x.name) for x in initial], trip))

    def loop(self, count: Operand, body: Callable[..., Results], *initial: Vector) -> list[Vector]:
        """Make `count` trips, at least one. `body` takes an index, and maps the carried values."""
        if self.index(count).number == 1:
            return list(body(self.constant(0), *initial) or ())

        def trip(index: Vector, *carried: Vector) -> tuple[Vector, list[Vector]]:
            updated = body(index, *carried) or ()
            return (index + 1).test("eq", count), [index + 1, *updated]

        return self.until([self.constant(0), *initial], trip)[1:]

    def jump_if(self, condition: Vector, label: str) -> None:
        after = self.fresh()
        self.statement(f"br {condition}, label %{label}, label %{after}")
        self._start(after)

    def arrive_at(self, label: str) -> None:
        """Begin the code that `jump_if` goes to. It may use nothing computed after the jumps."""
        self.statement(f"br label %{label}")
        self._start(label)
        self.known.clear()

    def _renamed(self, models: Sequence[Vector], names: Sequence[str]) -> list[Vector]:
        pairs = zip(models, names, strict=True)
        return [Vector(self, model.element, model.lanes, name) for model, name in pairs]
