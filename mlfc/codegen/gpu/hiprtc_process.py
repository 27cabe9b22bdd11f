"""A script that finds or calls hiprtc, and answers in JSON. It imports nothing from mlfc.

hiprtc gets a process of its own, since it brings an LLVM and a C++ library that may not be those
of llvmlite or of a driver, and since some of its errors end the process.
"""

import ctypes
import json
import os
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

SIGNATURES: dict[str, tuple[type, ...]] = {
    "hiprtcCreateProgram": (c_void_p, c_char_p, c_char_p, c_int, c_void_p, c_void_p),
    "hiprtcCompileProgram": (c_void_p, c_int, c_void_p),
    "hiprtcGetProgramLogSize": (c_void_p, c_void_p),
    "hiprtcGetProgramLog": (c_void_p, c_void_p),
    "hiprtcGetCodeSize": (c_void_p, c_void_p),
    "hiprtcGetCode": (c_void_p, c_void_p),
}


def _loaded(stem: str) -> str | None:
    """The file of a library that this process has loaded, with no link in its path."""
    with open("/proc/self/maps") as maps:
        paths = (line[line.find("/") :].rstrip("\n") for line in maps)
        return next((x for x in paths if os.path.basename(x).startswith(stem)), None)


def _find(*candidates: str) -> dict[str, Any]:
    for candidate in candidates:
        try:
            ctypes.CDLL(candidate)
        except OSError as error:
            if os.path.isabs(candidate):
                return {"error": str(error)}
        else:
            return {"path": _loaded("libhiprtc") or candidate}
    return {"error": "libhiprtc.so is not found"}


def _processors() -> list[str]:
    """Those of comgr, the compiler that hiprtc has loaded. Any other makes hiprtc crash."""
    if not (path := _loaded("libamd_comgr")):
        return []
    comgr, count, name, found = ctypes.CDLL(path), c_size_t(), c_char_p(), []
    if comgr.amd_comgr_get_isa_count(byref(count)):
        return []
    for number in range(count.value):
        if not comgr.amd_comgr_get_isa_name(c_size_t(number), byref(name)):
            found.append((name.value or b"").decode().rpartition("--")[2])
    return [x for x in found if "generic" not in x]


def _compile(path: str, mcpu: str, *flags: str) -> dict[str, Any]:
    """From `kernels.hip` to `kernels.hsaco`, in the current folder."""
    library, program = ctypes.CDLL(path), c_void_p()

    def status(name: str, *args: object) -> int:
        return int(ctypes.CFUNCTYPE(c_int, *SIGNATURES[name])((name, library))(*args))

    def call(name: str, *args: object) -> None:
        if code := status(name, *args):
            sys.exit(f"{name} failed with {code}")

    def fetch(part: str) -> bytes:
        call(f"hiprtcGet{part}Size", program, byref(size := c_size_t()))
        data = ctypes.create_string_buffer(size.value + 1)
        if size.value:
            call(f"hiprtcGet{part}", program, data)
        return data.raw[:-1]

    with open("kernels.hip", "rb") as source:
        call("hiprtcCreateProgram", byref(program), source.read(), b"kernels.hip", 0, None, None)
    if (known := _processors()) and mcpu not in known:
        return {"processors": known}
    options = [x.encode() for x in (f"--offload-arch={mcpu}", *flags)]
    if status("hiprtcCompileProgram", program, len(options), (c_char_p * len(options))(*options)):
        return {"error": fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")}
    with open("kernels.hsaco", "wb") as image:
        image.write(fetch("Code"))
    return {}


if __name__ == "__main__":
    task, *arguments = sys.argv[1:]
    print(f"\n{json.dumps(_find(*arguments) if task == 'find' else _compile(*arguments))}")
