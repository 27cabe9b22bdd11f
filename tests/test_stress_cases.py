"""Models of the kinds that compilers have miscompiled, on each CPU target and executor."""

import runpy

import pytest

from tests.models import assert_same, reference, run


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["aot", "graph"])
@pytest.mark.parametrize("target", ["c", "llvm"])
def test_every_case_agrees_with_onnxruntime(shared, target, executor):
    cases = runpy.run_path(shared / "cases" / "stress_cases.py")["CASES"]
    failures = {}
    for name, make in cases.items():
        model, feeds = make()
        try:
            actual = run(model, feeds, target=target, executor=executor)
            assert_same(actual, reference(model, feeds), 1e-5)
        except Exception as error:
            failures[name] = error
    assert cases
    assert failures == {}
