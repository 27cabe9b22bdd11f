"""Tries the other options of the graph passes' decisions, each on the whole model."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from mlfc.mlf import Module
from mlfc.relay_ir.decisions import Asked, Decided, Decision
from mlfc.target import Target
from mlfc.tuning.measuring.measure import Measurement
from mlfc.tuning.measuring.runner import Runner
from mlfc.tuning.measuring.whole_model import measure_by, model_job
from mlfc.tuning.tasks.database import Database
from mlfc.tuning.tasks.decisions import decision_record, recorded_decisions

log = logging.getLogger("mlfc")

_REAL_GAIN = 0.99
_TIMING_SECONDS = 1.5
_GRACE_SECONDS = 10


@dataclass(frozen=True)
class DecisionSearch:
    """Changes one decision at a time, and keeps the change if it wins twice."""

    build: Callable[[Decided], Module | None]
    """It gives None if the model's kernels are those of an earlier call."""
    runner: Runner
    database: Database
    target: Target
    threads: int

    def run(self, asked: Asked, deadline: float) -> None:
        """Commits a verdict for each decision that has none yet, the largest first."""
        records = {x: decision_record(x, asked[x][0], self.target, self.threads) for x in asked}
        pending = [x for x in asked if asked[x][1:] and not self.database.records(records[x].key)]
        start = time.monotonic()
        if not pending or start > deadline or not (best := self.build(self._decided())):
            return
        seconds = time.monotonic() - start
        for decision in sorted(pending, key=lambda x: -math.prod(x.sizes)):
            for option in asked[decision][1:]:
                if (start := time.monotonic()) + seconds > deadline:
                    return
                if not (candidate := self.build({**self._decided(), decision: option})):
                    continue
                job = model_job(candidate, best, _TIMING_SECONDS)
                result = measure_by(job, self.runner, deadline + _GRACE_SECONDS)
                if _wins(result):
                    # It may be luck, so a second measurement counts.
                    result = measure_by(job, self.runner, deadline + _GRACE_SECONDS)
                if isinstance(result, str):
                    return
                if _wins(result):
                    best = candidate
                    self._commit(decision, option, result)
                seconds = time.monotonic() - start
            if decision not in self._decided():
                self.database.commit(replace(records[decision], default=True, time=time.time()))

    def _decided(self) -> Decided:
        return recorded_decisions(self.database, self.target, self.threads)

    def _commit(self, decision: Decision, option: int, result: Measurement) -> None:
        record = decision_record(decision, option, self.target, self.threads)
        record = replace(record, cost=result.cost, default_cost=result.default_cost)
        self.database.commit(record)
        log.info(
            "%s: option %d runs the model %.2fx as fast", record.kernel, option, 1 / record.ratio
        )


def _wins(result: Measurement | str) -> bool:
    return isinstance(result, Measurement) and result.cost < _REAL_GAIN * result.default_cost
