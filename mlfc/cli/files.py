"""Reads and writes the files that commands take and make besides models and archives."""

import json
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from mlfc.errors import InputError, OptionError
from mlfc.frontend import read_model
from mlfc.support.arrays import UNNAMED, Arrays
from mlfc.support.files import HEAD_BYTES, mistaken_for, refuse_overwriting, replacing, writing

_DAMAGE = (
    *(EOFError, MemoryError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(tokenize.TokenError, zipfile.error, zlib.error),
)


def check_destinations(paths: Iterable[Path | None], *sources: Path | None) -> None:
    """Refuses a path that cannot or should not be written, before any time is spent."""
    taken = set()
    for path in filter(None, paths):
        if not os.path.isdir(path.parent):
            raise OptionError(f"cannot write {path}: there is no folder {path.parent}; create it")
        if os.path.isdir(path):
            raise OptionError(f"cannot write {path}: it is a folder; name a file")
        refuse_overwriting(path, filter(None, sources), "this command")
        if (real := os.path.realpath(path)) in taken:
            raise OptionError(f"cannot write {path}: another result goes there; name another file")
        taken.add(real)


def model_files(path: Path) -> Iterable[Path]:
    """The model and its external data. A pipe can be read only once, and has no data beside it."""
    return read_model(path).sources if os.path.isfile(path) else [path]


def read_arrays(path: Path) -> Arrays:
    """The arrays of an `.npz`, `.npy` or `.json` file, by name."""
    try:
        with path.open("rb") as file:
            head = file.peek()[:HEAD_BYTES]
            if text := mistaken_for(head):
                raise InputError(f"{path} holds no arrays: it is {text}")
            if path.suffix.lower() == ".json":
                return _from_json(json.loads(file.read()))
            if head.startswith(np.lib.format.MAGIC_PREFIX):
                return {UNNAMED: _read_array(file)}
            with zipfile.ZipFile(file) as members:
                names = filter(_is_array, members.namelist())
                return {x.removesuffix(".npy"): _read_array(members.open(x)) for x in names}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not an .npz, .npy or .json file of plain arrays ({error}); write it with "
            "numpy.savez(path, name=array)"
        ) from error


def _is_array(member: str) -> bool:
    """Zipping by hand adds folders, and on macOS files of its own."""
    litter = member.startswith("__MACOSX/") or PurePosixPath(member).name == ".DS_Store"
    return not (litter or member.endswith("/"))


def _read_array(file: IO[bytes]) -> NDArray[Any]:
    return np.lib.format.read_array(file, allow_pickle=False)


def _from_json(document: object) -> Arrays:
    lists = document if isinstance(document, dict) else {UNNAMED: document}
    return {name: np.array(value) for name, value in lists.items()}


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Writes an `.npz` file. `numpy.savez` would alter the path, and trip on the name `file`."""
    with writing(path), replacing(path) as draft, zipfile.ZipFile(draft, "w") as file:
        for name, array in arrays.items():
            with file.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
