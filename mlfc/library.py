"""A compiled model, and writing it to an archive, a shared library or a wheel."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from mlfc.errors import OptionError
from mlfc.mlf import Module, write_archive
from mlfc.shipping.shared import header_path, is_library_name, write_shared_library
from mlfc.shipping.wheel import write_wheel
from mlfc.support.files import refuse_overwriting


@dataclass(frozen=True)
class Library:
    """What `mlfc.build` returns. `module` describes its inputs, outputs and memory."""

    module: Module
    _sources: frozenset[Path] = field(default=frozenset(), repr=False, compare=False)
    """The files that it was built from."""

    def export(self, path: str | os.PathLike[str], *, format: str | None = None) -> None:
        """Write a Model Library Format archive, or a shared library with its header beside it.

        `format` is "mlf" or "so". Without it, `.so`, `.dylib`, `.dll` and `.wasm` give a library.
        """
        export([self], path, format=format)

    def export_wheel(
        self, folder: str | os.PathLike[str], *, package: str, version: str = "0.1.0"
    ) -> Path:
        """Write a wheel that needs only NumPy into the folder, and return the file's path."""
        return write_wheel(self.module, folder, package, version)


def export(
    libraries: Iterable[Library], path: str | os.PathLike[str], *, format: str | None = None
) -> None:
    """Write several libraries, each built with a name of its own, to one archive."""
    given = list(libraries) if isinstance(libraries, Iterable) else [libraries]
    if not all(isinstance(library, Library) for library in given):
        raise OptionError("export takes a list of the libraries that mlfc.build returned")
    if format not in (None, "mlf", "so"):
        raise OptionError(f"format is {format!r}; choose 'mlf' or 'so', or call export_wheel")
    sources = [x for library in given for x in library._sources]
    refuse_overwriting(path, sources)
    if format == "mlf" or not (format or is_library_name(path)):
        write_archive([library.module for library in given], path)
    elif len(given) == 1:
        refuse_overwriting(header_path(path), sources)
        write_shared_library(given[0].module, path)
    else:
        raise OptionError("a shared library holds one model; export each to a file of its own")
