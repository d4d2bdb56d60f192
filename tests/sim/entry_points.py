"""The driver's C functions on top of a `SimulatedDriver`, for machine code and C to call."""

import ctypes
import struct
import threading
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint32, c_uint64

from tile.runtime.driver import MAP_ELEMENTS, MAP_SWIZZLES, EntryPoints, Launch, TensorMap

ENCODER_TYPES = (
    *(c_uint64, c_int, c_uint32, c_uint64),
    *map(POINTER, (c_uint64, c_uint64, c_uint32, c_uint32)),
    *[c_int] * 4,
)
LAUNCHER_TYPES = c_uint64, c_uint64, POINTER(c_uint64), c_uint64
UNKNOWN_ERROR = 999
_ITEM_SIZES = 1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4  # by the driver's number of the element


class CEntryPoints:
    """C cannot carry an exception, so the thread's next call from Python raises it."""

    def __init__(self, driver):
        self._driver, self._thread, self._callbacks = driver, threading.local(), []
        self._addresses = [
            self.in_c(self._get_context, POINTER(c_uint64)),
            self.in_c(self._set_context, c_uint64),
            self.in_c(self.encode, *ENCODER_TYPES),
            self.in_c(self.launch, *LAUNCHER_TYPES),
        ]

    def in_c(self, function, *types):
        def status_of(*arguments):
            try:
                return function(*arguments) or 0
            except BaseException as error:
                self._thread.fault = error
                return UNKNOWN_ERROR

        self._callbacks.append(CFUNCTYPE(c_int, *types)(status_of))
        return ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value

    def raise_fault(self):
        if fault := vars(self._thread).pop("fault", None):
            raise fault

    def for_gpu(self, ordinal):
        return EntryPoints(ordinal + 1, *self._addresses)

    def _get_context(self, context):
        context[0] = getattr(self._thread, "context", 1)

    def _set_context(self, context):
        self._thread.context = context

    def encode(self, place, element, rank, address, extents, strides, box, steps, *options):
        interleave, swizzle, _, fill = options
        assert place % 64 == 0 and steps[:rank] == [1] * rank and not interleave and not fill
        name = next(name for name, number in MAP_ELEMENTS.items() if number == element)
        tensor_map = TensorMap(
            address,
            _ITEM_SIZES[element],
            *map(tuple, (extents[:rank], strides[: rank - 1], box[:rank])),
            MAP_SWIZZLES[swizzle],
            "" if name in ("uint8", "uint16", "uint64") else name,
        )
        ctypes.memmove(place, self._driver.encode(tensor_map), 128)

    def launch(self, config, function, table, extra):
        fields = struct.unpack("7IQQI", ctypes.string_at(config, 52))
        *grid, threads, height, depth, shared_bytes, stream, attributes, count = fields
        assert (height, depth, extra) == (1, 1, 0) and count in (0, 1)
        assert not count or struct.unpack("I4xI", ctypes.string_at(attributes, 12)) == (6, 1)
        kernel = self._driver._functions[function][0]
        pointers = table[: len(kernel.parameter_offsets)]
        data = ctypes.string_at(pointers[0], kernel.parameter_bytes) if pointers else b""
        offsets = tuple(each - pointers[0] for each in pointers)
        shape = tuple(grid), threads, shared_bytes
        with self._driver.activate(getattr(self._thread, "context", 1) - 1):
            self._driver.launch(
                Launch(function, *shape, stream, bytearray(data), offsets, bool(count))
            )
