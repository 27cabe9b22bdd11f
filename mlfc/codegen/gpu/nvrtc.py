"""Compiles CUDA source with NVRTC, which needs neither a GPU nor a driver."""

import re
from typing import Any

from mlfc.errors import OptionError, UnsupportedError

_MISSING = "compiling for 'cuda' needs NVRTC; install it with: pip install 'mlfc[cuda]'"
_OLDEST_PTX = b".version 8.0"
_IN_OLDEST_PTX = ("sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_90a")
"""The architectures that CUDA 12.0 knows."""


def nvrtc_version() -> tuple[int, ...] | None:
    """That of the library which is found, whether pip or a toolkit installed it."""
    try:
        from cuda.bindings import nvrtc

        return _checked(nvrtc.nvrtcVersion())
    except (ImportError, RuntimeError):
        return None


def compile_cuda(source: str, arch: str) -> tuple[bytes, bytes]:
    """The machine code and the PTX."""
    try:
        from cuda.bindings import nvrtc

        (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(_MISSING) from error

    def fetch(part: str) -> bytes:
        (size,) = _checked(getattr(nvrtc, f"nvrtcGet{part}Size")(program))
        _checked(getattr(nvrtc, f"nvrtcGet{part}")(program, data := bytearray(size)))
        return bytes(data)

    try:
        # Kernels ask for each fused multiply-add that they may have. NVRTC's cache would start the
        # driver, after which no child of a fork could use it.
        flags = [f"--gpu-architecture={arch}".encode(), b"--fmad=false", b"--no-cache", b"-w"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            raise OptionError(f"NVRTC does not know -arch={arch}; give one that it does")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise UnsupportedError(
                f"NVRTC cannot compile the kernels; use another target\n{log[:2000]}"
            )
        return fetch("CUBIN"), _for_older_drivers(fetch("PTX").rstrip(b"\0"), arch)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _for_older_drivers(ptx: bytes, arch: str) -> bytes:
    """NVRTC states its own version of PTX, which any older driver refuses unread.

    Kernels use no instruction that is newer than their architecture, and a driver checks that.
    """
    if arch not in _IN_OLDEST_PTX:
        return ptx
    return re.sub(rb"(?m)^\.version \S+", _OLDEST_PTX, ptx, count=1)


def _checked(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    if int(answer[0]):
        raise UnsupportedError(f"NVRTC failed with {answer[0].name}; reinstall 'mlfc[cuda]'")
    return answer[1:]
