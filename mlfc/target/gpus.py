"""The limits of the GPUs that kernels are scheduled for."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from mlfc.errors import OptionError
from mlfc.target.amd_gpus import amd_gpu
from mlfc.target.cpus import KIB
from mlfc.target.target import Gpu, Machine

LIMITS = ("max_num_threads", "max_shared_memory_per_block", "thread_warp_size")
"""The options that describe a device, under TVM's names."""

_OLDEST_ARCH = 75
"""NVRTC 13 compiles for nothing older. Its PTX also runs on every later device."""
_PORTABLE = {"opencl": Gpu(256, 32 * KIB, 32, 40), "vulkan": Gpu(128, 16 * KIB, 32, 40)}
"""For the kinds that name no processor. Vulkan's limits are the least that a device may have."""


class _Architecture(NamedTuple):
    units: int
    """The multiprocessors of its usual part. They only rank tiles, as does `tensor_rate`."""
    shared_kib: int
    """The most that a block can ask for."""
    threads: int
    tensor_rate: int


_ARCHITECTURES = {
    75: _Architecture(40, 64, 1024, 512),  # T4
    80: _Architecture(108, 163, 2048, 1024),  # A100
    86: _Architecture(72, 99, 1536, 512),  # A10
    87: _Architecture(16, 163, 1536, 1024),  # Jetson AGX Orin
    89: _Architecture(58, 99, 1536, 512),  # L4
    90: _Architecture(132, 227, 2048, 1280),  # H100, whose full rate needs wgmma
    100: _Architecture(148, 227, 2048, 1024),  # B200
    110: _Architecture(20, 227, 1536, 1024),  # Jetson Thor
    120: _Architecture(170, 99, 1536, 512),  # RTX 5090
}


def cuda_arch(asked: str | None) -> str:
    """The `-arch` that was asked for, checked, or else the oldest that is supported."""
    if asked is None:
        return f"sm_{_OLDEST_ARCH}"
    found = re.fullmatch(r"sm_([1-9][0-9]{1,2})[af]?", asked)
    if not found or int(found[1]) < _OLDEST_ARCH:
        raise OptionError(f"-arch is {asked!r}; give sm_{_OLDEST_ARCH} or later, such as sm_90")
    return asked


def arch_runs_on(arch: str | None, device: str | None) -> bool:
    """Whether code for `arch` runs on a device whose architecture is `device`.

    Code runs on any later device, but `sm_90a` on that one only, and `sm_100f` in its family.
    """
    wanted, own = (int(cuda_arch(x)[3:].rstrip("af")) for x in (arch, device))
    latest = {"a": wanted, "f": wanted // 10 * 10 + 9}.get(cuda_arch(arch)[-1], own)
    return wanted <= own <= latest


def gpu_machine(kind: str, options: Mapping[str, str]) -> Machine:
    """The `Machine` of a GPU target: the limits in its options, or else those of its kind."""
    known = {
        "cuda": lambda: _cuda(cuda_arch(options.get("arch"))),
        "rocm": lambda: amd_gpu(options["mcpu"]),
    }
    usual = known[kind]() if kind in known else _PORTABLE[kind]
    given = usual.max_threads, usual.shared_bytes, usual.warp_size
    threads, shared, warp = (int(options.get(*pair)) for pair in zip(LIMITS, given, strict=True))
    if kind in known:
        most = usual.unit_shared_bytes if kind == "cuda" else usual.shared_bytes
        threads, shared = min(threads, usual.max_threads), min(shared, most)
    gpu = replace(usual, max_threads=threads, shared_bytes=shared, warp_size=warp)
    registers, halves = 255 if kind in known else 128, ("float16", "bfloat16")
    return Machine(0, registers, True, 1, 1, 64 * KIB, 4096 * KIB, gpu=gpu, narrow_floats=halves)


def _cuda(arch: str) -> Gpu:
    """A block takes no more shared memory than every GPU has that the code may run on."""
    number = int(arch[3:].rstrip("af"))
    units, shared, threads, rate = _ARCHITECTURES[max(x for x in _ARCHITECTURES if x <= number)]
    later = (x.shared_kib for n, x in _ARCHITECTURES.items() if arch_runs_on(arch, f"sm_{n}"))
    block = min([shared, *later]) * KIB
    types = ("int8", "uint8", "float16", *["bfloat16"] * (number >= 80))
    return Gpu(1024, block, 32, units, shared * KIB, threads, True, types, rate, number >= 90)
