"""Finds the range of each tensor from samples, of which a few may be outliers."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from mlfc.frontend.onnx.quantizer.static import Ranges
from mlfc.frontend.onnx.reference import Model, reference_runner, with_outputs
from mlfc.support.arrays import Arrays
from mlfc.support.wording import first_few

log = logging.getLogger("mlfc")

_OUTLIER_SHARE = 0.1
_FEWEST_TO_COMPARE = 4
_GAP = 2
"""Outliers reach this many times as far as any other sample. A long tail has no such gap."""
_NUMBERS_SHOWN = 5


class Calibration:
    """What the float tensors of a model hold in each of some runs."""

    def __init__(self, model: Model, tensors: Iterable[str], samples: Sequence[Arrays]) -> None:
        self._run = reference_runner(with_outputs(model, tensors))
        self._inputs = samples[0].keys()
        self.sizes: dict[str, int] = {}
        """By tensor, its elements in the last run."""
        self.samples = dict(enumerate(samples))
        """By number. An outlier is clipped to the others' range, or if it remains one left out."""
        self._ends = np.array([*map(self._ends_in, samples)]).reshape(len(samples), -1, 2)
        if not (outliers := self._outliers()):
            return
        log.warning(
            "these calibration samples, counted from 0, reach over twice as far as any other: %s. "
            "They count as outliers, so the model will clip such values",
            first_few([*map(str, outliers)], _NUMBERS_SHOWN),
        )
        usual = self.ranges(self.samples.keys() - outliers)
        for number in outliers:
            clipped = {x: np.clip(y, *usual[x]) for x, y in samples[number].items() if x in usual}
            self.samples[number] = samples[number] | clipped
            self._ends[number] = self._ends_in(self.samples[number])
        for number in {*outliers} & {*self._outliers()}:
            del self.samples[number]

    def numbered(self, numbers: Iterable[int]) -> list[Arrays]:
        """Those samples."""
        return [self.samples[number] for number in numbers]

    def ranges(self, numbers: Iterable[int]) -> Ranges:
        """The ranges that cover those samples, and zero."""
        ends = self._ends[list(numbers)]
        lows, highs = ends[..., 0].min(axis=0).tolist(), ends[..., 1].max(axis=0).tolist()
        return dict(zip(self.sizes, zip(lows, highs, strict=True), strict=True))

    def _ends_in(self, sample: Arrays) -> list[tuple[float, float]]:
        arrays = self._run(sample).items()
        floats = {name: x for name, x in arrays if getattr(x, "dtype", None) == np.float32}
        self.sizes = {name: x.size for name, x in floats.items()}
        finite = (x[np.isfinite(x)] for x in floats.values())
        return [(float(x.min(initial=0)), float(x.max(initial=0))) for x in finite]

    def _outliers(self) -> list[int]:
        """The few samples, if any, that stretch some range far more than the rest do."""
        spans, are_inputs = np.ptp(self._ends, axis=2), [x in self._inputs for x in self.sizes]
        # Inputs vary least, so a small gap shows only among those.
        return sorted({*_beyond_a_gap(spans), *_beyond_a_gap(spans[:, np.array(are_inputs, bool)])})


def _beyond_a_gap(spans: NDArray[np.float64]) -> list[int]:
    """`spans` has a row for each sample, and a column for each tensor."""
    if len(spans) < _FEWEST_TO_COMPARE:
        return []
    most = max(1, int(len(spans) * _OUTLIER_SHARE))
    usual = np.sort(spans, axis=0)[-most - 1]
    stretches = (spans[:, usual > 0] / usual[usual > 0]).max(axis=1, initial=1)
    order = np.argsort(-stretches)[: most + 1]
    gaps = np.flatnonzero(stretches[order[:-1]] > _GAP * stretches[order[1:]])
    return [*map(int, order[: gaps.max(initial=-1) + 1])]
