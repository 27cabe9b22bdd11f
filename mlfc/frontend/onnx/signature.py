"""Describes a model's ports and metadata as onnxruntime does."""

from collections.abc import Container
from contextlib import suppress

import onnx
from onnx import TensorProto, TypeProto, ValueInfoProto

import mlfc.frontend.onnx.ops  # noqa: F401  (registers the definitions)
from mlfc.errors import UnsupportedError
from mlfc.frontend.common.signature import ModelMetadata, ModelSignature, NodeArg, Parameter
from mlfc.frontend.onnx.extent import check_extent
from mlfc.frontend.onnx.inputs import array_type, declared_shape
from mlfc.frontend.onnx.labels import REWRITTEN
from mlfc.frontend.onnx.protos import initializers
from mlfc.frontend.onnx.reader import ModelSource, read_onnx
from mlfc.frontend.onnx.structure import functions_of, refuse_unsupported

_NO_VERSION = 2**63 - 1
_FIRST_OVERRIDABLE_IR = 4
"""Before this version every initializer had to be listed as an input."""


def read_signature(source: ModelSource) -> ModelSignature:
    """Raises `UnsupportedError` for an operator or a kind of port that no build could have."""
    model = read_onnx(source).model
    graph, weights = model.graph, initializers(model.graph)
    check_extent("the model", graph, functions_of(model))
    refuse_unsupported(model, REWRITTEN)
    inputs = [x for x in graph.input if x.name not in weights]
    has_defaults = model.ir_version >= _FIRST_OVERRIDABLE_IR
    defaults = [x for x in graph.input if x.name in weights and has_defaults]
    names = {dim for x in (*graph.input, *graph.output) for dim in declared_shape(x) or ()}
    names |= {dim for x in graph.value_info for dim in declared_shape(x) or ()}
    metadata = ModelMetadata(
        producer_name=model.producer_name,
        graph_name=graph.name,
        domain=model.domain,
        description=model.doc_string,
        graph_description=graph.doc_string,
        version=model.model_version if model.HasField("model_version") else _NO_VERSION,
        custom_metadata_map={x.key: x.value for x in model.metadata_props},
    )
    return ModelSignature(
        [_node_arg(x, names, "map(") for x in inputs],
        [_node_arg(x, names, "seq(map(") for x in _inferred_outputs(model)],
        [_node_arg(x, names, "tensor(") for x in defaults],
        metadata,
        {x.name: _parameter(x, x.name in weights) for x in (*inputs, *defaults)},
    )


def _inferred_outputs(model: onnx.ModelProto) -> list[ValueInfoProto]:
    """What is declared, filled in by ONNX's inference where that succeeds."""
    for info in (*model.graph.input, *model.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_value < 0:
                dim.ClearField("dim_value")
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return list(onnx.shape_inference.infer_shapes(model).graph.output)
    return list(model.graph.output)


def _node_arg(info: ValueInfoProto, names: Container[object], other_kind: str) -> NodeArg:
    if not (text := _type_text(info.type)).startswith(("tensor(", other_kind)):
        raise UnsupportedError(
            f"{info.name!r} has the type {text}; export the model with tensors as its inputs and "
            "outputs, or run it with mlfc.backend"
        )
    # Inference makes up a name for each size that it does not know.
    shape = [x if isinstance(x, int) or x in names else None for x in declared_shape(info) or ()]
    return NodeArg(info.name, text, shape)


def _parameter(info: ValueInfoProto, has_default: bool) -> Parameter:
    dtype = None if info.type.HasField("map_type") else array_type(info)
    return Parameter(dtype, declared_shape(info), has_default)


def _type_text(described: TypeProto) -> str:
    match described.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(described.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(described.optional_type.elem_type)})"
        case "map_type":
            key, value = described.map_type.key_type, described.map_type.value_type
            return f"map({_element_text(key)},{_type_text(value)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element_text(described.sparse_tensor_type.elem_type)})"
    return f"tensor({_element_text(described.tensor_type.elem_type)})"


def _element_text(code: int) -> str:
    is_known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if is_known else "undefined"
