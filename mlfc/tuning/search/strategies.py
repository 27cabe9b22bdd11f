"""Search strategies: random replay, and a search that learns from its measurements."""

import json
import math
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from mlfc.tir.dtype import Array
from mlfc.tuning.sketches.sketch import Candidate, Choices
from mlfc.tuning.tasks.context import TuneContext
from mlfc.tuning.tasks.database import Record

_Frozen = frozenset[tuple[str, int]]

_NOISE = 0.02
"""Of the logarithm of one measured ratio."""
_LEAST_SPREAD = 0.06
_ENOUGH = 8
"""Observations from which a task's own spread can be told."""
_REACH = 3.0
"""The sum of the doublings of choices over which two candidates stay alike."""
_OPTIMISM = 1.5
"""How many standard deviations below its prediction a candidate is hoped to be."""
_SHORTLIST = 1000
_MEMORY = 300
"""Bounds the observations of a task, and those of the others, that a prediction rests on."""


class ReplayTrace:
    """Replays the sketch with fresh random choices. It repeats none until it has tried all."""

    def __init__(self) -> None:
        self._tries: dict[TuneContext, Counter[_Frozen]] = defaultdict(Counter)

    def propose(self, context: TuneContext, count: int) -> list[Choices]:
        tries = self._tries[context]
        shuffled = context.random.sample(context.candidates, len(context.candidates))
        fresh = sorted(shuffled, key=lambda x: tries[_frozen(x.choices)])
        return [x.choices for x in (fresh * count)[:count]]

    def tell(self, context: TuneContext, record: Record) -> None:
        self._tries[context][_frozen(record.choices)] += 1


class _Point(NamedTuple):
    context: TuneContext
    choices: Choices
    estimate: float
    """The logarithm of the analytical estimate, over the least in its space."""


class GuidedSearch:
    """Measures the candidates that could plausibly be best, by a model that learns as it goes.

    The model is a Gaussian process on the error of the analytical estimate. A part of that error
    is common to all tasks with the same choices, so each task starts from what the others found.
    """

    def __init__(self) -> None:
        self._open: dict[TuneContext, dict[_Frozen, _Point]] = {}
        self._traces: dict[TuneContext, set[str]] = defaultdict(set)
        self._errors: list[tuple[_Point, float]] = []

    def _untried(self, context: TuneContext) -> dict[_Frozen, _Point]:
        if context not in self._open:
            self._open[context] = {
                _frozen(x.choices): _Point(context, x.choices, _estimate(x, context.candidates[0]))
                for x in context.candidates
            }
        return self._open[context]

    def tell(self, context: TuneContext, record: Record) -> None:
        self._traces[context].add(json.dumps(record.trace))
        point = self._untried(context).pop(_frozen(record.choices), None)
        # A failure says nothing of the speed of the candidate's neighbours.
        if point and record.error is None:
            self._errors.append((point, math.log(record.ratio) - point.estimate))

    def propose(self, context: TuneContext, count: int) -> list[Choices]:
        untried = self._untried(context)
        points = list(untried.values())[:_SHORTLIST]
        if not points:
            return []
        mean, covariance = self._predict(context, points)
        chosen: list[Choices] = []
        while len(chosen) < count and np.isfinite(mean).any():
            hope = mean - _OPTIMISM * np.sqrt(covariance.diagonal().clip(0))
            # The favourite goes first, so that there is something to compare the others with.
            at = int(hope.argmin()) if self._traces[context] else 0
            mean[at] = np.inf
            if not self._is_new(context, points[at].choices):
                del untried[_frozen(points[at].choices)]
                continue
            chosen.append(points[at].choices)
            # Its result will settle its neighbours too, so the rest of the batch looks elsewhere.
            column = covariance[at].copy()
            covariance -= np.outer(column, column / (column[at] + _NOISE**2))
        return chosen or self.propose(context, count)

    def _is_new(self, context: TuneContext, choices: Choices) -> bool:
        """Different choices may come to the same schedule."""
        try:
            trace = json.dumps(context.sketch.schedule(choices).trace)
        except Exception:
            trace = repr(choices)
        new = trace not in self._traces[context]
        self._traces[context].add(trace)
        return new

    def _predict(self, context: TuneContext, points: list[_Point]) -> tuple[Array, Array]:
        """The mean and covariance of the logarithms of the points' ratios to the default."""
        names = {name for point in points for name in point.choices}
        own = [x for x in self._errors if x[0].context is context][-_MEMORY:]
        others = [
            x for x in self._errors if x[0].context is not context and x[0].choices.keys() == names
        ][-_MEMORY:]
        seen = [point for point, _ in own + others]
        errors = np.array([error for _, error in own + others])
        sample = errors[: len(own)] if len(own) >= _ENOUGH else errors
        spread = max(_LEAST_SPREAD, float(sample.std()) if seen else 0)
        prior, n = _covariance(seen + points, sorted(names), spread), len(seen)
        gains = np.linalg.solve(prior[:n, :n] + _NOISE**2 * np.eye(n), prior[:n, n:])
        mean = np.array([point.estimate for point in points]) + errors @ gains
        return mean, prior[n:, n:] - prior[n:, :n] @ gains


def _covariance(points: list[_Point], names: list[str], spread: float) -> Array:
    def gaps(values: list[float]) -> Array:
        return np.abs(np.subtract.outer(values, values))

    apart = np.zeros((len(points), len(points)))
    for name in names:
        apart += gaps([math.log2(1 + abs(x.choices.get(name, 0))) for x in points])
    same_task = gaps([id(x.context) for x in points]) == 0
    estimates = np.array([x.estimate for x in points])
    covariance: Array = spread**2 * (np.exp(-apart / _REACH) * (0.4 + 0.6 * same_task) + same_task)
    # The estimate may also overstate or understate every difference.
    covariance += np.outer(estimates, estimates) * (0.1 + 0.1 * same_task)
    return covariance


def _estimate(candidate: Candidate, best: Candidate) -> float:
    return math.log(max(candidate.cycles, 1) / max(best.cycles, 1))


def _frozen(choices: Choices) -> _Frozen:
    return frozenset(choices.items())
