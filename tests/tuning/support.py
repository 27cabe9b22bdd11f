"""Small tasks for the tuner's tests, and stand-ins for the parts that a test is not about."""

import platform
import time
from concurrent.futures import Future
from dataclasses import replace
from itertools import pairwise

import psutil

from mlfc.target import parse_target
from mlfc.tune import extract_tasks
from mlfc.tuning import LocalBuilder, Measurement, ReplayTrace, TuneContext
from tests.models import Net, normal

FOREIGN = f"llvm -mtriple={'x86_64' if platform.machine() == 'aarch64' else 'aarch64'}-linux-gnu"


def matmuls(*sizes, rows=24):
    net = Net()
    x = net.input(normal(rows, sizes[0]))
    for depth, columns in pairwise(sizes):
        x = net.Relu(net.MatMul(x, normal(depth, columns)))
    return net


def contexts_of(net, strategy=None, target="llvm", threads=1, **options):
    strategy = strategy or ReplayTrace()
    return [
        TuneContext(x, parse_target(target), strategy, threads=threads, **options)
        for x in extract_tasks(net.model())
    ]


def done(value):
    future = Future()
    future.set_result(value)
    return future


class Simulator:
    """A builder and runner that compile nothing: `cost(context, trace)` is the measurement."""

    def __init__(self, cost=lambda context, trace: 1.0):
        self._cost = cost

    def build(self, context, trace):
        return done(self._cost(context, trace))

    def run(self, job):
        return done(Measurement(job.candidate, job.default))


FAULTS = {
    "segfault": "*(volatile int *)0 = 1;",
    "hang": "for (volatile int on = 1; on;) {}",
    "wrong": "honest(x, y, pool); ((float *)y)[5] += 1;",
    "idle": "",
}


class FaultyBuilder(LocalBuilder):
    """Builds for `c`, and plants one fault after another in the code of the candidates."""

    def __init__(self, *faults):
        super().__init__(1)
        self._faults = list(faults)

    def build(self, context, trace):
        future = super().build(context, trace)
        fault = None if trace == context.default.trace else self._faults.pop(0)
        return done(sabotage(future.result(), fault)) if fault else future


def sabotage(module, fault):
    main, member = "tvmgen_default_main", "codegen/host/src/default_lib1.c"
    source = module.files[member].decode().replace(main, "honest")
    source += f"\nint {main}(void *x, void *y, void *pool) {{ {FAULTS[fault]} return 0; }}\n"
    return replace(module, files={**module.files, member: source.encode()})


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def listening(*processes):
    """The addresses on which they accept connections."""
    sockets = (x for process in processes for x in process.net_connections())
    return {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN}
