"""Models with the traits that exporters write: one build of each serves all of its runs."""

import runpy

import pytest

import mlfc
from tests.models import assert_same, reference


@pytest.mark.slow
@pytest.mark.parametrize("target", ["c", "llvm"])
@pytest.mark.sampled(1)
def test_every_case_agrees_with_onnxruntime(shared, target):
    cases = runpy.run_path(shared / "cases" / "exporter_cases.py")["CASES"]
    failures = {}
    for name in cases:
        model, runs, options = cases[name]()
        try:
            loaded = mlfc.load(mlfc.build(model, **{"target": target, **options}))
            for feeds in runs:
                assert_same(loaded.run(feeds), reference(model, feeds))
        except Exception as error:
            failures[name] = error
    assert cases
    assert failures == {}
