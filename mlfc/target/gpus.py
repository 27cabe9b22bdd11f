"""The limits of the GPUs that `cuda` and `opencl` kernels are scheduled for."""

import re
from collections.abc import Mapping

from mlfc.errors import OptionError
from mlfc.target.cpus import KIB
from mlfc.target.target import Gpu, Machine

LIMITS = ("max_num_threads", "max_shared_memory_per_block", "thread_warp_size")
"""The options that describe a device, under TVM's names."""

_OLDEST_ARCH = 75
"""NVRTC 13 compiles for nothing older. Its PTX also runs on every later device."""
_CUDA_THREADS, _CUDA_SHARED_BYTES = 1024, 48 * KIB
_DEFAULTS = {"cuda": (_CUDA_THREADS, _CUDA_SHARED_BYTES, 32), "opencl": (256, 32 * KIB, 32)}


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
    threads, shared, warp = (
        int(options.get(name, default))
        for name, default in zip(LIMITS, _DEFAULTS[kind], strict=True)
    )
    if kind == "cuda":
        # A device may report more shared memory, but a kernel cannot declare more.
        threads, shared = min(threads, _CUDA_THREADS), min(shared, _CUDA_SHARED_BYTES)
    # The count of multiprocessors is that of a large card of the generation. It only ranks tiles.
    units = 128 if int(re.sub(r"\D", "", options.get("arch", "0"))) >= 80 else 40
    gpu = Gpu(threads, shared, warp, units)
    return Machine(0, 255 if kind == "cuda" else 128, True, 1, 1, 64 * KIB, 4096 * KIB, gpu=gpu)
