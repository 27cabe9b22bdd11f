"""Records what a module was made from, in terms that name no path of this machine."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from importlib import metadata
from typing import Any

import numpy as np

from mlfc.codegen.options import Options


def mlfc_version() -> str:
    """The version of the installed package."""
    try:
        return metadata.version("mlfc")
    except metadata.PackageNotFoundError:
        return "unknown"


def recorded_options(options: Options, binding: Mapping[str, Any], records: object) -> Any:
    """The arguments of `mlfc.build` that are set. Constants and records are given by their hash."""
    given = {x.name: getattr(options, x.name) for x in fields(options)} | dict(binding)
    given["target"] = [str(x) for x in (options.target, *given.pop("fallbacks"))]
    given["pools"] = dict(options.pools)
    given["records"] = _digest(repr(records).encode()) if records else None
    arrays = (given["constants"] or {}).items()
    given["constants"] = {name: _digest(np.asarray(x).tobytes()) for name, x in arrays}
    return {name: x for name, x in _plain(given).items() if x not in (None, {})}


def _plain(value: Any) -> Any:
    """In JSON's types. A range is its least and its greatest value, as on the command line."""
    match value:
        case range():
            return f"{value.start}:{value.stop - 1}"
        case np.generic() | np.ndarray():
            return value.tolist()
        case Mapping():
            return {str(key): _plain(value[key]) for key in sorted(value, key=str)}
        case str() | int() | None:
            return value
        case Iterable():
            return [_plain(item) for item in value]
    return str(value)


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
