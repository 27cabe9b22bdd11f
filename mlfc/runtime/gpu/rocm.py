"""Finds AMD's devices, and runs a module on one through HIP."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_uint, c_void_p

from mlfc.errors import UnsupportedError
from mlfc.mlf.device import DeviceKernel
from mlfc.runtime.gpu.device import DeviceInfo, refuse_fork
from mlfc.runtime.gpu.driver_api import LEGACY_STREAM
from mlfc.runtime.gpu.hip_api import HipDriver
from mlfc.runtime.gpu.kernels import Kernels
from mlfc.runtime.gpu.streams import StreamSession
from mlfc.support.rocm_paths import rocm_libraries

_MAPPED, _COHERENT = 2, 1 << 30

_open = functools.cache(HipDriver)


def driver() -> HipDriver:
    """The HIP runtime's library, opened and initialised."""
    hip = _open(*rocm_libraries("amdhip64"))
    refuse_fork(hip.process)
    return hip


def devices() -> list[DeviceInfo]:
    """Every device that the HIP runtime finds, in its order."""
    return driver().devices()


class KernelNode(ctypes.Structure):
    """`hipKernelNodeParams`, under its names."""

    _fields_ = (
        ("blockDim", c_uint * 3),
        ("extra", c_void_p),
        ("func", c_void_p),
        ("gridDim", c_uint * 3),
        ("kernelParams", c_void_p),
        ("sharedMemBytes", c_uint),
    )


class _HipKernels(Kernels):
    def _node(self, function: int, kernel: DeviceKernel, args: int) -> ctypes.Structure:
        block, grid = (kernel.block, 1, 1), (kernel.grid, 1, 1)
        return KernelNode(block, None, function, grid, args, kernel.shared_bytes)


def _handles(streams: Sequence[int]) -> list[int]:
    """Early runtimes know the default stream only as 0."""
    return [0 if x == LEGACY_STREAM else x for x in streams]


class HipSession(StreamSession[HipDriver, Kernels]):
    """It has no part in a capture, for which it would need CUDA's external events."""

    mapped, words_for = _MAPPED | _COHERENT, ("ROCm", "device")

    def _find_kernels(self, module: int, kernels: Sequence[DeviceKernel]) -> Kernels:
        return _HipKernels(self._driver, module, kernels)

    def _reaches(self, address: int) -> bool | None:
        return self._is_on_device(address)

    def _record(self, event: int, stream: int, external: bool) -> None:
        self._driver("hipEventRecord", event, stream)

    def _drop_graphs(self) -> None:
        # HIP may free a graph that is still running. This stream follows every earlier run.
        self.finish()
        super()._drop_graphs()

    def is_capturing(self, stream: int) -> bool:
        if super().is_capturing(*_handles([stream])):
            raise UnsupportedError(
                "a ROCm model cannot join a graph that is being captured; run it outside one"
            )
        return False

    def follow(self, streams: Sequence[int]) -> None:
        super().follow(_handles(streams))

    def end(self, streams: Sequence[int]) -> None:
        super().end(_handles(streams))
