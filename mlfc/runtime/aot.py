"""Runs a module that has the AOT executor: one native call for each inference."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlfc.mlf.module import Module
from mlfc.runtime.memory import allocate
from mlfc.runtime.state import HostState


class _Workspace(NamedTuple):
    blocks: Sequence[object]
    pools: list[int]
    """The addresses of those, and then of any state."""


def pointer_count(module: Module) -> int:
    """How many its entry function takes: the ports, the pools, and any state."""
    return sum(map(len, module.port_bytes)) + len(module.blocks) + bool(module.states)


class AotExecutor:
    """A module's entry function, loaded, with its state and a workspace for each run under way."""

    def __init__(
        self, module: Module, main: Callable[..., int], prepare: Callable[[], None]
    ) -> None:
        self._main, self._prepare = main, prepare
        self._sizes = [block.size for block in module.blocks]
        self._state, self._has_state = HostState(module), bool(module.states)
        self._idle = [self._new_workspace()]

    def _new_workspace(self) -> _Workspace:
        blocks = [allocate(size) for size in self._sizes]
        pools = [block.ctypes.data for block in blocks]
        return _Workspace(blocks, pools + [self._state.address] * self._has_state)

    def run(self, addresses: Sequence[int]) -> int:
        """Takes the addresses of the inputs and then of the outputs, and returns the status."""
        self._prepare()
        # Taking one is a single step, so there is no lock for a fork or a signal handler to meet.
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        try:
            return int(self._main(*addresses, *workspace.pools))
        finally:
            self._idle.append(workspace)

    def reset(self) -> None:
        self._state.reset()
