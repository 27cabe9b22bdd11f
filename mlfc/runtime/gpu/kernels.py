"""Makes a graph of a module's launches, on CUDA or HIP."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import byref, c_uint64, c_void_p

from mlfc.mlf.device import DeviceKernel, Launch
from mlfc.runtime.gpu.driver_api import Driver


class Kernels(ABC):
    """The kernels of a loaded module. The arguments of the launches that it takes are addresses."""

    def __init__(self, driver: Driver, module: int, kernels: Sequence[DeviceKernel]) -> None:
        self._driver, self._kernels = driver, kernels
        self._functions = [
            driver.handle("cuModuleGetFunction", module, x.symbol.encode()) for x in kernels
        ]

    def instantiate(self, launches: Sequence[Launch]) -> int:
        """A graph made of nodes, since a capture fails if another thread synchronises."""
        driver, last = self._driver, None
        graph = driver.handle("cuGraphCreate", 0)
        try:
            for launch in launches:
                last = self._add_node(graph, last, launch)
            return driver.handle("cuGraphInstantiateWithFlags", graph, 0)
        finally:
            driver("cuGraphDestroy", graph)

    def _add_node(self, graph: int, last: c_void_p | None, launch: Launch) -> c_void_p:
        """A node that follows `last`, if there is one."""
        args, node, number = pointers_to(launch.args), c_void_p(), launch.kernel
        params = self._node(self._functions[number], self._kernels[number], ctypes.addressof(args))
        after = (byref(last), 1) if last else (None, 0)
        self._driver("cuGraphAddKernelNode_v2", byref(node), graph, *after, byref(params))
        return node

    @abstractmethod
    def _node(self, function: int, kernel: DeviceKernel, args: int) -> ctypes.Structure:
        """The parameters of a kernel's node, which each API lays out in its own way."""


def pointers_to(values: Sequence[int]) -> "ctypes.Array[c_uint64]":
    """The pointers come first, and the values after them."""
    array = (c_uint64 * (2 * len(values)))()
    start = ctypes.addressof(array) + 8 * len(values)
    array[:] = [*range(start, start + 8 * len(values), 8), *values]
    return array
