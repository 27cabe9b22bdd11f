"""Opens a model, and turns its tensors, types and attributes into Python values."""

import os
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, TensorProto, external_data_helper, helper, numpy_helper

from mlfc.errors import ModelError, OptionError, UnsupportedError
from mlfc.tir.dtype import Array, DType

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto

_ELEMENT_TYPES: dict[int, DType] = {
    code: DType.of(helper.tensor_dtype_to_np_dtype(code))
    for code in (
        *(TensorProto.BOOL, TensorProto.FLOAT, TensorProto.DOUBLE),
        *(TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64),
        *(TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64),
    )
}


def read_model(source: ModelSource) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        model, label = source, "the model"
    elif isinstance(source, bytes | bytearray | memoryview):
        model, label = _parse(bytes(source), "the data"), "the data"
    elif isinstance(source, str | os.PathLike):
        label = os.fspath(source)
        model = _read_file(Path(source))
    else:
        raise OptionError(
            f"the model is a {type(source).__name__}; give a path, bytes or an onnx.ModelProto"
        )
    if not model.graph.output:
        raise ModelError(f"{label} has no graph with outputs; give a model exported to ONNX")
    return model


def _read_file(path: Path) -> onnx.ModelProto:
    try:
        model = _parse(path.read_bytes(), str(path))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read {path}: {cause}; check the path") from error
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"cannot read the weights of {path}: {error}; keep its data files beside it"
        ) from error
    return model


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(data)
    except DecodeError as error:
        raise ModelError(f"{label} is not ONNX, or is cut short; export the model again") from error


def element_type(code: int) -> DType:
    if code in _ELEMENT_TYPES:
        return _ELEMENT_TYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an element type")
    raise UnsupportedError(
        f"the type {TensorProto.DataType.Name(code).lower()} is not supported; export the model "
        "with float32, float64, integer and bool tensors only"
    )


def array_of(tensor: TensorProto) -> Array:
    element_type(tensor.data_type)
    if external_data_helper.uses_external_data(tensor):
        raise ModelError(
            f"the values of {tensor.name!r} are in another file; give the model by its path"
        )
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise ModelError(f"the tensor {tensor.name!r} is damaged: {error}") from error


def attribute_value(attribute: AttributeProto) -> Any:
    match attribute.type:
        case AttributeProto.TENSOR:
            return array_of(attribute.t)
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
    return helper.get_attribute_value(attribute)
