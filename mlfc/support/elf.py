"""Reads the sections, symbols and relocations of a 64-bit, little-endian ELF object."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

MAGIC = b"\x7fELF\x02\x01"
HEADER = struct.Struct("<18sH20sQ12sHH")
"""Its fields are the machine, the place and the length of the table of sections, the section of
their names, and the bytes around those."""
SECTION, SYMBOL, RELOCATION = (struct.Struct(x) for x in ("<IIQQQQIIQQ", "<IBBHQQ", "<QIIq"))

SYMBOLS, STRINGS, RELOCATIONS, ZEROS = 2, 3, 4, 8
"""Kinds of section."""
LOCAL, WEAK = 0, 2
"""Bindings of a symbol."""


class Section(NamedTuple):
    """A section's header, in the order of `SECTION`."""

    name: str
    kind: int
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 1
    entry_size: int = 0


class Symbol(NamedTuple):
    """An entry of the symbol table, in the order of `SYMBOL`."""

    name: str
    info: int
    visibility: int
    section: int
    """0 if the object does not define it."""
    value: int
    size: int

    @property
    def binding(self) -> int:
        return self.info >> 4


class Relocation(NamedTuple):
    """A place in a section that takes a symbol's address, in the order of `RELOCATION`."""

    offset: int
    kind: int
    symbol: int
    addend: int


class ElfObject:
    """One relocatable file. Damage raises `ValueError`, `IndexError` or `struct.error`."""

    def __init__(self, file: bytes) -> None:
        if not file.startswith(MAGIC):
            raise ValueError("an object is not 64-bit ELF")
        self.file = file
        _, self.machine, _, table, _, count, names = HEADER.unpack_from(file)
        rows = list(SECTION.iter_unpack(file[table : table + SECTION.size * count]))
        titles = self.data(Section(*rows[names]))
        self.sections = [Section(_string(titles, at), *rest) for at, *rest in rows]
        (symbols,) = (x for x in self.sections if x.kind == SYMBOLS)
        strings = self.data(self.sections[symbols.link])
        entries = SYMBOL.iter_unpack(self.data(symbols))
        self.symbols = [Symbol(_string(strings, at), *rest) for at, *rest in entries]

    def data(self, section: Section) -> bytes:
        return self.file[section.offset : section.offset + section.size]

    def relocations(self) -> Iterator[tuple[int, Relocation]]:
        """Each with the number of the section that it applies to."""
        for section in (x for x in self.sections if x.kind == RELOCATIONS):
            entries = RELOCATION.iter_unpack(self.data(section))
            yield from ((section.info, Relocation(*entry)) for entry in entries)


def _string(table: bytes, start: int) -> str:
    return table[start : table.index(0, start)].decode()
