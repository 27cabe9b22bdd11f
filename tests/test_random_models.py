"""Random graphs give onnxruntime's answers, whatever the CPU and the number of threads."""

import pytest

from tests.models import TARGETS, check
from tests.random_models import random_model
from tests.sampling import seeds


@pytest.mark.parametrize("seed", seeds(60, 1500))
def test_agrees_with_onnxruntime(seed):
    check(*random_model(seed), target=TARGETS[seed // 2 % len(TARGETS)], threads=1 + seed % 2)
