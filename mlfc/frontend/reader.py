"""Opens a model, and turns its tensors, types and attributes into Python values."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from mlfc.errors import ModelError, OptionError, UnsupportedError
from mlfc.tir.dtype import Array, DType


@dataclass(frozen=True)
class ModelFile:
    model: onnx.ModelProto
    folder: Path | None = None
    """Where its external data is, if it came from a file."""


ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | ModelFile


def read_model(source: ModelSource) -> ModelFile:
    if isinstance(source, ModelFile):
        return source
    if isinstance(source, onnx.ModelProto):
        file, label = ModelFile(source), "the model"
    elif isinstance(source, bytes | bytearray | memoryview):
        file, label = ModelFile(_parse(bytes(source), "the data")), "the data"
    elif isinstance(source, str | os.PathLike):
        file, label = _read_file(Path(source)), os.fspath(source)
    else:
        raise OptionError(
            f"the model is a {type(source).__name__}; give a path, bytes or an onnx.ModelProto"
        )
    if not file.model.graph.output:
        raise ModelError(f"{label} has no graph with outputs; give a model exported to ONNX")
    return file


def _read_file(path: Path) -> ModelFile:
    try:
        return ModelFile(_parse(path.read_bytes(), str(path)), path.parent.resolve())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read {path}: {cause}; check the path") from error


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(data)
    except DecodeError as error:
        raise ModelError(f"{label} is not ONNX, or is cut short; export the model again") from error


def element_type(code: int) -> DType:
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an element type")
    try:
        return DType.of(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise UnsupportedError(
            f"the type {TensorProto.DataType.Name(code).lower()} is not supported; export the "
            "model with tensors of real numbers and booleans only"
        ) from None


def type_code(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype.numpy)


def array_of(tensor: TensorProto | SparseTensorProto, folder: Path | None) -> Array:
    if isinstance(tensor, SparseTensorProto):
        return _dense(tensor, folder)
    dtype = element_type(tensor.data_type)
    try:
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        data = _external_bytes(tensor, (math.prod(tensor.dims) * dtype.bits + 7) // 8, folder)
        if dtype.bits >= 8:
            return data.view(dtype.numpy).reshape(tensor.dims)
        packed = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
        return numpy_helper.to_array(packed)
    except (ValueError, TypeError) as error:
        raise ModelError(f"the tensor {tensor.name!r} is damaged: {error}") from error


def _external_bytes(tensor: TensorProto, size: int, folder: Path | None) -> Array:
    """They never pass through a protobuf, which holds 2 GB at most."""
    if folder is None:
        raise ModelError(
            f"the values of {tensor.name!r} are in another file; give the model by its path"
        )
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    path = Path(os.path.realpath(folder / location))
    if not path.is_relative_to(folder):
        raise ModelError(
            f"the values of {tensor.name!r} are in {location!r}, which leads outside the model's "
            "folder; copy that file beside the model"
        )
    try:
        # Anything but a regular file has no size here, so it is never opened.
        available = path.stat().st_size if path.is_file() else None
        if available is None:
            raise FileNotFoundError(f"there is no file {path}")
        if int(entries.get("length") or size) != size or not 0 <= offset <= available - size:
            raise ValueError(f"{location!r} does not hold its {size} bytes at offset {offset}")
        return np.fromfile(path, np.uint8, size, offset=offset)
    except OSError as error:
        raise ModelError(
            f"cannot read the weights {tensor.name!r}: {error}; keep the data beside the model"
        ) from error


def _dense(sparse: SparseTensorProto, folder: Path | None) -> Array:
    values, indices = array_of(sparse.values, folder), array_of(sparse.indices, folder)
    try:
        dense = np.zeros(sparse.dims, values.dtype)
        if values.shape != indices.shape[:1]:
            raise ValueError("its values and indices differ in number")
        at = np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)
        dense.flat[np.ravel_multi_index(at, dense.shape)] = values
    except (ValueError, TypeError) as error:
        raise ModelError(f"the tensor {sparse.values.name!r} is damaged: {error}") from error
    return dense


def initializers(graph: onnx.GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    dense = {tensor.name: tensor for tensor in graph.initializer}
    return {**dense, **{tensor.values.name: tensor for tensor in graph.sparse_initializer}}


def attribute_value(attribute: AttributeProto, folder: Path | None) -> Any:
    match attribute.type:
        case AttributeProto.TENSOR:
            return array_of(attribute.t, folder)
        case AttributeProto.SPARSE_TENSOR:
            return array_of(attribute.sparse_tensor, folder)
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
    return helper.get_attribute_value(attribute)
