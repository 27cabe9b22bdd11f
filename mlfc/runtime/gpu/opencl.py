"""The OpenCL 1.2 API, called through ctypes."""

import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from itertools import pairwise

from mlfc.mlf.device import DeviceKernel, Launch
from mlfc.runtime.gpu.device import DeviceInfo, DriverError, StatusWords, named_device, refuse_fork
from mlfc.runtime.gpu.plans import allocations, part_at, pieces
from mlfc.target import parse_target

LIBRARY = "libOpenCL.so.1"
_VARIABLE = "MLFC_OPENCL_DEVICE"

_P = c_void_p
_COPY = (_P, _P, c_uint32, c_size_t, c_size_t, _P, c_uint32, _P, _P)
# Those that create an object return it, and store their status through their last parameter.
_SIGNATURES: dict[str, tuple[type, ...]] = {
    "clGetPlatformIDs": (c_uint32, _P, _P),
    "clGetDeviceIDs": (_P, c_uint64, c_uint32, _P, _P),
    "clGetDeviceInfo": (_P, c_uint32, c_size_t, _P, _P),
    "clCreateContext": (_P, c_uint32, _P, _P, _P, _P),
    "clCreateCommandQueue": (_P, _P, c_uint64, _P),
    "clCreateBuffer": (_P, c_uint64, c_size_t, _P, _P),
    "clCreateProgramWithSource": (_P, c_uint32, _P, _P, _P),
    "clBuildProgram": (_P, c_uint32, _P, c_char_p, _P, _P),
    "clGetProgramBuildInfo": (_P, _P, c_uint32, c_size_t, _P, _P),
    "clCreateKernel": (_P, c_char_p, _P),
    "clGetKernelWorkGroupInfo": (_P, _P, c_uint32, c_size_t, _P, _P),
    "clSetKernelArg": (_P, c_uint32, c_size_t, _P),
    "clEnqueueNDRangeKernel": (_P, _P, c_uint32, _P, _P, _P, c_uint32, _P, _P),
    "clEnqueueWriteBuffer": _COPY,
    "clEnqueueReadBuffer": _COPY,
    "clFinish": (_P,),
    "clReleaseKernel": (_P,),
    "clReleaseProgram": (_P,),
    "clReleaseMemObject": (_P,),
    "clReleaseCommandQueue": (_P,),
}
_SMALLER = "free some of the device's memory, or compile for a smaller batch"
_OTHER = f"choose another device with {_VARIABLE}"
_ERRORS = {
    -4: ("CL_MEM_OBJECT_ALLOCATION_FAILURE", _SMALLER),
    -5: ("CL_OUT_OF_RESOURCES", _SMALLER),
    -6: ("CL_OUT_OF_HOST_MEMORY", _SMALLER),
    -11: ("CL_BUILD_PROGRAM_FAILURE", _OTHER),
    -46: ("CL_INVALID_KERNEL_NAME", "build the archive again"),
    -54: ("CL_INVALID_WORK_GROUP_SIZE", "compile it with the target that `mlfc devices` gives"),
    -61: ("CL_INVALID_BUFFER_SIZE", _SMALLER),
}
_ALL_TYPES, _GPU, _READ_WRITE, _EXACT_DIVISION = 0xFFFFFFFF, 1 << 2, 1, 1 << 7
_TYPE, _UNITS, _THREADS, _CLOCK_MHZ, _FLOAT_CONFIG = 0x1000, 0x1002, 0x1004, 0x100C, 0x101B
_LOCAL_BYTES, _NAME, _DRIVER_VERSION, _BUILD_LOG = 0x1023, 0x102B, 0x102D, 0x1183
_MAX_ALLOCATION, _KERNEL_THREADS = 0x1010, 0x11B0
_EXACT_FLAGS = b"-w -cl-fp32-correctly-rounded-divide-sqrt -DMLFC_DEVICE_ROUNDS"
_WARP_SIZES = 0x4003, 0x4043, 0x1067
"""NVIDIA's warp, AMD's wavefront, and the multiple of threads that OpenCL 3.0 prefers."""


class OpenCLDriver:
    """Calling it calls an entry point by name, and raises unless that succeeds."""

    def __init__(self, path: str) -> None:
        remedy = "install your GPU's OpenCL driver, or pocl-opencl-icd to run on the CPU"
        try:
            library = ctypes.CDLL(path)
        except OSError as error:
            raise DriverError(f"the OpenCL loader is not installed ({error}); {remedy}") from None
        self._entries = {}
        for name, parameters in _SIGNATURES.items():
            result = c_void_p if name.startswith("clCreate") else c_int32
            self._entries[name] = ctypes.CFUNCTYPE(result, *parameters)((name, library))
        platforms = self._list("clGetPlatformIDs")
        self.devices = [x for p in platforms for x in self._list("clGetDeviceIDs", p, _ALL_TYPES)]
        if not self.devices:
            raise DriverError(f"no OpenCL platform has a device; {remedy}")
        self._contexts: dict[int, int] = {}
        self._process = os.getpid()

    def __call__(self, name: str, *args: object) -> None:
        _check(name, self._entries[name](*args))

    def create(self, name: str, *args: object) -> int:
        handle = self._entries[name](*args, byref(status := c_int32()))
        _check(name, status.value)
        return int(handle)

    def _list(self, name: str, *args: object) -> list[int]:
        """OpenCL reports an empty list as an error."""
        if self._entries[name](*args, 0, None, byref(count := c_uint32())) or not count.value:
            return []
        self(name, *args, count, handles := (c_void_p * count.value)(), None)
        return list(handles)

    def query(self, name: str, *args: object) -> bytes:
        self(name, *args, 0, None, byref(size := c_size_t()))
        self(name, *args, size, data := ctypes.create_string_buffer(size.value), None)
        return data.raw

    def text(self, name: str, *args: object) -> str:
        return self.query(name, *args).decode(errors="replace").strip("\0 \n")

    def number(self, device: int, key: int) -> int:
        return int.from_bytes(self.query("clGetDeviceInfo", device, key), sys.byteorder)

    def chosen_device(self) -> int:
        """The one that the environment names, or else the first GPU, or else the first."""
        usual = max(self.devices, key=lambda device: self.number(device, _TYPE) & _GPU)
        return named_device(_VARIABLE, self.devices, usual)

    def context(self, device: int) -> int:
        """It is kept for good, since making one takes long."""
        refuse_fork(self._process)
        if device not in self._contexts:
            only = byref(c_void_p(device))
            self._contexts[device] = self.create("clCreateContext", None, 1, only, None, None)
        return self._contexts[device]


def _check(name: str, status: int) -> None:
    if status:
        meaning, remedy = _ERRORS.get(status, ("an OpenCL error", _OTHER))
        raise DriverError(f"{name} failed with {meaning} ({status}); {remedy}")


_open = functools.cache(OpenCLDriver)


def devices() -> list[DeviceInfo]:
    """The devices of every OpenCL platform."""
    cl = _open(LIBRARY)

    def warp_size(device: int) -> int | None:
        for key in _WARP_SIZES:
            with suppress(DriverError):
                return cl.number(device, key)
        return None

    def target(device: int) -> str:
        """It states only the limits that are under those of plain `opencl`."""
        plain = parse_target("opencl").machine.gpu
        assert plain
        limits = {
            "max_num_threads": (cl.number(device, _THREADS), plain.max_threads),
            "max_shared_memory_per_block": (cl.number(device, _LOCAL_BYTES), plain.shared_bytes),
        }
        return " ".join(["opencl", *(f"-{k}={x}" for k, (x, usual) in limits.items() if x < usual)])

    return [
        DeviceInfo(
            name=cl.text("clGetDeviceInfo", device, _NAME),
            driver=cl.text("clGetDeviceInfo", device, _DRIVER_VERSION),
            clock_khz=cl.number(device, _CLOCK_MHZ) * 1000,
            compute_units=cl.number(device, _UNITS),
            warp_size=warp_size(device),
            max_threads=cl.number(device, _THREADS),
            shared_bytes=cl.number(device, _LOCAL_BYTES),
            target=target(device),
        )
        for device in cl.devices
    ]


class OpenCLSession:
    """A module's built program, its queue and its block of memory, on one device.

    A block that is too large for one allocation is cut at some of its `boundaries`. `words` are
    the offsets of the status words.
    """

    def __init__(
        self,
        source: bytes,
        kernels: Sequence[DeviceKernel],
        boundaries: Sequence[int],
        words: Sequence[int] = (),
    ) -> None:
        self._cl = cl = _open(LIBRARY)
        self._kernels = kernels
        self._ready: dict[int, list[tuple[object, ...]]] = {}
        self._owned = ExitStack()
        weakref.finalize(self, self._owned.close).atexit = False
        device = cl.chosen_device()
        context = cl.context(device)
        self._queue = self._own("CommandQueue", "clCreateCommandQueue", context, device, 0)
        self._cuts = allocations(
            boundaries, cl.number(device, _MAX_ALLOCATION), "CL_DEVICE_MAX_MEM_ALLOC_SIZE"
        )
        self._parts = [
            self._own("MemObject", "clCreateBuffer", context, _READ_WRITE, stop - start, None)
            for start, stop in pairwise(self._cuts)
        ]
        self._words = StatusWords(self, words)
        if kernels:
            self._program = self._build(context, device, source)
            self._check_threads(device)

    def _own(self, kind: str, name: str, *args: object) -> int:
        handle = self._cl.create(name, *args)
        self._owned.callback(self._cl, f"clRelease{kind}", handle)
        return handle

    def _build(self, context: int, device: int, source: bytes) -> int:
        cl, text = self._cl, byref(c_char_p(source))
        program = self._own("Program", "clCreateProgramWithSource", context, 1, text, None)
        exact = cl.number(device, _FLOAT_CONFIG) & _EXACT_DIVISION
        flags = _EXACT_FLAGS if exact else b"-w"
        try:
            cl("clBuildProgram", program, 1, byref(c_void_p(device)), flags, None, None)
        except DriverError as error:
            log = cl.text("clGetProgramBuildInfo", program, device, _BUILD_LOG)
            raise DriverError(f"{error}\n{log[:2000]}") from None
        return program

    def _check_threads(self, device: int) -> None:
        """A kernel that takes many registers may have fewer threads than the device allows."""
        limits = [(self._max_threads(x.symbol, device), x.block) for x in self._kernels]
        if exceeded := [(limit, block) for limit, block in limits if block > limit]:
            limit, block = min(exceeded)
            raise DriverError(
                f"a kernel has {block} threads in a block, and the device allows it {limit} "
                "(CL_KERNEL_WORK_GROUP_SIZE); compile with the target "
                f"'opencl -max_num_threads={limit}'"
            )

    def _max_threads(self, symbol: str, device: int) -> int:
        handle = self._own("Kernel", "clCreateKernel", self._program, symbol.encode())
        data = self._cl.query("clGetKernelWorkGroupInfo", handle, device, _KERNEL_THREADS)
        return int.from_bytes(data, sys.byteorder)

    def _locate(self, offset: int) -> tuple[c_void_p, c_uint64]:
        """The allocation that holds a place of the block, and the offset within that."""
        number = part_at(self._cuts, offset)
        return c_void_p(self._parts[number]), c_uint64(offset - self._cuts[number])

    def write(self, offset: int, address: int, size: int) -> None:
        self._copy("clEnqueueWriteBuffer", offset, address, size)

    def read(self, offset: int, address: int, size: int) -> None:
        self._copy("clEnqueueReadBuffer", offset, address, size)

    def _copy(self, name: str, offset: int, address: int, size: int) -> None:
        for part, start, done, count in pieces(self._cuts, offset, size):
            span = start, count, address + done
            self._cl(name, self._queue, self._parts[part], True, *span, 0, None, None)

    def finish(self) -> None:
        self._cl("clFinish", self._queue)

    def first_failure(self) -> int | None:
        return self._words.first_failure(self)

    def launch(self, key: int, launches: Sequence[Launch], moved: Mapping[int, int]) -> None:
        assert not moved
        if key not in self._ready:
            self._ready[key] = [self._bind(launch) for launch in launches]
        for args in self._ready[key]:
            self._cl("clEnqueueNDRangeKernel", self._queue, *args, 0, None, None)

    def _bind(self, launch: Launch) -> tuple[object, ...]:
        """Each launch has a kernel object of its own, so its arguments are set only once."""
        kernel = self._kernels[launch.kernel]
        handle = self._own("Kernel", "clCreateKernel", self._program, kernel.symbol.encode())
        values = (x for offset in launch.args for x in self._locate(offset))
        for index, value in enumerate(values):
            self._cl("clSetKernelArg", handle, index, ctypes.sizeof(value), byref(value))
        threads, block = c_size_t(kernel.grid * kernel.block), c_size_t(kernel.block)
        return handle, 1, None, byref(threads), byref(block)
