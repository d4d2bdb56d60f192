"""DLPack, with NumPy's capsules and purpose-built ones."""

import ctypes
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import tile
from tests.runtime.common import copy, copy_2d, run_python
from tile.interop import dlpack
from tile.interop.arrays import view_of

new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class Producer:
    """Exports float32 arange(8) with any of the tensor's fields changed, and counts deletions."""

    def __init__(self, shape=(8,), strides=None, versioned=True, major=1, flags=0, **fields):
        self.data, self.deletions = np.arange(8, dtype=np.float32), 0
        self.deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.delete)
        self.managed = dlpack.Versioned(major, flags=flags) if versioned else dlpack.Managed()
        self.managed.deleter = ctypes.cast(self.deleter, ctypes.c_void_p)
        self.name = b"dltensor_versioned" if versioned else b"dltensor"
        tensor = {"data": self.data.ctypes.data, "device_type": 1, "ndim": len(shape)}
        tensor |= {"code": 2, "bits": 32, "lanes": 1, "shape": self.integers(shape)}
        tensor |= {"strides": self.integers(strides)} if strides else {}
        self.managed.tensor = dlpack.Tensor(**tensor | fields)

    def integers(self, values):
        return (ctypes.c_int64 * len(values))(*values)

    def delete(self, pointer):
        self.deletions += pointer == ctypes.addressof(self.managed)

    def __dlpack_device__(self):
        return self.managed.tensor.device_type, 0

    def __dlpack__(self, stream=None, **newer):
        if newer and self.name == b"dltensor":
            raise TypeError("an old producer")
        assert stream is None
        self.capsule = new_capsule(ctypes.addressof(self.managed), self.name, None)
        return self.capsule


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shape": (5,), "byte_offset": 12}, [3, 4, 5, 6, 7]),
        ({"shape": (2, 2)}, [[0, 1], [2, 3]]),
        ({"shape": (), "byte_offset": 4}, 1),
        ({"shape": (1, 2), "strides": (-12345, 3)}, [[0, 3]]),
        ({"shape": (3,), "strides": (2**62 - 1,), "byte_offset": 8}, [2, 1, 0]),
        ({"shape": (0,), "data": None}, []),
    ],
)
def test_rare_exports(options, expected, versioned):
    producer = Producer(versioned=versioned, **options)
    array = view_of(producer).to_numpy()
    assert array.tolist() == expected
    assert "used_dltensor" in repr(producer.capsule) and producer.deletions == 0
    del array
    assert producer.deletions == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"major": 2}, "version 2"), ({"lanes": 4}, "4 lanes"), ({"code": 3}, "type code 3")],
)
def test_refused_exports_are_deleted(options, message):
    producer = Producer(**options)
    with pytest.raises(TypeError, match=f"argument 'x': .*{message}"):
        copy[1](producer, np.zeros(8, np.float32))
    assert producer.deletions == 1


def test_other_devices_are_refused():
    with pytest.raises(ValueError, match="argument 'x': it is on DLPack device type 10"):
        copy[1](Producer(device_type=10), np.zeros(8, np.float32))


@pytest.mark.parametrize("flags", [dlpack.READ_ONLY, dlpack.IS_COPIED])
def test_writes_that_would_be_lost_are_refused(flags):
    with pytest.raises(ValueError, match="'out' is read-only"):
        copy[1](np.zeros(8, np.float32), Producer(flags=flags))


@pytest.mark.devices(arch="sm_90")
def test_launches_on_host_and_device_producers(device):
    producer, m = Producer(shape=(2, 4)), np.zeros((4, 2), np.float32)
    middle = tile.empty((2, 4), np.float32)
    for _ in range(3):
        copy_2d[1](producer, OnlyDLPack(middle[::-1]))
    copy_2d[1](OnlyDLPack(middle[::-1]), OnlyDLPack(m.T))
    assert m.T.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    gc.collect()
    assert producer.deletions == 3


def test_export_shares_or_copies_as_asked():
    array = tile.to_device(np.zeros((3, 4), np.int16))
    shared, copied = np.from_dlpack(array[::-1, 1::2]), np.from_dlpack(array, copy=True)
    array[0].fill(5)
    assert shared.tolist() == [[0, 0], [0, 0], [5, 5]] and not copied.any()
    capsule = array.__dlpack__(max_version=(1, 0), copy=True)
    assert dlpack._contents(capsule).flags == dlpack.IS_COPIED


@pytest.mark.devices(arch="sm_90")
def test_exported_capsules(device):
    array = tile.empty((2, 3), ml_dtypes.bfloat16)
    memory = weakref.ref(array._view.owner)
    old, new, empty = (
        array.__dlpack__(),
        array.__dlpack__(max_version=(1, 3)),
        array[:0].__dlpack__(),
    )
    assert '"dltensor"' in repr(old) and '"dltensor_versioned"' in repr(new)
    tensor = dlpack._contents(new).tensor
    assert (tensor.code, tensor.bits, tensor.strides[:2]) == (4, 16, [3, 1])
    assert tensor.device_type == (1 if device.is_host else 2)
    assert dlpack._contents(empty).tensor.data is None
    del array, old, empty
    assert memory() is not None
    del new
    assert memory() is None


def test_what_dlpack_cannot_describe():
    records = tile.empty(4, [("tag", "u1"), ("value", "f4")])
    for array in [records, records["value"]]:
        with pytest.raises(BufferError):
            array.__dlpack__()
    with pytest.raises(BufferError):
        records["tag"].__dlpack__(dl_device=(2, 0))


def test_exports_may_outlive_the_interpreter():
    script = "import tile, numpy as np; x = tile.to_device([1]); tile.k = x.__dlpack__(), "
    assert run_python("-c", script + "np.from_dlpack(x); print(tile.k[1])") == "[1]\n"
