"""What a module's callers see of it, which is settled before its code is written."""

from mlfc.codegen.options import Options
from mlfc.codegen.ports import size_infos, tensor_infos
from mlfc.codegen.program import Program
from mlfc.codegen.protocol import Stack
from mlfc.codegen.size_formulas import output_sizes
from mlfc.mlf import Module, PoolInfo, io_names, render_header


def outline(
    program: Program,
    options: Options,
    workspace_bytes: int,
    pools: tuple[PoolInfo, ...],
    stack: Stack,
) -> Module:
    """The module without its kernels, constants and files."""
    return Module(
        name=options.name,
        target=str(options.target),
        executor=options.executor,
        inputs=tensor_infos(program.inputs),
        outputs=tensor_infos(program.outputs),
        workspace_bytes=workspace_bytes,
        constants_bytes=0,
        alignment=options.workspace_alignment,
        threads=options.threads,
        kernels=(),
        faults=program.faults,
        linkage=None,
        input_sizes=size_infos(program.inputs),
        output_sizes=output_sizes(program),
        io_in_workspace=options.io_in_workspace,
        states=tuple(state.info for state in program.states),
        pools=pools,
        stack_bytes=stack[0],
        gcc_stack_bytes=stack[1],
        fallbacks=tuple(map(str, options.fallbacks)),
    )


def port_names(program: Program, options: Options) -> tuple[list[str], list[str]]:
    """What C calls the inputs, and the outputs."""
    inputs, outputs = tensor_infos(program.inputs), tensor_infos(program.outputs)
    return io_names(inputs, outputs, options.output_names, has_state=bool(program.states))


def header_text(module: Module, options: Options) -> str:
    """The header of the C interface, in the form that the options ask for."""
    return render_header(
        module,
        caller_owns_pool=options.caller_owns_workspace,
        allocates=options.workspace == "allocated" and module.workspace_bytes > 0,
        output_names=options.output_names,
    )
