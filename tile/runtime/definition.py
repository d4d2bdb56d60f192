"""A kernel's function and options, and the steps from a call's values to a launch."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

from tile.errors import Location, TileError, TileInternalError, TileSyntaxError
from tile.frontend import capture_source, translate
from tile.frontend.objects import UnreadAttribute
from tile.interop.streams import stream_handle
from tile.interop.writes import note_writes
from tile.lowering.target import find_target
from tile.runtime.binding.arguments import Binding
from tile.runtime.binding.byte_order import write_back
from tile.runtime.binding.facts import specialise
from tile.runtime.binding.grid import Grid, checked_grid
from tile.runtime.binding.hints import Hint, check_hints, demands_on, obeyed
from tile.runtime.binding.parameters import Rule
from tile.runtime.binding.watching import Variant, Variants
from tile.runtime.compiling.translation import Translation
from tile.runtime.launch.general import Launched, run
from tile.runtime.tracing.stand_ins import StandIns

if TYPE_CHECKING:
    from os import PathLike
    from pathlib import Path

    from tile.runtime.compiling.compiled import CompiledKernel

MAX_TRANSLATIONS = 128  # per kernel


class Definition:
    """What the runtime works with. `kernel` and `TunedKernel` are its public faces."""

    def __init__(
        self, function: FunctionType, hints: dict[str, Hint], rules: dict[str, Rule]
    ) -> None:
        capture_source(function)
        self.function, self.hints, self.rules = function, hints, rules
        self.signature = inspect.signature(function, follow_wrapped=False)
        self.translations: Variants[Translation] = Variants(MAX_TRANSLATIONS)

    def with_hints(self, hints: dict[str, Hint]) -> Definition:
        check_hints(hints)
        return Definition(self.function, hints, self.rules)

    def export(
        self, folder: str | PathLike[str], values: Sequence[Any], arch: Any, name: str | None
    ) -> tuple[Path, Path]:
        from tile.runtime.export.exporting import export

        self.bind(values := StandIns().of(values))  # for its errors
        name = self.function.__name__ if name is None else name
        return export(folder, name, arch, self.rules, values, self.translate)

    def compile(self, values: Sequence[Any], arch: str) -> CompiledKernel:
        from tile.runtime.compiling.compiled import CompiledKernel

        binding = self.bind(StandIns().of(values))
        target, translation = find_target(arch), self.translate(binding)
        program = translation.program(specialise(binding.arguments), target)
        demands = demands_on(target, translation.options)
        return CompiledKernel(
            self.function.__name__, target.name, translation.text, program, demands
        )

    def values(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """One value for each parameter."""
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return list(bound.arguments.values())

    def bind(
        self, values: Sequence[Any], stream: int | None = None, *, as_cutile: bool = False
    ) -> Binding:
        code = self.function.__code__
        if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            raise TileSyntaxError(
                "a kernel cannot take *args or **kwargs",
                Location(code.co_filename, code.co_name, code.co_firstlineno),
                hint="Pass a tuple instead.",
            )
        while True:
            binding = Binding(self.rules, values, stream, as_cutile=as_cutile)
            if not (binding.has_objects and self._reads_more(binding)):
                return binding

    def _reads_more(self, binding: Binding) -> bool:
        """Only translating tells which attributes of an object the kernel needs."""
        try:
            self.variant(binding)
        except TileError as error:  # any other is for the caller to meet
            return isinstance(error, UnreadAttribute)
        return False

    def translate(self, binding: Binding) -> Translation:
        return self.variant(binding).value

    def variant(self, binding: Binding) -> Variant[Translation]:
        """The translation for these arguments, and for what the kernel now reads from outside."""
        known, subject = self.translations, (self.function, binding.template)

        def compute() -> Translation:
            new = Translation(translate(*subject), obeyed(self.hints))
            return next((old for old in known.under(binding.key) if old.means(new)), new)

        return known.find(binding.key) or known.compute(binding.key, subject, compute)

    def grid(self, grid: Any, values: Sequence[Any]) -> Grid:
        if callable(grid):
            grid = grid(dict(zip(self.rules, values, strict=True)))
        return checked_grid(grid)

    def launch(
        self, grid: Any, stream: Any, values: Sequence[Any], *, as_cutile: bool = False
    ) -> Launched | None:
        extents = self.grid(grid, values)
        handle = None if stream is None else stream_handle(stream)
        binding = self.bind(values, handle, as_cutile=as_cutile)
        try:
            variant = self.variant(binding)
            translation, arguments = variant.value, binding.arguments
            if 0 not in extents:
                note_writes(x.owner for i in translation.written for x in arguments[i].views)
            launched = run(translation, arguments, extents, handle)
            write_back(view for i in translation.written for view in arguments[i].views)
        except TileInternalError:
            raise
        except TileError as error:
            raise error.with_traceback(None) from error.__cause__  # it names the user's own lines
        return launched and launched._replace(is_current=variant.is_current)
