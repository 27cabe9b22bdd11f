"""A compiled model, and writing it to an archive."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from mlfc.errors import OptionError
from mlfc.mlf import Module, write_archive


@dataclass(frozen=True)
class Library:
    """What `mlfc.build` returns. `module` describes its inputs, outputs and memory."""

    module: Module

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a Model Library Format archive."""
        export([self], path)


def export(libraries: Iterable[Library], path: str | os.PathLike[str]) -> None:
    """Write several libraries, each built with a name of its own, to one archive."""
    given = list(libraries) if isinstance(libraries, Iterable) else [libraries]
    if not all(isinstance(library, Library) for library in given):
        raise OptionError("export takes a list of the libraries that mlfc.build returned")
    write_archive([library.module for library in given], path)
