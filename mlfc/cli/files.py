"""Reads and writes the files that commands take and make besides models and archives."""

import json
import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from mlfc.arrays import UNNAMED, Arrays
from mlfc.errors import InputError, OptionError
from mlfc.files import HEAD_BYTES, mistaken_for, replacing, writing

_DAMAGE = (
    *(EOFError, MemoryError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(tokenize.TokenError, zipfile.error, zlib.error),
)


def check_destination(path: Path, *sources: Path | None) -> None:
    """Refuses a path that cannot or should not be written, before any time is spent."""
    if not os.path.isdir(path.parent):
        raise OptionError(f"cannot write {path}: there is no folder {path.parent}; create it")
    if os.path.isdir(path):
        raise OptionError(f"cannot write {path}: it is a folder; name a file")
    if any(source and os.path.realpath(source) == os.path.realpath(path) for source in sources):
        raise OptionError(f"cannot write {path}: this command reads it; name another file")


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
