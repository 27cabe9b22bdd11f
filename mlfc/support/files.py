"""Writes a file whole or not at all, and says what is wrong with one that cannot be used."""

import errno
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from mlfc.errors import OptionError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The error numbers of a full disk, a spent quota and a limit on a file's size."""
HEAD_BYTES = 1024
"""How much of a file's start is read to tell what kind of file it is."""
_ACL = "system.posix_acl_access"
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
    """Advice, for a message, on a write that failed."""
    if error.errno in NO_ROOM:
        return "free some space, or write to another disk"
    return "name a file and a folder that you can write to"


def refuse_overwriting(
    path: str | os.PathLike[str], sources: Iterable[Path], reader: str = "mlfc"
) -> None:
    """Refuses to write a file that the result is made from, under any of its names."""
    for source in sources:
        # The writer itself reports a path that is of no use.
        with suppress(OSError, TypeError, ValueError):
            if os.path.realpath(path) == os.path.realpath(source) or os.path.samefile(path, source):
                raise OptionError(
                    f"cannot write {path}: {reader} reads it, as {source}; name another file"
                )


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
    existed = path.exists()
    if existed and not path.is_file():
        raise OSError("it is not a regular file")
    # Renaming asks only the folder for permission.
    if existed and not os.access(path, os.W_OK):
        raise OSError("it is read-only")
    draft = path.with_name(f".mlfc-{secrets.token_hex(6)}.part")
    try:
        # Whoever opens the draft can read on after its mode changes, so it starts out private.
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if existed else 0o666)) as file:
            if existed and hasattr(os, "fchown"):  # On Windows the folder decides access.
                _copy_access(path, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _copy_access(old: Path, draft: int) -> None:
    """What the user or the file system cannot carry over gives nobody more access."""
    status = old.stat()
    mode, acl = status.st_mode & 0o777, _acl(old)
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.fchown(draft, owner, group)
    if os.fstat(draft).st_gid != status.st_gid:
        common = 0 if acl else mode & mode >> 3 & 0o7
        mode, acl = mode & 0o700 | common << 3 | common, None
    with suppress(OSError):
        if acl:
            os.setxattr(draft, _ACL, acl)
        elif _acl(draft):
            os.removexattr(draft, _ACL)  # It came from the folder's default.
        os.fchmod(draft, mode)


def _acl(file: Path | int) -> bytes | None:
    try:
        return os.getxattr(file, _ACL)
    except (AttributeError, OSError):  # Only Linux has the call.
        return None


def _sync_folder(folder: Path) -> None:
    """Makes a rename last. Not every folder allows it, and the file is whole either way."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
