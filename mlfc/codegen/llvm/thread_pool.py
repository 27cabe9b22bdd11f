"""Gives the thread pool's LLVM text for a platform."""

import re
from importlib import resources

from mlfc.errors import UnsupportedError
from mlfc.target.triples import arch_of, system_of

# An instruction, and what it needs declared.
_SPIN_HINTS = {
    "x86_64": ("call void @llvm.x86.sse2.pause()", "declare void @llvm.x86.sse2.pause()"),
    # Most Arm cores run `yield` as a no-op; `isb` delays about as long as x86's `pause`.
    "aarch64": ("call void @llvm.aarch64.isb(i32 15)", "declare void @llvm.aarch64.isb(i32)"),
    "armv7": ("call void @llvm.arm.isb(i32 15)", "declare void @llvm.arm.isb(i32)"),
    "wasm32": ("fence seq_cst", ""),
}
# For a system without POSIX threads, the file that defines their functions.
_STAND_INS = {"windows": "thread_pool_windows.ll", "wasi": "thread_pool_wasm.ll"}


def thread_pool_ir(triple: str) -> str:
    """A module that defines what mlfc_thread_pool.h declares. It names no triple or data layout."""
    if (arch := arch_of(triple)) not in _SPIN_HINTS:
        raise UnsupportedError(
            f"There is no thread pool for the architecture {arch!r}. "
            f"Choose a target for {' or '.join(_SPIN_HINTS)}."
        )
    instruction, declaration = _SPIN_HINTS[arch]
    text = _read("thread_pool.ll")
    if file := _STAND_INS.get(system_of(triple) or ""):
        text += _read(file)
        defined = "|".join(re.findall(r"(?m)^define internal \w+ @(\w+)", text))
        text = re.sub(rf"(?m)^declare \w+ @({defined})\(.*\n", "", text)
    return f"""{text}
{declaration}

define internal void @spin_hint() alwaysinline nounwind {{
  {instruction}
  ret void
}}
"""


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
