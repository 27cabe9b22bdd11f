"""Finds hiprtc and HIP's headers, and reads what a code object says of its kernels."""

import os
from pathlib import Path

import msgpack

from mlfc.codegen.gpu.hiprtc import hiprtc_version
from mlfc.support.elf import ElfObject
from mlfc.support.rocm_paths import INSTALL
from tests.external import unavailable

_NOTE_HEAD = 20
"""Three words, and the owner's name, AMDGPU."""


def require_hiprtc():
    if not hiprtc_version():
        unavailable(f"hiprtc is not installed; {INSTALL}")


def header_flags():
    for root in filter(None, (os.environ.get("ROCM_PATH"), "/opt/rocm", "/usr")):
        if Path(root, "include/hip/hip_runtime_api.h").exists():
            return ["-D__HIP_PLATFORM_AMD__", f"-I{root}/include"]
    return unavailable("HIP's headers are not installed; Debian has them in libamdhip64-dev")


def kernels_in(image):
    """The metadata of each kernel, such as its `.vgpr_count`."""
    elf = ElfObject(bytes(image))
    (note,) = (elf.data(x) for x in elf.sections if x.name == ".note")
    size = int.from_bytes(note[4:8], "little")
    return msgpack.unpackb(note[_NOTE_HEAD : _NOTE_HEAD + size])["amdhsa.kernels"]


def beyond_registers(image):
    """By kernel: the vector and scalar registers that it spills, and the bytes of its stack."""
    fields = ".vgpr_spill_count", ".sgpr_spill_count", ".private_segment_fixed_size"
    counts = {x[".name"]: [x[field] for field in fields] for x in kernels_in(image)}
    return {name: x for name, x in counts.items() if any(x)}
