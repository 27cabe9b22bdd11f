"""A compiled model, and writing it to an archive."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from mlfc.errors import OptionError
from mlfc.mlf import Module, write_archive
from mlfc.support.files import refuse_overwriting


@dataclass(frozen=True)
class Library:
    """What `mlfc.build` returns. `module` describes its inputs, outputs and memory."""

    module: Module
    _sources: frozenset[Path] = field(default=frozenset(), repr=False, compare=False)
    """The files that it was built from."""

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a Model Library Format archive."""
        export([self], path)


def export(libraries: Iterable[Library], path: str | os.PathLike[str]) -> None:
    """Write several libraries, each built with a name of its own, to one archive."""
    given = list(libraries) if isinstance(libraries, Iterable) else [libraries]
    if not all(isinstance(library, Library) for library in given):
        raise OptionError("export takes a list of the libraries that mlfc.build returned")
    refuse_overwriting(path, (x for library in given for x in library._sources))
    write_archive([library.module for library in given], path)
