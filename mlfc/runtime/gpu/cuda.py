"""Finds CUDA devices, and runs a module on one."""

import functools
from collections.abc import Mapping, Sequence

from mlfc.mlf.device import DeviceKernel, Launch
from mlfc.runtime.gpu.cuda_api import CudaDriver
from mlfc.runtime.gpu.cuda_kernels import CudaKernels
from mlfc.runtime.gpu.device import DeviceInfo
from mlfc.runtime.gpu.streams import StreamSession

LIBRARY = "libcuda.so.1"

_POINTER_CONTEXT = 1

_open = functools.cache(CudaDriver)


def driver() -> CudaDriver:
    """The NVIDIA driver's library, opened and initialised."""
    return _open(LIBRARY)


def devices() -> list[DeviceInfo]:
    """Every device that the NVIDIA driver finds, in its order."""
    return driver().devices()


class CudaSession(StreamSession[CudaDriver, CudaKernels]):
    """Its runs may also join a graph that the caller is capturing."""

    mapped, words_for = 2, ("CUDA", "context")

    def _find_kernels(self, module: int, kernels: Sequence[DeviceKernel]) -> CudaKernels:
        return CudaKernels(self._driver, module, kernels)

    def _reaches(self, address: int) -> bool | None:
        owner = self._driver.pointer_attribute(_POINTER_CONTEXT, address)
        # A pool's memory belongs to a device, and to no context.
        return owner == self.context if owner else self._is_on_device(address)

    def _record(self, event: int, stream: int, external: bool) -> None:
        self._driver("cuEventRecordWithFlags", event, stream, external)

    def launch(self, key: int, launches: Sequence[Launch], moved: Mapping[int, int]) -> None:
        if self._capturing:
            self._kernels.launch_each(self._placed(launches, moved), self._stream)
        else:
            super().launch(key, launches, moved)
