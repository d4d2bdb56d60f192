"""Kernels that choose their own constants by timing them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from tile.errors import TileError
from tile.interop.arrays import is_array, view_of
from tile.interop.tracing import traced_as, untraced
from tile.interop.view import overlapping_runs
from tile.runtime.binding.arguments import Binding
from tile.runtime.binding.constant_keys import constant_key
from tile.runtime.binding.facts import specialise
from tile.runtime.binding.grid import Grid
from tile.runtime.binding.hints import ALLOWED, check_hints, obeyed
from tile.runtime.binding.methods import bound_to
from tile.runtime.binding.watching import Variant, Variants
from tile.runtime.compiling.compiled import CompiledKernel
from tile.runtime.compiling.translation import Translation
from tile.runtime.definition import Definition
from tile.runtime.driver import DriverError
from tile.runtime.gpu import Gpu
from tile.runtime.kernel import GridLike, kernel, launchers_of
from tile.runtime.launch.general import gpu_for, native_code, run, runs_natively
from tile.runtime.launch.ordering import Ordering
from tile.runtime.launch.staging import Staging
from tile.runtime.tracing.launches import trace_entry, trace_subscript
from tile.runtime.tracing.recording import has_traced, record_launch
from tile.runtime.tuning import cpu_trials
from tile.runtime.tuning.sampling import measure
from tile.runtime.tuning.shortcuts import MAX_CHOICES, Choice, Shortcuts
from tile.runtime.tuning.store import Entry, named_facts
from tile.runtime.tuning.timing import Clock, Work, clock_for

if TYPE_CHECKING:
    from os import PathLike
    from pathlib import Path

Config = Mapping[str, Any]
Key = Sequence[str] | Callable[[dict[str, Any]], Hashable] | None

SECONDS_PER_CONFIGURATION = 0.1


@dataclass(frozen=True)
class _Candidate:
    position: int  # among the configurations
    binding: Binding
    translation: Translation
    grid: Grid


@untraced
class TunedKernel:
    """A kernel with configurations to choose from. It is launched like any kernel."""

    def __init__(self, base: kernel, configs: Sequence[Config], key: Key, quiet: bool) -> None:
        if not isinstance(base, kernel):
            raise TypeError("@tile.autotune goes above @tile.kernel")
        if not configs:
            raise ValueError("autotune needs at least one configuration")
        rules = base.definition.rules
        for config in configs:
            for name in config.keys() - rules.keys() - ALLOWED.keys():
                raise TypeError(f"{name!r} is neither a parameter of {base} nor a kernel option")
            check_hints({name: config[name] for name in config.keys() - rules.keys()})
        for name in () if key is None or callable(key) else key:
            if name not in rules:
                raise TypeError(f"the key {name!r} is not a parameter of {base}")
        self.kernel, self.configs, self._key, self._quiet = base, configs, key, quiet
        self.definition, self._pyfunc = base.definition, base.definition.function
        constants = ({x: each[x] for x in each if x in rules} for each in configs)
        self.presets = tuple(base.presets[0] | each for each in constants)
        self._choices: Variants[int] = Variants(MAX_CHOICES)
        quick_key = self._own_key if callable(key) else key or ()
        self._shortcuts = Shortcuts(self._pyfunc, self._choose_and_launch, quick_key)
        trace_entry(self, self._shortcuts.entry, takes_stream=True)
        self._cutile_launchers = self._shortcuts  # cuTile source has no tuned kernels
        self.definitions = _definitions_for(base.definition, configs)
        launchers = {each: launchers_of(each) for each in set(self.definitions)}
        self._launchers = [launchers[each] for each in self.definitions]

    @traced_as(trace_subscript)
    def __getitem__(self, grid: GridLike) -> Callable[..., None]:
        return partial(self._shortcuts.entry, grid, None)

    @traced_as(bound_to)
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return bound_to(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return TunedKernel, (self.kernel, self.configs, self._key, self._quiet)

    def tune(self, grid: GridLike, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The configuration that this launch would use. No array changes."""
        given = self.definition.signature.bind_partial(*args, **kwargs).arguments
        config = self.configs[self.choose(grid, None, given)]
        return {name: given.get(name, value) for name, value in config.items()}

    def compile(self, /, *args: Any, arch: str = "sm_90", **kwargs: Any) -> CompiledKernel:
        """As `kernel.compile`, with the first configuration for what the arguments leave open."""
        given = self.definition.signature.bind_partial(*args, **kwargs).arguments
        return self.definitions[0].compile(self.values(0, given), arch)

    def export(
        self,
        folder: str | PathLike[str],
        /,
        *args: Any,
        arch: str | Sequence[str] = ("sm_80", "sm_90"),
        name: str | None = None,
        **constants: Any,
    ) -> tuple[Path, Path]:
        """As `kernel.export`, with the first configuration for what the arguments leave open."""
        given = self.definition.signature.bind_partial(*args, **constants).arguments
        return self.definitions[0].export(folder, self.values(0, given), arch, name)

    def _choose_and_launch(self, grid: GridLike, stream: Any, given: dict[str, Any]) -> None:
        if has_traced(given):
            return record_launch(self, stream, grid, given)
        position = self.choose(grid, stream, given)
        values, count = self.values(position, given), self._pyfunc.__code__.co_argcount
        by_keyword = dict(zip(list(self.definition.rules)[count:], values[count:], strict=True))
        self._launchers[position].entry(grid, stream, *values[:count], **by_keyword)

    def _recall_later(
        self, grid: GridLike, given: Config, binding: Binding, choice: Variant[int]
    ) -> int:
        values = zip(self.definition.rules, self.values(choice.value, given), strict=True)
        presets = tuple(None if name in given else value for name, value in values)
        recalled = Choice(choice.is_current, self._launchers[choice.value].entry, presets)
        self._shortcuts.add(grid, given, binding.arguments, recalled)
        return choice.value

    def values(self, position: int, given: Config) -> list[Any]:
        """What the caller gives pins a constant."""
        known, values = {**self.configs[position], **given}, []
        for name, parameter in self.definition.signature.parameters.items():
            values.append(known.get(name, parameter.default))
            if values[-1] is parameter.empty:
                raise TypeError(f"{self._pyfunc.__name__}() is missing the argument '{name}'")
        return values

    def choose(self, grid: GridLike, stream: Any, given: Config) -> int:
        binding = self.definition.bind(self.values(0, given))
        candidates = partial(self._candidates, grid, given)
        gpu = gpu_for(binding.arguments)
        call = binding.key, frozenset(given), callable(grid)
        subject = self._pyfunc, binding.template, self.configs
        if gpu is None and not runs_natively():  # the interpreter's times say nothing
            if first := self._choices.find(call):
                return self._recall_later(grid, given, binding, first)
            return self._choices.compute(call, subject, lambda: candidates()[0].position).value

        # Launches with the same constants and the same problem share one choice.
        own_key = self._own_key(given)
        problem = named_facts(binding), _buckets(binding) if self._key is None else own_key
        machine = f"{gpu.card.name}, {gpu.target().name}" if gpu else cpu_trials.machine()
        key = gpu, machine, call, problem
        if choice := self._choices.find(key):
            return self._recall_later(grid, given, binding, choice)
        pinned = sorted(name for name in given if any(name in each for each in self.configs))
        options = obeyed(self.definition.hints).items()
        entry = Entry(self._pyfunc, self.configs, binding, (pinned, problem, *options), machine)
        if gpu is None:
            trials = _load_natively, _native_microseconds
            search = partial(self._search, _ignoring_options(candidates()), entry, *trials)
            return self._choices.compute(key, subject, search).value
        with gpu.active():
            clock = clock_for(gpu, binding.views, stream)
            load, time = partial(_load, gpu), partial(_microseconds, clock, gpu)
            search = partial(self._search, candidates(), entry, load, time)
            if gpu.driver.is_capturing(clock.stream):
                return search(may_time=False)
            return self._choices.compute(key, subject, search).value

    def _own_key(self, given: Config) -> Hashable:
        """What the user's `key` makes of the arguments, if there is one."""
        if self._key is None:
            return None
        bound = dict(zip(self.definition.rules, self.values(0, given), strict=True))
        if callable(self._key):
            return self._key(bound)
        named = (bound[name] for name in self._key)
        return tuple(view_of(x).shape if is_array(x) else constant_key(x) for x in named)

    def _candidates(self, grid: GridLike, given: Config) -> list[_Candidate]:
        """The configurations that the front end accepts, less those that repeat another."""
        found: dict[tuple[Hashable, Definition], _Candidate] = {}
        errors: list[TileError] = []
        for position, configured in enumerate(self.definitions):
            values = self.values(position, given)
            binding = self.definition.bind(values)
            try:
                translation = configured.translate(binding)
            except TileError as error:
                errors.append(error)
                continue
            candidate = _Candidate(
                position, binding, translation, self.definition.grid(grid, values)
            )
            found.setdefault((_constants(binding), configured), candidate)
        if not found:
            raise errors[0]
        if not callable(grid) and len({constants for constants, _ in found}) > 1:
            raise TypeError(
                "the configurations have different constants, so the grid must be a function of "
                "the arguments, such as `lambda args: tile.cdiv(n, args['TILE'])`"
            )
        return list(found.values())

    def _search(
        self,
        candidates: list[_Candidate],
        entry: Entry,
        load: Callable[[_Candidate], Exception | None],
        microseconds: Callable[[_Candidate], float],
        may_time: bool = True,
    ) -> int:
        saved = entry.read()
        for candidate in candidates:
            if candidate.position == saved and load(candidate) is None:
                return candidate.position
        candidates = _loadable(load, candidates)
        if not may_time or len(candidates) == 1:
            return candidates[0].position

        times = {}
        for done, candidate in enumerate(candidates, 1):
            times[candidate.position] = time = microseconds(candidate)
            if not self._quiet:
                progress = f"tuning {self._pyfunc.__name__} {done}/{len(candidates)}"
                print(
                    f"{progress}: {self.configs[candidate.position]} {time:.1f} us", file=sys.stderr
                )
        choice = min(times, key=times.__getitem__)
        entry.write(choice, times)
        return choice


def _definitions_for(base: Definition, configs: Sequence[Config]) -> list[Definition]:
    """The kernel with each configuration's options. A parameter hides an option of its name."""

    @cache
    def having(*options: tuple[str, Any]) -> Definition:
        is_base = dict(options) == obeyed(base.hints)
        return base if is_base else base.with_hints(dict(options))

    own = ({name: each[name] for name in each.keys() - base.rules.keys()} for each in configs)
    return [having(*obeyed(base.hints | options).items()) for options in own]


def _constants(binding: Binding) -> Hashable:
    """All that a configuration can change in the arguments."""
    return binding.key, tuple(constant_key(each.scalar) for each in binding.arguments)


def _buckets(binding: Binding) -> Hashable:
    return tuple(tuple((n - 1).bit_length() for n in view.shape) for view in binding.views)


def _load(gpu: Gpu, candidate: _Candidate) -> Exception | None:
    """Compile and load it, and return what went wrong."""
    facts = specialise(candidate.binding.arguments, candidate.grid, gpu.card.processors)
    try:
        with gpu.active():
            gpu.load(candidate.translation.program_to_launch(facts, gpu.target()))
    except (TileError, DriverError) as error:
        return error
    return None


def _loadable(
    load: Callable[[_Candidate], Exception | None], candidates: list[_Candidate]
) -> list[_Candidate]:
    """Compile all at once, and keep those that the device takes."""
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(copy_context().run, load, each) for each in candidates]
    errors = [future.result() for future in futures]
    if errors[0] is not None and all(errors):
        raise errors[0]
    return [each for each, error in zip(candidates, errors, strict=True) if error is None]


def _microseconds(clock: Clock, gpu: Gpu, candidate: _Candidate) -> float:
    """The kernel runs on copies of what it writes, which are made afresh before each run."""
    arguments, translation = candidate.binding.arguments, candidate.translation
    on_host = [view for view in candidate.binding.views if view.on_host]
    on_device = [view for view in candidate.binding.views if not view.on_host]
    written = {view for position in translation.written for view in arguments[position].views}
    changed = [run for run in overlapping_runs(on_device) if written.intersection(run.views)]

    def time() -> float:
        with Staging(gpu.driver, clock.stream) as staging:
            staging.upload(on_host)
            staging.upload([view for run in changed for view in run.views])
            staged = staging.staged(arguments)
            general = partial(run, translation, staged, candidate.grid, clock.stream)
            launched = general()
            launch = (launched and launched.again) or general

            def prepare() -> Work:
                staging.refresh()
                return launch

            seconds = SECONDS_PER_CONFIGURATION
            return measure(None, prepare, clock, seconds=seconds, flush=True).mean_us

    owners = [view.owner for view in on_device]
    return Ordering(gpu, clock.stream, on_device).around(time, owners)


def _ignoring_options(candidates: list[_Candidate]) -> list[_Candidate]:
    """On a CPU, configurations that differ only in the kernel's options are alike."""
    firsts: dict[Hashable, _Candidate] = {}
    for each in candidates:
        firsts.setdefault(_constants(each.binding), each)
    return list(firsts.values())


def _load_natively(candidate: _Candidate) -> Exception | None:
    try:
        native_code(candidate.translation, candidate.binding.arguments)
    except TileError as error:
        return error
    return None


def _native_microseconds(candidate: _Candidate) -> float:
    launch = candidate.translation, candidate.binding.arguments, candidate.grid
    return cpu_trials.microseconds(*launch, SECONDS_PER_CONFIGURATION)


@untraced
def autotune(
    configs: Iterable[Config], key: Key = None, *, quiet: bool = False
) -> Callable[[kernel], TunedKernel]:
    """Above `@tile.kernel`: choose among dicts of constants and options by timing each.

    The choice is made once per specialisation and power-of-two bucket of the arrays' shapes. `key`
    replaces the bucket: it is a list of parameter names, or a function of the dict of arguments.
    """
    names = [key] if isinstance(key, str) else key
    return partial(TunedKernel, configs=[dict(each) for each in configs], key=names, quiet=quiet)
