"""Makes objects callable in this process, with no compiler or linker installed."""

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Iterable, Mapping
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

import llvmlite.binding as llvm

from mlfc.errors import ArchiveError
from mlfc.runtime.elf import Image, LinkError
from mlfc.runtime.memory import allocate

_MAP_FIXED, _MFD_CLOEXEC = 0x10, 1


def link(objects: Iterable[bytes], imports: Mapping[str, int], exports: Iterable[str]) -> Any:
    """The addresses of `exports` by name. The code is freed with what is returned.

    Raises `RuntimeError` if the objects do not link.
    """
    if sys.platform == "darwin":
        return _link_mach_o(objects, imports, exports)
    if not hasattr(mmap, "PROT_EXEC"):
        raise ArchiveError(
            "mlfc links an archive's code only on Linux and macOS; export a shared library, and "
            "use that"
        )
    # LLVM's linker would abort the process where it may not make memory executable.
    return _Library(objects, imports, exports)


class _Library(dict[str, int]):
    def __init__(
        self, objects: Iterable[bytes], imports: Mapping[str, int], exports: Iterable[str]
    ) -> None:
        process = ctypes.CDLL(None, use_errno=True)

        def find(name: str) -> int:
            try:
                return ctypes.cast(process[name], c_void_p).value or 0
            except AttributeError:
                raise LinkError(f"nothing defines {name}") from None

        try:
            image = Image(objects)
            self._memory = allocate(image.size)
            base = self._memory.ctypes.data
            addresses = image.write(self._memory.data, base, imports, find)
        except (struct.error, LookupError, ValueError) as error:
            raise LinkError("an object is damaged") from error
        self.update({name: addresses.get(name) or find(name) for name in exports})
        try:
            _make_executable(process, base, self._memory.data[: image.code_size])
        except OSError as error:
            raise ArchiveError(
                f"this process may not make code executable ({error.strerror}); let it call "
                "memfd_create, or compile for the target 'c', which loads as a shared library"
            ) from error


def _make_executable(libc: ctypes.CDLL, address: int, code: memoryview) -> None:
    place = c_void_p(address), c_size_t(len(code)), c_int(mmap.PROT_READ | mmap.PROT_EXEC)
    if libc.mprotect(*place) == 0:
        return
    # Under PR_SET_MDWE or MemoryDenyWriteExecute, what was writable cannot become executable.
    # A new mapping of a file can, as that of a shared library is.
    with open(_checked(libc.memfd_create(b"mlfc", _MFD_CLOEXEC)), "wb") as file:
        file.write(code)
        file.flush()
        libc.mmap.restype = ctypes.c_ssize_t
        _checked(libc.mmap(*place, mmap.MAP_PRIVATE | _MAP_FIXED, file.fileno(), c_int64(0)))


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _link_mach_o(
    objects: Iterable[bytes], imports: Mapping[str, int], exports: Iterable[str]
) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    builder = llvm.JITLibraryBuilder().add_current_process()
    for image in objects:
        builder.add_object_img(image)
    for symbol, place in imports.items():
        builder.import_symbol(symbol, place)
    for symbol in exports:
        builder.export_symbol(symbol)
    jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    library = builder.link(jit, "module")
    library.linker = jit
    return library
