"""Loads a shared library that mlfc wrote. A wheel ships this file, and all that it imports."""

import _ctypes
import ctypes
import os
import shutil
import struct
import sys
import tempfile
from ctypes import c_char_p, c_int32
from pathlib import Path

from mlfc.errors import ArchiveError
from mlfc.mlf.description import read_description
from mlfc.mlf.names import symbol_prefix
from mlfc.runtime.aot import AotExecutor, pointer_count
from mlfc.runtime.model import Model
from mlfc.support.affinity import room_for_threads
from mlfc.support.cores import thread_count

_threads: dict[int, int] = {}
"""For each library's handle, the size of its pool, which every model of that file shares."""


def load_library(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """The library's model, with a workspace and a state of its own."""
    code = SharedCode(Path(path), thread_count(threads))
    return Model(code.module, AotExecutor(code.module, code.invoke, code.prepare))


class SharedCode:
    """A shared library in this process. It is unloaded with its last model."""

    _handle = 0

    def __init__(self, path: Path, threads: int) -> None:
        self.module, description = read_description(path)
        self._prefix, self._threads = symbol_prefix(self.module.name), threads
        if not self._open(path, path, description):
            # The system knows a library by its path, and still has the file that was there before.
            with tempfile.TemporaryDirectory(prefix="mlfc-", ignore_cleanup_errors=True) as folder:
                if not self._open(Path(shutil.copy(path, folder)), path, description):
                    raise ArchiveError(f"{path} changed while it was being loaded; load it again")
        if problem := self._text("error"):
            raise ArchiveError(problem.decode())
        _threads.pop(self._handle, None)
        self._pack = struct.Struct(f"{pointer_count(self.module)}P").pack
        # A function of a CDLL releases the interpreter's lock while it runs.
        self._invoke = self._library[f"{self._prefix}_invoke"]
        self._invoke.argtypes, self._invoke.restype = [c_char_p], c_int32

    def _open(self, file: Path, path: Path, description: bytes) -> bool:
        self._close()
        try:
            self._library = ctypes.CDLL(os.path.abspath(file))
        except OSError as error:
            system = self.module.linkage.triple if self.module.linkage else "another machine"
            raise ArchiveError(
                f"cannot load {path}: {error}. It was built for {system}; run it there, or compile "
                "it again here"
            ) from error
        self._handle = self._library._handle
        is_ours = hasattr(self._library, f"{self._prefix}_describe")
        return is_ours and self._text("describe") == description

    def _text(self, name: str) -> bytes:
        function = self._library[f"{self._prefix}_{name}"]
        function.restype = c_char_p
        return bytes(function())

    def _close(self) -> None:
        # On Windows a library cannot stop its threads as it is unloaded.
        if self._handle and sys.platform != "win32":
            _ctypes.dlclose(self._handle)
        self._handle = 0

    def __del__(self) -> None:
        if sys and not sys.is_finalizing():
            self._close()

    def prepare(self) -> None:
        """Give the library this model's number of threads."""
        if _threads.get(self._handle) != self._threads:
            _threads[self._handle] = self._threads
            with room_for_threads(self._threads):
                self._library[f"{self._prefix}_set_threads"](self._threads)

    def invoke(self, *pointers: int) -> int:
        return int(self._invoke(self._pack(*pointers)))
