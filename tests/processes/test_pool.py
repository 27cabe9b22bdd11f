"""The process pool outlasts its jobs, and does not outlive its owner."""

import ctypes
import os
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

from mlfc.tuning import PopenPoolExecutor
from tests.tuning.support import eventually, is_gone


@pytest.fixture
def pool():
    with PopenPoolExecutor(1) as executor:
        yield executor


def test_a_worker_is_reused_even_after_an_exception(pool):
    first = pool.submit(os.getpid).result()
    with pytest.raises(ZeroDivisionError):
        pool.submit(lambda: 1 / 0).result()
    assert list(pool.map(lambda x: x * x, range(4))) == [0, 1, 4, 9]
    assert pool.submit(os.getpid).result() == first != os.getpid()


def test_a_path_object_on_the_search_path_is_no_obstacle(pool, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    assert pool.submit(abs, -1).result() == 1


@pytest.mark.parametrize(
    ("job", "message"), [((ctypes.string_at, 0), "Segmentation"), ((os._exit, 3), "exit status 3")]
)
def test_a_dead_worker_is_replaced(pool, job, message):
    with pytest.raises(ChildProcessError, match=message):
        pool.submit(*job).result()
    assert pool.submit(abs, -1).result() == 1


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
def test_a_hung_worker_is_killed_with_its_tree(pool, tmp_path, ending):
    worker = psutil.Process(pool.submit(os.getpid).result())
    start = pool.submit(lambda: subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    child, mark = psutil.Process(start.result()), tmp_path / "running"
    litter = pool.submit(tempfile.mkdtemp).result()
    hang = pool.submit_within(
        0.2 if ending == "timeout" else 600, lambda: (mark.touch(), time.sleep(600))
    )
    if ending == "timeout":
        with pytest.raises(TimeoutError, match=r"timed out after 0\.2 s"):
            hang.result()
    else:
        eventually(mark.exists)
        assert hang.cancel()
    eventually(lambda: is_gone(worker) and is_gone(child))
    assert pool.submit(abs, -1).result() == 1
    assert not os.path.exists(litter)


def test_a_script_needs_no_guard_and_sigkill_leaves_no_process(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import ctypes, subprocess\n"
        "from mlfc.tuning import PopenPoolExecutor\n"
        "def job():\n"
        "    subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
        "    print('running', flush=True)\n"
        "    ctypes.PyDLL(None).sleep(600)  # holds the GIL\n"
        "PopenPoolExecutor(1).submit(job).result()\n"
    )
    settings = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env=settings) as owner:
        try:
            assert owner.stdout.readline() == b"running\n"
            descendants = psutil.Process(owner.pid).children(recursive=True)
        finally:
            owner.kill()
    assert len(descendants) == 3
    eventually(lambda: all(map(is_gone, descendants)))
    assert list(tmp_path.iterdir()) == [script]
