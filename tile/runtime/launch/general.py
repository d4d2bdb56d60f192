"""The general way to run a kernel: any arguments, on any device."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tile.interop.view import ArrayView, view_of_numpy
from tile.lowering.program import Program
from tile.runtime.binding.arguments import Argument
from tile.runtime.binding.facts import specialise
from tile.runtime.binding.grid import Grid
from tile.runtime.compiling.translation import Translation
from tile.runtime.driver import DriverError
from tile.runtime.drivers import current_driver
from tile.runtime.forks import delaying_forks
from tile.runtime.gpu import Gpu, current_gpu, find_gpu
from tile.runtime.launch.ordering import Ordering, choose_stream
from tile.runtime.launch.packing import list_tables, pack
from tile.runtime.launch.staging import Staging, copied_to_host
from tile.runtime.settings import current_device, settings

if TYPE_CHECKING:
    from tile.runtime.launch.native import Start
    from tile.runtime.native.kernels import NativeKernel

# Launches whose atomics work on copies of host arrays take turns, or one's updates would be lost.
_host_atomics = threading.Lock()


class Launched(NamedTuple):
    """A launch that copied nothing, and so can be repeated on other arguments with its facts."""

    translation: Translation
    arguments: Sequence[Argument]
    start: Callable[[], Start] | None  # makes the machine code; None if the grid is empty
    gpu: Gpu | None = None
    program: Program | None = None
    again: Callable[[], None] | None = None  # queues this very launch, with the GPU active
    is_current: Callable[[], bool] = lambda: True  # whether the kernel still means `translation`


def run(
    translation: Translation, arguments: Sequence[Argument], grid: Grid, stream: int | None
) -> Launched | None:
    _check_memory(translation, arguments)
    gpu = gpu_for(arguments)
    if 0 in grid:
        return Launched(translation, arguments, None, gpu)
    if gpu is None and (kernel := native_code(translation, arguments)):
        return _run_natively(kernel, translation, arguments, grid)
    if gpu is None:
        _interpret(translation, arguments, grid, stream)
        return None
    with gpu.active():
        return _run_on_gpu(gpu, translation, arguments, grid, stream)


def _check_memory(translation: Translation, arguments: Sequence[Argument]) -> None:
    for position, argument in enumerate(arguments):
        for view in argument.views:
            if not view.address and view.size:
                raise ValueError(f"argument '{argument.name}' has elements, but no memory for them")
            if view.read_only and position in translation.written:
                raise ValueError(
                    f"argument '{argument.name}' is read-only, but "
                    f"{translation.function.name} writes to it"
                )


@delaying_forks()  # the first call loads the driver
def gpu_for(arguments: Sequence[Argument]) -> Gpu | None:
    """The GPU that a launch runs on, or None for the host."""
    if settings.get().checked:
        return None
    return _holder(arguments) or current_gpu()


def _holder(arguments: Sequence[Argument]) -> Gpu | None:
    """The GPU that holds the device arrays, if there are any."""
    names: dict[int, str] = {}
    has_device_arrays = False
    for argument in arguments:
        for view in argument.views:
            has_device_arrays |= not view.on_host
            if view.on_host or not view.size:
                continue
            if view.ordinal is None:
                view.ordinal = _ordinal_of(view.address, argument.name)
            names.setdefault(view.ordinal, argument.name)
    if len(names) > 1:
        places = " and ".join(f"'{name}' is on GPU {ordinal}" for ordinal, name in names.items())
        raise ValueError(f"a kernel's arrays must be on one GPU, but {places}")
    return find_gpu(next(iter(names), None)) if has_device_arrays else None


def _ordinal_of(address: int, name: str) -> int:
    driver = current_driver()
    try:
        return driver.ordinal_of(address)
    except DriverError as error:
        raise ValueError(f"argument '{name}' does not point to GPU memory: {error}") from None


def _written(translation: Translation, arguments: Sequence[Argument]) -> set[ArrayView]:
    return {view for position in translation.written for view in arguments[position].views}


def runs_natively() -> bool:
    """Whether the settings ask for native code where no GPU runs a launch."""
    return not settings.get().checked and current_device() == "cpu"


@delaying_forks()
def native_code(translation: Translation, arguments: Sequence[Argument]) -> NativeKernel | None:
    """What runs a launch that no GPU does, unless that is the interpreter."""
    if not runs_natively():
        return None
    from tile.runtime.native.loading import native_kernel

    return native_kernel(translation, arguments)


def _run_natively(
    kernel: NativeKernel, translation: Translation, arguments: Sequence[Argument], grid: Grid
) -> Launched | None:
    def start() -> Start:
        from tile.runtime.launch.native import Start

        return Start(kernel.address, id(kernel), kernel, kernel.fail)

    kernel.run(arguments, grid)
    has_lists = any(argument.is_list for argument in arguments)
    return None if has_lists else Launched(translation, arguments, start)


def _interpret(
    translation: Translation, arguments: Sequence[Argument], grid: Grid, stream: int | None
) -> None:
    with delaying_forks():
        from tile.runtime.cpu.checking import Checker
        from tile.runtime.cpu.executor import Block, execute

    def run_on(copies: Sequence[Argument]) -> None:
        start = Checker(translation.function, copies).start if settings.get().checked else Block
        execute(translation.function, grid, list(map(_host_value, copies)), start)

    if not (gpu := _holder(arguments)):
        run_on(arguments)
        return
    on_device = [view for each in arguments for view in each.views if not view.on_host]
    stream = choose_stream(gpu, on_device) if stream is None else stream

    def run_on_copies() -> None:
        with copied_to_host(gpu.driver, arguments, _written(translation, arguments), stream) as it:
            run_on(it)

    with gpu.active():
        if gpu.driver.is_capturing(stream):
            raise RuntimeError("a checked launch runs on the host, so a graph cannot capture it")
        Ordering(gpu, stream, on_device).around(run_on_copies, [view.owner for view in on_device])


def _host_value(argument: Argument) -> Any:
    if not argument.views:
        return np.array(argument.scalar)
    arrays = [view.to_numpy() for view in argument.views]
    return arrays if argument.is_list else arrays[0]


def _run_on_gpu(
    gpu: Gpu,
    translation: Translation,
    arguments: Sequence[Argument],
    grid: Grid,
    stream: int | None,
) -> Launched | None:
    driver = gpu.driver
    on_host = {view: each.name for each in arguments for view in each.views if view.on_host}
    on_device = [view for each in arguments for view in each.views if not view.on_host]
    stream = choose_stream(gpu, on_device) if stream is None else stream
    stream = stream if on_device else driver.usable(stream)
    is_capturing = driver.is_capturing(stream)
    if on_host and is_capturing:
        raise RuntimeError(
            f"argument '{next(iter(on_host.values()))}' is in host memory, which a captured graph "
            "cannot use; move it to the GPU first, for example with tile.to_device"
        )

    if not is_capturing:
        gpu.modules.unload_unused()

    # Staging changes none of the facts, so an error in compiling comes before any copy.
    facts = specialise(arguments, grid, gpu.card.processors)
    program = translation.program_to_launch(facts, gpu.target())
    results = {view for view in _written(translation, arguments) if view.on_host}
    takes_turn = results and translation.has_atomics
    turn = _host_atomics if takes_turn else nullcontext()
    with turn, Staging(driver, stream, results) as staging:
        staging.upload(list(on_host))
        staged = staging.staged(arguments)
        tables = list_tables(driver, program, staged)
        if is_capturing and tables:  # a graph reads them from the host again at each replay
            gpu.hold_for_graph(tables.values(), stream)
        addresses = {
            slot: staging.duplicate(*view_of_numpy(table).byte_range(), on_host=True, like=0)
            for slot, table in tables.items()
        }

        launch = pack(gpu, program, staged, addresses, grid, stream)
        ordering = Ordering(gpu, stream, on_device)
        ordering.around(lambda: driver.launch(launch), [view.owner for view in on_device])
        gpu.hold_program(gpu.load(program), stream)

        for view in results:
            staging.write_back(view)
        if on_host and not on_device and not results:
            driver.wait(stream)  # for what it prints or asserts
    if on_host or any(argument.is_list for argument in arguments):
        return None

    def start() -> Start:
        from tile.runtime.launch.native import native_launch

        with gpu.active():
            return native_launch(gpu, program)

    return Launched(translation, arguments, start, gpu, program, lambda: driver.launch(launch))
