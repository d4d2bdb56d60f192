"""Writes the body of an LLVM function as text, with structured control flow."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Lines = list[Any]  # strings, and nested lists that can still be filled in

CONSTRAINTS = {
    "i1": "b",
    "i16": "h",
    "i32": "r",
    "i64": "l",
    "ptr": "l",
    "float": "f",
    "double": "d",
}


class Typed(NamedTuple):
    """An LLVM value with its type."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Writer:
    def __init__(self) -> None:
        self.entry: Lines = []
        self.lines: Lines = []
        self.declarations: dict[str, str] = {}
        self.suffix = ""  # the debug location, which ends every instruction
        self.block = "entry"
        self.ptx_version = 0  # that some instruction needs, if the target's own does not serve
        # What has been computed on every path to this point, and so can be used again.
        self.known: ChainMap[Hashable, Any] = ChainMap()
        self._numbers = count()

    def require_ptx(self, version: int) -> None:
        self.ptx_version = max(self.ptx_version, version)

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def statement(self, text: str) -> None:
        self.lines.append(text + self.suffix)

    def value(self, text: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {text}{self.suffix}")
        return name

    def recall(self, key: Hashable) -> Any:
        for scope in self.known.maps:
            if key in scope:
                return scope[key]
        return None

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Emit `compute` unless its result under `key` is already at hand."""
        result: T | None = self.recall(key)
        if result is None:
            result = self.known[key] = compute()
        return result

    def pure(self, text: str) -> str:
        """Like `value`, for an instruction whose repeats can share one result."""
        return self.once(text, lambda: self.value(text))

    def call(self, result: str, function: str, *arguments: str | Typed) -> str:
        """Call an intrinsic or a library function. Each argument is a type, then a value."""
        if function not in self.declarations:
            types = ", ".join(str(argument).rsplit(" ", 1)[0] for argument in arguments)
            self.declarations[function] = f"declare {result} @{function}({types})"
        return self._call(result, f"@{function}({', '.join(map(str, arguments))})")

    def _call(self, result: str, callee: str) -> str:
        if result != "void":
            return self.value(f"call {result} {callee}")
        self.statement(f"call void {callee}")
        return ""

    def asm(
        self, text: str, constraints: str, *arguments: str, result: str = "void", pure: bool = False
    ) -> str:
        """Inline PTX. Unless `pure`, it keeps its place among other such code."""
        if text.count(";") > 1:  # or a result may get the register of an input that is read later
            constraints = constraints.replace("=", "=&")
        if not pure:
            constraints = ",".join(filter(None, [constraints, "~{memory}"]))
        effect, attributes = ("", "nounwind memory(none)") if pure else ("sideeffect ", "#1")
        call = f'asm {effect}"{text}", "{constraints}"({", ".join(arguments)}) {attributes}'
        return self._call(result, call)

    def pure_ptx(self, text: str, result: str, *inputs: Typed) -> str:
        """PTX that only computes `$0` from its inputs. Repeats share one result."""
        constraints = ",".join([f"={CONSTRAINTS[result]}", *(CONSTRAINTS[x.type] for x in inputs)])
        return self.once(
            (text, *inputs),
            lambda: self.asm(text, constraints, *map(str, inputs), result=result, pure=True),
        )

    def hidden(self, value: Typed) -> str:
        """A copy that LLVM cannot see through, and so neither analyses nor moves."""
        return self.ptx(_move(value), value, outputs=[value.type])[0]

    def apart(self, value: Typed) -> str:
        """A copy that LLVM cannot see through, but may move and share."""
        return self.pure_ptx(_move(value), value.type, value)

    def ptx(
        self,
        text: str,
        *inputs: Any,
        outputs: Sequence[str] = (),
        updates: Sequence[Typed] = (),
        when: str = "true",
    ) -> list[str]:
        """A PTX instruction with an effect, run by the threads for which `when` holds.

        Operands are numbered from `$0`: first the results, which are either fresh `outputs` (types)
        or `updates` (values changed in place), then the `inputs`, which have `type` and `name`.
        """
        types = [*outputs, *(each.type for each in updates)]
        arguments = [Typed(each.type, each.name) for each in inputs]
        if when != "true":
            text = f"@${len(types) + len(arguments)} {text}"
            arguments.append(Typed("i1", when))
        constraints = [f"={CONSTRAINTS[type]}" for type in types]
        constraints += [CONSTRAINTS[each.type] for each in arguments]
        constraints += map(str, range(len(updates)))
        result = "{" + ", ".join(types) + "}" if len(types) > 1 else types[0] if types else "void"
        name = self.asm(
            text, ",".join(constraints), *map(str, (*arguments, *updates)), result=result
        )
        if len(types) < 2:
            return [name] * len(types)
        return [self.value(f"extractvalue {result} {name}, {i}") for i in range(len(types))]

    def fence_schedule(self) -> None:
        """An instruction that does nothing, and that ptxas moves no other across."""
        self.ptx("pmevent 0;")

    def select(self, condition: str, type: str, yes: str, no: str) -> str:
        if condition == "true" or yes == no:
            return yes
        return self.pure(f"select i1 {condition}, {type} {yes}, {type} {no}")

    def all_of(self, *conditions: str) -> str:
        result = "true"
        for condition in conditions:
            if condition != "true":
                result = (
                    condition if result == "true" else self.pure(f"and i1 {result}, {condition}")
                )
        return result

    def any_of(self, first: str, *others: str) -> str:
        for other in others:
            first = self.pure(f"or i1 {first}, {other}")
        return first

    def placeholder(self) -> Lines:
        """A place in the text that can be filled in later."""
        lines: Lines = []
        self.lines.append(lines)
        return lines

    @contextmanager
    def at(self, lines: Lines, known: ChainMap[Hashable, Any]) -> Iterator[None]:
        """Write straight-line code into a placeholder, knowing only what was known there."""
        saved, self.lines, self.known = (self.lines, self.known), lines, known
        yield
        self.lines, self.known = saved

    def _start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    def _nested(self, body: Callable[[], T]) -> T:
        self.known = self.known.new_child()
        result = body()
        self.known = self.known.parents
        return result

    def branch(
        self,
        condition: str,
        then: Callable[[], Sequence[Typed] | None],
        otherwise: Callable[[], Sequence[Typed] | None] = lambda: None,
    ) -> list[str]:
        """Emit both arms, and merge the values that they return."""
        starts, after = (self.fresh(), self.fresh()), self.fresh()
        self.statement(f"br i1 {condition}, label %{starts[0]}, label %{starts[1]}")
        arms = []
        for start, body in zip(starts, (then, otherwise), strict=True):
            self._start(start)
            values = self._nested(body)
            arms.append((values or (), self.block))
            self.statement(f"br label %{after}")
        self._start(after)
        (first, first_end), (second, second_end) = arms
        return [
            self.value(f"phi {a.type} [{a.name}, %{first_end}], [{b.name}, %{second_end}]")
            for a, b in zip(first, second, strict=True)
        ]

    def repeat(
        self, initial: Sequence[Typed], body: Callable[[list[str]], tuple[str, Sequence[str]]]
    ) -> Sequence[str]:
        """A do-while loop. `body` maps the carried values to a condition and their next values."""
        before, head, after = self.block, self.fresh(), self.fresh()
        self.statement(f"br label %{head}")
        self._start(head)
        phis, carried = self.placeholder(), [f"%{self.fresh()}" for _ in initial]
        again, updated = self._nested(lambda: body(carried))
        for name, first, later in zip(carried, initial, updated, strict=True):
            phis.append(
                f"{name} = phi {first.type} [{first.name}, %{before}], [{later}, %{self.block}]"
            )
        self.statement(f"br i1 {again}, label %{head}, label %{after}, !llvm.loop !0")
        self._start(after)
        return updated

    def text(self) -> str:
        return "\n".join(_flatten([self.entry, self.lines]))


def operand_list(first: int, length: int) -> str:
    """A braced list of inline-assembly operands, such as `{$2, $3}`."""
    return "{" + ", ".join(f"${first + i}" for i in range(length)) + "}"


def _flatten(lines: Lines) -> Iterator[str]:
    for line in lines:
        if isinstance(line, str):
            yield line
        else:
            yield from _flatten(line)


def _move(integer: Typed) -> str:
    return f"mov.b{integer.type.removeprefix('i')} $0, $1;"
