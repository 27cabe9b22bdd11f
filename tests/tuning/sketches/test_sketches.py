"""Whichever candidate of a sketch is chosen, the result is the same."""

import random
from dataclasses import replace

import numpy as np
import pytest

import mlfc
from mlfc.target import parse_target
from mlfc.tir.lowering.lower import lower
from mlfc.tir.procedure import work
from mlfc.tune import extract_tasks
from mlfc.tuning.sketches.default import sketch_for
from mlfc.tuning.sketches.sketch import SketchInput
from mlfc.tuning.tasks import records
from tests.models import TARGETS, Net, check, i64, normal
from tests.random_models import random_model
from tests.sampling import seeds

IMAGE = normal(2, 6, 9, 21)
KERNELS = {
    "matmul": lambda n: n.Relu(n.MatMul(n.input(normal(23, 19)), normal(19, 53))),
    "attention": lambda n: n.MatMul(n.input(normal(3, 17, 33)), n.input(normal(3, 33, 37))),
    "conv": lambda n: n.Conv(n.input(IMAGE), normal(35, 6, 3, 3), normal(35), pads=[1, 2, 0, 1]),
    "grouped": lambda n: n.Conv(n.input(IMAGE), normal(18, 3, 2, 3), group=2, strides=[1, 2]),
    "narrow groups": lambda n: n.Conv(
        n.Transpose(n.input(normal(1, 7, 19, 24)), perm=[0, 3, 1, 2]), normal(24, 4, 3, 3), group=6
    ),
    "prefetched": lambda n: n.Add(
        n.MatMul(n.input(normal(701, 50)), normal(50, 70)), n.input(normal(701, 70))
    ),
    "depthwise": lambda n: n.Conv(n.input(IMAGE), normal(6, 1, 3, 3), group=6, pads=[1] * 4),
    "pool": lambda n: n.MaxPool(n.input(IMAGE), kernel_shape=[3, 3], pads=[1] * 4),
    "columns": lambda n: n.ReduceSum(n.input(normal(5, 40, 70)), i64(1)),
    "softmax": lambda n: n.Softmax(n.input(normal(37, 141))),
}


@pytest.fixture
def options(seed, any_candidate):
    return {"target": TARGETS[seed % len(TARGETS)], "threads": 1 + seed % 2}


@pytest.mark.parametrize("seed", seeds(4, 60))
@pytest.mark.parametrize("kernel", KERNELS)
def test_any_candidate(kernel, options):
    net = Net()
    KERNELS[kernel](net)
    net.check(**options)


@pytest.mark.parametrize("seed", [10_000 + seed for seed in seeds(10, 300)])
def test_any_candidates_in_a_random_graph(seed, options):
    check(*random_model(seed), **options)


LONG_SUMS = {
    "matmul": lambda n: n.Relu(n.MatMul(n.input(normal(45, 512)), normal(512, 150))),
    "odd": lambda n: n.MatMul(n.input(normal(2, 21, 541)), normal(2, 541, 131)),
    "padded": lambda n: n.Conv(
        n.Transpose(n.input(normal(1, 9, 11, 64)), perm=[0, 3, 1, 2]),
        normal(120, 64, 3, 3),
        pads=[1] * 4,
        strides=[2, 2],
    ),
    "strided": lambda n: n.Conv(
        n.input(normal(2, 384, 5, 7)), normal(176, 384, 1, 1), strides=[2, 2]
    ),
}


@pytest.fixture
def in_parts(monkeypatch, seed):
    """Gives a small cache, and takes a random candidate that cuts its sum into parts."""
    chooser, taken = random.Random(seed), []

    def schedule(task):
        sketch = sketch_for(replace(task, machine=replace(task.machine, l2_bytes=1 << 18)))
        candidates = [x.choices for x in sketch.candidates()]
        taken.append(chooser.choice([x for x in candidates if "parts" in x] or candidates))
        return sketch.schedule(taken[-1])

    monkeypatch.setattr(records, "default_schedule", schedule)
    monkeypatch.setenv("MLFC_CACHE", "off")
    yield
    assert any("parts" in x for x in taken)


@pytest.mark.parametrize("seed", seeds(2, 40))
@pytest.mark.parametrize("kernel", LONG_SUMS)
def test_a_sum_in_parts(kernel, seed, in_parts):
    net = Net()
    LONG_SUMS[kernel](net)
    net.check(threads=1 + seed % 2)


@pytest.mark.parametrize("seed", seeds(2, 40))
def test_a_sum_in_parts_of_an_open_number_of_rows(seed, in_parts):
    net, weights = Net(), normal(512, 150)
    net.MatMul(net.input(normal(70, 512)), weights)
    model = net.model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    compiled = mlfc.load(mlfc.build(model, dims={"rows": range(1, 201)}, threads=1 + seed % 2))
    for rows in (1, 37, 200):
        x = normal(rows, 512)
        (y,) = compiled.run({model.graph.input[0].name: x}).values()
        np.testing.assert_allclose(y, np.float64(x) @ weights, atol=1e-3)


def test_each_way_to_cut_an_uneven_sum_has_a_schedule():
    net = Net()
    net.MatMul(net.input(normal(16, 771)), normal(771, 64))
    (workload,) = extract_tasks(net.model())
    machine = replace(parse_target("llvm -mcpu=haswell").machine, l2_bytes=1 << 17)
    sketch = sketch_for(SketchInput(workload.kernel, machine, 1))
    choices = (x.choices for x in sketch.candidates())
    ways = {(x["parts"], x.get("copies", 0)): x for x in choices if "parts" in x}
    assert {(2, 0), (3, 0), (3, 1)} <= ways.keys()
    for way in ways.values():
        assert "split_reduction" in [x.primitive for x in sketch.schedule(way).trace]


def test_a_long_sum_is_cut_where_its_data_outgrows_the_cache():
    def parts(depth):
        net = Net()
        net.MatMul(net.input(normal(200, depth)), normal(depth, 512))
        (workload,) = extract_tasks(net.model())
        machine = replace(parse_target("llvm -mcpu=skylake-avx512").machine, l2_bytes=1 << 20)
        candidates = sketch_for(SketchInput(workload.kernel, machine, 1)).candidates()
        return min(candidates, key=lambda x: x.cycles).choices.get("parts", 1)

    assert parts(256) == 1 < parts(4096)


ROW_KERNELS = {
    "layer norm": lambda n, x: n.LayerNormalization(x, normal(256), normal(256, seed=1)),
    "instance norm": lambda n, x: n.InstanceNormalization(x, *[normal(n.feeds[x].shape[1])] * 2),
    "log softmax": lambda n, x: n.LogSoftmax(x),
}


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("rows", [(1, 197), (1, 577), (3, 50)])
@pytest.mark.parametrize("kernel", ROW_KERNELS)
def test_no_candidate_computes_every_row_for_a_few(kernel, rows, threads):
    net = Net()
    ROW_KERNELS[kernel](net, net.input(normal(*rows, 256)))
    for workload in extract_tasks(net.model()):
        sketch = sketch_for(SketchInput(workload.kernel, parse_target("llvm").machine, threads))
        bodies = (lower(sketch.schedule(x.choices), "f").body for x in sketch.candidates())
        operations = list(map(work, bodies))
        assert max(operations) < 3 * min(operations)
