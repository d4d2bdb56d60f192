"""What Dynamo follows in place of our launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tile.interop.tracing import (
    require_graphs,
    traced_as,
)
from tile.runtime.tracing.configurations import (
    Keywords,
    grids_of,
)
from tile.runtime.tracing.recording import launch_or_record


def trace_subscript(kernel: Any, grid: Any) -> Callable[..., None]:
    return partial(_launch_on, kernel, grid)


def _trace_launch_on(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    trace_launch(kernel, None, grid, args, kwargs, False)


@traced_as(_trace_launch_on)
def _launch_on(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    kernel[grid](*args, **kwargs)


def trace_entry(kernel: Any, entry: Callable[..., None], *, takes_stream: bool) -> None:
    """For a `kernel[grid]` that was made outside the compiled function, and so calls `entry`."""

    def substitute(grid: Any, /, *args: Any, **kwargs: Any) -> None:
        trace_launch(kernel, None, grid, args[takes_stream:], kwargs, False)

    del vars(entry)["_torchdynamo_disable"]
    traced_as(substitute)(entry)


def trace_launch(
    kernel: Any, stream: Any, grid: Any, args: Sequence[Any], kwargs: Keywords, as_cutile: bool
) -> None:
    require_graphs()
    from tile.runtime.tracing.dynamo import in_graph, require_current

    if not isinstance(args, (tuple, list)):
        raise TypeError("kernel_args must be a tuple")
    if stream is not None:
        require_current(stream)
    in_graph(
        launch_or_record, kernel, grids_of(kernel, grid, args, kwargs), args, kwargs, as_cutile
    )
