"""Rewrites a float model as an int8 one in QDQ form, with onnxruntime's quantiser."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
from onnx import version_converter

from mlfc.frontend.reader import initializers
from mlfc.frontend.reference import Model, open_session, using_onnxruntime
from mlfc.frontend.schemas import opsets_of

_PER_CHANNEL_OPSET = 13

_INTEGER_OPERATORS = (
    *("Conv", "Gemm", "MatMul", "Add", "Mul", "Softmax"),
    *("AveragePool", "GlobalAveragePool", "MaxPool", "ReduceMean"),
    *("Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish"),
    *("Concat", "Flatten", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze"),
    *("Transpose", "Unsqueeze"),
)
"""Those that mlfc computes in integers. Rounding around any other would only lose accuracy."""


def simplified(model: Model) -> Model:
    """With constants folded, and batch norms and biases joined to their layers."""
    weights = initializers(model.graph)
    inputs = [info for info in model.graph.input if info.name not in weights]
    # Old exporters list weights as inputs, which keeps them from being folded.
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    with using_onnxruntime("simplify the model"), tempfile.TemporaryDirectory() as folder:
        if opsets_of(model).get("", _PER_CHANNEL_OPSET) < _PER_CHANNEL_OPSET:
            model = version_converter.convert_version(model, _PER_CHANNEL_OPSET)
        path = Path(folder, "simple.onnx")
        open_session(model, str(path))
        result = onnx.load(path)
    # onnxruntime adds every domain that it knows.
    result.ClearField("opset_import")
    result.opset_import.extend(model.opset_import)
    return result


def dense_layers(model: Model) -> list[str]:
    """The products with constant weights, and the additions of their biases."""
    weights, nodes = initializers(model.graph).keys(), model.graph.node
    weighted = [node for node in nodes if not weights.isdisjoint(node.input)]
    products = {x.output[0]: x.name for x in weighted if x.op_type in ("Gemm", "MatMul")}
    biases = (x.name for x in weighted if x.op_type == "Add" and products.keys() & set(x.input))
    return [*products.values(), *biases]


def to_qdq(model: Model, samples: Sequence[Mapping[str, Any]], skipped: Sequence[str]) -> Model:
    with using_onnxruntime("quantise the model"), tempfile.TemporaryDirectory() as folder, _quiet():
        from onnxruntime import quantization  # type: ignore[import-untyped]

        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            result,
            SimpleNamespace(get_next=partial(next, iter(samples), None)),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=list(_INTEGER_OPERATORS),
            per_channel=True,
            activation_type=quantization.QuantType.QInt8,
            weight_type=quantization.QuantType.QInt8,
            nodes_to_exclude=list(skipped),
            extra_options={"WeightSymmetric": True, "ActivationSymmetric": False},
        )
        quantized = onnx.load(result)
    quantized.graph.ClearField("value_info")
    return quantized


def counterparts(model: Model, quantized: Model) -> dict[str, str]:
    """For each tensor of the float model that is rounded or is an output, its new name."""
    present = {name for node in quantized.graph.node for name in node.output}
    tensors = [x.name for x in model.graph.input] + [x.output[0] for x in model.graph.node]
    rounded = {name: f"{name}_DequantizeLinear_Output" for name in tensors}
    pairs = {name: other for name, other in rounded.items() if other in present}
    return pairs | {info.name: info.name for info in model.graph.output}


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantiser logs advice to the root logger, which would then print all of mlfc's twice."""
    root, sink = logging.getLogger(), logging.NullHandler()
    root.addHandler(sink)
    try:
        yield
    finally:
        root.removeHandler(sink)
