"""A measurement that fails is no evidence, at any step of tuning."""

import math
from concurrent.futures import Future
from dataclasses import replace

import pytest

import mlfc
from mlfc.tuning import Database, GuidedSearch, Measurement, ScheduleFunction
from mlfc.tuning.measuring.measure import TrialError
from tests.tuning.support import contexts_of, done, matmuls

NET = matmuls(32, 48)
(CONTEXT,) = contexts_of(NET)
NO_MEMORY = TrialError("cuMemAlloc_v2 failed with CUDA_ERROR_OUT_OF_MEMORY (2)")
WRONG = TrialError("device pi: wrong answer: 1 of 9 elements differ")


def winner(**fields):
    choices = CONTEXT.candidates[-1].choices
    record = CONTEXT.record(choices, CONTEXT.sketch.schedule(choices))
    return replace(record, **{"cost": 0.5, "default_cost": 1.0, "verdict": True} | fields)


class Script:
    """Gives a ratio or an error for the recorded winner, other kernels, and the whole model."""

    def __init__(self, old=NO_MEMORY, new=NO_MEMORY, whole=NO_MEMORY, control=NO_MEMORY):
        self._old, self._new, self._whole, self._control = old, new, whole, control

    def build(self, context, trace):
        return done(self._old if trace == winner().trace else self._new)

    def run(self, job):
        whole = self._control if job.candidate is job.default else self._whole
        result = job.candidate if job.check else whole
        if isinstance(result, KeyboardInterrupt):
            raise result
        if not isinstance(result, Exception):
            return done(Measurement(result, 1.0))
        future = Future()
        future.set_exception(result)
        return future


def tune(database, script, **options):
    options = {"trials": 2, "threads": 1, "builder": script, "runner": script} | options
    return mlfc.tune(NET.model(), records=database, **options)


def choice(database):
    chosen = database.chosen(CONTEXT.key)
    if chosen is None or chosen.default:
        return "default"
    return "old" if chosen.trace == winner().trace else "new"


@pytest.mark.parametrize("verdict", [True, False], ids=["verdict", "interrupted"])
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ({}, "old"),
        ({"old": TimeoutError("timed out"), "new": 1.1}, "old"),
        ({"old": math.nan, "new": math.inf, "whole": math.nan}, "old"),
        ({"new": 0.8, "whole": 0.9}, "old"),
        ({"old": 0.5, "new": 1.1, "control": 1.0}, "old"),
        ({"old": 0.5, "new": 0.3, "control": 1.0}, "old"),
        ({"new": 0.3, "whole": 0.9}, "new"),
        ({"old": 1.1}, "default"),
        ({"old": 0.5, "whole": 1.1}, "default"),
        ({"old": WRONG}, "default"),
        ({"old": WRONG, "new": 0.3, "control": 1.0}, "default"),
    ],
    ids=str,
)
def test_only_evidence_unseats_a_winner(verdict, script, expected):
    database = Database([winner(verdict=verdict)])
    result = tune(database, Script(**script))
    assert (choice(database), result.improved) == (expected, expected != "default")


def test_failures_alone_give_no_verdict_to_hide_the_winner_of_another_thread_count():
    def code():
        return mlfc.build(NET.model(), threads=1, records=database).module.files

    database = Database([winner(threads=2)])
    before = code()
    assert tune(database, Script()).failures == 2
    assert not any(x.verdict for x in database.records(CONTEXT.key))
    assert code() == before != mlfc.build(NET.model(), threads=1).module.files


def test_a_winner_meets_the_candidates_of_another_space():
    database, space = Database([winner()]), ScheduleFunction(lambda schedule, choose: None)
    tune(database, Script(old=0.5, new=0.8, whole=0.9), space=space)
    assert choice(database) == "old"


@pytest.mark.parametrize(("old", "expected"), [(NO_MEMORY, "old"), (WRONG, "default")])
def test_an_interrupt_keeps_a_winner_unless_it_was_wrong(old, expected):
    database = Database([winner()])
    with pytest.raises(KeyboardInterrupt):
        tune(database, Script(old=old, new=0.95, whole=KeyboardInterrupt()))
    assert choice(database) == expected


def test_the_search_does_not_take_a_failure_for_a_slow_run():
    def after(error):
        search = GuidedSearch()
        (context,) = contexts_of(NET, search)
        search.tell(context, winner(verdict=False, cost=1.0))
        search.tell(other := contexts_of(NET, search)[0], winner(cost=1.0))
        for candidate in other.candidates[:5] if error else ():
            search.tell(other, replace(other.record(candidate.choices, None), error=error))
        return search.propose(context, 6)

    assert after("out of memory") == after(None)
