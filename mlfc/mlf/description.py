"""The JSON by which a shared library describes itself. It is read without loading the library."""

import json
import mmap
import os
import re
import struct
from contextlib import suppress

from mlfc.errors import ArchiveError
from mlfc.mlf.module import Module
from mlfc.mlf.records import decode, encode

FORMAT_VERSION = 1
"""Of the description, and of the functions that `library.c.jinja` adds."""

_START = b'{"mlfc_library": '
# ELF, Mach-O, Windows' PE and WebAssembly.
_MAGIC = re.compile(rb"\x7fELF|\xcf\xfa\xed\xfe|MZ|\0asm")


def write_description(module: Module, digest: str) -> str:
    """One line of ASCII. `digest` tells this build from any other."""
    return json.dumps({"mlfc_library": FORMAT_VERSION, "digest": digest, **encode(module)})


def is_shared_library(path: object) -> bool:
    """Whether it is the path of one, whoever made that."""
    if isinstance(path, str | os.PathLike):
        with suppress(OSError, ValueError):
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    return bool(_MAGIC.match(file.read(4)))
    return False


def read_description(path: str | os.PathLike[str]) -> tuple[Module, bytes]:
    """The library's module, which has no files, and the text that describes it."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if (start := data.find(_START)) < 0 or _is_cut_short(data):
                raise ArchiveError(
                    f"cannot read {path}: it is a library that mlfc did not write, or is cut "
                    "short; give one that `mlfc compile` wrote"
                )
            text = data[start : data.find(b"\0", start)]
        document = json.loads(text)
        if document["mlfc_library"] > FORMAT_VERSION:
            raise ArchiveError(f"cannot read {path}: a newer mlfc wrote it; upgrade mlfc")
        return decode(Module, document, "the description"), text
    except OSError as error:
        raise ArchiveError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (TypeError, ValueError, struct.error) as error:
        raise ArchiveError(f"cannot read {path}: it is damaged; copy or build it again") from error


def _is_cut_short(data: mmap.mmap) -> bool:
    """Linux would load it, and then kill the process. An ELF file ends with its sections' table."""
    if data[:5] != b"\x7fELF\x02":
        return False
    table, size, count = struct.unpack_from("<Q10xHH", data, 40)
    return bool(table + size * count > len(data))
