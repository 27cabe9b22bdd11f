"""Converts dataclasses to JSON values and back, checking each value against its annotation."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from mlfc.support.forking import fork_waits

# Looked up rather than parsed, so that a file cannot ask NumPy for objects or structures.
_DTYPES = {np.dtype(code).name: np.dtype(code) for code in "?bhiqBHIQefd"}
_NARROW = """
    bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    float6_e2m3fn float6_e3m2fn float4_e2m1fn int4 int2 uint4 uint2
"""


def encode(value: Any) -> Any:
    """`value` in JSON's types. Fields that take no part in comparison are left out.

    So are those that are marked `optional`, where they have their default.
    """
    match value:
        case np.dtype():
            return value.name
        case np.number():
            return value.item()
        case tuple() | list():
            return [encode(item) for item in value]
        case Mapping():
            return {str(key): encode(item) for key, item in value.items()}
    if is_dataclass(value):
        items = ((f, getattr(value, f.name)) for f in fields(value) if f.compare)
        kept = ((f, x) for f, x in items if "optional" not in f.metadata or x != f.default)
        return {f.name: encode(item) for f, item in kept}
    return value


def decode(kind: Any, value: Any, where: str) -> Any:
    """The `kind` that `encode` gave `value` for; a ValueError names the place of a misfit."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any and value is not MISSING:
        return value
    if origin is UnionType and arguments[1:] == (NoneType,):
        return None if value is None else decode(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if origin is Mapping and isinstance(value, dict):
        key, item = arguments
        return {key(k): decode(item, v, f"{where}.{k}") for k, v in value.items()}
    if origin is np.dtype and isinstance(value, str) and value in _DTYPES:
        return _DTYPES[value]
    if origin is np.dtype and value in _NARROW.split():
        # Imported here, because that takes longer than loading most models.
        with fork_waits():
            import ml_dtypes

        return np.dtype(getattr(ml_dtypes, value))
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        hints = get_type_hints(kind)
        wanted = [f.name for f in fields(kind) if f.compare and (f.name in value or _required(f))]
        return kind(**{n: decode(hints[n], value.get(n, MISSING), f"{where}.{n}") for n in wanted})
    if type(value) is kind:
        return value
    raise ValueError(f"{where} is {'missing' if value is MISSING else 'of the wrong type'}")


def _required(field: Any) -> bool:
    return field.default is MISSING and field.default_factory is MISSING
