"""Runs jobs side by side. `ThreadPoolExecutor` refuses to, once the main thread has ended."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from mlfc.support.affinity import room_for_threads

_Result = TypeVar("_Result")


def side_by_side(jobs: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """The results in order. The first job runs on this thread, and each other on a new one."""
    with room_for_threads(len(jobs)):
        others = [_start(job) for job in jobs[1:]]
    return [*(job() for job in jobs[:1]), *(future.result() for future in others)]


def _start(job: Callable[[], _Result]) -> Future[_Result]:
    future: Future[_Result] = Future()

    def settle() -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=settle).start()
    except RuntimeError:
        # The process is at its limit of threads, or is exiting.
        settle()
    return future
