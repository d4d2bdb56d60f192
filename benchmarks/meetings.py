"""Checks, tunes and times the entrants of one workload."""

from functools import lru_cache, partial

import torch

import tile
from benchmarks.entrants import WORKLOADS, Course, candidates, neighbours, remember
from benchmarks.harness import Contender, Result
from benchmarks.trials import summary, try_all

# Shares of --seconds, since there are many contenders.
RACE, SURVEY = 1 / 2, 1 / 10
COPIED_BYTES = 128 << 20


@lru_cache(maxsize=2)
def course_of(name):
    return Course(WORKLOADS[name])


@lru_cache(maxsize=1)
def _copies():
    pairs = torch.randint(256, (2, 2, COPIED_BYTES), dtype=torch.uint8, device="cuda")
    return [partial(target.copy_, source) for target, source in pairs]


def copy(goal):
    """It counts the bytes read and those written."""
    return Contender("copy", _copies(), 2 * COPIED_BYTES, goal)


def free_operands():
    course_of.cache_clear()
    _copies.cache_clear()


class Meeting:
    """One workload's contenders, and the reasons why some could not take part."""

    def __init__(self, trials, config):
        self.trials, self.failures = trials, {}
        self.seconds, self.rounds = config.getoption("seconds"), config.getoption("rounds")

    def enter(self, entrant, name=None, goal=None):
        """A contender whose result has been checked, or None."""
        failure = self.trials[entrant].failure
        if not failure:
            try:
                return course_of(entrant.workload).contender(entrant, name, goal)
            except Exception as error:
                failure = summary(error)
        self.failures[entrant] = failure
        print(f"{entrant}: {failure}")
        return None

    def time(self, contenders, share, rounds):
        calls = [each.calls for each in contenders]
        timings = tile.benchmark(*calls, seconds=share * self.seconds, rounds=rounds)
        return [
            Result(c.name + " with host time" * t.includes_host, t.samples, c.amount, c.goal)
            for c, t in zip(contenders, timings, strict=True)
        ]

    def survey(self, entrants):
        """The rate of each that is right, from a short run."""
        right = {entrant: each for entrant in entrants if (each := self.enter(entrant))}
        results = dict(zip(right, self.time(right.values(), SURVEY, 3), strict=True))
        for entrant, result in results.items():
            microseconds = 1e6 * result.amount / result.rate
            print(f"{entrant}: {microseconds:.1f} us")
        return {entrant: result.rate for entrant, result in results.items()}

    def tune(self, workload, who):
        if rates := self.survey(candidates(workload, who)):
            remember(max(rates, key=rates.get))

    def vary(self, ours):
        """For each neighbour, its share of the best speed, or why it has none."""
        self.trials |= try_all(each for each in neighbours(ours) if each not in self.trials)
        rates = self.survey([ours, *neighbours(ours)])
        return {
            each.describe(): self.failures.get(each) or rates[each] / max(rates.values())
            for each in neighbours(ours)
        }

    def notes_on(self, ours):
        trial = self.trials[ours]
        notes = {"tiles": "x".join(str(value) for key, value in ours.settings if key[0] == "T")}
        if trial.spill_bytes:
            notes["spills"] = f"{trial.spill_bytes} B"
        return notes | {"compiles in": f"{trial.compile_seconds:.2f} s"}


def notes_on_neighbours(shares):
    notes = {}
    if timed := [share for share in shares.values() if not isinstance(share, str)]:
        notes["halved or doubled"] = f"{min(timed):.2f}"
    if len(timed) < len(shares):
        notes["refused"] = f"{len(shares) - len(timed)} of {len(shares)}"
    return notes
