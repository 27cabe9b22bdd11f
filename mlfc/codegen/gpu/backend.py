"""Turns a program into the files of an archive for a GPU."""

from collections.abc import Sequence
from dataclasses import replace

from mlfc.codegen.executors.graph import make_graph, with_graph
from mlfc.codegen.gpu.compilers import COMPILERS
from mlfc.codegen.gpu.host import device_kernel, host_files, plan_block
from mlfc.codegen.gpu.passes import device_passes
from mlfc.codegen.options import Options
from mlfc.codegen.program import KernelCode, Program
from mlfc.codegen.protocol import Code, Dump, Executable, kernel_infos
from mlfc.errors import UnsupportedError
from mlfc.mlf.device import DeviceCode, DeviceKernel, Plan, constants_member
from mlfc.tir.passes.manager import FunctionPass, Pass
from mlfc.tir.passes.packed_calls import packed_callees
from mlfc.tir.stmt import Function, LoopKind
from mlfc.tir.verify import Printable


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
    """The `Backend` of every GPU. Its host code is a table of launches, not a CPU's executor."""

    def __init__(self, options: Options, dump: Dump | None = None) -> None:
        self._options = options
        self._compiler = COMPILERS[options.target.kind](options, dump)
        loops = {LoopKind.SERIAL, LoopKind.BLOCK, LoopKind.THREAD}
        self.printable = Printable(loops, self._compiler.primitives)

    def passes(self) -> list[Pass]:
        return [RefusePackedCalls(), *device_passes(self._options.target)]

    def compile_kernel(self, function: Function) -> KernelCode:
        return self._compiler.compile_kernel(function)

    def executable(self, program: Program) -> Executable:
        options = self._options
        if options.executor == "graph":
            parts = make_graph(program, options, {})
            calls = zip(program.calls, parts.called, strict=True)
            kernels = list(dict.fromkeys(device_kernel(*call, options.target) for call in calls))
            state = parts.graph.state_offset() if program.states else None
            return with_graph(self._code(program, kernels, None, 0, state), parts, program, options)
        plan, kernels, constants = plan_block(program, options)
        code = self._code(
            program, kernels, plan, len(constants), len(constants) if program.states else None
        )
        code = replace(code, files={**code.files, constants_member(options.name): constants})
        infos = kernel_infos(program.calls, [step.function.name for step in program.calls])
        return Executable(code, plan.size - len(constants) - program.state_bytes, infos)

    def _code(
        self,
        program: Program,
        kernels: Sequence[DeviceKernel],
        plan: Plan | None,
        constants: int,
        state: int | None,
    ) -> Code:
        files, images, shaders = self._compiler.link(program.code)
        device = DeviceCode(
            self._options.target.kind,
            images,
            tuple(kernels),
            plan,
            defers_checks=True,
            state=state,
            shaders=shaders,
        )
        files = {**files, **host_files(program, device, files, constants, self._options)}
        return Code(files, constants, device=device)
