"""Finds accesses of different blocks that conflict, with nothing to order them.

Blocks run one at a time, and their time is cut into numbered *epochs*: a new one begins with each
turn of a block and after each release. A block knows its own epochs. A release publishes the set
that it knows, and an acquire adds the set published with the value that it reads. An earlier access
is ordered before the present one exactly if its epoch is known. Sets of epochs are bit masks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tile.errors import Location

Indices = NDArray[Any]


class Use(NamedTuple):
    writes: bool
    is_atomic: bool

    def conflicts_with(self, other: Use) -> bool:
        return (self.writes or other.writes) and not (self.is_atomic and other.is_atomic)


@dataclass(frozen=True)
class Event:
    use: Use
    block: tuple[int, int, int]
    loc: Location | None


class Race(NamedTuple):
    earlier: Event
    cell: int


class Shadow:
    """What has happened to each cell of a stretch of memory. Zero stands for nothing."""

    def __init__(self, cells: int) -> None:
        # The newest link of a list of accesses, for each way to use the cell.
        self.lists: dict[Use, Indices] = defaultdict(partial(np.zeros, cells, np.int32))
        self.published = np.zeros(cells, np.int32)  # a position in `History.publications`


class History:
    """The accesses of one launch."""

    def __init__(self) -> None:
        self.epoch = self.first_epoch = 0
        self.acquired = 0
        self.publications = [0]
        self.events: list[Event] = []
        self.links = np.zeros(1024, [("event", np.int32), ("epoch", np.int32), ("next", np.int32)])
        self.link_count = 1

    def begin_block(self, known: int = 0) -> None:
        """Begin a block, or go on with one that knew these epochs."""
        self.epoch = self.first_epoch = self.epoch + 1
        self.acquired = known

    def known(self) -> int:
        return self.acquired | ((2 << self.epoch) - (1 << self.first_epoch))

    def acquire(self, shadow: Shadow, cells: Indices) -> None:
        for position in np.unique(shadow.published[cells]):
            self.acquired |= self.publications[position]

    def release(self, shadow: Shadow, cells: Indices) -> None:
        """Add to what the cells carry, since an atomic update passes earlier releases on."""
        known = self.known()
        self.epoch += 1
        positions, inverse = np.unique(shadow.published[cells], return_inverse=True)
        sets = [known | self.publications[position] for position in positions]
        places = {epochs: len(self.publications) + k for k, epochs in enumerate({*sets})}
        self.publications += places
        shadow.published[cells] = np.array([places[epochs] for epochs in sets])[inverse]

    def find_race(self, shadow: Shadow, cells: Indices, use: Use) -> Race | None:
        for other, newest in shadow.lists.items():
            if use.conflicts_with(other):
                for links, their_cells in self._walk(newest, cells):
                    for place in np.flatnonzero(~self._is_ordered(links))[:1]:
                        return Race(self.events[links["event"][place]], int(their_cells[place]))
        return None

    def record(self, shadow: Shadow, cells: Indices, event: Event) -> None:
        """Add an access that has no race, and forget some of those that it stands in for."""
        if event.use == Use(writes=True, is_atomic=False):
            for newest in shadow.lists.values():
                newest[cells] = 0
        newest = shadow.lists[event.use]
        heads, inverse = np.unique(newest[cells], return_inverse=True)
        links = self.links[heads]
        tails = np.where(self._is_ordered(links), links["next"], heads)

        added = np.arange(self.link_count, self.link_count + len(tails))
        self.link_count += len(tails)
        if self.link_count > len(self.links):
            self.links = np.resize(self.links, 2 * self.link_count)
        self.links["event"][added], self.links["epoch"][added] = len(self.events), self.epoch
        self.links["next"][added] = tails
        self.events.append(event)
        newest[cells] = added[inverse]

    def _walk(self, newest: Indices, cells: Indices) -> Iterator[tuple[Indices, Indices]]:
        """The links of the cells' lists, a step at a time, each with a cell that it is about."""
        current = newest[cells]
        while current.any():
            current, first = np.unique(current, return_index=True)
            links, cells = self.links[current[current > 0]], cells[first[current > 0]]
            yield links, cells
            current = links["next"]

    def _is_ordered(self, links: Indices) -> Indices:
        epochs = links["epoch"]
        mask = np.frombuffer(self.acquired.to_bytes(self.epoch // 8 + 1, "little"), np.uint8)
        return np.asarray(
            (epochs >= self.first_epoch) | ((mask[epochs // 8] >> (epochs % 8)) & 1 == 1)
        )
