"""Accesses that only the back end has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field

from tile.ir.core import op
from tile.ir.types import Type
from tile.lowering.layouts.registers import Layout
from tile.lowering.layouts.shared import SharedLayout
from tile.lowering.program import TensorMapSlot
from tile.ops.memory import Atomic, AtomicKind, Load, Store


@op
class Prefetch(Load):
    """A hint that this tile will soon be loaded."""

    def result_types(self) -> Sequence[Type]:
        return []

    def must_stay(self) -> bool:
        return True


@op
class BulkStore(Store):
    """A store by TMA. Each warp stages its own boxes of the tile, which it holds in `layout`.

    It has two buffers of `buffer_bytes`, which all its bulk stores share.
    With a `reduction`, each element is combined atomically with the one in memory. Stores
    that have the same `peers` need no order among themselves.
    """

    layout: Layout = field(kw_only=True)
    staging: SharedLayout = field(kw_only=True)
    buffer_bytes: int = field(kw_only=True)
    tensor_map: TensorMapSlot = field(kw_only=True)
    reduction: AtomicKind | None = field(kw_only=True, default=None)
    peers: str | None = field(kw_only=True, default=None)


@op
class JoinedAtomic(Atomic):
    """Its updates are neighbours in memory along the last axis, which should lie across lanes."""
