"""A launch on tensors with no data, as an operator of the graph that is being traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tile.frontend import Placeholder
from tile.frontend.objects import PassedObject
from tile.interop.streams import stream_handle
from tile.interop.tracing import (
    is_symbolic,
    is_traced,
    loaded_torch,
    untraced,
)
from tile.library.aggregates import split
from tile.runtime.binding.grid import checked_grid
from tile.runtime.tracing.configurations import (
    Keywords,
    configured,
    grid_among,
    grids_of,
    translated,
)
from tile.runtime.tracing.stand_ins import StandIns
from tile.runtime.tracing.templates import leaves


def has_traced(values: Any) -> bool:
    return loaded_torch() is not None and any(map(is_traced, leaves(values)))


def record_launch(
    kernel: Any, stream: Any, grid: Any, given: Keywords, *, as_cutile: bool = False
) -> None:
    """For `torch.export`, `make_fx` and their kin, which run our code on tensors with no data."""
    if stream is not None and stream_handle(stream) != current_stream():
        raise ValueError("a launch that PyTorch traces must be on the current stream")
    names = list(kernel.definition.rules)[: kernel.definition.function.__code__.co_posonlyargcount]
    args = tuple(given[name] for name in names if name in given)
    kwargs = {name: value for name, value in given.items() if name not in names}
    _record(kernel, grids_of(kernel, grid, args, kwargs), args, kwargs, as_cutile)


def current_stream() -> int:
    cuda = loaded_torch().cuda
    return stream_handle(cuda.current_stream()) if cuda.is_initialized() else 0


@untraced
def launch_or_record(*call: Any) -> None:
    (_record if has_traced(call) else _launch)(*call)


def _launch(
    kernel: Any, grids: Sequence[Any], args: Sequence[Any], kwargs: Keywords, as_cutile: bool
) -> None:
    grid = grid_among(grids, kernel, args, kwargs)
    if as_cutile and not kwargs:
        kernel._cutile_launchers.entry(grid, None, *args)
    else:
        kernel[grid](*args, **kwargs)


def _record(
    kernel: Any, grids: Sequence[Any], args: Sequence[Any], kwargs: Keywords, as_cutile: bool
) -> None:
    """Only the kernel's IR tells which tensors it writes, and which numbers are constants."""
    from tile.runtime.tracing import operators

    stand_ins, bound = StandIns(), []
    for grid in stand_ins.of(grids):
        checked_grid(grid)
    for plain, values in configured(kernel, args, kwargs):
        bound.append((plain, plain.bind(stand_ins.of(values), as_cutile=as_cutile)))
        _pin_constants(values, bound[-1][1].template)
    written, meaning = list[Any](), ""
    for position, variant in translated(bound).items():
        binding = bound[position][1]
        operators.depend_on((kernel.definition.function, binding.template), variant.is_current)
        written += [x.owner for i in variant.value.written for x in binding.arguments[i].views]
        meaning += variant.value.text
    call = kernel, grids, args, kwargs, as_cutile
    operators.record_writes(kernel.definition.function.__name__, _launch, call, written, meaning)


def _pin_constants(value: Any, bound: Any) -> None:
    """Tie the graph to each symbolic number that the IR has as a constant."""
    if isinstance(bound, Placeholder):
        for tensor in filter(is_traced, leaves(value)):
            _pin(*map(tensor.size, bound.static_extents), *map(tensor.stride, bound.static_strides))
    elif isinstance(bound, PassedObject):
        if any(isinstance(x, Placeholder) and not x.is_python_float for x in leaves(bound)):
            raise TypeError("a graph cannot see the arrays of `self`; pass them as arguments")
    elif isinstance(bound, list):
        for pair in zip(value, bound, strict=True):
            _pin_constants(*pair)
    elif (parts := split(value)) and (bound_parts := split(bound)):
        _pin_constants(parts.items, list(bound_parts.items))
    else:
        _pin(value)


def _pin(*numbers: Any) -> None:
    for number in filter(is_symbolic, numbers):
        number.node.pytype(number)
