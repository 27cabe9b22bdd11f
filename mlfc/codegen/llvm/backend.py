"""Turns a program into the objects of an `llvm` archive."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from mlfc.codegen.llvm.accessors import with_llvm_accessors
from mlfc.codegen.llvm.objects import (
    assembly,
    blank_constants_object,
    compile_object,
    function_attributes,
    thread_pool_object,
)
from mlfc.codegen.llvm.printer import ModulePrinter
from mlfc.codegen.memory import Pool, plan_constants
from mlfc.codegen.options import Options
from mlfc.codegen.protocol import Code, Dump, EntryFile
from mlfc.codegen.render import render
from mlfc.mlf import ALIGNMENT, Blob, Linkage
from mlfc.support.threads import side_by_side
from mlfc.target.triples import is_bare_metal
from mlfc.tir.dtype import UINT8, Array
from mlfc.tir.expr import Buffer, Expr, address
from mlfc.tir.passes import target_passes
from mlfc.tir.passes.manager import Pass
from mlfc.tir.passes.pick import PickGathers
from mlfc.tir.passes.transpose import TransposeGathers
from mlfc.tir.stmt import Function, LoopModule

THREAD_POOL = "runtime/lib/mlfc_thread_pool.o"
_STACK_LIMIT = 4096
"""Room for any register tile, which has to be on the stack for LLVM to keep it in registers."""


class LLVMBackend:
    def __init__(self, options: Options, dump: Dump | None = None) -> None:
        self._options, self._target, self.dump = options, options.target, dump
        self._pool = Buffer(f"{options.prefix}_constants", (0,), UINT8)
        """Only its address is used, so it needs no size."""

    def passes(self) -> list[Pass]:
        unfused = [] if self._target.machine.fma else ["no-fma"]
        keys = [*self._target.features, *unfused, "llvm", "default"]
        threads = self._options.threads
        passes = target_passes(keys, threads=threads, alignment=ALIGNMENT, stack=_STACK_LIMIT)
        return [TransposeGathers(), PickGathers(), *passes]

    def print(self, module: LoopModule) -> str:
        printer = ModulePrinter(function_attributes(self._target), self._options.threads)
        return with_llvm_accessors(printer.print(module))

    def addresses(self, constants: Mapping[Buffer, Array]) -> dict[Buffer, Expr]:
        offsets = plan_constants(constants, ALIGNMENT).offsets
        return {buffer: address(self._pool, offset) for buffer, offset in offsets.items()}

    def code(
        self, entry: EntryFile, functions: Sequence[Function], constants: Mapping[Buffer, Array]
    ) -> Code:
        target, layout = self._target, plan_constants(constants, ALIGNMENT)
        first = render(f"{entry.template}.ll", **entry.values) + self.print(
            LoopModule(entry.functions)
        )
        texts = [first, self.print(LoopModule(tuple(functions), (self._pool,)))]
        files: dict[str, Blob] = {}
        if constants:
            member = self._member(len(texts))
            image, start = blank_constants_object(self._pool.name, layout.size, target)
            # Neither LLVM nor NumPy holds the interpreter's lock, so the two run side by side.
            fill: Callable[[], None] = partial(_fill, image[start:], layout, constants)
            side_by_side([lambda: files.update(self._objects(texts)), fill])
            files[member] = image.data.toreadonly()
        else:
            files, member, start = self._objects(texts), None, 0
        # Python brings its own workspace and finds functions by symbol, so it needs no glue.
        linked = tuple(x for x in tuple(files)[1:] if x != member)
        linkage = Linkage(target.triple, target.features, linked, member, start)
        return Code(files, layout.size, linkage)

    def _member(self, number: int) -> str:
        return f"codegen/host/lib/{self._options.file_stem}{number}.o"

    def _objects(self, texts: Sequence[str]) -> dict[str, Blob]:
        files: dict[str, Blob] = {}
        for member, text in zip(map(self._member, range(len(texts))), texts, strict=True):
            if self.dump:
                self.dump("ll", member, partial(str, text))
                self.dump("asm", member, partial(assembly, text, self._target))
            files[member] = compile_object(text, self._target)
        if not is_bare_metal(self._target.triple):
            files[THREAD_POOL] = thread_pool_object(self._target.triple)
        return files


def _fill(memory: Array, layout: Pool, arrays: Mapping[Buffer, Array]) -> None:
    for buffer, offset in layout.offsets.items():
        place = memory[offset:][: buffer.nbytes]
        place.view(buffer.dtype.numpy).reshape(buffer.shape)[...] = arrays[buffer]
