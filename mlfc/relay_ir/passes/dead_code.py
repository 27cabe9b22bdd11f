"""Removes what no output and no check depends on."""

from dataclasses import replace

from mlfc.relay_ir.graph import Graph
from mlfc.tir.stage import Check


def remove_dead_code(graph: Graph) -> Graph:
    """The graph with only the nodes and constants that an output or a check depends on."""
    live = set(graph.results)
    nodes = []
    for node in reversed(graph.nodes):
        if isinstance(node.stage, Check) or not live.isdisjoint(node.stage.outputs):
            live.update(node.stage.inputs)
            nodes.append(node)
    constants = {buffer: array for buffer, array in graph.constants.items() if buffer in live}
    return replace(graph, constants=constants, nodes=tuple(reversed(nodes)))
