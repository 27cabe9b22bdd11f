"""The CPUs that the `llvm` target knows, and the features that generated code may use on them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

KIB = 1024

BASE_CPUS = {"x86_64": "x86-64", "aarch64": "generic", "armv7": "generic", "wasm32": "generic"}
"""For each architecture, the CPU whose code runs on all the others."""
BASE_FEATURES = {"x86_64": "sse2", "aarch64": "neon", "armv7": "neon", "wasm32": "simd128"}
"""For each architecture, the vector feature that all its CPUs have."""

# Each feature with those that LLVM turns on along with it. The list is short on purpose: a
# feature that no kernel gains from would only narrow the set of machines that load an archive.
FEATURES: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "sse2": (),
        "sse3": ("sse2",),
        "ssse3": ("sse3",),
        "sse4.1": ("ssse3",),
        "sse4.2": ("sse4.1",),
        "avx": ("sse4.2",),
        "avx2": ("avx",),
        "fma": ("avx",),
        "f16c": ("avx",),
        "avxvnni": ("avx2",),
        "avx512f": ("avx2", "f16c", "fma"),
        "avx512bw": ("avx512f",),
        "avx512dq": ("avx512f",),
        "avx512vl": ("avx512f",),
        "avx512vnni": ("avx512f",),
        "avx512bf16": ("avx512bw",),
        "amx-tile": ("avx512bw",),
        "amx-int8": ("amx-tile",),
        "amx-bf16": ("amx-tile",),
        "amx-fp16": ("amx-tile",),
    },
    "aarch64": {
        "neon": (),
        "fullfp16": ("neon",),
        "dotprod": ("neon",),
        "i8mm": ("neon",),
        "bf16": ("neon",),
    },
    "armv7": {"neon": (), "vfp4": ("neon",)},
    "wasm32": {"simd128": (), "relaxed-simd": ("simd128",)},
}

MATRIX_FEATURES = {
    "amx-tile": (),
    "amx-int8": ("tdpbssd", "tdpbusd"),
    "amx-bf16": ("tdpbf16ps",),
    "amx-fp16": ("tdpfp16ps",),
    "avx512bf16": ("vdpbf16ps",),
    "i8mm": ("smmla", "usmmla"),
    "bf16": ("bfmmla",),
}
"""The rows of `tir/instructions/matrix.py` that each gives, best first. Code needs one of these
features only if it has such an instruction."""

# Features that people write in `-mattr`, and that generated code has no use for.
UNUSED_FEATURES = {
    "x86_64": re.compile(
        r"adx|aes|amx-\w+|avx512(bitalg|cd|fp16|ifma|vbmi2?|vpopcntdq)|bmi2?|cmov|crc32|cx16"
        r"|evex512|gfni|lzcnt|mmx|movbe|pclmul|popcnt|sha|sse|sse4a|vaes|xsave"
    ),
    "aarch64": re.compile(
        r"aes|crc|crypto|fp-armv8|fp16fml|lse|rcpc|rdm|sha[23]|sme2?|sve2?|v[89](\.\d)?a"
    ),
    "armv7": re.compile(r"crc|crypto|d32|fp-armv8|fp16|hwdiv(-arm)?|thumb2|v7|v8|vfp[23]"),
    "wasm32": re.compile(r"bulk-memory|multivalue|mutable-globals|nontrapping-fptoint|sign-ext"),
}


def with_implied(arch: str, features: Iterable[str]) -> frozenset[str]:
    """The features together with all that they imply."""
    closed: set[str] = set()
    pending = [BASE_FEATURES[arch], *features]
    while pending:
        feature = pending.pop()
        if feature not in closed:
            closed.add(feature)
            pending += FEATURES[arch][feature]
    return frozenset(closed)


def without(arch: str, features: Iterable[str], removed: str) -> frozenset[str]:
    """The features less `removed` and all that imply it."""
    return frozenset(f for f in features if removed not in with_implied(arch, [f]))


@dataclass(frozen=True)
class Cpu:
    """A core as the cost model sees it. The rates are for its widest vectors."""

    arch: str
    features: frozenset[str]
    fma_per_cycle: int
    loads_per_cycle: int
    l1_bytes: int
    l2_bytes: int
    """One core's share, where several cores have an L2 cache in common."""


def _cpu(arch: str, features: str, fmas: int, loads: int, l1_kib: int, l2_kib: int) -> Cpu:
    closed = with_implied(arch, features.split())
    return Cpu(arch, closed, fmas, loads, l1_kib * KIB, l2_kib * KIB)


_AVX2 = "avx2 fma f16c"
_AVX512 = "avx512bw avx512dq avx512vl"
_VNNI = f"{_AVX512} avx512vnni"
_BF16 = f"{_VNNI} avx512bf16"
_AMX = f"{_BF16} amx-int8 amx-bf16"
_DOT = "fullfp16 dotprod"
_I8MM = f"{_DOT} i8mm bf16"

# Names in LLVM's spelling; then features, multiply-adds and loads a cycle, and KiB of L1 and L2.
_ROWS = {
    "x86_64": {
        "x86-64": ("", 1, 2, 32, 256),
        "core2": ("ssse3", 1, 1, 32, 1024),
        "x86-64-v2 nehalem westmere": ("sse4.2", 1, 1, 32, 256),
        "silvermont goldmont goldmont-plus tremont": ("sse4.2", 1, 1, 24, 512),
        "sandybridge ivybridge": ("avx", 1, 1, 32, 256),
        "x86-64-v3 haswell core-avx2 broadwell skylake": (_AVX2, 2, 2, 32, 256),
        "alderlake raptorlake": (f"{_AVX2} avxvnni", 2, 3, 48, 1280),
        "meteorlake arrowlake arrowlake-s lunarlake": (f"{_AVX2} avxvnni", 2, 3, 48, 2048),
        "gracemont sierraforest": (f"{_AVX2} avxvnni", 1, 1, 32, 512),
        "x86-64-v4 skylake-avx512": (_AVX512, 2, 2, 32, 1024),
        "cascadelake cooperlake": (_VNNI, 2, 2, 32, 1024),
        "icelake-client rocketlake": (_VNNI, 1, 2, 48, 512),
        "tigerlake": (_VNNI, 1, 2, 48, 1280),
        "icelake-server": (_VNNI, 2, 2, 48, 1280),
        "sapphirerapids emeraldrapids": (_AMX, 2, 2, 48, 2048),
        "graniterapids": (f"{_AMX} amx-fp16", 2, 2, 48, 2048),
        "znver1": (_AVX2, 1, 1, 32, 512),
        "znver2 znver3": (_AVX2, 2, 2, 32, 512),
        "znver4": (_BF16, 1, 1, 32, 1024),
        "znver5": (_BF16, 2, 2, 48, 1024),
    },
    "aarch64": {
        "generic": ("", 2, 2, 32, 512),
        "cortex-a35 cortex-a53": ("", 1, 1, 32, 128),
        "cortex-a57 cortex-a72 cortex-a73": ("", 1, 1, 32, 256),
        "cortex-a55": (_DOT, 1, 1, 32, 128),
        "cortex-a75": (_DOT, 1, 1, 64, 256),
        "cortex-a76 cortex-a77 cortex-a78 cortex-a78ae": (_DOT, 2, 2, 64, 256),
        "cortex-a710 cortex-a715 cortex-a720": (_I8MM, 2, 3, 32, 256),
        "cortex-x1": (_DOT, 4, 3, 64, 1024),
        "cortex-x2 cortex-x3 cortex-x4": (_I8MM, 4, 3, 64, 1024),
        "neoverse-n1": (_DOT, 2, 2, 64, 1024),
        "neoverse-n2": (_I8MM, 2, 3, 64, 1024),
        "neoverse-v1 neoverse-v2": (_I8MM, 4, 3, 64, 1024),
        "apple-m1": (_DOT, 4, 3, 128, 3072),
        "apple-m2 apple-m3 apple-m4": (_I8MM, 4, 3, 128, 4096),
    },
}

CPUS = {
    name: _cpu(arch, *row)
    for arch, rows in _ROWS.items()
    for names, row in rows.items()
    for name in names.split()
}

# These share names with the rows above. WebAssembly's figures are those of a laptop's core.
_NARROW_ROWS = {
    "armv7": {
        "generic cortex-a8 cortex-a9": ("", 1, 1, 32, 256),
        "cortex-a5 cortex-a7 cortex-a32 cortex-a35 cortex-a53 cortex-a55": ("vfp4", 1, 1, 32, 128),
        "cortex-a15 cortex-a17 cortex-a57 cortex-a72 cortex-a73 cortex-a76": (
            "vfp4",
            1,
            1,
            32,
            256,
        ),
    },
    "wasm32": {"generic": ("", 1, 2, 32, 512)},
}


def cpus_of(arch: str) -> dict[str, Cpu]:
    """The CPUs that run code of this architecture, by name."""
    rows = (_ROWS | _NARROW_ROWS)[arch]
    return {name: _cpu(arch, *row) for names, row in rows.items() for name in names.split()}


MESHED = frozenset(
    [
        "skylake-avx512",
        "cascadelake",
        "cooperlake",
        "icelake-server",
        "sapphirerapids",
        "emeraldrapids",
        "graniterapids",
        "sierraforest",
        "neoverse-n1",
        "neoverse-n2",
        "neoverse-v1",
        "neoverse-v2",
    ]
)
"""The servers whose last cache lies across a mesh, and gives one core little more than memory."""


def plain_cpu(arch: str, features: frozenset[str]) -> str:
    """The best of the vendor-neutral CPUs that has no more than these features."""
    levels = ("x86-64-v4", "x86-64-v3", "x86-64-v2") if arch == "x86_64" else ()
    return next((name for name in levels if CPUS[name].features <= features), BASE_CPUS[arch])


def vector_bytes(features: Iterable[str]) -> int:
    """The width of the widest vector register."""
    return max({"avx512f": 64, "avx": 32}.get(feature, 16) for feature in features)


def with_features(cpu: Cpu, features: frozenset[str]) -> Cpu:
    """The CPU as it behaves when code uses `features` in place of its own."""
    own, used = vector_bytes(cpu.features), vector_bytes(features)
    if used > own:
        # A core with wider vectors than the named one is a later core than it.
        cpu = CPUS["x86-64-v4" if used == 64 else "x86-64-v3"]
    elif used < own:
        # A core that takes two cycles over its widest vectors takes one over narrower ones.
        cpu = replace(
            cpu,
            fma_per_cycle=max(cpu.fma_per_cycle, 2 if "fma" in cpu.features else 1),
            loads_per_cycle=max(cpu.loads_per_cycle, 2),
        )
    return replace(cpu, features=features)
