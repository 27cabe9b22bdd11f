"""Turns a program into the files of a `cuda` or `opencl` archive."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from mlfc.codegen.executors.graph import make_graph, with_graph
from mlfc.codegen.gpu.host import device_kernel, host_files, plan_block
from mlfc.codegen.gpu.host_nvrtc import compile_cuda
from mlfc.codegen.gpu.source import device_passes, device_source
from mlfc.codegen.options import Options
from mlfc.codegen.program import Program
from mlfc.codegen.protocol import Code, Dump, Executable, kernel_infos
from mlfc.errors import UnsupportedError
from mlfc.mlf import Blob
from mlfc.mlf.device import DeviceCode, DeviceKernel, Plan, constants_member
from mlfc.tir.passes.manager import FunctionPass, Pass
from mlfc.tir.passes.packed_calls import packed_callees
from mlfc.tir.stmt import Function


class RefusePackedCalls(FunctionPass):
    """Kernels run where the host's functions cannot be reached."""

    def run(self, function: Function) -> Function:
        if names := packed_callees(function.body):
            raise UnsupportedError(
                f"{function.name} calls the packed function {names[0]}, which a GPU kernel "
                "cannot; compile for 'llvm' or 'c'"
            )
        return function


class GPUBackend:
    """Its host code is a table of launches, so it shares none of the CPU executors' functions."""

    def __init__(self, options: Options, dump: Dump | None = None) -> None:
        self._options, self.dump = options, dump

    def passes(self) -> list[Pass]:
        return [RefusePackedCalls(), *device_passes(self._options.target)]

    def executable(self, program: Program) -> Executable:
        options = self._options
        if options.executor == "graph":
            parts = make_graph(program, options)
            kernels = list(dict.fromkeys(map(device_kernel, program.calls, parts.called)))
            return with_graph(self._code(program, kernels, None, 0), parts, program, options)
        plan, kernels, constants = plan_block(program, options)
        code = self._code(program, kernels, plan, len(constants))
        code = replace(code, files={**code.files, constants_member(options.name): constants})
        infos = kernel_infos(program.calls, [step.function.name for step in program.calls])
        return Executable(code, plan.size - len(constants), infos)

    def _code(
        self, program: Program, kernels: Sequence[DeviceKernel], plan: Plan | None, constants: int
    ) -> Code:
        files, images = self._device_files(program)
        device = DeviceCode(self._options.target.kind, images, tuple(kernels), plan)
        files = {**files, **host_files(program, device, constants, self._options)}
        return Code(files, constants, device=device)

    def _device_files(self, program: Program) -> tuple[Mapping[str, Blob], tuple[str, ...]]:
        """All files, and those that a driver loads. The host code includes the latter."""
        target, name = self._options.target, self._options.name
        source = device_source(program.kernels.functions, target)
        stem = f"codegen/host/include/{name}_kernels"
        member = f"codegen/cuda/src/{name}_kernels.cu" if target.kind == "cuda" else f"{stem}.cl"
        if self.dump:
            self.dump("c", member, partial(str, source))
        if target.kind == "opencl":
            return {member: source.encode()}, (member,)
        cubin, ptx = compile_cuda(source, target.option("arch") or "")
        if self.dump:
            self.dump("asm", f"{stem}.ptx", ptx.decode)
        images = {f"{stem}.cubin": cubin, f"{stem}.ptx": ptx}
        return {member: source.encode(), **images}, tuple(images)
