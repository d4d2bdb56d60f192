"""A kernel over the chunks of a Dask array, on a local cluster of processes.

Kernels pickle, so each worker gets its own copy and runs it on its GPU, or on its CPU.
"""

import dask.array
import numpy as np
from dask.distributed import Client, LocalCluster

import tile


@tile.kernel
def normalise_rows(x, out, WIDTH: tile.Constant[int]):
    row = tile.load(x, (tile.bid(0), 0), (1, WIDTH))
    tile.store(out, (tile.bid(0), 0), row * tile.rsqrt(tile.sum(row * row)))


def normalise(chunk):
    out = np.empty_like(chunk)
    normalise_rows[len(chunk)](chunk, out, chunk.shape[1])
    return out


def main():
    x = np.random.default_rng(0).standard_normal((200, 96), np.float32)
    chunks = dask.array.from_array(x, chunks=(50, -1))
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster):
        result = chunks.map_blocks(normalise, meta=x[:0]).compute()
    np.testing.assert_allclose(result, x / np.linalg.norm(x, axis=1, keepdims=True), rtol=1e-5)
    print(f"normalised {len(result)} rows in {chunks.npartitions} chunks")


if __name__ == "__main__":
    main()
