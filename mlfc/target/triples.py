"""Reads LLVM target triples, which have many spellings for one platform."""

import re

from mlfc.errors import OptionError

_ARCHES = {"amd64": "x86_64", "arm64": "aarch64"}
_ARCHES |= dict.fromkeys(["arm", "armv7a", "armv7l", "armv8l"], "armv7")
# These have POSIX threads whose types fit the thread pool's, and the calling convention that the
# C interface is written for.
_POSIX = (
    "linux|darwin|macosx?|ios|tvos|freebsd|netbsd|openbsd|dragonfly|solaris|illumos|haiku|hurd"
    "|fuchsia|nto|qnx|rtems|vxworks"
)
_SYSTEM = re.compile(rf"({_POSIX}|windows|wasi)[\d.]*")
_SYSTEM_ALIASES = {"mingw32": "windows-gnu", "win32": "windows", "wasip1": "wasi"}
_BARE_METAL = {"none", "elf", "eabi"}

# What follows the architecture in a normalized triple that is served.
_WIDE = (
    rf"[^-]*-({_POSIX})[\d.]*(-(gnu|musl|android|ohos|simulator|macabi|qnx|unknown)[\d.]*)*"
    r"|pc-windows-(gnu|msvc)[\d.]*"
    r"|((none|elf|eabi|unknown|pc|apple|)(-|$))*"
)
_SERVED = {
    "x86_64": _WIDE,
    "aarch64": _WIDE,
    "armv7": "unknown-linux-(gnu|musl)eabihf",
    "wasm32": "unknown-wasi(-threads)?",
}


def arch_of(triple: str) -> str:
    """A triple's architecture under one name, such as `aarch64` for `arm64`."""
    arch = triple.split("-")[0]
    return _ARCHES.get(arch, arch)


def system_of(triple: str) -> str | None:
    """The operating system, less its version; None for bare metal and unfamiliar systems."""
    names = (x[1] for part in triple.split("-")[1:] if (x := _SYSTEM.fullmatch(part)))
    return next(("darwin" if x.startswith("macos") else x for x in names), None)


def pointer_bytes(triple: str) -> int:
    """The size of a pointer, and of C's `size_t`."""
    return 4 if arch_of(triple) in ("armv7", "wasm32") else 8


def is_apple(triple: str) -> bool:
    """Whether its objects are Mach-O."""
    return system_of(triple) in ("darwin", "ios", "tvos")


def is_elf64(triple: str) -> bool:
    """Whether its objects are in the one format that mlfc itself edits and loads."""
    return pointer_bytes(triple) == 8 and not is_apple(triple) and system_of(triple) != "windows"


def is_bare_metal(triple: str) -> bool:
    """Whether a triple says that there is no operating system."""
    return not system_of(triple) and not _BARE_METAL.isdisjoint(triple.split("-"))


def has_threads(triple: str) -> bool:
    """Whether the thread pool runs there."""
    return triple.endswith("-threads") if system_of(triple) == "wasi" else not is_bare_metal(triple)


def struct_return_bytes(triple: str) -> int:
    """The largest struct of pointers that a C function returns in registers."""
    is_narrow = pointer_bytes(triple) == 4
    is_win64 = (arch_of(triple), system_of(triple)) == ("x86_64", "windows")
    return pointer_bytes(triple) * (1 if is_narrow or is_win64 else 2)


def normalize(triple: str) -> str:
    """One spelling for each platform, so that equal targets give equal strings and objects."""
    arch = arch_of(triple)
    parts = [y for x in triple.split("-")[1:] for y in _SYSTEM_ALIASES.get(x, x).split("-")]
    for system, vendor, usual in (("linux", "unknown", "gnu"), ("windows", "pc", "msvc")):
        if system in parts:
            environment = parts[parts.index(system) + 1 :] or [usual]
            return "-".join([arch, vendor, system, *environment])
    if parts and _SYSTEM.fullmatch(parts[0]):
        # LLVM would take the system for a vendor, and write ELF whatever it is.
        parts.insert(0, "unknown")
    return "-".join([arch, *parts])


def check_platform(triple: str) -> None:
    """Refuse a normalized triple unless code for it is known to link, and to be called rightly."""
    arch, _, rest = triple.partition("-")
    if arch not in _SERVED:
        raise OptionError(
            f"the llvm target serves {', '.join(_SERVED)}, and not {arch!r}; use the target 'c' "
            "and that machine's C compiler"
        )
    if not re.fullmatch(_SERVED[arch], rest):
        raise OptionError(
            f"the llvm target does not serve {triple}: it serves 64-bit Linux, Android, macOS, "
            "Windows, the BSDs and bare metal, and also armv7-linux-gnueabihf, wasm32-wasi and "
            "wasm32-wasi-threads; name one of those, or use the target 'c' and that platform's "
            "C compiler"
        )
