"""Compares quantised models with the float one, on samples."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mlfc.errors import InputError
from mlfc.frontend.onnx.quantizer.ports import IntegerPorts
from mlfc.frontend.onnx.reference import Model, reference_runner
from mlfc.support.accuracy import Outputs, accuracy, all_choices
from mlfc.support.arrays import Arrays

_SATURATED = 1e-30
"""A runner-up's probability when its score is 70 under the best, which training does not give."""


class Figures(NamedTuple):
    """How a model compares with the float one."""

    errors: Mapping[str, float]
    """By output. It is at least the share of runs in which the output has another shape."""
    score_error: float
    """The worst among the float outputs, if there are any. Labels change only in whole steps."""
    accuracy: float | None
    agreement: float | None

    @property
    def worst(self) -> float:
        return max(self.errors.values(), default=0.0)


class Evaluation:
    """The samples on which models are measured, and the float model's results."""

    def __init__(self, model: Model, samples: Sequence[Arrays], labels: ArrayLike | None) -> None:
        self.samples, self._labels = samples, labels
        self._expected = [*map(reference_runner(model), samples)]
        self._operators = {x.op_type for x in model.graph.node}
        self.float_accuracy = None if labels is None else accuracy(self._expected, labels)

    def fewer(self, count: int) -> Self:
        """The same on at most as many samples, evenly spread, and with no labels."""
        step, result = math.ceil(len(self.samples) / count), copy(self)
        result.samples, result._expected = self.samples[::step], self._expected[::step]
        result._labels = None
        return result

    def measure(self, model: Model, ports: IntegerPorts | None = None) -> Figures:
        """The figures of a model, which may have those ports."""
        run = reference_runner(model)
        if ports:
            results = [ports.dequantized(run(ports.quantized(x))) for x in self.samples]
        else:
            results = [*map(run, self.samples)]
        errors, of_floats, of_labels = {}, list[float](), list[float]()
        for name in self._expected[0]:
            runs = ([_as_array(y[name]) for y in x] for x in (self._expected, results))
            pairs = list(zip(*runs, strict=True))
            # How many boxes a detector gives, for one, depends on its scores.
            alike = [(x.ravel(), y.ravel()) for x, y in pairs if x.shape == y.shape]
            error = _error(*map(np.concatenate, zip(*alike, strict=True))) if alike else 0.0
            errors[name] = max(error, 1 - len(alike) / len(pairs))
            (of_floats if pairs[0][0].dtype.kind == "f" else of_labels).append(error)
        return Figures(
            errors,
            max(of_floats or of_labels),
            None if self._labels is None else accuracy(results, self._labels),
            self._agreement(results),
        )

    def _agreement(self, results: Sequence[Outputs]) -> float | None:
        if not self._is_classifier():
            return None
        exact, actual = all_choices(self._expected), all_choices(results)
        if exact is None or actual is None or exact.shape != actual.shape:
            return None
        return float(np.mean(exact == actual))

    def _is_classifier(self) -> bool:
        """One gives labels, a probability, or a row of scores that is no copy of its input."""
        first, *others = map(_as_array, self._expected[0].values())
        if others or first.dtype.kind != "f":
            return any(x.dtype.kind != "f" for x in (first, *others))
        row = np.atleast_2d(first)[:1].squeeze()
        if not row.ndim:
            return "Sigmoid" in self._operators
        return row.ndim == 1 and all(x.shape != first.shape for x in self.samples[0].values())

    def check_saturation(self) -> None:
        """Refuses samples on which the softmax is all 0 and 1, as any rounding would make it."""
        for name in self._expected[0] if "Softmax" in self._operators else ():
            arrays = [_as_array(run[name]) for run in self._expected]
            if all(x.dtype.kind == "f" and x.ndim and x.size and x.shape[-1] > 1 for x in arrays):
                best = np.concatenate([np.sort(x)[..., -2:].reshape(-1, 2) for x in arrays])
                if np.mean((best[:, 1] == 1) & (abs(best[:, 0]) < _SATURATED)) > 0.5:
                    raise InputError(
                        "the calibration samples cannot be typical, since the float model's "
                        "softmax gives exactly 0 or 1 for most, as it does for inputs that are not "
                        "normalised; scale them as in training, or if they are right give "
                        "evaluation samples too"
                    )


def _as_array(output: Any) -> NDArray[Any]:
    """onnxruntime gives a list for a sequence, and a dict for each row of a ZipMap."""
    if not isinstance(output, list):
        return np.asarray(output)
    if all(isinstance(x, Mapping) for x in output):
        return np.array([list(row.values()) for row in output])
    return np.concatenate([np.ravel(x) for x in output])


def _error(exact: NDArray[Any], actual: NDArray[Any]) -> float:
    """Of floats, the difference's norm over the exact one. Of others, the share that differs."""
    if exact.dtype.kind != "f":
        return float(np.count_nonzero(exact != actual) / (exact.size or 1))
    finite = np.isfinite(exact)
    a, b = exact[finite].astype(np.float64), actual[finite].astype(np.float64)
    error = float(np.linalg.norm(a - b) / (np.linalg.norm(a) or 1))
    return error if math.isfinite(error) else math.inf
