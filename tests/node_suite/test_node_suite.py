"""ONNX's node cases keep their recorded outcomes. `python -m tests.node_suite --update` records."""

import pytest

from mlfc.testing import device_enabled
from tests.node_suite.cases import CRASH, WRONG, case_names, run_case
from tests.node_suite.expected import TARGETS, recorded, verdict
from tests.sampling import SEED, sample

EXPECTED = {target: recorded(target) for target in TARGETS}
QUICK = {"llvm": 120, "c": 20, "opencl": 30}
MARKS = {"opencl": [pytest.mark.uses_gpu, pytest.mark.slow]}


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=MARKS.get(target, ()))
        for target in TARGETS
        for name in sample(case_names(), QUICK[target], SEED)
    ],
)
def test_a_node_case(target, name):
    if not device_enabled(target):
        pytest.skip(f"{target} is not enabled")
    outcome = run_case(name, target)
    found, expected = verdict(name, outcome), EXPECTED[target].get(name)
    assert found not in (WRONG, CRASH), outcome.detail
    # Another release of onnx has other cases.
    assert expected in (found, None), outcome.detail
