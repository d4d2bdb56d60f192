"""A recipe gives the same launch in Python and as machine code, whatever the shapes."""

import ctypes

import numpy as np
import pytest

import tile
from benchmarks.gemm_kernels import matmul
from tests.runtime.common import copy
from tile.runtime.compiling import disk_cache
from tile.runtime.gpu import find_gpu
from tile.runtime.host import machine_code
from tile.runtime.host.writer import HostWriter
from tile.runtime.launch.native import native_launch, words_of
from tile.runtime.launch.recipes import Inputs, conditions

Function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


@pytest.mark.devices("sim", "cuda")
def test_one_native_launch_serves_every_shape(device):
    gpu, start = find_gpu(), None
    for m, n, k in [(64, 64, 64), (72, 128, 16), (8, 16, 96)]:
        a, b = (np.random.default_rng(m).integers(-2, 3, shape) for shape in [(m, k), (k, n)])
        arrays = [tile.to_device(each.astype(np.float16)) for each in (a, b, 0 * (a @ b))]
        if start is None:
            program = matmul.compile(*arrays, 64, 64, 32, arch=device.arch).program
            with gpu.active():
                start = native_launch(gpu, program)
        inputs = Inputs([each._view for each in arrays], (-(-m // 64), -(-n // 64), 1))
        assert all(conditions(program, inputs))
        words = np.array(words_of(inputs, 0), np.int64)
        assert Function(start.address)(words.ctypes.data, start.table) == 0
        np.testing.assert_array_equal(arrays[2].to_numpy(), a @ b)


def test_conditions_refuse_what_the_facts_exclude():
    x = np.zeros(256, np.float32)
    program = copy.compile(x[:64], x[64:128]).program

    def hold(*arrays, grid=(1, 1, 1)):
        return all(conditions(program, Inputs([tile.asarray(x)._view for x in arrays], grid)))

    assert hold(x[:16], x[16:]) and hold(x[128:], x[:128])
    for source in [x[1:17], x[:17], x[:32:2], x[:0], x[112:144]]:
        assert not hold(source, x[128:])
    assert not hold(x[:16], x[16:], grid=(1, 65536, 1))


def doubling():
    code = HostWriter(2)
    code.leave(code.parameters[0] * 2)
    return code.text()


@pytest.mark.parametrize("places_bytes", {False, machine_code.PLACES_BYTES})
def test_machine_code_runs(monkeypatch, places_bytes):
    monkeypatch.setattr(machine_code, "PLACES_BYTES", places_bytes)
    code = machine_code.machine_code.__wrapped__(doubling())
    assert Function(code.address)(21, 0) == 42


@pytest.mark.skipif(not machine_code.PLACES_BYTES, reason="nothing is cached")
def test_cached_machine_code_is_used_only_if_nobody_else_could_write_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path))
    compiles, real = [], machine_code._compiled
    monkeypatch.setattr(machine_code, "_compiled", lambda text: compiles.append(1) or real(text))
    for mode, count in [(0o644, 1), (0o666, 1), (0o644, 2)]:
        code = machine_code.machine_code.__wrapped__(doubling())
        assert Function(code.address)(4, 0) == 8 and len(compiles) == count
        disk_cache.entries()[0][0].chmod(mode)
