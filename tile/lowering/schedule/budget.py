"""Shares out shared memory, before anything is emitted.

What a kernel cannot do without comes first, then a second slot for each ring in a loop. Only then
come the luxuries, in the order in which the passes ask for them. Whatever is left in the end
deepens the rings.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_BARRIERS_AND_PADDING = 1024


@dataclass
class Budget:
    limit: int
    scratch_bytes: int  # set aside for the tiles that move between warps
    stages: int | None  # that the user demands

    def __post_init__(self) -> None:
        # It becomes negative if not even the second slots fit.
        self.room = self.limit - self.scratch_bytes - _BARRIERS_AND_PADDING

    def wanted_slots(self, in_loop: bool) -> int:
        return (self.stages or 2) if in_loop else 1

    def take(self, size: int) -> None:
        self.room -= size

    def offer(self, size: int) -> bool:
        """Take so many bytes if they are to spare."""
        fits = size <= self.room
        self.room -= size * fits
        return fits

    @contextmanager
    def keeping_back(self, size: int) -> Iterator[None]:
        """Around offers that matter less than so many bytes, if those are to spare."""
        kept = size * self.offer(size)
        yield
        self.room += kept

    @property
    def most_held(self) -> int:
        """How many slots of a ring the consumers may hold at one time."""
        return 2 if self.room >= 0 and self.stages != 1 else 1
