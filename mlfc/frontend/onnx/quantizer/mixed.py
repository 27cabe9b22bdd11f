"""Widens chosen layers of an int8 model in QDQ form.

A *rounding* is a QuantizeLinear and its DequantizeLinear. It serves the layers that read it, across
operators that only move values. Where anything else reads it, it serves the layer that made it.
One that serves no quantised layer is dropped.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np
from onnx import TensorProto

from mlfc.frontend.onnx.quantizer.editing import CONTRIBUTED, Draft, Node, readers_of
from mlfc.frontend.onnx.quantizer.layers import PRODUCTS
from mlfc.frontend.onnx.quantizer.static import COMPUTING, MOVING, Ranges, restore_constants, to_qdq
from mlfc.frontend.onnx.quantizer.variants import FLOAT, Precision, Precisions
from mlfc.frontend.onnx.reference import Model

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_IN_INT16 = (*PRODUCTS, "Add", "Sub", "Mul", "AveragePool", "GlobalAveragePool", "ReduceMean")
_INT16_OPSET = 21
_INT16_STEPS = 2**13
"""Over the calibrated range. The other two bits are room for values that the samples lacked."""


class MixedModel:
    """The `Variants` of static quantisation. In int16 a layer keeps its int8 weights."""

    def __init__(
        self, original: Model, ranges: Ranges, sizes: Mapping[str, int], unrounded: Collection[str]
    ) -> None:
        """`sizes` has the elements of the original's tensors."""
        quantized = to_qdq(original, ranges, unrounded)
        self._original, self._quantized, self._unrounded = original, quantized, unrounded
        draft = Draft(quantized)
        self._producers = {name: x for x in draft.nodes for name in x.output}
        self._readers = readers_of(draft.nodes)
        layers = {x.name: x for x in draft.nodes if self._is_layer(x)}
        self._served = {x.name: self._served_by(x) for x in draft.nodes if x.op_type == _QUANTIZE}
        elements: dict[str, int] = defaultdict(int)
        for node in (x for x in draft.nodes if x.name in self._served):
            size = sizes.get(node.input[0].removesuffix(f"_{_QUANTIZE}_Input"), 0)
            for name in self._served[node.name]:
                elements[name] += size
        self.layers = {x: self._precisions(draft, y, elements[x]) for x, y in layers.items()}

    def model(self, precisions: Precisions) -> Model:
        """The model with those precisions."""
        draft = Draft(self._quantized)
        readers, exact = readers_of(draft.nodes), dict[str, str]()
        for node in list(draft.nodes):
            if precisions.get(node.name) == FLOAT:
                restore_constants(draft, node, self._original)
            wanted = {precisions.get(name) for name in self._served.get(node.name, ())}
            if node.name in self._served and wanted <= {FLOAT}:
                exact |= {x.output[0]: node.input[0] for x in readers[node.output[0]]}
            elif "int16" in wanted:
                self._widen(draft, [node, *readers[node.output[0]]])
        for node in draft.nodes:
            node.input[:] = [exact.get(name, name) for name in node.input]
        for rounded, name in exact.items():
            # For an output or a subgraph, which know it by this name.
            draft.add("Identity", [name], rounded)
        return draft.finished()

    def _widen(self, draft: Draft, nodes: list[Node]) -> None:
        scale, zero = map(draft.array, nodes[0].input[1:])
        reach = scale * np.float32(max(127 - int(zero), int(zero) + 128))
        name = nodes[0].output[0]
        parameters = [
            draft.constant(f"{name}_scale16", np.asarray(reach / _INT16_STEPS, np.float32)),
            draft.constant(f"{name}_zero16", np.zeros((), np.int16)),
        ]
        for node in nodes:
            node.input[1:] = parameters
            node.domain = "" if draft.opset >= _INT16_OPSET else CONTRIBUTED

    def _is_layer(self, node: Node) -> bool:
        return (
            node.op_type in COMPUTING
            and node.name not in self._unrounded
            and any(x.op_type == _DEQUANTIZE for x in self._before(node))
        )

    def _before(self, node: Node) -> list[Node]:
        return [self._producers[x] for x in node.input if x in self._producers]

    def _after(self, node: Node) -> list[Node]:
        return [x for name in node.output for x in self._readers[name]]

    def _served_by(self, rounding: Node) -> set[str]:
        reached = list(_across_moves(rounding, self._after))
        outputs = {x.name for x in self._quantized.graph.output}
        moves = [x for x in reached if _only_moves(x)]
        ends = [x for x in reached if not _only_moves(x)]
        if not all(map(self._is_layer, ends)) or any(outputs & set(x.output) for x in moves):
            ends += _across_moves(rounding, self._before)
        return {x.name for x in ends if self._is_layer(x)}

    def _precisions(self, draft: Draft, node: Node, elements: int) -> list[Precision]:
        stored = [x for x in self._before(node) if x.op_type == _DEQUANTIZE]
        stored = [x for x in stored if x.input[0] in draft.constants]
        bytes_ = [x for x in stored if draft.constants[x.input[0]].data_type == TensorProto.INT8]
        flash = sum(3 * draft.array(x.input[0]).size for x in bytes_)
        precisions = [Precision("int8", 0, 0), Precision(FLOAT, flash, 3 * elements)]
        if node.op_type in _IN_INT16 and all(_sums_fit(draft, x) for x in bytes_):
            precisions.insert(1, Precision("int16", 0, elements))
        return precisions


def _only_moves(node: Node) -> bool:
    return node.op_type in (*MOVING, _QUANTIZE, _DEQUANTIZE)


def _across_moves(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """The nodes that it reaches in one direction, up to and with the first that compute."""
    pending, seen = [start], {start.name}
    while pending:
        for node in neighbours(pending.pop()):
            # A shape tells nothing of the values.
            if node.name not in seen and node.op_type != "Shape":
                seen.add(node.name)
                pending += [node] * _only_moves(node)
                yield node


def _sums_fit(draft: Draft, weights: Node) -> bool:
    """Whether each channel's products with 16 bits stay within 32, as integer kernels need."""
    values, scales = draft.array(weights.input[0]), draft.array(weights.input[1])
    if not scales.ndim:
        return True
    axis = next((x.i for x in weights.attribute if x.name == "axis"), 1)
    channels = np.moveaxis(np.abs(values.astype(np.int64)), axis, 0).reshape(scales.size, -1)
    return bool(channels.sum(axis=1).max(initial=0) < 2**16)
