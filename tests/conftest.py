"""One suite, four devices.

A test that takes the `device` fixture simply launches on NumPy arrays. It runs on the interpreter,
and for sm_80 and sm_90 on the simulator and on the GPU if there is one. Compiling for the CPU takes
longer than most tests do, so by default a fixed sample of them runs natively, beside those that
name that device. A smaller sample runs for each other set of a GPU's features. `--device` and
`--arch` run all the tests that they name. ptxas checks what the simulator runs, and with `--device`
it also assembles it.
"""

import gc
import os
import zlib

import pytest

# Matrices here are small and the other cores busy. NumPy reads this as it loads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tests.devices import ARCHS, KINDS, OTHER_ARCHS, Device, all_devices, has_gpu
from tile.lowering.target import TARGETS

NATIVE_SAMPLE = 10  # one test in so many
ARCH_SAMPLE = 100


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        choices=KINDS,
        help="where kernels run; may be repeated (default: all that this machine has)",
    )
    parser.addoption(
        "--arch",
        action="append",
        choices=["all", *(target.name for target in TARGETS)],
        help="what GPU code is compiled for; may be repeated. `all` is one of each set of features",
    )
    parser.addoption("--sim-seed", type=int, default=0, help="how the simulator interleaves warps")
    parser.addoption("--fuzz", type=int, help="how many random kernels to try on each device")
    parser.addoption("--fuzz-seed", type=int, default=0, help="which random kernels")
    parser.addoption("--no-shrink", action="store_true", help="report a failing kernel as it is")


def chosen_kinds(config):
    return config.getoption("device") or (KINDS if has_gpu() else KINDS[:-1])


def chosen_archs(config):
    archs = config.getoption("arch") or list(filter(None, [os.environ.get("TILE_ARCH")]))
    return (*ARCHS, *OTHER_ARCHS) if "all" in archs else tuple(archs)


def pytest_configure(config):
    if "cuda" in (config.getoption("device") or ()) and not has_gpu():
        raise pytest.UsageError("--device cuda needs a GPU")
    # A test must never pass on what an earlier run compiled.
    os.environ["TILE_CACHE_DIR"] = "off"
    # Inductor would start a process for each vector extension that it might use, to try it.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    gc.set_threshold(1_000_000)


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish():
    """What outlives a test is seldom garbage later, and looking through it again is slow."""
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    kinds, archs = KINDS, None
    if marker := metafunc.definition.get_closest_marker("devices"):
        kinds, archs = marker.args or KINDS, marker.kwargs.get("arch")
    if metafunc.definition.get_closest_marker("cuda"):
        kinds = ("cuda",)
    chosen, named = chosen_archs(metafunc.config), [archs] if isinstance(archs, str) else archs
    archs = [x for x in named if x in (chosen or named)] if named else chosen or ARCHS + OTHER_ARCHS
    devices = [each for each in all_devices(archs) if each.kind in kinds]
    metafunc.parametrize("device", devices, ids=str, indirect=True)


def pytest_collection_modifyitems(config, items):
    kinds = chosen_kinds(config)

    def is_left_out(item, device):
        marker = item.get_closest_marker("devices")
        if device.arch not in OTHER_ARCHS or chosen_archs(config) or (marker and marker.kwargs):
            return False
        return zlib.crc32(item.nodeid.encode()) % ARCH_SAMPLE != 0

    def is_chosen(item):
        device = getattr(item, "callspec", None) and item.callspec.params.get("device")
        if isinstance(device, Device) and device.kind == "cpu" and not config.getoption("device"):
            marker = item.get_closest_marker("devices")
            is_named = marker is not None and "cpu" in marker.args
            return is_named or zlib.crc32(item.nodeid.encode()) % NATIVE_SAMPLE == 0
        if isinstance(device, Device):
            return device.kind in kinds and device.is_available() and not is_left_out(item, device)
        if device is not None and not isinstance(device, Device) and "device" in item.fixturenames:
            return False  # it has none for the chosen architectures
        if item.get_closest_marker("cuda"):
            return "cuda" in kinds
        return tuple(kinds) != ("cuda",)  # GPU time is for the tests that need it

    config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
    items[:] = filter(is_chosen, items)


@pytest.fixture
def device(request):
    """Runs the test's launches on a `Device`, which has `kind` and `arch`."""
    option = request.config.getoption
    with request.param.activate(option("sim_seed"), assembles=bool(option("device"))):
        yield request.param


@pytest.fixture(autouse=True)
def _interpreted_unless_asked(request):
    """A test that asks for no device is interpreted, with or without a GPU."""
    if "device" in request.fixturenames or request.node.get_closest_marker("cuda"):
        yield
    else:
        with Device("interpreter").activate():
            yield
