"""What each GPU language spells differently from C."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from mlfc.codegen.gpu import amdgcn, ptx
from mlfc.codegen.gpu.rounding import NARROW_FUNCTIONS, ROUNDED_FUNCTIONS
from mlfc.tir.instructions.gpu_intrinsics import OPENCL_FUNCTIONS
from mlfc.tir.stmt import LoopKind


@dataclass(frozen=True)
class Dialect:
    """The words and declarations of one GPU language. Most fields are format strings."""

    prelude: str
    """Defines the names of C's standard headers that printed code uses."""
    helper: str
    kernel: str
    param: str
    unpack: str
    """The line, if any, that makes a typed pointer of what `param` declares."""
    restrict: str
    pointer: str
    """The type of a pointer to the device's memory."""
    shared: str
    ids: Mapping[LoopKind, str]
    synchronized_id: str
    """The qualifier of a thread's number, in a kernel that has barriers."""
    barrier: str
    copy: str
    """Copies a vector between addresses that are aligned to all its lanes."""
    functions: Mapping[str, str]
    """The definitions of those that kernels may call, by name."""
    definitions: str
    """Surrounds those definitions."""
    static_shared_bytes: float
    """The most that a kernel can declare. Any more is a part of `shared_memory`."""
    reserved: tuple[str, ...]
    waits_in_while: str = ""
    """What precedes a kernel that has a barrier in a `While`."""


def _typedefs(signed: str, longest: str) -> str:
    names = {8: "char", 16: "short", 32: "int", 64: longest}
    return "".join(
        f"typedef {signed}{name} int{bits}_t;\ntypedef unsigned {name} uint{bits}_t;\n"
        for bits, name in names.items()
    )


_LIMITS = """\
#define INT32_MIN (-2147483647 - 1)
#define INT64_MIN (-9223372036854775807 - 1)
#define PTRDIFF_MAX ((ptrdiff_t)((size_t)-1 >> 1))
#define PTRDIFF_MIN (-PTRDIFF_MAX - 1)
"""

_COPY = """\
template <int bytes> struct alignas(bytes) Vector { uint32_t words[bytes / 4]; };
template <> struct alignas(2) Vector<2> { uint16_t half; };
template <int lanes, typename T> static __device__ inline void copy(T* to, const T* from) {
  *(Vector<lanes * sizeof(T)>*)to = *(const Vector<lanes * sizeof(T)>*)from;
}
"""

_CUDA = Dialect(
    prelude=f"""\
#ifdef __CUDACC_RTC__
{_typedefs("signed ", "long long")}{_LIMITS}#define INFINITY __int_as_float(0x7f800000)
#else
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#endif

/* Without the 1, the assembler would spill registers in order to fit one more block. */
#ifdef __CUDACC__
#define THREADS(count) __launch_bounds__(count, 1)
#else
#define THREADS(count)
#endif

{_COPY}
#ifdef __CUDACC__
extern __shared__ uint8_t shared_memory[] __attribute__((aligned(128)));
#endif
""",
    helper="__device__ {}",
    kernel='extern "C" __global__ void THREADS({threads}) {name}',
    param="{pointer} {restrict}{name}",
    unpack="",
    restrict="__restrict__ ",
    pointer="{}*",
    shared="__shared__ {};",
    ids={LoopKind.BLOCK: "blockIdx.x", LoopKind.THREAD: "threadIdx.x"},
    synchronized_id="const",
    barrier="__syncthreads();",
    copy="copy<{lanes}>({to}, {source});",
    functions=ptx.FUNCTIONS,
    definitions="#ifdef __CUDACC__\n{}#endif\n",
    static_shared_bytes=48 << 10,
    reserved=(
        *("class", "copy", "delete", "new", "private", "public", "template", "this"),
        *("shared_memory", "Vector"),
    ),
)

# hiprtc has no standard headers, and which of their names it defines depends on its release.
_HIP_TYPES = "#define ptrdiff_t __PTRDIFF_TYPE__\n" + "".join(
    f"#define {sign}int{bits}_t mlfc_{sign}int{bits}\n"
    f"typedef __{sign.upper()}INT{bits}_TYPE__ {sign}int{bits}_t;\n"
    for sign in ("", "u")
    for bits in (8, 16, 32, 64)
)

_HIP = replace(
    _CUDA,
    prelude=f"""\
#pragma clang fp contract(off)
#ifdef __HIPCC_RTC__
{_HIP_TYPES}{_LIMITS}#define INFINITY __builtin_inff()
#else
#include <hip/hip_runtime.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#endif

{amdgcn.OPAQUE}
{_COPY}""",
    kernel='extern "C" __global__ void __launch_bounds__({threads}) {name}',
    functions=amdgcn.FUNCTIONS,
    definitions="{}",
    static_shared_bytes=math.inf,
)

# OpenCL's `char` is signed, and its functions have no overloads for `signed char`.
_OPENCL = Dialect(
    prelude=f"""\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
/* PoCL 3.1 miscompiles barriers in loops, where it can relate two tests of a thread's number. */
#ifdef POCL_DEVICE_ADDRESS_BITS
#define OPAQUE volatile
#else
#define OPAQUE const
#endif
{_typedefs("", "long")}{_LIMITS}{ROUNDED_FUNCTIONS}""",
    helper="{}",
    kernel="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))\nvoid {name}",
    param="__global char* {name}_base, ulong {name}_offset",
    unpack="{pointer} {restrict}{name} = ({pointer})({name}_base + {name}_offset);",
    restrict="restrict ",
    pointer="__global {}*",
    shared="__local {};",
    ids={LoopKind.BLOCK: "get_group_id(0)", LoopKind.THREAD: "get_local_id(0)"},
    synchronized_id="OPAQUE",
    # PoCL 3.1 gives wrong results where it optimises such a kernel.
    waits_in_while="#ifdef POCL_DEVICE_ADDRESS_BITS\n__attribute__((optnone, noinline))\n#endif\n",
    barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
    copy="vstore{lanes}(vload{lanes}(0, {source}), 0, {to});",
    functions=NARROW_FUNCTIONS,
    definitions="{}",
    static_shared_bytes=math.inf,
    reserved=(
        *("barrier", "constant", "generic", "global", "half", "kernel", "local", "pipe", "private"),
        *OPENCL_FUNCTIONS.values(),
        *("rounded_div", "rounded_sqrt"),
    ),
)

DIALECTS = {"cuda": _CUDA, "rocm": _HIP, "opencl": _OPENCL}
