"""Keeps a forked child from inheriting a lock that is held by a thread which it does not have."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_changed = threading.Condition()
_busy: dict[object, int] = {}
"""The thread of each `fork_waits` block that is running."""
_held = ExitStack()


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


@contextmanager
def fork_waits() -> Iterator[None]:
    """A context that another thread's fork waits for.

    For a short block that takes locks out of our reach, as importing and Jinja do.
    """
    key = object()
    try:
        with _changed:
            _busy[key] = threading.get_ident()
        yield
    finally:
        with _changed:
            _busy.pop(key, None)
            _changed.notify_all()


def _before_fork() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_busy.values()) <= {threading.get_ident()})
    # llvmlite holds this through each call, so in the child LLVM is in the middle of none.
    # It is not imported for this, since a wheel has this file and no llvmlite.
    if library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        _held.enter_context(library._lock)


def _after_fork() -> None:
    _held.close()
    _changed.release()


def _renew_property_locks() -> None:
    """Until Python 3.12, a `cached_property` computes its value under a lock of its class."""
    modules = [x for name, x in sys.modules.items() if name.startswith("mlfc.") and x]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    for member in (x for kind in classes for x in vars(kind).values()):
        if isinstance(member, functools.cached_property):
            vars(member)["lock"] = threading.RLock()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
if sys.version_info < (3, 12):
    at_fork(after_in_child=_renew_property_locks)
