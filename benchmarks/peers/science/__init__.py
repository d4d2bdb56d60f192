"""The peers of the scientific workloads: tuned CUDA C, and the libraries that CuPy calls."""

import numpy as np
import torch

from benchmarks.peers.common import Library, Peers
from benchmarks.peers.science.cuda import Source, in_turn
from benchmarks.science import dense, fourier, irregular, pairs, sampling, scatters, stencils
from benchmarks.workloads.workload import PROCESSORS, table


class Star(Peers):
    @property
    def copy_goal(self):
        return 0.92 if len(self.workload.derivative) == 2 else None

    @property
    def configs(self):
        names = "BX BY DEPTH STAGED"
        if len(self.workload.shape) == 2:
            return table(names, (128, 1, 4, 0), (256, 1, 2, 0), (128, 1, 8, 0))
        if len(self.workload.derivative) == 2:
            return table(names, (32, 8, 4, 0), (64, 4, 8, 0), (32, 4, 2, 0), (32, 8, 16, 1))
        return table(names, (16, 16, 32, 1), (32, 16, 64, 1), (32, 8, 32, 1), (16, 16, 32, 0))

    def cuda(self, x, BX, BY, DEPTH, STAGED):
        w = self.workload
        nz, ny, nx = w.shape if len(w.shape) == 3 else (w.shape[0], 1, w.shape[1])
        source = Source(
            "star",
            w.dtype,
            NZ=nz,
            NY=ny,
            NX=nx,
            BX=BX,
            BY=BY,
            DEPTH=DEPTH,
            STAGED=STAGED,
            R=len(w.derivative) - 1,
            DERIVATIVE=w.derivative,
            RATE=stencils.RATE,
            PERIODIC=int(isinstance(w, stencils.PeriodicStencil)),
        )
        grid = nx * w.itemsize // (16 * BX), ny // BY, nz // DEPTH
        return source.call(grid, (BX, BY), x.a, x.out)


class Filter(Peers):
    configs = table("BX BY ROWS", (32, 8, 4), (32, 4, 8), (16, 8, 4))

    def cuda(self, x, BX, BY, ROWS):
        (ny, nx), k = self.workload.shape, self.workload.width
        source = Source("filter", "float32", NY=ny, NX=nx, K=k, BX=BX, BY=BY, ROWS=ROWS)
        return source.call((nx // (4 * BX), ny // (BY * ROWS)), (BX, BY), x.a, x.w, x.out)


class Lattice(Peers):
    configs = table("BX BY", (32, 8), (64, 8), (32, 16))

    def cuda(self, x, BX, BY):
        (ny, nx), rate = self.workload.shape, stencils.RELAXATION
        source = Source("lattice", "float32", NY=ny, NX=nx, BX=BX, BY=BY, RELAXATION=rate)
        return source.call((nx // BX, ny // BY), (BX, BY), x.a, x.out)


class NBody(Peers):
    configs = table("BX OWN PARTS", (64, 2, 8), (32, 4, 8), (32, 2, 8), (128, 1, 4))

    def cuda(self, x, BX, OWN, PARTS):
        w, physics = self.workload, {"SOFTENING": pairs.SOFTENING, "TIME_STEP": pairs.TIME_STEP}
        source = Source("n_body", w.dtype, COUNT=w.count, BX=BX, OWN=OWN, PARTS=PARTS, **physics)
        return source.call(w.count // (BX * OWN), (BX, PARTS), x.before, x.after)


class KMeans(Peers):
    configs = table("THREADS OWN", (128, 2), (128, 4), (256, 1))

    def cuda(self, x, THREADS, OWN):
        w = self.workload
        source = Source("k_means", w.dtype, K=w.k, D=w.dimensions, THREADS=THREADS, OWN=OWN)
        return source.call(w.count // (THREADS * OWN), THREADS, x.points, x.centres, x.labels)


class MinPlus(Peers):
    configs = table("OWN", (8,), (4,))

    def cuda(self, x, OWN):
        source = Source("min_plus", "float32", N=self.workload.size, OWN=OWN)
        return source.call((self.workload.size // (16 * OWN),) * 2, 256, x.a, x.b, x.c)


class Histogram(Peers):
    configs = table("THREADS WAVES", (512, 4), (1024, 2), (256, 16))

    def cuda(self, x, THREADS, WAVES):
        w = self.workload
        source = Source("histogram", w.dtype, COUNT=w.count, BINS=w.bins, THREADS=THREADS)
        return in_turn(x.bins.zero_, source.call(WAVES * PROCESSORS, THREADS, x.values, x.bins))


class CloudInCell(Peers):
    configs = table("LANES", (2,), (1,))

    def cuda(self, x, LANES):
        source = Source("deposit", "float32", SIDE=self.workload.side, LANES=LANES)
        call = source.call(len(x.masses) * LANES // 256, 256, x.positions, x.masses, x.density)
        return in_turn(x.density.zero_, call)


class Scan(Peers):
    configs = table("THREADS OWN", (256, 2), (512, 1), (256, 4))

    def cuda(self, x, THREADS, OWN):
        tiles = len(x.values) // (4 * THREADS * OWN)
        source = Source("scan", "float32", TILES=tiles, THREADS=THREADS, OWN=OWN)
        return in_turn(
            source.call(tiles, THREADS, x.values, x.totals, name="sum_tiles"),
            source.call(1, 1024, x.totals, name="scan_totals"),
            source.call(tiles, THREADS, x.values, x.totals, x.out, name="scan_tiles"),
        )

    def libraries(self):
        def by_cupy(x):
            import cupy

            values, out = cupy.asarray(x.values), cupy.asarray(x.out)
            return lambda: cupy.cumsum(values, out=out)

        def in_one_pass(x):
            return lambda: torch.cumsum(x.values, 0, out=x.out)

        return [Library("CuPy", by_cupy), Library("CUB's one pass", in_one_pass, is_rival=False)]


class Compaction(Peers):
    configs = table("THREADS OWN", (256, 4), (256, 2), (512, 4))

    def cuda(self, x, THREADS, OWN):
        source = Source("compact", "float32", THREADS=THREADS, OWN=OWN)
        call = source.call(
            len(x.values) // (4 * THREADS * OWN), THREADS, x.values, x.kept, x.length
        )
        return in_turn(x.length.zero_, call)


class Fourier(Peers):
    def libraries(self):
        return [Library("cuFFT", lambda x: lambda: {"spectra": torch.fft.fft(x.signals)})]


class Mandelbrot(Peers):
    configs = table("BX BY", (8, 16), (8, 8), (16, 16))

    def cuda(self, x, BX, BY):
        side, steps = self.workload.side, irregular.ESCAPE_STEPS
        source = Source("mandelbrot", "float32", SIDE=side, STEPS=steps, BX=BX, BY=BY)
        return source.call((side // BX, side // BY), (BX, BY), x.out)


class SparseProduct(Peers):
    configs = table("LANES", (16,), (8,), (32,))

    def cuda(self, x, LANES):
        arguments = x.starts, x.columns, x.values, x.x, x.out
        source = Source("sparse_product", "float32", LANES=LANES)
        return source.call(len(x.out) * LANES // 128, 128, *arguments)

    def libraries(self):
        def prepare(x):
            matrix = torch.sparse_csr_tensor(x.starts, x.columns, x.values, (len(x.x),) * 2)
            return lambda: {"out": matrix @ x.x}

        return [Library("cuSPARSE", prepare)]


class Cholesky(Peers):
    configs = table("THREADS", (256,), (128,))

    def cuda(self, x, THREADS):
        w = self.workload
        source = Source("cholesky", w.dtype, N=w.n)
        return source.call(w.count * w.n // THREADS, THREADS, x.matrices, x.factors)


class TriangularSolve(Peers):
    configs = table("THREADS", (128,), (64,))

    def cuda(self, x, THREADS):
        source = Source("substitute", "float32", THREADS=THREADS)
        return source.call(x.sides.numel() // THREADS, THREADS, x.matrices, x.sides, x.solutions)


class ComplexProduct(Peers):
    def libraries(self):
        return [Library("cuBLAS", lambda x: lambda: torch.mm(x.a, x.b, out=x.c))]


class MonteCarlo(Peers):
    configs = table("THREADS", (256,), (512,))

    def cuda(self, x, THREADS):
        w = self.workload
        market = {k: getattr(sampling, k) for k in ("SPOT", "STRIKE", "INTEREST", "VOLATILITY")}
        source = Source("monte_carlo", w.dtype, STEPS=w.steps, THREADS=THREADS, **market)
        call = source.call(w.paths // THREADS, THREADS, x.payoff, np.uint32(sampling.SEED))
        return in_turn(x.payoff.zero_, call)


PEERS = {
    stencils.Stencil: Star,
    stencils.PeriodicStencil: Star,
    stencils.Filter: Filter,
    stencils.LatticeBoltzmann: Lattice,
    pairs.NBody: NBody,
    pairs.KMeans: KMeans,
    pairs.MinPlus: MinPlus,
    scatters.Histogram: Histogram,
    scatters.CloudInCell: CloudInCell,
    scatters.Scan: Scan,
    scatters.Compaction: Compaction,
    fourier.Fourier: Fourier,
    irregular.Mandelbrot: Mandelbrot,
    irregular.SparseProduct: SparseProduct,
    dense.Cholesky: Cholesky,
    dense.TriangularSolve: TriangularSolve,
    dense.ComplexProduct: ComplexProduct,
    sampling.MonteCarlo: MonteCarlo,
}
