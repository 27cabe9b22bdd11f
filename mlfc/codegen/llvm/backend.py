"""Turns a program into the objects of an `llvm` archive."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial

from mlfc.codegen.constants import write_constants
from mlfc.codegen.executors import host_executable
from mlfc.codegen.llvm.accessors import with_llvm_accessors
from mlfc.codegen.llvm.cpu_check import check_text, guarded, plainest
from mlfc.codegen.llvm.elf import merged
from mlfc.codegen.llvm.matrices import needed_features
from mlfc.codegen.llvm.narrow import NarrowBody
from mlfc.codegen.llvm.objects import (
    assembly,
    blank_constants_object,
    compile_object,
    function_attributes,
    thread_pool_object,
)
from mlfc.codegen.llvm.printer import PRINTABLE, FunctionBody, ModulePrinter
from mlfc.codegen.llvm.wasm import WasmBody
from mlfc.codegen.memory import plan_constants
from mlfc.codegen.options import Options
from mlfc.codegen.program import KernelCode, Program
from mlfc.codegen.protocol import Code, Dump, EntryFile, Executable
from mlfc.codegen.render import render
from mlfc.errors import UnsupportedError
from mlfc.mlf import ALIGNMENT, Blob, Linkage
from mlfc.support.threads import side_by_side
from mlfc.target.probes import probe_for
from mlfc.target.triples import has_threads, is_elf64, pointer_bytes
from mlfc.tir.dtype import UINT8, Array
from mlfc.tir.expr import Buffer, Expr, address
from mlfc.tir.passes import target_passes
from mlfc.tir.passes.hoist_sizes import HoistSizes
from mlfc.tir.passes.manager import Pass
from mlfc.tir.passes.pick import PickGathers
from mlfc.tir.passes.transpose import TransposeGathers
from mlfc.tir.stmt import Function, LoopModule

THREAD_POOL = "runtime/lib/mlfc_thread_pool.o"
_STACK_LIMIT = 4096
"""Room for any register tile, which has to be on the stack for LLVM to keep it in registers."""
_NARROW_MEMORY = 1 << 31
_BODIES: dict[str | None, type[FunctionBody]] = {"armv7": NarrowBody, "wasm32": WasmBody}


class LLVMBackend:
    """The `Backend` and the `HostPrinter` of the target `llvm`."""

    printable = PRINTABLE

    def __init__(self, options: Options, dump: Dump | None = None) -> None:
        self._options, self._target, self.dump = options, options.target, dump
        self._pool = Buffer(f"{options.prefix}_constants", (0,), UINT8)
        """Only its address is used, so it needs no size."""

    def passes(self) -> list[Pass]:
        target = self._target
        unfused = [] if target.machine.fma else ["no-fma"]
        # 32-bit Arm's NEON lacks much that AArch64's has, so it has keys of its own.
        features = [f"armv7-{x}" if target.arch == "armv7" else x for x in target.features]
        keys = [
            *features,
            *unfused,
            *["narrow"] * (pointer_bytes(target.triple) == 4),
            "llvm",
            "default",
        ]
        threads = self._options.threads
        passes = target_passes(keys, threads=threads, alignment=ALIGNMENT, stack=_STACK_LIMIT)
        return [TransposeGathers(), PickGathers(), HoistSizes(), *passes]

    def print(self, module: LoopModule) -> str:
        width = pointer_bytes(self._target.triple)
        body = _BODIES.get(self._target.arch, FunctionBody)
        printer = ModulePrinter(function_attributes(self._target), self._options.threads, body)
        return with_llvm_accessors(printer.print(module), width)

    def compile_kernel(self, function: Function) -> KernelCode:
        return self._compiled(self.print(LoopModule((function,))))

    def executable(self, program: Program) -> Executable:
        executable = host_executable(program, self, self._options)
        ports = sum(port.buffer.nbytes for port in (*program.inputs, *program.outputs))
        own = executable.code.constants_bytes + executable.workspace_bytes + program.state_bytes
        if pointer_bytes(self._target.triple) == 4 and own + ports >= _NARROW_MEMORY:
            raise UnsupportedError(
                f"the model needs {own + ports:,} bytes, and {self._target.triple} can count on "
                "only 2 GiB; quantise it, give smaller sizes, or compile for a 64-bit machine"
            )
        return executable

    def addresses(self, constants: Mapping[Buffer, Array]) -> dict[Buffer, Expr]:
        offsets = plan_constants(constants, ALIGNMENT).offsets
        return {buffer: address(self._pool, offset) for buffer, offset in offsets.items()}

    def code(
        self,
        entry: EntryFile,
        kernels: Mapping[Function, KernelCode],
        callers: Sequence[Function],
        constants: Mapping[Buffer, Array],
    ) -> Code:
        target, layout = self._target, plan_constants(constants, ALIGNMENT)
        texts = [x.text for x in kernels.values()]
        features = [needed_features(x, texts) for x in (target, *self._options.fallbacks)]
        files: dict[str, Blob] = {}

        def write_objects() -> None:
            # All but the kernels may run before the CPU has been checked.
            plain = copy(self)
            plain._target = plainest(target)
            first, last = plain._around_kernels(entry, callers, features)
            files[self._member(0)] = plain._joined(self._member(0), [first])
            files[self._member(1)] = self._joined(self._member(1), [*kernels.values(), last])
            if has_threads(target.triple):
                files[THREAD_POOL] = thread_pool_object(target.triple)

        if constants:
            member = self._member(2)
            image, start = blank_constants_object(self._pool.name, layout.size, target)
            # Neither LLVM nor NumPy holds the interpreter's lock, so they run side by side.
            fill = partial(write_constants, constants, layout.offsets, image[start:])
            side_by_side([partial(write_objects), fill])
            files[member] = image.data.toreadonly()
        else:
            write_objects()
            member, start = None, 0
        # Python brings its own workspace and finds functions by symbol, so it needs no entry file.
        linked = tuple(x for x in tuple(files)[1:] if x != member)
        common = tuple(x for x in features[0] if all(x in other for other in features))
        linkage = Linkage(target.triple, common, linked, member, start)
        return Code(files, layout.size, linkage)

    def _around_kernels(
        self, entry: EntryFile, callers: Sequence[Function], features: Sequence[Sequence[str]]
    ) -> tuple[KernelCode, KernelCode]:
        """The entry file and the callers, which refuse a CPU that has none of those `features`."""
        name, triple = self._options.name, self._target.triple

        def printed(functions: Sequence[Function], *linked: Buffer) -> str:
            if probe_for(triple, features[-1]):
                functions = [guarded(x, name) for x in functions]
            return self.print(LoopModule(tuple(functions), linked))

        first = _after(render(f"{entry.template}.ll", **entry.values), printed(entry.functions))
        last = _after(check_text(name, triple, features), printed(callers, self._pool))
        return self._compiled(first), self._compiled(last)

    def _member(self, number: int) -> str:
        return f"codegen/host/lib/{self._options.file_stem}{number}.o"

    def _compiled(self, text: str) -> KernelCode:
        """Only 64-bit ELF objects can be merged, so elsewhere the text waits for the others."""
        merges = is_elf64(self._target.triple)
        return KernelCode(text, binary=compile_object([text], self._target) if merges else None)

    def _joined(self, member: str, parts: Sequence[KernelCode]) -> bytes:
        for text in (part.text for part in parts):
            if self.dump:
                self.dump("ll", member, partial(str, text))
                self.dump("asm", member, partial(assembly, text, self._target))
        objects = [part.binary for part in parts if part.binary]
        return merged(objects) if objects else compile_object([x.text for x in parts], self._target)


def _after(head: str, text: str) -> str:
    """Both as one module, in which LLVM allows a function only one declaration or definition."""
    known = set(re.findall(r"(?m)^(?:declare|define) .*?@(\w+)\(", head))
    return head + re.sub(r"(?m)^declare .*?@(\w+)\(.*", lambda x: x[0] * (x[1] not in known), text)
