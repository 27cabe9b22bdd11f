"""Reads what a model declares of its inputs, and finds the tensors that `bounds` names."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from mlfc.errors import UnsupportedError
from mlfc.frontend.common.input_shapes import Declared
from mlfc.frontend.onnx.protos import element_type
from mlfc.tir.dtype import DType


def input_type(info: onnx.ValueInfoProto) -> DType:
    """The element type of an input, which must be a tensor."""
    if not info.type.HasField("tensor_type"):
        raise UnsupportedError(
            f"the input {info.name!r} is not a tensor; export the model with tensor inputs only"
        )
    try:
        return element_type(info.type.tensor_type.elem_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"the input {info.name!r}: {error}") from None


def array_type(info: onnx.ValueInfoProto) -> np.dtype[Any]:
    """The type of the arrays that onnxruntime takes for an input. Strings are objects."""
    is_text = info.type.tensor_type.elem_type == onnx.TensorProto.STRING
    return np.dtype(object) if is_text else input_type(info).numpy


def declared_shape(info: onnx.ValueInfoProto) -> Declared | None:
    """The shape of an input, if the model gives one."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in info.type.tensor_type.shape.dim
    )


def defined_names(graph: onnx.GraphProto) -> Iterator[str]:
    """Those of all that its nodes compute, in subgraphs too."""
    for node in graph.node:
        yield from node.output
        for attribute in node.attribute:
            yield from defined_names(attribute.g)
