"""What the kernels of a `vulkan` target may use. The defaults are what every device has."""

from collections.abc import Mapping
from dataclasses import dataclass

from mlfc.errors import OptionError

FEATURES = ("supports_8bit_buffer", "supports_16bit_buffer", "supports_int64", "supports_float64")
LIMITS = {"max_per_stage_descriptor_storage_buffer": 4, "max_storage_buffer_range": 1 << 27}
"""These and `FEATURES` are options, under TVM's names."""

UNUSED_OPTIONS = (
    *(f"supports_{x}" for x in ("int8", "int16", "int32", "float16", "float32")),
    *("supported_subgroup_operations", "supports_cooperative_matrix"),
    *("supports_integer_dot_product", "supports_storage_buffer_storage_class"),
    *("supports_push_descriptor", "supports_dedicated_allocation", "max_push_constants_size"),
    *(f"max_block_size_{x}" for x in "xyz"),
    *("max_uniform_buffer_range", "vulkan_api_version", "max_spirv_version"),
)
"""They allow what no kernel needs."""

_LEAST_RANGE = 1024


@dataclass(frozen=True)
class VulkanLimits:
    """Those beside a `Gpu`'s, on which no schedule depends."""

    features: frozenset[str]
    descriptors: int
    buffer_range: int


def vulkan_limits(options: Mapping[str, str]) -> VulkanLimits:
    """The limits that a target's options state."""
    for name in FEATURES:
        if options.get(name, "0") not in ("0", "1"):
            raise OptionError(f"-{name} is {options[name]!r}; give 0 or 1")
    descriptors, span = (int(options.get(*pair)) for pair in LIMITS.items())
    if span < _LEAST_RANGE:
        raise OptionError(
            f"-max_storage_buffer_range is {span}; give at least {_LEAST_RANGE} bytes"
        )
    return VulkanLimits(frozenset(x for x in FEATURES if options.get(x) == "1"), descriptors, span)
