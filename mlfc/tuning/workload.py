"""What is tuned, and the keys under which its records are found."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mlfc.relay_ir.graph import FusedGraph
from mlfc.target import Target
from mlfc.tir.stage import Kernel
from mlfc.tir.text import Names, kernel_digest, kernel_text

_NUMBER = re.compile(r"(?<![\w.])\d[\d.]*(e[-+]?\d+)?")
_NOT_OF_THE_MACHINE = ("num-cores", "workspace-byte-alignment", "constants-byte-alignment")


@dataclass(frozen=True)
class Workload:
    """A kernel, and how many times one run of the model calls it."""

    kernel: Kernel
    count: int = 1
    name: str = "kernel"

    @cached_property
    def digest(self) -> str:
        return kernel_digest(self.kernel)

    @cached_property
    def family(self) -> str:
        """A hash that kernels share if they differ only in their numbers."""
        text = _NUMBER.sub("#", kernel_text(self.kernel, "", Names()))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(axis.extent for stage in self.kernel.stages for axis in stage.all_axes)


def extract_workloads(graph: FusedGraph) -> list[Workload]:
    """Each distinct kernel once, in the order of the first calls."""
    counts = Counter(call.kernel for call in graph.calls)
    origins = {call.kernel: call.origins for call in reversed(graph.calls)}
    workloads = []
    for number, (kernel, count) in enumerate(counts.items()):
        operators = list(dict.fromkeys(origin.op.lower() for origin in origins[kernel]))
        workloads.append(Workload(kernel, count, "_".join([str(number), *operators[:3]])))
    return workloads


def target_key(target: Target) -> str:
    options = tuple(pair for pair in target.options if pair[0] not in _NOT_OF_THE_MACHINE)
    return str(replace(target, options=options))


def distance(these: Sequence[int], those: Sequence[int]) -> float:
    """The product, over the sizes, of the larger divided by the smaller."""
    pairs = zip(these, those, strict=True)
    return math.prod(max(a, b, 1) / max(min(a, b), 1) for a, b in pairs)
