"""How a running program finds out whether the CPU and the system support each feature."""

from collections.abc import Iterable
from typing import NamedTuple

from mlfc.target.triples import arch_of, is_apple, system_of


class Query(NamedTuple):
    """A question whose answer is a word of 32 bits. `cpu.ll.jinja` asks each kind."""

    kind: str
    arguments: tuple[int | str, ...] = ()


Probe = dict[Query, int]
"""The bits that must be set in each answer."""

_EAX, _EBX, _ECX, _EDX = range(4)
_XCR0 = Query("xcr0")
# The registers that the system must save: SSE's and AVX's, AVX-512's, and AMX's tiles.
_YMM, _ZMM, _TILES = 0x6, 0xE0, 0x60000

# CPUID's leaf, subleaf, register and bit, and then the bits of XCR0.
_X86 = {
    "sse3": (1, 0, _ECX, 0, 0),
    "ssse3": (1, 0, _ECX, 9, 0),
    "sse4.1": (1, 0, _ECX, 19, 0),
    "sse4.2": (1, 0, _ECX, 20, 0),
    "avx": (1, 0, _ECX, 28, _YMM),
    "fma": (1, 0, _ECX, 12, _YMM),
    "f16c": (1, 0, _ECX, 29, _YMM),
    "avx2": (7, 0, _EBX, 5, _YMM),
    "avxvnni": (7, 1, _EAX, 4, _YMM),
    "avx512f": (7, 0, _EBX, 16, _ZMM),
    "avx512dq": (7, 0, _EBX, 17, _ZMM),
    "avx512bw": (7, 0, _EBX, 30, _ZMM),
    "avx512vl": (7, 0, _EBX, 31, _ZMM),
    "avx512vnni": (7, 0, _ECX, 11, _ZMM),
    "avx512bf16": (7, 1, _EAX, 5, _ZMM),
    "amx-tile": (7, 0, _EDX, 24, _TILES),
    "amx-int8": (7, 0, _EDX, 25, _TILES),
    "amx-bf16": (7, 0, _EDX, 22, _TILES),
    "amx-fp16": (7, 1, _EAX, 21, _TILES),
}

_HWCAP, _HWCAP2 = 16, 26

# Linux's word and bit, Apple's name, and the number that Windows gives it.
AARCH64 = {
    "fullfp16": (_HWCAP, 10, "hw.optional.arm.FEAT_FP16", 67),
    "dotprod": (_HWCAP, 20, "hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": (_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM", 66),
    "bf16": (_HWCAP2, 14, "hw.optional.arm.FEAT_BF16", 68),
}

# The bit of Linux's AT_HWCAP.
_ARMV7 = {"neon": 12, "vfp4": 16}

_ALWAYS = {("x86_64", "sse2"), ("aarch64", "neon")}


def probe_for(triple: str, features: Iterable[str]) -> Probe | None:
    """What shows that all the features work, or None where a program has no way to ask."""
    total: Probe = {}
    for feature in features:
        if (probe := _probe(triple, feature)) is None:
            return None
        for query, bits in probe.items():
            total[query] = total.get(query, 0) | bits
    return {query: bits for query, bits in total.items() if bits}


def _probe(triple: str, feature: str) -> Probe | None:
    if (arch_of(triple), feature) in _ALWAYS:
        return {}
    match arch_of(triple), system_of(triple):
        case "x86_64", system:
            leaf, subleaf, register, bit, saved = _X86[feature]
            # macOS turns AVX-512's registers on when a thread first uses them.
            lazy = _ZMM if is_apple(triple) else 0
            probe = {Query("cpuid", (leaf, subleaf, register)): 1 << bit, _XCR0: saved & ~lazy}
            return probe | {Query("amx"): int(feature == "amx-tile" and system == "linux")}
        case "aarch64", "linux":
            return {Query("getauxval", AARCH64[feature][:1]): 1 << AARCH64[feature][1]}
        case "aarch64", "windows":
            return {Query("windows", (AARCH64[feature][3],)): 1}
        case "aarch64", _ if is_apple(triple):
            return {Query("sysctl", (AARCH64[feature][2],)): 1}
        case "armv7", "linux":
            return {Query("getauxval", (_HWCAP,)): 1 << _ARMV7[feature]}
    return None
