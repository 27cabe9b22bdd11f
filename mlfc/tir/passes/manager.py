"""What a pass is, and running a list of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from mlfc.tir.stmt import Function, LoopModule
from mlfc.tir.text import module_text

Pass = Callable[[LoopModule], LoopModule]

Observer = Callable[[str, Callable[[], str]], None]
"""Is given a title, and a function that prints the IR as it stands under that title."""


class FunctionPass(ABC):
    """A pass that rewrites each function on its own."""

    def __call__(self, module: LoopModule) -> LoopModule:
        return replace(module, functions=tuple(map(self.run, module.functions)))

    @abstractmethod
    def run(self, function: Function) -> Function: ...


def run_passes(
    module: LoopModule, passes: Iterable[Pass], observe: Observer | None = None
) -> LoopModule:
    for run in passes:
        module = run(module)
        if observe:
            observe(f"after {type(run).__name__}", partial(module_text, module))
    return module
