"""Schedules kernels from tuning records: their own, or those of the nearest shape."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from mlfc.target import Target
from mlfc.tir.lowering.lower import lower
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Kernel
from mlfc.tuning.sketches.default import SKETCH_NAMES, default_schedule, sketch_for
from mlfc.tuning.sketches.sketch import SketchInput
from mlfc.tuning.tasks.database import Database, JSONDatabase, Key, Record
from mlfc.tuning.tasks.decisions import FAMILY
from mlfc.tuning.tasks.keys import target_key
from mlfc.tuning.tasks.workload import Workload, distance

log = logging.getLogger("mlfc")

_MAX_BORROWED_ESTIMATE = 1.25
"""Borrowed choices were never timed on this shape, so the estimate must not speak against them."""


class RecordScheduler:
    """Gives each kernel its recorded schedule, or the default if no record serves."""

    def __init__(self, database: Database | None, target: Target, threads: int) -> None:
        self._database, self._target, self._threads = database, target, threads
        self._families: dict[str, list[Record]] = defaultdict(list)
        self._sources: dict[str, str] = {}
        self._useful: set[Key] = set()
        self._stale: set[Key] = set()
        if database is not None:
            wanted = target_key(target)
            for key in dict.fromkeys(record.key for record in database.records()):
                if key.target == wanted and (record := database.chosen(key)):
                    self._families[record.family].append(record)

    def __call__(self, kernel: Kernel) -> Schedule:
        task = SketchInput(kernel, self._target.machine, self._threads)
        if self._database is None:
            return default_schedule(task)
        workload = Workload(kernel)
        for record in self._nearest(workload):
            own = record.kernel == workload.digest
            if schedule := (recorded_schedule if own else _borrowed)(record, task):
                source = "own" if own else "borrowed"
                self._sources[workload.digest] = "confirmed" if own and record.default else source
                self._useful.add(record.key)
                return schedule
            if own:
                self._stale.add(record.key)
        self._sources[workload.digest] = "default"
        return default_schedule(task)

    def _nearest(self, workload: Workload) -> Iterator[Record]:
        """The kernel's own records first, and among equals that of the nearest thread count."""
        family = (x for x in self._families[workload.family] if len(x.sizes) == len(workload.sizes))
        yield from sorted(
            family,
            key=lambda x: (
                x.kernel != workload.digest,
                distance(x.sizes, workload.sizes),
                distance([x.threads], [self._threads]),
            ),
        )

    def report(self, others: Iterable[Target] = ()) -> None:
        """Log how many kernels used a record, at level INFO, and warn once of unusable records.

        Those for the build's `others` targets are left to their own schedulers.
        """
        if self._database is None:
            return
        counts = Counter(self._sources.values())
        log.info(
            "%d of %d kernels used a tuning record%s%s",
            counts.total() - counts["default"],
            len(self._sources),
            f", {counts['borrowed']} of them from another shape" if counts["borrowed"] else "",
            f"; for {kept}, nothing had beaten the default"
            if (kept := counts["confirmed"])
            else "",
        )
        theirs = {*map(target_key, others)} - {target_key(self._target)}
        records = (x for x in self._database.records() if x.target not in theirs)
        reasons = Counter(map(self._objection, records))
        del reasons[None]
        if isinstance(self._database, JSONDatabase) and self._database.unreadable:
            reasons["torn, foreign or from a later mlfc"] = self._database.unreadable
        if reasons:
            details = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
            log.warning("tuning records not applied: %d (%s)", reasons.total(), details)

    def _objection(self, record: Record) -> str | None:
        if record.target != target_key(self._target):
            return "for another target"
        if record.family == FAMILY:
            return None
        if record.key in self._stale:
            return "of a sketch or schedule that no longer exists"
        if record.kernel not in self._sources and record.key not in self._useful:
            return "for kernels that this model does not have"
        return None


def recorded_schedule(record: Record, task: SketchInput) -> Schedule | None:
    """The record's schedule, applied to the task, or None if it does not fit.

    Choices come before the trace, because they carry over to another thread count.
    """
    sketch = sketch_for(task)
    if record.sketch not in (None, SKETCH_NAMES[type(sketch)]):
        return None
    if record.default:
        return default_schedule(task)
    if record.sketch and any(x.choices == record.choices for x in sketch.candidates()):
        return sketch.schedule(record.choices)
    try:
        schedule = Schedule.replay(task.kernel, record.trace)
        lower(schedule, "replayed")
    except (ValueError, TypeError, LookupError, AssertionError):
        return None
    return schedule


def _borrowed(record: Record, task: SketchInput) -> Schedule | None:
    """The candidate whose choices are nearest to the record's."""
    sketch = sketch_for(task)
    if record.sketch != SKETCH_NAMES[type(sketch)]:
        return None
    if record.default:
        return default_schedule(task)
    candidates = list(sketch.candidates())
    wanted = [value + 1 for value in record.choices.values()]
    nearest = min(
        (x for x in candidates if x.choices.keys() == record.choices.keys()),
        key=lambda x: (distance([x.choices[k] + 1 for k in record.choices], wanted), x.cycles),
        default=None,
    )
    limit = _MAX_BORROWED_ESTIMATE * min(x.cycles for x in candidates)
    return sketch.schedule(nearest.choices) if nearest and nearest.cycles <= limit else None
