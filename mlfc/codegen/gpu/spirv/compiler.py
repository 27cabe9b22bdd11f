"""The device compiler of the `vulkan` target."""

import zlib
from collections.abc import Mapping

from mlfc.codegen.gpu.protocol import DeviceFiles
from mlfc.codegen.gpu.spirv.memory import bindings_of
from mlfc.codegen.gpu.spirv.printer import kernel_module
from mlfc.codegen.gpu.spirv.values import PRIMITIVES
from mlfc.codegen.options import Options
from mlfc.codegen.program import KernelCode
from mlfc.codegen.protocol import Dump
from mlfc.mlf.shaders import Shader
from mlfc.target.vulkan import vulkan_limits
from mlfc.tir.stmt import Function


class SpirvCompiler:
    """Each kernel is a member of its own, since a driver reads a whole module for each pipeline."""

    primitives = PRIMITIVES

    def __init__(self, options: Options, dump: Dump | None) -> None:
        self._stem = f"codegen/host/include/{options.name}_kernel"
        self._limits = vulkan_limits(dict(options.target.options))

    def compile_kernel(self, function: Function) -> KernelCode:
        return KernelCode("", binary=kernel_module(function, self._limits))

    def link(self, kernels: Mapping[Function, KernelCode]) -> DeviceFiles:
        files = {f"{self._stem}{n}.spv": x.binary or b"" for n, x in enumerate(kernels.values())}
        shaders = map(self._shader, kernels, files.values())
        return DeviceFiles(files, tuple(files), tuple(shaders))

    def _shader(self, function: Function, module: bytes) -> Shader:
        assert function.launch
        bindings = tuple(x for parts in bindings_of(function, self._limits).values() for x in parts)
        descriptors = min(len(bindings), self._limits.descriptors)
        shared_bytes = function.launch.shared_bytes
        return Shader(function.name, bindings, descriptors, shared_bytes, zlib.crc32(module))
