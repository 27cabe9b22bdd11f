"""Compares a build's results with a peer's, and finds the first node at which they part."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlfc.frontend import AnyModel
from mlfc.library import Library
from mlfc.mlf import TensorInfo
from mlfc.reports.builds import Build
from mlfc.support.arrays import Arrays

_FLOAT_TOLERANCE = 1e-4
HALF_TOLERANCE = 1e-2
_QUANTIZED_TOLERANCE = 5e-2
"""Correct engines differ by a step in some elements of a layer, and that adds up."""


@dataclass(frozen=True)
class Difference:
    """`error` is the largest difference in a tensor, as a share of its largest magnitude."""

    tensor: str
    error: float
    tolerance: float

    @property
    def matters(self) -> bool:
        return self.error > self.tolerance


class Culprit(NamedTuple):
    """The first node with a wrong result, in words, and how wrong that is."""

    node: str
    difference: Difference


class Outcome(NamedTuple):
    """One run's outputs, how they compare, and a search for the cause, by further builds."""

    differences: list[Difference]
    find_culprit: Callable[[], Culprit | None]
    ports: Sequence[TensorInfo]
    actual: Arrays
    expected: Arrays

    @property
    def differs(self) -> bool:
        return any(x.matters for x in self.differences)


@dataclass(frozen=True)
class Verification:
    """How to build a model, what to run it on, and how far it may differ."""

    build: Callable[..., Library]
    options: Mapping[str, Any]
    frames: Callable[[Sequence[TensorInfo], int], list[Arrays]]
    """The inputs of each run, given the ports, and how many runs to make if no file says."""
    tolerance: float | None
    board: str | None = None

    @property
    def constants(self) -> Arrays:
        return self.options["constants"] or {}

    def load(self, model: AnyModel, **changes: object) -> Build:
        """A build with these changes to the options, ready to run."""
        library = self.build(model, **{**self.options, **changes})
        return Build(library, self.options["threads"], self.board)


def compare(
    actual: Arrays,
    expected: Arrays,
    tolerance: float | None,
    *,
    quantized: bool,
    exact: bool = False,
) -> list[Difference]:
    """Each output's error, and the error allowed: `tolerance`, or else the usual for its type.

    With `exact`, the quantised layers of both sides round alike.
    """
    found = []
    for name, values in actual.items():
        values, wanted = _as_array(values), _as_array(expected[name])
        is_real = wanted.dtype.kind == "f"
        in_steps = quantized and wanted.dtype.kind in "iu" and wanted.itemsize <= 2
        usual = (HALF_TOLERANCE if wanted.itemsize <= 2 else _FLOAT_TOLERANCE) if is_real else 0.0
        usual = _QUANTIZED_TOLERANCE if quantized and not exact else usual
        allowed = (usual if tolerance is None else tolerance) if is_real or in_steps else 0.0
        span = 256.0**wanted.itemsize if in_steps else None
        found.append(Difference(name, _error(values, wanted, span), allowed))
    return found


def _as_array(result: Any) -> NDArray[Any]:
    """A list of maps becomes rows of their values."""
    is_maps = isinstance(result, list)
    return np.array([[x[k] for k in sorted(x)] for x in result], np.float32) if is_maps else result


def _error(actual: NDArray[Any], expected: NDArray[Any], span: float | None) -> float:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if expected.dtype == object:
        return float((actual != expected).any())
    differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    if not differs.any():
        return 0.0
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    gap = float(np.abs(a[differs] - b[differs]).max())
    # Large integers can differ and still be the same double.
    error = (gap or 1.0) / (span or float(np.abs(b[np.isfinite(b)]).max(initial=0)) or 1.0)
    return math.inf if math.isnan(error) else error


def first_wrong(
    places: Mapping[str, int],
    reads: Sequence[Iterable[str]],
    differences: Callable[[Collection[str]], Iterable[Difference]],
) -> Difference | None:
    """That of the earliest tensor which differs.

    `places` gives each tensor's node by its position, and `reads` what each node reads.
    `differences` builds a model that shows some tensors, and compares those.
    """
    last_use = {name: at for at, names in enumerate(reads) for name in names}

    def first_among(names: Collection[str]) -> Difference | None:
        return next((x for x in differences(names) if x.matters), None) if names else None

    def first_after(cut: int) -> Difference | None:
        end = len(reads)
        return first_among([x for x, at in places.items() if at <= cut < last_use.get(x, end)])

    # Showing every tensor prevents fusion. If that hides the fault, halve the model instead.
    return first_among(places) or first_after(
        bisect_left(range(len(reads) - 1), True, key=lambda x: first_after(x) is not None)
    )
