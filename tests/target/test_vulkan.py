"""The options of the `vulkan` target."""

import pytest

from mlfc.errors import OptionError
from mlfc.mlf.shaders import FEATURES
from mlfc.target import parse_target, vulkan


def test_the_default_is_what_every_device_has():
    target = parse_target("vulkan")
    assert (target.machine.gpu.max_threads, target.machine.gpu.shared_bytes) == (128, 16384)
    assert vulkan.vulkan_limits(dict(target.options)) == vulkan.VulkanLimits(
        frozenset(), 4, 1 << 27
    )
    assert tuple(FEATURES) == vulkan.FEATURES


def test_what_no_kernel_uses_may_be_allowed(caplog):
    text = (
        "vulkan -supports_int64=1 -supported_subgroup_operations=63 -supports_cooperative_matrix=1"
    )
    assert str(parse_target(text)) == "vulkan -keys=vulkan,gpu -supports_int64=1"
    assert "-supports_cooperative_matrix has no effect" in caplog.text


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("-supports_int64=yes", "give 0 or 1"),
        ("-max_storage_buffer_range=16", "at least 1024"),
        ("-max_per_stage_descriptor_storage_buffer=0", "from 1 up"),
        ("-from_device=0", "has no option -from_device"),
    ],
)
def test_a_bad_option(option, message):
    with pytest.raises(OptionError, match=message):
        parse_target(f"vulkan {option}")
