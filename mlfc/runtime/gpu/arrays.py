"""Checks the arrays and the streams that a caller on a CUDA or ROCm device hands over."""

import functools
import math
import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from mlfc.errors import InputError
from mlfc.mlf import TensorInfo
from mlfc.mlf.device import BUFFER_ALIGNMENT
from mlfc.runtime.gpu.driver_api import LEGACY_STREAM
from mlfc.runtime.inputs import fits, shape_text

_MAX_REMEMBERED = 64


class DeviceArray(NamedTuple):
    """A caller's memory on the GPU, with the `label` by which messages name it."""

    label: str
    address: int
    shape: tuple[int, ...]
    nbytes: int
    stream: int | None
    """On which its owner may still be working on it."""


class DeviceView:
    """The start of the device array `base`, as a dense array of another `shape`."""

    def __init__(self, base: Any, shape: tuple[int, ...]) -> None:
        self.base, self.shape = base, shape

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {**self.base.__cuda_array_interface__, "shape": self.shape, "strides": None}


class ArrayReader:
    """Checks a caller's CUDA arrays against the tensor `info`. `role` is `input` or `output`."""

    def __init__(self, info: TensorInfo, role: str) -> None:
        self._label, self._is_output = f"the {role} {info.name!r}", role == "output"
        check = functools.partial(_checked, info, self._label, self._is_output)
        self._checked = functools.lru_cache(_MAX_REMEMBERED)(check)
        self._tensors: dict[object, DeviceArray] = {}

    def read(self, value: Any) -> DeviceArray | None:
        """None for an input that has no `__cuda_array_interface__`."""
        key = _tensor_key(value)
        if array := self._tensors.get(key):
            return array
        array = self._from_interface(value)
        # The key says nothing of streams, and neither does PyTorch's interface today.
        if key and array and not array.stream:
            if len(self._tensors) >= _MAX_REMEMBERED:
                self._tensors.clear()
            self._tensors[key] = array
        return array

    def _from_interface(self, value: Any) -> DeviceArray | None:
        try:
            interface = getattr(value, "__cuda_array_interface__", None)
        except RuntimeError as error:
            # PyTorch's does this for a tensor that requires a gradient, and gives the remedy.
            raise InputError(f"a device array will not give its address: {error}") from error
        if interface is None:
            if not self._is_output:
                return None
            raise InputError(
                f"{self._label} has no __cuda_array_interface__; give a CUDA array, or none"
            )
        if interface.get("mask") is not None:
            raise InputError(f"{self._label} has a mask; pass an array without one")
        address, read_only = interface["data"]
        shape, strides = tuple(interface["shape"]), tuple(interface.get("strides") or ())
        code, stream = interface["typestr"], interface.get("stream")
        return self._checked(int(address), read_only, shape, strides, code, stream)


def _tensor_key(value: Any) -> object:
    """All that a dense PyTorch tensor's interface depends on, in a fifth of that one's time."""
    torch = sys.modules.get("torch")
    if type(value) is not getattr(torch, "Tensor", None) or not value.is_cuda:
        return None
    try:
        if value.is_contiguous() and not value.requires_grad:
            return value.data_ptr(), value.shape, value.dtype
    except RuntimeError:
        # A sparse tensor has neither strides nor an address.
        pass
    return None


def _checked(
    info: TensorInfo,
    label: str,
    is_output: bool,
    address: int,
    read_only: bool,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    code: str,
    stream: int | None,
) -> DeviceArray:
    # The interface can say only how wide a type such as bfloat16 is.
    dtype = info.dtype if code == info.dtype.str else np.dtype(code)
    if dtype != info.dtype or not fits(shape, info):
        raise InputError(
            f"{label} is {dtype} of shape {shape}, but the model has {info.dtype} of shape "
            f"{shape_text(info)}; convert it"
        )
    nbytes = int(math.prod(shape)) * dtype.itemsize
    for axis, stride in enumerate(strides if nbytes else ()):
        if shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]) * dtype.itemsize:
            raise InputError(f"{label} is not dense and row-major; pass a contiguous copy")
    if read_only and is_output:
        raise InputError(f"{label} is read-only; pass an array that may be written")
    if nbytes and address % BUFFER_ALIGNMENT:
        raise InputError(f"{label} is not aligned to {BUFFER_ALIGNMENT} bytes; pass a copy of it")
    return DeviceArray(label, address, shape, nbytes, stream or None)


def stream_handle(stream: Any) -> int:
    """The `CUstream` of what a caller gives as `stream=`."""
    handle = stream
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "ptr"):
        handle = stream.ptr
    elif protocol := getattr(stream, "__cuda_stream__", None):
        _, handle = protocol() if callable(protocol) else protocol
    if type(handle) is bool or not isinstance(handle, (int, Integral)) or int(handle) >> 64:
        raise InputError(
            f"stream= is {stream!r}; give a CUDA stream's handle as an int, or an object that has "
            "cuda_stream, ptr or __cuda_stream__"
        )
    return int(handle) or LEGACY_STREAM


def check_apart(written: Sequence[DeviceArray], arrays: Sequence[DeviceArray]) -> None:
    """Raise `InputError` if an array that a run writes overlaps any other."""
    for a in written:
        for b in arrays:
            start, stop = max(a.address, b.address), min(a.address + a.nbytes, b.address + b.nbytes)
            if a is not b and start < stop:
                raise InputError(f"{a.label} overlaps {b.label}; give it memory of its own")
