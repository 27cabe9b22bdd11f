"""What the SPIR-V of a `vulkan` module and its host agree on.

Each kernel is a module of its own, whose buffers are in descriptor set 0. Binding `n` of its
`Shader` has two specialisation constants. Number `2 * n` is its offset in bytes from the start of
its descriptor, which a device may need more aligned than a buffer is.

If the kernel has no more bindings than descriptors, each has its own, under its number. Otherwise
the set is one array of descriptors, each of which spans as many as it can, and constant `2 * n + 1`
is the index there. That needs no feature, since the index is a constant.
"""

from dataclasses import dataclass
from typing import NamedTuple

ENTRY_POINT = "main"
MAX_DESCRIPTOR_ALIGNMENT = 256
MAX_RANGE = 1 << 31
"""The most that a descriptor spans, whatever the device allows, since an index is signed."""
_MAX_WORKGROUPS = 65535
"""Along one axis, on every device."""


class DeviceFeature(NamedTuple):
    """What only some devices have."""

    name: str
    capability: int
    """That which a SPIR-V module declares if it needs the feature."""


FEATURES = {
    "supports_8bit_buffer": DeviceFeature("storageBuffer8BitAccess", 4448),
    "supports_16bit_buffer": DeviceFeature("storageBuffer16BitAccess", 4433),
    "supports_int64": DeviceFeature("shaderInt64", 11),
    "supports_float64": DeviceFeature("shaderFloat64", 10),
}
"""By the option of the target that allows each."""


class FloatControl(NamedTuple):
    """A promise about floats, which a device makes for each width by a property."""

    property: str
    """Without the width."""
    capability: int
    mode: int


FLOAT_EXTENSION = "SPV_KHR_float_controls"
FLOAT_CONTROLS = (
    FloatControl("shaderSignedZeroInfNanPreserveFloat", 4466, 4461),
    FloatControl("shaderRoundingModeRTEFloat", 4467, 4462),
)
"""Each module asks that NaN, infinities and the sign of zero be kept, and for rounding to even.

The host takes out the instructions of those that its device lacks.
"""


@dataclass(frozen=True)
class ShaderBinding:
    """Bytes of one of a launch's arguments."""

    argument: int
    start: int
    size: int
    writes: bool


@dataclass(frozen=True)
class Shader:
    """What the host must know of the kernel `symbol`."""

    symbol: str
    bindings: tuple[ShaderBinding, ...]
    descriptors: int
    shared_bytes: int
    checksum: int
    """The CRC-32 of its module. A driver checks nothing, and may crash on a damaged one."""


def workgroups(grid: int) -> tuple[int, int]:
    """The columns and rows in which a launch's blocks are dispatched. Any over do nothing."""
    rows = -(-grid // _MAX_WORKGROUPS)
    return -(-grid // rows), rows
