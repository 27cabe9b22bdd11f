"""What a pass is, and running a list of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from mlfc.tir import verify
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
    """The module after each pass in turn. `observe` also sees it as it was given."""

    def reached(title: str) -> None:
        if observe:
            observe(title, partial(module_text, module))
        for function in module.functions if verify.every_step else ():
            verify.verify_function(function, module.globals)

    reached("as lowered")
    for run in passes:
        module = run(module)
        reached(f"after {type(run).__name__}")
    return module
