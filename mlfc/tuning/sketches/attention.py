"""The CPU's sketch for attention, which walks blocks of keys with a running softmax."""

import itertools
import math
from collections.abc import Iterator

from mlfc.tir.analysis.attention import Attention
from mlfc.tir.indexing import ceil_div, round_up
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tuning.sketches.sketch import Candidate, Choices, SketchInput
from mlfc.tuning.sketches.tiles import SPARE_REGISTERS

_LATENCY = 4
"""Of a multiply-add, in cycles."""
_BLOCK_COST = 2
"""Loading and storing the sums, in keys' worth of the second product."""
_SPILL_COST = 0.05
_PAIRS_GAIN = 0.005
"""From counting once for two terms. It is more, but should not decide between tiles."""


class AttentionSketch:
    """Schedules for attention. It chooses the sizes of a `KeyTiling`."""

    def __init__(self, task: SketchInput, attention: Attention) -> None:
        self._task, self._attention = task, attention
        self._lanes = max(1, task.machine.vector_bytes // attention.product.dtype.bytes)
        self._products = math.prod(task.extents(task.kernel.stages[0]).values())

    def candidates(self) -> Iterator[Candidate]:
        machine = self._task.machine
        # Without vectors, memory is likely to be scarce.
        blocks = (48, 96, 192) if machine.vector_bytes else (16,)
        for vectors, step, block in itertools.product((4, 3, 2), (4, 6, 2), blocks):
            spare = machine.registers - (step + 1) * vectors - 1 - (not machine.fma)
            choices = {"vectors": vectors, "step": step, "block": block}
            if spare >= 0:
                yield Candidate(self._cycles(vectors, step, block), choices)
            if spare >= SPARE_REGISTERS and machine.vector_bytes:
                cycles = self._cycles(vectors, step, block) * (1 - _PAIRS_GAIN)
                yield Candidate(cycles, choices | {"terms": 2})

    def _cycles(self, vectors: int, step: int, block: int) -> float:
        machine, it, width = self._task.machine, self._attention, vectors * self._lanes

        def turn(count: int) -> float:
            products, reads = count * vectors, count + vectors
            busy = max(products / machine.fma_per_cycle, reads / machine.loads_per_cycle, _LATENCY)
            return busy + reads / 16 if count else 0

        depth, (whole, rest) = it.depth.extent, divmod(it.feature.extent, step)
        keys, queries = it.key.extent, it.queries[-1].extent if it.queries else 1
        scores = ceil_div(keys, step) * depth * turn(step)
        sums = (whole * turn(step) + turn(rest)) * (keys + ceil_div(keys, block) * _BLOCK_COST)
        tail = queries % width
        padded = queries - tail + (width if tail * 2 > width else round_up(tail, self._lanes) * 1.5)
        spills = block * width * it.product.dtype.bytes > machine.l1_bytes * 0.6
        each = (scores + sums) / width * padded / queries / keys / depth
        return each * self._products * (1 + _SPILL_COST * spills)

    def schedule(self, choices: Choices) -> Schedule:
        schedule = Schedule(self._task.kernel)
        sizes = [choices[name] for name in ("vectors", "step", "block")]
        threads = self._task.threads_for(self._cycles(*sizes))
        terms = [choices["terms"]] if "terms" in choices else []
        schedule.walk_keys([self._lanes, *sizes, threads, *terms])
        return schedule
