"""What a back end provides, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from mlfc.codegen.memory import Pool
from mlfc.codegen.program import Program
from mlfc.mlf import Blob, Linkage
from mlfc.tir.passes.manager import Pass

Dump = Callable[[str, str, Callable[[], str]], None]
"""Is given a kind of code, a title, and a function that prints the code."""


@dataclass(frozen=True)
class Code:
    files: Mapping[str, Blob]
    constants_bytes: int
    linkage: Linkage | None = None


class Backend(Protocol):
    def passes(self) -> list[Pass]:
        """The passes that depend on the target. They follow the generic ones."""

    def aot(self, program: Program, workspace: Pool) -> Code: ...
