"""Kernel objects, and the two ways to launch them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, TypeAlias

from tile.interop.tracing import traceable, traced_as, under_dynamo, untraced
from tile.runtime.binding.grid import checked_grid
from tile.runtime.binding.hints import Hint, check_hints
from tile.runtime.binding.methods import BoundKernel, bound_to
from tile.runtime.binding.parameters import parameter_rules
from tile.runtime.definition import Definition
from tile.runtime.launch.general import Launched
from tile.runtime.launch.launchers import Launchers
from tile.runtime.tracing.launches import (
    trace_entry,
    trace_launch,
    trace_subscript,
)
from tile.runtime.tracing.recording import has_traced, record_launch

if TYPE_CHECKING:
    from os import PathLike
    from pathlib import Path

    from tile.runtime.compiling.compiled import CompiledKernel

Extents: TypeAlias = SupportsIndex | tuple[SupportsIndex, ...]
GridLike: TypeAlias = Extents | Callable[[dict[str, Any]], Extents]


@untraced
class kernel:
    """A function that says what one block computes. Launch it as `f[grid](*args)`.

    The options `warps`, `stages`, `blocks_per_sm` and `cluster` are obeyed, or refused with the
    reason. `multicast` is advice. `num_ctas`, `occupancy`, `opt_level` and `num_worker_warps` are
    only hints.
    """

    def __new__(cls, function: Callable[..., Any] | None = None, /, **hints: Hint) -> Any:
        check_hints(hints)
        return partial(cls, **hints) if function is None else super().__new__(cls)

    def __init__(self, function: Callable[..., Any] | None = None, /, **hints: Hint) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"@tile.kernel takes a plain Python function, not {function!r}")
        self._set_up(Definition(function, hints, parameter_rules(function)))

    @classmethod
    def from_definition(cls, definition: Definition) -> kernel:
        """Without evaluating the annotations again: the names that they use may be gone."""
        made = object.__new__(cls)
        made._set_up(definition)
        return made

    def _set_up(self, definition: Definition) -> None:
        self.definition, function = definition, definition.function
        self._pyfunc = function  # as cuTile names it
        self._launchers = Launchers(function, self._launch, takes_stream=False)
        trace_entry(self, self._launchers.entry, takes_stream=False)
        parameters = definition.signature.parameters.values()
        self.presets = ({x.name: x.default for x in parameters if x.default is not x.empty},)
        self.__doc__, self.__name__ = function.__doc__, function.__name__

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

        return reduce_kernel(self.definition, type(self))

    def replace_hints(self, **hints: Hint) -> kernel:
        """A new kernel with those options changed."""
        return self.from_definition(self.definition.with_hints(self.definition.hints | hints))

    def compile(self, /, *args: Any, arch: str = "sm_90", **kwargs: Any) -> CompiledKernel:
        """Compile for these arguments, with no GPU and no launch.

        A NumPy array, or a meta or fake tensor, stands for a device array of the same dtype,
        strides and alignment.
        """
        return self.definition.compile(self.definition.values(args, kwargs), arch)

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
        return self.definition.export(folder, self.definition.values(args, constants), arch, name)

    def _launch(
        self, grid: Any, stream: Any, values: Sequence[Any], *, as_cutile: bool = False
    ) -> Launched | None:
        if has_traced(values):
            given = dict(zip(self.definition.rules, values, strict=True))
            record_launch(self, stream, grid, given, as_cutile=as_cutile)
            return None
        return self.definition.launch(grid, stream, values, as_cutile=as_cutile)


def launchers_of(definition: Definition) -> Launchers:
    """Entry points that take a stream, and bind their arguments as `kernel[grid]` does."""
    general = kernel.from_definition(definition)._launch
    return Launchers(definition.function, general, takes_stream=True)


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
