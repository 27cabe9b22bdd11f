"""The processors of the `rocm` target, and the limits that kernels are scheduled for."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from mlfc.errors import OptionError
from mlfc.target.cpus import KIB
from mlfc.target.target import Gpu


class _Processor(NamedTuple):
    units: int
    """The compute units of its usual part, or on RDNA the pairs of them. They only rank tiles."""
    threads: int = 2048
    shared_kib: int = 64
    """The most that a block can have."""


_PROCESSORS = {
    "gfx906": _Processor(60, 2560),  # Instinct MI50
    "gfx908": _Processor(120, 2560),  # Instinct MI100
    "gfx90a": _Processor(104),  # Instinct MI210, and each half of an MI250
    "gfx942": _Processor(304),  # Instinct MI300X
    "gfx950": _Processor(256, shared_kib=160),  # Instinct MI355X
    "gfx1030": _Processor(40),  # Radeon RX 6900 XT
    "gfx1100": _Processor(48),  # Radeon RX 7900 XTX
    "gfx1101": _Processor(30),  # Radeon RX 7800 XT
    "gfx1102": _Processor(16),  # Radeon RX 7600
    "gfx1103": _Processor(6),  # Radeon 780M
    "gfx1150": _Processor(8),  # Radeon 890M
    "gfx1151": _Processor(20),  # Radeon 8060S
    "gfx1200": _Processor(16),  # Radeon RX 9060 XT
    "gfx1201": _Processor(32),  # Radeon RX 9070 XT
}
_OTHER = _Processor(20)


def check_options(options: Mapping[str, str]) -> None:
    """A code object runs on one processor only, so there is no default."""
    mcpu = options.get("mcpu", "")
    if not re.fullmatch(r"gfx(9|1[0-9])[0-9][0-9a-f]", mcpu):
        raise OptionError(
            f"{f'-mcpu is {mcpu!r}' if mcpu else 'the rocm target needs -mcpu'}; give a processor "
            "from gfx900 on, without features, as in 'rocm -mcpu=gfx90a'. `mlfc devices` has those "
            "of this machine"
        )
    own = amd_gpu(mcpu).warp_size
    if int(options.get("thread_warp_size", own)) != own:
        raise OptionError(f"HIP runs wavefronts of {own} on {mcpu}; leave -thread_warp_size out")


def amd_gpu(mcpu: str) -> Gpu:
    """GCN and CDNA have wavefronts of 64. RDNA has 32, and pairs its units and their memory."""
    units, threads, shared = _PROCESSORS.get(mcpu, _OTHER)
    wavefront, paired = (64, 1) if mcpu.startswith("gfx9") else (32, 2)
    return Gpu(1024, shared * KIB, wavefront, units, paired * shared * KIB, threads, has_warps=True)
