"""The values that are known when compiling, each computed when it is first asked for."""

from collections.abc import Mapping

import numpy as np

from mlfc.support.limits import check_folded
from mlfc.tir.analysis.patterns import iteration_count
from mlfc.tir.dtype import Array
from mlfc.tir.evaluate import evaluate_stage
from mlfc.tir.expr import Buffer
from mlfc.tir.interpret import interpret, is_quick
from mlfc.tir.passes.packed_calls import packed_callees
from mlfc.tir.procedure import Procedure
from mlfc.tir.stage import Reduce, Stage

_MAX_TERMS = 1 << 30
"""A larger reduction would take NumPy minutes, and is left to the compiled code."""


class Constants:
    """The arrays of a graph's constants, and of the stages that read nothing else, by buffer."""

    def __init__(self, arrays: Mapping[Buffer, Array]) -> None:
        self._arrays = dict(arrays)
        self._stages: dict[Buffer, Stage] = {}
        self._reserved: set[Buffer] = set()
        self._stored_bytes = sum(buffer.nbytes for buffer in arrays)
        self._reserved_bytes = 0

    def __contains__(self, buffer: object) -> bool:
        return buffer in self._arrays or buffer in self._stages

    def __setitem__(self, buffer: Buffer, array: Array) -> None:
        self._arrays[buffer] = array
        self._stored_bytes += buffer.nbytes

    def consider(self, stage: Stage) -> bool:
        """Learn of a stage, and say whether its outputs are constants."""
        if stage.outputs and not any(output.size for output in stage.outputs):
            self._arrays |= {x: np.empty(x.shape, x.dtype.numpy) for x in stage.outputs}
        elif all(x in self for x in stage.inputs) and _can_fold(stage):
            self._stages |= dict.fromkeys(stage.outputs, stage)
        else:
            return False
        return True

    def reserve(self, buffer: Buffer, what: str = "a constant that it needs") -> None:
        """Count what computing the buffer would take against the limit, and compute nothing."""
        pending = [buffer]
        while pending:
            if (x := pending.pop()) not in self._arrays and x not in self._reserved:
                self._reserved.add(x)
                self._reserved_bytes += x.nbytes
                pending += self._stages[x].inputs
        check_folded(what, self._reserved_bytes, self._stored_bytes)

    def __getitem__(self, buffer: Buffer) -> Array:
        self.reserve(buffer)
        pending = [buffer]
        while pending:
            if pending[-1] in self._arrays:
                pending.pop()
                continue
            stage = self._stages[pending[-1]]
            if missing := [x for x in stage.inputs if x not in self._arrays]:
                pending += missing
            else:
                values = (
                    interpret(stage, self._arrays)
                    if isinstance(stage, Procedure)
                    else evaluate_stage(stage, self._arrays)
                )
                self._arrays.update(zip(stage.outputs, values, strict=True))
        return self._arrays[buffer]

    def get(self, buffer: Buffer) -> Array | None:
        return self.__getitem__(buffer) if buffer in self else None


def _can_fold(stage: Stage) -> bool:
    if isinstance(stage, Procedure):
        return is_quick(stage) and not packed_callees(stage.body)
    return not isinstance(stage, Reduce) or iteration_count(stage) <= _MAX_TERMS
