"""Reads LLVM target triples, which have many spellings for one platform."""

import re

from mlfc.errors import OptionError

_ARCHES = {"amd64": "x86_64", "arm64": "aarch64"}
# These have POSIX threads whose types fit the thread pool's, and the calling convention and the
# 64-bit pointers that the C interface is written for.
_SYSTEMS = (
    "linux|darwin|macosx?|ios|tvos|freebsd|netbsd|openbsd|dragonfly|solaris|illumos|haiku|hurd"
    "|fuchsia|nto|qnx|rtems|vxworks"
)
_SYSTEM = re.compile(rf"({_SYSTEMS})[\d.]*")
_ENVIRONMENT = re.compile(r"(gnu|musl|android|ohos|simulator|macabi|qnx|unknown)[\d.]*")
_BARE_METAL = {"none", "elf", "eabi"}
_VENDORS = {"", "unknown", "pc", "apple"}


def arch_of(triple: str) -> str:
    """A triple's architecture under one name, such as `aarch64` for `arm64`."""
    arch = triple.split("-")[0]
    return _ARCHES.get(arch, arch)


def system_of(triple: str) -> str | None:
    """The operating system, less its version; None for bare metal and unfamiliar systems."""
    names = (x[1] for part in triple.split("-")[1:] if (x := _SYSTEM.fullmatch(part)))
    return next(("darwin" if x.startswith("macos") else x for x in names), None)


def is_apple(triple: str) -> bool:
    """Whether its objects are Mach-O. Every other system that mlfc serves has ELF."""
    return system_of(triple) in ("darwin", "ios", "tvos")


def is_bare_metal(triple: str) -> bool:
    """Whether a triple says that there is no operating system."""
    return not system_of(triple) and not _BARE_METAL.isdisjoint(triple.split("-"))


def normalize(triple: str) -> str:
    """One spelling for each platform, so that equal targets give equal strings and objects."""
    arch, parts = arch_of(triple), triple.split("-")[1:]
    if "linux" in parts:
        environment = parts[parts.index("linux") + 1 :] or ["gnu"]
        return "-".join([arch, "unknown", "linux", *environment])
    if parts and _SYSTEM.fullmatch(parts[0]):
        # LLVM would take the system for a vendor, and write ELF whatever it is.
        parts.insert(0, "unknown")
    return "-".join([arch, *parts])


def check_platform(triple: str) -> None:
    """Refuse a normalized triple unless code for it is known to link, and to be called rightly."""
    parts = triple.split("-")[1:]
    if system_of(triple):
        served = (
            len(parts) > 1
            and _SYSTEM.fullmatch(parts[1])
            and all(map(_ENVIRONMENT.fullmatch, parts[2:]))
        )
    else:
        served = set(parts) <= _BARE_METAL | _VENDORS
    if not served:
        raise OptionError(
            f"the llvm target does not serve {triple}: its code is for 64-bit pointers on Linux, "
            "Android, macOS, the BSDs or bare metal, and not for Windows, MinGW, Cygwin or UEFI; "
            "use the target 'c' and that platform's C compiler"
        )
