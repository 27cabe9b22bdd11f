"""Reads and writes the files that commands take and make besides models and archives."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlfc.errors import InputError, OptionError

Arrays = dict[str, NDArray[Any]]


def check_destination(path: Path, *sources: Path | None) -> None:
    """Refuses a path that cannot or should not be written, before any time is spent."""
    if not os.path.isdir(path.parent):
        raise OptionError(f"cannot write {path}: there is no folder {path.parent}; create it")
    if os.path.isdir(path):
        raise OptionError(f"cannot write {path}: it is a folder; name a file")
    if any(source and os.path.realpath(source) == os.path.realpath(path) for source in sources):
        raise OptionError(f"cannot write {path}: this command reads it; name another file")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into a user's error."""
    try:
        yield
    except OSError as error:
        raise OptionError(
            f"cannot write {path}: {error.strerror}; choose a folder that you can write to"
        ) from error


def read_arrays(path: Path) -> Arrays:
    """The arrays of an `.npz` file, by name."""
    try:
        with zipfile.ZipFile(path) as file:
            return {name.removesuffix(".npy"): _read_array(file, name) for name in file.namelist()}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (EOFError, MemoryError, RuntimeError, ValueError, zipfile.error, zlib.error) as error:
        raise InputError(
            f"{path} is not an .npz file of plain arrays ({error}); write it with "
            "numpy.savez(path, name=array)"
        ) from error


def _read_array(file: zipfile.ZipFile, name: str) -> NDArray[Any]:
    with file.open(name) as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Writes an `.npz` file. `numpy.savez` would alter the path, and trip on the name `file`."""
    with writing(path), zipfile.ZipFile(path, "w") as file:
        for name, array in arrays.items():
            with file.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
