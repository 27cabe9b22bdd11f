"""Writes modules to a Model Library Format archive, and reads them back."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mlfc.errors import ArchiveError, OptionError
from mlfc.mlf.container import Members, member_path, open_members, write_tar
from mlfc.mlf.metadata import Summary, read_modules, summarize, write_metadata
from mlfc.mlf.module import Blob, Module
from mlfc.mlf.names import module_name
from mlfc.support.files import write_remedy

_METADATA = "metadata.json"
_FOLDERS = ("codegen", "executor-config", "parameters", "runtime", "src")


def write_archive(modules: Sequence[Module], path: str | os.PathLike[str]) -> None:
    """Writes the archive whole or not at all. With SOURCE_DATE_EPOCH set, its bytes repeat."""
    with _reporting("write", path):
        _check_names(modules)
        timestamp = export_time()
        members: dict[str, Blob] = {_METADATA: write_metadata(modules, timestamp)}
        for module in modules:
            for name, data in module.files.items():
                first = members.setdefault(member_path(name), data)
                if first is not data and first != data:
                    raise ArchiveError(
                        f"the module {module.name!r} and another differ in {name}, which they "
                        "share; build them for one target, or export them apart"
                    )
        write_tar(members, Path(path), timestamp)


def read_archive(path: str | os.PathLike[str]) -> list[Module]:
    """The modules of a tar file, a gzipped one or an unpacked folder, in the order of their names.

    Their files are read-only views of the mapped archive, aligned to 512 bytes.
    """
    with _reporting("read", path):
        members = open_members(Path(path))
        modules = read_modules(_metadata(members))
        return [_with_files(module, sizes, members) for module, sizes in modules]


def read_summaries(path: str | os.PathLike[str]) -> list[Summary]:
    """What an archive says about its modules, be it mlfc's or TVM's."""
    with _reporting("read", path):
        return summarize(_metadata(open_members(Path(path))))


def archive_files(path: Path) -> list[Path]:
    """The archive, or its members if it is unpacked. That folder may hold other files too."""
    if not os.path.isdir(path):
        return [path]
    return [path / _METADATA, *(x for name in _FOLDERS for x in path.glob(f"{name}/**/*"))]


def _check_names(modules: Sequence[Module]) -> None:
    if not modules:
        raise ArchiveError("there is no module to put in it; give at least one")
    seen: set[str] = set()
    for name in (module_name(module.name) for module in modules):
        if name in seen:
            raise ArchiveError(f"two modules are named {name!r}; build each with a name of its own")
        seen.add(name)


def export_time() -> int:
    """Now, or SOURCE_DATE_EPOCH, in seconds since 1970."""
    text = os.environ.get("SOURCE_DATE_EPOCH")
    if not text:
        return int(time.time())
    if not re.fullmatch(r"[0-9]{1,11}", text):
        raise OptionError(f"SOURCE_DATE_EPOCH is {text!r}; set it to whole seconds since 1970")
    return int(text)


def _metadata(members: Members) -> Blob:
    data = members(_METADATA)
    if data is None:
        raise ArchiveError(
            f"it has no {_METADATA} at its top, so it is not in the Model Library Format; "
            "give an archive that `mlfc compile` wrote"
        )
    return data


def _with_files(module: Module, sizes: Mapping[str, int], members: Members) -> Module:
    files = {}
    for name in (*sizes, *(module.linkage.objects if module.linkage else ())):
        data = members(member_path(name))
        # Text may be edited in an unpacked archive, but code would read past a binary cut short.
        binary = name.endswith((".o", ".params", ".bin", ".cubin"))
        if data is None or (binary and len(data) != sizes.get(name)):
            problem = "is missing" if data is None else "has the wrong size"
            raise ArchiveError(f"its member {name} {problem}; copy or build the archive again")
        files[name] = data
    return replace(module, files=files)


@contextmanager
def _reporting(action: str, path: str | os.PathLike[str]) -> Iterator[None]:
    """Puts the archive's name in front of whatever goes wrong with it."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise ArchiveError(f"cannot {action} {path!r:.60}: give a path, such as 'model.tar'")
    try:
        yield
    except ArchiveError as error:
        raise ArchiveError(f"cannot {action} {os.fspath(path)}: {error}") from error.__cause__
    except OSError as error:
        remedy = "check the path" if action == "read" else write_remedy(error)
        cause = error.strerror or error
        raise ArchiveError(f"cannot {action} {os.fspath(path)}: {cause}; {remedy}") from error
