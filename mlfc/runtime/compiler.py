"""Compiles the source of a `c` module with the host's compiler, and loads the result."""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from mlfc.errors import ArchiveError
from mlfc.mlf import AFTER_CALL, Module

_FLAGS = ["-std=c99", "-O2", "-shared", "-fPIC", "-Icodegen/host/include", "-Iruntime/include"]
_SOURCES = ("codegen/host/src/", "runtime/src/mlfc_error.c")


class CompiledCode:
    """The functions of a `c` module, built into a shared library and loaded."""

    def __init__(
        self, module: Module, symbols: Sequence[str] = (), after_call: int | None = None
    ) -> None:
        hook = [f"-D{AFTER_CALL}=((int32_t (*)(int64_t)){after_call}ull)"] if after_call else []
        sources = [name for name in module.files if name.startswith(_SOURCES)]
        with tempfile.TemporaryDirectory(prefix="mlfc-") as folder:
            for name, data in module.files.items():
                if PurePosixPath(name).suffix in (".c", ".h"):
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, name).write_bytes(data)
            command = [*find_compiler(), *_FLAGS, *hook, *sources, "-o", "module.so", "-lm"]
            done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
            if done.returncode:
                raise ArchiveError(
                    f"{command[0]} cannot compile the module {module.name!r}; set CC to a C99 "
                    f"compiler for this machine\n{done.stderr.decode(errors='replace')[:2000]}"
                )
            try:
                self._library = ctypes.CDLL(str(Path(folder, "module.so")))
            except OSError as error:
                raise ArchiveError(
                    f"cannot load the compiled module {module.name!r}: {error}; set CC to a "
                    "compiler for this machine, and TMPDIR to a folder that allows executing"
                ) from error
        if missing := [symbol for symbol in symbols if not hasattr(self._library, symbol)]:
            raise ArchiveError(
                f"the code of {module.name!r} lacks {missing[0]}; build the archive again"
            )

    def __getitem__(self, symbol: str) -> int:
        return ctypes.cast(self._library[symbol], ctypes.c_void_p).value or 0

    def last_error(self) -> bytes:
        """Why a packed function last refused its arguments."""
        return bytes(ctypes.CFUNCTYPE(ctypes.c_char_p)(self["TVMGetLastError"])())

    def prepare(self) -> None:
        """C runs on the calling thread alone, so there are no workers to start."""


def find_compiler() -> list[str]:
    """The command of the host's C compiler: `$CC`, or else the first usual name on the path."""
    named = shlex.split(os.environ.get("CC", ""))
    for command in [named] if named else (["cc"], ["gcc"], ["clang"]):
        if shutil.which(command[0]):
            return command
    raise ArchiveError(
        f"running a `c` archive needs a C compiler, and {named[0] if named else 'cc'} was not "
        "found; install gcc or clang, set CC, or compile for the target 'llvm', which needs none"
    )
