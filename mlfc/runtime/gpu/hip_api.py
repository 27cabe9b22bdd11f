"""The HIP runtime's API, where it is not CUDA's too.

HIP has no contexts, but each thread has a current device. So a context here is a device's ordinal
plus one.
"""

import ctypes
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_char, c_char_p, c_int, c_uint64, c_void_p

from mlfc.runtime.gpu.device import DriverError, refuse_fork
from mlfc.runtime.gpu.driver_api import OUT_OF_MEMORY, SHARED, Driver, Signatures
from mlfc.support.rocm_paths import INSTALL

# All are in runtimes from ROCm 6.0 on.
SIGNATURES: Signatures = {
    **{name: parameters for name, (_, parameters) in SHARED.items()},
    "hipSetDevice": (c_int,),
    "hipGetDevicePropertiesR0600": (c_void_p, c_int),
    "hipEventRecord": (c_void_p, c_void_p),
}
_ATTRIBUTES = {
    "max_threads": 56,
    "shared_bytes": 74,
    "warp_size": 87,
    "clock_khz": 5,
    "compute_units": 63,
}
POINTER_BUFFER_ID = 7
WRONG_IMAGE = 200, 209, 303
"""What one release or another says of a code object for another processor."""
_REMEDIES = {
    **OUT_OF_MEMORY,
    9: "a launch may have at most 2^32 - 1 threads, so compile for a smaller batch",
    **dict.fromkeys(
        (100, 101),
        "check that rocminfo lists a GPU, that you may open /dev/kfd, and that "
        "HIP_VISIBLE_DEVICES does not hide it",
    ),
    **dict.fromkeys((400, 709), "check that each stream exists, and belongs to the current device"),
    **dict.fromkeys((700, 719), "HIP cannot recover from this; restart the process"),
    **dict.fromkeys((900, 906), "load and run the model outside any capture"),
}


class Properties(ctypes.Structure):
    """`hipDeviceProp_tR0600`, for its `gcnArchName`."""

    _fields_ = ("before", c_uint64 * 145), ("processor", c_char * 256), ("after", c_uint64 * 7)


def _open(candidates: Sequence[str]) -> ctypes.CDLL:
    """One that the process already has, such as PyTorch's, alone knows its arrays and streams."""
    for candidate in candidates:
        with suppress(OSError):
            return ctypes.CDLL(candidate, os.RTLD_NOLOAD)
    for candidate in candidates:
        try:
            return ctypes.CDLL(candidate)
        except OSError as error:
            if os.path.isabs(candidate):
                raise DriverError(
                    f"the HIP runtime does not load ({error}); put {os.path.dirname(candidate)} "
                    "in LD_LIBRARY_PATH, or install it again"
                ) from None
    raise DriverError(f"the HIP runtime is not installed (libamdhip64.so is not found); {INSTALL}")


class HipDriver(Driver):
    """The first of the candidates for the HIP runtime's library that loads."""

    attributes = _ATTRIBUTES

    def __init__(self, *candidates: str) -> None:
        super().__init__(_open(candidates))
        self._bind(SIGNATURES, "the HIP runtime lacks {}; install ROCm 6 or later")
        self._error_name = ctypes.CFUNCTYPE(c_char_p, c_int)(("hipGetErrorName", self.library))
        self._markers: dict[int, tuple[int, int | None]] = {}
        """The address and the id of a byte in each context. Only its loss shows a reset."""
        self._marking = threading.Lock()
        self.process = os.getpid()
        self("cuInit", 0)

    def _own_name(self, name: str) -> str:
        return SHARED[name][0] if name in SHARED else name

    def _explain(self, status: int) -> tuple[bytes | None, str]:
        remedy = _REMEDIES.get(status, "check the GPU with rocminfo, and load it again")
        if status in WRONG_IMAGE:
            own = self.target(self.number("cuCtxGetDevice"))
            remedy = f"a code object runs on one processor only, so compile with the target {own!r}"
        return self._error_name(status), remedy

    @property
    def release(self) -> str:
        return "HIP {}.{}".format(*divmod(self.number("cuDriverGetVersion") // 100_000, 100))

    def target(self, device: int) -> str:
        """Features such as `:xnack-` are left out, since mlfc's code runs with or without each."""
        self("hipGetDevicePropertiesR0600", byref(found := Properties()), device)
        return f"rocm -mcpu={found.processor.decode().partition(':')[0]}"

    def current_context(self) -> int:
        return self.number("cuCtxGetDevice") + 1

    def context_id(self, context: int | None = None) -> int | None:
        # A forked child gets here when it drops a model.
        refuse_fork(self.process)
        address, identity = self._markers.get(context or self.current_context(), (0, None))
        return identity if address and self._buffer_id(address) == identity else None

    def _buffer_id(self, address: int) -> int | None:
        """No later allocation has the same, even at the same address."""
        return self.pointer_attribute(POINTER_BUFFER_ID, address)

    @property
    def primary_context(self) -> int:
        """Of the current device."""
        return self.primary_context_of(self.number("cuCtxGetDevice"))

    def primary_context_of(self, device: int) -> int:
        with self._marking, self.within(context := device + 1):
            if self.context_id(context) is None:
                address = self.handle("cuMemAlloc_v2", 1)
                self._markers[context] = address, self._buffer_id(address)
        return context

    @contextmanager
    def within(self, context: int) -> Iterator[None]:
        before = self.number("cuCtxGetDevice")
        self("hipSetDevice", context - 1)
        try:
            yield
        finally:
            self("hipSetDevice", before)
