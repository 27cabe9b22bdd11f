"""What is tuned: a kernel, with what a trial of it needs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from mlfc.relay_ir.graph import FusedGraph
from mlfc.tir.analysis.patterns import iteration_count
from mlfc.tir.analysis.skipping import typical_sizes
from mlfc.tir.dtype import INDEX, Array
from mlfc.tir.expr import Buffer, Const, Load
from mlfc.tir.procedure import Procedure
from mlfc.tir.stage import Kernel
from mlfc.tir.visit import loads, walk
from mlfc.tuning.tasks.keys import family_key, kernel_key

_ANY_SIZE = 1 << 30


@dataclass(frozen=True, eq=False)
class Workload:
    """A kernel, and how many times one run of the model calls it."""

    kernel: Kernel
    count: int = 1
    name: str = "kernel"
    constants: Mapping[Buffer, Array] = field(default_factory=dict, repr=False)
    """The weights of one call. Random scales and shifts would saturate, and hide wrong answers."""

    @cached_property
    def digest(self) -> str:
        return kernel_key(self.kernel)

    @cached_property
    def family(self) -> str:
        return family_key(self.kernel)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(axis.extent for stage in self.kernel.stages for axis in stage.all_axes)

    @cached_property
    def work(self) -> int:
        """The points of all its calls: a guess at its weight, for use before any measurement."""
        return max(1, self.count * sum(map(iteration_count, self.kernel.stages)))

    @cached_property
    def fills(self) -> dict[str, int | list[int]]:
        """For each input that may not be random because positions depend on it, its values.

        An index is zero. A size that varies is typical, as it was when the schedules were ranked.
        """
        indices: set[Buffer] = set()
        sizes: set[Buffer] = set()
        for stage in self.kernel.stages:
            sizes |= {load.buffer for load in loads(*stage.exprs[len(stage.values) :])}
            indices.update(*(x.buffers for x in walk(*stage.exprs) if x.dtype == INDEX))
            if isinstance(stage, Procedure):
                indices.update(stage.inputs)
                sizes.clear()
        fills: dict[str, int | list[int]] = {
            x.name: _ANY_SIZE if x in sizes and x.dtype.bits >= 32 else 0
            for x in self.kernel.inputs
            if x in indices and x.dtype.kind in ("int", "uint", "index")
        }
        return fills | {x.name: values for x, values in self._sizes_read().items() if x in sizes}

    def _sizes_read(self) -> dict[Buffer, list[int]]:
        found: dict[Buffer, list[int]] = {}
        exprs = (x for stage in self.kernel.stages for x in stage.exprs)
        for size, value in typical_sizes(*exprs).items():
            match loads(size):
                case [Load(buffer, (Const(at),))] if buffer.dtype.kind == "int":
                    found.setdefault(buffer, [0] * buffer.size)[at] = value
        return found


def extract_workloads(graph: FusedGraph) -> list[Workload]:
    """Each distinct kernel once, in the order of the first calls."""
    counts = Counter(call.kernel for call in graph.calls)
    firsts = {call.kernel: call for call in reversed(graph.calls)}
    workloads = []
    for number, (kernel, count) in enumerate(counts.items()):
        operators = list(dict.fromkeys(origin.op.lower() for origin in firsts[kernel].origins))
        bound = zip(kernel.inputs, firsts[kernel].args, strict=True)
        constants = {x: graph.constants[arg] for x, arg in bound if x in kernel.constants}
        name = "_".join([str(number), *operators[:3]])
        workloads.append(Workload(kernel, count, name, constants))
    return workloads


def distance(these: Sequence[int], those: Sequence[int]) -> float:
    """The product, over the sizes, of the larger divided by the smaller."""
    pairs = zip(these, those, strict=True)
    return math.prod(max(a, b, 1) / max(min(a, b), 1) for a, b in pairs)
