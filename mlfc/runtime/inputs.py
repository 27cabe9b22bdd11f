"""Checks the names, types and shapes of what a run is given."""

import ctypes
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mlfc.errors import InputError
from mlfc.mlf.module import TensorInfo
from mlfc.support.arrays import as_array, converted

_UNTYPED = frozenset([list, tuple, bool, int, float])
"""Python's own values have no dtype, so they take the model's. An array's may be a mistake."""
_first_byte = ctypes.c_char.from_buffer


def checked_inputs(inputs: Mapping[str, Any], infos: Sequence[TensorInfo]) -> list[NDArray[Any]]:
    """Dense arrays in this machine's byte order, in the model's order."""
    check_names(inputs, infos)
    return [checked_input(inputs[info.name], info) for info in infos]


def ready_inputs(inputs: Mapping[str, Any], infos: Sequence[TensorInfo]) -> list[NDArray[Any]]:
    """Those that `checked_inputs` would give as they are, if their shapes are right."""
    if type(inputs) is not dict or len(inputs) != len(infos):
        return []
    return [
        x
        for info in infos
        if type(x := inputs.get(info.name)) is np.ndarray
        and x.dtype == info.dtype
        and x.flags.carray
    ]


def addresses(arrays: Sequence[Any]) -> list[int]:
    """Where the elements of each dense array start."""
    try:
        # Several times as quick as NumPy's way.
        return [*map(ctypes.addressof, map(_first_byte, arrays))]
    except (TypeError, ValueError):
        # One is empty or read-only, or has a type that Python's buffers lack.
        return [x.ctypes.data for x in arrays]


def check_names(inputs: object, infos: Sequence[TensorInfo]) -> None:
    """Raise `InputError` unless `inputs` is a mapping with exactly the model's input names."""
    names = {info.name for info in infos}
    if not isinstance(inputs, Mapping):
        problem = f"run takes a dict of arrays by name, not a {type(inputs).__name__}"
    elif inputs.keys() == names:
        return
    elif unknown := [name for name in inputs if name not in names]:
        problem = f"the model has no input {unknown[0]!r}"
    else:
        problem = f"the input {min(names - inputs.keys())!r} is missing"
    expected = ", ".join(f"{x.name!r} ({x.dtype}, shape {shape_text(x)})" for x in infos)
    raise InputError(f"{problem}; the model takes {expected or 'no inputs'}")


def shape_text(info: TensorInfo) -> str:
    """A shape for messages, with the names of the sizes that vary."""
    return str(tuple(name or n for name, n in zip_longest(info.dims, info.shape)))


def checked_input(value: ArrayLike, info: TensorInfo) -> NDArray[Any]:
    """An input, checked for type and shape, and copied if it is not aligned and contiguous."""
    if type(value) in _UNTYPED:
        value = converted(value, info.dtype, info.name)
    array = as_array(value, info.name)
    if array.dtype != info.dtype and array.dtype != info.dtype.newbyteorder():
        raise InputError(
            f"the input {info.name!r} has dtype {array.dtype}, but the model takes {info.dtype}; "
            f"convert it with .astype({info.dtype.name!r}), since run changes no array's type"
        )
    if not fits(array.shape, info):
        raise InputError(
            f"the input {info.name!r} has shape {array.shape}, but the model was compiled for "
            f"{shape_text(info)}; reshape it, or compile again with shapes= (--input-shapes)"
        )
    if array.flags.carray and array.dtype.isnative:
        return array
    return np.require(array, info.dtype, ["C", "A"])


def fits(shape: tuple[int, ...], info: TensorInfo) -> bool:
    """Whether the rank and the fixed extents are right."""
    if not info.dims or len(shape) != len(info.shape):
        return shape == info.shape
    return all(name or a == b for name, a, b in zip(info.dims, shape, info.shape, strict=True))


def check_outputs(
    outputs: object,
    infos: Sequence[TensorInfo],
    rooms: Sequence[tuple[int, ...]],
    inputs: Mapping[str, NDArray[Any]],
) -> None:
    """Raise `InputError` unless a run can fill these arrays. It needs the shapes in `rooms`."""
    names = [info.name for info in infos]
    if not (isinstance(outputs, Mapping) and outputs.keys() <= set(names)):
        raise InputError(f"outputs= takes a dict of NumPy arrays, with keys among {names}")
    others = [("input", name, x) for name, x in inputs.items()]
    for info, room in zip(infos, rooms, strict=True):
        if info.name not in outputs:
            continue
        array = outputs[info.name]
        if problem := _output_problem(array, info, room):
            shapes = f"{room}" if room == info.shape else f"{room} or its largest, {info.shape}"
            raise InputError(
                f"the output {info.name!r} {problem}; give a writable, C-contiguous NumPy array of "
                f"{info.dtype}, with the shape {shapes}"
            )
        for kind, name, other in others:
            # Both are dense, so their bounds tell.
            if np.may_share_memory(array, other):
                raise InputError(
                    f"the output {info.name!r} shares memory with the {kind} {name!r}; give it an "
                    "array of its own"
                )
        others.append(("output", info.name, array))


def _output_problem(array: object, info: TensorInfo, room: tuple[int, ...]) -> str | None:
    if not isinstance(array, np.ndarray):
        return f"is a {type(array).__name__}"
    if array.dtype != info.dtype:
        return f"has dtype {array.dtype}"
    if array.shape not in (room, info.shape):
        return f"has shape {array.shape}"
    if not array.flags.writeable:
        return "is read-only"
    return None if array.flags.carray else "is not contiguous and aligned"
