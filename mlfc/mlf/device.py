"""What an archive says about the kernels of a GPU module, and about the order of their launches."""

from dataclasses import dataclass, field

from mlfc.mlf.shaders import Shader

DEVICE_TYPES = {"llvm": 1, "c": 1, "cuda": 2, "opencl": 4, "vulkan": 7, "rocm": 10}
"""DLPack's number for the device of each kind of target."""

STATUS_BYTES = 4
"""The size of the word in which a kernel reports a failed check."""

BUFFER_ALIGNMENT = 16
"""Kernels load and store vectors of up to this many bytes."""


@dataclass(frozen=True)
class DeviceKernel:
    """A way to launch the function `symbol`. A graph calls it by `name`."""

    name: str
    symbol: str
    grid: int
    block: int
    status: int
    """What the model returns if the kernel sets its status word, or zero if it has none."""
    shared_bytes: int = 0
    """The shared memory that a launch asks for, beside what the kernel declares."""
    starts_early: bool = False
    """Whether it waits for the launch before it itself, and so may start before that one ends."""


@dataclass(frozen=True)
class Launch:
    """One run of a kernel: its index, and its arguments as offsets in the device's block."""

    kernel: int
    args: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """A run within one block of device memory, in which every place is an offset in bytes."""

    size: int
    ports: tuple[int, ...]
    """The inputs and then the outputs. No other argument has the offset of one."""
    status: int
    """The first of the status words. A kernel that can fail takes its own last."""
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class DeviceCode:
    """The part of a module's description that a GPU's driver needs."""

    kind: str
    """That of the target, such as `cuda`."""
    images: tuple[str, ...]
    """Members that each hold every kernel. The first that the driver accepts is used."""
    kernels: tuple[DeviceKernel, ...]
    plan: Plan | None
    """Of the AOT executor. The constants lie at the start of its block."""
    defers_checks: bool = False
    """Whether each launch that can fail has a status word of its own, in order, and all launches
    are safe after a failure. Otherwise they share one, and the host must wait for it each time."""
    state: int | None = field(default=None, metadata={"optional": True})
    """Where the module's state starts in the block, if it has one."""
    shaders: tuple[Shader, ...] = field(default=(), metadata={"optional": True})
    """Only on Vulkan, where each image is one kernel: that of each image."""


def constants_member(name: str) -> str:
    """The path in the archive of a GPU module's weights, under the AOT executor."""
    return f"codegen/host/include/{name}_constants.bin"


def first_state_member(name: str) -> str:
    """The path of what a GPU module's C host writes to reset its state."""
    return f"codegen/host/include/{name}_state.bin"
