"""Opens a model, and turns its tensors, types and attributes into Python values."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from mlfc.errors import ModelError, OptionError, UnsupportedError
from mlfc.files import HEAD_BYTES, mistaken_for
from mlfc.limits import MAX_NESTING, check_folded, check_nesting, check_tensor_size
from mlfc.tir.dtype import Array, DType

_MAX_FILE_BYTES = 1 << 31
_LOOKALIKES = {
    rb"....TFL3": "a TFLite model; convert it with `python -m tf2onnx.convert --tflite FILE "
    "--output model.onnx`",
    rb"PK\x03\x04.*(data|constants)\.pkl|\x80[\x02-\x05]": "a PyTorch file or a pickle; load it in "
    "PyTorch, and convert it with torch.onnx.export",
    rb"\x89HDF|PK\x03\x04.{26}metadata\.json": "a Keras model; convert it with "
    "model.export('model.onnx', format='onnx')",
    rb'.{4}\0{4}\{"': "a safetensors file, which has no graph; export the model to ONNX",
    rb"PK\x03\x04|\x1f\x8b": "a compressed file; unpack it, and give the .onnx file",
    rb".{257}ustar": "a tar file; give the .onnx file, or use `mlfc run` on a compiled archive",
}
"""What people give in place of a model, by its first bytes."""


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


def _bodies(model: onnx.ModelProto) -> list[Any]:
    """Its graph, its functions, and their subgraphs at every depth."""
    bodies: list[Any] = [model.graph, *model.functions]
    for body in bodies:
        bodies.extend(x.g for node in body.node for x in node.attribute if x.HasField("g"))
    return bodies


def external_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    for body in _bodies(model):
        held = (attribute.t for node in body.node for attribute in node.attribute)
        for tensor in (*getattr(body, "initializer", ()), *held):
            if tensor.data_location == TensorProto.EXTERNAL:
                yield tensor


def _read_file(path: Path) -> ModelFile:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            with path.open("rb") as file:
                _refuse_lookalike(file.read(HEAD_BYTES), str(path))
            raise ModelError(f"{path} is past ONNX's 2 GiB; save the model with external data")
        model = _parse(path.read_bytes(), str(path))
        return ModelFile(model, _data_folder(model, path))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read {path}: {cause}; check the path") from error


def _data_folder(model: onnx.ModelProto, path: Path) -> Path:
    """A cache links a model and its data into one store. Then the data is renamed to be there."""
    folder, store = path.parent.resolve(), path.resolve().parent
    if store == folder:
        return folder
    entries = [x for t in external_tensors(model) for x in t.external_data if x.key == "location"]
    targets = [Path(os.path.realpath(folder / entry.value)) for entry in entries]
    if any(target.parent != store for target in targets):
        return folder
    for entry, target in zip(entries, targets, strict=True):
        entry.value = target.name
    return store


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    try:
        if (model := onnx.load_model_from_string(data)).HasField("graph"):
            return model
    except DecodeError as error:
        if "depth" in str(error).lower():
            check_nesting(MAX_NESTING + 1)
    _refuse_lookalike(data[:HEAD_BYTES], label)
    raise ModelError(f"{label} is not ONNX, or is cut short; export or download the model again")


def _refuse_lookalike(head: bytes, label: str) -> None:
    if text := mistaken_for(head, _LOOKALIKES):
        raise ModelError(f"{label} is not ONNX: it is {text}")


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
    check_tensor_size(f"the tensor {tensor.name!r}", tensor.dims, dtype.numpy.itemsize)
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
            raise ValueError(
                f"{location!r} does not hold its {size} bytes at offset {offset}; download that "
                "file again, or fetch it with `git lfs pull`"
            )
        return np.fromfile(path, np.uint8, size, offset=offset)
    except OSError as error:
        raise ModelError(
            f"cannot read the weights {tensor.name!r}: {error}; keep the data beside the model"
        ) from error


def _dense(sparse: SparseTensorProto, folder: Path | None) -> Array:
    values, indices = array_of(sparse.values, folder), array_of(sparse.indices, folder)
    what = f"the tensor {sparse.values.name!r}"
    check_tensor_size(what, sparse.dims, values.itemsize)
    check_folded(what, math.prod(sparse.dims) * values.itemsize, values.nbytes + indices.nbytes)
    try:
        dense = np.zeros(sparse.dims, values.dtype)
        if values.shape != indices.shape[:1]:
            raise ValueError("its values and indices differ in number")
        at = np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)
        dense.flat[np.ravel_multi_index(at, dense.shape)] = values
    except (ValueError, TypeError) as error:
        raise ModelError(f"{what} is damaged: {error}") from error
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
