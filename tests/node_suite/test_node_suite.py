"""ONNX's node cases keep their recorded outcomes. `python -m tests.node_suite --update` records."""

import os

import pytest

from mlfc.testing import device_enabled
from tests.node_suite import __main__ as command
from tests.node_suite.cases import CRASH, PASS, REFUSED, WRONG, Outcome, case_names, run_case
from tests.node_suite.expected import TARGETS, recorded, verdict
from tests.sampling import SEED, sample

EXPECTED = {target: recorded(target) for target in TARGETS}
QUICK = {"llvm": 120, "c": 20, "opencl": 30, "vulkan": 40}
MARKS = dict.fromkeys(("opencl", "vulkan"), (pytest.mark.uses_gpu, pytest.mark.slow))


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=MARKS.get(target, ()))
        for target in TARGETS
        for name in sample(case_names(), QUICK[target], SEED)
    ],
)
def test_a_node_case(target, name, request):
    if not device_enabled(target):
        pytest.skip(f"{target} is not enabled")
    if target == "vulkan":
        request.getfixturevalue("validated")
    outcome = run_case(name, target)
    found, expected = verdict(name, outcome), EXPECTED[target].get(name)
    assert found not in (WRONG, CRASH), outcome.detail
    # Another release of onnx has other cases.
    assert expected in (found, None), outcome.detail


def _dying(name, target):
    return os._exit(1) if name == "fatal" else Outcome(PASS, str(len(case_names())))


def test_jobs_outlive_a_case_that_kills_its_process(monkeypatch):
    monkeypatch.setattr(command, "run_case", _dying)
    names = ["a", "fatal", "b", "c", "fatal", "d"]
    found = sorted((name, x.status) for name, x in command.outcomes(names, "llvm", jobs=2))
    assert found == sorted((name, CRASH if name == "fatal" else PASS) for name in names)


def test_opencl_refuses_only_what_the_cpu_does():
    opencl, llvm = ({x for x, y in EXPECTED[t].items() if y == REFUSED} for t in ("opencl", "llvm"))
    assert opencl == llvm
