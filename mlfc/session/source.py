"""Keeps hold of a session's model, which is compiled long after the session was given it."""

import os
import weakref
from pathlib import Path

from mlfc.errors import ModelError, OptionError


class HeldModel:
    """A model as it was when it was given. A program may then delete its file, as a temporary's."""

    def __init__(self, source: object) -> None:
        self.path: Path | None = None
        self.name = "the model"
        self._data: bytes | None = None
        if isinstance(source, bytes | bytearray | memoryview):
            self._data = bytes(source)
            return
        if not isinstance(source, str | os.PathLike):
            raise OptionError(f"the model is a {type(source).__name__}; give a path or bytes")
        self.path = Path(source).absolute()
        self.name = self.path.name
        try:
            self._file = self.path.open("rb")
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ModelError(f"cannot read {source}: {cause}; check the path") from error
        weakref.finalize(self, self._file.close)
        self._stamp = _stamp(self._file.fileno())
        if not self._file.seekable():
            self._data = self._file.read()

    def source(self) -> Path | bytes:
        """What to compile. Only a path leads to external data, so that is preferred."""
        if self._data is None and self.path:
            if _stamp(self.path) == self._stamp:
                return self.path
            if _stamp(self._file.fileno()) != self._stamp:
                raise ModelError(
                    f"{self.path} was written over after the session was made from it; make a new "
                    "session, or give this one the file's bytes"
                )
            self._file.seek(0)
            self._data = self._file.read()
        return self._data or b""


def _stamp(file: Path | int) -> object:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
