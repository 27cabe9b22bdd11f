"""The passes from an imported graph to kernel calls, in order."""

from collections.abc import Callable
from functools import partial

from mlfc.relay_ir.graph import FusedGraph, Graph
from mlfc.relay_ir.passes.dead_code import remove_dead_code
from mlfc.relay_ir.passes.fold_constants import fold_constants
from mlfc.relay_ir.passes.fold_scales import fold_scales
from mlfc.relay_ir.passes.fuse import fuse
from mlfc.relay_ir.passes.inline import inline_maps
from mlfc.relay_ir.passes.layout import assign_layouts
from mlfc.relay_ir.passes.winograd import use_winograd
from mlfc.relay_ir.text import graph_text
from mlfc.relay_ir.verify import verify
from mlfc.target import Machine
from mlfc.tir.passes.manager import Observer

_PASSES = (fold_constants, assign_layouts, inline_maps, fold_scales)


def optimize(
    graph: Graph, observe: Observer | None = None, machine: Machine | None = None
) -> FusedGraph:
    """Given a machine, also trade memory for speed where that pays on it."""
    passes: dict[str, Callable[[Graph], Graph]] = {run.__name__: run for run in _PASSES}
    if machine:
        passes["use_winograd"] = partial(use_winograd, machine=machine)
    if observe:
        observe("as imported", partial(graph_text, graph))
    graph = remove_dead_code(graph)
    for name, run in passes.items():
        verify(graph)
        graph = remove_dead_code(run(graph))
        if observe:
            observe(f"after {name}", partial(graph_text, graph))
    verify(graph)
    fused = fuse(graph)
    if observe:
        observe("after fuse", partial(graph_text, fused))
    return fused
