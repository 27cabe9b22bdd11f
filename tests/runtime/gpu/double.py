"""Builds the doubles of the CUDA driver and the HIP runtime, and the kernels that they run."""

import ctypes
import functools
import re
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np

from mlfc.codegen.gpu import compilers
from mlfc.codegen.gpu.hiprtc import compile_hip
from mlfc.runtime.gpu import cuda, rocm
from tests.external import tool

HERE = Path(__file__).parent
platform = cuda
"""`cuda` or `rocm`, as the test's target says."""


def driver_in_use():
    return platform.driver()


class Double:
    def __init__(self, folder, source="fake_cuda.cpp", name="libcuda.so.1"):
        self.folder, self.path = folder, folder / name
        # Both doubles have the same symbols, and each must keep to its own.
        flags = "-O1", "-Wl,-Bsymbolic", "-fno-gnu-unique"
        self._compile(*flags, HERE / source, "-o", self.path, "-ldl")
        self._library = ctypes.CDLL(self.path)
        self._library.fake_context.restype = ctypes.c_void_p

    @staticmethod
    def _compile(*arguments, **options):
        command = [tool("g++"), "-std=c++17", "-shared", "-fPIC", *arguments]
        subprocess.run(command, check=True, **options)

    def add(self, source, image, *flags):
        """Lets the double answer that PTX or code object with the kernels of its source."""
        library = self.folder / f"{zlib.adler32(image)}-{len(image)}.so"
        if library.exists():
            return
        names = re.findall(r'(?m)^extern "C" __global__ void \S+ (\w+)', source)
        text = source + "".join(f"\nFAKE_EXPORT({name})" for name in names)
        # A GPU faults on a vector that is not aligned, and so must this.
        flags = [
            *flags,
            "-O1",
            "-w",
            "-ffp-contract=off",
            "-fno-strict-aliasing",
            "-fsanitize=alignment",
        ]
        flags += ["-fsanitize-undefined-trap-on-error", "-include", HERE / "kernel_prelude.h"]
        self._compile(*flags, "-xc++", "-", "-o", library, input=text.encode())

    def calls(self, name):
        return self._library.fake_calls(name.encode())

    def new_context(self):
        return self._library.fake_context()

    def move_to_pool(self, array, device):
        self._library.fake_pool(ctypes.c_uint64(array.address), device)


class HipDouble(Double):
    def __init__(self, folder):
        super().__init__(folder, "fake_hip.cpp", "libamdhip64.so.7")
        self._compile_hip = functools.lru_cache(16)(compile_hip)

    def _compile_for_both(self, source, mcpu):
        code = self._compile_hip(source, mcpu)
        self.add(source.replace("#include <hip/hip_runtime.h>", ""), code.image, "-DFAKE_HIP")
        return code

    def install(self, monkeypatch):
        """Puts it in the runtime's place, for this process and for its children."""
        monkeypatch.setattr(compilers, "compile_hip", self._compile_for_both)
        monkeypatch.setattr(rocm, "rocm_libraries", lambda _: [str(self.path)])
        monkeypatch.setattr(sys.modules[__name__], "platform", rocm)
        monkeypatch.setenv("FAKE_CUDA_KERNELS", str(self.folder))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(self.folder), prepend=":")


class CudaArray:
    """A copy of an array in the current context, made through whichever driver is in use."""

    def __init__(self, array, **fields):
        self._like, driver = np.ascontiguousarray(array), driver_in_use()
        self.shape = array.shape
        self.address = driver.handle("cuMemAlloc_v2", array.nbytes)
        driver("cuMemcpyHtoDAsync_v2", self.address, self._like.ctypes.data, array.nbytes, None)
        driver("cuStreamSynchronize", None)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (self.address, False),
            **fields,
        }

    def get(self):
        array, driver = np.empty_like(self._like), driver_in_use()
        driver("cuMemcpyDtoHAsync_v2", array.ctypes.data, self.address, array.nbytes, None)
        driver("cuStreamSynchronize", None)
        return array
