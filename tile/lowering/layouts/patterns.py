"""How a tile lies in global memory, and the layout in registers that suits that."""

from __future__ import annotations

from dataclasses import dataclass

from tile.ir.types import Shape
from tile.lowering.layouts.registers import Layout, blocked, patches


@dataclass(frozen=True)
class Pattern:
    """How the elements of an access lie in memory. Widths count elements."""

    shape: Shape
    axis: int | None  # the axis of the tile along which elements are neighbours in memory
    width: int  # so many can move at once, as far as addresses go
    checked_width: int  # and so many are either all inside the array or all outside
    alignment: int  # of any one element, in bytes: less than its size in a packed record
    cut_width: int = 0  # more than `width`, if it pays to move vectors that a mask may cut

    def layout(self, warps: int, in_patches: bool = False) -> Layout:
        arrange = patches if in_patches else blocked
        return arrange(self.shape, warps, self.axis, self.cut_width or self.width)
