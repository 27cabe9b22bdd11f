"""The AOT executor: one function that makes every call of the program."""

from collections.abc import Mapping
from dataclasses import replace

from mlfc.codegen.memory import Pool
from mlfc.codegen.program import Program
from mlfc.tir.dtype import INT32, UINT8
from mlfc.tir.expr import Buffer, Expr, address, call, const, op
from mlfc.tir.stmt import Evaluate, Function, If, Return, Stmt, seq


def main_name(prefix: str) -> str:
    return f"{prefix}___tvm_main__"


def aot_main(
    program: Program, prefix: str, workspace: Pool, constants: Mapping[Buffer, Expr]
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
    for step in program.calls:
        status = call(step.function.name, INT32, *(places[buffer] for buffer in step.buffers))
        failure = Return(const(step.status, INT32))
        body.append(If(op("ne", status, 0), failure) if step.status else Evaluate(status))
    return Function(main_name(prefix), (*ports.values(), pool), seq(*body))
