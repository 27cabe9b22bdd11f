"""Runs a module that has the AOT executor: one native call for each inference."""

import ctypes
from collections.abc import Sequence

from mlfc.mlf import Module
from mlfc.mlf.names import main_symbol
from mlfc.runtime.code import load_code
from mlfc.runtime.memory import allocate


class AotExecutor:
    def __init__(self, module: Module, threads: int, after_call: int | None = None) -> None:
        main = main_symbol(module.name)
        self._code = load_code(module, [main], threads, after_call)
        self._workspace = allocate(module.workspace_bytes)
        self._pool = self._workspace.ctypes.data
        carriers = bool(module.input_sizes) + bool(module.output_sizes)
        pointers = [ctypes.c_void_p] * (len(module.inputs) + len(module.outputs) + carriers + 1)
        self._main = ctypes.CFUNCTYPE(ctypes.c_int32, *pointers)(self._code[main])

    def run(self, addresses: Sequence[int]) -> int:
        """Takes the addresses of the inputs and then of the outputs, and returns the status."""
        self._code.prepare()
        return int(self._main(*addresses, self._pool))
