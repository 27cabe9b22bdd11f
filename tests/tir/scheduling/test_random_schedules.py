"""No schedule changes a result, or leaves a buffer."""

import json
import random

import numpy as np
import pytest

from mlfc.tir.evaluate import evaluate_stage
from mlfc.tir.lowering.lower import lower
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.text import function_text
from tests.backends import BACKENDS, run_schedule
from tests.sampling import seeds
from tests.tir.interpreter import assert_interprets
from tests.tir.random_kernels import random_kernel, random_schedule


def case(seed):
    rng = random.Random(seed)
    kernel, arrays = random_kernel(rng)
    return random_schedule(rng, kernel), arrays


@pytest.mark.parametrize("seed", seeds(40, 1000))
def test_unscheduled(seed):
    kernel, arrays = random_kernel(random.Random(seed))
    for stage in kernel.stages:
        for output, result in zip(stage.outputs, evaluate_stage(stage, arrays), strict=True):
            np.testing.assert_array_equal(result, arrays[output], strict=True)
    assert_interprets(Schedule(kernel), arrays)


@pytest.mark.parametrize("seed", seeds(100, 3000))
def test_interpreted(seed):
    assert_interprets(*case(seed))


@pytest.mark.parametrize("seed", seeds(20, 1000))
def test_interpreted_with_reductions_in_parts(seed):
    rng = random.Random(seed)
    kernel, arrays = random_kernel(rng)
    assert_interprets(random_schedule(rng, kernel, ["split_reduction"]), arrays)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", seeds(50, 2000))
def test_compiled(seed, backend):
    schedule, arrays = case(seed)
    inputs = {x: arrays[x] for x in schedule.kernel.inputs}
    forks = any(step.primitive == "parallel" for step in schedule.trace)
    for threads in (1, 2) if forks else (1,):
        results = run_schedule(schedule, inputs, backend, threads)
        for output, result in zip(schedule.kernel.outputs, results, strict=True):
            np.testing.assert_array_equal(result, arrays[output], strict=True)


@pytest.mark.parametrize("seed", seeds(30, 1000))
def test_trace_replays_after_json(seed):
    schedule, _ = case(seed)
    replayed = Schedule.replay(schedule.kernel, json.loads(json.dumps(schedule.trace)))
    assert json.dumps(replayed.trace) == json.dumps(schedule.trace)
    assert function_text(lower(replayed, "f")) == function_text(lower(schedule, "f"))
