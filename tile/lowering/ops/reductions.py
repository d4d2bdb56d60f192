"""The reduction that ends a loop over pairs."""

from __future__ import annotations

from tile.ir.core import op
from tile.ops.reductions import Reduce

COMPONENTS = 4  # an axis so short, as of x, y and z, stays within a thread


@op
class JoinWays(Reduce):
    """Combines the partial results of warps that each took a share of an axis."""
