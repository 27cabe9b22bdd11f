"""Gives the thread pool's LLVM text for an architecture."""

from importlib import resources

from mlfc.errors import UnsupportedError

_SPIN_HINTS = {
    "x86_64": ("@llvm.x86.sse2.pause()", "@llvm.x86.sse2.pause()"),
    # Most Arm cores run `yield` as a no-op; `isb` delays about as long as x86's `pause`.
    "aarch64": ("@llvm.aarch64.isb(i32)", "@llvm.aarch64.isb(i32 15)"),
}


def thread_pool_ir(arch: str) -> str:
    """A module that defines what mlfc_thread_pool.h declares. It names no triple or data layout."""
    if arch not in _SPIN_HINTS:
        raise UnsupportedError(
            f"There is no thread pool for the architecture {arch!r}. "
            f"Choose a target for {' or '.join(_SPIN_HINTS)}."
        )
    declaration, call = _SPIN_HINTS[arch]
    portable = resources.files(__package__).joinpath("thread_pool.ll").read_text("utf-8")
    return f"""{portable}
declare void {declaration}

define internal void @spin_hint() alwaysinline nounwind {{
  call void {call}
  ret void
}}
"""
