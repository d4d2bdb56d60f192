"""Which driver is in use: NVIDIA's, or a simulator that tests put in its place."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tile.runtime.driver import Driver

_override: Driver | None = None


def current_driver() -> Driver:
    """The driver in use. Raises `DriverError`, saying what to install, if there is no GPU."""
    if _override is not None:
        return _override
    from tile.runtime.cuda.driver import cuda_driver

    return cuda_driver()


@contextmanager
def use_driver(driver: Driver) -> Iterator[None]:
    """Send the calls of all threads to `driver`."""
    global _override
    before, _override = _override, driver
    try:
        yield
    finally:
        _override = before
