"""Times two builds of a whole model in turn."""

import logging
import time
from dataclasses import replace

from mlfc.mlf import Module
from mlfc.tuning.measuring.measure import Job, Measurement
from mlfc.tuning.measuring.runner import Runner
from mlfc.tuning.measuring.trials import finished, outcome, reason

log = logging.getLogger("mlfc")

UNCONFIRMED = "each winner beat its default, but the whole model was not timed: %s"


def model_job(tuned: Module, untuned: Module, seconds: float) -> Job:
    """It compares no answers, since through a whole model rounding errors may grow at will."""
    wide = (x.name for x in untuned.inputs if x.dtype.kind in "iu" and x.dtype.itemsize > 1)
    return Job(tuned, untuned, dict.fromkeys(wide, 0), seconds, check=False)


def confirm(job: Job, runner: Runner, deadline: float) -> tuple[bool, Measurement | None]:
    """Whether to keep the winners, and the measurement that says so if there is one."""
    result = measure_by(job, runner, deadline)
    if isinstance(result, Measurement):
        if result.cost > result.default_cost:
            log.warning("the whole model was no faster with the winners, so it keeps its defaults")
        return result.cost <= result.default_cost, result
    control = measure_by(replace(job, candidate=job.default, seconds=0), runner, deadline)
    if isinstance(control, Measurement):
        log.warning("the whole model failed with the winners (%s), so new ones are dropped", result)
        return False, None
    log.warning(UNCONFIRMED, result)
    return True, None


def measure_by(job: Job, runner: Runner, deadline: float) -> Measurement | str:
    """The result, or why there is none."""
    if time.monotonic() < deadline:
        run = runner.run(job)
        try:
            for _ in finished([run], deadline):
                result = outcome(run)
                return result if isinstance(result, Measurement) else reason(result)
        finally:
            run.cancel()
    return "the time ran out"
