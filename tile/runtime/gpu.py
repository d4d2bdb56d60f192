"""One GPU: the programs loaded on it, and the order and lifetime of what its streams use."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

from tile.interop.libraries import ambient_stream
from tile.interop.streams import DEFAULT
from tile.interop.tracing import untraced
from tile.lowering.program import Program
from tile.lowering.target import Target, closest_target, find_target
from tile.runtime.driver import Card, Driver, DriverError
from tile.runtime.drivers import current_driver
from tile.runtime.holding import Holding
from tile.runtime.modules import Loaded, Modules
from tile.runtime.settings import current_device


class Gpu:
    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver, self.ordinal = driver, ordinal
        self.card = driver.cards()[ordinal]
        self.modules = Modules(driver, self.card.processors)
        self._held = Holding(partial(driver.activate, ordinal))
        self.hold_more = self._held.extend
        self._unfreed: list[int] = []
        self._lock = threading.RLock()

    def active(self) -> AbstractContextManager[None]:
        """The other methods need this."""
        return self.driver.activate(self.ordinal)

    def target(self) -> Target:
        own = find_target(self.card.arch)
        asked = os.environ.get("TILE_ARCH")
        if not asked:
            return own
        target = find_target(asked)
        if not target.runs_on(self.card.arch):
            raise DriverError(
                f"TILE_ARCH is {asked}, which the {self.card.name} ({self.card.arch}) cannot run"
            )
        return closest_target(target, own)

    def card_compiled_for(self) -> Card:
        """The card, with the architecture and the shared memory that `TILE_ARCH` asks for."""
        if not os.environ.get("TILE_ARCH"):
            return self.card
        target = self.target()
        return self.card._replace(arch=target.name, shared_bytes=target.shared_bytes)

    def load(self, program: Program) -> Loaded:
        return self.modules.load(program)

    def hold_program(self, loaded: Loaded, stream: int) -> None:
        """Keep a program loaded for the launch that was just queued on `stream`, or captured."""
        if stream != DEFAULT and not loaded.is_permanent:
            hold = self.hold_for_graph if self.driver.is_capturing(stream) else self.hold
            hold([loaded], stream)

    @cached_property
    def timing_stream(self) -> int:
        return self.driver.create_stream()

    def hold(self, owners: Iterable[Any], stream: int) -> None:
        """Keep objects alive until what is now on `stream` has finished."""
        self._held.add(stream, self.driver.mark(stream), list(owners))

    def hold_openly(self, owners: Iterable[Any], stream: int, keeper: Any) -> None:
        """For a moment afterwards, `hold_more(stream, owners)` can do the same for later launches,
        quickly and with no active GPU. It says whether it did. See `Driver.open_mark`."""
        is_finished, renew = self.driver.open_mark(stream, keeper)
        self._held.add(stream, is_finished, list(owners), renew)

    def hold_for_graph(self, owners: Iterable[Any], stream: int) -> None:
        """Keep objects alive for as long as the graph that `stream` is capturing."""
        is_gone = self.driver.mark_graph(stream)
        self._held.add(is_gone, is_gone, list(owners))

    def release(self, address: int) -> None:
        """Free memory of the default stream. The garbage collector may call this at any time."""
        self._unfreed.append(address)
        try:
            with self.active():
                stream = ambient_stream(self.ordinal)
                if not self.driver.is_capturing(stream):
                    if stream != DEFAULT:  # a library that was lent the memory works there
                        self.driver.order(stream, DEFAULT)
                    self._free()
        except DriverError:
            pass  # after a fault or a fork, which the user's own next call reports

    def _free(self) -> None:
        with self._lock:
            while self._unfreed:
                self.driver.free(self._unfreed.pop(), DEFAULT)

    def synchronize(self) -> None:
        self._held.close()
        self.driver.synchronize()
        self._held.let_go()
        self.modules.unload_unused()
        self._free()


def _gpus_of(driver: Driver) -> dict[int, Gpu]:
    gpus: dict[int, Gpu] = vars(driver).setdefault("_gpus", {})  # they die with their driver
    return gpus


def find_gpu(ordinal: int | None = None) -> Gpu:
    """The GPU with that ordinal, or the current one."""
    driver = current_driver()
    ordinal = driver.current_ordinal() if ordinal is None else ordinal
    gpus = _gpus_of(driver)
    return gpus.get(ordinal) or gpus.setdefault(ordinal, Gpu(driver, ordinal))


def current_gpu() -> Gpu | None:
    """Where kernels on host arrays run, and new arrays are made. None stands for the CPU."""
    return find_gpu() if current_device() == "cuda" else None


@untraced
def synchronize() -> None:
    """Wait for the current GPU, and for every other that tile has used."""
    try:
        driver = current_driver()
    except DriverError:
        return  # the CPU finishes before a launch returns
    find_gpu()
    for gpu in list(_gpus_of(driver).values()):
        with gpu.active():
            gpu.synchronize()
