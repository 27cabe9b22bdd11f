"""The device compiler of each kind of GPU: from kernels to the files of an archive."""

from collections.abc import Callable, Mapping
from functools import partial

from mlfc.codegen.c.instructions import PRIMITIVES
from mlfc.codegen.gpu.hiprtc import compile_hip
from mlfc.codegen.gpu.nvrtc import compile_cuda
from mlfc.codegen.gpu.passes import NATURAL_DIVISIONS
from mlfc.codegen.gpu.protocol import DeviceCompiler, DeviceFiles
from mlfc.codegen.gpu.source import device_source, kernel_source
from mlfc.codegen.gpu.spirv.compiler import SpirvCompiler
from mlfc.codegen.options import Options
from mlfc.codegen.program import KernelCode
from mlfc.codegen.protocol import Dump
from mlfc.tir.stmt import Function


class _SourceCompiler:
    """For a dialect of C."""

    primitives = frozenset({*PRIMITIVES, *NATURAL_DIVISIONS, "ramp"})

    def __init__(self, options: Options, dump: Dump | None) -> None:
        self._options, self._dump = options, dump
        self._stem = f"codegen/host/include/{options.name}_kernels"

    def compile_kernel(self, function: Function) -> KernelCode:
        return kernel_source(function, self._options.target)

    def _source(self, member: str, kernels: Mapping[Function, KernelCode]) -> str:
        source = device_source(kernels.values(), self._options.target)
        if self._dump:
            self._dump("c", member, partial(str, source))
        return source


class OpenCLCompiler(_SourceCompiler):
    """The driver compiles the source."""

    def link(self, kernels: Mapping[Function, KernelCode]) -> DeviceFiles:
        member = f"{self._stem}.cl"
        return DeviceFiles({member: self._source(member, kernels).encode()}, (member,))


class CudaCompiler(_SourceCompiler):
    """NVRTC compiles the source to machine code, and to PTX for later GPUs."""

    def link(self, kernels: Mapping[Function, KernelCode]) -> DeviceFiles:
        member = f"codegen/cuda/src/{self._options.name}_kernels.cu"
        source = self._source(member, kernels)
        cubin, ptx = compile_cuda(source, self._options.target.option("arch") or "")
        if self._dump:
            self._dump("asm", f"{self._stem}.ptx", ptx.decode)
        images = {f"{self._stem}.cubin": cubin, f"{self._stem}.ptx": ptx}
        return DeviceFiles({member: source.encode(), **images}, tuple(images))


class RocmCompiler(_SourceCompiler):
    """hiprtc compiles the source to a code object, which serves one processor."""

    def link(self, kernels: Mapping[Function, KernelCode]) -> DeviceFiles:
        member, image = f"codegen/rocm/src/{self._options.name}_kernels.hip", f"{self._stem}.hsaco"
        source, mcpu = self._source(member, kernels), self._options.target.option("mcpu") or ""
        if self._dump:
            self._dump("asm", image, lambda: compile_hip(source, mcpu, with_assembly=True).assembly)
        files = {member: source.encode(), image: compile_hip(source, mcpu).image}
        return DeviceFiles(files, (image,))


COMPILERS: dict[str, Callable[[Options, Dump | None], DeviceCompiler]] = {
    "cuda": CudaCompiler,
    "rocm": RocmCompiler,
    "opencl": OpenCLCompiler,
    "vulkan": SpirvCompiler,
}
