"""Brings a module's functions into this process, whichever back end wrote them."""

from collections.abc import Sequence

from mlfc.mlf import Module
from mlfc.runtime.compiler import CompiledCode
from mlfc.runtime.linker import LinkedCode


def load_code(module: Module, symbols: Sequence[str], threads: int) -> LinkedCode | CompiledCode:
    return LinkedCode(module, symbols, threads) if module.linkage else CompiledCode(module, symbols)
