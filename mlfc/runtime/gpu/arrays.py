"""Checks the device arrays that a caller hands over through `__cuda_array_interface__`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlfc.errors import InputError
from mlfc.mlf import TensorInfo
from mlfc.mlf.device import BUFFER_ALIGNMENT
from mlfc.runtime.gpu.cuda import LEGACY_STREAM


class DeviceArray(NamedTuple):
    """A caller's memory on the GPU, with the `label` by which messages name it."""

    label: str
    address: int
    nbytes: int
    stream: int
    """On which its owner may still be working on it."""


def is_on_device(value: object) -> bool:
    """Whether a value offers `__cuda_array_interface__`."""
    try:
        return not isinstance(value, np.ndarray) and hasattr(value, "__cuda_array_interface__")
    except RuntimeError as error:
        # PyTorch's does this for a tensor that requires a gradient, and gives the remedy.
        raise InputError(f"a device array will not give its address: {error}") from error


def device_array(value: Any, info: TensorInfo, role: str) -> DeviceArray:
    """A caller's CUDA array, checked against the tensor `info`. `role` is `input` or `output`."""
    label = f"the {role} {info.name!r}"
    if not is_on_device(value):
        raise InputError(f"{label} has no __cuda_array_interface__; give a CUDA array, or none")
    interface = value.__cuda_array_interface__
    shape, code = tuple(interface["shape"]), interface["typestr"]
    # The interface can say only how wide a type such as bfloat16 is.
    dtype = info.dtype if code == info.dtype.str else np.dtype(code)
    address, read_only = interface["data"]
    if (shape, dtype) != (info.shape, info.dtype):
        raise InputError(
            f"{label} is {dtype} of shape {shape}, but the model has {info.dtype} of shape "
            f"{info.shape}; convert it"
        )
    strides = interface.get("strides") if info.nbytes else None
    for axis, stride in enumerate(strides or ()):
        if shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]) * dtype.itemsize:
            raise InputError(f"{label} is not dense and row-major; pass a contiguous copy")
    if interface.get("mask") is not None:
        raise InputError(f"{label} has a mask; pass an array without one")
    if read_only and role == "output":
        raise InputError(f"{label} is read-only; pass an array that may be written")
    if info.nbytes and int(address) % BUFFER_ALIGNMENT:
        raise InputError(f"{label} is not aligned to {BUFFER_ALIGNMENT} bytes; pass a copy of it")
    return DeviceArray(label, int(address), info.nbytes, interface.get("stream") or LEGACY_STREAM)


def check_apart(written: Sequence[DeviceArray], arrays: Sequence[DeviceArray]) -> None:
    """Raise `InputError` if an array that a run writes overlaps any other."""
    for a in written:
        for b in arrays:
            start, stop = max(a.address, b.address), min(a.address + a.nbytes, b.address + b.nbytes)
            if a is not b and start < stop:
                raise InputError(f"{a.label} overlaps {b.label}; give it memory of its own")
