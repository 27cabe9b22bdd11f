"""The memory in which a loaded model keeps its state."""

import numpy as np

from mlfc.mlf.module import Module, first_state
from mlfc.runtime.memory import allocate


class HostState:
    """A module's state in this process. Room that a cache has not reached takes no memory."""

    def __init__(self, module: Module) -> None:
        self._memory = allocate(module.state_bytes, sparse=True)
        self._first = np.frombuffer(first_state(module.states), np.uint8)
        self.address = self._memory.ctypes.data
        self.reset()

    def reset(self) -> None:
        self._memory[: self._first.size] = self._first
