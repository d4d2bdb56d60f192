"""Host arrays in a launch on a GPU."""

import numpy as np
import pytest

import tile
from tests.runtime.common import copy, copy_2d
from tile.runtime.drivers import current_driver
from tile.runtime.launch.staging import Staging

pytestmark = pytest.mark.devices("sim", "cuda", arch="sm_90")


@pytest.fixture(autouse=True)
def _ordinary_staging(device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tile.runtime.launch.general.Staging", Staging)
        yield


def test_any_strides(device):
    m = np.arange(64, dtype=np.float32).reshape(8, 8)
    for source in [m.T, m[::-1, ::3], m[1:, 1:6], np.broadcast_to(m[0, :3], (4, 3))]:
        buffer = np.full((16, 16), -1, np.float32)
        expected = buffer.copy()
        at = np.s_[len(source) : 0 : -1, 1 : 2 * source.shape[1] : 2]
        copy_2d[1](source, buffer[at])
        expected[at] = source
        np.testing.assert_array_equal(buffer, expected)


def test_a_partly_written_output_keeps_the_rest(device):
    out = np.full(200, 7, np.float32)
    copy[1](np.ones(200, np.float32), out)
    assert out.tolist() == [1] * 64 + [7] * 136


def test_only_the_written_views_own_bytes_come_back(device, monkeypatch):
    buffer, driver = np.zeros(8, np.float32), current_driver()
    source, launch = np.ones(4, np.float32), driver.launch

    def launch_while_the_host_writes(details):
        buffer[1::2] = source[:] = 5
        launch(details)

    monkeypatch.setattr(driver, "launch", launch_while_the_host_writes)
    copy[1](source, buffer[::2])
    assert buffer.tolist() == [1, 5] * 4 and source.tolist() == [5] * 4


def test_overlapping_views_share_their_copy(device):
    @tile.kernel
    def chain(previous, following):
        for i in range(8):
            tile.store(following, i, tile.load(previous, i, ()) + 1)

    x = np.zeros(9, np.int32)
    chain[1](x[:-1], x[1:])
    assert x.tolist() == list(range(9))


def test_a_misaligned_field(device):
    records = np.zeros(5, [("tag", "u1"), ("value", "f4"), ("rest", "u2")])
    records["tag"] = 9
    copy[1](np.arange(5, dtype=np.float32), records["value"])
    assert records.tolist() == [(9, index, 0) for index in range(5)]


def test_host_arrays_among_device_arrays(device):
    middle, out = tile.empty(10, tile.float32), np.zeros(10, np.float32)
    copy[1](np.arange(10, dtype=np.float32), middle)
    copy[1](middle, out)
    assert out.tolist() == list(range(10))
