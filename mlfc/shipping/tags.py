"""Finds a wheel's platform tag from what its library needs of the system."""

import re
import struct

from mlfc.errors import OptionError
from mlfc.target.triples import arch_of, system_of

_OLDEST_GLIBC = 17
_RELR_GLIBC = 36
_BUILD_VERSION, _VERSION_MIN = 0x32, 0x24


def platform_tag(triple: str, image: bytes) -> str:
    """The tag of the oldest systems that load the library."""
    arch = {"armv7": "armv7l"}.get(arch_of(triple), arch_of(triple))
    match system_of(triple):
        case "linux" if "-musl" in triple:
            return f"musllinux_1_2_{arch}"
        case "linux" if "-gnu" in triple:
            needed = [int(x) for x in re.findall(rb"\0GLIBC_2\.(\d+)[.\d]*(?=\0)", image)]
            needed += [_RELR_GLIBC] * (b"\0GLIBC_ABI_DT_RELR\0" in image)
            return f"manylinux_2_{max([_OLDEST_GLIBC, *needed])}_{arch}"
        case "darwin":
            return f"macosx_{_oldest_macos(image)}_{'arm64' if arch == 'aarch64' else arch}"
        case "windows":
            return "win_arm64" if arch == "aarch64" else "win_amd64"
    raise OptionError(
        f"wheels are for Linux, macOS and Windows, and not for {triple}; export a shared library"
    )


def _oldest_macos(image: bytes) -> str:
    """From the Mach-O load commands. From macOS 11 on, pip knows only major versions."""
    at, version = 32, 11 << 16
    for _ in range(struct.unpack_from("<I", image, 16)[0]):
        kind, size, first, second = struct.unpack_from("<4I", image, at)
        version = {_BUILD_VERSION: second, _VERSION_MIN: first}.get(kind, version)
        at += size
    major, minor = version >> 16, version >> 8 & 0xFF
    return f"10_{minor}" if major == 10 else f"{major + bool(minor)}_0"
