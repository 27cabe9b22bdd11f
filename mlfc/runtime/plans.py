"""What the shapes of its inputs decide about a run, worked out once for each set of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlfc.mlf.module import Module
from mlfc.runtime.inputs import addresses, check_outputs
from mlfc.runtime.sizes import foreseen_sizes, front, input_sizes, room_for, trimmed

_MAX_COPIED_BYTES = 1 << 13
"""Arrays of this size are copied in less time than Python takes to find their addresses."""


class _Frame(NamedTuple):
    """The arrays of one call, and the addresses that the module takes."""

    inputs: Sequence[NDArray[Any]]
    outputs: dict[str, NDArray[Any]]
    found: NDArray[np.int64]
    places: list[int]


class RunPlan:
    """Runs a module on inputs that have the shapes and the types of `arrays`."""

    def __init__(self, module: Module, arrays: Sequence[NDArray[Any]]) -> None:
        self._module, self._sizes = module, input_sizes(module, arrays)
        self._sizes |= foreseen_sizes(module, self._sizes)
        self._given = np.array([self._sizes[x.name] for x in module.input_sizes], np.int64)
        self._rooms = [(x.name, room_for(x, self._sizes), x.dtype) for x in module.outputs]
        # A run takes the frame out while it uses it, so that no other thread or handler can.
        self._kept: list[_Frame] = []
        written = (math.prod(room) * dtype.itemsize for _, room, dtype in self._rooms)
        if sum(x.nbytes for x in arrays) + sum(written) <= _MAX_COPIED_BYTES:
            self._kept.append(self._frame([np.empty_like(x) for x in arrays]))

    def run(
        self, arrays: Sequence[NDArray[Any]], call: Callable[[list[int]], None]
    ) -> dict[str, NDArray[Any]]:
        """The outputs, in new arrays."""
        try:
            frame = self._kept.pop()
        except IndexError:
            frame = None
        if frame is None:
            frame = self._frame(arrays)
            call(frame.places)
            return self._trimmed(frame.outputs, frame.found)
        try:
            inputs, outputs, found, places = frame
            for n, array in enumerate(arrays):
                inputs[n][...] = array
            call(places)
            return self._trimmed({name: x.copy() for name, x in outputs.items()}, found)
        finally:
            self._kept.append(frame)

    def run_into(
        self,
        outputs: Mapping[str, Any],
        arrays: Sequence[NDArray[Any]],
        call: Callable[[list[int]], None],
    ) -> dict[str, NDArray[Any]]:
        """Like `run`, in the caller's arrays where it gives some. One with room to spare is cut."""
        module = self._module
        inputs = {info.name: x for info, x in zip(module.inputs, arrays, strict=True)}
        check_outputs(outputs, module.outputs, [room for _, room, _ in self._rooms], inputs)
        frame = self._frame(arrays, outputs)
        call(frame.places)
        sizes = self._sizes_with(frame.found)
        return {
            x.name: (front if x.name in outputs else trimmed)(frame.outputs[x.name], x, sizes)
            for x in module.outputs
        }

    def _frame(self, inputs: Sequence[NDArray[Any]], own: Mapping[str, Any] = {}) -> _Frame:
        outputs = {
            name: own[name] if name in own else np.empty(room, dtype)
            for name, room, dtype in self._rooms
        }
        given, found = self._given, np.zeros(len(self._module.output_sizes), np.int64)
        passed = [*inputs, *[given][: given.size], *outputs.values(), *[found][: found.size]]
        return _Frame(inputs, outputs, found, addresses(passed))

    def _trimmed(
        self, outputs: dict[str, NDArray[Any]], found: NDArray[np.int64]
    ) -> dict[str, NDArray[Any]]:
        if not found.size:
            return outputs
        sizes = self._sizes_with(found)
        return {x.name: trimmed(outputs[x.name], x, sizes) for x in self._module.outputs}

    def _sizes_with(self, found: NDArray[np.int64]) -> dict[str, int]:
        names = (size.name for size in self._module.output_sizes)
        return self._sizes | dict(zip(names, found.tolist(), strict=True))
