"""What a TFLite file holds, as plain values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mlfc.errors import Error, ModelError
from mlfc.tir.dtype import Array, DType
from mlfc.tir.text import Names


class Scales(NamedTuple):
    """The real value of an element is `(element - zero point) * scale`."""

    scales: Array
    """float32: one for the whole tensor, or one for each position along `axis`."""
    zero_points: Array
    axis: int


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """A tensor as the file declares it."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    quantization: Scales | None = None
    data: Array | None = None
    is_variable: bool = False
    limits: tuple[int, int] = (0, 0)
    """For a quantised operator's result: what its type and its fused activation clamp it to."""
    signature: tuple[int | None, ...] | None = None
    """If the shape may be other than `shape`: its sizes, with None for those that may change."""

    @property
    def scale(self) -> np.float32:
        """That of the whole tensor. Arithmetic on it is float32's, as in C."""
        return np.float32(self._uniform.scales[0])

    @property
    def zero_point(self) -> int:
        return int(self._uniform.zero_points[0])

    @property
    def _uniform(self) -> Scales:
        if not self.quantization or self.quantization.scales.size != 1:
            raise ModelError(f"the tensor {self.name!r} needs one scale; convert the model again")
        return self.quantization


class LiteOperator(NamedTuple):
    """One use of an operator."""

    code: str
    """The name of a builtin, such as `CONV_2D`, or that of a custom operator."""
    inputs: tuple[TensorSpec | None, ...]
    outputs: tuple[TensorSpec, ...]
    intermediates: tuple[TensorSpec, ...]
    options: Mapping[str, Any]
    """By the names that the schema gives them."""


class LiteGraph(NamedTuple):
    """One of a file's subgraphs."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    operators: tuple[LiteOperator, ...]
    fault: Error | None = None
    """Why it cannot be imported, if one of its tensors or options has been left unread."""

    @property
    def named_outputs(self) -> dict[str, TensorSpec]:
        """A tensor that is listed twice has a second name."""
        names = Names()
        return {names.fresh(x.name): x for x in self.outputs}


@dataclass(frozen=True)
class LiteFile:
    """A parsed file. The first of its graphs is the model."""

    graphs: tuple[LiteGraph, ...]
    sources: frozenset[Path] = frozenset()
    signatures: tuple[tuple[str, int], ...] = ()
    """The name of each entry point, and the number of its graph."""
    content: bytes = field(default=b"", repr=False)
    annotations: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """What the model says about itself."""
    locations: ClassVar[frozenset[str]] = frozenset()
    """It has no external data."""
    rounding: ClassVar[str] = "tflite-micro"
    """The format's own rule for quantised layers."""
