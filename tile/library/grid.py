"""A block's place in the grid, and the order of kernels."""

from __future__ import annotations

from tile.errors import TileTypeError
from tile.ir.builder import append, emit
from tile.library.builtin import builtin
from tile.library.constants import const_int
from tile.library.memory.arrays import Array
from tile.library.values import Tile
from tile.ops.control import BlockCount, BlockId, LaunchDependents, StreamK


@builtin
def bid(axis: int) -> Tile:
    """This block's position along axis 0, 1 or 2 of the grid, as an int32 scalar."""
    return Tile(emit(BlockId(_grid_axis(axis))))


@builtin
def num_blocks(axis: int) -> Tile:
    """The extent of the grid along axis 0, 1 or 2, as an int32 scalar."""
    return Tile(emit(BlockCount(_grid_axis(axis))))


def _grid_axis(axis: int) -> int:
    axis = const_int(axis, "the axis")
    if axis not in range(3):
        raise TileTypeError(f"the grid has axes 0, 1 and 2, but no axis {axis}")
    return axis


@builtin
def grid_dependency_control_wait() -> None:
    """Wait for the previous kernel. It does nothing: every kernel waits before it uses memory."""


@builtin
def grid_dependency_control_launch_dependents() -> None:
    """Let the stream's next kernel start before this one ends, on Hopper.

    That kernel must wait before it uses memory that this one does, as tile's kernels always do.
    """
    append(LaunchDependents())


@builtin
def stream_k(workspace: Array, /) -> None:
    """Advice to share the trips of the last waves' loops of products evenly among multiprocessors.

    `workspace` is a vector that the kernel does not use otherwise. It needs room for the tiles that
    the loop carries, once for each block that the card holds. Its contents are then arbitrary.
    """
    if not isinstance(workspace, Array) or workspace.ndim != 1:
        raise TileTypeError("`stream_k` takes an array with one axis, as its workspace")
    append(StreamK(workspace.value))
