"""Both hosts, and the double, agree with HIP's own headers and libraries."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mlfc.codegen.gpu import hiprtc, hiprtc_process
from mlfc.runtime.gpu import hip_api, rocm, streams
from mlfc.runtime.gpu.driver_api import NO_SUCH_THING, POINTER_DEVICE, SHARED
from tests.external import tool
from tests.hip_kernels import header_flags, require_hiprtc

HERE, HOST = Path(__file__).parent, Path(rocm.__file__).with_name("c")
OWN_NAMES = {SHARED[x][0] if x in SHARED else x: y for x, y in hip_api.SIGNATURES.items()}
_ATTRIBUTES = {
    "max_threads": "MaxThreadsPerBlock",
    "shared_bytes": "MaxSharedMemoryPerBlock",
    "warp_size": "WarpSize",
    "clock_khz": "ClockRate",
    "compute_units": "MultiprocessorCount",
}

# On 64-bit Linux, two prototypes are called alike if their integers and pointers have one width.
_PRELUDE = """
#include <hip/hiprtc.h>
#include <type_traits>
#include "fake_hip.cpp"
template <int...> struct Widths;
template <typename R, typename... P> Widths<sizeof(R), sizeof(P)...>* widths(R (*)(P...));
#define TAKES(name, ...) \\
  static_assert(std::is_same_v<decltype(widths(name)), Widths<4, __VA_ARGS__>*>);
#define AS(name, parameters) \\
  static_assert(std::is_same_v<decltype(widths(name)), decltype(widths((int(*) parameters)0))>);
#define BOTH(cuda, hip, parameters) AS(hip, parameters)
namespace host {
// C++ also has templates of these two.
hipError_t (*hipMalloc)(void**, size_t) = ::hipMalloc;
hipError_t (*hipHostMalloc)(void**, size_t, unsigned) = ::hipHostMalloc;
"""


def c_declarations():
    """All that mlfc_rocm.c declares of HIP, and the start of mlfc_streams.h, as C++."""
    own, shared = ((HOST / x).read_text() for x in ("mlfc_rocm.c", "mlfc_streams.h"))
    own = own[own.index("/* The flags") : own.index("#define OWN(")]
    return own + shared[shared.index("enum {") : shared.index("#define SHARED_POINTER")]


@pytest.mark.slow
def test_every_prototype_layout_and_constant_is_the_headers():
    signatures = {**OWN_NAMES, **hiprtc_process.SIGNATURES}
    lines = [f"TAKES({x}, {str([*map(ctypes.sizeof, y)])[1:-1]})" for x, y in signatures.items()]
    lines += [c_declarations(), "SHARED_ENTRY_POINTS(BOTH) ENTRY_POINTS(AS)"]
    attributes = {k: f"hipDeviceAttribute{v}" for k, v in _ATTRIBUTES.items()}
    arch = "offsetof(hipDeviceProp_tR0600, gcnArchName)"
    images = "hipErrorInvalidImage", "hipErrorNoBinaryForGpu", "hipErrorSharedObjectInitFailed"
    c_images = "INVALID_IMAGE", "NO_BINARY", "OBJECT_INIT_FAILED"
    # What the header says, and then what Python and C do.
    facts = [
        ("hipHostMallocMapped | hipHostMallocCoherent", rocm.HipSession.mapped, "MAPPED"),
        ("hipStreamNonBlocking", streams.NON_BLOCKING, "NON_BLOCKING"),
        ("hipEventDisableTiming", streams.NO_TIMING, "NO_TIMING"),
        ("HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL", POINTER_DEVICE, "POINTER_DEVICE"),
        ("HIP_POINTER_ATTRIBUTE_BUFFER_ID", hip_api.POINTER_BUFFER_ID, "POINTER_BUFFER_ID"),
        ("hipErrorInvalidValue", NO_SUCH_THING[0], "INVALID_VALUE"),
        *zip(images, hip_api.WRONG_IMAGE, c_images, strict=True),
        *((attributes[x], number) for x, number in hip_api.HipDriver.attributes.items()),
        ("sizeof(hipDeviceProp_tR0600)", ctypes.sizeof(hip_api.Properties), "sizeof(properties)"),
        (arch, hip_api.Properties.processor.offset, "offsetof(properties, processor)"),
        ("sizeof(hipKernelNodeParams)", ctypes.sizeof(rocm.KernelNode), "sizeof(kernel_node)"),
    ]
    for name, _ in rocm.KernelNode._fields_:
        offsets = (f"offsetof({x}, {name})" for x in ("hipKernelNodeParams", "kernel_node"))
        facts.append((*offsets, getattr(rocm.KernelNode, name).offset))
    lines += [f"static_assert((int)({x}) == {y});" for x, *ours in facts for y in ours]
    flags = "-std=c++17", "-fsyntax-only", "-w", "-DFAKE_HIP_HEADER", f"-I{HERE}", *header_flags()
    source = "\n".join([_PRELUDE, *lines, "}"])
    subprocess.run([tool("g++"), *flags, "-xc++", "-"], input=source, text=True, check=True)


def test_the_real_runtime_has_every_entry_point():
    require_hiprtc()
    names = [*OWN_NAMES, "hipGetErrorName"]
    folder = Path(hiprtc.find_library()).parent
    script = "import ctypes, sys; x = ctypes.CDLL(sys.argv[1]); [x[y] for y in sys.argv[2:]]"
    library = min(folder.glob("libamdhip64.so*"))
    subprocess.run([sys.executable, "-I", "-S", "-c", script, library, *names], check=True)


_FOR_THE_DEVICE = """
import ctypes, sys
ctypes.CDLL("libamdhip64.so")
hiprtc, program, size = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p(), ctypes.c_size_t()
hiprtc.hiprtcCreateProgram(ctypes.byref(program), b"__global__ void k() {}", b"k", 0, None, None)
assert not hiprtc.hiprtcCompileProgram(program, 0, None)
hiprtc.hiprtcGetCodeSize(program, ctypes.byref(size))
hiprtc.hiprtcGetCode(program, code := ctypes.create_string_buffer(size.value))
sys.stdout.buffer.write(code.raw)
"""


def test_hiprtc_finds_the_processor_where_the_double_puts_it(built_hip_double, tmp_path):
    """Headers before ROCm 6 lack `hipDeviceProp_tR0600`, but hiprtc reads one if given no -mcpu."""
    (tmp_path / "libamdhip64.so").symlink_to(built_hip_double.path)
    command = [sys.executable, "-I", "-S", "-c", _FOR_THE_DEVICE, hiprtc.find_library()]
    variables = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    code = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout
    assert b"amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-" in code
