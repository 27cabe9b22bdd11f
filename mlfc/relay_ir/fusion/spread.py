"""Gives the rows of tensors whose sizes vary a length that spreads them over a cache's sets."""

import math
from collections.abc import Mapping
from dataclasses import replace

from mlfc.relay_ir.fusion.extract import Link
from mlfc.relay_ir.graph import Graph, Node
from mlfc.tir.analysis.caches import spread_shape
from mlfc.tir.expr import Buffer
from mlfc.tir.stage import Kernel, Stage


class Spreader:
    """Is shown the kernels in order, so that readers learn how each result was stored."""

    def __init__(self, graph: Graph, links: Mapping[Node, Link]) -> None:
        # These number their rows along several axes at once, and need them evenly spaced.
        merging = (x for link in links.values() if link.rows or link.is_attention for x in link[0])
        self._dense = graph.results.union(*((*x.inputs, *x.outputs) for x in merging))
        self._spread: dict[Buffer, Buffer] = {}

    def reading(self, link: Link) -> Link:
        """The link, with its loads from the buffers that were really written."""

        def moved(stage: Stage) -> Stage:
            if self._spread.keys().isdisjoint(stage.inputs):
                return stage
            return stage.map_loads(lambda x: self._spread.get(x.buffer, x.buffer)[x.indices])

        return link._replace(stages=[*map(moved, link.stages)])

    def writing(self, kernel: Kernel, stage: Stage) -> tuple[Kernel, tuple[Buffer, ...]]:
        """The kernel that ends in the graph's `stage`, and the buffers that it is to write."""
        *others, last = kernel.stages
        if len(stage.outputs) != 1 or not stage.axes or stage.output in self._dense:
            return kernel, stage.outputs
        outer, inner = (spread_shape(x, x.output.shape) for x in (stage, last))
        if outer == stage.output.shape or math.prod(outer) != math.prod(inner):
            return kernel, stage.outputs
        self._spread[stage.output] = result = replace(stage.output, shape=outer)
        last = last.with_outputs([replace(last.output, shape=inner)])
        return replace(kernel, stages=(*others, last)), (result,)
