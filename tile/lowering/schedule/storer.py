"""Gives the stores of a loop of products to a warp of their own, the storer.

    store(c, at, x)     ->     slot = reserve(ring);  write x into it;  publish(slot)
                               slot = receive(ring);  store its boxes at `at`;  release(slot)

Before TMA may read what threads wrote, a fence must wait for those writes, which queue behind the
tensor cores' reads of shared memory. Consumers that store for themselves lose a quarter of their
time to that. Here they only publish, and the storer does the waiting.
"""

from __future__ import annotations

from collections.abc import Mapping

from tile.enums import MemoryOrder
from tile.ir.builder import append, emit
from tile.ir.core import Op
from tile.lowering.analysis.accesses import peers_of
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.layouts.shared import SWIZZLE_PERIOD, SharedLayout, panels
from tile.lowering.notes import SMALLER_TILES, Notes, Obstacle
from tile.lowering.ops.products import is_asynchronous
from tile.lowering.ops.rings import (
    CONSUMER,
    STORER,
    Copier,
    Publish,
    Receive,
    Reserve,
    Ring,
    SlotTile,
    StoreBoxes,
    WriteSlot,
)
from tile.lowering.ops.shared import SharedType
from tile.lowering.schedule import tensor_maps
from tile.lowering.schedule.budget import Budget
from tile.lowering.schedule.handoffs import only_consumers_run
from tile.lowering.schedule.members import SMALL_BYTES
from tile.lowering.target import Target
from tile.ops.memory import Access, Atomic, Store

_NO_ROOM = Obstacle("shared memory has no room for the whole tile", SMALLER_TILES)
_OVERLAP = Obstacle(
    "another access may overlap it", "Give it an array that the kernel uses for nothing else."
)


class Storer:
    """Chooses among `stores`, which has the store that each op amounts to."""

    def __init__(
        self, stores: Mapping[Op, Store], dependences: Dependences, facts: Facts, target: Target
    ) -> None:
        self._stores, self._dependences, self._facts = stores, dependences, facts
        self._accesses = [op for op in dependences.region if isinstance(op, Access)]
        self.rings: list[Ring] = []
        self.layouts: dict[Op, SharedLayout] = {}
        for op, store in stores.items():
            minor, tile = facts.array(store.array).contiguous_axis, store.tile
            if minor is not None and tile_bytes(tile) > SMALL_BYTES:
                layout = panels(tile.shape, tile.dtype.itemsize, minor)
                if not tensor_maps.obstacle(store, layout, facts, target):
                    self.layouts[op] = layout

    def choose(self, has_spare_warp: bool, budget: Budget, notes: Notes) -> None:
        """A storer pays for a store in a loop of products. It then takes what else it can."""
        wanted = [op for op in self.layouts if self._is_among_products(op)]
        obstacles = {op: x for op in self.layouts if (x := self._obstacle(op, has_spare_warp))}
        fitting = (
            x.bytes for op, x in self.layouts.items() if op in wanted and op not in obstacles
        )
        size = max((x for x in fitting if x <= budget.room), default=0)
        for op, layout in self.layouts.items():
            if layout.bytes > size:
                obstacles.setdefault(op, _NO_ROOM)
        while crossed := self._crossed(self.layouts.keys() - obstacles.keys()):
            obstacles |= dict.fromkeys(crossed, _OVERLAP)
        for op in (op for op in wanted if op in obstacles):
            notes.decline(op, "the warps that multiply wait for this store", obstacles[op])
        if all(op in obstacles for op in wanted):
            self.layouts = {}
            return
        self.layouts = {op: x for op, x in self.layouts.items() if op not in obstacles}
        size = -(-size // SWIZZLE_PERIOD) * SWIZZLE_PERIOD
        budget.take(size)
        copiers = frozenset([Copier.PLAIN])
        self.rings.append(Ring("stores", size, SWIZZLE_PERIOD, copiers, CONSUMER, (STORER,)))

    def emit(self, op: Op) -> None:
        store, layout, (ring,) = self._stores[op], self.layouts[op], self.rings
        type, kind = (
            SharedType(store.tile.dtype, layout),
            op.kind if isinstance(op, Atomic) else None,
        )
        tensor_map = tensor_maps.tensor_map(store, layout, self._facts, kind and type.dtype)
        slot = emit(Reserve(ring))
        append(WriteSlot(store.tile, emit(SlotTile(slot, ring, 0, type)), ring))
        append(Publish(slot, ring))
        source = emit(SlotTile(emit(Receive(ring)), ring, 0, type))
        peers = kind or peers_of(op, self._dependences)
        append(StoreBoxes(store.array, store.offsets, source, ring, tensor_map, kind, peers))

    def _is_among_products(self, op: Op) -> bool:
        loops = self._dependences.loops(op)
        return bool(loops) and any(map(is_asynchronous, loops[0].body.ops))

    def _obstacle(self, op: Op, has_spare_warp: bool) -> Obstacle | None:
        if not has_spare_warp:
            return Obstacle("no warp is spare, since the operands do not come by TMA")
        if any(x.order not in (MemoryOrder.WEAK, MemoryOrder.RELAXED) for x in self._accesses):
            cure = 'Give `memory_order="RELAXED"` to the atomics that signal nothing.'
            return Obstacle("an atomic must keep its order with it", cure)
        store, dependences = self._stores[op], self._dependences
        needed = dependences.needed_for([store.array, *store.offsets], dependences.enclosing(op))
        if any(x.must_stay() or only_consumers_run(x, self._facts) for x in needed):
            cure = "Compute those from the block's number, loop counters and unwritten scalars."
            return Obstacle("only they know its place, or its loop's trips", cure)
        return None

    def _crossed(self, taken: set[Op]) -> list[Op]:
        """Those whose memory another role may touch."""
        groups = self._facts.groups
        others = {group for x in self._accesses if x not in taken for group in groups(x.array)}
        return [op for op in taken if others & groups(self._stores[op].array)]
