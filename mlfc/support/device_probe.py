"""A script that exits with the reason why a GPU driver has no device to offer, or with 0.

It runs in a process of its own and imports nothing from mlfc. Starting a driver adds threads and
signal handlers to a process, and a broken driver can crash it.
"""

import ctypes
import ctypes.util
import runpy
import sys
from pathlib import Path

_CL_DEVICE_TYPE_ALL = ctypes.c_uint64(0xFFFFFFFF)


def _cuda() -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "the NVIDIA driver (libcuda.so.1) is not installed"
    count = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return f"the NVIDIA driver does not start (CUDA error {status})"
    return None if count.value else "the NVIDIA driver finds no device"


def _rocm() -> str | None:
    paths = runpy.run_path(str(Path(__file__).with_name("rocm_paths.py")))
    for path in paths["rocm_libraries"]("amdhip64"):
        try:
            runtime = ctypes.CDLL(path)
        except OSError:
            continue
        count = ctypes.c_int()
        if status := runtime.hipGetDeviceCount(ctypes.byref(count)):
            return f"the HIP runtime finds no device (HIP error {status})"
        return None if count.value else "the HIP runtime finds no device"
    return "the HIP runtime (libamdhip64.so) is not installed"


def _opencl() -> str | None:
    try:
        loader = ctypes.CDLL(ctypes.util.find_library("OpenCL") or "libOpenCL.so.1")
    except OSError:
        return "the OpenCL loader (libOpenCL.so.1) is not installed"
    count = ctypes.c_uint32()
    if loader.clGetPlatformIDs(0, None, ctypes.byref(count)) or not count.value:
        return "no OpenCL platform is installed"
    platforms = (ctypes.c_void_p * count.value)()
    loader.clGetPlatformIDs(count, platforms, None)
    for platform in map(ctypes.c_void_p, platforms):
        status = loader.clGetDeviceIDs(platform, _CL_DEVICE_TYPE_ALL, 0, None, ctypes.byref(count))
        if status == 0 and count.value:
            return None
    return "no OpenCL platform has a device"


def _vulkan() -> str | None:
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return "the Vulkan loader (libvulkan.so.1) is not installed"
    # A VkInstanceCreateInfo that has only its type.
    request, instance, count = (ctypes.c_uint32 * 16)(1), ctypes.c_void_p(), ctypes.c_uint32()
    if status := loader.vkCreateInstance(request, None, ctypes.byref(instance)):
        return f"no Vulkan driver starts (Vulkan error {status})"
    loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
    return None if count.value else "no Vulkan driver has a device"


if __name__ == "__main__":
    sys.exit({"cuda": _cuda, "rocm": _rocm, "opencl": _opencl, "vulkan": _vulkan}[sys.argv[1]]())
