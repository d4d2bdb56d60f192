"""Timing a kernel under every configuration of a search space."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

from tile.interop.tracing import untraced
from tile.runtime.kernel import kernel as Kernel
from tile.runtime.kernel import launch
from tile.runtime.launch.general import gpu_for, runs_natively
from tile.runtime.tuning.sampling import Config, Measurement, measure
from tile.runtime.tuning.timing import clock_for

SECONDS_PER_CONFIGURATION = 5.0
SECONDS_ON_A_CPU = 0.2  # whose times are seldom steady enough to stop sooner


@dataclass(frozen=True, kw_only=True)
class TuningResult(Generic[Config]):
    """`failures` holds the configuration, the exception's class and its message."""

    best: Measurement[Config]
    successes: Sequence[Measurement[Config]]
    failures: Sequence[tuple[Config, type[BaseException], str]]

    def summary(self, *, top_k: int = 10, bottom_k: int = 2) -> str:
        """The fastest and the slowest configurations, and the failures."""
        ranked = sorted(self.successes, key=lambda each: each.mean_us)
        rows = [
            f"{'*' if each is self.best else ' '} {each.config}: {each.mean_us:.1f} "
            f"+- {each.error_margin_us:.1f} us ({each.num_samples} samples)"
            for each in ranked
        ]
        if (hidden := len(rows) - top_k - bottom_k) > 0:
            rows[top_k : top_k + hidden] = [f"  ... {hidden} more"]
        for config, kind, message in self.failures:
            first_line = message.partition("\n")[0]
            rows.append(f"  {config}: {kind.__name__}: {first_line}")
        return "\n".join([f"{len(ranked)} succeeded, {len(self.failures)} failed", *rows])

    def __str__(self) -> str:
        return self.summary()


@untraced
def exhaustive_search(
    search_space: Iterable[Config],
    stream: Any,
    grid_fn: Callable[[Config], Any],
    kernel: Kernel | Callable[[Config], Kernel],
    args_fn: Callable[[Config], tuple[Any, ...]],
    hints_fn: Callable[[Config], Mapping[str, Any]] | None = None,
    *,
    quiet: bool = False,
    single_run_timeout_sec: float | None = None,
    flush_l2: bool = True,
) -> TuningResult[Config]:
    """Time `kernel` under each configuration, skipping those that fail.

    The kernel really runs, many times, and `args_fn` is called before each run. With a timeout,
    a configuration first runs on copies in another process, which is stopped if it overruns.
    """

    def trial(config: Config) -> Measurement[Config]:
        chosen = kernel if isinstance(kernel, Kernel) else kernel(config)
        if hints_fn is not None:
            chosen = chosen.replace_hints(**hints_fn(config))
        grid, args = grid_fn(config), tuple(args_fn(config))
        if single_run_timeout_sec is not None:
            from tile.runtime.tuning.trial_process import run_with_timeout

            run_with_timeout(chosen.definition, grid, args, single_run_timeout_sec)
        launch(stream, grid, chosen, args)
        binding = chosen.definition.bind(chosen.definition.values(args, {}))
        clock = clock_for(gpu_for(binding.arguments), binding.views, stream)
        on_host = SECONDS_ON_A_CPU if not clock.gpu and runs_natively() else 0
        return measure(
            config,
            lambda: partial(launch, clock.stream, grid, chosen, tuple(args_fn(config))),
            clock,
            seconds=SECONDS_PER_CONFIGURATION if clock.gpu else on_host,
            flush=flush_l2,
        )

    successes, failures = [], []
    for config in search_space:
        try:
            successes.append(trial(config))
        except Exception as error:
            failures.append((config, type(error), str(error)))
    if not successes and not failures:
        raise ValueError("the search space is empty")
    if not successes:
        config, kind, message = failures[0]
        raise ValueError(f"no valid config was found; {config} gave {kind.__name__}: {message}")
    best = min(successes, key=lambda each: each.mean_us)
    result = TuningResult(best=best, successes=tuple(successes), failures=tuple(failures))
    if not quiet:
        print(result.summary())
    return result
