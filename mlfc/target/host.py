"""Finds out what this machine is: its CPU, its caches and the cores that this process may use."""

import ctypes
import math
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from llvmlite import binding as llvm

from mlfc.support.affinity import process_cpus
from mlfc.support.cores import read_setting
from mlfc.target.cpus import BASE_FEATURES, CPUS, FEATURES, KIB, plain_cpu, with_implied
from mlfc.target.triples import arch_of, normalize, system_of

_CPUS = Path("/sys/devices/system/cpu")

# LLVM reports few of an Arm host's features, so the kernel is asked: Linux for a bit of
# AT_HWCAP (16) or AT_HWCAP2 (26), and macOS by name.
_ARM_PROBES = {
    "fullfp16": (16, 10, b"hw.optional.arm.FEAT_FP16"),
    "dotprod": (16, 20, b"hw.optional.arm.FEAT_DotProd"),
    "i8mm": (26, 13, b"hw.optional.arm.FEAT_I8MM"),
    "bf16": (26, 14, b"hw.optional.arm.FEAT_BF16"),
}
_REQUEST_AMX = 158, 0x1023, 18
"""Linux's `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`."""


@cache
def host_triple() -> str:
    """The LLVM triple of this process, in its normal spelling."""
    return normalize(llvm.get_process_triple())


@cache
def host_features() -> frozenset[str]:
    """The features that generated code may use and that both CPU and operating system support."""
    match arch := arch_of(host_triple()):
        case "x86_64":
            reported = llvm.get_host_cpu_features()
            present = {feature for feature in FEATURES[arch] if reported.get(feature)}
            if "amx-tile" in present and not _may_use_amx():
                present.remove("amx-tile")
        case "aarch64":
            present = {feature for feature, probe in _ARM_PROBES.items() if _arm_has(*probe)}
        case "armv7":
            present = set()
        case _:
            return frozenset()
    present.add(BASE_FEATURES[arch])
    # A hypervisor can hide a feature and still show those that build on it.
    return frozenset(f for f in present if with_implied(arch, [f]) <= present)


def _may_use_amx() -> bool:
    """Linux lets a process touch the tiles only once it has asked, and may refuse."""
    request = map(ctypes.c_long, _REQUEST_AMX)
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


def _arm_has(entry: int, bit: int, sysctl: bytes) -> bool:
    match sys.platform:
        case "linux":
            getauxval = ctypes.CDLL(None).getauxval
            getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
            return bool(getauxval(entry) >> bit & 1)
        case "darwin":
            value, size = ctypes.c_int(0), ctypes.c_size_t(4)
            ctypes.CDLL(None).sysctlbyname(
                sysctl, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
            )
            return bool(value.value)
    return False


def host_cpu() -> tuple[str, frozenset[str]]:
    """The name and the features to compile for, when the target is this machine."""
    arch, name, features = arch_of(host_triple()), llvm.get_host_cpu_name(), host_features()
    if "avx512vnni" in features:
        # It repeats the same instructions, and would shut out most other AVX-512 machines.
        features -= {"avxvnni"}
    if name not in CPUS or CPUS[name].arch != arch:
        name = plain_cpu(arch, features)
    return name, features


def missing_features(features: Iterable[str]) -> list[str]:
    """Those of `features` that this machine lacks."""
    return sorted(set(features) - host_features())


def runs_here(triple: str) -> bool:
    """Whether code for `triple` has this machine's architecture and operating system."""
    host = host_triple()
    return arch_of(triple) == arch_of(host) and system_of(triple) == system_of(host)


@cache
def cache_sizes(root: Path = _CPUS) -> dict[int, int]:
    """The fastest core's share of each level of data cache, in bytes, where the system tells."""
    cpu = max(_own_cpus(root), key=_speed)
    threads = _count_cpus(read_setting(cpu / "topology/thread_siblings_list"))
    sizes = {}
    for index in sorted(cpu.glob("cache/index*")):
        level, kib = read_setting(index / "level"), read_setting(index / "size").removesuffix("K")
        if read_setting(index / "type") != "Instruction" and level.isdigit() and kib.isdigit():
            cores = max(1, _count_cpus(read_setting(index / "shared_cpu_list")) // threads)
            sizes[int(level)] = int(kib) * KIB // cores
    return sizes


def threads_on_a_core(threads: int, root: Path = _CPUS) -> int:
    """How many of so many threads must be siblings on one core, and so share its caches."""
    cpus = _own_cpus(root)
    cores = {read_setting(cpu / "topology/thread_siblings_list") or cpu for cpu in cpus}
    return math.ceil(min(threads, len(cpus)) / len(cores))


def _own_cpus(root: Path) -> list[Path]:
    return [root / f"cpu{number}" for number in sorted(process_cpus())]


def _speed(cpu: Path) -> list[int]:
    """A key that puts big cores after little ones."""
    figures = (read_setting(cpu / name) for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"))
    return [int(x) if x.isdigit() else 0 for x in figures]


def _count_cpus(text: str) -> int:
    """The length of a list such as `0-3,8`, and at least 1."""
    spans = (span.split("-") for span in text.split(",") if span)
    return max(1, sum(int(ends[-1]) - int(ends[0]) + 1 for ends in spans))
