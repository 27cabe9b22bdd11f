"""Compiles HIP source with ROCm's hiprtc, which needs neither a GPU nor its driver."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from mlfc.errors import OptionError, UnsupportedError
from mlfc.support.rocm_paths import INSTALL, rocm_libraries

_FLAGS = (
    # Kernels ask for each fused multiply-add that they may have.
    "-ffp-contract=off",
    "-fhip-fp32-correctly-rounded-divide-sqrt",
    "-fno-gpu-flush-denormals-to-zero",
    # Vectors are copied as words.
    "-fno-strict-aliasing",
    # Schedules make their own, and LLVM 19 crashes on a vector of pointers to a thread's arrays.
    "-fno-vectorize",
    # The newest that every runtime from ROCm 6.0 on loads.
    "-mcode-object-version=5",
    # Otherwise a symbol is named for a temporary path, and no two builds are the same.
    "-fuse-cuid=none",
    "-w",
)
_ADDED_FLAGS = ("HIPRTC_COMPILE_OPTIONS_APPEND", "HIPRTC_LINK_OPTIONS_APPEND")
"""Variables that could change how a result rounds."""


class CodeObject(NamedTuple):
    """The kernels for one processor. `assembly` is empty unless it was asked for."""

    image: bytes
    assembly: str


def find_library() -> str:
    """The file of the first hiprtc that loads. Raises `UnsupportedError` if none does."""
    return _find(*rocm_libraries("hiprtc"))


def hiprtc_version() -> str | None:
    """What tells the library that is found from any other, or None if there is none.

    `hiprtcVersion` gives 9.0 in every release, but the file's name has the true one.
    """
    try:
        path = Path(find_library())
        status = path.stat()
    except (UnsupportedError, OSError):
        return None
    return f"{path.name} {status.st_size} {status.st_mtime_ns}"


def compile_hip(source: str, mcpu: str, *, with_assembly: bool = False) -> CodeObject:
    """The source, compiled for the processor `mcpu`."""
    library = find_library()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernels.hip").write_text(source)
        flags = *_FLAGS, *["--save-temps"] * with_assembly
        answer = _ask("compile", library, mcpu, *flags, folder=name)
        if known := answer.get("processors"):
            raise OptionError(
                f"{Path(library).name} does not know -mcpu={mcpu}; upgrade ROCm, or give one of "
                f"{', '.join(x for x in known if x.startswith(mcpu[:4]))}"
            )
        if "error" in answer:
            raise _failure(answer["error"])
        assembly = "".join(x.read_text() for x in folder.glob("*.s"))
        return CodeObject((folder / "kernels.hsaco").read_bytes(), assembly)


@functools.cache
def _find(*candidates: str) -> str:
    answer = _ask("find", *candidates)
    if "path" not in answer:
        raise UnsupportedError(f"compiling for 'rocm' needs hiprtc ({answer['error']}); {INSTALL}")
    return str(answer["path"])


def _ask(*arguments: str, folder: str | None = None) -> dict[str, Any]:
    script = Path(__file__).with_name("hiprtc_process.py")
    variables = {k: v for k, v in os.environ.items() if k not in _ADDED_FLAGS}
    done = subprocess.run(
        [sys.executable, "-I", "-S", script, *arguments],
        capture_output=True,
        cwd=folder,
        env=variables | ({"TMPDIR": folder} if folder else {}),
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise _failure(f"it ended with status {done.returncode}\n{done.stderr}")
    # The compiler may print before the script's last word.
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _failure(log: str) -> UnsupportedError:
    return UnsupportedError(
        f"hiprtc cannot compile the kernels; upgrade ROCm, or use another target\n{log[:2000]}"
    )
