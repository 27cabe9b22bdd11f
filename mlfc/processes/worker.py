"""A worker of the process pool. It is run as a script, so it imports nothing of mlfc's."""

import contextlib
import os
import pickle
import select
import shutil
import signal
import sys
from multiprocessing.connection import Connection

import cloudpickle
import psutil


def kill_tree(leader: int, scratch: str) -> None:
    """Kill a process with its descendants and its group, and delete their temporary files."""
    tree = []
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(leader)
        tree = [root, *root.children(recursive=True)]
    for process in tree:
        if process.pid != os.getpid():
            with contextlib.suppress(psutil.Error):
                process.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    # This comes last, because the watcher is in the group.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _watch(lifeline: int, worker: int, owner: int) -> None:
    """Kill the worker once its owner has gone. A thread could not, if a job held the GIL."""
    with contextlib.suppress(psutil.Error):
        # A fork of the owner keeps the lifeline open, so the parentage is checked too.
        while psutil.Process(worker).ppid() == owner:
            if select.select([lifeline], [], [], 1)[0]:
                break
    kill_tree(worker, os.environ["TMPDIR"])


def _serve(connection: Connection) -> None:
    while True:
        message = connection.recv_bytes()
        try:
            try:
                job = pickle.loads(message)
            finally:
                # The job's clock starts here, after the imports that it needed.
                connection.send_bytes(b"")
            reply = cloudpickle.dumps((True, job()))
        except Exception as error:
            reply = _failure(error)
        connection.send_bytes(reply)


def _failure(error: Exception) -> bytes:
    try:
        reply: bytes = cloudpickle.dumps((False, error))
        pickle.loads(reply)
    except Exception:
        return pickle.dumps((False, RuntimeError(f"{type(error).__name__}: {error}")))
    return reply


def _main(channel: int, owner: int) -> None:
    worker = os.getpid()
    if not os.fork():
        os.close(channel)
        _watch(0, worker, owner)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(channel, False)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(channel))


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
