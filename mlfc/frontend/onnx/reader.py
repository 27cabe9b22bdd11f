"""Opens a model, or says what the file is instead."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from mlfc.errors import ModelError, OptionError
from mlfc.frontend.common.folder import DataFolder
from mlfc.frontend.onnx.embedded import without_weights
from mlfc.frontend.onnx.external import data_locations
from mlfc.support.files import HEAD_BYTES, mistaken_for
from mlfc.support.limits import MAX_NESTING, check_nesting
from mlfc.support.mapping import LARGE

_MAX_FILE_BYTES = 1 << 31
_LOOKALIKES = {
    rb"....TFL3": "a TFLite file, which this does not take; give an ONNX one",
    rb"PK\x03\x04.*(data|constants)\.pkl|\x80[\x02-\x05]": "a PyTorch file or a pickle; load it in "
    "PyTorch, and convert it with torch.onnx.export",
    rb"\x89HDF|PK\x03\x04.{26}metadata\.json": "a Keras model; convert it with "
    "model.export('model.onnx', format='onnx')",
    rb'.{4}\0{4}\{"': "a safetensors file, which has no graph; export the model to ONNX",
    rb"PK\x03\x04|\x1f\x8b": "a compressed file; unpack it, and give the model in it",
    rb".{257}ustar": "a tar file; give the model, or use `mlfc run` on a compiled archive",
}
"""What people give in place of a model, by its first bytes."""


@dataclass(frozen=True)
class ModelFile:
    """A parsed model, and where the rest of it lies."""

    model: onnx.ModelProto
    folder: DataFolder | None = None
    """Where its external data is, if it came from a file."""
    locations: frozenset[str] = frozenset()
    """The files of that data, as the model names them."""
    rounding: ClassVar[str] = "onnx"
    """The format's own rule for quantised layers."""

    @property
    def sources(self) -> frozenset[Path]:
        """Its own file and those of the data, by their real paths."""
        return self.folder.files(self.locations) if self.folder else frozenset()

    @property
    def content(self) -> onnx.ModelProto:
        return self.model

    @property
    def annotations(self) -> dict[str, str]:
        """What the model says about itself."""
        fields = "producer_name", "producer_version", "domain", "model_version", "doc_string"
        pairs = [(name, value) for name in fields if (value := getattr(self.model, name))]
        pairs += [(x.key, x.value) for x in self.model.metadata_props]
        return {_text(key): _text(value) for key, value in pairs}


def _text(value: object) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | ModelFile


def read_onnx(source: ModelSource, piped: bytes | None = None) -> ModelFile:
    """The parsed model. Its external data is not read yet. `piped` is what a pipe has given."""
    if isinstance(source, ModelFile):
        return source
    if isinstance(source, onnx.ModelProto):
        file, label = ModelFile(source), "the model"
    elif isinstance(source, bytes | bytearray | memoryview):
        file, label = ModelFile(_parse(bytes(source), "the data")), "the data"
    elif isinstance(source, str | os.PathLike):
        file, label = _read_file(Path(source), piped), os.fspath(source)
    else:
        raise OptionError(
            f"the model is a {type(source).__name__}; give a path, bytes or an onnx.ModelProto"
        )
    if not file.model.graph.output:
        raise ModelError(f"{label} has no graph with outputs; give a model exported to ONNX")
    return file


def _read_file(path: Path, data: bytes | None) -> ModelFile:
    try:
        if (size := path.stat().st_size) > _MAX_FILE_BYTES:
            with path.open("rb") as file:
                _refuse_lookalike(file.read(HEAD_BYTES), str(path))
            raise ModelError(f"{path} is past ONNX's 2 GiB; save the model with external data")
        folder = DataFolder(path)
        if data is None:
            data = path.read_bytes() if size < LARGE else without_weights(folder.read(None).data)
        model = _parse(data, str(path))
        return ModelFile(model, folder, data_locations(model))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read {path}: {cause}; check the path") from error


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    try:
        if (model := onnx.load_model_from_string(data)).HasField("graph"):
            return model
    except DecodeError as error:
        if "depth" in str(error).lower():
            check_nesting(MAX_NESTING + 1)
    _refuse_lookalike(data[:HEAD_BYTES], label)
    raise ModelError(f"{label} is not ONNX or TFLite, or is cut short; export or download it again")


def _refuse_lookalike(head: bytes, label: str) -> None:
    if text := mistaken_for(head, _LOOKALIKES):
        raise ModelError(f"{label} cannot be read as a model: it is {text}")
