"""Says in words which instructions a target's kernels are written for."""

from mlfc.errors import OptionError
from mlfc.target.microcontrollers import scalar_machine
from mlfc.target.parse import parse_target
from mlfc.target.syntax import split_targets

_GPUS = {"cuda": "CUDA", "rocm": "HIP", "opencl": "OpenCL", "vulkan": "SPIR-V"}
_VECTORS = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "sse2": "SSE", "neon": "NEON"}
_VECTORS |= {"relaxed-simd": "relaxed SIMD", "simd128": "WebAssembly SIMD"}
_DOT_PRODUCTS = {
    "vmladava": "Helium",
    "vmacc": "RISC-V vectors",
    "smlad": "SMLAD",
    "vpdpbusd": "VNNI",
    "sdot": "SDOT",
    "tdpbssd": "AMX",
    "smmla": "I8MM",
}


def instruction_set(canonical: str) -> str | None:
    """A phrase for the target that an archive records, or None if this release cannot read that."""
    try:
        kind, options = split_targets(canonical)[0]
        if kind in _GPUS:
            return _GPUS[kind]
        if kind == "c":
            # Not parsed, since a name that is left in the text was not known to its compiler.
            machine = scalar_machine(options)
            if machine.float_vectors:
                return "Helium"
            general = "plain C"
        else:
            target = parse_target(canonical)
            machine = target.machine
            general = next(name for x, name in _VECTORS.items() if x in target.features)
    except OptionError:
        return None
    products = (*machine.matrix_products, *machine.dot_products)
    integers = next((_DOT_PRODUCTS[x] for x in products if x in _DOT_PRODUCTS), None)
    return f"{integers} for integers, {general} for floats" if integers else general
