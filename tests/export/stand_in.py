"""A libcuda that passes each call to the simulator, and ways to build and call C."""

import ctypes
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_uint64

from tests.sim.entry_points import ENCODER_TYPES, LAUNCHER_TYPES
from tile.interop.view import host_bytes

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror"]
DRIVER = ["-L/usr/local/nvidia/lib64", "-l:libcuda.so.1"]  # containers mount it there
WORD, OUT, INT_OUT = c_uint64, POINTER(c_uint64), POINTER(c_int)


def takes(*types):
    return lambda function: setattr(function, "types", types) or function


def accepted():
    return takes()(lambda self: 0)


def giving(handle):
    return takes(OUT)(lambda self, out: out.__setitem__(0, handle))


class StandIn:
    """`launches` has the PTX and the stream of each."""

    def __init__(self, driver):
        self.driver, self.launches = driver, []
        self.attributes = {16: driver.device.processors, 75: int(driver.arch[3]), 76: 0}
        self.attributes[97] = driver.device.architecture.shared_per_block
        self._kernels, self._functions = [None], {}

    cuInit, cuCtxSetCurrent, cuCtxSynchronize = accepted(), accepted(), accepted()
    cuThreadExchangeStreamCaptureMode, cuLibraryUnload = accepted(), accepted()
    cuDevicePrimaryCtxRetain, cuStreamCreate = giving(1), giving(7)

    @takes(INT_OUT)
    def cuCtxGetDevice(self, device):
        device[0] = 0

    @takes(INT_OUT, c_int)
    def cuDeviceGetAttribute(self, value, attribute):
        value[0] = self.attributes[attribute]

    @takes(OUT, c_char_p)
    def cuLibraryLoadData(self, library, ptx):
        library[0] = len(self._kernels)
        self._kernels.append([ptx.decode()])

    @takes(OUT, WORD, c_char_p)
    def cuLibraryGetKernel(self, kernel, library, entry):
        self._kernels[library].append(entry.decode())
        kernel[0] = library

    @takes(c_int, c_int, WORD)
    def cuKernelSetAttribute(self, attribute, shared_bytes, kernel):
        assert attribute == 8
        self._functions[kernel] = self.driver.load(*self._kernels[kernel], shared_bytes)

    @takes(OUT, WORD)
    def cuKernelGetFunction(self, function, kernel):
        function[0] = kernel

    @takes(INT_OUT, WORD, c_int, WORD)
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, blocks, function, *needs):
        blocks[0] = self.driver.occupancy(self._functions[function], *needs)

    @takes(INT_OUT, WORD, WORD)
    def cuOccupancyMaxActiveClusters(self, clusters, function, config):
        clusters[0] = 1

    @takes(*ENCODER_TYPES)
    def cuTensorMapEncodeTiled(self, *arguments):
        self.driver.in_c.encode(*arguments)

    @takes(*LAUNCHER_TYPES)
    def cuLaunchKernelEx(self, config, function, *rest):
        self.launches.append((self._kernels[function][0], WORD.from_address(config + 32).value))
        self.driver.in_c.launch(config, self._functions[function], *rest)

    @takes(OUT, WORD)
    def cuMemAlloc_v2(self, address, size):
        address[0] = self.driver.allocate(size, 0)

    @takes(WORD, WORD, WORD)
    def cuMemcpyHtoD_v2(self, target, source, size):
        self.driver.upload(target, host_bytes(source, source + size), 0)

    @takes(WORD, WORD, WORD)
    def cuMemcpyDtoH_v2(self, target, source, size):
        self.driver.download(host_bytes(target, target + size), source, 0)

    def build(self, folder):
        """Makes libcuda.a there, with the addresses of this object's callbacks in it."""
        words = ", ".join(f"unsigned long x{index}" for index in range(12))
        passed, lines = words.replace("unsigned long ", ""), [f"typedef int Function({words});"]
        for name in (name for name in dir(self) if name.startswith("cu")):
            method = getattr(self, name)
            address = self.driver.in_c.in_c(method, *method.types)
            lines.append(f"int {name}({words}) {{ return ((Function *){address})({passed}); }}")
        (folder / "stand_in.c").write_text("\n".join(lines))
        run(folder, "cc", "-fPIC", "-c", "stand_in.c")
        run(folder, "ar", "rcs", "libcuda.a", "stand_in.o")


def run(folder, *command):
    result = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def shared_library(folder, *sources):
    """Linked with the stand-in if the folder has one, and else with the driver."""
    cuda = ["libcuda.a"] if (folder / "libcuda.a").exists() else DRIVER
    options = "-std=c11", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-I.", *STRICT
    run(folder, "cc", *options, *sources, *cuda, "-o", "exported.so")
    return ctypes.CDLL(str(folder / "exported.so"))


def call(function, grid, *arguments, stream=0):
    """A `DeviceArray` is passed as the header says; anything else as it is."""
    words = [ctypes.c_void_p(stream), *map(ctypes.c_int64, (*grid, 1, 1)[:3])]
    for each in arguments:
        if not hasattr(each, "address"):
            words.append(each)
            continue
        strides = [stride // each.dtype.itemsize for stride in each.strides]
        words.append(ctypes.c_void_p(each.address))
        words += [int64s(*each.shape), int64s(*strides)] if each.ndim else []
    return function(*words)


def int64s(*values):
    return (ctypes.c_int64 * len(values))(*values)
