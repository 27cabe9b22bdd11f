"""The passes from an imported graph to kernel calls, in order."""

from collections.abc import Callable
from functools import partial

from mlfc.relay_ir.fusion.fuse import fuse
from mlfc.relay_ir.graph import FusedGraph, Graph
from mlfc.relay_ir.passes.dead_code import remove_dead_code
from mlfc.relay_ir.passes.fold_constants import fold_constants
from mlfc.relay_ir.passes.fold_scales import fold_scales
from mlfc.relay_ir.passes.inline import inline_maps
from mlfc.relay_ir.passes.layout import assign_layouts
from mlfc.relay_ir.passes.sparse import use_sparsity
from mlfc.relay_ir.passes.split_sums import split_sums
from mlfc.relay_ir.passes.winograd import use_winograd
from mlfc.relay_ir.text import graph_text
from mlfc.relay_ir.verify import verify
from mlfc.target import Machine
from mlfc.tir.passes.manager import Observer


def optimize(
    graph: Graph, observe: Observer | None = None, machine: Machine | None = None
) -> FusedGraph:
    """Given a machine, also use the methods that pay only on some: they may take more memory."""
    passes: list[Callable[[Graph], Graph]] = [fold_constants, assign_layouts]
    passes += [partial(use_sparsity, machine=machine)] if machine else []
    passes += [split_sums, inline_maps, fold_scales]
    passes += [partial(use_winograd, machine=machine)] if machine else []
    if observe:
        observe("as imported", partial(graph_text, graph))
    graph = remove_dead_code(graph)
    for run in passes:
        verify(graph)
        graph = remove_dead_code(run(graph))
        if observe:
            observe(f"after {getattr(run, 'func', run).__name__}", partial(graph_text, graph))
    verify(graph)
    fused = fuse(graph, machine)
    if observe:
        observe("after fuse", partial(graph_text, fused))
    return fused
