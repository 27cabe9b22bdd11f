"""Task schedulers and search strategies, on simulated costs."""

import json
import math
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from statistics import mean

import pytest

from mlfc.tuning import (
    Database,
    GradientBased,
    GuidedSearch,
    ReplayTrace,
    RoundRobin,
    ScheduleFunction,
)
from tests.models import normal
from tests.tuning.support import Simulator, contexts_of, matmuls

TARGET = "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512"


def simulate(kind, contexts, cost=lambda *_: 1.0, database=None, batch=6, **limits):
    simulator, database = Simulator(cost), database or Database()
    return kind(simulator, simulator, database, batch).tune(contexts, **limits), database


@pytest.mark.parametrize(("trials", "shares"), [(12, [4, 4, 4]), (23, [8, 8, 7]), (1, [1, 0, 0])])
def test_round_robin_commits_exactly_the_trials_asked_for(trials, shares):
    contexts = contexts_of(matmuls(8, 16, 24, 8))
    _, database = simulate(RoundRobin, contexts, batch=4, trials=trials)
    assert [len(database.records(x.key)) for x in contexts] == shares
    assert len(database.records()) == trials


def test_replay_goes_on_in_a_small_space_and_guided_search_stops():
    net = matmuls(8)
    net.Relu("x0")
    for strategy, count in ((ReplayTrace(), 11), (GuidedSearch(), 1)):
        _, database = simulate(RoundRobin, contexts_of(net, strategy), trials=11)
        assert len(database.records()) == count


def test_equal_kernels_are_one_task():
    assert [x.workload.count for x in contexts_of(matmuls(8, 16, 16, 16, 16))] == [1, 3]


@pytest.mark.parametrize("strategy", [ReplayTrace, GuidedSearch])
def test_a_search_repeats_by_its_seed_and_resumes_without_repeating(strategy):
    def search(database=None):
        contexts = contexts_of(matmuls(64, 96), strategy(), TARGET)
        return simulate(RoundRobin, contexts, database=database, trials=10)[1]

    first, second = search(), search()
    assert [x.choices for x in first.records()] == [x.choices for x in second.records()]
    assert len({str(x.choices) for x in search(first).records()}) == 20


def test_time_goes_where_the_latency_is():
    small, large = contexts_of(matmuls(64, 96, 128), GuidedSearch(), TARGET)
    _, database = simulate(
        GradientBased, [small, large], lambda x, _: 1000.0 if x is small else 1.0, trials=40
    )
    assert len(database.records(small.key)) > 3 * len(database.records(large.key))


def test_guided_search_learns_what_the_estimate_misses():
    (context,) = contexts_of(matmuls(256, 256, rows=112), target=TARGET)
    costs = {}
    for cycles, choices in context.candidates:
        error = abs(math.log(choices["rows"] / 3)) + abs(math.log((choices["block"] + 1) / 16))
        costs[json.dumps(context.sketch.schedule(choices).trace)] = cycles * (1 + 0.3 * error)
    assert costs[json.dumps(context.default.trace)] > 1.15 * min(costs.values())

    def best(strategy, seed):
        contexts = [replace(context, strategy=strategy, seed=seed)]
        _, database = simulate(RoundRobin, contexts, lambda _, x: costs[json.dumps(x)], trials=32)
        return min(x.cost for x in database.records()) / min(costs.values())

    assert best(GuidedSearch(), 0) < 1.03 < mean(best(ReplayTrace(), seed) for seed in range(8))


def test_a_lucky_trial_does_not_survive_the_final():
    (context,) = contexts_of(matmuls(64, 96), GuidedSearch(), TARGET)
    timings = Counter()

    def cost(_, trace):
        timings[str(trace)] += 1
        return 1.0 if trace == context.default.trace else 0.7 if timings[str(trace)] == 1 else 1.1

    simulator = Simulator(cost)
    scheduler = RoundRobin(simulator, simulator, Database())
    (task,) = scheduler.tune([context], trials=8)
    assert task.best_ratio() == 0.7
    assert [x.default for x in scheduler.verdicts([task])] == [True]


def test_a_schedule_function_is_a_space_and_its_exceptions_are_failures():
    def tile(schedule, choose):
        factor = choose("factor", [0, 2, 4])
        _, inner = schedule.split("out", "i0", factor)
        if factor == 4 and choose("unroll", [0, 1]):
            schedule.unroll("out", inner)

    net = matmuls(8)
    net.Add("x0", normal(24, 8))
    contexts = contexts_of(net, GuidedSearch(), space=ScheduleFunction(tile))
    records = simulate(RoundRobin, contexts, trials=50)[1].records()
    assert sorted(tuple(x.choices.values()) for x in records) == [(0,), (2,), (4, 0), (4, 1)]
    assert [x.choices for x in records if "cannot split" in (x.error or "")] == [{"factor": 0}]


def test_an_edited_schedule_function_is_searched_anew():
    def trials(loop):
        space = ScheduleFunction(lambda x, choose: x.split("out", loop, choose("factor", [2, 4])))
        contexts = contexts_of(matmuls(8, 16), GuidedSearch(), space=space)
        return simulate(RoundRobin, contexts, database=database, trials=9)[0][0].trials

    database = Database()
    assert [trials("i0"), trials("i0"), trials("i1")] == [2, 0, 2]


@pytest.mark.parametrize("options", [["ij", "ji"], [0.5], []])
def test_a_choice_among_anything_but_whole_numbers_says_so(options):
    space = ScheduleFunction(lambda schedule, choose: choose("order", options))
    _, database = simulate(RoundRobin, contexts_of(matmuls(8, 16), space=space), trials=1)
    assert "give some whole numbers" in database.records()[0].error


def test_compiling_does_not_import_the_tuner():
    script = "import sys, mlfc.tuning.tasks.records; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"psutil", "rich", "distributed", "onnx", "cloudpickle"} & set(loaded)
