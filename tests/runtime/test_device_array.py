"""`tile.DeviceArray`, on the host and on a GPU."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import tile

pytestmark = pytest.mark.devices(arch="sm_90")

RECORD = np.dtype([("x", "f8"), ("pos", "f4", 3), ("id", "i2")], align=True)


def test_round_trips(device):
    m = np.arange(24, dtype=np.float32).reshape(4, 6)
    others = [m[:0], np.array(3), m.astype(ml_dtypes.bfloat16), m.astype(np.complex64), m > 3]
    for x in [m, m.T, m[::-1, ::2], np.broadcast_to(m[0], (2, 6)), *others]:
        array = tile.to_device(x)
        assert (array.shape, array.dtype, array.nbytes) == (x.shape, x.dtype, x.nbytes)
        assert array.device == ("cpu" if device.is_host else "cuda:0")
        np.testing.assert_array_equal(array.to_numpy(), x, strict=True)
    assert pickle.loads(pickle.dumps(tile.to_device([1, 2]))).to_numpy().tolist() == [1, 2]


def test_slices_are_views(device):
    expected = np.arange(48, dtype=np.int32).reshape(6, 8)
    array = tile.to_device(expected)
    for key in [np.s_[2], np.s_[1:5, ::-3], np.s_[..., None, 3], np.s_[-1, -1], np.s_[4:2]]:
        np.testing.assert_array_equal(array[key].to_numpy(), expected[key])
    array[1:5, ::-3].fill(-1)
    array[:, 2:4] = [7.0, 8.0]
    array[1:].copy_from(array[:-1])
    expected[1:5, ::-3] = -1
    expected[:, 2:4] = [7, 8]
    expected[1:] = expected[:-1].copy()
    np.testing.assert_array_equal(array.to_numpy(), expected)
    np.testing.assert_array_equal(tile.to_device(array.T).to_numpy(), expected.T)


def test_fields_are_views(device):
    expected = np.zeros(5, RECORD)
    array = tile.to_device(expected)
    array["pos"][:, 1].fill(2)
    array[["x", "id"]][::2].fill((1.5, 3))
    expected["pos"][:, 1], expected["x"][::2], expected["id"][::2] = 2, 1.5, 3
    np.testing.assert_array_equal(array.to_numpy(), expected, strict=True)
    assert array.strides == (24,)


def test_mistakes(device):
    array = tile.empty((2, 3), tile.float32)
    for key in [[0, 1], np.array([0]), True, 1.0]:
        with pytest.raises(TypeError, match="integers, slices"):
            array[key]
    with pytest.raises(IndexError):
        array[2]
    with pytest.raises(ValueError, match="broadcast"):
        array.copy_from(np.zeros(2))
    with pytest.raises(ValueError, match="negative"):
        tile.empty(-1, np.float32)
    with pytest.raises(TypeError, match="Python objects"):
        tile.to_device([None])
    with pytest.raises(TypeError):
        array + array


def test_empty_like(device):
    like = tile.empty_like(np.zeros((2, 3), np.int8).T)
    assert (type(like), like.shape, like.dtype) == (np.ndarray, (3, 2), np.int8)
    array = tile.empty(4, np.int8)
    like = tile.empty_like(array, (5, 6), tile.bfloat16)
    assert (like.device, like.shape, like.dtype) == (array.device, (5, 6), ml_dtypes.bfloat16)


def test_addresses_and_overlaps(device):
    x = tile.empty(8, np.float32)
    assert x[3:].address == x.address + 12
    assert x[:4].may_overlap(x[3:]) and x[::-1].may_overlap(x[:1]) and x.may_overlap(x)
    assert not any(map(x[:4].may_overlap, [x[4:], x[2:2], np.zeros(8)]))
