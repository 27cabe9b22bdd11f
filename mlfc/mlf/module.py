"""One compiled module as an archive holds it: its description and its files."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from mlfc.mlf.device import DeviceCode

Blob = bytes | memoryview
"""The contents of a member of an archive."""

ALIGNMENT = 64
"""Bytes to which an `llvm` module's constants and workspace are aligned: one cache line."""
POOL_NAME = "global_workspace"
"""The member of `struct tvmgen_<mod>_workspace_pools`, unless the pools were given names."""
UNSUPPORTED_CPU = -2
"""What an `llvm` module's functions return on a CPU that lacks their instructions."""


@dataclass(frozen=True)
class Quantization:
    """An integer `q` stands for the real number `scale * (q - zero_point)`."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model, under the name that the model gives it."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    quantization: Quantization | None = None
    dims: tuple[str | None, ...] = ()
    """Where sizes vary: for each axis, the name of its size, if any. `shape` is the greatest."""
    labels: tuple[str, ...] = ()
    """If the model has strings here: those whose positions the elements are."""
    string_keys: tuple[str, ...] = ()
    integer_keys: tuple[int, ...] = ()

    @property
    def scale(self) -> float | None:
        return self.quantization.scale if self.quantization else None

    @property
    def zero_point(self) -> int | None:
        return self.quantization.zero_point if self.quantization else None

    @property
    def keys(self) -> tuple[str, ...] | tuple[int, ...]:
        """If the model has a map for each row here: the key of each column."""
        return self.string_keys or self.integer_keys

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def unit_bytes(self) -> int:
        """Its bytes where every size that varies is 1."""
        fixed = (n for n, name in zip_longest(self.shape, self.dims) if not name)
        return int(math.prod(fixed)) * self.dtype.itemsize


@dataclass(frozen=True)
class SizeInfo:
    """A size that varies from run to run, with its least and its greatest value."""

    name: str
    low: int
    high: int
    formula: tuple[str, ...] = field(default=(), metadata={"optional": True})
    """For an output's size that follows from those of the inputs: how, in postfix notation."""


@dataclass(frozen=True)
class StateInfo:
    """A tensor that one run leaves for the next, and its bytes in the module's state."""

    tensor: TensorInfo
    """An axis that has a name in `dims` starts empty. The state of that name is its length."""
    offset: int
    size: int
    initial: str = ""
    """The bytes that it starts with, in hexadecimal, unless they are zeros."""


def first_state(states: Iterable[StateInfo]) -> bytes:
    """What a reset writes at the start of their block. The rest is room for what starts empty."""
    fixed = (x for x in states if not any(x.tensor.dims))
    return b"".join(bytes.fromhex(x.initial).ljust(x.size, b"\0") for x in fixed)


@dataclass(frozen=True)
class Products:
    """The multiply-adds of a matmul or a convolution, with every size at its greatest."""

    count: int
    integer: bool
    factors: tuple[str, ...] = ()
    """The sizes to which the count is proportional. One that is named twice counts squared."""

    def at(self, sizes: Mapping[str, int], greatest: Mapping[str, int]) -> float:
        return self.count * math.prod(sizes[name] / greatest[name] for name in self.factors)


@dataclass(frozen=True)
class KernelInfo:
    """An operator function, with the model's nodes that its calls compute."""

    name: str
    workspace_bytes: int
    nodes: tuple[str, ...]
    arguments: tuple[TensorInfo, ...] = ()
    """Given only where the module has no executor, and so its user makes the calls."""
    calls: tuple[int, ...] = ()
    """The places of its calls in the run, from 0."""
    operations: int | None = None
    """In one call: the terms that it reduces, such as multiply-adds, and the elements that it maps.
    None where a call does only a part of a kernel."""
    products: tuple[Products, ...] | None = None
    """Those of one call, without padding. None where the sizes of the inputs do not tell."""


@dataclass(frozen=True)
class BufferInfo:
    """A part of the workspace, with the first and the last call during which it is in use."""

    offset: int
    size: int
    first: int
    last: int
    pool: int = field(default=0, metadata={"optional": True})
    """The number of the pool from whose start `offset` counts."""


@dataclass(frozen=True)
class PoolInfo:
    """A block of the workspace that firmware may put in a memory of its own."""

    name: str
    size: int
    """The bytes that the model uses."""


@dataclass(frozen=True)
class Linkage:
    """What `mlfc.load` needs in order to link the objects of an `llvm` module."""

    triple: str
    features: tuple[str, ...]
    """The CPU features that the code for every target uses, in LLVM's spelling."""
    objects: tuple[str, ...]
    """The members to link. The constants' object is not among them: it is used in place."""
    constants_member: str | None
    constants_offset: int
    """Where in `constants_member` the constant pool starts."""


@dataclass(frozen=True)
class Provenance:
    """What a module was made from."""

    mlfc_version: str
    model_sha256: str
    """Of the model's file, or of its bytes."""
    data_sha256: Mapping[str, str]
    """Of each file of external data, under the name that the model has for it."""
    options: Mapping[str, Any]
    """The arguments of `mlfc.build` that are set, in JSON's types."""
    model_metadata: Mapping[str, str]
    """What the model says about itself, such as its producer and its labels."""


@dataclass(frozen=True)
class Module:
    """Everything that an archive says about one module."""

    name: str
    target: str
    """The canonical target string."""
    executor: str
    """`aot`, `graph`, or `none` for bare kernels."""
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    workspace_bytes: int
    constants_bytes: int
    alignment: int
    """Bytes to which the workspace must be aligned."""
    threads: int
    """The thread count that the kernels were scheduled for."""
    kernels: tuple[KernelInfo, ...]
    faults: Mapping[int, str]
    """What each non-zero status of the run function means."""
    linkage: Linkage | None
    files: Mapping[str, Blob] = field(default_factory=dict, repr=False, compare=False)
    """The module's members by path, without the leading `./`; never `metadata.json`."""
    input_sizes: tuple[SizeInfo, ...] = ()
    """The dynamic dimensions, which the caller gives."""
    output_sizes: tuple[SizeInfo, ...] = ()
    """The other sizes of outputs, which a run gives."""
    device: DeviceCode | None = None
    """Of a GPU module, whose workspace and constants are device memory."""
    buffers: tuple[BufferInfo, ...] = ()
    """The plan of the workspace, where the AOT executor runs on a CPU."""
    io_in_workspace: bool = False
    """Whether `workspace_bytes` includes the inputs and the outputs."""
    states: tuple[StateInfo, ...] = field(default=(), metadata={"optional": True})
    """They lie end to end, aligned as the workspace is. Only a graph's workspace includes them."""
    pools: tuple[PoolInfo, ...] = field(default=(), metadata={"optional": True})
    """If the build named any, in order of preference. Their sizes add up to `workspace_bytes`."""
    stack_bytes: int | None = field(default=None, metadata={"optional": True})
    """For C source with the C interface: a bound on a run's stack on a 32-bit microcontroller."""
    gcc_stack_bytes: int | None = field(default=None, metadata={"optional": True})
    """A tighter one, which holds if gcc is the compiler."""
    fallbacks: tuple[str, ...] = field(default=(), metadata={"optional": True})
    """The targets for a CPU that lacks `target`, best first. `kernels` and `buffers` omit them."""
    provenance: Provenance | None = field(default=None, metadata={"optional": True})
    """Archives of the first release have none."""

    @property
    def blocks(self) -> tuple[PoolInfo, ...]:
        """The pools, or else the whole workspace as one."""
        return self.pools or (PoolInfo(POOL_NAME, self.workspace_bytes),)

    @property
    def state_bytes(self) -> int:
        return sum(state.size for state in self.states)

    @property
    def io_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.inputs, *self.outputs))

    @property
    def port_bytes(self) -> tuple[list[int], list[int]]:
        """The room for each input of a run, and for each output.

        Where either has sizes that vary, those follow it as one more array, of int64.
        """
        inputs, outputs = (
            [*(x.nbytes for x in tensors), *[8 * len(sizes)] * bool(sizes)]
            for tensors, sizes in (
                (self.inputs, self.input_sizes),
                (self.outputs, self.output_sizes),
            )
        )
        return inputs, outputs

    def fault(self, status: int) -> str:
        return self.faults.get(status, f"the model failed with status {status}")
