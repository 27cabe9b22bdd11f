"""Writes a file whole or not at all, and says why when it cannot."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mlfc.errors import OptionError


def write_remedy(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "free some space, or write to another disk"
    return "choose a folder that you can write to"


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns a failure to write `path` into a user's error."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise OptionError(f"cannot write {path}: {cause}; {write_remedy(error)}") from error


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole.

    Writing in place would also pull the weights from under a process that has the old file mapped.
    """
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    draft = path.with_name(f".mlfc-{secrets.token_hex(6)}.part")
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
