"""The CUDA driver API, where it is not HIP's too."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from mlfc.errors import OptionError
from mlfc.runtime.gpu.device import DriverError
from mlfc.runtime.gpu.driver_api import NO_SUCH_THING, OUT_OF_MEMORY, SHARED, Driver, Signatures
from mlfc.target import parse_target

MAX_SHARED_BYTES = 97
"""The attribute of a device that gives the most shared memory for which a block may ask."""

_P = c_void_p
# Under the names that cuda.h's macros select. All are in drivers from CUDA 12.0 on.
_SIGNATURES: Signatures = {
    **{name: parameters for name, (_, parameters) in SHARED.items()},
    "cuGetErrorName": (c_int, _P),
    "cuDevicePrimaryCtxRetain": (_P, c_int),
    "cuCtxGetCurrent": (_P,),
    "cuCtxGetId": (_P, _P),
    "cuCtxPushCurrent_v2": (_P,),
    "cuCtxPopCurrent_v2": (_P,),
    "cuFuncGetAttribute": (_P, c_int, _P),
    "cuFuncSetAttribute": (_P, c_int, c_int),
    "cuEventRecordWithFlags": (_P, _P, c_uint),
    "cuLaunchKernelEx": (_P, _P, _P, _P),
}
_EDGE_DATA_VERSION = 12030
_EDGE_DATA_SIGNATURES = {"cuGraphAddDependencies_v2": (_P, _P, _P, _P, c_size_t)}
_OTHER_TARGET = "compile it again with the target that `mlfc devices` gives, or update the driver"
_STICKY = 226, 700, 702, 710, *range(714, 720), 721, 810, 911
"""After one of these, all further work in the process fails with it."""
_REMEDIES = {
    **OUT_OF_MEMORY,
    3: "if this process is a fork of one that had used CUDA, start it with spawn",
    34: "take the toolkit's stubs folder out of LD_LIBRARY_PATH",
    100: "check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it",
    400: "check that each stream exists, and belongs to the current context",
    **dict.fromkeys((200, 209, 218, 221, 222), _OTHER_TARGET),
    **dict.fromkeys((900, 906), "load the model before a capture, and in one give run its stream="),
    **dict.fromkeys(_STICKY, "CUDA cannot recover from this; restart the process"),
}
_CAPABILITY = 75, 76
_ATTRIBUTES = {
    "max_threads": 1,
    "shared_bytes": MAX_SHARED_BYTES,
    "warp_size": 10,
    "clock_khz": 13,
    "compute_units": 16,
}
_LACKS = "the NVIDIA driver lacks {}; install one for CUDA 12 on"


class CudaDriver(Driver):
    """The NVIDIA driver's library."""

    attributes = _ATTRIBUTES

    def __init__(self, path: str) -> None:
        try:
            super().__init__(ctypes.CDLL(path))
        except OSError as error:
            raise DriverError(
                f"the NVIDIA driver is not installed ({error}); install it, or compile for the "
                "target 'llvm'"
            ) from None
        self._bind(_SIGNATURES, _LACKS)
        self._primaries: dict[int, int] = {}
        self("cuInit", 0)
        self.version = self.number("cuDriverGetVersion")
        self.has_edge_data = self.version >= _EDGE_DATA_VERSION
        """Whether a graph may have programmatic dependencies."""
        if self.has_edge_data:
            self._bind(_EDGE_DATA_SIGNATURES, _LACKS)

    def _explain(self, status: int) -> tuple[bytes | None, str]:
        text = c_char_p()
        self._entries["cuGetErrorName"](status, byref(text))
        return text.value, _REMEDIES.get(status, "check the GPU with nvidia-smi, and load it again")

    @property
    def release(self) -> str:
        return f"CUDA {self.version // 1000}.{self.version % 1000 // 10}"

    def current_context(self) -> int:
        return self.handle("cuCtxGetCurrent")

    def context_id(self, context: int | None = None) -> int | None:
        status = self._entries["cuCtxGetId"](context, byref(result := c_uint64()))
        if status and status not in NO_SUCH_THING:
            raise self._error("cuCtxGetId", status)
        return None if status else result.value

    @property
    def primary_context(self) -> int:
        """Of the first device."""
        return self.primary_context_of(self.number("cuDeviceGet", 0))

    def primary_context_of(self, device: int) -> int:
        if device not in self._primaries or self.context_id(self._primaries[device]) is None:
            self._primaries[device] = self.handle("cuDevicePrimaryCtxRetain", device)
        return self._primaries[device]

    @contextmanager
    def within(self, context: int) -> Iterator[None]:
        self("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self.handle("cuCtxPopCurrent_v2")

    def targets(self, device: int) -> tuple[str, str]:
        """That of a device's architecture, and the same with its limit on shared memory."""
        keys = *_CAPABILITY, MAX_SHARED_BYTES
        major, minor, shared = (self.number("cuDeviceGetAttribute", x, device) for x in keys)
        plain = f"cuda -arch=sm_{major}{minor}"
        return plain, f"{plain} -max_shared_memory_per_block={shared}"

    def target(self, device: int) -> str:
        plain, limited = self.targets(device)
        try:
            is_usual = parse_target(plain).machine.gpu == parse_target(limited).machine.gpu
        except OptionError:
            # A device that is too old to compile for is still listed.
            is_usual = True
        return plain if is_usual else limited
