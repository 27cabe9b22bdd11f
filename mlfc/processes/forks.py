"""Shares a list of jobs between this process and forks of it.

A fork starts at once, with all that this process has imported and built. It needs no `__main__`
guard and no pickled jobs, and a daemonic process may make one.

This process never depends on a fork. One may die, or wait for a lock that another thread held when
it was made, so what none delivers in time is done here. A job must therefore give the same result
wherever it runs, and one that raises does so here.
"""

import gc
import os
import pickle
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from mlfc.support.affinity import room_for_threads

_Result = TypeVar("_Result")

_TICKETS = 256
"""A ticket is a byte in a pipe. It stands for the jobs whose numbers leave that remainder."""
_LEAST_PATIENCE_SECONDS = 10
_DRAWING = ("rich.", "tqdm.")
"""Libraries whose threads only draw progress."""


class Codec(NamedTuple):
    """How results cross from a fork."""

    dumps: Callable[[Any], bytes] = pickle.dumps
    loads: Callable[[bytes], Any] = pickle.loads


def share_jobs(
    jobs: Sequence[Callable[[], _Result]], processes: int, codec: Codec
) -> list[_Result]:
    """The jobs' results in order. They start in order too, so the longest should come first."""
    results: dict[int, _Result] = {}
    with ExitStack() as stack:
        start, tickets, replies = time.monotonic(), None, []
        # The system may have no process or descriptor to spare.
        with suppress(OSError), room_for_threads(processes):
            if processes > 1 and can_fork():
                tickets, writer = _pipe(stack)
                with writer:
                    os.write(writer.fileno(), bytes(range(min(len(jobs), _TICKETS))))
                for _ in range(processes - 1):
                    replies.append(_fork(jobs, tickets, codec, stack))
        if tickets:
            results |= ((number, jobs[number]()) for number in _claimed(len(jobs), tickets))
        deadline = time.monotonic() + max(time.monotonic() - start, _LEAST_PATIENCE_SECONDS)
        for reply in replies:
            with suppress(EOFError, OSError):
                if len(results) < len(jobs) and reply.poll(deadline - time.monotonic()):
                    results |= codec.loads(reply.recv_bytes())
    return [results[number] if number in results else job() for number, job in enumerate(jobs)]


def can_fork() -> bool:
    """Not beside other threads: in OpenBLAS, a fork during one's matrix product never returns."""
    others = (x for x in threading.enumerate() if x is not threading.current_thread())
    return hasattr(os, "fork") and all(type(x).__module__.startswith(_DRAWING) for x in others)


def _pipe(stack: ExitStack) -> tuple[Connection, Connection]:
    reader, writer = (stack.enter_context(Connection(end)) for end in os.pipe())
    return reader, writer


def _claimed(count: int, tickets: Connection) -> Iterator[int]:
    while ticket := os.read(tickets.fileno(), 1):
        yield from range(ticket[0], count, _TICKETS)


def _fork(
    jobs: Sequence[Callable[[], Any]], tickets: Connection, codec: Codec, stack: ExitStack
) -> Connection:
    """Where the new process will send all its results. It ends with `stack`."""
    reply, writer = _pipe(stack)
    with writer:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child:
            stack.callback(_end, child)
            return reply
        try:
            # The finalizers of the parent's garbage would delete its files.
            gc.disable()
            reply.close()
            results = {number: jobs[number]() for number in _claimed(len(jobs), tickets)}
            writer.send_bytes(codec.dumps(results))
        finally:
            os._exit(0)


def _end(child: int) -> None:
    # A program that ignores SIGCHLD has no children to wait for.
    with suppress(ChildProcessError, ProcessLookupError):
        if not os.waitpid(child, os.WNOHANG)[0]:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
