"""The same work in parallel Numba: float32, fast math, and loops that LLVM can vectorise."""

import math

import numba
import numpy as np
from numba import float32, prange, uint32, uint64

from benchmarks.cpu.kernels import ESCAPE_STEPS, SOFTENING

parallel = numba.njit(parallel=True, fastmath=True, error_model="numpy")
inlined = numba.njit(inline="always", fastmath=True, error_model="numpy")


@parallel
def add(x, y, out):
    for i in prange(len(x)):
        out[i] = x[i] + y[i]


@parallel
def softmax(x, out):
    for i in prange(len(x)):
        row, weights = x[i], out[i]
        top, total = row[0], float32(0)
        for j in range(len(row)):
            top = max(top, row[j])
        for j in range(len(row)):
            weights[j] = math.exp(row[j] - top)
            total += weights[j]
        scale = float32(1) / total
        for j in range(len(row)):
            weights[j] *= scale


@parallel
def stencil(a, out):
    height, width = a.shape
    fifth, nothing = float32(0.2), np.zeros(width, np.float32)
    for i in prange(height):
        above = a[i - 1] if i > 0 else nothing
        below = a[i + 1] if i + 1 < height else nothing
        row, new = a[i], out[i]
        for j in range(width - 2):
            new[j + 1] = (row[j + 1] + above[j + 1] + below[j + 1] + row[j] + row[j + 2]) * fifth
        new[0] = (row[0] + above[0] + below[0] + row[1]) * fifth
        new[-1] = (row[-1] + above[-1] + below[-1] + row[-2]) * fifth


@parallel
def nbody(position, mass, out):
    xs, ys, zs = position[:, 0].copy(), position[:, 1].copy(), position[:, 2].copy()
    for i in prange(len(mass)):
        x, y, z = float32(0), float32(0), float32(0)
        for j in range(len(mass)):
            dx, dy, dz = xs[j] - xs[i], ys[j] - ys[i], zs[j] - zs[i]
            nearness = float32(1) / np.sqrt(dx * dx + dy * dy + dz * dz + float32(SOFTENING))
            weight = mass[j] * nearness * nearness * nearness
            x, y, z = x + dx * weight, y + dy * weight, z + dz * weight
        out[i, 0], out[i, 1], out[i, 2] = x, y, z


@parallel
def histogram(values, bins, threads):
    own = np.zeros((threads, len(bins) + 16), bins.dtype)  # no two threads share a cache line
    for thread in prange(threads):
        counts = own[thread]
        part = values[thread * len(values) // threads : (thread + 1) * len(values) // threads]
        for i in range(len(part)):
            counts[uint32(part[i])] += 1
    for thread in range(threads):
        for k in range(len(bins)):
            bins[k] += own[thread, k]


@parallel
def spmv(starts, columns, values, x, out):
    for i in prange(len(out)):
        total = float32(0)
        for k in range(uint64(starts[i]), uint64(starts[i + 1])):
            total += values[k] * x[uint32(columns[k])]
        out[i] = total


@parallel
def mandelbrot(out):
    size = len(out)
    step = float32(3 / size)
    for turn in prange(size):
        i = turn * 197 % size  # scatters the dear rows among the threads
        imaginary = float32(i) * step - float32(1.5)
        for j in range(size):
            real, x, y, count = float32(j) * step - float32(2), float32(0), float32(0), 0
            while count < ESCAPE_STEPS and x * x + y * y <= float32(4):
                x, y = x * x - y * y + real, float32(2) * x * y + imaginary
                count += 1
            out[i, j] = count


@inlined
def philox(seed, counter):
    a, b, c, d = uint32(counter), uint32(0), uint32(0), uint32(0)
    low_key, high_key = uint32(seed), uint32(0)
    for _ in range(10):
        first, second = uint64(a) * uint64(0xD2511F53), uint64(c) * uint64(0xCD9E8D57)
        a, b = uint32(uint32(second >> uint64(32)) ^ b ^ low_key), uint32(second)
        c, d = uint32(uint32(first >> uint64(32)) ^ d ^ high_key), uint32(first)
        low_key, high_key = uint32(low_key + 0x9E3779B9), uint32(high_key + 0xBB67AE85)
    return a, b


@parallel
def monte_carlo(seed, out, paths):
    for block in prange(len(out)):
        total = float32(0)
        for path in range(paths):
            first, second = philox(seed, block * paths + path)
            uniform = float32(first) * float32(2.0**-32) + float32(2.0**-33)
            angle = float32(np.int32(second)) * float32(math.pi * 2.0**-32)
            normal = np.sqrt(float32(-2) * math.log(uniform)) * math.sin(angle)
            price = float32(100) * math.exp(float32(0.03) + float32(0.2) * normal)
            total += max(price - float32(100), float32(0))
        out[block] = total
