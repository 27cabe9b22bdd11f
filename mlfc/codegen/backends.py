"""The back end of each kind of target."""

from collections.abc import Callable

from mlfc.codegen.backend import Backend, Dump
from mlfc.codegen.c.backend import CBackend
from mlfc.codegen.llvm.backend import LLVMBackend
from mlfc.codegen.options import Options

_BACKENDS: dict[str, Callable[[Options, Dump | None], Backend]] = {
    "llvm": LLVMBackend,
    "c": CBackend,
}


def backend_for(options: Options, dump: Dump | None = None) -> Backend:
    return _BACKENDS[options.target.kind](options, dump)
