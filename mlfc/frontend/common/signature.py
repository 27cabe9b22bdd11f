"""What a model says of itself, in onnxruntime's terms. It needs no `onnx` to be unpickled."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class NodeArg:
    """An input or an output. Each size is a number, a name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    """What `InferenceSession.get_modelmeta` gives."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Parameter:
    """What may be fed under one name."""

    dtype: np.dtype[Any] | None
    """None for a map. Strings are objects."""
    shape: tuple[int | str | None, ...] | None
    """None if even its rank is open."""
    has_default: bool


@dataclass(frozen=True)
class ModelSignature:
    """A model's ports and metadata."""

    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable_initializers: list[NodeArg]
    metadata: ModelMetadata
    parameters: dict[str, Parameter]
