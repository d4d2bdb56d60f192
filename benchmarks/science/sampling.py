"""Monte Carlo: the price of a call option, from random walks of the asset's logarithm."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from types import SimpleNamespace

import tile
from benchmarks.science.common import Science
from benchmarks.workloads.workload import Int, Launch, clear, table

SEED = 2024
SPOT, STRIKE, INTEREST, VOLATILITY = 100.0, 90.0, 0.05, 0.2  # over the option's whole life


@tile.kernel
def price_call(seed, payoff, steps, TN: Int):
    paths = tile.bid(0) * TN + tile.arange(TN)
    drift, spread = (INTEREST - VOLATILITY**2 / 2) / steps, VOLATILITY / tile.sqrt(steps * 1.0)
    growth = tile.zeros(TN, payoff.dtype)
    for step in range(steps):
        growth += drift + spread * tile.random_normal(seed, paths, step, dtype=payoff.dtype)
    tile.atomic_add(payoff, 0, tile.maximum(SPOT * tile.exp(growth) - STRIKE, 0).sum())


@dataclass(frozen=True)
class MonteCarlo(Science):
    paths: int = 1 << 21
    steps: int = 64

    unit = "us"

    @property
    def tolerance(self):
        """Four standard errors, since a peer draws other numbers."""
        return 4 * 1.05 / math.sqrt(self.paths)

    def arrays(self, make):
        return {"payoff": make.output(1, dtype=self.dtype)}

    def launches(self, x, TN):
        arguments = SEED, x.payoff, self.steps, TN
        return [clear(x.payoff), Launch(self.kernel, self.paths // TN, *arguments)]

    def reference(self, xp, x):
        """By the formula of Black and Scholes."""
        d = (math.log(SPOT / STRIKE) + INTEREST) / VOLATILITY + VOLATILITY / 2
        cdf = NormalDist().cdf
        mean = SPOT * math.exp(INTEREST) * cdf(d) - STRIKE * cdf(d - VOLATILITY)
        return {"mean": xp.asarray([mean])}

    def results(self, xp, x):
        return SimpleNamespace(mean=x.payoff / self.paths)

    def amount(self):
        return 1

    def small(self):
        return replace(self, paths=512, steps=2, tiles=table("TN", (256,)))


PATHS = table("TN", (1024,), (512,), (2048,))

WORKLOADS = [
    MonteCarlo("monte_carlo", price_call, PATHS),
    MonteCarlo("monte_carlo_float64", price_call, PATHS, dtype="float64"),
]
