"""A launch changes only what its kernel writes, whatever else is using the same array."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tile
from tests.runtime.common import increment
from tile.runtime.cpu import executor
from tile.runtime.driver import DriverError
from tile.runtime.drivers import current_driver
from tile.runtime.launch import comparing, general, staging

on_a_gpu = pytest.mark.devices("sim", "cuda", arch="sm_90")


@pytest.fixture(params=["small", "large", "no room"])
def copies(request, device, monkeypatch):
    """Each of the places where the first contents of an array may be kept."""
    with monkeypatch.context() as patch:
        patch.setattr(general, "Staging", staging.Staging)
        if request.param != "small":
            patch.setattr(staging, "_LARGE_BYTES", 0)
            patch.setattr(comparing, "PART_WORDS", comparing._TILE_WORDS)
        if request.param == "no room":
            patch.setattr(current_driver(), "copy", refuse)
        yield patch


def refuse(*arguments):
    raise DriverError("out of memory")


@tile.kernel
def mark(x, first, step, value):
    tile.scatter(x, first + tile.arange(16) * step, value.astype(x.dtype))


@on_a_gpu
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float64])
@pytest.mark.parametrize(("second", "step"), [(16, 1), (1, 2)], ids=["halves", "interleaved"])
def test_threads_on_parts_of_one_array(device, copies, dtype, second, step):
    x, driver = np.zeros(33, dtype)[1:], current_driver()
    both, launch, met = threading.Barrier(2, timeout=60), driver.launch, set()

    def meet():
        if threading.get_ident() not in met:
            met.add(threading.get_ident())
            both.wait()

    copies.setattr(driver, "launch", lambda details: (meet(), launch(details)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(mark[1], (x, x), (0, second), (step, step), (1, 2)))
    assert x.tolist() == ([1] * 16 + [2] * 16 if step == 1 else [1, 2] * 16)


@tile.kernel
def number(records):
    tile.store(records["id"], 0, tile.arange(16).astype(tile.int16))


@on_a_gpu
def test_the_host_changes_other_fields_and_elements_meanwhile(device, copies):
    records, driver = np.zeros(20, [("tag", "u1"), ("id", "i2"), ("mass", "f8")]), current_driver()
    launch = driver.launch

    def launch_while_the_host_writes(details):
        records["tag"], records["mass"], records["id"][16:] = 7, np.nan, -1
        launch(details)

    copies.setattr(driver, "launch", launch_while_the_host_writes)
    number[1](records)
    assert records["id"].tolist() == [*range(16), -1, -1, -1, -1]
    assert set(records["tag"]) == {7} and np.isnan(records["mass"]).all()


@tile.kernel
def fill_some(x):
    tile.store(x, offset=4096, tile=tile.full(8192, 1, x.dtype))
    tile.store(x, 5 * 4096, 1)


@on_a_gpu
def test_parts_that_change_wholly_partly_and_not_at_all(device, copies):
    fill_some[1](x := np.zeros(5 * 4096 + 9, np.int16))
    assert np.flatnonzero(x).tolist() == [*range(4096, 3 * 4096), 5 * 4096]


@on_a_gpu
def test_a_change_of_bits_alone_comes_back(device, copies):
    mark[1](x := np.zeros(16, np.float32), 0, 1, -0.0)
    assert np.signbit(x).all()


@on_a_gpu
def test_a_checked_launch_on_part_of_a_device_array(device, monkeypatch):
    x, execute = tile.to_device(np.zeros(32, np.int16)), executor.execute

    def execute_beside_another_launch(*arguments):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(mark[1], x, 1, 2, 2).result()
        execute(*arguments)

    monkeypatch.setattr(executor, "execute", execute_beside_another_launch)
    with tile.checked():
        mark[1](x, 0, 2, 1)
    assert x.to_numpy().tolist() == [1, 2] * 16


@tile.kernel
def count(total):
    for _ in range(50):
        tile.atomic_add(total, tile.arange(4) * 0, 1)


@pytest.mark.devices(arch="sm_90")
def test_threads_add_atomically_to_one_array(device):
    count[1](total := np.zeros(1, np.int32))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count[1], [total] * 12))
    assert total[0] == 13 * 200


@tile.kernel
def add_to_every_third(x):
    at = (tile.bid(0) * 1024 + tile.arange(1024)) * 3
    tile.scatter(x, at, tile.gather(x, at) + 1)


@pytest.mark.cuda
def test_a_large_array():
    x = np.arange((10 << 20) + 3, dtype=np.int32)[1:]
    expected = x.copy()
    expected[: 3 * 1024 * 3000 : 3] += 1
    add_to_every_third[3000](x)
    assert np.array_equal(x, expected)
    increment[-(-x.size // 1024)](x, 1, 1024)
    assert np.array_equal(x, expected + 1)
