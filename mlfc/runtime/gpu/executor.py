"""Runs a GPU module: copies in, launches, and copies out."""

import functools
import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from mlfc.errors import ArchiveError, InputError, UnsupportedError
from mlfc.mlf import Module
from mlfc.mlf.device import DeviceCode, Plan
from mlfc.runtime.gpu import cuda, rocm
from mlfc.runtime.gpu.arrays import DeviceArray
from mlfc.runtime.gpu.contexts import Contexts
from mlfc.runtime.gpu.device import DriverError, Session, refuse_fork
from mlfc.runtime.gpu.driver_api import Driver
from mlfc.runtime.gpu.opencl import OpenCLSession
from mlfc.runtime.gpu.plans import (
    Weights,
    boundaries,
    first_values,
    read_plan,
    status_words,
    stretches,
)
from mlfc.runtime.gpu.ports import Route, ports_of, route
from mlfc.runtime.gpu.streams import AnySession, StreamSession
from mlfc.runtime.gpu.vulkan.session import VulkanSession
from mlfc.runtime.graph import member

_S = TypeVar("_S", bound=Session)
_MAX_ROUTES = 64
_WITH_STREAMS: dict[str, tuple[Callable[[], Driver], type[AnySession]]] = {
    "cuda": (cuda.driver, cuda.CudaSession),
    "rocm": (rocm.driver, rocm.HipSession),
}


class GpuExecutor:
    """A GPU module, loaded on its device. `gpu_executor` makes one."""

    def __init__(self, module: Module, code: DeviceCode, plan: Plan) -> None:
        self._module, self._plan, self._process = module, plan, os.getpid()
        self._ports, self._stretches = ports_of(module, plan), stretches(code, plan)
        self._host_route = route(self._ports, [None] * len(self._ports))
        self._first = first_values(module, code)

    def _on_own_stream(self, work: Callable[..., int], *args: object) -> int:
        """Call `work` with a session and the arguments."""
        raise NotImplementedError

    def run(self, places: Sequence[Any], /) -> int:
        """Takes the host addresses of the inputs and then of the outputs."""
        refuse_fork(self._process)
        return self._on_own_stream(self._run, self._host_route, places)

    def _run(self, session: Session, way: Route, places: Sequence[Any]) -> int:
        try:
            for port in way.writes:
                if size := port.needed(places):
                    session.write(port.offset, places[port.number], size)
            for key, (launches, statuses) in enumerate(self._stretches):
                session.launch(key, launches, way.moved)
                if statuses and (word := session.first_failure()) is not None:
                    return statuses[word]
            has_waited = bool(self._stretches and statuses)
            for copy in way.copies:
                assert isinstance(session, StreamSession)
                session.copy(*copy)
                has_waited = False
            for port in way.reads:
                if size := port.needed(places):
                    session.read(port.offset, places[port.number], size)
                    has_waited = True
            if not has_waited:
                session.finish()
        except BaseException:
            # The next run must find no work under way, and no failure that is not its own.
            with suppress(DriverError):
                session.first_failure()
            raise
        return 0

    def reset(self) -> None:
        refuse_fork(self._process)
        self._on_own_stream(self._start_state)

    def _start_state(self, session: Session) -> int:
        _filled(session, self._first)
        return 0

    def fill(self, addresses: Sequence[int]) -> None:
        """Copy from the host to every port, the outputs included."""

        def work(session: Session) -> int:
            for port, address in zip(self._ports, addresses, strict=True):
                if port.room:
                    session.write(port.offset, address, port.room)
            session.finish()
            return 0

        self._on_own_stream(work)

    def replay(self, times: int) -> None:
        """Repeat the launches of a run from host memory that succeeded, with no copy or status."""

        def work(session: Session) -> int:
            if self._plan.launches:
                session.launch(len(self._stretches) + times, self._plan.launches * times, {})
            session.finish()
            return 0

        self._on_own_stream(work)


class _QueueExecutor(GpuExecutor):
    """For OpenCL and Vulkan. It has one session, whose queue is its own."""

    def __init__(self, module: Module, code: DeviceCode, plan: Plan, weights: Weights) -> None:
        super().__init__(module, code, plan)
        images = [bytes(member(module, name)) for name in code.images]
        places = boundaries(code, plan, weights), status_words(code, plan)
        session: Session
        if code.kind == "vulkan":
            session = VulkanSession(images, code, plan.launches, *places)
        else:
            session = OpenCLSession(images[0], code.kernels, *places)
        self._session = _filled(session, weights)

    def _on_own_stream(self, work: Callable[..., int], *args: object) -> int:
        return work(self._session, *args)


class StreamExecutor(GpuExecutor):
    """For CUDA and HIP. It is loaded in each context that it runs in.

    A place may also be a `DeviceArray`.
    """

    def __init__(self, module: Module, code: DeviceCode, plan: Plan, weights: Weights) -> None:
        super().__init__(module, code, plan)
        images = [bytes(member(module, name)) for name in code.images]
        # Another context takes them later, when the archive's file may have been written over.
        weights = {offset: data.copy() for offset, data in weights.items()}
        open_driver, kind = _WITH_STREAMS[code.kind]
        driver, words = open_driver(), status_words(code, plan)

        def make(context: int) -> AnySession:
            session = kind(driver, context, images, code.kernels, plan.size, words)
            return _filled(session, weights)

        self._contexts = Contexts(driver, make)
        self._route = functools.lru_cache(_MAX_ROUTES)(functools.partial(route, self._ports))
        self._can_enqueue = code.defers_checks or not words
        faults = [module.fault(x) for _, statuses in self._stretches for x in statuses]
        self._enqueued = _Enqueued(driver, faults)
        if faults:
            weakref.finalize(self, self._enqueued.warn)
        self._contexts.call(lambda _: None)

    def _on_own_stream(self, work: Callable[..., int], *args: object) -> int:
        def on_own_stream(session: AnySession) -> int:
            session.follow(())
            return work(session, *args)

        return self._contexts.call(on_own_stream)

    def run(self, places: Sequence[Any], /) -> int:
        refuse_fork(self._process)
        return self._contexts.call(self._run_in_context, places)

    def reset(self) -> None:
        """Each context has a state. A failure that no call has reported is raised afterwards."""
        refuse_fork(self._process)
        failed = [self._reset(session) for session in self._contexts.live_sessions()]
        for word in (word for word in failed if word is not None):
            raise self._enqueued.failure(word)

    def _reset(self, session: AnySession) -> int | None:
        with self._enqueued.driver.within(session.context):
            word = session.settle()
            session.follow(())
            self._start_state(session)
        return word

    def _route_of(self, places: Sequence[Any]) -> Route:
        return self._route(tuple([x if type(x) is DeviceArray else None for x in places]))

    def _run_in_context(self, session: AnySession, places: Sequence[Any]) -> int:
        way = self._route_of(places)
        session.check_reachable(way.arrays)
        if self._enqueued.sessions:
            self._enqueued.settle(session)
        session.follow(way.streams)
        return self._run(session, way, places)

    def enqueue(self, places: Sequence[Any], stream: int) -> None:
        """Start a run on the caller's stream. Only the places of sizes are host addresses."""
        refuse_fork(self._process)
        if not self._can_enqueue:
            raise UnsupportedError(
                "this archive's kernels need the host to wait for each check, so it cannot run "
                "with stream=; compile it again"
            )
        self._contexts.call(self._enqueue, places, stream)

    def _enqueue(self, session: AnySession, places: Sequence[Any], stream: int) -> None:
        way = self._route_of(places)
        session.check_reachable(way.arrays)
        streams = [stream]
        # A capture allows no wait, and no tie to a stream that is not part of it.
        if not (capturing := session.is_capturing(stream)):
            streams += [x for x in way.named_streams if x != stream]
            if session.has_failed():
                self._enqueued.settle(session)
        self._enqueued.add(session)
        session.begin(streams, capturing)
        try:
            for port in way.writes:
                session.write_now(port.offset, places[port.number], port.room)
            for key, (launches, _) in enumerate(self._stretches):
                session.launch(key, launches, way.moved)
            for copy in way.copies:
                session.copy(*copy)
        finally:
            session.end(streams)

    def synchronize(self) -> list[int]:
        """Wait for the runs that were enqueued, and return the sizes that the last run set."""
        refuse_fork(self._process)
        session = self._enqueued.settle_all()
        if not (session and self._module.output_sizes):
            return []
        found, port = np.zeros(len(self._module.output_sizes), np.int64), self._ports[-1]
        with self._enqueued.driver.within(session.context):
            session.follow(())
            session.read(port.offset, found.ctypes.data, port.room)
        return [int(x) for x in found]


class _Enqueued:
    """The sessions that have had runs on a caller's stream, and the meaning of each status word."""

    def __init__(self, driver: Driver, faults: Sequence[str]) -> None:
        self.driver, self._faults = driver, faults
        self.sessions: list[AnySession] = []
        """The latest is last."""

    def add(self, session: AnySession) -> None:
        if not self.sessions or self.sessions[-1] is not session:
            self.sessions = [*(x for x in self.sessions if x is not session), session]

    def settle(self, session: AnySession) -> None:
        if (word := session.settle()) is not None:
            raise self.failure(word)

    def failure(self, word: int) -> InputError:
        return InputError(f"an earlier run on a stream failed: {self._faults[word]}")

    def settle_all(self) -> AnySession | None:
        """Returns the latest session."""
        self.sessions = [x for x in self.sessions if x.is_alive()]
        for session in self.sessions:
            with self.driver.within(session.context):
                self.settle(session)
        return self.sessions[-1] if self.sessions else None

    def warn(self) -> None:
        """For a model that is dropped before it could raise."""
        try:
            with suppress(DriverError):
                self.settle_all()
        except InputError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def gpu_executor(module: Module, code: DeviceCode) -> GpuExecutor:
    """A GPU module, loaded on a device of its kind."""
    kinds = {
        **dict.fromkeys(("opencl", "vulkan"), _QueueExecutor),
        **dict.fromkeys(_WITH_STREAMS, StreamExecutor),
    }
    if code.kind not in kinds:
        raise ArchiveError(f"{module.name!r} is for the device {code.kind!r}; upgrade mlfc")
    return kinds[code.kind](module, code, *read_plan(module, code))


def _filled(session: _S, weights: Weights) -> _S:
    for offset, data in weights.items():
        if data.size:
            session.write(offset, data.ctypes.data, data.size)
    session.finish()
    return session
