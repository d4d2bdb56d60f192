"""Room on Python's stack for the compiler, which follows a kernel's nesting by recursion."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tile.errors import TileRecursionError

_FRAMES_PER_KERNEL = 6000  # for the deepest branches, loops and expressions, but not for calls
_lock = threading.Lock()


@contextmanager
def more_frames(count: int) -> Iterator[None]:
    _move_limit(count)
    try:
        yield
    finally:
        _move_limit(-count)


@contextmanager
def room_to_compile(name: str) -> Iterator[None]:
    """Around any stage of compiling the kernel `name`."""
    try:
        with more_frames(_FRAMES_PER_KERNEL):
            yield
    except RecursionError:
        raise TileRecursionError(f"`{name}` is nested too deeply to compile") from None


def _move_limit(frames: int) -> None:
    with _lock:
        sys.setrecursionlimit(sys.getrecursionlimit() + frames)
