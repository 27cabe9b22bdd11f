"""Random graphs give onnxruntime's answers on the GPU targets, in each type and at open sizes."""

import os

import ml_dtypes
import numpy as np
import pytest

import mlfc
from mlfc.runtime.gpu.vulkan.devices import chosen_device
from tests.narrow_floats import assert_within_rounding, narrowed, narrowed_feeds
from tests.random_models import random_case
from tests.sampling import seeds
from tests.test_random_models import INTEGER_KINDS, check_case, check_compressed

pytestmark = pytest.mark.slow


@pytest.fixture
def target(target, seed):
    """Some graphs have float64. On Vulkan, every other pair also has all that the device does."""
    if target != "vulkan":
        return target
    return chosen_device().target if seed // 2 % 2 else "vulkan -supports_float64=1"


@pytest.mark.parametrize("seed", seeds(4, 300))
def test_floats(target, seed):
    case = random_case(seed, ("float", "products")[seed // 2 % 2], open_size=seed % 2)
    check_case(case, 1e-4, target=target)


@pytest.mark.parametrize("seed", seeds(2, 200))
def test_compressed_weights(target, seed):
    check_compressed(seed, target=target)


@pytest.mark.parametrize("seed", seeds(2, 200))
def test_integers(target, seed):
    case = random_case(seed, INTEGER_KINDS[seed // 2 % 4], open_size=seed % 2)
    check_case(case, 0, target=newer(target, seed // 8 % 2))


@pytest.mark.parametrize("seed", seeds(4, 400))
def test_narrow_floats(target, seed):
    case = random_case(seed, "float" if seed % 5 == 4 else "products", open_size=seed % 2)
    dtype, target = (np.float16, ml_dtypes.bfloat16)[seed // 2 % 2], newer(target, seed % 3)
    loaded = mlfc.load(mlfc.build(narrowed(case.model, dtype), dims=case.dims, target=target))
    for feeds in case.runs:
        assert_within_rounding(loaded.run(narrowed_feeds(feeds, dtype)), case.model, feeds, dtype)


def newer(target, wanted):
    """Tensor cores have other instructions from sm_80 on, which the double also runs."""
    return target.replace("sm_75", "sm_80") if wanted and os.getenv("FAKE_CUDA_KERNELS") else target
