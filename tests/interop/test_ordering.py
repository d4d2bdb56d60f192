"""Which GPU and stream a launch takes, and what it waits for, seen through a recording driver."""

import sys
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import tile
from tests.runtime.common import copy, double
from tests.sim.driver import SimulatedDriver
from tile.interop.libraries import all_on_stream
from tile.runtime.drivers import use_driver


class RecordingDriver(SimulatedDriver):
    """Two GPUs, whose work is reported as unfinished until `synchronize`."""

    def __init__(self):
        super().__init__()
        self.log, self.capturing, self.ordinals = [], set(), {}
        self.current, self.epoch = 0, 0

    def cards(self):
        return super().cards() * 2

    @contextmanager
    def activate(self, ordinal):
        before, self.current = self.current, ordinal
        try:
            yield
        finally:
            self.current = before

    def current_ordinal(self):
        return self.current

    def ordinal_of(self, address):
        return self.ordinals.get(address, 0)

    def launch(self, launch):
        self.log.append(f"launch on {launch.stream}" + f" of GPU {self.current}" * self.current)
        super().launch(launch)

    def order(self, first, then):
        self.log.append(f"{then} waits for {first}")

    def mark(self, stream):
        return lambda epoch=self.epoch: self.epoch > epoch

    def synchronize(self):
        self.log.append("host waits")
        self.epoch += 1

    def is_capturing(self, stream):
        return stream in self.capturing


@pytest.fixture
def driver():
    with use_driver(RecordingDriver()), tile.device("cuda"):
        yield tile.runtime.drivers.current_driver()


def ones():
    return tile.to_device(np.ones(8, np.float32))


class Foreign:
    def __init__(self, stream):
        self.array = ones()
        self.__cuda_array_interface__ = self.array.__cuda_array_interface__ | {"stream": stream}


class Stream:
    def __cuda_stream__(self):
        return 0, 9


def test_the_first_foreign_stream_leads_and_the_others_are_ordered_both_ways(driver):
    copy[1](Foreign(7), Foreign(8))
    assert driver.log == ["7 waits for 8", "launch on 7", "8 waits for 7"]
    driver.log.clear()
    copy[1](Foreign(None), Foreign(8))
    copy[1](Foreign(1), ones())
    assert driver.log == ["launch on 8", "launch on 0"]


def test_repeated_launches_keep_their_order(driver):
    x = ones()
    for _ in range(3):
        tile.launch(Stream(), 1, double, (x,))
        double[1](x)
        with all_on_stream(5, 0):
            double[1](x)
    around = ["{0} waits for 0", "launch on {0}", "0 waits for {0}"]
    once = [
        *(each.format(9) for each in around),
        "launch on 0",
        *(each.format(5) for each in around),
    ]
    assert driver.log == once * 3
    assert set(x.to_numpy()) == {2**9}


def test_dlpack_consumers_wait_for_our_work(driver):
    x = ones()
    for stream in [None, 1, -1, 2, 7]:
        x.__dlpack__(stream=stream)
    assert driver.log == ["2 waits for 0", "7 waits for 0"]


def test_dlpack_consumers_wait_for_the_stream_of_a_borrowed_array(driver):
    x = tile.asarray(Foreign(7))
    for stream in [None, 1, 7, 8]:
        x.__dlpack__(stream=stream)
    assert driver.log == ["0 waits for 7", "0 waits for 7", "8 waits for 7"]


def test_an_array_with_no_memory_is_refused(driver):
    x = Foreign(None)
    x.__cuda_array_interface__["data"] = 0, False
    with pytest.raises(ValueError, match="'x' has elements, but no memory"):
        double[1](x)


def test_dlpack_producers_are_given_our_stream(driver):
    class Producer:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream, **options):
            given.append(stream)
            return ones().__dlpack__(stream=-1, **options)

    given = []
    double[1](Producer())
    tile.launch(7, 1, double, (Producer(),))
    assert given == [1, 7]


def test_arrays_live_until_the_kernel_ends(driver):
    x = Foreign(7)
    reference = weakref.ref(x)
    double[1](x)
    del x
    assert reference() is not None and "host waits" not in driver.log
    tile.synchronize()
    assert reference() is None


def test_capture_neither_waits_nor_copies(driver):
    x = ones()
    driver.capturing.add(7)
    tile.launch(7, 1, double, (x,))
    assert driver.log == ["launch on 7"]
    with pytest.raises(RuntimeError, match="'x' is in host memory"):
        tile.launch(7, 1, double, (np.ones(8),))
    with all_on_stream(7, 0), pytest.raises(RuntimeError, match="being captured"):
        ones()


def test_the_arrays_choose_the_gpu(driver):
    x = Foreign(None)
    driver.ordinals[x.__cuda_array_interface__["data"][0]] = 1
    copy[1](np.zeros(8, np.float32), x)
    assert driver.log == ["launch on 0 of GPU 1"] and driver.current == 0
    with pytest.raises(ValueError, match="'x' is on GPU 1 and 'out' is on GPU 0"):
        copy[1](x, ones())


def test_scratch_in_a_graph_belongs_to_the_graph(driver):
    x = Foreign(7)
    driver.capturing.add(7)
    with tile.scratch(x, 8, tile.float32) as between:
        copy[1](x, between)
        double[1](between)
        copy[1](between, x)
    assert driver.log == ["launch on 7"] * 3
    assert set(x.array.to_numpy()) == {2}


def test_a_library_that_is_still_being_imported_is_left_alone(driver, monkeypatch):
    half_made = SimpleNamespace(__version__="2", __spec__=SimpleNamespace(_initializing=True))
    monkeypatch.setitem(sys.modules, "torch", half_made)
    x = ones()
    double[1](x)
    assert set(x.to_numpy()) == {2}
