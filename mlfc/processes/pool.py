"""A pool of worker processes that outlasts whatever its jobs do."""

import contextlib
import importlib
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future, InvalidStateError
from functools import partial
from multiprocessing import Pipe
from typing import Any, ParamSpec, TypeVar

import cloudpickle

from mlfc.errors import OptionError, UnsupportedError
from mlfc.processes import worker
from mlfc.support.affinity import room_for_threads
from mlfc.target import available_cores

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")
_Jobs = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any], float] | None]
_Errors = tuple[type[Exception], ...]

_POLL_SECONDS = 0.1
_IMPORT_SECONDS = 120


class PopenPoolExecutor(Executor):
    """Runs jobs in reusable processes, which never import `__main__` and never outlive this one.

    A job that takes over `timeout` seconds fails with `TimeoutError`, and one whose process dies
    with `ChildProcessError`. Unlike in other executors, a job can be cancelled while it runs.
    In all three cases, and after an exception of the types `fatal`, the worker is killed, with all
    that it started, and replaced.
    Each worker has a temporary folder of its own, which is deleted with it.
    """

    def __init__(
        self, max_workers: int | None = None, timeout: float | None = None, *, fatal: _Errors = ()
    ) -> None:
        if max_workers is not None and max_workers < 1:
            raise OptionError(f"max_workers is {max_workers!r}; give a whole number from 1 up")
        if not hasattr(os, "fork"):
            raise UnsupportedError(
                "the tuner's workers need fork and process groups; tune on Linux or macOS, and "
                "give the records to a build here"
            )
        self._timeout = math.inf if timeout is None else timeout
        self._jobs: _Jobs = queue.SimpleQueue()
        self._pending: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        self._threads = [
            threading.Thread(target=_attend, args=(self._jobs, fatal), daemon=True)
            for _ in range(max_workers or available_cores())
        ]
        for thread in self._threads:
            thread.start()
        self._close = weakref.finalize(self, self._jobs.put, None)

    def submit(
        self, fn: Callable[_Args, _Result], /, *args: _Args.args, **kwargs: _Args.kwargs
    ) -> Future[_Result]:
        return self.submit_within(self._timeout, partial(fn, *args, **kwargs))

    def submit_within(self, timeout: float, job: Callable[[], _Result]) -> Future[_Result]:
        """Submit a job that has a timeout of its own."""
        if not self._close.alive:
            raise RuntimeError("cannot submit to a pool that was shut down")
        future: Future[_Result] = Future()
        self._pending.add(future)
        self._jobs.put((future, job, timeout))
        return future

    def preload(self, module: str) -> None:
        """Have the workers start and import a module, while the caller does other work."""
        for _ in self._threads:
            self.submit_within(_IMPORT_SECONDS, partial(_import, module))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            for future in list(self._pending):
                future.cancel()
        # In an exit handler, calling a finalizer may do nothing.
        if self._close.detach():
            self._jobs.put(None)
        if wait:
            for thread in self._threads:
                thread.join()


def settle(future: Future[_Result], job: Callable[[], _Result]) -> None:
    """Give a future the outcome of a job. The future stays open to cancellation meanwhile."""
    with contextlib.suppress(InvalidStateError):
        try:
            if not future.cancelled():
                future.set_result(job())
        except Exception as error:
            future.set_exception(error)
    if future.cancelled():
        future.set_running_or_notify_cancel()


def _import(module: str) -> None:
    importlib.import_module(module)


def _attend(jobs: _Jobs, fatal: _Errors) -> None:
    process = _Worker(fatal)
    while entry := jobs.get():
        settle(entry[0], partial(process.run, *entry))
        del entry
    jobs.put(None)
    process.kill()


class _Worker:
    def __init__(self, fatal: _Errors) -> None:
        self._fatal = fatal
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, future: Future[Any], job: Callable[[], Any], timeout: float) -> Any:
        message = cloudpickle.dumps(job)
        process = self._alive()
        try:
            self._connection.send_bytes(message)
            self._receive(process, future, _IMPORT_SECONDS)
            reply = self._receive(process, future, timeout)
        except (TimeoutError, CancelledError):
            self.kill()
            raise
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            self.kill()
            raise ChildProcessError(_obituary(process.returncode)) from None
        succeeded, value = pickle.loads(reply)
        if succeeded:
            return value
        if isinstance(value, self._fatal):
            self.kill()
        raise value

    def _alive(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.kill()
            self._connection, theirs = Pipe()
            # As importing does, this ignores any other entry, such as a `Path`.
            path = os.pathsep.join(x for x in sys.path if isinstance(x, str))
            self._scratch = tempfile.mkdtemp(prefix="mlfc-")
            # The threads of NumPy's BLAS spin, and would compete with what is being timed.
            settings = {"PYTHONPATH": path, "TMPDIR": self._scratch, "OPENBLAS_NUM_THREADS": "1"}
            with theirs, room_for_threads(available_cores()):
                self._process = subprocess.Popen(
                    [sys.executable, "-P", worker.__file__, str(theirs.fileno()), str(os.getpid())],
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | settings,
                    start_new_session=True,
                )
        return self._process

    def _receive(
        self, process: subprocess.Popen[bytes], future: Future[Any], timeout: float
    ) -> bytes:
        deadline = time.monotonic() + timeout
        while not self._connection.poll(_POLL_SECONDS):
            if future.cancelled():
                raise CancelledError
            if process.poll() is not None:
                raise EOFError
            if time.monotonic() > deadline:
                raise TimeoutError(f"timed out after {timeout:g} s")
        return self._connection.recv_bytes()

    def kill(self) -> None:
        if self._process is not None:
            worker.kill_tree(self._process.pid, self._scratch)
            self._process.communicate()
            self._connection.close()
            self._process = None


def _obituary(status: int) -> str:
    if status < 0:
        return f"crashed: {signal.strsignal(-status)}"
    return f"crashed: exit status {status}"
