"""Passes a dynamic model the sizes of its inputs, and learns those of its outputs."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlfc.errors import ArchiveError, InputError
from mlfc.mlf.module import Module, SizeInfo, TensorInfo

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add, "mul": operator.mul, "floordiv": operator.floordiv, "min": min, "max": max,
}  # fmt: skip


def input_sizes(module: Module, arrays: Sequence[NDArray[Any]]) -> dict[str, int]:
    """The value of each dynamic dimension. The arrays' ranks and fixed extents are right."""
    allowed = {size.name: size for size in module.input_sizes}
    found: dict[str, int] = {}
    for info, array in zip(module.inputs, arrays, strict=True):
        for name, extent in zip(info.dims, array.shape, strict=False):
            if name is None:
                continue
            size = allowed[name]
            if not size.low <= extent <= size.high:
                raise InputError(
                    f"{name!r} is {extent} in the input {info.name!r}, but the model was compiled "
                    f"for {size.low} to {size.high}; compile it again with a wider range in "
                    "dims= or shapes="
                )
            if found.setdefault(name, extent) != extent:
                raise InputError(
                    f"{name!r} is {extent} in the input {info.name!r} and {found[name]} before "
                    "it; give it one size"
                )
    return found


def foreseen_sizes(module: Module, given: Mapping[str, int]) -> dict[str, int]:
    """Those of the outputs' sizes that follow from the inputs' sizes."""
    return {x.name: _evaluated(x, given) for x in module.output_sizes if x.formula}


def _evaluated(size: SizeInfo, given: Mapping[str, int]) -> int:
    stack: list[int] = []
    try:
        for token in size.formula:
            if token in _OPERATORS:
                stack.append(_OPERATORS[token](stack.pop(-2), stack.pop()))
            else:
                stack.append(given[token[1:]] if token.startswith("$") else int(token))
        (value,) = stack
    except (LookupError, ValueError, ZeroDivisionError):
        raise ArchiveError(
            f"the metadata misdescribes the size {size.name!r}; compile the model again"
        ) from None
    return min(max(value, 0), size.high)


def room_for(info: TensorInfo, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """An output's shape, at its largest along the axes whose sizes are not among those."""
    axes = zip(info.dims, info.shape, strict=False)
    return tuple([sizes.get(name, n) if name else n for name, n in axes]) or info.shape


def front(array: NDArray[Any], info: TensorInfo, sizes: Mapping[str, int]) -> NDArray[Any]:
    """What a run wrote, which is dense at the start of an output that may have room to spare."""
    if not info.dims or (shape := room_for(info, sizes)) == array.shape:
        return array
    return np.asarray(array).reshape(-1)[: math.prod(shape)].reshape(shape)


def trimmed(array: NDArray[Any], info: TensorInfo, sizes: Mapping[str, int]) -> NDArray[Any]:
    """Like `front`, in a copy if that lets go of any room."""
    written = front(array, info, sizes)
    return array if written is array else written.copy()
