"""Gathers a program's code and its description into the module that an archive holds."""

from dataclasses import replace
from importlib import resources

from mlfc.codegen.backend import Backend
from mlfc.codegen.memory import plan_memory
from mlfc.codegen.options import Options
from mlfc.codegen.program import Program, tensor_info
from mlfc.mlf import (
    Blob,
    KernelInfo,
    Module,
    relay_signature,
    render_header,
    write_params,
)


def package(program: Program, backend: Backend, options: Options) -> Module:
    workspace = plan_memory(program, options)
    code = backend.aot(program, workspace)
    module = Module(
        name=options.name,
        target=str(options.target),
        executor=options.executor,
        inputs=tuple(map(tensor_info, program.inputs)),
        outputs=tuple(map(tensor_info, program.outputs)),
        workspace_bytes=workspace.size,
        constants_bytes=code.constants_bytes,
        alignment=options.workspace_alignment,
        threads=options.threads,
        kernels=_kernel_infos(program),
        faults=program.faults,
        linkage=code.linkage,
    )
    header = render_header(
        module, workspace=options.workspace, io_in_workspace=options.io_in_workspace
    )
    files: dict[str, Blob] = {
        **code.files,
        f"codegen/host/include/{options.prefix}.h": header.encode(),
        f"parameters/{options.name}.params": write_params({}),
        f"src/{options.name}.relay": _relay_text(program, module).encode(),
        **_runtime_files(),
    }
    return replace(module, files=files)


def _kernel_infos(program: Program) -> tuple[KernelInfo, ...]:
    nodes: dict[str, dict[str, None]] = {x.name: {} for x in program.kernels.functions}
    for call in program.calls:
        nodes[call.function.name] |= dict.fromkeys(origin.name for origin in call.origins)
    return tuple(
        KernelInfo(x.name, x.scratch.nbytes if x.scratch else 0, tuple(nodes[x.name]))
        for x in program.kernels.functions
    )


def _relay_text(program: Program, module: Module) -> str:
    calls = (f"  @{call.function.name}" for call in program.calls)
    return "\n".join([relay_signature(module.inputs, module.outputs), *calls, "}\n"])


def _runtime_files() -> dict[str, Blob]:
    folder = resources.files("mlfc.runtime") / "include"
    headers = sorted(folder.iterdir(), key=lambda header: header.name)
    return {f"runtime/include/{header.name}": header.read_bytes() for header in headers}
