"""Says what a legal graph is. A violation is a fault of the compiler, never of the model."""

import math

from mlfc.relay_ir.graph import Graph
from mlfc.tir.dtype import BOOL, INDEX
from mlfc.tir.expr import Buffer
from mlfc.tir.procedure import Procedure
from mlfc.tir.stage import Check, Reduce, Stage, extents
from mlfc.tir.text import Names, stage_text


class InvalidGraphError(AssertionError):
    pass


def verify(graph: Graph) -> None:
    defined = {port.buffer for port in graph.inputs} | set(graph.constants)
    for buffer, array in graph.constants.items():
        if (array.shape, array.dtype) != (buffer.shape, buffer.dtype.numpy):
            raise InvalidGraphError(f"the value of {buffer} has another shape or type")
    for node in graph.nodes:
        if problem := _problem(node.stage, defined):
            raise InvalidGraphError(f"{problem}: {stage_text(node.stage, Names())}")
        defined.update(node.stage.outputs)
    for port in (*graph.inputs, *graph.outputs):
        if port.buffer not in defined or port.buffer.size != math.prod(port.shape):
            raise InvalidGraphError(f"no buffer of the right size holds {port.name!r}")


def _problem(stage: Stage, defined: set[Buffer]) -> str | None:
    if not defined.issuperset(stage.inputs):
        return "a buffer is read before it is defined"
    if not defined.isdisjoint(stage.outputs):
        return "a buffer is defined twice"
    if isinstance(stage, Procedure):
        return None
    if any(not expr.vars <= set(stage.all_axes) for expr in stage.exprs):
        return "a variable is not an axis of the stage"
    if any(index.dtype != INDEX for load in stage.loads for index in load.indices):
        return "an index has another type"
    if isinstance(stage, Check):
        return None if stage.value.dtype == BOOL else "a check is not boolean"
    if isinstance(stage, Reduce) and stage.where.dtype != BOOL:
        return "a condition is not boolean"
    expected = [(extents(stage.axes), value.dtype) for value in stage.values]
    if [(x.shape, x.dtype) for x in stage.outputs] != expected:
        return "the outputs do not match the axes and the values"
    if any(output.dtype == INDEX for output in stage.outputs):
        return "an index is stored without a cast"
    return None
