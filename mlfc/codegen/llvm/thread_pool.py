"""Gives the thread pool's LLVM text for a platform."""

import re
from importlib import resources

from mlfc.errors import UnsupportedError
from mlfc.target.triples import arch_of, system_of

_SPIN_HINTS = {
    "x86_64": ("@llvm.x86.sse2.pause()", "@llvm.x86.sse2.pause()"),
    # Most Arm cores run `yield` as a no-op; `isb` delays about as long as x86's `pause`.
    "aarch64": ("@llvm.aarch64.isb(i32)", "@llvm.aarch64.isb(i32 15)"),
    "armv7": ("@llvm.arm.isb(i32)", "@llvm.arm.isb(i32 15)"),
}


def thread_pool_ir(triple: str) -> str:
    """A module that defines what mlfc_thread_pool.h declares. It names no triple or data layout."""
    if (arch := arch_of(triple)) not in _SPIN_HINTS:
        raise UnsupportedError(
            f"There is no thread pool for the architecture {arch!r}. "
            f"Choose a target for {' or '.join(_SPIN_HINTS)}."
        )
    declaration, call = _SPIN_HINTS[arch]
    portable = _read("thread_pool.ll")
    if system_of(triple) == "windows":
        portable = re.sub(r"(?m)^declare \w+ @(?!llvm\.).*\n", "", portable)
        portable += _read("thread_pool_windows.ll")
    return f"""{portable}
declare void {declaration}

define internal void @spin_hint() alwaysinline nounwind {{
  call void {call}
  ret void
}}
"""


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
