"""The tuner can overrule a graph pass, and a build then follows its record."""

import pytest

import mlfc
from mlfc.codegen.options import settle_options
from mlfc.relay_ir.decisions import deciding
from mlfc.tune import extract_tasks
from mlfc.tuning import Database, Measurement
from mlfc.tuning.tasks.decisions import FAMILY, decision_record
from tests.models import Net, assert_same, kernels_of, normal, reference, run
from tests.tuning.support import done

TARGET = {"target": "llvm", "threads": 1}


def convolution():
    net = Net()
    net.Conv(net.input(normal(1, 32, 24, 24)), normal(32, 32, 3, 3) / 17, pads=[1] * 4)
    return net


def rows():
    net = Net()
    x = net.input(normal(2048, 16))
    net.MatMul(net.Sqrt(net.Softmax(net.MatMul(x, normal(16, 1024)))), normal(1024, 16))
    return net


@pytest.mark.parametrize(("make", "kind"), [(convolution, "winograd"), (rows, "chain")])
def test_every_option_gives_other_kernels_and_the_same_results(make, kind, caplog):
    net, target = make(), settle_options(**TARGET).target
    with deciding({}) as asked:
        kernels_of(net.model(), for_speed=True)
    decision = next(x for x in asked if x.kind == kind)
    kernels = set()
    for option in asked[decision]:
        records = Database([decision_record(decision, option, target, 1)])
        kernels.add(tuple(x.digest for x in extract_tasks(net.model(), records=records, **TARGET)))
        actual = run(net.model(), net.feeds, records=records)
        assert_same(actual, reference(net.model(), net.feeds))
    assert len(kernels) == len(asked[decision]) > 1 and "not applied" not in caplog.text


class SmallerWins:
    """A runner for which a model costs as much as its weights, and no schedule matters."""

    def __init__(self):
        self.duels = 0

    def run(self, job):
        self.duels += not job.check
        sizes = job.candidate.constants_bytes, job.default.constants_bytes
        return done(Measurement(1, 1) if job.check else Measurement(*sizes))


class NoCandidates:
    def propose(self, context, count):
        return []

    def tell(self, context, record):
        pass


def test_the_winner_on_the_whole_model_is_recorded_once(tmp_path):
    model, path, runner = convolution().model(), tmp_path / "records.jsonl", SmallerWins()
    options = {"records": path, "seconds": 600, "runner": runner, "strategy": NoCandidates()}
    mlfc.tune(model, **options, **TARGET)
    tuned, untuned = (mlfc.build(model, records=x, **TARGET).module for x in (path, None))
    assert tuned.constants_bytes < untuned.constants_bytes and FAMILY in path.read_text()
    duels = runner.duels
    mlfc.tune(model, **options, **TARGET)
    assert runner.duels == duels >= 2
