"""From a kernel's IR to its programs, each made once."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar

from tile import dtypes
from tile.errors import TileCompilerTimeoutError
from tile.ir.core import Function
from tile.ir.printer import format_function
from tile.ir.recursion import room_to_compile
from tile.lowering import program as contract
from tile.lowering.program import Demands, Program, Specialisation
from tile.lowering.target import Target
from tile.ops.memory import Atomic
from tile.passes.origins import written_parameters
from tile.passes.simplify import optimise
from tile.runtime.binding.bounding import Specialisations
from tile.runtime.binding.hints import Hint, demands_on
from tile.runtime.memo import Memo
from tile.runtime.settings import settings

T = TypeVar("T")


class Translation:
    """A kernel's IR for one set of constants, argument types and options, and its programs."""

    def __init__(self, function: Function, options: Mapping[str, Hint] | None = None) -> None:
        self.function, self.options = function, options or {}
        with room_to_compile(function.name):
            optimise(self.function)
        self.written = written_parameters(self.function)
        self._programs: Memo[tuple[Specialisation, str], Program] = Memo()
        self._specialisations = Specialisations(
            [x.type.dtype.itemsize for x in function.parameters]
        )

    @cached_property
    def text(self) -> str:
        with room_to_compile(self.function.name):
            return format_function(self.function)

    @cached_property
    def has_atomics(self) -> bool:
        return any(isinstance(op, Atomic) for op in self.function.body.walk())

    @cached_property
    def places(self) -> str:
        """Notes, assertions and line information name source lines, which the text leaves out."""
        return ";".join(_places(self.function))

    def means(self, other: Translation) -> bool:
        """Whether the two would give the same programs."""
        return self.text == other.text and self.places == other.places

    def program(self, specialisation: Specialisation, target: Target) -> Program:
        key = specialisation, target.name
        return self._programs.get(key, lambda: self._read_or_lower(specialisation, target))

    def program_to_launch(self, exact: Specialisation, target: Target) -> Program:
        """One that may know less than `exact`, if changing shapes have caused many already."""
        return self.program(self._specialisations.choose(exact), target)

    def _read_or_lower(self, specialisation: Specialisation, target: Target) -> Program:
        from tile.runtime.compiling import disk_cache  # which the interpreter never needs

        demands = demands_on(target, self.options)

        def name_of(facts: Specialisation) -> str:
            inputs = self.text, self.places, repr((facts, target, demands))
            return disk_cache.entry_name("program", disk_cache.compiler_version(), *inputs)

        def read(facts: Specialisation) -> Program | None:
            content = disk_cache.read(name_of(facts))
            return _decode(content) if content else None

        other = dataclasses.replace(
            specialisation, has_few_blocks=not specialisation.has_few_blocks
        )
        twin = self._programs.find((other, target.name)) or read(other)
        if known := (twin if twin and not twin.depends_on_blocks else read(specialisation)):
            return known
        lower = partial(_lower, specialisation=specialisation, target=target, demands=demands)
        program = compile_in_time(self.function, lower)
        disk_cache.write(name_of(specialisation), _encode(program))
        return program


def _places(function: Function) -> Iterator[str]:
    """Where each op is, then what called it, as far as a place that has been numbered already."""
    numbers: dict[int, int] = {}
    for op in function.body.walk():
        for place in op.loc.chain() if op.loc else ():
            if id(place) in numbers:
                yield f"#{numbers[id(place)]}"
                break
            numbers[id(place)] = len(numbers)
            yield f"{place.file}:{place.line}:{place.column}"
        yield ""


def _lower(
    function: Function, specialisation: Specialisation, target: Target, demands: Demands
) -> Program:
    from tile.lowering.compiler import lower  # loads LLVM

    return lower(function, specialisation, target, demands)


def compile_in_time(function: Function, back_end: Callable[[Function], T]) -> T:
    """Run a back end, for as long as `compiler_timeout` allows."""

    def lower() -> T:
        with room_to_compile(function.name):
            return back_end(function)

    seconds = settings.get().compiler_timeout
    if seconds is None:
        return lower()

    from concurrent.futures import Future

    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(lower())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        return future.result(seconds)
    except TimeoutError:
        raise TileCompilerTimeoutError(
            f"compiling {function.name} took more than {seconds} seconds",
            hint="Use smaller tiles, or give compiler_timeout more time.",
        ) from None


# An entry on disk can name these classes, and no others.
_RECORDS: dict[str, Any] = {
    name: cls for name, cls in vars(contract).items() if dataclasses.is_dataclass(cls)
}


def _encode(value: Any) -> Any:
    if isinstance(value, dtypes.DType):
        return {"class": "DType", "name": value.name}
    if dataclasses.is_dataclass(value):
        fields = {name: _encode(field) for name, field in vars(value).items()}
        return {"class": type(value).__name__, **fields}
    return [_encode(item) for item in value] if isinstance(value, tuple) else value


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        fields = {name: _decode(field) for name, field in value.items()}
        kind = fields.pop("class")
        if kind == "DType":
            return next(each for each in dtypes.DTYPES if each.name == fields["name"])
        return _RECORDS[kind](**fields)
    return tuple(map(_decode, value)) if isinstance(value, list) else value
