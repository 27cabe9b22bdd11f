"""Loading, building and running in a process that forks, is hardened, is signalled or is ending."""

import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import numpy as np
import onnx
import pytest

import mlfc
from tests.models import Net, normal, reference

pytestmark = pytest.mark.slow

PRELUDE = """
import atexit, ctypes, os, signal, sys, threading
import numpy as np, numpy.testing
import mlfc

x, y = np.load("x.npy"), np.load("y.npy")

def check(model):
    np.testing.assert_allclose(*model.run({"x": x}).values(), y, atol=1e-3)

def in_child(job):
    if not os.fork():
        signal.alarm(40)
        job()
        os._exit(0)
    assert os.wait()[1] == 0

def build_and_check():
    check(mlfc.load(mlfc.build("m.onnx", threads=2), threads=2))

def repeating(job):
    def repeat():
        while not stop.is_set():
            job()
    stop, thread = threading.Event(), threading.Thread(target=repeat, daemon=True)
    thread.start()
    atexit.register(lambda: (stop.set(), thread.join()))
"""
ARCHIVES = {
    "aot.tar": {},
    "graph.tar": {"executor": "graph"},
    "c.tar": {"target": "c", "executor": "graph"},
}


@pytest.fixture(scope="module")
def succeeds(tmp_path_factory):
    """Runs a script, which must print "done" and exit with status 0."""
    folder, net = tmp_path_factory.mktemp("process"), Net()
    hidden = net.Tanh(net.MatMul(net.input(normal(256, 256), "x"), normal(256, 256)))
    y = net.MatMul(hidden, normal(256, 8))
    onnx.save(net.model(), folder / "m.onnx")
    np.save(folder / "x.npy", net.feeds["x"])
    np.save(folder / "y.npy", *reference(net.model(), net.feeds).values())
    for name, options in ARCHIVES.items():
        mlfc.build(net.model(), threads=2, **options).export(folder / name)
    state = {"n": net.Neg(net.input(normal(4), "n"))}
    stateful = mlfc.build(net.model(y, state["n"]), threads=2, executor="graph", state=state)
    stateful.export(folder / "state.tar")

    def run(script):
        root = f"import sys; sys.path.insert(0, {str(Path(mlfc.__file__).parents[1])!r})"
        command = [sys.executable, "-c", root + PRELUDE + dedent(script)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)
        if done.stdout == "skip\n":
            pytest.skip("the kernel lacks PR_SET_MDWE")
        assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr

    return run


@pytest.mark.parametrize("archive", ARCHIVES)
def test_a_fork_during_a_run(succeeds, archive):
    succeeds(f"""
        model = mlfc.load("{archive}", threads=2)
        repeating(lambda: check(model))
        for _ in range(10):
            in_child(lambda: check(model))
        print("done")
    """)


def test_a_fork_during_the_first_import_or_a_build(succeeds):
    succeeds("""
        repeating(build_and_check)
        for _ in range(5):
            in_child(build_and_check)
        print("done")
    """)


@pytest.mark.parametrize("lock", ["ffi.lib._lock", "getattr(Graph.readers, 'lock', RLock())"])
def test_a_fork_while_a_lock_of_a_library_is_held(succeeds, lock):
    succeeds(f"""
        import time
        from threading import RLock
        from llvmlite.binding import ffi
        from mlfc.relay_ir.graph import Graph

        def hold():
            with {lock}:
                held.set()
                time.sleep(0.2)

        held, _ = threading.Event(), mlfc.build
        threading.Thread(target=hold).start()
        held.wait()
        in_child(build_and_check)
        print("done")
    """)


@pytest.mark.parametrize("archive", ["aot.tar", "graph.tar", "state.tar"])
def test_a_signal_handler_that_runs_the_model_or_raises(succeeds, archive):
    succeeds(f"""
        model, outcomes = mlfc.load("{archive}", threads=2), []

        def handler(number, frame):
            if "run" in frame.f_code.co_name and "Executor" in frame.f_code.co_qualname:
                try:
                    outcomes.append(model.run({{"x": -x}}))
                except mlfc.UnsupportedError:
                    assert "{archive}" == "state.tar"
                    outcomes.append(None)
                if len(outcomes) % 2:
                    raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, handler)
        while len(outcomes) < 6:
            signal.setitimer(signal.ITIMER_REAL, np.random.uniform(1e-5, 5e-4))
            try:
                check(model)
            except KeyboardInterrupt:
                pass
        signal.alarm(0)
        check(model)
        for outputs in filter(None, outcomes):
            np.testing.assert_allclose(*outputs.values(), -y, atol=1e-3)
        print("done")
    """)


DENY_WRITE_EXECUTE = """
        if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):
            sys.exit(print("skip"))"""


def test_memory_that_cannot_become_executable(succeeds):
    succeeds(f"""{DENY_WRITE_EXECUTE}
        for archive in {list(ARCHIVES)}:
            model = mlfc.load(archive, threads=2)
            check(model)
            in_child(lambda: check(model))
        build_and_check()
        print("done")
    """)


def test_no_way_to_execute_is_an_error(succeeds):
    succeeds(f"""{DENY_WRITE_EXECUTE}
        import resource
        library = mlfc.build("m.onnx")
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        try:
            mlfc.load(library)
        except mlfc.ArchiveError as error:
            assert "may not make code executable" in str(error)
            print("done")
    """)


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()",
        # This handler runs after that of `weakref`, which the load registers.
        "atexit.register(work); mlfc.load('c.tar')",
    ],
    ids=["thread", "atexit"],
)
def test_after_the_main_thread_has_ended(succeeds, start):
    succeeds(f"""
        def work():
            mlfc.build("m.onnx", threads=2).export("late.tar")
            for _ in range(20):
                check(mlfc.load("late.tar", threads=2))
            mlfc.quantize("m.onnx", calibration=x).export("late.onnx")
            # Python 3.12 starts no thread this late, and the tuner needs some.
            if sys.version_info[:2] != (3, 12):
                assert mlfc.tune("m.onnx", records=f"{{os.getpid()}}.jsonl", trials=1).trials
            print("done")

        {start}
    """)
