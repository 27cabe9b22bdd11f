"""Reads models into the graph IR, with a folder for each file format.

A reader is imported when it is first needed, since `onnx` takes over a second to import.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from mlfc.frontend.common.binding import Binding
from mlfc.support.forking import fork_waits

if TYPE_CHECKING:
    from mlfc.frontend.onnx.reader import ModelFile, ModelSource
    from mlfc.frontend.tflite.model import LiteFile
    from mlfc.relay_ir.graph import Graph
    from mlfc.target import Cores

AnyModel: TypeAlias = "ModelSource | LiteFile"
"""A path, the bytes of a file, an `onnx.ModelProto`, or what `read_model` gave."""

__all__ = ["AnyModel", "Binding", "import_model", "read_model"]


def read_model(source: AnyModel) -> ModelFile | LiteFile:
    """The parsed model, with the files that it lies in. Its content tells its format."""
    with fork_waits():
        from mlfc.frontend.tflite.model import LiteFile
    if isinstance(source, LiteFile):
        return source
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    data = bytes(source) if isinstance(source, bytes | bytearray | memoryview) else None
    if path:
        data = _contents(path)
    if data and _is_tflite(data):
        with fork_waits():
            from mlfc.frontend.tflite.reader import read_tflite
        return read_tflite(data, path)
    with fork_waits():
        from mlfc.frontend.onnx.reader import read_onnx
    return read_onnx(source, piped=data)


def _is_tflite(head: bytes) -> bool:
    return head[4:8] == b"TFL3"


def _contents(path: Path) -> bytes | None:
    """Those of a TFLite file, or of a pipe, which can be read only once."""
    # ONNX's reader says what is wrong with a path that is of no use.
    with suppress(OSError, ValueError), path.open("rb") as file:
        if not path.is_file() or _is_tflite(file.peek()):
            return file.read()
    return None


def import_model(
    source: AnyModel,
    binding: Binding | None = None,
    *,
    for_gpu: bool = False,
    cores: Cores | None = None,
    rounding: str | None = None,
) -> Graph:
    """The model's graph, with the types that the model gives its tensors."""
    file, binding = read_model(source), binding or Binding()
    with fork_waits():
        from mlfc.frontend.tflite.model import LiteFile
    if isinstance(file, LiteFile):
        with fork_waits():
            from mlfc.frontend.tflite.importer import import_tflite
        exact = rounding in (None, file.rounding)
        return import_tflite(file, binding, for_gpu=for_gpu, exact=exact)
    with fork_waits():
        from mlfc.frontend.onnx.importer import import_onnx
    return import_onnx(file, binding, for_gpu=for_gpu, cores=cores)
