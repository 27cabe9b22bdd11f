"""The AOT executor: one function that makes every call of the program, and its interfaces."""

from collections.abc import Mapping
from dataclasses import replace

from mlfc.codegen.executors.packed import (
    as_tensor,
    call_kernel,
    make_packed,
    parameters,
    port_tensors,
)
from mlfc.codegen.memory import Pool, lifetimes, plan_memory
from mlfc.codegen.options import Options
from mlfc.codegen.ports import size_infos, tensor_infos
from mlfc.codegen.program import Program
from mlfc.codegen.protocol import STATIC_WORKSPACE, EntryFile, Executable, HostPrinter, kernel_infos
from mlfc.mlf import AFTER_CALL, POOL_NAME, BufferInfo, io_names
from mlfc.mlf.names import main_symbol
from mlfc.tir.dtype import INT32, UINT8
from mlfc.tir.expr import Buffer, Expr, address, call, const
from mlfc.tir.passes.packed_abi import dtype_fields
from mlfc.tir.stmt import Evaluate, Function, Return, Stmt, seq


def aot_executable(program: Program, printer: HostPrinter, options: Options) -> Executable:
    """The program as one main function over a planned workspace, behind the chosen interface."""
    workspace = plan_memory(program, options)
    constants = printer.addresses(program.constants)
    main = aot_main(program, main_symbol(options.name), workspace, constants)
    values = _interface_values(program, main, workspace, options)
    if options.interface == "packed":
        entry = _packed_interface(program, main, values, printer, options)
    else:
        entry = EntryFile("run", values)
    code = printer.code(entry, program.code, [main], program.constants)
    names = [step.function.name for step in program.calls]
    buffers = tuple(
        BufferInfo(workspace.offsets[x], x.nbytes, max(first, 0), min(last, len(names) - 1))
        for x, (first, last) in lifetimes(program, with_ports=options.io_in_workspace).items()
    )
    return Executable(code, workspace.size, kernel_infos(program.calls, names), buffers=buffers)


def aot_main(
    program: Program, name: str, workspace: Pool, constants: Mapping[Buffer, Expr]
) -> Function:
    """It takes the inputs, the outputs, and then the workspace."""
    ports = {
        port.buffer: replace(port.buffer, name=f"{role}{number}", shape=(port.buffer.size,))
        for role, group in (("input", program.inputs), ("output", program.outputs))
        for number, port in enumerate(group)
    }
    pool = Buffer("workspace", (workspace.size,), UINT8)
    places = {buffer: address(pool, offset) for buffer, offset in workspace.offsets.items()}
    places |= {**constants, **{buffer: address(param) for buffer, param in ports.items()}}
    body: list[Stmt] = []
    for number, step in enumerate(program.calls):
        body.append(call_kernel(step, (places[buffer] for buffer in step.buffers)))
        body.append(Evaluate(call(AFTER_CALL, INT32, const(number))))
    return Function(name, (*ports.values(), pool), seq(*body))


def _port_names(program: Program) -> tuple[list[str], list[str]]:
    return io_names(tensor_infos(program.inputs), tensor_infos(program.outputs))


def _interface_values(
    program: Program, main: Function, workspace: Pool, options: Options
) -> dict[str, object]:
    """What a template needs in order to implement a run function."""
    inputs, outputs = (
        [(name, workspace.offsets.get(x.buffer)) for name, x in zip(members, ports, strict=False)]
        for members, ports in zip(
            _port_names(program), (program.inputs, program.outputs), strict=True
        )
    )
    # Both ports of sizes point into one struct, in which the caller's members come first.
    given = len(size_infos(program.inputs))
    carriers = ("inputs", program.inputs, 0), ("outputs", program.outputs, given)
    return {
        "prefix": options.prefix,
        "main": main,
        "inputs": inputs,
        "outputs": outputs,
        "sizes": {role: first for role, ports, first in carriers if size_infos(ports)},
        "pool": POOL_NAME,
        "size": workspace.size,
        "alignment": options.workspace_alignment,
        "caller_owns_pool": options.caller_owns_workspace,
        "io_in_workspace": options.io_in_workspace,
    }


def _packed_interface(
    program: Program,
    main: Function,
    values: Mapping[str, object],
    printer: HostPrinter,
    options: Options,
) -> EntryFile:
    """The run function takes the inputs, the outputs, and the pool if that is the caller's."""
    input_names, output_names = _port_names(program)
    groups = {
        "inputs": dict(zip(input_names, (x.buffer for x in program.inputs), strict=True)),
        "outputs": dict(zip(output_names, (x.buffer for x in program.outputs), strict=True)),
        "pools": {},
    }
    tensors, rest = port_tensors(program), [STATIC_WORKSPACE]
    if options.caller_owns_workspace:
        pool = main.params[-1]
        assert isinstance(pool, Buffer)
        groups["pools"], tensors[pool], rest = {POOL_NAME: pool}, as_tensor(pool, POOL_NAME), []
    params = parameters(tensors, tensors.values())
    body = Return(call(main.name, INT32, *map(address, params), *rest))
    run = Function(f"{options.prefix}_run", tuple(params), body)
    described = [
        (role, [(name, tensors[x].shape, dtype_fields(x.dtype)) for name, x in group.items()])
        for role, group in groups.items()
    ]
    names = [f"{options.prefix}_get_c_metadata", run.name]
    values = {**values, "described": described, "names": names}
    return EntryFile("packed", values, make_packed([run], params, printer, options))
