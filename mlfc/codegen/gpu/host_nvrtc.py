"""Compiles CUDA source with NVRTC, which needs neither a GPU nor a driver."""

from typing import Any

from mlfc.errors import OptionError, UnsupportedError

_MISSING = "compiling for 'cuda' needs NVRTC; install it with: pip install 'mlfc[cuda]'"


def compile_cuda(source: str, arch: str) -> tuple[bytes, bytes]:
    """The machine code and the PTX. A driver older than NVRTC can load only the first."""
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
        # Kernels ask for each fused multiply-add that they may have.
        flags = [f"--gpu-architecture={arch}".encode(), b"--fmad=false", b"-w"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            raise OptionError(f"NVRTC does not know -arch={arch}; give one that it does")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise UnsupportedError(
                f"NVRTC cannot compile the kernels; use another target\n{log[:2000]}"
            )
        return fetch("CUBIN"), fetch("PTX").rstrip(b"\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    if int(answer[0]):
        raise UnsupportedError(f"NVRTC failed with {answer[0].name}; reinstall 'mlfc[cuda]'")
    return answer[1:]
