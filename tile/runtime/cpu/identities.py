"""Checks the promise that a custom fold can take in its `identity` without effect."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tile.dtypes import DType, Kind
from tile.errors import TileValueError
from tile.ir.core import Execution
from tile.ops.reductions import Fold

_ROUNDINGS = 16  # that the function may spend on combining an element with the identity


def check_identities(op: Fold, run: Execution) -> None:
    """Try it on each side of every finite element that is about to be folded."""
    tiles = [np.asarray(run[tile]).ravel() for tile in op.tiles]
    identities = [np.full(tiles[0].shape, run[each]) for each in op.identities]
    is_finite = np.logical_and.reduce([np.isfinite(x.astype(np.float64)) for x in tiles])
    for arguments in ([*identities, *tiles], [*tiles, *identities]):
        results = [np.broadcast_to(x, is_finite.shape) for x in run.call(op.combine, *arguments)]
        columns = zip(results, tiles, op.tiles, strict=True)
        is_kept = np.logical_and.reduce([_is_near(new, old, x.dtype) for new, old, x in columns])
        for at in np.flatnonzero(is_finite & ~is_kept)[:1]:
            raise TileValueError(
                f"the identity is wrong: func({_listed(arguments, at)}) gives "
                f"{_listed(results, at)}, not {_listed(tiles, at)}",
                hint="`identity` must leave every element as it is, as 0 does for a sum.",
            )


def _is_near(new: Any, old: Any, dtype: DType) -> Any:
    if dtype.kind not in Kind.ANY_FLOAT:
        return new == old
    tolerance = _ROUNDINGS * 2.0**-dtype.fraction_bits
    return np.isclose(new.astype(np.float64), old.astype(np.float64), tolerance, tolerance)


def _listed(columns: Sequence[Any], at: int) -> str:
    return ", ".join(str(column[at]) for column in columns)
