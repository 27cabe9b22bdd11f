"""Turns a program into the two source files of a `c` archive."""

from collections.abc import Mapping, Sequence
from functools import partial

from mlfc.codegen.aot import aot_main, interface_values
from mlfc.codegen.backend import Code, Dump
from mlfc.codegen.c.literals import array_definition
from mlfc.codegen.c.printer import Printer
from mlfc.codegen.memory import Pool, plan_constants
from mlfc.codegen.options import Options
from mlfc.codegen.program import Program
from mlfc.codegen.render import render
from mlfc.mlf import Blob
from mlfc.tir.dtype import Array
from mlfc.tir.expr import Buffer, address
from mlfc.tir.passes import target_passes
from mlfc.tir.passes.manager import Pass
from mlfc.tir.stmt import Function

_STACK_LIMIT = 256
"""Room for a register tile. Anything larger goes in the workspace, where it is accounted for."""


class CBackend:
    def __init__(self, options: Options, dump: Dump | None = None) -> None:
        self._options, self._dump = options, dump

    def passes(self) -> list[Pass]:
        alignment = self._options.workspace_alignment
        keys = ["c", "no-fma", "default"]
        if "smlad" in self._options.target.machine.dot_products:
            keys.insert(0, "arm-dsp")
        return target_passes(keys, threads=1, alignment=alignment, stack=_STACK_LIMIT)

    def print(self, functions: Sequence[Function], constants: Mapping[Buffer, Array]) -> str:
        defined = {
            buffer: array_definition(f"constant{number}", array, "MLFC_CONSTANT")
            for number, (buffer, array) in enumerate(constants.items())
        }
        printer = Printer({buffer: name for buffer, (_, name) in defined.items()})
        return render(
            "kernels.c",
            options=self._options,
            functions=[printer.function(function) for function in functions],
            helpers=printer.helpers,
            constants=[definition for definition, _ in defined.values()],
        )

    def aot(self, program: Program, workspace: Pool) -> Code:
        options = self._options
        places = {buffer: address(buffer) for buffer in program.constants}
        main = aot_main(program, options.prefix, workspace, places, after_call="MLFC_AFTER_CALL")
        head = Printer({}).function(main).partition(" {")[0]
        interface = render("run.c", main_head=head, **interface_values(program, workspace, options))
        kernels = self.print([*program.kernels.functions, main], program.constants)
        size = plan_constants(program.constants, options.constants_alignment).size
        return Code(self._sources([interface, kernels]), size)

    def _sources(self, texts: Sequence[str]) -> dict[str, Blob]:
        files: dict[str, Blob] = {}
        for number, text in enumerate(texts):
            member = f"codegen/host/src/{self._options.name}_lib{number}.c"
            if self._dump:
                self._dump("c", member, partial(str, text))
            files[member] = text.encode()
        return files
