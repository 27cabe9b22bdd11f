"""Jobs that are shared with forks give their results, whatever becomes of the forks."""

import os
import signal
import threading
import time
from functools import partial

import psutil
import pytest

from mlfc.processes import forks
from mlfc.processes.forks import Codec, share_jobs


@pytest.fixture(autouse=True)
def without_threads_that_other_tests_left(monkeypatch):
    everything, left = threading.enumerate, set(threading.enumerate())
    monkeypatch.setattr(threading, "enumerate", lambda: [x for x in everything() if x not in left])


def test_no_fork_is_made_beside_another_thread(monkeypatch):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("it forked"))
    done = threading.Event()
    (other := threading.Thread(target=done.wait)).start()
    try:
        assert share_jobs([int, float], 2, Codec()) == [0, 0.0]
    finally:
        done.set()
        other.join()


@pytest.mark.parametrize("count", [0, 1, 7, 700])
def test_results_come_in_order(count):
    assert share_jobs([partial(pow, n, 2) for n in range(count)], 3, Codec()) == [
        n * n for n in range(count)
    ]


def meeting(tmp_path, in_fork):
    """Two jobs, of which this process cannot finish one until a fork has started the other."""
    parent, sign = os.getpid(), tmp_path / "started"

    def job():
        if os.getpid() != parent:
            sign.touch()
            in_fork()
        while not (sign.exists() and (tmp_path / "waiting").exists()):
            if os.getpid() == parent:
                (tmp_path / "waiting").touch()
            time.sleep(0.01)
        return os.getpid()

    return [job, job]


def test_a_fork_takes_a_share(tmp_path):
    assert len(set(share_jobs(meeting(tmp_path, lambda: None), 2, Codec()))) == 2


@pytest.mark.parametrize(
    "fate", [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: 1 / 0, partial(time.sleep, 999)]
)
def test_the_share_of_a_fork_that_dies_fails_or_hangs_is_done_here(tmp_path, monkeypatch, fate):
    monkeypatch.setattr(forks, "_LEAST_PATIENCE_SECONDS", 0.1)
    before = psutil.Process().children()
    assert share_jobs(meeting(tmp_path, fate), 2, Codec()) == [os.getpid()] * 2
    assert psutil.Process().children() == before


def test_an_error_is_raised_here():
    with pytest.raises(ZeroDivisionError):
        share_jobs([int, lambda: 1 / 0, int], 2, Codec())


def test_a_system_that_gives_no_process(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    assert share_jobs([int, float], 2, Codec()) == [0, 0.0]
