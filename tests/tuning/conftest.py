"""Fixtures of the tests of sketches."""

import random

import pytest

from mlfc.tuning.sketches.default import sketch_for
from mlfc.tuning.tasks import records


@pytest.fixture
def any_candidate(monkeypatch, seed):
    """Makes `build` take a random candidate for each kernel."""
    chooser = random.Random(seed)

    def schedule(task):
        sketch = sketch_for(task)
        return sketch.schedule(chooser.choice(list(sketch.candidates())).choices)

    monkeypatch.setattr(records, "default_schedule", schedule)
