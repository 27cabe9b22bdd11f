"""Gathers a program's code and its description into the module that an archive holds."""

from dataclasses import replace
from importlib import resources

from mlfc.codegen.options import Options
from mlfc.codegen.ports import size_infos, tensor_infos
from mlfc.codegen.products import products_of
from mlfc.codegen.program import Program
from mlfc.codegen.protocol import Backend
from mlfc.errors import UnsupportedError
from mlfc.mlf import Blob, Module, relay_signature, render_header, write_params
from mlfc.mlf.params import params_member


def package(program: Program, backend: Backend, options: Options) -> Module:
    """The program's code under its executor, with the header, the metadata and the runtime."""
    sizes = size_infos((*program.inputs, *program.outputs))
    if sizes and not options.target.traits.run_time_sizes:
        raise UnsupportedError(
            f"the size {sizes[0].name!r} of an input or output varies from run to run, which GPU "
            "targets do not support; compile for 'llvm' or 'c', or if it is an input's, give it "
            "one value with dims= (--dim)"
        )
    if sizes and (options.executor, options.interface) != ("aot", "c"):
        raise UnsupportedError(
            f"the size {sizes[0].name!r} varies from run to run, which only the AOT executor with "
            "the C interface can express; use those"
        )
    compiled = {x: code or backend.compile_kernel(x) for x, code in program.kernels.items()}
    executable = backend.executable(replace(program, kernels=compiled))
    code = executable.code
    kernels = tuple(
        replace(x, products=products_of(program.calls[x.calls[0]], program))
        for x in executable.kernels
    )
    module = Module(
        name=options.name,
        target=str(options.target),
        executor=options.executor,
        inputs=tensor_infos(program.inputs),
        outputs=tensor_infos(program.outputs),
        workspace_bytes=executable.workspace_bytes,
        constants_bytes=code.constants_bytes,
        alignment=options.workspace_alignment,
        threads=options.threads,
        kernels=kernels,
        buffers=executable.buffers,
        faults=program.faults,
        linkage=code.linkage,
        device=code.device,
        input_sizes=size_infos(program.inputs),
        output_sizes=size_infos(program.outputs),
        io_in_workspace=options.io_in_workspace,
    )
    files: dict[str, Blob] = {**code.files, **_runtime_files()}
    files[f"src/{options.name}.relay"] = _relay_text(program, module).encode()
    if options.executor != "none":
        files[params_member(options.name)] = write_params(executable.params)
    if (options.executor, options.interface) == ("aot", "c"):
        files[f"codegen/host/include/{options.prefix}.h"] = render_header(
            module, caller_owns_pool=options.caller_owns_workspace
        ).encode()
    return replace(module, files=files)


def _relay_text(program: Program, module: Module) -> str:
    calls = (f"  @{call.function.name}" for call in program.calls)
    return "\n".join([relay_signature(module.inputs, module.outputs), *calls, "}\n"])


def _runtime_files() -> dict[str, Blob]:
    return {
        f"runtime/{folder}/{file.name}": file.read_bytes()
        for folder in ("include", "src")
        for file in sorted((resources.files("mlfc.runtime") / folder).iterdir(), key=str)
    }
