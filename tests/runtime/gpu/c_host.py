"""The C host of a CUDA or ROCm archive, loaded into this process and called as a `Model` is."""

import ctypes

import numpy as np

from mlfc.errors import ArchiveError, InputError
from mlfc.runtime.sizes import input_sizes, trimmed
from tests.c_programs import link, unpack
from tests.runtime.gpu.double import driver_in_use

# The host must open the same driver as Python has.
_SHIM = """
void* __real_dlopen(const char*, int);
void* __wrap_dlopen(const char* name, int flags) { return (void)name, __real_dlopen("%s", flags); }
"""


def _pointers(arrays):
    addresses = [x.ctypes.data if isinstance(x, np.ndarray) else x.address for x in arrays]
    return (ctypes.c_void_p * len(addresses))(*addresses)


class CHost:
    def __init__(self, library, folder):
        self.module = library.module
        unpack(folder, library)
        (folder / "shim.c").write_text(_SHIM % driver_in_use().library._name)
        flags = "-shared", "-fPIC", "-Wl,--wrap=dlopen,--no-as-needed", "-ldl"
        self.code = ctypes.CDLL(link(folder, "shim.c", *flags))
        self.code.tvmgen_default_error.restype = ctypes.c_char_p
        self._names = [x.name for x in (*self.module.input_sizes, *self.module.output_sizes)]
        self._dims = (ctypes.c_int64 * len(self._names))()

    def _call(self, name, *args):
        status = getattr(self.code, f"tvmgen_default_{name}")(*args)
        if status < 0:
            raise ArchiveError(self.code.tvmgen_default_error().decode())
        if status:
            raise InputError(self.module.fault(status))

    def run(self, inputs, outputs=None, stream=None, sizes=None):
        module, dims = self.module, [self._dims] * bool(self._names)
        arrays = [inputs[x.name] for x in module.inputs]
        for name, size in (sizes or input_sizes(module, arrays)).items():
            self._dims[self._names.index(name)] = size
        outputs = outputs or {x.name: np.empty(x.shape, x.dtype) for x in module.outputs}
        ports = _pointers(arrays), _pointers(outputs[x.name] for x in module.outputs)
        if stream is not None:
            self._call("enqueue", *ports, *dims, ctypes.c_void_p(stream))
            return outputs
        self._call("run", *ports, *dims)
        sizes = dict(zip(self._names, self._dims, strict=True))
        return {x.name: trimmed(outputs[x.name], x, sizes) for x in module.outputs}

    def synchronize(self):
        self._call("synchronize", *[self._dims] * bool(self._names))
        return {x.name: self._dims[self._names.index(x.name)] for x in self.module.output_sizes}

    def release(self):
        self._call("release")

    def reset(self):
        self._call("reset")
