"""Finds a module's session in the caller's context, and makes one the first time."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from mlfc.runtime.gpu.driver_api import Driver
from mlfc.runtime.gpu.streams import AnySession

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Contexts:
    """A session for each context that a module has run in. `make` gives that of a context."""

    def __init__(self, driver: Driver, make: Callable[[int], AnySession]) -> None:
        self._driver, self._make = driver, make
        self._sessions: dict[int | None, AnySession] = {}
        self._devices: dict[int, int] = {}
        """Of each context's handle, in the order in which they were met."""

    def live_sessions(self) -> list[AnySession]:
        return [session for session in self._sessions.values() if session.is_alive()]

    def call(
        self, work: Callable[Concatenate[AnySession, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """`work` on the session of the current context. A thread without one uses the first."""
        driver = self._driver
        if session := self._sessions.get(driver.context_id()):
            return work(session, *args, **kwargs)
        context = driver.current_context() or next(iter(self._devices), 0)
        if not context or driver.context_id(context) is None:
            known = context in self._devices
            context = (
                driver.primary_context_of(self._devices[context])
                if known
                else driver.primary_context
            )
        with driver.within(context):
            if (identity := driver.context_id()) not in self._sessions:
                # A session that has this handle is from before a reset.
                self._sessions = {k: v for k, v in self._sessions.items() if v.context != context}
                self._sessions[identity] = self._make(context)
                self._devices[context] = self._sessions[identity].device
            return work(self._sessions[identity], *args, **kwargs)
