"""Writes a host function as LLVM IR. Every value is a 64-bit `Term`, pointers included."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from tile.runtime.host.machine_code import ENTRY
from tile.runtime.terms import Number, Term

WORD = 8
BYTES_OFFSET = bytes.__basicsize__ - 1  # from a `bytes` object to its contents

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "sdiv", "%": "srem"}
_ARITHMETIC |= {"&": "and", "|": "or", "<<": "shl", ">>": "ashr"}
_COMPARISONS = {"<": "slt", "<=": "sle", ">": "sgt", ">=": "sge", "==": "eq", "!=": "ne"}


def address_of(data: bytes) -> int:
    return id(data) + BYTES_OFFSET


def _operand(value: Number) -> str:
    return value.name if isinstance(value, Term) else str(int(value))


class HostWriter:
    """The function names no symbol. What it needs of this process, it reads from a table of words,
    so the same machine code serves other objects and other processes.

    `table_address` must be set before `constant` is used.
    """

    def __init__(self, parameters: int) -> None:
        self.parameters = [Term(self, f"%p{index}") for index in range(parameters)]
        self.table: list[int] = []
        self.table_address: Number = None
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._truths: dict[str, str] = {}  # the single bit behind each comparison
        self._numbers = itertools.count()

    def _value(self, instruction: str, lines: list[str] | None = None) -> str:
        name = f"%v{next(self._numbers)}"
        (self._lines if lines is None else lines).append(f"{name} = {instruction}")
        return name

    def _term(self, instruction: str) -> Term:
        return Term(self, self._value(instruction))

    def _pointer(self, address: Number) -> str:
        return self._value(f"inttoptr i64 {_operand(address)} to ptr")

    def _truth(self, condition: Number) -> str:
        word = _operand(condition)
        return self._truths.get(word) or self._value(f"icmp ne i64 {word}, 0")

    def operate(self, symbol: str, left: Number, right: Number) -> Term:
        operands = f"i64 {_operand(left)}, {_operand(right)}"
        if symbol in _ARITHMETIC:
            return self._term(f"{_ARITHMETIC[symbol]} {operands}")
        truth = self._value(f"icmp {_COMPARISONS[symbol]} {operands}")
        word = self._term(f"zext i1 {truth} to i64")
        self._truths[word.name] = truth
        return word

    def select(self, condition: Term, chosen: Number, otherwise: Number) -> Term:
        choices = f"i64 {_operand(chosen)}, i64 {_operand(otherwise)}"
        return self._term(f"select i1 {self._truth(condition)}, {choices}")

    def constant(self, word: int) -> Term:
        """A word that may differ between functions of the same text, such as an address."""
        self.table.append(word)
        return self.load(self.table_address + WORD * (len(self.table) - 1))

    def buffer(self, size: int, alignment: int = WORD) -> Term:
        """The address of bytes on the stack."""
        pointer = self._value(f"alloca [{size} x i8], align {alignment}", self._prologue)
        return Term(self, self._value(f"ptrtoint ptr {pointer} to i64", self._prologue))

    def variable(self) -> Term:
        """The address of a word on the stack, which is 0 when the function starts."""
        pointer = self._value("alloca i64", self._prologue)
        self._prologue.append(f"store i64 0, ptr {pointer}")
        return Term(self, self._value(f"ptrtoint ptr {pointer} to i64", self._prologue))

    def array(self, values: list[Number], size: int = WORD) -> Term:
        """The address of these values on the stack, with `size` bytes for each."""
        address = self.buffer(size * max(1, len(values)))
        for index, value in enumerate(values):
            self.store(address + size * index, value, size)
        return address

    def load(self, address: Number, size: int = WORD, *, signed: bool = True) -> Term:
        loaded = self._term(f"load i{8 * size}, ptr {self._pointer(address)}, align 1")
        extend = "sext" if signed else "zext"
        return loaded if size == WORD else self._term(f"{extend} i{8 * size} {loaded} to i64")

    def store(self, address: Number, value: Number, size: int = WORD) -> None:
        """The lowest `size` bytes of `value`."""
        stored = _operand(value)
        if size < WORD:
            stored = self._value(f"trunc i64 {stored} to i{8 * size}")
        self._lines.append(f"store i{8 * size} {stored}, ptr {self._pointer(address)}, align 1")

    def add_atomically(self, address: Number, amount: int) -> None:
        self._value(f"atomicrmw add ptr {self._pointer(address)}, i64 {amount} seq_cst")

    def call(self, function: Number, *arguments: Number, size: int = WORD) -> Term:
        """Call a C function of integers and pointers, whose result has `size` bytes."""
        listed = ", ".join(f"i64 {_operand(each)}" for each in arguments)
        result = self._term(f"call i{8 * size} {self._pointer(function)}({listed})")
        return result if size == WORD else self._term(f"sext i{8 * size} {result} to i64")

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def place(self, label: str) -> None:
        """The code before it falls through."""
        self._lines += f"br label %{label}", f"{label}:"

    def jump(self, label: str, condition: Number = True) -> None:
        self._branch(condition, label, following := self.label())
        self._lines.append(f"{following}:")

    def unless(self, condition: Number, label: str) -> None:
        """Jump if the condition is false."""
        self._branch(condition, following := self.label(), label)
        self._lines.append(f"{following}:")

    def _branch(self, condition: Number, chosen: str, otherwise: str) -> None:
        if isinstance(condition, Term):
            truth = self._truth(condition)
            self._lines.append(f"br i1 {truth}, label %{chosen}, label %{otherwise}")
        else:
            self._lines.append(f"br label %{chosen if condition else otherwise}")

    @contextmanager
    def when(self, condition: Number) -> Iterator[None]:
        """Terms that are made inside cannot be used afterwards, except through memory."""
        self.unless(condition, end := self.label())
        yield
        self.place(end)

    @contextmanager
    def loop(self, count: Number) -> Iterator[Term]:
        self.store(counter := self.variable(), 0)
        self.place(again := self.label())
        with self.when((index := self.load(counter)) < count):
            yield index
            self.store(counter, index + 1)
            self.jump(again)

    def leave(self, result: Number) -> None:
        self._lines += f"ret i64 {_operand(result)}", f"{self.label()}:"

    def packed_table(self) -> bytes:
        return struct.pack(f"{len(self.table)}Q", *(word % 2**64 for word in self.table))

    def text(self) -> str:
        parameters = ", ".join(f"i64 {each}" for each in self.parameters)
        # Vector constants and jump tables would lie outside the code.
        attributes = 'nounwind noimplicitfloat "no-jump-tables"="true"'
        head = f"define i64 @{ENTRY}({parameters}) {attributes} {{"
        return "\n".join([head, *self._prologue, *self._lines, "unreachable", "}"])
