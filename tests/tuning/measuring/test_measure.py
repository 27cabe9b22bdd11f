"""Real builds and measurements, with faults planted in the candidates' code."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import mlfc
from mlfc.tir.digest import digest
from mlfc.tir.pickling import dumps, loads
from mlfc.tuning import JSONDatabase, LocalBuilder, LocalRunner, RoundRobin
from mlfc.tuning.measuring import measure
from tests.external import tool
from tests.models import Net, normal
from tests.tuning.support import FaultyBuilder, contexts_of, matmuls


def varied():
    net = Net()
    image = net.Conv(net.input(normal(1, 3, 9, 9)), normal(8, 3, 3, 3), pads=[1] * 4)
    pooled = net.MaxPool(image, kernel_shape=[2, 2], strides=[2, 2])
    rows = net.Softmax(net.Reshape(pooled, np.array([8, 16])))
    net.Gather(rows, net.input(np.array([3, 1, 7])))
    return net


def test_a_kernel_is_the_same_after_a_trip_to_another_process():
    for context in contexts_of(varied()):
        kernel = context.workload.kernel
        assert digest(loads(dumps(kernel))) == digest(kernel)


@pytest.mark.slow
def test_every_kind_of_kernel_is_measured_on_safe_inputs(tmp_path):
    contexts = contexts_of(varied(), threads=2, flush_bytes=1 << 20)
    assert {value for x in contexts for value in x.workload.fills.values()} == {0}
    database = JSONDatabase(tmp_path / "r.jsonl")
    with closing(LocalBuilder(1)) as builder, closing(LocalRunner()) as runner:
        RoundRobin(builder, runner, database, batch=2).tune(contexts, trials=2 * len(contexts))
    assert [x.error for x in database.records()] == [None] * 2 * len(contexts)
    assert all(x.cost > 0 and x.default_cost > 0 for x in database.records())


@pytest.mark.slow
def test_faulty_candidates_become_failed_results(tmp_path):
    tool("cc")
    (context,) = contexts_of(matmuls(8, 16), target="c")
    choices = iter([x.choices for x in context.candidates[1:]])

    class InOrder:
        def propose(self, context, count):
            return [next(choices) for _ in range(count)]

        def tell(self, context, record):
            pass

    path = tmp_path / "r.jsonl"
    contexts = [replace(context, strategy=InOrder())]
    with closing(FaultyBuilder("segfault", "wrong", "idle", None, "hang")) as builder:
        for trials, timeout in ((4, 60), (1, 2)):
            with closing(LocalRunner(timeout)) as runner:
                RoundRobin(builder, runner, JSONDatabase(path)).tune(contexts, trials=trials)
    crash, wrong, idle, healthy, hang = JSONDatabase(path).records()
    assert crash.error == "crashed: Segmentation fault"
    assert wrong.error == "wrong answer: 1 of 384 elements differ"
    assert idle.error.startswith("wrong answer")
    assert hang.error.startswith("timed out")
    assert JSONDatabase(path).top_k(context.key, 5) == [healthy]


@pytest.mark.slow
def test_a_candidate_that_does_not_build_is_a_failed_result(tmp_path):
    class Garbling(LocalBuilder):
        def build(self, context, trace):
            return super().build(context, [*trace, ("unroll", ("nowhere", "i0"))])

    database = JSONDatabase(tmp_path / "r.jsonl")
    with closing(Garbling(1)) as builder:
        RoundRobin(builder, None, database).tune(contexts_of(matmuls(8, 16)), trials=2)
    reason = "does not build: ScheduleError: there is no stage nowhere"
    assert [x.error for x in database.records()] == [reason] * 2


@pytest.mark.parametrize(("most", "timed"), [(64, 16), (20, 20)])
def test_a_whole_model_is_timed_at_typical_sizes_if_it_takes_them(most, timed, monkeypatch):
    net, seen = Net(), set()
    net.Reshape(net.input(normal(4), "x", ["n"]), np.array([-1, 4]))
    module = mlfc.build(net.model(), dims={"n": range(4, most + 1)}, threads=1).module
    monkeypatch.setattr(measure._Loaded, "turn", lambda self, _: seen.add(*self._arrays[1]) or 1.0)
    measure.time_job(measure.Job(module, module, seconds=0))
    assert seen == {timed}
