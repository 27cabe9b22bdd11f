"""How each platform's shared libraries are named and linked."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlfc.errors import UnsupportedError
from mlfc.target.triples import arch_of, system_of

SUFFIXES = (".so", ".dylib", ".dll", ".wasm")
"""Those by which `export` knows that a shared library is wanted."""
_OLDEST_MACOS = "11.0"


@dataclass(frozen=True)
class Platform:
    """What a C compiler must be told in order to link a shared library for one system."""

    suffix: str
    arguments: tuple[str, ...]
    """They follow the files. `{file}` is the library's name."""
    exporting: Callable[[Sequence[str], Path], list[str]]
    """The arguments that export only these symbols. It may write to the linker's folder."""
    zig_target: str
    """With `{arch}`, `{environment}` for the triple's last part, and macOS's `{version}`."""

    def zig_triple(self, triple: str) -> str:
        arch = arch_of(triple).replace("armv7", "arm")
        given = re.search(r"macosx?(\d+)(\.\d+)?", triple)
        version = given[1] + (given[2] or ".0") if given else _OLDEST_MACOS
        return self.zig_target.format(arch=arch, environment=triple.split("-")[-1], version=version)


def _version_script(symbols: Sequence[str], folder: Path) -> list[str]:
    (folder / "exports.map").write_text(f"{{ global: {'; '.join(symbols)}; local: *; }};\n")
    return ["-Wl,--version-script=exports.map"]


def _symbol_list(symbols: Sequence[str], folder: Path) -> list[str]:
    (folder / "exports.txt").write_text("".join(f"_{symbol}\n" for symbol in symbols))
    return ["-Wl,-exported_symbols_list,exports.txt"]


def _module_definition(symbols: Sequence[str], folder: Path) -> list[str]:
    (folder / "exports.def").write_text("\n".join(["EXPORTS", *symbols, ""]))
    return ["exports.def"]


def _wasm_exports(symbols: Sequence[str], folder: Path) -> list[str]:
    """The caller's arrays must lie in the module's own memory, so it exports its allocator too."""
    return [f"-Wl,--export={symbol}" for symbol in (*symbols, "malloc", "free")]


# -Bsymbolic keeps a library's calls within it, where another has a module of the same name.
_ELF = ("-shared", "-fPIC", "-pthread", "-lm", "-Wl,-Bsymbolic", "-Wl,-z,noexecstack", "-s")
_MACH_O = ("-dynamiclib", "-install_name", "@rpath/{file}")
_WASM = ("-mexec-model=reactor", "-lm", "-Wl,-z,stack-size=1048576", "-s")
# Each thread is an instance of its own, which the loader gives the memory and a stack.
_WASM_THREADS = (
    *_WASM,
    "-matomics",
    "-mbulk-memory",
    "-Wl,--import-memory,--export-memory,--shared-memory,--max-memory=2147483648",
    "-Wl,--export=mlfc_thread_main,--export=__stack_pointer",
)

PLATFORMS = {
    "linux": Platform(".so", _ELF, _version_script, "{arch}-linux-{environment}"),
    "freebsd": Platform(".so", _ELF, _version_script, "{arch}-freebsd"),
    "darwin": Platform(".dylib", _MACH_O, _symbol_list, "{arch}-macos.{version}"),
    "windows": Platform(".dll", ("-shared", "-s"), _module_definition, "{arch}-windows-gnu"),
    "wasi": Platform(".wasm", _WASM, _wasm_exports, "wasm32-wasi"),
    "wasi-threads": Platform(".wasm", _WASM_THREADS, _wasm_exports, "wasm32-wasi"),
}
"""By `system_of` the triple."""


def platform_of(triple: str) -> Platform:
    """The row for a triple's system."""
    system = "wasi-threads" if triple.endswith("-wasi-threads") else system_of(triple)
    if system not in PLATFORMS:
        raise UnsupportedError(
            f"mlfc links shared libraries for {', '.join(PLATFORMS)}, and not for {triple}; export "
            "an archive, and link its objects with that system's tools"
        )
    return PLATFORMS[system]
