"""A model that can be run, whichever executor runs it. Wheels ship this too."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from mlfc.errors import InputError, UnsupportedError
from mlfc.mlf.module import Module
from mlfc.runtime.aot import AotExecutor
from mlfc.runtime.inputs import check_names, checked_inputs, ready_inputs
from mlfc.runtime.labels import as_tensor, from_tensor
from mlfc.runtime.plans import RunPlan
from mlfc.support.forking import at_fork

_T = TypeVar("_T")
_SHAPE = attrgetter("shape")
_MAX_PLANS = 256


class Executor(Protocol):
    """What makes the calls of a module's kernels."""

    def run(self, places: Sequence[Any], /) -> int:
        """Takes the addresses of the inputs and then of the outputs, and returns the status."""

    def reset(self) -> None:
        """Gives the state its first value."""


class StreamCalls(Protocol):
    """Runs on a device's own arrays and streams."""

    def run(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None, stream: object, /
    ) -> dict[str, Any]: ...

    def synchronize(self) -> dict[str, int]: ...


class _Turns:
    """Keeps runs apart where they would share memory: a state, or a GPU's one workspace."""

    def __init__(self) -> None:
        self.reset()
        _ALL_TURNS.add(self)

    def reset(self) -> None:
        # Re-entrant, since a signal handler runs on the thread that it interrupts.
        self.lock, self.running = threading.RLock(), False


def _reset_turns() -> None:
    """A forked child lacks the threads that were running, and has memory of its own."""
    for turns in _ALL_TURNS:
        turns.reset()


_ALL_TURNS: weakref.WeakSet[_Turns] = weakref.WeakSet()
at_fork(after_in_child=_reset_turns)


class Model:
    """What `mlfc.load` returns.

    Each of `inputs` and `outputs` has a name, a shape and a dtype. Its `scale` and `zero_point`
    are None unless it is quantised. `provenance` says what the model was made from.
    """

    def __init__(
        self, module: Module, executor: Executor, calls: StreamCalls | None = None
    ) -> None:
        self.inputs, self.outputs = module.inputs, module.outputs
        self.provenance = module.provenance
        self._module, self._executor = module, executor
        self._calls = calls
        self._turns = _Turns() if module.states or module.device else None
        self._plans: dict[tuple[tuple[int, ...], ...], RunPlan] = {}
        self._labelled = [x for x in self.outputs if x.labels or x.keys]
        self._looked_up = [x for x in self.inputs if x.labels or x.keys]

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Mapping[str, Any] | None = None,
        stream: object = None,
    ) -> dict[str, Any]:
        """The outputs by name, in new arrays or in those that `outputs` gives.

        Calls from several threads run side by side, unless the model has a state or is on a GPU.
        On CUDA and ROCm an input may be a device array, and those of `outputs` must be. With a
        `stream`, the run is put on that and not waited for: see `synchronize`.
        Strings and maps come and go as in onnxruntime.
        """
        if self._looked_up:
            check_names(inputs, self.inputs)
            inputs = {**inputs, **{x.name: as_tensor(inputs[x.name], x) for x in self._looked_up}}
        results = self.run_tensors(inputs, outputs=outputs, stream=stream)
        for info in self._labelled:
            if info.name not in (outputs or ()):
                results[info.name] = from_tensor(results[info.name], info)
        return results

    def run_tensors(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Mapping[str, Any] | None = None,
        stream: object = None,
    ) -> dict[str, Any]:
        """Like `run`, with what C has: positions for strings, and rows of values for maps."""
        if self._calls:
            return self._in_turn(self._calls.run, inputs, outputs, stream)
        if stream is not None:
            raise InputError(
                "only a CUDA or ROCm model runs on the caller's stream; leave stream= out"
            )
        # A small model takes less time to run than its inputs take to check in full.
        arrays = ready_inputs(inputs, self.inputs)
        if not (arrays and (plan := self._plans.get(tuple(map(_SHAPE, arrays))))):
            arrays = checked_inputs(inputs, self.inputs)
            plan = self._plan(arrays)
        if outputs is not None:
            return plan.run_into(outputs, arrays, self._call)
        return plan.run(arrays, self._call)

    def reset(self) -> None:
        """Start again, as if just loaded: empty the caches, and give other states first values."""
        if self._module.states:
            self._in_turn(self._executor.reset)

    def synchronize(self) -> dict[str, int]:
        """Wait for the runs that were given a `stream`, and raise if a check of theirs failed.

        After such a run, returns the sizes that the last run set, by their names in `dims`.
        """
        return self._in_turn(self._calls.synchronize) if self._calls else {}

    def _plan(self, arrays: Sequence[NDArray[Any]]) -> RunPlan:
        shapes = tuple(map(_SHAPE, arrays))
        if len(self._plans) > _MAX_PLANS:
            self._plans.clear()
        plan = self._plans[shapes] = self._plans.get(shapes) or RunPlan(self._module, arrays)
        return plan

    def _call(self, places: list[int]) -> None:
        run = self._executor.run
        if status := self._in_turn(run, places) if self._turns else run(places):
            raise InputError(self._module.fault(status))

    def _in_turn(self, work: Callable[..., _T], *args: object) -> _T:
        turns = self._turns
        assert turns is not None
        with turns.lock:
            # An AOT run is one native call, and Python runs handlers only before or after it.
            if (interrupted := turns.running) and not isinstance(self._executor, AotExecutor):
                raise UnsupportedError(
                    "run was called in the middle of this thread's own run of the model, as from "
                    "a signal handler; load a second model for such calls"
                )
            try:
                turns.running = True
                return work(*args)
            finally:
                turns.running = interrupted
