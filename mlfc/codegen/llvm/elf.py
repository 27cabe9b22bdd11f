"""Lengthens a section of an ELF object. LLVM takes a second to write 150 MB, even of zeros."""

import struct

import numpy as np

from mlfc.tir.dtype import Array
from mlfc.tir.indexing import round_up

_SYMBOL_TABLE = 2
_SECTION = np.dtype(
    {"names": ["type", "offset", "size"], "formats": ["<u4", "<u8", "<u8"],
     "offsets": [4, 24, 32], "itemsize": 64}
)  # fmt: skip
_SYMBOL = np.dtype(
    {"names": ["section", "size"], "formats": ["<u2", "<u8"], "offsets": [6, 16], "itemsize": 24}
)


def with_longer_section(file: bytes, offset: int, size: int, alignment: int) -> tuple[Array, int]:
    """Move the section at `offset`, which is one symbol, to the end of the file, as `size` zeros.

    Returns the new file, and where the section now starts.
    """
    start = round_up(len(file), alignment)
    data = np.zeros(start + size, np.uint8)
    data[: len(file)] = np.frombuffer(file, np.uint8)
    table, count = struct.unpack_from("<40xQ12xH", file)
    sections = np.frombuffer(data, _SECTION, count, table)
    (number,) = np.flatnonzero((sections["offset"] == offset) & (sections["size"] > 0))
    sections["offset"][number], sections["size"][number] = start, size
    ((_, at, length),) = sections[sections["type"] == _SYMBOL_TABLE].tolist()
    symbols = np.frombuffer(data, _SYMBOL, length // _SYMBOL.itemsize, at)
    symbols["size"][symbols["section"] == number] = size
    return data, start
