"""Reads what a TFLite file says about itself, such as the labels that are packed with it."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mlfc.errors import ModelError
from mlfc.frontend.tflite.flatbuffer import MISREAD, Flatbuffer

_MAX_BYTES = 4 << 20
_BAD_ZIP = (EOFError, OSError, RuntimeError, ValueError, zipfile.error, zlib.error)


def annotations_of(file: Flatbuffer, model: Any) -> dict[str, str]:
    """Those that are text, by name. The model runs without them, so damaged ones are left out."""
    found = {}
    for name, data in _entries(file, model):
        with suppress(UnicodeDecodeError):
            if (text := data.rstrip(b"\0").decode()) and "\0" not in text:
                found[name] = text
    return found


def _entries(file: Flatbuffer, model: Any) -> Iterator[tuple[str, bytes]]:
    with suppress(ModelError, *MISREAD):
        yield "description", model.Description() or b""
        buffers = list(file.tables(model, "Buffers"))
        for entry in file.tables(model, "Metadata"):
            name = (entry.Name() or b"").decode(errors="replace")
            yield name, file.vector(buffers[entry.Buffer()], "Data").tobytes()
    # TFLite's metadata writer appends the associated files as a zip archive.
    with suppress(*_BAD_ZIP), zipfile.ZipFile(io.BytesIO(file)) as packed:
        room = _MAX_BYTES
        for member in packed.infolist():
            if member.file_size <= room:
                room -= member.file_size
                yield member.filename, packed.read(member)
