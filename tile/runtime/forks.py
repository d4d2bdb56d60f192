"""Has a fork wait for other threads to compile or import. A child would never get their locks."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_WAIT = 60.0  # in seconds, since a kernel's own Python may be waiting for the fork
_door = threading.RLock()
_inside: set[int] = set()


@contextmanager
def delaying_forks() -> Iterator[None]:
    me = threading.get_ident()
    if me in _inside:
        yield
        return
    try:
        with _door:
            _inside.add(me)
        yield
    finally:
        _inside.discard(me)


def _before_fork() -> None:
    _door.acquire()
    deadline = time.monotonic() + _LONGEST_WAIT
    # If this thread is compiling too, the others may be waiting for it.
    while _inside and threading.get_ident() not in _inside and time.monotonic() < deadline:
        time.sleep(0.001)


def _in_child() -> None:
    _inside.intersection_update({threading.get_ident()})
    _door.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_door.release, after_in_child=_in_child
    )
