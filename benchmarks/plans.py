"""Fits the rates of `tile/kernels/matmul_costs.py`, on other shapes than those that are reported.

python -m benchmarks.plans measure times.jsonl   # on a GPU; adds to the file
python -m benchmarks.plans fit times.jsonl
"""

import json
import statistics
import sys
from functools import partial
from unittest import mock

import numpy as np

import tile
from benchmarks.drawn_shapes import FAMILIES, draw
from benchmarks.harness import ROTATED_BYTES
from tile.kernels import multiplying
from tile.kernels.matmul_costs import Problem, Rates, Way, microseconds
from tile.kernels.matmul_plans import choose_plan, estimates, way_of

SEEDS = 0, *range(100, 111)
PLANS_FOR_EACH = 20
SHARED_ERROR = 0.7  # is forgiven: an error that all plans of a shape share changes no choice
PULL = 0.08  # towards today's rates
# The second fit makes the choices good. Plans this close in the model count as chosen alike.
NEAR, WEIGHT_OF_ERRORS, WEIGHT_OF_LARGE_LOSSES = 0.015, 0.1, 8


def _multiply_by(plan, sets):
    with mock.patch.object(multiplying, "choose_plan", return_value=plan):
        multiplying._plan.cache_clear()
        for arrays in sets:
            tile.kernels.matmul(*arrays)


def time_plans(sets):
    """A record for each of the plans that look best."""
    with mock.patch.object(multiplying, "choose_plan", wraps=choose_plan) as spy:
        multiplying._plan.cache_clear()
        tile.kernels.matmul(*sets[0])
    if not spy.called or not spy.call_args.args[3]:
        return  # a vector, or operands that TMA cannot move
    problem, dtype, card, *_ = spy.call_args.args
    plans, times = estimates(*spy.call_args.args)
    plans = [plans[i] for i in times.argsort()[:PLANS_FOR_EACH] if np.isfinite(times[i])]
    calls = (partial(_multiply_by, plan, sets) for plan in plans)
    for plan, timing in zip(plans, tile.benchmark(*calls, seconds=0.03, rounds=3), strict=True):
        way = way_of(plan, dtype, card, is_fine=True)
        yield problem, way, card.processors, card.bytes_per_second, timing.seconds / len(sets)


def measure(path):
    from benchmarks.test_gemm import normal

    families = [family for family in FAMILIES if family != "odd_sizes"]
    with open(path, "a") as file:
        for shape in (x for seed in SEEDS for family in families for x in draw(family, seed)):
            size = sum(array.nbytes for array in shape.arrays(normal))
            sets = [shape.arrays(normal) for _ in range(min(ROTATED_BYTES // size + 2, 256))]
            file.writelines(f"{json.dumps(record)}\n" for record in time_plans(sets))


def fit(path):
    from scipy.optimize import least_squares, minimize

    with open(path) as file:
        problems, ways, *columns = zip(*map(json.loads, file), strict=True)
    problem, way = Problem(*np.array(problems).T), Way(*map(np.array, zip(*ways, strict=True)))
    processors, peak, seconds = map(np.array, columns)
    shape = np.unique(problems, axis=0, return_inverse=True)[1]
    members = [np.flatnonzero(shape == each) for each in range(shape.max() + 1)]
    best = np.array([seconds[each].min() for each in members])
    weights = (best[shape] / seconds) ** 2

    def rates(changes):
        return Rates(*(Rates() * np.exp(changes)))

    def predicted(changes):
        return microseconds(way, problem, processors, peak / 1e6, rates(changes)) / 1e6

    def residuals(changes):
        errors = np.log(predicted(changes) / seconds)
        shared = np.bincount(shape, errors * weights) / np.bincount(shape, weights)
        return np.concatenate([(errors - SHARED_ERROR * shared[shape]) * weights, PULL * changes])

    def regret(changes):
        times, lost = np.log(predicted(changes)), np.log(seconds / best[shape])
        least = np.array([times[each].min() for each in members])
        chances = np.exp((least[shape] - times) / NEAR)
        chances /= np.bincount(shape, chances)[shape]
        errors = np.hypot(residuals(changes), 0.03).sum()
        return chances @ (lost + WEIGHT_OF_LARGE_LOSSES * lost**2) + WEIGHT_OF_ERRORS * errors

    changes = least_squares(residuals, np.zeros(len(Rates())), loss="soft_l1", f_scale=0.03).x
    changes = minimize(regret, changes, method="L-BFGS-B", options={"maxiter": 40}).x
    print(*(f"{name} = {x:.3g}" for name, x in rates(changes)._asdict().items()), sep="\n")
    times = predicted(changes)
    chosen = np.array([seconds[each[times[each].argmin()]] for each in members])
    print(f"Their choices take {statistics.geometric_mean(chosen / best):.3f} x the best time.")


if __name__ == "__main__":
    {"measure": measure, "fit": fit}[sys.argv[1]](sys.argv[2])
