"""Measures what each layer costs in error, and chooses the layers to keep wider."""

import logging
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from mlfc.errors import OptionError
from mlfc.frontend.onnx.quantizer.ports import IntegerPorts
from mlfc.frontend.onnx.quantizer.variants import FLOAT, Precision, Precisions, Variants
from mlfc.frontend.onnx.reference import Model
from mlfc.quantize.evaluation import Evaluation, Figures

log = logging.getLogger("mlfc")

_RANKING_BYTES = 2**33
"""Each layer takes a run on each sample. So large models are ranked on fewer, by their weights."""
_RANKING_SAMPLES = range(2, 257)
_MARGIN = 0.9
"""The search aims this far under the bound, since engines differ by a step here and there."""
_LAYER_COST = 256
"""In bytes, for the code of a wider layer. It makes fewer layers win among cheap ones."""


@dataclass(frozen=True)
class Search:
    """Measures the variants of a model, in which the `skipped` layers are always float."""

    variants: Variants
    skipped: frozenset[str]
    ports: IntegerPorts | None
    evaluation: Evaluation
    float_bytes: int

    @cached_property
    def layers(self) -> Mapping[str, list[Precision]]:
        return {x: y for x, y in self.variants.layers.items() if x not in self.skipped}

    def model(self, precisions: Precisions) -> Model:
        """The model with those precisions, and its ports."""
        model = self.variants.model({**precisions, **dict.fromkeys(self.skipped, FLOAT)})
        return self.ports.attached(model) if self.ports else model

    def measure(self, precisions: Precisions, evaluation: Evaluation | None = None) -> Figures:
        """The figures with those precisions, by default on all the samples."""
        return (evaluation or self.evaluation).measure(self.model(precisions), self.ports)

    @cached_property
    def _ranking(self) -> Evaluation:
        count = _RANKING_BYTES // (len(self.layers) * self.float_bytes)
        return self.evaluation.fewer(min(max(count, _RANKING_SAMPLES[0]), _RANKING_SAMPLES[-1]))

    def gains(self, precisions: Precisions) -> dict[str, float]:
        """By layer, the best first: how far the error falls if it alone is changed to float."""
        before = self.measure(precisions, self._ranking).score_error
        gains = {
            name: before - self.measure({**precisions, name: FLOAT}, self._ranking).score_error
            for name in self.layers
            if precisions.get(name) != FLOAT
        }
        return dict(sorted(gains.items(), key=lambda item: -item[1]))

    def within(self, max_error: float) -> dict[str, Precision]:
        """Few and cheap layers to widen, so that no output's error is over the bound."""
        plain = self.measure({}).worst
        if plain <= max_error:
            return {}
        log.info("the error is %.3g with no layer widened, so ranking the layers", plain)
        steps, errors = self._steps(), {frozenset[tuple[str, Precision]](): plain}

        def error(widened: Mapping[str, Precision]) -> float:
            if (key := frozenset(widened.items())) not in errors:
                errors[key] = self.measure({x: y.name for x, y in widened.items()}).worst
                cost = sum(x.flash_bytes + x.ram_bytes for x in widened.values())
                what = f"{len(widened)} of {len(self.layers)} layers widened, for {cost:,} bytes"
                log.info("trial %d: the error is %.3g with %s", len(errors) - 1, errors[key], what)
            return errors[key]

        # With its last step too, nothing would be quantised.
        prefixes = [dict(steps[:count]) for count in range(len(steps))]
        goal = max_error * _MARGIN
        bisect_left(prefixes, True, key=lambda x: error(x) <= goal)
        tried = [x for x in prefixes if frozenset(x.items()) in errors]
        chosen = next((x for x in tried if error(x) <= goal), min(tried, key=error))
        if error(chosen) > max_error:
            raise OptionError(
                f"no quantised model meets an error of {max_error:g}: the least that was reached "
                f"is {error(chosen):.3g} ({error(chosen):.2%}), with {len(chosen)} of "
                f"{len(self.layers)} layers widened; allow that much, or keep the float model"
            )
        goal = max(goal, error(chosen))
        for name in sorted(chosen, key=lambda x: -_cost(chosen[x])):
            ladder = self.layers[name]
            others = {x: y for x, y in chosen.items() if x != name}
            narrower = [
                others,
                *(others | {name: x} for x in ladder[1 : ladder.index(chosen[name])]),
            ]
            chosen = next((x for x in narrower if error(x) <= goal), chosen)
        return {name: chosen[name] for name in self.layers if name in chosen}

    def _steps(self) -> list[tuple[str, Precision]]:
        """Every widening of a layer by one precision, those that gain most for their cost first.

        A layer is measured with all the others in float. Squared errors then add up, whereas in
        the whole model any change also throws the later roundings afresh.
        """
        floats = dict.fromkeys(self.layers, FLOAT)
        floor = self.measure(floats, self._ranking).score_error ** 2
        steps = []
        for number, (name, ladder) in enumerate(self.layers.items(), 1):
            alone = (self.measure(floats | {name: x.name}, self._ranking) for x in ladder[:-1])
            noises = [*(min(x.score_error, 1e9) ** 2 for x in alone), floor]
            rungs = list(pairwise(zip(ladder, noises, strict=True)))
            worths = [(a - b) / (_cost(y) - _cost(x) + _LAYER_COST) for (x, a), (y, b) in rungs]
            # A step is worth as much as a later one that it leads to.
            steps += [(max(worths[n:]), name, x) for n, x in enumerate(ladder[1:])]
            log.info("layer %d of %d: %.3g alone", number, len(self.layers), noises[0] ** 0.5)
        return [(name, x) for _, name, x in sorted(steps, key=lambda step: -step[0])]


def _cost(precision: Precision) -> int:
    return precision.flash_bytes + precision.ram_bytes
