"""What users are told when the GPU or its driver is missing, old or misused."""

import contextvars
import enum
from types import SimpleNamespace

import numpy as np
import pytest

import tile
from tests.devices import Device, assemble
from tests.runtime.common import put, run_python, write_script
from tile.runtime.cuda.driver import CudaDriver
from tile.runtime.driver import Card, DriverError
from tile.runtime.drivers import use_driver

Status = enum.IntEnum("Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_NO_DEVICE": 100})


def bindings(version=12040, status=Status.CUDA_SUCCESS):
    def get_version():
        if version is None:
            raise RuntimeError("libcuda.so.1 was not found")
        return 0, version

    return SimpleNamespace(
        cuDriverGetVersion=get_version, cuInit=lambda _: (status,), cuDeviceGetCount=lambda: (0, 0)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": None}, "no NVIDIA driver .* install release 525"),
        ({"version": 11080}, "supports CUDA 11.8, but tile needs 12.0"),
        ({"status": Status.CUDA_ERROR_NO_DEVICE}, r"no usable GPU \(CUDA_ERROR_NO_DEVICE\)"),
    ],
)
def test_an_unusable_driver(options, message):
    with pytest.raises(DriverError, match=message):
        CudaDriver(bindings(**options))


def test_ptx_that_is_newer_than_the_driver():
    with pytest.raises(DriverError, match=r"PTX 8\.4, of CUDA 12\.4, but .* CUDA 12\.2"):
        CudaDriver(bindings(12020)).load(".version 8.4\n", "f", 0)


def test_host_arrays_leave_a_gpu_that_is_too_old_with_a_warning(monkeypatch):
    old = SimpleNamespace(
        cards=lambda: [Card("Tesla V100", "sm_70", 40, 1 << 16, 1 << 22, 900 * 10**9)]
    )
    with monkeypatch.context() as patch, use_driver(old):
        patch.delenv("TILE_DEVICE")
        with pytest.warns(RuntimeWarning, match="needs sm_75"):
            assert contextvars.Context().run(tile.current_device) == "cpu"


def test_an_architecture_that_the_card_cannot_run(monkeypatch):
    with Device("sim", "sm_80").activate(), monkeypatch.context() as patch:
        patch.setenv("TILE_ARCH", "sm_90")
        with pytest.raises(DriverError, match="TILE_ARCH is sm_90"):
            put[1](np.zeros(1), 1)


@pytest.mark.devices("cpu", "cuda", arch="sm_90")
def test_fork(device, tmp_path):
    script = """
        import os
        import numpy as np
        from tests.runtime.common import put

        def launch():
            out = np.zeros(1)
            put[1](out, 3)
            return out[0]

        for _ in range(2):
            if os.fork() == 0:
                try:
                    print(launch(), flush=True)
                except RuntimeError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()
            launch()
    """
    before, after = run_python(write_script(tmp_path / "script.py", script)).splitlines()
    assert before == "3.0"
    assert after == "3.0" if device.kind == "cpu" else "spawn" in after


@pytest.mark.cuda
def test_driver_failures_are_reported():
    from tile.runtime.gpu import find_gpu

    gpu = find_gpu()
    with gpu.active(), pytest.raises(DriverError, match=r"(?s)cuModuleLoadDataEx.*line 3"):
        gpu.driver.load(".version 7.1\n.target sm_80\nnonsense", "f", 0)
    with pytest.raises(DriverError, match="out of memory"):
        tile.empty(1 << 42, tile.int8)


@pytest.mark.parametrize(
    ("arch", "dtype", "version"),
    [
        ("sm_75", tile.float16, "7.0"),
        ("sm_80", tile.float16, "7.5"),
        ("sm_89", tile.float16, "7.8"),
        ("sm_89", tile.float8_e4m3fn, "8.4"),
        ("sm_89", tile.float8_e5m2, "8.4"),
        ("sm_90", tile.float8_e4m3fn, "8.0"),
        ("sm_120", tile.float8_e4m3fn, "8.6"),
    ],
)
def test_ptx_is_as_old_as_will_serve(arch, dtype, version):
    @tile.kernel
    def gram(x):
        t = tile.load(x, (0, 0), (64, 64)).astype(dtype)
        tile.store(x, (0, 0), tile.mma(t, t.T, tile.zeros((64, 64), tile.float32)))

    ptx = gram.compile(np.zeros((64, 64), np.float32), arch=arch).ptx
    assert f".version {version}\n" in ptx
    assert not assemble(ptx, arch).warnings
