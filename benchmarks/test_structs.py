"""Arrays of 32 Mi records, beside a device copy and CUDA C. Whole records count, both ways."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import tile
from benchmarks import struct_kernels as kernels
from benchmarks.harness import Contender
from benchmarks.test_memory import device_copy

torch = pytest.importorskip("torch")
cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

RECORDS, DISTINCT = 32 << 20, 1 << 16
GRID = RECORDS // kernels.BLOCK
DT = 0.5  # a power of two, so that results are the same with and without fma


def random_records(dtype, seed=0):
    """Their holes are random too."""
    generator = np.random.default_rng(seed)
    records = generator.integers(0, 256, DISTINCT * dtype.itemsize, np.uint8).view(dtype)
    for name in dtype.names:
        if dtype[name].base.kind == "f":
            records[name] = generator.standard_normal(records[name].shape)
    return records


def repeated_bytes(array):
    data = array if array.flags.c_contiguous else array.copy()
    return torch.from_numpy(data.reshape(-1).view(np.uint8)).cuda().repeat(RECORDS // DISTINCT)


@pytest.fixture
def beside_cuda_c(race):
    """`before` and `after` hold the kernel's arrays, on DISTINCT records."""

    def run(kernel, before, after, scalars, goal):
        peer = cupy.RawKernel(kernels.cuda_c(kernel, before[0].dtype), "peer")

        def ours(buffers):
            arrays = [
                tile.asarray(buffer.view(RECORDS, -1) if like.ndim > 1 else buffer).view(like.dtype)
                for buffer, like in zip(buffers, before, strict=True)
            ]
            return partial(kernel[GRID], *arrays, *scalars)

        def theirs(buffers):
            pointers = [np.uint64(buffer.data_ptr()) for buffer in buffers]
            arguments = np.int32(RECORDS), *pointers, *map(np.float32, scalars)
            return partial(peer, (GRID,), (kernels.BLOCK,), arguments)

        buffers, contenders = [repeated_bytes(each) for each in before], []
        for name, bind in {"tile": ours, "CUDA C": theirs}.items():
            for buffer, data in zip(buffers, before, strict=True):
                buffer.copy_(repeated_bytes(data))
            call = bind(buffers)
            call()
            assert all(map(torch.equal, buffers, map(repeated_bytes, after))), f"{name} is wrong"
            contenders.append(Contender(name, [call], 2 * RECORDS * before[0].itemsize, None))
        race(contenders[0], replace(device_copy(), goal=goal), contenders[1], unit="GB/s")

    return run


@pytest.mark.parametrize(
    ("dtype", "goal"),
    [(kernels.PARTICLE, 0.95), (kernels.PARTICLE_WITH_ID, 0.95), (kernels.PADDED_PARTICLE, None)],
    ids=["28", "32", "28-in-32"],
)
def test_drift(beside_cuda_c, dtype, goal):
    after = random_records(dtype)
    after["pos"] += after["vel"] * DT
    beside_cuda_c(kernels.drift, [random_records(dtype)], [after], [DT], goal)


def test_packed_9(beside_cuda_c):
    after = random_records(kernels.SAMPLE)
    after["value"] += after["tag"] * DT
    beside_cuda_c(kernels.bias, [random_records(after.dtype)], [after], [DT], 0.80)


def test_packed_50(beside_cuda_c):
    after = random_records(kernels.FACET)
    after["corners"] += after["normal"][:, None] * DT
    beside_cuda_c(kernels.extrude, [random_records(after.dtype)], [after], [DT], 0.80)


@pytest.mark.parametrize("direction", ["to_fields", "from_fields"])
def test_conversion(beside_cuda_c, direction):
    def arrays(records, fields):
        return [records, *(fields[name] for name in fields.dtype.names)]

    data, other = (random_records(kernels.PARTICLE, seed) for seed in range(2))
    before = arrays(data, other) if direction == "to_fields" else arrays(other, data)
    beside_cuda_c(getattr(kernels, direction), before, arrays(data, data), [], 0.90)
