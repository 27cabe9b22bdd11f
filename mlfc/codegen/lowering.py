"""Takes a graph of kernels through their schedules and the passes of a target."""

from collections.abc import Callable
from functools import partial

from mlfc.codegen.options import Options
from mlfc.codegen.program import Program, make_program
from mlfc.codegen.protocol import Dump
from mlfc.codegen.registry import backend_for
from mlfc.relay_ir.graph import FusedGraph
from mlfc.tir.passes import generic_passes
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Kernel


def to_program(
    graph: FusedGraph,
    scheduler: Callable[[Kernel], Schedule],
    options: Options,
    dump: Dump | None = None,
) -> Program:
    passes = [*generic_passes(options.target.machine.word_lanes), *backend_for(options).passes()]
    return make_program(graph, scheduler, passes, options.prefix, dump and partial(dump, "tir"))
