"""Writes a file whole or not at all, and says what is wrong with one that cannot be used."""

import errno
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mlfc.errors import OptionError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
HEAD_BYTES = 1024
_FAILED_DOWNLOADS = {
    rb"\Z": "empty; make or download it again",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<|\xff\xfe<": "a web page; download the raw file that the page shows",
}


def mistaken_for(head: bytes, lookalikes: Mapping[bytes, str] | None = None) -> str | None:
    """What a file of the wrong kind is, by its first bytes, and what to do about it."""
    kinds = {**_FAILED_DOWNLOADS, **(lookalikes or {})}
    return next((kinds[x] for x in kinds if re.match(x, head, re.DOTALL)), None)


def write_remedy(error: OSError) -> str:
    if error.errno in NO_ROOM:
        return "free some space, or write to another disk"
    return "name a folder that you can write to"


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
