"""Copies whose instructions go among those of the next product.

Issued all at once, they would hold up the reads of its fragments, which share their queue.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator

from tile.lowering.emit.context import Context

_ENDED = object()
_BATCH = 3  # ptxas puts three idle reads before each run of copies that follows a read


class UnfinishedCopies:
    def __init__(self) -> None:
        self._steps: deque[Iterator[None]] = deque()
        self._endings: list[Callable[[], None]] = []
        self._done = self._count = 0
        self._share = 1.0

    def spread(self, steps: Iterator[None], count: int, share: float) -> None:
        """So many steps are to be made within that share of the product."""
        self._steps.append(steps)
        self._count, self._share = self._count + count, min(self._share, share)

    def leave(self, ending: Callable[[], None]) -> None:
        """That comes after the product."""
        self._endings.append(ending)

    def advance(self, progress: float) -> None:
        due = self._count * progress / self._share
        if due < min(self._done + _BATCH, self._count):
            return
        while self._steps and self._done + 1 <= due:
            self._done += 1
            if next(self._steps[0], _ENDED) is _ENDED:
                self._steps.popleft()

    def finish(self) -> None:
        while self._steps:
            deque(self._steps.popleft(), maxlen=0)
        for ending in self._endings:
            ending()
        self._endings, self._done, self._count, self._share = [], 0, 0, 1.0


def unfinished_copies(context: Context) -> UnfinishedCopies:
    copies: UnfinishedCopies = context.state(UnfinishedCopies, UnfinishedCopies)
    return copies
