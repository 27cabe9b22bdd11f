"""Gathers a program's code and its description into the module that an archive holds."""

from collections.abc import Iterator
from dataclasses import replace
from importlib import resources
from importlib.resources.abc import Traversable

from mlfc.codegen.interface import header_text, outline
from mlfc.codegen.options import Options
from mlfc.codegen.ports import size_infos
from mlfc.codegen.products import products_of
from mlfc.codegen.program import Program
from mlfc.codegen.protocol import Backend
from mlfc.errors import UnsupportedError
from mlfc.mlf import Blob, Module, relay_signature, write_params
from mlfc.mlf.params import params_member


def with_all_compiled(program: Program, backend: Backend) -> Program:
    """With the code of those kernels too that the memory planner made."""
    kernels = {x: code or backend.compile_kernel(x) for x, code in program.kernels.items()}
    return replace(program, kernels=kernels)


def package(program: Program, backend: Backend, options: Options) -> Module:
    """The program's code under its executor, with the header, the metadata and the runtime."""
    sizes = size_infos((*program.inputs, *program.outputs))
    if sizes and (options.executor, options.interface) != ("aot", "c"):
        raise UnsupportedError(
            f"the size {sizes[0].name!r} varies from run to run, which only the AOT executor with "
            "the C interface can express; use those"
        )
    if options.executor == "graph" and not program.outputs:
        raise UnsupportedError(
            "every output is a state, and a graph needs one that is not; use AOT"
        )
    executable = backend.executable(program)
    code = executable.code
    kernels = tuple(
        replace(x, products=products_of(program.calls[x.calls[0]], program))
        for x in executable.kernels
    )
    module = replace(
        outline(program, options, executable.workspace_bytes, executable.pools, executable.stack),
        constants_bytes=code.constants_bytes,
        kernels=kernels,
        buffers=executable.buffers,
        linkage=code.linkage,
        device=code.device,
    )
    files: dict[str, Blob] = {**code.files, **_runtime_files(options)}
    files[f"src/{options.name}.relay"] = _relay_text(program, module, options).encode()
    if options.executor != "none":
        files.setdefault(params_member(options.name), write_params({}))
    if (options.executor, options.interface) == ("aot", "c"):
        files[f"codegen/host/include/{options.prefix}.h"] = header_text(module, options).encode()
    return replace(module, files=files)


def _relay_text(program: Program, module: Module, options: Options) -> str:
    signature = relay_signature(
        module.inputs, module.outputs, options.output_names, has_state=bool(module.states)
    )
    return "\n".join([signature, *(f"  @{call.function.name}" for call in program.calls), "}\n"])


def _runtime_files(options: Options) -> dict[str, Blob]:
    """Firmware that was written for TVM's AOT archives takes part of its C runtime from them."""
    runtime = resources.files("mlfc.runtime")
    roots = [
        runtime,
        *[runtime / "crt"] * ((options.target.kind, options.executor) == ("c", "aot")),
    ]
    folders = ((root / name, f"runtime/{name}") for root in roots for name in ("include", "src"))
    return {member: data for folder in folders for member, data in _tree(*folder)}


def _tree(place: Traversable, member: str) -> Iterator[tuple[str, Blob]]:
    if place.is_file():
        yield member, place.read_bytes()
    else:
        for child in sorted(place.iterdir(), key=str):
            yield from _tree(child, f"{member}/{child.name}")
