"""Rewrites a float model as an int8 one in QDQ form, with onnxruntime's quantiser."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper, shape_inference

from mlfc.frontend.onnx.protos import initializers
from mlfc.frontend.onnx.quantizer.editing import Draft, Node, readers_of
from mlfc.frontend.onnx.quantizer.layers import PRODUCTS, RECURRENT, channel_axes
from mlfc.frontend.onnx.reference import Model, using_onnxruntime
from mlfc.support.forking import fork_waits

Ranges = Mapping[str, tuple[float, float]]
"""By tensor, the least and the greatest value that its integers must cover."""

_ARITHMETIC = ("Add", "Sub", "Mul")
_CLIPPING = ("Relu", "Clip")
MOVING = (
    *(*_CLIPPING, "MaxPool", "Concat", "Flatten", "Pad", "Reshape", "Resize", "Slice"),
    *("Identity", "Split", "Squeeze", "Transpose", "Unsqueeze"),
)
"""Operators that only move or choose among values, at whatever precision those have."""
COMPUTING = (
    *(*PRODUCTS, *RECURRENT, *_ARITHMETIC, "Softmax", "LayerNormalization"),
    *("AveragePool", "GlobalAveragePool", "ReduceMean"),
    *("LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish"),
)
"""The others that mlfc computes in integers. Rounding around the rest would only lose accuracy."""
_MASKED = -10_000
_FIRST_EXACT_INPUT = {**dict.fromkeys(RECURRENT, 3), "LayerNormalization": 1}
"""From there on, constants are biases and the like. Compiling gives those 32 bits in any case."""


def unrounded_nodes(model: Model, skipped: Collection[str]) -> set[str]:
    """The nodes that reach an operator with no integer form, without crossing a product.

    Rounding the steps of a spelled-out layer norm, or a masked score, would ruin it for no gain.
    A layer norm counts as such an operator if it is `skipped`, or if it reads a residual sum. Those
    have a few huge values, and the errors of rounding them add up from block to block. So does
    arithmetic with a mask's huge constant, and that which standardises an input's features.
    """
    graph = shape_inference.infer_shapes(model).graph
    infos = (*graph.input, *graph.value_info, *graph.output)
    types = {
        x.name: x.type.tensor_type.elem_type if x.type.HasField("tensor_type") else None
        for x in infos
    }
    floats = (TensorProto.FLOAT, TensorProto.UNDEFINED)
    apart = {"", *initializers(graph), *(x for x, code in types.items() if code not in floats)}
    others = (x for x in graph.node if x.op_type not in (*PRODUCTS, *RECURRENT))
    nodes = [x for x in others if not apart.issuperset(x.output)]
    touching = defaultdict(list)
    for node in nodes:
        for name in {*node.input, *node.output} - apart:
            touching[name].append(node)
    pending = [x for x in nodes if x.domain or x.op_type not in (*COMPUTING, *MOVING)]
    sums = {x.output[0] for x in nodes if x.op_type == "Add" and apart.isdisjoint(x.input)}
    norms = (x for x in nodes if x.op_type == "LayerNormalization")
    pending += (x for x in norms if x.name in skipped or x.input[0] in sums)
    arithmetic = (x for x in nodes if x.op_type in _ARITHMETIC)
    pending += (x for x in arithmetic if _joins_unlike_sizes(graph, x))
    for node in pending:
        pending += (x for name in (*node.input, *node.output) for x in touching.pop(name, ()))
    moving = (x for x in nodes if x.name in skipped and x.op_type in MOVING)
    return {x.name for x in (*pending, *moving, *(x for x in graph.node if x.domain))}


def _joins_unlike_sizes(graph: GraphProto, node: Node) -> bool:
    constants = [numpy_helper.to_array(x) for x in graph.initializer if x.name in node.input]
    reads_input = any(x.name in node.input for x in graph.input)
    return any((reads_input and x.size > 1) or (x <= _MASKED).any() for x in constants)


def rounded_tensors(model: Model, unrounded: Collection[str]) -> list[str]:
    """Those that may need a range: the ports, and what the other nodes read and give."""
    graph, operators = model.graph, (*COMPUTING, *MOVING)
    nodes = (x for x in graph.node if x.op_type in operators and x.name not in unrounded)
    names = [x.name for x in (*graph.input, *graph.output)]
    names += (name for node in nodes for name in (*node.input, *node.output))
    apart = {"", *initializers(graph)}
    return [name for name in dict.fromkeys(names) if name not in apart]


def to_qdq(model: Model, ranges: Ranges, unrounded: Collection[str]) -> Model:
    """The model in int8, but for the `unrounded` nodes."""
    prepared, axes = _prepared(model, unrounded)
    with _using_quantizer() as quantization:
        calibrate = quantization.calibrate
        pairs = {name: tuple(map(np.float32, ends)) for name, ends in ranges.items()}
        quantizer = quantization.QDQQuantizer(
            shape_inference.infer_shapes(prepared),
            per_channel=True,
            reduce_range=False,
            weight_qType=quantization.QuantType.QInt8,
            activation_qType=quantization.QuantType.QInt8,
            tensors_range=calibrate.TensorsData(calibrate.CalibrationMethod.MinMax, pairs),
            nodes_to_quantize=[],
            nodes_to_exclude=list(unrounded),
            # It would give an average the range of what is averaged, which is far wider.
            op_types_to_quantize=[x for x in (*COMPUTING, *MOVING) if x != "AveragePool"],
            extra_options={
                "WeightSymmetric": True,
                "ActivationSymmetric": False,
                # A rounding could stand in for a Relu only as long as it keeps its range.
                "QDQKeepRemovableActivations": True,
                "TensorQuantOverrides": {name: [{"axis": x}] for name, x in axes.items()},
            },
        )
        draft = Draft(quantizer.quantize_model())
    typed = {x.name: x for x in (*draft.inputs, *draft.outputs)}
    draft.outputs = [typed[x.name] for x in model.graph.output]
    originals = {x.name: x for x in model.graph.node}
    producers = {x.output[0]: x for x in draft.nodes}
    readers = readers_of(draft.nodes)
    for node in draft.nodes:
        if node.op_type in _FIRST_EXACT_INPUT:
            restore_constants(draft, node, model, _FIRST_EXACT_INPUT[node.op_type])
        elif node.op_type in _CLIPPING and node.name not in unrounded:
            # A result is rounded only after its activation.
            source = producers.get(node.input[0])
            if source and source.op_type == "DequantizeLinear" and readers[node.input[0]] == [node]:
                node.input[0] = originals[node.name].input[0]
    return draft.finished()


def _prepared(model: Model, unrounded: Collection[str]) -> tuple[Model, dict[str, int]]:
    """The model as onnxruntime's quantiser needs it, and the axis of each weight's scales."""
    draft, axes = Draft(model), dict[str, int]()
    layers = (x for x in draft.nodes if x.op_type in COMPUTING and x.name not in unrounded)
    for node in layers:
        for at, axis in channel_axes(node, draft.constants).items():
            # Tied weights are read both ways round, and then each way needs scales of its own.
            if axes.setdefault(name := node.input[at], axis) != axis:
                node.input[at] = draft.constant(f"{name}/axis_{axis}", draft.array(name))
                axes[node.input[at]] = axis
    result = draft.finished()
    graph, inputs = result.graph, {x.name for x in model.graph.input}
    graph.value_info.extend(model.graph.value_info)
    # It would define an input twice that is also an output.
    graph.ClearField("output")
    graph.output.extend(x for x in model.graph.output if x.name not in inputs)
    # It gives a tensor the range of a Relu that is its only reader, though it be an output too.
    clipped = {x.input[0] for x in graph.node if x.op_type in _CLIPPING}
    for name in (x.name for x in graph.output if x.name in clipped):
        graph.node.append(helper.make_node("Shape", [name], [f"{name}/shape"], f"{name}/Shape"))
    return result, axes


def restore_constants(draft: Draft, node: Node, original: Model, first: int = 0) -> None:
    """Gives the node the float constants that it has in the original, from its `first` input on."""
    floats = {x.name: x for x in original.graph.initializer}
    for at, name in enumerate(next(x.input for x in original.graph.node if x.name == node.name)):
        if at >= first and name in floats:
            node.input[at] = draft.constant(f"{name}_exact", numpy_helper.to_array(floats[name]))


@contextmanager
def _using_quantizer() -> Iterator[Any]:
    """Gives onnxruntime's package. Its advice would set up the root logger, for all to print."""
    root, sink = logging.getLogger(), logging.NullHandler()
    root.addHandler(sink)
    try:
        with using_onnxruntime("quantise the model"):
            with fork_waits():
                from onnxruntime import quantization  # type: ignore[import-untyped]
            yield quantization
    finally:
        root.removeHandler(sink)
