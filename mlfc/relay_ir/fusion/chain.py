"""Finds the runs of kernels that are better off as a chain (see `tir/analysis/chains.py`)."""

from collections.abc import Mapping

from mlfc.relay_ir.decisions import decide
from mlfc.relay_ir.fusion.extract import Extractor, Link, leading_axes
from mlfc.relay_ir.graph import Graph, Node
from mlfc.relay_ir.tensors.operations import MAX_OPERANDS
from mlfc.target import Machine
from mlfc.tir.analysis.chains import ample_bytes, blockings, links_of, passing_cycles, typical_bytes
from mlfc.tir.analysis.patterns import iteration_count, panel_width
from mlfc.tir.expr import Buffer, Op
from mlfc.tir.instructions.matrix import ROUNDINGS
from mlfc.tir.stage import Kernel, Map, Reduce

_MAX_LINKS = 3
_MIN_IMAGE_BYTES = 3 << 20
"""Smaller results stream from a fast last cache well enough, except to or from work on rows."""


def find_chains(
    graph: Graph, links: Mapping[Node, Link], machine: Machine, extractor: Extractor
) -> list[list[Node]]:
    """Each link, known by its last node, in one chain. Most chains are a single link."""
    if machine.gpu or not machine.vector_bytes:
        return [[node] for node in links]
    finder = _Finder(graph, links, machine, extractor)
    # For each link: the best chain that ends in it, and what that and the chains before it save.
    best: dict[Node, tuple[float, list[Node]]] = {}
    for node in links:
        path = finder.path_to(node)
        options = []
        for length in range(1, min(len(path), _MAX_LINKS) + 1):
            before = best[path[-length - 1]][0] if length < len(path) else 0
            options.append((before + finder.saving(path[-length:]), path[-length:]))
        best[node] = max(options, key=lambda option: option[0])
    chains: list[list[Node]] = []
    taken: set[Node] = set()
    for node in reversed(best):
        if node not in taken:
            chains.append(best[node][1])
            taken.update(chains[-1])
    return chains[::-1]


class _Finder:
    def __init__(
        self, graph: Graph, links: Mapping[Node, Link], machine: Machine, extractor: Extractor
    ) -> None:
        self._extractor = extractor
        self._graph, self._links, self._machine = graph, links, machine
        self._producers = {x: node for node in links for x in node.stage.outputs}
        self._least_image = _MIN_IMAGE_BYTES
        if machine.slow_last_cache:
            self._least_image = min(_MIN_IMAGE_BYTES, machine.l2_bytes * 3 // 4)
        self._savings: dict[Kernel, float] = {}

    def path_to(self, last: Node) -> list[Node]:
        """Links that each feed the next, and one more than a chain may have if there are any."""
        path = [last]
        while len(path) <= _MAX_LINKS and _can_be_cut(self._links[path[0]]):
            inputs = dict.fromkeys(x for y in self._links[path[0]].stages for x in y.inputs)
            feeders = [self._producers[x] for x in inputs if self._is_worth_keeping(x, path)]
            if not feeders:
                break
            path.insert(0, max(feeders, key=lambda x: typical_bytes(x.stage)))
        return path

    def _is_worth_keeping(self, buffer: Buffer, chain: list[Node]) -> bool:
        """Whether it is too large for the cache, and is made for the chain's first link alone."""
        node, reader = self._producers.get(buffer), self._links[chain[0]]
        if node is None or node in chain or buffer in self._graph.results:
            return False
        by_rows = reader.rows or self._links[node].rows
        size = typical_bytes(node.stage) if by_rows else ample_bytes(node.stage)
        pays = size > (self._machine.l2_bytes / 2 if by_rows else self._least_image)
        return (
            (pays or size > self._machine.l2_bytes / 2)
            and _can_be_cut(self._links[node])
            and all(x.stage in reader.stages for x in self._graph.readers_of(node))
            and decide("chain", [node.stage, reader.stages[0]], [int(pays), int(not pays)]) == 1
        )

    def saving(self, chain: list[Node]) -> float:
        """In cycles, against running the links one after another."""
        if len(chain) == 1:
            return 0
        kernel, args = self._extractor.kernel([self._links[x] for x in chain])
        if len(args) > MAX_OPERANDS:
            return 0
        if kernel not in self._savings:
            self._savings[kernel] = self._estimate(kernel)
        return self._savings[kernel]

    def _estimate(self, chain: Kernel) -> float:
        machine, apart = self._machine, passing_cycles(links_of(chain))
        rate = machine.vector_bytes // 4 * machine.fma_per_cycle
        costs = (
            x.traffic_cycles + x.repeated_points / rate for x in blockings(chain, machine.l2_bytes)
        )
        return apart - min(costs, default=apart)


def _can_be_cut(link: Link) -> bool:
    """Whether it is plain work on floats, in which all stages number their rows alike."""
    stages, rows, is_attention = link
    if is_attention or not all(
        isinstance(x, Map | Reduce)
        and len(x.values) == 1
        and x.value.dtype.is_float
        and iteration_count(x)
        and not panel_width(x)
        and not any(isinstance(y, Op) and y.name in ROUNDINGS for y in x.value.args)
        for x in stages
    ):
        return False
    shapes = {tuple(x.extent for x in leading_axes(y, rows or 1) if x.extent > 1) for y in stages}
    return rows is None or (rows > 1 and len(shapes) == 1)
