"""Pictures of layouts, for notebooks."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tile.lowering.program import Owners
from tile.lowering.target import WARP

_CORNER = 16, 32  # the elements that are shown one by one
_OVERVIEW_CELLS = 32  # along each axis of the whole tile


def threads_of(owners: Owners, rows: range, columns: range) -> NDArray[np.int64]:
    """The first thread that holds each element, on the tile's last two axes longer than 1."""
    threads, place = np.zeros((len(rows), len(columns)), np.int64), 1
    positions = dict(
        zip(_long_axes(owners), (np.array(rows)[:, None], np.array(columns)), strict=True)
    )
    for axis, step, radix in owners.digits:
        if step and axis in positions:
            threads += positions[axis] // step % radix * place
        place *= radix
    return threads


def _long_axes(owners: Owners) -> list[int]:
    return [-2, -1, *(axis for axis, extent in enumerate(owners.shape) if extent > 1)][-2:]


def draw(owners: Owners) -> str:
    """Two HTML tables: the warps over the whole tile, and the threads in its first corner."""
    extents = [owners.shape[axis] if axis >= 0 else 1 for axis in _long_axes(owners)]
    whole = [range(0, n, max(1, n // _OVERVIEW_CELLS)) for n in extents]
    corner = [range(min(n, most)) for n, most in zip(extents, _CORNER, strict=True)]
    return "".join(
        [
            _table(
                f"Warps, over all of {extents[0]} x {extents[1]}",
                threads_of(owners, *whole) // WARP,
            ),
            _table(
                f"Threads, in the first {len(corner[0])} x {len(corner[1])}",
                threads_of(owners, *corner),
            ),
        ]
    )


def _table(caption: str, numbers: NDArray[np.int64]) -> str:
    def cell(number: int) -> str:
        colour = f"hsl({number * 47 % 360} 70% 85%)"
        return f'<td style="padding:0 2px;color:#000;background:{colour}">{number}</td>'

    rows = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in numbers.tolist())
    style = "display:inline-table;font:9px monospace;margin:4px"
    return f'<table style="{style}"><caption>{caption}</caption>{rows}</table>'
