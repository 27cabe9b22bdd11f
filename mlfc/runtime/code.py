"""Brings a module's functions into this process, whichever back end wrote them."""

import ctypes
from collections.abc import Sequence

from mlfc.mlf import Module
from mlfc.runtime.compiler import CompiledCode
from mlfc.runtime.linker import LinkedCode

Hook = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64)
"""The C type of a function that an instrumented module calls after each kernel."""


def load_code(
    module: Module, symbols: Sequence[str], threads: int, after_call: int | None = None
) -> LinkedCode | CompiledCode:
    """The module's functions, ready to call: its objects linked, or else its C compiled.

    `after_call` is the address of a `Hook` to run after each kernel of the AOT executor.
    """
    if module.linkage:
        return LinkedCode(module, symbols, threads, after_call)
    return CompiledCode(module, symbols, after_call)
