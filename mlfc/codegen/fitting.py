"""Makes a program that fits in a given amount of RAM."""

from collections.abc import Callable
from numbers import Integral

from mlfc.codegen.memory import plan_memory
from mlfc.codegen.options import Options
from mlfc.codegen.program import Program
from mlfc.errors import OptionError
from mlfc.relay_ir.graph import FusedGraph, Graph
from mlfc.relay_ir.passes import optimize
from mlfc.tir.passes.manager import Observer


def fit_in_ram(
    graph: Graph,
    to_program: Callable[[FusedGraph], Program],
    options: Options,
    max_ram: int | None,
    observe: Observer | None,
) -> Program:
    """`max_ram` bounds the bytes of the workspace, the inputs and the outputs together."""
    if max_ram is None:
        return to_program(optimize(graph, observe))
    if isinstance(max_ram, bool) or not isinstance(max_ram, Integral) or max_ram <= 0:
        raise OptionError(f"max_ram is {max_ram!r}; give a positive whole number of bytes")
    if options.executor != "aot":
        raise OptionError("max_ram needs the AOT executor; choose that, or leave max_ram out")
    program = to_program(optimize(graph, observe))
    ports = () if options.io_in_workspace else (*program.inputs, *program.outputs)
    size = plan_memory(program, options).size + sum(port.buffer.nbytes for port in ports)
    if size > max_ram:
        raise OptionError(f"the model needs {size:,} bytes of RAM; raise max_ram to that")
    return program
