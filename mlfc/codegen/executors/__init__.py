"""The forms in which an archive offers a program: AOT, graph and bare kernels."""

from mlfc.codegen.executors.aot import aot_executable
from mlfc.codegen.executors.bare import bare_executable
from mlfc.codegen.executors.graph import graph_executable
from mlfc.codegen.options import Options
from mlfc.codegen.program import Program
from mlfc.codegen.protocol import Executable, HostPrinter

_EXECUTORS = {"aot": aot_executable, "graph": graph_executable, "none": bare_executable}


def host_executable(program: Program, printer: HostPrinter, options: Options) -> Executable:
    """The program under the executor that the options name."""
    return _EXECUTORS[options.executor](program, printer, options)
