"""The ready kernels, and the README's product, assemble with no spills.

By default the cases take the sets of features in turn. With `--arch`, each runs for all it names.
"""

import itertools
import os
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import tile
from benchmarks.gemm_kernels import matmul
from tests.conftest import chosen_archs
from tests.devices import OTHER_ARCHS, assemble
from tests.kernels.support import with_tiles_of
from tests.sim.driver import SimulatedDriver
from tile import kernels
from tile.runtime.drivers import use_driver


def blank(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


def attention(size, **options):
    return lambda: kernels.attention(*(blank(1, 8, 2048, size) for _ in "qkv"), **options)


def attention_gradients(size, **options):
    def run():
        torch = pytest.importorskip("torch")
        q, k, v = (torch.from_numpy(blank(1, 8, 2048, size)).requires_grad_() for _ in "qkv")
        result = kernels.attention(q, k, v, **options)
        result.backward(torch.zeros_like(result))

    return run


def scaled_matmul():
    a, b = (blank(2048, 1024, dtype=float8_e4m3fn) for _ in "ab")
    kernels.scaled_matmul(
        a, b.T, blank(2048, 1, dtype=np.float32), blank(1, 2048, dtype=np.float32)
    )


def paged_attention(tokens=1):
    cache, table = blank(64, 64, 2, 128), blank(4, 16, dtype=np.int32)
    kernels.paged_attention(blank(4, tokens, 8, 128), cache, cache.copy(), 1000, table)


STARTS = np.int32([0, 1000, 2048])
QUICK = {
    "plain": lambda: matmul[8, 4](*(blank(1000, 1000) for _ in "abc")),
    "softmax": lambda: kernels.softmax(blank(256, 4096)),
    "paged_attention": paged_attention,
    "transpose": lambda: kernels.transpose(blank(1024, 1024), 0, 1),
}
CASES = QUICK | {
    "matmul": lambda: kernels.matmul(blank(2048, 1024), blank(1024, 2048)),
    "int8": lambda: kernels.matmul(
        blank(2048, 1024, dtype=np.int8), blank(2048, 1024, dtype=np.int8).T
    ),
    "grouped_matmul": lambda: kernels.grouped_matmul(
        blank(2048, 512), blank(2, 512, 2048), STARTS[1:]
    ),
    "scaled_matmul": scaled_matmul,
    "int4_matmul": lambda: kernels.int4_matmul(
        blank(8, 1024), blank(2048, 512, dtype=np.uint8), blank(2048, 8)
    ),
    "attention-d64": attention(64),
    "attention-d128": attention(128, causal=True),
    "attention-d256": attention(256),
    "attention-capped": attention(128, softcap=30.0),
    "gradients-d64": attention_gradients(64, causal=True),
    "gradients-d128": attention_gradients(128),
    "paged_prefill": lambda: paged_attention(tokens=256),
    "varlen_attention": lambda: kernels.varlen_attention(
        *(blank(2048, 8, 128) for _ in "qkv"), STARTS, STARTS
    ),
    "rope": lambda: kernels.rope(blank(1, 8, 512, 128), None, blank(512, 128), blank(512, 128)),
    "rms_norm": lambda: kernels.rms_norm(blank(256, 4096), (4096,), blank(4096)),
    "layer_norm": lambda: kernels.layer_norm(blank(256, 4096), (4096,), blank(4096), blank(4096)),
    "swiglu": lambda: kernels.swiglu(blank(256, 4096)),
    "cross_entropy": lambda: kernels.cross_entropy(blank(64, 32000), blank(64, dtype=np.int64)),
    "topk": lambda: kernels.topk(blank(256, 4096), 8),
    "sum": lambda: kernels.sum(blank(1024, 1024), 0),
}


def pytest_generate_tests(metafunc):
    archs = chosen_archs(metafunc.config)
    pairs = itertools.product(CASES, archs) if archs else zip(QUICK, OTHER_ARCHS, strict=True)
    metafunc.parametrize(("name", "arch"), list(pairs))


def test_nothing_spills(name, arch):
    driver, loaded = SimulatedDriver(arch, edit_ptx=lambda ptx: loaded.append(ptx) or ptx), []
    driver.device.launch = lambda *_: None
    with (
        mock.patch.dict(os.environ, TILE_ARCH=arch),
        with_tiles_of(arch),
        use_driver(driver),
        tile.device("cuda"),
    ):
        CASES[name]()
    assert {assemble(ptx, arch).spill_bytes for ptx in loaded} == {0}
