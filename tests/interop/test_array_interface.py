"""The CUDA array interface."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import tile
from tests.runtime.common import copy
from tile.interop.array_interface import export_interface
from tile.interop.arrays import view_of
from tile.interop.view import view_of_numpy

PLAIN = {"version": 3, "shape": (4,), "typestr": "<f4", "data": (4096, False)}


def exporter(interface, **attributes):
    return SimpleNamespace(__cuda_array_interface__=interface, **attributes)


@pytest.mark.parametrize(
    "dtype",
    [
        np.dtype([("x", "f8"), ("id", "i4")], align=True),
        np.dtype([("tag", "u1"), ("value", "f8")]),
        np.dtype([("a", "u1"), ("pos", "f4", (2, 3)), ("in", [("d", "f8"), ("b", "u1")], 2)], True),
    ],
)
def test_records_keep_their_layout(dtype):
    view = view_of(exporter(export_interface(view_of_numpy(np.zeros(3, dtype)))))
    assert (view.dtype, view.strides) == (dtype, (dtype.itemsize,))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": object()}, TypeError, "masked"),
        ({"stream": 0}, ValueError, "stream 0"),
        ({"strides": (4, 4)}, ValueError, "describe no array"),
        ({"typestr": "<V2"}, TypeError, "bfloat16"),
        ({"data": (4096, True)}, ValueError, "read-only"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=f"argument 'out'.*{message}"):
        copy[1](np.zeros(4, np.float32), exporter(PLAIN | change))


@pytest.mark.devices("sim", "cuda", arch="sm_90")
def test_launches(device):
    x = np.arange(8).astype(ml_dtypes.bfloat16)
    source, out = tile.to_device(x), tile.empty(8, x.dtype)
    assert out.__cuda_array_interface__["stream"] == 1
    assert out[:0].__cuda_array_interface__["data"] == (0, False)
    # The interface loses bfloat16, which the object's dtype or DLPack restores.
    protocol = {"__dlpack__": out.__dlpack__, "__dlpack_device__": out.__dlpack_device__}
    copy[1](
        exporter(source[::-1].__cuda_array_interface__, dtype=x.dtype),
        exporter(out.__cuda_array_interface__, **protocol),
    )
    np.testing.assert_array_equal(out.to_numpy(), x[::-1])


@pytest.mark.cuda
def test_a_pointer_that_is_not_the_gpus():
    host = np.zeros(4, np.float32)
    with pytest.raises(ValueError, match="'x' does not point to GPU memory"):
        copy[1](exporter(PLAIN | {"data": (host.ctypes.data, False)}), host)
