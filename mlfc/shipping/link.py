"""Links objects and C into a shared library, with the system's C compiler or else with Zig's."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlfc.errors import ArchiveError
from mlfc.mlf import Blob
from mlfc.mlf.container import member_path
from mlfc.shipping.platforms import platform_of
from mlfc.target.host import host_triple
from mlfc.target.triples import arch_of, normalize, system_of


def link_library(
    triple: str, files: Mapping[str, Blob], exports: Sequence[str], name: str = "model"
) -> bytes:
    """A shared library of the `.c` and `.o` files, in their order, that exports only `exports`.

    On macOS and Windows it records `name`, its file's stem, by which programs will look for it.
    """
    platform, compiler = platform_of(triple), compiler_for(triple)
    with tempfile.TemporaryDirectory(prefix="mlfc-") as temporary:
        # Every path is relative, so that none of this machine's gets into the library.
        folder, output = Path(temporary), f"{name}{platform.suffix}"
        for member, data in files.items():
            path = folder / member_path(member)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        headers = sorted({f"-I{Path(x).parent.as_posix()}" for x in files if x.endswith(".h")})
        inputs = [x for x in files if x.endswith((".c", ".o"))]
        arguments = [x.format(file=output) for x in platform.arguments]
        arguments += platform.exporting(exports, folder)
        command = [*compiler, "-O2", *headers, *inputs, *arguments, "-o", f"./{output}"]
        done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        if done.returncode:
            raise ArchiveError(
                f"`{shlex.join(compiler)}` cannot link a library for {triple}; set CC to a C "
                f"compiler that can\n{done.stderr.decode(errors='replace')[:2000]}"
            )
        return (folder / output).read_bytes()


def compiler_for(triple: str) -> list[str]:
    """The command of the first C compiler that links for the triple.

    Those tried are `$CC`, the system's own, its cross compiler, and the package `ziglang`.
    """
    arch, _, *rest = triple.split("-")
    usual = ["cc", "gcc", "clang"] if _kind(triple) == _kind(host_triple()) else []
    names = [*usual, "-".join([arch.replace("armv7", "arm"), *rest, "gcc"])]
    for command in (shlex.split(os.environ.get("CC", "")), *([name] for name in names)):
        if command and (found := shutil.which(command[0])):
            command = [os.path.abspath(found), *command[1:]]
            if _kind(_machine_of(command)) == _kind(triple):
                return command
    if importlib.util.find_spec("ziglang"):
        zig_triple = platform_of(triple).zig_triple(triple)
        return [sys.executable, "-m", "ziglang", "cc", "-target", zig_triple]
    raise ArchiveError(
        f"linking a library needs a C compiler for {triple}, and none was found; run "
        "`pip install 'mlfc[zig]'`, which serves every platform, or set CC to one"
    )


def _machine_of(compiler: Sequence[str]) -> str:
    done = subprocess.run([*compiler, "-dumpmachine"], capture_output=True, check=False)
    return normalize(done.stdout.decode(errors="replace").strip())


def _kind(triple: str) -> tuple[object, ...]:
    """What two triples share if a library for one serves the other."""
    return arch_of(triple), system_of(triple), "musl" in triple, "android" in triple
