"""Primitives that are refused, and schedules that random ones seldom reach."""

import numpy as np
import pytest

from mlfc.tir.dtype import FLOAT32, INDEX, INT32
from mlfc.tir.evaluate import evaluate_stage
from mlfc.tir.expr import Buffer, cast, op
from mlfc.tir.lowering.lower import lower
from mlfc.tir.scheduling.nests import ScheduleError
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Axis, Check, Kernel, Reduce, make_map
from mlfc.tir.text import function_text
from tests.backends import run_functions, run_schedule
from tests.tir.interpreter import assert_interprets


def chain():
    x, i, j, k = Buffer("x", (6, 5), FLOAT32), Axis("i", 6), Axis("j", 4), Axis("k", 5)
    check = Check((), (i,), (x[i, 0] < 100,))
    a = make_map("a", (i, k), op("guard", k > 0, x[i, k - 1], 0))
    b = Reduce((Buffer("b", (6, 4), FLOAT32),), (i, j), (a.output[i, k],), (k,), "add")
    c = make_map("c", (i, j), b.output[i, j] + a.output[i, j])
    return Kernel((x,), (check, a, b, c))


ILLEGAL = [
    [("tile", "b")],
    [("split", "z", "i", 2)],
    [("split", "b", "z", 2)],
    [("split", "b", "i", 0)],
    [("vectorize", "b", "i"), ("split", "b", "i", 2)],
    [("fuse", "b", ["i", "j"]), ("split", "b", "j", 2)],
    [("reorder", "b", ["i", "i"])],
    [("split", "b", "i", 2), ("reorder", "b", ["ii", "io"])],
    [("fuse", "b", [])],
    [("fuse", "b", ["j", "i"])],
    [("fuse", "b", ["j", "k"])],
    [("split", "b", "i", 2), ("fuse", "b", ["io", "ii"])],
    [("parallel", "b", "k")],
    [("parallel", "check", "i")],
    [("compute_at", "c", "b", "i")],
    [("compute_at", "a", "b", "i")],
    [("compute_at", "check", "c", "i")],
    [("compute_at", "b", "c", "i"), ("compute_at", "b", "c", "j")],
    [("compute_at", "b", "c", "i"), ("split", "c", "i", 2)],
    [("compute_at", "b", "c", "i"), ("cache_write", "c")],
    [("cache_write", "check")],
    [("cache_read", "a", 0, [("i", 1), ("k", 1)])],
    [("cache_read", "b", 1, [("i", 1), ("k", 1)])],
    [("cache_read", "b", 0, [("i", 1)])],
    [("cache_read", "b", 0, [("i", 1), ("z", 1)])],
    [("cache_read", "b", 0, [("i", 1), ("k", 0)])],
    [("cache_read", "b", 0, [("i", 1), ("k", 2)])],
    [("cache_read", "b", 0, [("i", 3), ("i", 2), ("i", 1), ("k", 1)])],
    [("rfactor", "c", "i", 2)],
    [("rfactor", "b", "i", 2)],
    [("rfactor", "b", "k", 0)],
    [("rfactor", "b", "k", 2), ("rfactor", "b", "lane", 2)],
]


@pytest.mark.parametrize("steps", ILLEGAL, ids=str)
def test_illegal_step_is_refused_and_changes_nothing(steps):
    *legal, (name, args) = [(name, args) for name, *args in steps]
    schedule = Schedule.replay(chain(), legal)
    before = function_text(lower(schedule, "f"))
    with pytest.raises(ScheduleError):
        Schedule.replay(chain(), [*legal, (name, args)])
    if hasattr(schedule, name):
        with pytest.raises(ScheduleError):
            getattr(schedule, name)(*args)
    assert function_text(lower(schedule, "f")) == before
    assert len(schedule.trace) == len(legal)


def test_split_takes_no_name_that_a_loop_has():
    c, co = Axis("c", 4), Axis("co", 3)
    schedule = Schedule(Kernel((), (make_map("y", (co, c), cast(c + co, INT32)),)))
    outer, _ = schedule.split("y", "c", 2)
    assert schedule["y"].loop(outer).axis is c


@pytest.mark.parametrize(("last", "status"), [(0, 0), (100, 1)])
def test_check_gives_the_status(last, status):
    schedule, x = Schedule(chain()), np.zeros((6, 5), np.float32)
    schedule.vectorize("check", "i")
    schedule.parallel("c", "i")
    x[5, 0] = last
    arrays = {schedule.kernel.inputs[0]: x}
    assert run_functions([lower(schedule, "f")], arrays, threads=2)[0] == [status]


@pytest.mark.parametrize(("reducer", "expected"), [("min", -3), ("max", 2)])
def test_extremes_of_indices(reducer, expected):
    x, k = Buffer("x", (3,), INDEX), Axis("k", 3)
    stage = Reduce((Buffer("y", (), INDEX),), (), (x[k],), (k,), reducer)
    for values in ([2, -3, 1], [-3, 2, 1]):
        assert run_schedule(Schedule(Kernel((x,), (stage,))), {x: np.array(values)}) == [expected]


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("reducer", ["min", "max", "argmin", "argmax"])
def test_nan_wins_a_reduction(reducer, lanes):
    x, k = Buffer("x", (11,), FLOAT32), Axis("k", 11)
    values = (x[k], cast(k, INT32))[: 1 + reducer.startswith("arg")]
    outputs = tuple(Buffer("y", (), value.dtype) for value in values)
    stage = Reduce(outputs, (), values, (k,), reducer)
    schedule = Schedule(Kernel((x,), (stage,)))
    schedule.vectorize(schedule.rfactor("y", "k", lanes), "lane")
    schedule.vectorize("y", "lane")
    arrays = {x: np.array([1, 2, 3, 4, 5, 6, np.nan, 0, 9, np.nan, 1], np.float32)}
    for results in (run_schedule(schedule, arrays), evaluate_stage(stage, arrays)):
        np.testing.assert_array_equal(results, [np.nan, 6][: len(values)])


@pytest.mark.parametrize("threads", [1, 2])
def test_each_thread_has_its_own_scratch(threads):
    x, i, k = Buffer("x", (64, 3001), INT32), Axis("i", 64), Axis("k", 3001)
    a = make_map("a", (i, k), x[i, k] * 3)
    schedule = Schedule(Kernel((x,), (a, make_map("b", (i, k), a.output[i, 3000 - k]))))
    schedule.compute_at("a", "b", "i")
    schedule.parallel("b", "i")
    data = np.arange(x.size, dtype=np.int32).reshape(x.shape)
    (result,) = run_schedule(schedule, {x: data}, threads=threads)
    np.testing.assert_array_equal(result, data[:, ::-1] * 3)


def test_a_load_that_never_happens_does_not_widen_a_region():
    x, i, j = Buffer("x", (3,), INT32), Axis("i", 3), Axis("j", 2)
    a = make_map("a", (i,), x[i] + 1)
    b = make_map("b", (j,), a.output[0] + op("guard", j > 5, a.output[j + 9], 0))
    schedule = Schedule(Kernel((x,), (a, b)))
    schedule.split("b", "j", 2)
    schedule.compute_at("a", "b", "jo")
    assert_interprets(schedule, {x: np.array([1, 2, 3], np.int32), b.output: np.array([2, 2])})


def test_an_inner_stage_reads_only_what_an_outer_one_computed():
    """For one `j`, the two loads of `b` have no tight hull. For all four together, they do."""
    x, i, row, j = Buffer("x", (9,), INT32), Axis("i", 9), Axis("row", 2), Axis("j", 4)
    a = make_map("a", (i,), x[i] + 1)
    b = make_map("b", (i,), a.output[i] * 2)
    c = make_map("c", (row, j), b.output[j] - b.output[3 - j])
    schedule = Schedule(Kernel((x,), (a, b, c)))
    schedule.compute_at("b", "c", "j")
    schedule.compute_at("a", "c", "row")
    expected = np.array([[-6, -2, 2, 6]] * 2)
    assert_interprets(schedule, {x: np.arange(9, dtype=np.int32), c.output: expected})
