"""Fixtures and settings common to the whole suite."""

import gc
import os
from pathlib import Path

import hypothesis
import pytest

from mlfc.tir import verify
from tests.external import unavailable
from tests.sampling import FULL, keep_samples

pytest_plugins = ["pytester"]

verify.every_step = True
# Tests replace parts of the compiler, which no key would notice. Those of the cache turn it on.
os.environ["MLFC_CACHE"] = "off"
os.environ["VK_INSTANCE_LAYERS"] = "VK_LAYER_KHRONOS_validation"

# Derandomised, so that a failure is the commit's fault; no deadlines, since examples compile code.
hypothesis.settings.register_profile(
    "mlfc",
    derandomize=True,
    deadline=None,
    max_examples=1000 if FULL else 100,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("mlfc")


def pytest_collection_modifyitems(items):
    def group(item):
        mark = item.get_closest_marker("sampled")
        return mark and (item.function, *mark.args)

    keep_samples(items, group)


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's models and archives, which lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        unavailable("the reference data in ../shared is not there")
    return folder


@pytest.fixture
def validated(capfd):
    """Fails the test if Vulkan's validation layer, which prints its findings, has any."""
    if not any(Path("/usr/share/vulkan").glob("*/VkLayer_khronos_validation.json")):
        unavailable("Vulkan's validation layer is not installed")
    yield
    gc.collect(1)
    assert "Validation" not in (printed := capfd.readouterr().out), printed
