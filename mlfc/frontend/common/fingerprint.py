"""Tells whether a model is one that was compiled before, without parsing it."""

import hashlib
import io
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mlfc.frontend.common.folder import DataFolder

custom_domains: set[str] = set()
"""Those in which the user has defined operators. No hash covers what a Python function does."""

_MAX_BYTES = 1 << 31


class Fingerprint:
    """The hashes of a model and of its external data."""

    def __init__(self, source: object) -> None:
        self._folder: DataFolder | None = None
        self._stamps: dict[Path, object] = {}
        self.digest: str | None = None
        """That of the model's own bytes. None if they cannot be had."""
        self.decides_code = False
        # The reader says what is wrong with a source that is of no use.
        with suppress(Exception):
            if file := self._open(source):
                with file:
                    data = file.read() if custom_domains else b""
                    file.seek(0)
                    self.digest = hashlib.file_digest(file, "sha256").hexdigest()
                    self.decides_code = not any(x.encode() in data for x in custom_domains)

    def data_digests(self, locations: Iterable[str]) -> dict[str, str | None]:
        """For each file of external data its hash, or None if the model cannot read it."""
        digests: dict[str, str | None] = dict.fromkeys(sorted(locations))
        for location in digests:
            with suppress(OSError):
                path = self._folder and self._folder.find(location)
                if path and path.is_file():
                    with self._watched(path).open("rb") as file:
                        digests[location] = hashlib.file_digest(file, "sha256").hexdigest()
        return digests

    def files(self, locations: Iterable[str]) -> frozenset[Path]:
        """The real paths of the model and of that data."""
        return self._folder.files(locations) if self._folder else frozenset()

    def is_current(self) -> bool:
        """Whether no file has changed since it was hashed."""
        with suppress(OSError):
            return all(_stamp(path) == stamp for path, stamp in self._stamps.items())
        return False

    def _open(self, source: object) -> io.BufferedIOBase | None:
        if isinstance(source, bytes | bytearray | memoryview):
            return io.BytesIO(source)
        if isinstance(source, str | os.PathLike):
            # A pipe can be read only once.
            if not (path := Path(source)).is_file() or path.stat().st_size > _MAX_BYTES:
                return None
            self._folder = DataFolder(path)
            return self._watched(path).open("rb")
        serialize = getattr(source, "SerializeToString", None)
        return io.BytesIO(serialize(deterministic=True)) if serialize else None

    def _watched(self, path: Path) -> Path:
        self._stamps.setdefault(path, _stamp(path))
        return path


def _stamp(path: Path) -> object:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
