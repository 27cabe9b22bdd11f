"""Moves each quantiser up to the arithmetic that it rounds, so that no wide tensor is stored.

Quantising keeps order, so it commutes with views, concatenation, padding and max pools. Models
trained for quantisation have those between a convolution and its quantiser, and often repeat the
quantiser for each reader.
"""

from dataclasses import replace

from mlfc.relay_ir.constants import Constants
from mlfc.relay_ir.graph import Graph, Node
from mlfc.relay_ir.quantization.conversions import (
    as_dequantize,
    as_quantize,
    is_choice,
    picked_by,
    uniform_parameters,
)
from mlfc.tir.dtype import BOOL, DType
from mlfc.tir.expr import Buffer, Expr, Load, Var, op
from mlfc.tir.stage import Stage, make_axes, make_map, positions
from mlfc.tir.visit import replace_node, substitute

_MAX_PASSED = 32
"""The stages that a quantiser moves through, which bounds the depth of recursion."""


def hoist_quantizers(graph: Graph, known: Constants) -> Graph:
    """The graph with each quantiser ahead of the stages that only move or pick its values."""
    hoister = _Hoister(graph, known)
    for node in graph.nodes:
        hoister.add(node)
    return replace(graph, nodes=tuple(hoister.nodes))


class _Hoister:
    def __init__(self, graph: Graph, known: Constants) -> None:
        self.nodes: list[Node] = []
        self._graph, self._known = graph, known
        # The float tensors that arithmetic made, and those picked from them.
        self._computed: dict[Buffer, Node] = {}
        self._quantized: dict[tuple[Buffer, DType, tuple[float, int]], Buffer] = {}

    def add(self, node: Node) -> None:
        stage = node.stage
        if conversion := as_quantize(stage):
            x, parameters = conversion.operand, uniform_parameters(conversion, self._known)
            scalar = not (conversion.scale.vars or conversion.zero.vars)
            computed = isinstance(x, Load) and x.buffer in self._computed
            if computed and scalar and parameters and parameters[0] > 0:
                node = node.with_stage(replace(stage, values=(self._moved(x, node, parameters),)))
        elif not (as_dequantize(stage) or picked_by(stage)) or any(
            x in self._computed for x in stage.inputs
        ):
            floats = (x for x in stage.outputs if x.dtype.is_float and x not in self._known)
            self._computed |= dict.fromkeys(floats, node)
        self.nodes.append(node)

    def _moved(self, operand: Expr, quantizer: Node, parameters: tuple[float, int]) -> Expr:
        """The quantiser's value, as a load from a tensor that is quantised as early as can be."""
        dtype = quantizer.stage.output.dtype

        def direct(value: Expr) -> Expr:
            return replace_node(quantizer.stage.value, operand, value)

        def element(value: Expr, passed: int) -> Expr:
            if is_choice(value):
                return op("guard", value.args[0], *(element(x, passed) for x in value.args[1:]))
            if not isinstance(value, Load):
                return direct(value)
            key = value.buffer, dtype, parameters
            if key not in self._quantized:
                self.nodes.append(node := tensor(value.buffer, passed))
                self._quantized[key] = node.stage.output
            return self._quantized[key][value.indices]

        def tensor(buffer: Buffer, passed: int) -> Node:
            source = self._computed.get(buffer)
            if source and passed < _MAX_PASSED and self._can_pass(source.stage):
                outputs = (replace(buffer, dtype=dtype),)
                values = (element(source.stage.value, passed + 1),)
                return source.with_stage(replace(source.stage, outputs=outputs, values=values))
            axes = make_axes(buffer.shape)
            name = quantizer.stage.output.name
            stage = make_map(name, axes, direct(buffer[positions(axes)]))
            if source and source.stage.axes:
                at: dict[Var, Expr] = dict(zip(source.stage.axes, axes, strict=True))
                stage = replace(stage, domain=substitute(source.stage.domain, at))
            return quantizer.with_stage(stage)

        return element(operand, 0)

    def _can_pass(self, stage: Stage) -> bool:
        """Whether the stage picks by position alone, and nothing else needs its floats."""
        readers = self._graph.readers[stage.output]
        return (
            bool(picked_by(stage))
            and not any(x.dtype == BOOL for x in stage.inputs)
            and stage.output not in self._graph.results
            and (len(readers) == 1 or all(as_quantize(reader.stage) for reader in readers))
        )
