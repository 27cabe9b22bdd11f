"""Links ELF objects for x86-64 or AArch64 into an image of memory."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from mmap import PAGESIZE
from typing import NamedTuple

from mlfc.support.elf import LOCAL, WEAK, ZEROS, ElfObject, Symbol

_X86_64, _AARCH64 = 62, 183
_WRITABLE, _ALLOCATED = 1, 2

# A symbol's stub jumps to the address that is stored after it, which is also the symbol's entry in
# the global offset table: `jmp *2(%rip)`, and `ldr x16, .+8; br x16`.
_STUBS = {_X86_64: bytes.fromhex("ff2502000000cccc"), _AARCH64: bytes.fromhex("5000005800021fd6")}
_STUB_BYTES, _ENTRY = 16, 8


class LinkError(RuntimeError):
    """The objects are damaged, or need a symbol that nothing defines."""


class _Object(ElfObject):
    def __init__(self, file: bytes) -> None:
        super().__init__(file)
        self.places: dict[int, int] = {}
        """Where each section that a run needs lies in the image."""

    def placed_relocations(self) -> Iterator[tuple[int, int, Symbol, int]]:
        """The place in the image, the type, the symbol and the addend of each."""
        for section, (at, kind, symbol, addend) in self.relocations():
            if section in self.places:
                yield self.places[section] + at, kind, self.symbols[symbol], addend


class Image:
    """The sections of some objects, laid out in one block of memory.

    The stubs, the code and the constants fill `code_size` bytes. The variables follow.
    """

    def __init__(self, files: Iterable[bytes]) -> None:
        self._objects = [_Object(file) for file in files]
        names = (x.name for file in self._objects for x in file.symbols if x.binding != LOCAL)
        self._stubs = {name: n * _STUB_BYTES for n, name in enumerate(dict.fromkeys(names))}
        self.code_size = self._lay_out(len(self._stubs) * _STUB_BYTES, _ALLOCATED)
        self.size = self._lay_out(self.code_size, _ALLOCATED | _WRITABLE)

    def _lay_out(self, end: int, flags: int) -> int:
        for file in self._objects:
            for number, section in enumerate(file.sections):
                if section.flags & (_ALLOCATED | _WRITABLE) == flags:
                    file.places[number] = end + -end % max(section.alignment, 1)
                    end = file.places[number] + section.size
        return end + -end % PAGESIZE

    def write(
        self, memory: memoryview, base: int, imports: Mapping[str, int], find: Callable[[str], int]
    ) -> dict[str, int]:
        """Fill the zeros that will lie at `base`, and give the address of each global symbol.

        `imports` take the place of the objects' own definitions, and `find` supplies the rest.
        """
        defined = [
            (x, base + file.places[x.section] + x.value)
            for file in self._objects
            for x in file.symbols
            if x.binding != LOCAL and x.section
        ]
        defined.sort(key=lambda pair: pair[0].binding != WEAK)
        addresses = {symbol.name: address for symbol, address in defined} | dict(imports)
        (machine,) = {file.machine for file in self._objects}
        for name, stub in self._stubs.items():
            addresses[name] = addresses.get(name) or find(name)
            struct.pack_into("<8sQ", memory, stub, _STUBS[machine], addresses[name])

        relocate = _relocate_x86_64 if machine == _X86_64 else _relocate_aarch64
        for file in self._objects:
            for number, place in file.places.items():
                if (section := file.sections[number]).kind != ZEROS:
                    memory[place : place + section.size] = file.data(section)
            for place, kind, symbol, addend in file.placed_relocations():
                if symbol.binding == LOCAL:
                    target = base + file.places[symbol.section] + symbol.value + addend
                    reach = _Reach(target, target, None)
                else:
                    target = addresses[symbol.name] + addend
                    stub = base + self._stubs[symbol.name] + addend
                    reach = _Reach(target, stub, stub + _ENTRY)
                relocate(memory[place:], base + place, kind, reach)
        return addresses


class _Reach(NamedTuple):
    """The ways to a symbol, each with the addend. Only `address` may lie outside the image."""

    address: int
    call: int
    entry: int | None


def _relocate_x86_64(field: memoryview, here: int, kind: int, to: _Reach) -> None:
    match kind:
        case 1:  # R_X86_64_64
            struct.pack_into("<Q", field, 0, to.address)
        case 2:  # PC32
            struct.pack_into("<i", field, 0, to.address - here)
        case 4:  # PLT32
            struct.pack_into("<i", field, 0, to.call - here)
        case 9 | 41 | 42 if to.entry:  # GOTPCREL, GOTPCRELX, REX_GOTPCRELX
            struct.pack_into("<i", field, 0, to.entry - here)
        case _:
            raise LinkError(f"an object has a relocation of type {kind}")


_LOW_12_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
"""ADD_ABS_LO12_NC, then LDST8 to LDST128, whose offsets count in units of the access."""


def _relocate_aarch64(field: memoryview, here: int, kind: int, to: _Reach) -> None:
    def insert(bits: int) -> None:
        struct.pack_into("<I", field, 0, struct.unpack_from("<I", field)[0] | bits)

    def page_of(address: int) -> int:
        pages = _signed((address >> 12) - (here >> 12), 21)
        return (pages & 3) << 29 | (pages >> 2) << 5

    match kind:
        case 257:  # R_AARCH64_ABS64
            struct.pack_into("<Q", field, 0, to.address)
        case 261:  # PREL32
            struct.pack_into("<i", field, 0, to.address - here)
        case 275:  # ADR_PREL_PG_HI21
            insert(page_of(to.address))
        case 282 | 283:  # JUMP26, CALL26
            insert(_signed((to.call - here) >> 2, 26))
        case 311 if to.entry:  # ADR_GOT_PAGE
            insert(page_of(to.entry))
        case 312 if to.entry:  # LD64_GOT_LO12_NC
            insert((to.entry & 0xFFF) >> 3 << 10)
        case _ if kind in _LOW_12_SHIFTS:
            insert((to.address & 0xFFF) >> _LOW_12_SHIFTS[kind] << 10)
        case _:
            raise LinkError(f"an object has a relocation of type {kind}")


def _signed(value: int, bits: int) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise LinkError("a symbol is too far from an instruction that uses it")
    return value % (1 << bits)
