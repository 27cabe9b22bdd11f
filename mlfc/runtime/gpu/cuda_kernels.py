"""Loads a module's kernels in a CUDA context, and launches them as a graph or one by one."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint, c_void_p

from mlfc.mlf.device import DeviceKernel, Launch
from mlfc.runtime.gpu.cuda_api import MAX_SHARED_BYTES, CudaDriver
from mlfc.runtime.gpu.device import DriverError
from mlfc.runtime.gpu.kernels import Kernels, pointers_to

_STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 1, 8
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])
"""A `CUgraphEdgeData` with the programmatic `from_port` and `type`."""
_PROGRAMMATIC_LAUNCH = (c_int * 18)(6, 0, 1)
"""A `CUlaunchAttribute` that allows programmatic stream serialisation."""
_SHAPE = ("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint)


class _KernelNode(ctypes.Structure):
    """`CUDA_KERNEL_NODE_PARAMS_v2`."""

    _fields_ = ("function", c_void_p), *_SHAPE, ("args", c_void_p), ("unused", c_void_p * 3)


class _LaunchConfig(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = *_SHAPE, ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint)


class CudaKernels(Kernels):
    """They may start early, and ask for more shared memory than they declare."""

    def __init__(self, cuda: CudaDriver, module: int, kernels: Sequence[DeviceKernel]) -> None:
        super().__init__(cuda, module, kernels)
        self._cuda = cuda
        for function, kernel in zip(self._functions, kernels, strict=True):
            if kernel.shared_bytes:
                _allow_shared(cuda, function, kernel.shared_bytes)

    def _node(self, function: int, kernel: DeviceKernel, args: int) -> ctypes.Structure:
        return _KernelNode(function, *_shape(kernel), args)

    def _add_node(self, graph: int, last: c_void_p | None, launch: Launch) -> c_void_p:
        if not (last and self._kernels[launch.kernel].starts_early and self._cuda.has_edge_data):
            return super()._add_node(graph, last, launch)
        node = super()._add_node(graph, None, launch)
        edge = byref(last), byref(node), _PROGRAMMATIC_EDGE
        self._cuda("cuGraphAddDependencies_v2", graph, *edge, 1)
        return node

    def launch_each(self, launches: Sequence[Launch], stream: int) -> None:
        """For a stream that is being captured, on which no graph can be launched."""
        attribute = ctypes.addressof(_PROGRAMMATIC_LAUNCH)
        for number, launch in enumerate(launches):
            kernel, function = self._kernels[launch.kernel], self._functions[launch.kernel]
            early = number > 0 and kernel.starts_early and self._cuda.has_edge_data
            config = _LaunchConfig(*_shape(kernel), stream, attribute, early)
            self._cuda("cuLaunchKernelEx", byref(config), function, pointers_to(launch.args), None)


def _shape(kernel: DeviceKernel) -> tuple[object, ...]:
    return (kernel.grid, 1, 1), (kernel.block, 1, 1), kernel.shared_bytes


def _allow_shared(cuda: CudaDriver, function: int, asked: int) -> None:
    """Gives a kernel leave to take all the shared memory that it asks for."""
    device = cuda.number("cuCtxGetDevice")
    limit = cuda.number("cuDeviceGetAttribute", MAX_SHARED_BYTES, device)
    declared = cuda.number("cuFuncGetAttribute", _STATIC_SHARED_BYTES, function)
    if (needed := declared + asked) > limit:
        raise DriverError(
            f"a kernel needs {needed} bytes of shared memory in a block, and the device has "
            f"{limit}; compile with the target {cuda.targets(device)[1]!r}"
        )
    cuda("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, asked)
