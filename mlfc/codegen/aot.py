"""The AOT executor: one function that makes every call of the program."""

from collections.abc import Mapping
from dataclasses import replace

from mlfc.codegen.memory import Pool
from mlfc.codegen.options import Options
from mlfc.codegen.program import Program, tensor_info
from mlfc.mlf import POOL_NAME, io_names
from mlfc.tir.dtype import INT32, UINT8
from mlfc.tir.expr import Buffer, Expr, address, call, const, op
from mlfc.tir.stmt import Evaluate, Function, If, Return, Stmt, seq


def main_name(prefix: str) -> str:
    return f"{prefix}___tvm_main__"


def aot_main(
    program: Program,
    prefix: str,
    workspace: Pool,
    constants: Mapping[Buffer, Expr],
    after_call: str | None = None,
) -> Function:
    """It takes the inputs, the outputs, and then the workspace. `after_call` names a hook."""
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
        status = call(step.function.name, INT32, *(places[buffer] for buffer in step.buffers))
        failure = Return(const(step.status, INT32))
        body.append(If(op("ne", status, 0), failure) if step.status else Evaluate(status))
        if after_call:
            body.append(Evaluate(call(after_call, INT32, const(number))))
    return Function(main_name(prefix), (*ports.values(), pool), seq(*body))


def interface_values(program: Program, workspace: Pool, options: Options) -> dict[str, object]:
    """What a template needs in order to implement the header's C interface."""
    groups = program.inputs, program.outputs
    names = io_names(*([tensor_info(port) for port in ports] for ports in groups))
    inputs, outputs = (
        [(name, workspace.offsets.get(x.buffer)) for name, x in zip(members, ports, strict=True)]
        for members, ports in zip(names, groups, strict=True)
    )
    return {
        "prefix": options.prefix,
        "main": main_name(options.prefix),
        "inputs": inputs,
        "outputs": outputs,
        "pool": POOL_NAME,
        "size": workspace.size,
        "alignment": options.workspace_alignment,
        "caller_owns_pool": options.workspace == "caller" or options.io_in_workspace,
        "io_in_workspace": options.io_in_workspace,
    }
