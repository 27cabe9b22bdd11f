"""Checks what a session is fed against what the model declares, before anything is compiled."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlfc.errors import InputError
from mlfc.frontend.common.signature import Parameter
from mlfc.support.arrays import as_array, converted


def checked_feeds(feeds: object, parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    """In the model's order, an array for each tensor and a dict for each map."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"input_feed is a {type(feeds).__name__}; give a dict of arrays by name")
    checked = {}
    for name, parameter in parameters.items():
        if name in feeds:
            checked[name] = _checked(name, feeds[name], parameter)
        elif not parameter.has_default:
            raise InputError(f"the input {name!r} is missing; the model takes {[*parameters]}")
    if len(checked) < len(feeds):
        unknown = next(name for name in feeds if name not in parameters)
        raise InputError(f"the model has no input {unknown!r}; it takes {[*parameters]}")
    return checked


def _checked(name: str, value: Any, parameter: Parameter) -> Any:
    dtype, declared = parameter.dtype, parameter.shape
    if dtype is None:
        if not isinstance(value, Mapping):
            raise InputError(f"the input {name!r} is a {type(value).__name__}; give a dict")
        return value
    if type(value) is not np.ndarray:
        if isinstance(value, list | tuple) and dtype.kind != "O":
            value = converted(value, dtype, name)
        value = as_array(value.numpy() if type(value).__name__ == "OrtValue" else value, name)
    if value.dtype != dtype and dtype.kind != "O":
        raise InputError(
            f"the input {name!r} has dtype {value.dtype}, but the model takes {dtype}; convert it "
            f"with .astype({dtype.name!r})"
        )
    if declared is not None and value.shape != declared and not _fits(value.shape, declared):
        raise InputError(
            f"the input {name!r} has shape {value.shape}, but the model declares {declared}; "
            "reshape it"
        )
    return value


def _fits(shape: tuple[int, ...], declared: tuple[int | str | None, ...]) -> bool:
    pairs = zip(declared, shape, strict=False)
    return len(shape) == len(declared) and all(x == n or type(x) is not int for x, n in pairs)
