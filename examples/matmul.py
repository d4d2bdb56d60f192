"""A matrix product on tensor cores, or on the CPU if there is no GPU."""

import argparse

import numpy as np

import tile


@tile.kernel
def matmul(
    a, b, c, TM: tile.Constant[int] = 128, TN: tile.Constant[int] = 256, TK: tile.Constant[int] = 64
):
    i, j = tile.bid(0), tile.bid(1)
    acc = tile.zeros((TM, TN), tile.float32)
    for k in range(tile.cdiv(a.shape[1], TK)):
        acc = tile.mma(tile.load(a, (i, k), (TM, TK)), tile.load(b, (k, j), (TK, TN)), acc)
    tile.store(c, (i, j), acc.astype(c.dtype))


def main():
    on_gpu = tile.current_device() == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096 if on_gpu else 1024, help="M, N and K")
    n = parser.parse_args().size
    if n < 1:
        parser.error("the size must be positive")

    a, b = np.random.default_rng(0).standard_normal((2, n, n), np.float32).astype(np.float16)
    arrays = tile.to_device(a), tile.to_device(b), tile.empty((n, n), tile.float16)

    def multiply():
        matmul[tile.cdiv(n, 128), tile.cdiv(n, 256)](*arrays)

    multiply()
    exact = a.astype(np.float32) @ b.astype(np.float32)
    error = np.linalg.norm(arrays[2].to_numpy() - exact) / np.linalg.norm(exact)
    (timing,) = tile.benchmark(multiply)

    rate = 2 * n**3 / timing.seconds
    print(f"{n} x {n} x {n} float16 on the {'GPU' if on_gpu else 'CPU'}")
    print(f"relative error {error:.1e}")
    print(f"{rate / 1e12:.1f} TFLOP/s" if on_gpu else f"{rate / 1e9:.1f} GFLOP/s")
    if not error < 1e-3:
        raise SystemExit("the result is wrong")


if __name__ == "__main__":
    main()
