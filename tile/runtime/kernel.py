"""Kernel objects, and the two ways to launch them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, TypeAlias

from tile.errors import Location, TileError, TileInternalError, TileSyntaxError
from tile.frontend import capture_source, translate
from tile.frontend.objects import UnreadAttribute
from tile.interop.autograd import note_writes
from tile.interop.streams import stream_handle
from tile.interop.tracing import traceable, traced_as, under_dynamo, untraced
from tile.lowering.target import find_target
from tile.runtime.binding.arguments import Binding
from tile.runtime.binding.byte_order import write_back
from tile.runtime.binding.facts import specialise
from tile.runtime.binding.grid import Grid, checked_grid
from tile.runtime.binding.hints import Hint, check_hints, demands_on, obeyed
from tile.runtime.binding.methods import BoundKernel, bound_to
from tile.runtime.binding.parameters import Rule, parameter_rules
from tile.runtime.binding.watching import Variant, Variants
from tile.runtime.compiling.translation import Translation
from tile.runtime.launch.general import Launched, run
from tile.runtime.launch.launchers import Launchers
from tile.runtime.tracing.launches import (
    has_traced,
    record_launch,
    trace_entry,
    trace_launch,
    trace_subscript,
)
from tile.runtime.tracing.stand_ins import StandIns

if TYPE_CHECKING:
    from os import PathLike
    from pathlib import Path

    from tile.runtime.compiling.compiled import CompiledKernel

Extents: TypeAlias = SupportsIndex | tuple[SupportsIndex, ...]
GridLike: TypeAlias = Extents | Callable[[dict[str, Any]], Extents]

MAX_TRANSLATIONS = 128  # per kernel


@untraced
class kernel:
    """A function that says what one block computes. Launch it as `f[grid](*args)`.

    The options `warps`, `stages`, `blocks_per_sm` and `cluster` are obeyed, or refused with the
    reason. `num_ctas`, `occupancy`, `opt_level` and `num_worker_warps` are only hints.
    """

    def __new__(cls, function: Callable[..., Any] | None = None, /, **hints: Hint) -> Any:
        check_hints(hints)
        return partial(cls, **hints) if function is None else super().__new__(cls)

    def __init__(self, function: Callable[..., Any] | None = None, /, **hints: Hint) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"@tile.kernel takes a plain Python function, not {function!r}")
        self._set_up(function, hints, parameter_rules(function))

    @classmethod
    def _restore(cls, function: Any, hints: dict[str, Hint], rules: dict[str, Rule]) -> kernel:
        """Without evaluating the annotations again: the names that they use may be gone."""
        restored: kernel = cls.__new__(cls, function, **hints)
        restored._set_up(function, hints, rules)
        return restored

    def _set_up(
        self, function: FunctionType, hints: dict[str, Hint], rules: dict[str, Rule]
    ) -> None:
        capture_source(function)
        self._pyfunc, self._hints, self._rules = function, hints, rules
        self._translations: Variants[Translation] = Variants(MAX_TRANSLATIONS)
        self._launchers = Launchers(function, self._launch, takes_stream=False)
        trace_entry(self, self._launchers.entry, takes_stream=False)
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        self._presets = ({x.name: x.default for x in parameters if x.default is not x.empty},)
        self.__doc__ = function.__doc__

    @cached_property
    def _cutile_launchers(self) -> Launchers:
        return Launchers(self._pyfunc, partial(self._launch, as_cutile=True), takes_stream=True)

    @traced_as(trace_subscript)
    def __getitem__(self, grid: GridLike) -> Callable[..., None]:
        """`grid` is an integer, a tuple of them, or a function of the dict of bound arguments."""
        if grid is None:
            checked_grid(grid)
        return MethodType(self._launchers.entry, grid)  # a `partial` that is quicker to make

    @traced_as(bound_to)
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return bound_to(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self._pyfunc.__name__
        raise TypeError(f"a kernel cannot be called directly; launch it as {name}[grid](...)")

    def __iter__(self) -> NoReturn:
        raise TypeError("a kernel is not iterable")  # or Python would subscript it for ever

    def __repr__(self) -> str:
        return f"<tile.kernel {self._pyfunc.__qualname__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from tile.runtime.pickling import reduce_kernel

        return reduce_kernel(self)

    def replace_hints(self, **hints: Hint) -> kernel:
        """A new kernel with those options changed."""
        return self._restore(self._pyfunc, self._hints | hints, self._rules)

    def compile(self, /, *args: Any, arch: str = "sm_90", **kwargs: Any) -> CompiledKernel:
        """Compile for these arguments, with no GPU and no launch.

        A NumPy array, or a meta or fake tensor, stands for a device array of the same dtype,
        strides and alignment.
        """
        return self._compile(self._bind(StandIns().of(self._values(args, kwargs))), arch)

    def export(
        self,
        folder: str | PathLike[str],
        /,
        *args: Any,
        arch: str | Sequence[str] = ("sm_80", "sm_90"),
        name: str | None = None,
        **constants: Any,
    ) -> tuple[Path, Path]:
        """Write NAME.h and NAME.c, which need only the CUDA driver, and return their paths.

        The arguments give dtypes, ranks and constants. The C function takes any shapes and strides.
        """
        return self._export(folder, self._values(args, constants), arch, name)

    def _export(
        self, folder: str | PathLike[str], values: Sequence[Any], arch: Any, name: str | None
    ) -> tuple[Path, Path]:
        from tile.runtime.export.exporting import export

        self._bind(values := StandIns().of(values))  # for its errors
        name = self._pyfunc.__name__ if name is None else name
        return export(folder, name, arch, self._rules, values, self._translate)

    def _compile(self, binding: Binding, arch: str) -> CompiledKernel:
        from tile.runtime.compiling.compiled import CompiledKernel

        target, translation = find_target(arch), self._translate(binding)
        program = translation.program(specialise(binding.arguments), target)
        demands = demands_on(target, translation.options)
        return CompiledKernel(
            self._pyfunc.__name__, target.name, translation.text, program, demands
        )

    def _values(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """One value for each parameter."""
        bound = inspect.signature(self._pyfunc, follow_wrapped=False).bind(*args, **kwargs)
        bound.apply_defaults()
        return list(bound.arguments.values())

    def _bind(
        self, values: Sequence[Any], stream: int | None = None, *, as_cutile: bool = False
    ) -> Binding:
        code = self._pyfunc.__code__
        if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            raise TileSyntaxError(
                "a kernel cannot take *args or **kwargs",
                Location(code.co_filename, code.co_name, code.co_firstlineno),
                hint="Pass a tuple instead.",
            )
        while True:
            binding = Binding(self._rules, values, stream, as_cutile=as_cutile)
            if not (binding.has_objects and self._reads_more(binding)):
                return binding

    def _reads_more(self, binding: Binding) -> bool:
        """Only translating tells which attributes of an object the kernel needs."""
        try:
            self._variant(binding)
        except TileError as error:  # any other is for the caller to meet
            return isinstance(error, UnreadAttribute)
        return False

    def _translate(self, binding: Binding) -> Translation:
        return self._variant(binding).value

    def _variant(self, binding: Binding) -> Variant[Translation]:
        """The translation for these arguments, and for what the kernel now reads from outside."""
        known, subject = self._translations, (self._pyfunc, binding.template)

        def compute() -> Translation:
            new = Translation(translate(*subject), obeyed(self._hints))
            return next((old for old in known.under(binding.key) if old.means(new)), new)

        return known.find(binding.key) or known.compute(binding.key, subject, compute)

    def _grid(self, grid: Any, values: Sequence[Any]) -> Grid:
        if callable(grid):
            grid = grid(dict(zip(self._rules, values, strict=True)))
        return checked_grid(grid)

    def _launch(
        self, grid: Any, stream: Any, values: Sequence[Any], *, as_cutile: bool = False
    ) -> Launched | None:
        if has_traced(values):
            given = dict(zip(self._rules, values, strict=True))
            record_launch(self, stream, grid, given, as_cutile=as_cutile)
            return None
        extents = self._grid(grid, values)
        handle = None if stream is None else stream_handle(stream)
        binding = self._bind(values, handle, as_cutile=as_cutile)
        try:
            variant = self._variant(binding)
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


@traceable
def launch(
    stream: Any,
    grid: GridLike,
    kernel: Any,
    kernel_args: Sequence[Any],
    /,
    *,
    programmatic_dependent_launch: bool = False,
) -> None:
    """Queue `kernel` on `stream`, or with None on the current stream of the arrays' library.

    A kernel starts early whenever that is safe, so the last flag changes nothing. As in cuTile,
    and unlike in `kernel[grid](...)`, a NumPy float64 counts as a Python float.
    """
    if type(kernel) is BoundKernel and isinstance(kernel_args, tuple | list):
        return kernel.launch(launch, stream, grid, kernel_args)
    if under_dynamo():
        return trace_launch(kernel, stream, grid, kernel_args, {}, True)
    try:
        spread = kernel._cutile_launchers.spread
    except AttributeError:
        raise TypeError(f"{kernel!r} is not a kernel; decorate it with @tile.kernel") from None
    if not isinstance(kernel_args, (tuple, list)):
        raise TypeError(
            f"kernel_args must be a tuple or a list, not a {type(kernel_args).__name__}"
        )
    spread(grid, stream, kernel_args)
