"""Tuning a whole model, from Python and from the command line."""

import signal
import subprocess
import sys
from concurrent.futures import Future

import numpy as np
import psutil
import pytest

import mlfc
from mlfc.boards import run_on_board
from mlfc.cli import main
from mlfc.tune import extract_tasks, tune
from mlfc.tuning import JSONDatabase, Measurement, ReplayTrace, ScheduleFunction
from mlfc.tuning.measuring.measure import TrialError
from tests.external import tool
from tests.models import Net, normal
from tests.tuning.support import FOREIGN, contexts_of, done, eventually, is_gone, listening, matmuls

NET = matmuls(32, 48, 16)


class Scripted:
    """Every candidate kernel takes half the time. `whole` says what becomes of the model."""

    def __init__(self, whole):
        self._whole = whole

    def run(self, job):
        if job.check:
            return done(Measurement(1.0, 2.0))
        future = Future()
        try:
            future.set_result(self._whole(job))
        except TrialError as error:
            future.set_exception(error)
        return future


def refuse(job):
    raise TrialError("refused")


def crash_if_tuned(job):
    return Measurement(1.0, 1.0) if job.candidate is job.default else refuse(job)


def command(tmp_path, *arguments):
    model = tmp_path / "model.onnx"
    model.write_bytes(NET.model().SerializeToString())
    return [sys.executable, "-m", "mlfc", "tune", model, "--threads", "1", *arguments]


def code(records=None):
    return mlfc.build(NET.model(), threads=1, records=records).module.files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("whole", "improved"),
    [
        (lambda job: Measurement(1.0, 2.0), 2),
        (lambda job: Measurement(2.1, 2.0), 0),
        (crash_if_tuned, 0),
        (refuse, 2),
    ],
    ids=["faster", "slower", "broken", "unmeasurable"],
)
@pytest.mark.sampled(2)
def test_the_whole_model_has_the_last_word(tmp_path, whole, improved):
    path = tmp_path / "r.jsonl"
    result = tune(NET.model(), records=path, trials=12, threads=1, runner=Scripted(whole))
    assert (result.trials, result.tasks, result.improved) == (12, 2, improved)
    assert (code(path) != code()) == bool(improved)
    NET.check(records=path)


@pytest.mark.slow
@pytest.mark.parametrize(("cost", "winners"), [(1.0, [True, True]), (3.0, [True, False])])
@pytest.mark.parametrize("together", [True, False])
@pytest.mark.sampled(1)
def test_a_tuner_leaves_the_tasks_of_another_alone(tmp_path, together, cost, winners):
    def share(task, database, cost):
        runner = Scripted(lambda job: Measurement(cost, 2.0))
        tune(NET.model(), records=database, trials=3, threads=1, tasks=[task], runner=runner)

    opened_early = JSONDatabase(tmp_path)
    share(0, tmp_path, 1.0)
    share(1, opened_early if together else tmp_path, cost)
    assert [not JSONDatabase(tmp_path).chosen(x.key).default for x in contexts_of(NET)] == winners


@pytest.mark.slow
def test_a_users_schedule_reaches_the_build(tmp_path):
    def tile(schedule, choose):
        schedule.split("out", "i0", choose("factor", [3, 5]))

    path, runner = tmp_path / "r.jsonl", Scripted(lambda job: Measurement(1.0, 2.0))
    options = {"space": ScheduleFunction(tile), "runner": runner, "threads": 1, "tasks": [1]}
    assert tune(NET.model(), records=path, trials=9, **options).trials == 2
    assert code(path) != code()
    NET.check(records=path)


@pytest.mark.slow
@pytest.mark.parametrize(("max_ram", "improved"), [(10_000, 0), (20_000, 1)])
def test_a_winner_must_fit_in_the_ram(tmp_path, max_ram, improved):
    # The input and the output take 7,680 bytes, and this schedule keeps 4,608 more of sums.
    greedy, path = ScheduleFunction(lambda schedule, choose: None), tmp_path / "r.jsonl"
    model, options = matmuls(32, 48).model(), {"target": "c", "max_ram": max_ram}
    runner = Scripted(lambda job: Measurement(1.0, 2.0))
    result = tune(model, records=path, trials=1, space=greedy, runner=runner, **options)
    assert result.improved == improved
    assert 7680 + mlfc.build(model, records=path, **options).module.workspace_bytes <= max_ram


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.sampled(1)
def test_a_killed_tuner_loses_no_record_leaves_no_process_and_resumes(tmp_path, ending):
    path = tmp_path / "r.jsonl"
    with subprocess.Popen(command(tmp_path, "-o", path), stderr=subprocess.PIPE) as tuner:
        try:
            eventually(lambda: path.exists() and path.read_text().count("\n") >= 3)
            committed = JSONDatabase(path).records()
            descendants = psutil.Process(tuner.pid).children(recursive=True)
            assert not listening(psutil.Process(tuner.pid), *descendants)
            tuner.send_signal(ending)
            _, errors = tuner.communicate(timeout=60)
        finally:
            tuner.kill()
    assert descendants
    eventually(lambda: all(map(is_gone, descendants)))
    if ending == signal.SIGINT:
        assert (tuner.returncode, b"Traceback" in errors) == (130, False)
        assert b"stopped; " in errors
    kept = JSONDatabase(path).records()
    assert all(record in kept for record in committed)

    resumed = subprocess.run(command(tmp_path, "-o", path, "--trials", "4"), capture_output=True)
    assert resumed.returncode == 0, resumed.stderr
    assert b"4 trials" in resumed.stdout
    assert b"gain" not in resumed.stderr
    trials = [x for x in JSONDatabase(path).records() if not x.verdict]
    assert len({(x.kernel, str(x.choices)) for x in trials}) == len(trials) == len(kept) + 4
    NET.check(records=path)


def test_tasks_are_listed(tmp_path):
    lines = subprocess.check_output(command(tmp_path, "--tasks", "list"), text=True).splitlines()
    assert [x.split()[:2] for x in lines[1:]] == [["0_matmul_relu", "1"], ["1_matmul_relu", "1"]]


def test_the_command_takes_bounds(tmp_path, capsys):
    net, path = Net(), tmp_path / "model.onnx"
    net.Expand(net.input(normal(1)), net.input(np.array([3])))
    path.write_bytes(net.model().SerializeToString())
    bounds = f"{net.model().graph.output[0].name}:[77]"
    for extra, status in (([], 1), (["--bounds", bounds], 0)):
        with pytest.raises(SystemExit) as ending:
            main(["tune", str(path), "--tasks", "list", *extra])
        assert ending.value.code == status
    printed = capsys.readouterr()
    assert "--bounds" in printed.err
    assert "0_expand" in printed.out


@pytest.mark.slow
def test_a_microcontroller_is_tuned_by_estimating_cycles(tmp_path):
    tool("arm-none-eabi-gcc"), tool("qemu-system-arm")
    net, path = matmuls(12, 10, rows=6), tmp_path / "r.jsonl"
    options = {"target": "c -mcpu=cortex-m4", "max_ram": 1024}
    result = tune(net.model(), records=path, trials=4, **options)
    assert (result.counted, result.trials, result.failures) == (True, 4, 0)
    tuned, untuned = (
        run_on_board(mlfc.build(net.model(), records=x, **options).module, "cortex-m4", net.feeds)
        for x in (path, None)
    )
    assert (tuned.estimated_cycles < untuned.estimated_cycles) == bool(result.improved)
    assert tuned.estimated_cycles <= untuned.estimated_cycles
    assert result.unit == "estimated cycles"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": 0}, "seconds is 0"),
        ({"seconds": float("nan")}, "seconds is nan"),
        ({"trials": 1.5}, "trials is 1.5"),
        ({"timeout": -1}, "timeout is -1"),
        ({"tasks": [2]}, "there is no task 2"),
        ({"tasks": 1}, "tasks is 1"),
        ({"space": lambda schedule, choose: None}, "give ScheduleFunction"),
        ({"strategy": ReplayTrace}, "give an instance"),
        ({"scheduler": "round-robin"}, "give a class"),
        ({"target": FOREIGN}, "cannot run code for"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(mlfc.OptionError, match=message):
        tune(NET.model(), records=tmp_path / "r.jsonl", **options)
    assert not list(tmp_path.iterdir())


def test_a_missing_c_compiler_is_refused_before_any_trial(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    with pytest.raises(mlfc.OptionError, match="needs a C compiler"):
        tune(NET.model(), records=tmp_path / "r.jsonl", target="c")


@pytest.mark.slow
def test_a_dynamic_model_is_tuned_at_the_size_that_ranked_it(tmp_path):
    net, path = Net(), tmp_path / "r.jsonl"
    net.MatMul(net.input(normal(9, 32), declared=["rows", 32]), normal(32, 48))
    dims = {"rows": range(1, 65)}
    assert any([16] in x.fills.values() for x in extract_tasks(net.model(), dims=dims))
    result = tune(net.model(), records=path, trials=4, threads=1, dims=dims)
    assert (result.trials, result.failures) == (4, 0)
    net.check(records=path, dims=dims)
