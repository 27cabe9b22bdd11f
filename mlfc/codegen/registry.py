"""The back end of each kind of target."""

from collections.abc import Callable

from mlfc.codegen.c.backend import CBackend
from mlfc.codegen.gpu.backend import GPUBackend
from mlfc.codegen.llvm.backend import LLVMBackend
from mlfc.codegen.options import Options
from mlfc.codegen.protocol import Backend, Dump

_BACKENDS: dict[str, Callable[[Options, Dump | None], Backend]] = {
    "llvm": LLVMBackend,
    "c": CBackend,
    "cuda": GPUBackend,
    "rocm": GPUBackend,
    "opencl": GPUBackend,
    "vulkan": GPUBackend,
}


def backend_for(options: Options, dump: Dump | None = None) -> Backend:
    """A new back end for one build."""
    return _BACKENDS[options.target.kind](options, dump)
