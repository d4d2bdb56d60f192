"""Integer arithmetic for addresses and counters, written with Python's operators."""

from __future__ import annotations

from dataclasses import dataclass

from tile.lowering.emit.writer import Typed, Writer
from tile.lowering.target import Feature, Target


@dataclass(eq=False, slots=True)  # not frozen, which would take three times as long to make
class Word:
    """A 32-bit or 64-bit integer. Division and `>>` are unsigned; comparisons are signed."""

    writer: Writer
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def typed(self) -> Typed:
        return Typed(self.type, self.name)

    def like(self, name: str | int) -> Word:
        return Word(self.writer, self.type, str(name))

    def _apply(self, instruction: str, other: Word | int, neutral: str = "") -> Word:
        if _name(other) == neutral:
            return self
        return self.like(self.writer.pure(f"{instruction} {self}, {_name(other)}"))

    def __add__(self, other: Word | int) -> Word:
        return self.like(_name(other)) if self.name == "0" else self._apply("add", other, "0")

    def __sub__(self, other: Word | int) -> Word:
        return self._apply("sub", other, "0")

    def __mul__(self, other: Word | int) -> Word:
        return self.like(0) if "0" in (self.name, _name(other)) else self._apply("mul", other, "1")

    def __floordiv__(self, other: Word | int) -> Word:
        return self._apply("udiv", other, "1")

    def __mod__(self, other: Word | int) -> Word:
        return self._apply("urem", other)

    def __and__(self, other: Word | int) -> Word:
        return self._apply("and", other)

    def __or__(self, other: Word | int) -> Word:
        return self._apply("or", other, "0")

    def __xor__(self, other: Word | int) -> Word:
        return self._apply("xor", other, "0")

    def __lshift__(self, other: Word | int) -> Word:
        return self._apply("shl", other, "0")

    def __rshift__(self, other: Word | int) -> Word:
        return self._apply("lshr", other, "0")

    def test(self, predicate: str, other: Word | int) -> str:
        return self.writer.pure(f"icmp {predicate} {self}, {_name(other)}")

    def __lt__(self, other: Word | int) -> str:
        return self.test("slt", other)

    def __le__(self, other: Word | int) -> str:
        return self.test("sle", other)

    def __gt__(self, other: Word | int) -> str:
        return self.test("sgt", other)

    def __ge__(self, other: Word | int) -> str:
        return self.test("sge", other)

    def equals(self, other: Word | int) -> str:
        return self.test("eq", other)

    def where(self, condition: str, otherwise: Word | int) -> Word:
        return self.like(self.writer.select(condition, self.type, self.name, _name(otherwise)))

    def clamp(self, low: Word | int, high: Word | int) -> Word:
        raised = self.where(self > low, low)
        return raised.where(raised < high, high)

    def to(self, type: str) -> Word:
        """Sign-extend or truncate."""
        if type == self.type or not self.name.startswith("%"):
            return Word(self.writer, type, self.name)
        instruction = "sext" if type == "i64" else "trunc"
        return Word(self.writer, type, self.writer.pure(f"{instruction} {self} to {type}"))


def _name(operand: Word | int) -> str:
    return operand.name if isinstance(operand, Word) else str(operand)


class Variable:
    """A 32-bit counter that outlives loops and branches."""

    def __init__(self, writer: Writer, first: int = 0) -> None:
        self.writer, self.slot = writer, f"%{writer.fresh()}"
        writer.entry += [f"{self.slot} = alloca i32", f"store i32 {first}, ptr {self.slot}"]

    def get(self) -> Word:
        return Word(self.writer, "i32", self.writer.value(f"load i32, ptr {self.slot}"))

    def set(self, value: Word) -> None:
        self.writer.statement(f"store {value}, ptr {self.slot}")


class LateConstant:
    """A number that code may use before it is chosen, such as a buffer's address."""

    def __init__(self, writer: Writer) -> None:
        self.word = Word(writer, "i32", f"%{writer.fresh()}")

    def bind(self, value: int, base: str = "0") -> None:
        self.word.writer.entry.append(f"{self.word.name} = add i32 {base}, {value}")


def special_register(writer: Writer, name: str) -> Word:
    read = f"llvm.nvvm.read.ptx.sreg.{name}"
    return Word(writer, "i32", writer.once(read, lambda: writer.call("i32", read)))


def uniform(word: Word, target: Target) -> Word:
    """Lane 0's word, where the others have the same or zero. It shows ptxas that lanes agree."""
    text = "redux.sync.or.b32 $0, $1, -1;"
    if not target.has(Feature.WARP_REDUCE):
        text = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return word.like(word.writer.ptx(text, word, outputs=["i32"])[0])
