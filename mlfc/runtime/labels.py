"""Converts between a model's strings and maps, and the tensors that stand for them."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlfc.errors import ArchiveError, InputError
from mlfc.mlf.module import TensorInfo
from mlfc.support.arrays import as_array


def as_tensor(value: Any, info: TensorInfo) -> Any:
    """A map as a row, or strings as their positions. One that the model does not list is -1."""
    if info.keys:
        is_map = isinstance(value, Mapping)
        return [[value.get(key, 0) for key in info.keys]] if is_map else value
    array = as_array(value, info.name)
    words = array.ravel().tolist()
    if not all(isinstance(word, str) for word in words):
        raise InputError(
            f"the input {info.name!r} takes only strings; to give their positions among its "
            "labels, call run_tensors"
        )
    positions = {label: n for n, label in enumerate(info.labels)}
    return np.array([positions.get(word, -1) for word in words], info.dtype).reshape(array.shape)


def from_tensor(array: NDArray[Any], info: TensorInfo) -> Any:
    """A dict for each row, or an array of the strings at these positions, or else the array."""
    try:
        if keys := info.keys:
            rows = array.reshape(len(array) if array.ndim > 1 else 1, len(keys)).tolist()
            return [*map(dict, map(zip, repeat(keys), rows))]
        if info.labels:
            return np.array(info.labels, object)[array.ravel()].reshape(array.shape)
    except (IndexError, ValueError) as error:
        raise ArchiveError(
            f"the labels of {info.name!r} do not fit its values; copy or build the archive again"
        ) from error
    return array
