"""What the user's `with` blocks and environment say about where and how kernels run."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tile.errors import TileUnsupportedFeatureError
from tile.lowering.target import find_target
from tile.runtime.driver import DriverError, NoGpuError
from tile.runtime.drivers import current_driver

_places: dict[Hashable, int] = {}
_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Settings:
    device: str | None = None
    compiler_timeout: float | None = None
    checked: bool = False
    threads: int | None = None
    place: int = field(init=False)  # equal for settings that send a launch to the same program

    def __post_init__(self) -> None:
        where = self.device, self.checked, self.threads, os.environ.get("TILE_ARCH")
        object.__setattr__(self, "place", _places.setdefault(where, next(_numbers)))


settings: ContextVar[Settings] = ContextVar("settings", default=Settings())  # noqa: B039


@contextmanager
def _changed(**changes: Any) -> Iterator[None]:
    token = settings.set(replace(settings.get(), **changes))
    try:
        yield
    finally:
        settings.reset(token)


def device(name: str, *, threads: int | None = None) -> AbstractContextManager[None]:
    """Within the `with` block, run kernels on host arrays on "cpu", "cuda" or the "interpreter".

    "cpu" is native code, on at most `threads` threads. The interpreter is the NumPy reference.
    """
    if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
        raise ValueError(f"threads must be a positive integer, not {threads!r}")
    limit = {} if threads is None else {"threads": int(threads)}
    return _changed(device=_checked_device(name, "the device"), **limit)


def checked() -> AbstractContextManager[None]:
    """Within the `with` block, run kernels on the interpreter and check what they do.

    A race between blocks raises `TileRaceError`, and a broken promise such as `check_bounds=False`
    raises `TileBoundsError`. Device arrays are copied to the host and back.
    """
    return _changed(checked=True)


def compiler_timeout(timeout_sec: float | None) -> AbstractContextManager[None]:
    """Within the `with` block, raise `TileCompilerTimeoutError` if the back end takes longer."""
    return _changed(compiler_timeout=timeout_sec)


def _checked_device(name: str, what: str) -> str:
    if name not in ("cpu", "cuda", "interpreter"):
        raise ValueError(f"{what} must be 'cpu', 'cuda' or 'interpreter', not {name!r}")
    return name


def current_device() -> str:
    """Where kernels on host arrays run: "cpu", "cuda" or "interpreter"."""
    if name := settings.get().device or os.environ.get("TILE_DEVICE"):
        return _checked_device(name, "TILE_DEVICE")
    try:
        find_target(current_driver().cards()[0].arch)
    except NoGpuError:
        return "cpu"
    except (DriverError, TileUnsupportedFeatureError) as error:
        warnings.warn(f"host arrays run on the CPU: {error}", RuntimeWarning, stacklevel=1)
        return "cpu"
    return "cuda"
