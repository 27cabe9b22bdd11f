"""Reads LLVM target triples, which have many spellings for one platform."""

_ARCHES = {"amd64": "x86_64", "arm64": "aarch64"}
_SYSTEMS = {"linux": "linux", "darwin": "darwin", "macos": "darwin", "windows": "windows"}


def arch_of(triple: str) -> str:
    arch = triple.split("-")[0]
    return _ARCHES.get(arch, arch)


def system_of(triple: str) -> str | None:
    """The operating system, less its version; None for bare metal and unfamiliar systems."""
    for part in triple.split("-")[1:]:
        for prefix, system in _SYSTEMS.items():
            if part.startswith(prefix):
                return system
    return None


def normalize(triple: str) -> str:
    """One spelling for each platform, so that equal targets give equal strings and objects."""
    arch, parts = arch_of(triple), triple.split("-")[1:]
    if "linux" in parts:
        environment = parts[parts.index("linux") + 1 :] or ["gnu"]
        return "-".join([arch, "unknown", "linux", *environment])
    return "-".join([arch, *parts])
