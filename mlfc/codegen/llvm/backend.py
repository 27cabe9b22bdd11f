"""Turns a program into the objects of an `llvm` archive."""

from collections.abc import Sequence
from functools import partial

from mlfc.codegen.aot import aot_main, interface_values
from mlfc.codegen.backend import Code, Dump
from mlfc.codegen.llvm.objects import (
    assembly,
    compile_object,
    constants_object,
    function_attributes,
    thread_pool_object,
)
from mlfc.codegen.llvm.printer import ModulePrinter
from mlfc.codegen.memory import Pool, plan_constants
from mlfc.codegen.options import Options
from mlfc.codegen.program import Program
from mlfc.codegen.render import render
from mlfc.mlf import ALIGNMENT, Blob, Linkage
from mlfc.tir.dtype import UINT8
from mlfc.tir.expr import Buffer, address
from mlfc.tir.passes import target_passes
from mlfc.tir.passes.manager import Pass
from mlfc.tir.stmt import Module

THREAD_POOL = "runtime/lib/mlfc_thread_pool.o"
_STACK_LIMIT = 4096
"""Room for any register tile, which has to be on the stack for LLVM to keep it in registers."""


class LLVMBackend:
    def __init__(self, options: Options, dump: Dump | None = None) -> None:
        self._options, self._target, self._dump = options, options.target, dump

    def passes(self) -> list[Pass]:
        keys = ["llvm", "default"] if self._target.machine.fma else ["no-fma", "llvm", "default"]
        threads = self._options.threads
        return target_passes(keys, threads=threads, alignment=ALIGNMENT, stack=_STACK_LIMIT)

    def print(self, module: Module) -> str:
        return ModulePrinter(function_attributes(self._target), self._options.threads).print(module)

    def aot(self, program: Program, workspace: Pool) -> Code:
        options = self._options
        layout = plan_constants(program.constants, ALIGNMENT)
        pool = Buffer(f"{options.prefix}_constants", (layout.size,), UINT8)
        places = {buffer: address(pool, offset) for buffer, offset in layout.offsets.items()}
        main = aot_main(program, options.prefix, workspace, places)
        interface = render("run.ll", **interface_values(program, workspace, options))
        kernels = self.print(Module((*program.kernels.functions, main), (pool,)))
        files = self._objects([interface, kernels])
        # Python brings its own workspace, and so has no use for the interface's static one.
        linked = tuple(files)[1:]
        member = self._member(2)
        files[member], start = constants_object(pool.name, layout, program.constants, self._target)
        linkage = Linkage(self._target.triple, self._target.features, linked, member, start)
        return Code(files, layout.size, linkage)

    def _member(self, number: int) -> str:
        return f"codegen/host/lib/{self._options.name}_lib{number}.o"

    def _objects(self, texts: Sequence[str]) -> dict[str, Blob]:
        files: dict[str, Blob] = {}
        for member, text in zip(map(self._member, range(len(texts))), texts, strict=True):
            if self._dump:
                self._dump("ll", member, partial(str, text))
                self._dump("asm", member, partial(assembly, text, self._target))
            files[member] = compile_object(text, self._target)
        files[THREAD_POOL] = thread_pool_object(self._target.triple)
        return files
