"""The Fourier transform of each row, by the butterflies that one would write in NumPy."""

from dataclasses import dataclass, replace

import numpy as np

import tile
from benchmarks.science.common import Science
from benchmarks.workloads.workload import Int, Launch, table


@tile.kernel
def fft(signals, spectra, N: Int, TM: Int):
    x = tile.load(signals, (tile.bid(0), 0), (TM, N))[:, None, :]
    for stage in range(N.bit_length() - 1):
        done, half = 1 << stage, N >> stage + 1
        twiddles = np.exp(-1j * np.pi * np.arange(done) / done).astype(np.complex64)
        even, odd = x[:, :, :half], x[:, :, half:] * twiddles[:, None]
        x = tile.cat((even + odd, even - odd), 1)
    tile.store(spectra, (tile.bid(0), 0), x[:, :, 0])


@dataclass(frozen=True)
class Fourier(Science):
    dtype: str = "complex64"
    length: int = 0
    points: int = 1 << 24

    def arrays(self, make):
        shape = self.points // self.length, self.length
        return {
            "signals": make.normal(*shape, dtype=self.dtype),
            "spectra": make.output(*shape, dtype=self.dtype),
        }

    def launches(self, x, TM):
        grid = tile.cdiv(len(x.signals), TM)
        return [Launch(self.kernel, grid, x.signals, x.spectra, self.length, TM)]

    def reference(self, xp, x):
        return {"spectra": xp.fft.fft(x.signals)}

    def amount(self):
        return 2 * self.itemsize * self.points

    def small(self):
        return replace(self, length=16, points=48, tiles=table("TM", (2,)))


WORKLOADS = [
    Fourier("fft_64", fft, table("TM", (16,), (32,), (8,)), length=64),
    Fourier("fft_256", fft, table("TM", (4,), (8,), (2,)), length=256),
    Fourier("fft_4096", fft, table("TM", (1,)), length=4096),
]
