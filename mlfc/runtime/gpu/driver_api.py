"""What the CUDA driver and the HIP runtime have in common, called through ctypes."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import ClassVar

from mlfc.runtime.gpu.device import DeviceInfo, DriverError

LEGACY_STREAM = 1
"""The handle of CUDA's default stream. It stands for HIP's too."""

Signatures = Mapping[str, tuple[type, ...]]

_P = c_void_p
SHARED: Mapping[str, tuple[str, tuple[type, ...]]] = {
    "cuInit": ("hipInit", (c_uint,)),
    "cuDriverGetVersion": ("hipRuntimeGetVersion", (_P,)),
    "cuDeviceGetCount": ("hipGetDeviceCount", (_P,)),
    "cuDeviceGet": ("hipDeviceGet", (_P, c_int)),
    "cuDeviceGetName": ("hipDeviceGetName", (_P, c_int, c_int)),
    "cuDeviceGetAttribute": ("hipDeviceGetAttribute", (_P, c_int, c_int)),
    "cuCtxGetDevice": ("hipGetDevice", (_P,)),
    "cuModuleLoadData": ("hipModuleLoadData", (_P, _P)),
    "cuModuleGetFunction": ("hipModuleGetFunction", (_P, _P, c_char_p)),
    "cuModuleUnload": ("hipModuleUnload", (_P,)),
    "cuMemAlloc_v2": ("hipMalloc", (_P, c_size_t)),
    "cuMemFree_v2": ("hipFree", (c_uint64,)),
    "cuMemHostAlloc": ("hipHostMalloc", (_P, c_size_t, c_uint)),
    "cuMemHostGetDevicePointer_v2": ("hipHostGetDevicePointer", (_P, _P, c_uint)),
    "cuMemFreeHost": ("hipHostFree", (_P,)),
    "cuMemcpyHtoDAsync_v2": ("hipMemcpyHtoDAsync", (c_uint64, _P, c_size_t, _P)),
    "cuMemcpyDtoHAsync_v2": ("hipMemcpyDtoHAsync", (_P, c_uint64, c_size_t, _P)),
    "cuMemcpyDtoDAsync_v2": ("hipMemcpyDtoDAsync", (c_uint64, c_uint64, c_size_t, _P)),
    "cuMemsetD32Async": ("hipMemsetD32Async", (c_uint64, c_uint, c_size_t, _P)),
    "cuPointerGetAttribute": ("hipPointerGetAttribute", (_P, c_int, c_uint64)),
    "cuStreamCreate": ("hipStreamCreateWithFlags", (_P, c_uint)),
    "cuStreamIsCapturing": ("hipStreamIsCapturing", (_P, _P)),
    "cuStreamWaitEvent": ("hipStreamWaitEvent", (_P, _P, c_uint)),
    "cuStreamSynchronize": ("hipStreamSynchronize", (_P,)),
    "cuStreamDestroy_v2": ("hipStreamDestroy", (_P,)),
    "cuEventCreate": ("hipEventCreateWithFlags", (_P, c_uint)),
    "cuEventSynchronize": ("hipEventSynchronize", (_P,)),
    "cuEventDestroy_v2": ("hipEventDestroy", (_P,)),
    "cuGraphCreate": ("hipGraphCreate", (_P, c_uint)),
    "cuGraphAddKernelNode_v2": ("hipGraphAddKernelNode", (_P, _P, _P, c_size_t, _P)),
    "cuGraphInstantiateWithFlags": ("hipGraphInstantiateWithFlags", (_P, _P, c_uint64)),
    "cuGraphLaunch": ("hipGraphLaunch", (_P, _P)),
    "cuGraphDestroy": ("hipGraphDestroy", (_P,)),
    "cuGraphExecDestroy": ("hipGraphExecDestroy", (_P,)),
}
"""By the name that cuda.h's macros select: HIP's name, and the parameters of both."""

POINTER_DEVICE = 9
"""The attribute of a pointer that gives its device's ordinal."""
NO_SUCH_THING = 1, 201, 709
"""What is said of an address or a context that does not exist, or no longer does."""
OUT_OF_MEMORY = {2: "free some of the GPU's memory, or compile for a smaller batch"}
"""The remedy, by its status."""


class Driver(ABC):
    """Either library. Calling it calls an entry point by name, and raises unless that succeeds.

    Those in `SHARED` go by CUDA's names. A *context* is what memory and streams belong to.
    """

    attributes: ClassVar[Mapping[str, int]]
    """The attribute of a device that gives each number of `DeviceInfo`."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self._entries: dict[str, Callable[..., int]] = {}

    def _bind(self, signatures: Signatures, missing: str) -> None:
        """`missing` is the error's text, with a place for the name."""
        for name, parameters in signatures.items():
            if not hasattr(self.library, own := self._own_name(name)):
                raise DriverError(missing.format(own))
            self._entries[name] = ctypes.CFUNCTYPE(c_int, *parameters)((own, self.library))

    def _own_name(self, name: str) -> str:
        return name

    @abstractmethod
    def _explain(self, status: int) -> tuple[bytes | None, str]:
        """The name of a status, and the remedy."""

    def _error(self, name: str, status: int) -> DriverError:
        text, remedy = self._explain(status)
        meaning = (text or b"an unknown error").decode()
        return DriverError(f"{self._own_name(name)} failed with {meaning} ({status}); {remedy}")

    def __call__(self, name: str, *args: object) -> None:
        if status := self._entries[name](*args):
            raise self._error(name, status)

    def handle(self, name: str, *args: object) -> int:
        """What an entry point stores through its first parameter: a handle or an address."""
        if status := self._entries[name](byref(result := c_uint64()), *args):
            raise self._error(name, status)
        return result.value

    def number(self, name: str, *args: object) -> int:
        self(name, byref(result := c_int()), *args)
        return result.value

    def pointer_attribute(self, key: int, address: int) -> int | None:
        """None if no device has the address."""
        status = self._entries["cuPointerGetAttribute"](byref(result := c_uint64()), key, address)
        if status and status not in NO_SUCH_THING:
            raise self._error("cuPointerGetAttribute", status)
        return None if status else result.value

    def devices(self) -> list[DeviceInfo]:
        """Every device that it finds, in its order."""
        count = self.number("cuDeviceGetCount")
        return [self._describe(self.number("cuDeviceGet", ordinal)) for ordinal in range(count)]

    def _describe(self, device: int) -> DeviceInfo:
        self("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), device)
        keys = self.attributes.items()
        has = {k: self.number("cuDeviceGetAttribute", v, device) for k, v in keys}
        text = name.value.decode(errors="replace")
        return DeviceInfo(name=text, driver=self.release, target=self.target(device), **has)

    @property
    @abstractmethod
    def release(self) -> str:
        """Its name and version."""

    @abstractmethod
    def target(self, device: int) -> str:
        """That which suits a device."""

    @abstractmethod
    def current_context(self) -> int:
        """That of this thread, or 0."""

    @abstractmethod
    def context_id(self, context: int | None = None) -> int | None:
        """Of the current context by default. None if there is none, or it has been destroyed.

        A reset of the device keeps the handle of its primary context, but not this.
        """

    @property
    @abstractmethod
    def primary_context(self) -> int:
        """That for a thread whose own is missing, or has not started."""

    @abstractmethod
    def primary_context_of(self, device: int) -> int:
        """It is kept for good, since making one takes long, and started again after a reset."""

    @abstractmethod
    def within(self, context: int) -> AbstractContextManager[None]:
        """Makes a context current for a while."""
