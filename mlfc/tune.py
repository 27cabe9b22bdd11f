"""Tunes a whole model: searches its kernels, re-times the finalists, and confirms the result."""

import inspect
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

from numpy.typing import ArrayLike

from mlfc.build import to_kernels, to_module
from mlfc.codegen.memory.fitting import RamLimitError
from mlfc.codegen.options import Options, settle_options
from mlfc.errors import OptionError
from mlfc.frontend import AnyModel, Binding, read_model
from mlfc.mlf import Module
from mlfc.relay_ir.decisions import Asked, Decided, deciding
from mlfc.relay_ir.graph import FusedGraph
from mlfc.support.cache import Cache, open_cache
from mlfc.support.files import refuse_overwriting
from mlfc.target import Goal
from mlfc.tuning.measuring.builder import Builder, LocalBuilder, build_kernel, portable
from mlfc.tuning.measuring.measure import Measurement
from mlfc.tuning.measuring.runner import (
    BoardRunner,
    LocalRunner,
    Runner,
    board_for,
    estimates_cycles,
    why_cannot_run,
)
from mlfc.tuning.measuring.whole_model import UNCONFIRMED, confirm, model_job
from mlfc.tuning.search.decisions import DecisionSearch
from mlfc.tuning.search.progress import live_table
from mlfc.tuning.search.scheduler import GradientBased, TaskScheduler, TaskState, default_verdict
from mlfc.tuning.search.strategies import GuidedSearch
from mlfc.tuning.sketches.default import sketch_for
from mlfc.tuning.tasks.context import SearchStrategy, SpaceGenerator, TuneContext
from mlfc.tuning.tasks.database import Database, Record, as_database
from mlfc.tuning.tasks.decisions import recorded_decisions
from mlfc.tuning.tasks.records import RecordScheduler
from mlfc.tuning.tasks.workload import Workload, extract_workloads

log = logging.getLogger("mlfc")

_DEFAULT_SECONDS = 300
_DECISIONS_SHARE = 0.35
_FINALS_SHARE = 0.15
_CONFIRMATION_SHARE = 0.03
_CONFIRMATION_SECONDS = (0.3, 10.0)
_CONFIRMATION_RUNS = 10
_OVERTIME = 0.1
"""The share of the budget by which the finals and the confirmation may run late."""
_COMPILE_SHARE = 0.25
"""The most of the budget that one compile of the whole model may be expected to take."""
_MAX_FLUSH_BYTES = 64 << 20


@dataclass(frozen=True)
class TuneResult:
    """What `mlfc.tune` returns: how much it measured, and what that gained."""

    trials: int
    failures: int
    tasks: int
    improved: int
    """How many tasks now have a schedule that beat their default."""
    confirmation: Measurement | None
    """The whole model with the winners and without, if any won and it could be measured."""
    unit: str
    """Of the costs: "seconds", or on an emulated board "instructions" or "estimated cycles"."""

    @property
    def counted(self) -> bool:
        """Whether costs come from an emulated board."""
        return self.unit != "seconds"


@dataclass(frozen=True)
class _Model:
    kernels: FusedGraph
    options: Options

    def compile(self, verdicts: Sequence[Record], cache: Cache | None = None) -> Module:
        options, database = self.options, Database(replace(x, verdict=True) for x in verdicts)
        scheduler = RecordScheduler(database, options.target, options.threads)
        return portable(to_module(self.kernels, scheduler, options, cache=cache))


def extract_tasks(
    model: AnyModel,
    *,
    target: str = "llvm",
    max_ram: int | None = None,
    pools: Mapping[str, int | None] | None = None,
    shapes: Mapping[str, Sequence[int | range]] | None = None,
    dims: Mapping[str, int | range] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    bounds: Mapping[str, Sequence[int]] | None = None,
    state: Mapping[str, str] | None = None,
    rounding: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    records: str | os.PathLike[str] | Database | None = None,
) -> list[Workload]:
    """Each distinct kernel of the model once, with the number of its calls.

    The decisions in the `records` may change which those are.
    """
    options = settle_options(
        target,
        threads=threads,
        max_ram=max_ram,
        pools=pools,
        rounding=rounding,
        precision=precision,
    )
    _check_one_target(options)
    binding = Binding(shapes, dims, constants, bounds, state)
    with deciding(_earlier_decisions(records, options)):
        return extract_workloads(to_kernels(model, binding, options))


def tune(
    model: AnyModel,
    *,
    records: str | os.PathLike[str] | Database,
    seconds: float | None = None,
    trials: int | None = None,
    target: str = "llvm",
    shapes: Mapping[str, Sequence[int | range]] | None = None,
    dims: Mapping[str, int | range] | None = None,
    threads: int | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    bounds: Mapping[str, Sequence[int]] | None = None,
    state: Mapping[str, str] | None = None,
    io_in_workspace: bool = False,
    max_ram: int | None = None,
    pools: Mapping[str, int | None] | None = None,
    rounding: str | None = None,
    precision: str | None = None,
    tasks: Collection[int] | None = None,
    flush: bool = True,
    seed: int = 0,
    timeout: float | None = None,
    progress: bool = False,
    space: SpaceGenerator = sketch_for,
    strategy: SearchStrategy | None = None,
    scheduler: type[TaskScheduler] = GradientBased,
    builder: Builder | None = None,
    runner: Runner | None = None,
) -> TuneResult:
    """Search for faster schedules, and append what is measured to `records`.

    docs/tuning.md describes the arguments.
    """
    _check_positive("seconds", seconds)
    _check_positive("trials", trials, Integral)
    _check_positive("timeout", timeout)
    _check_parts(space, scheduler, strategy=strategy, builder=builder, runner=runner)
    start, budget = time.monotonic(), seconds or (math.inf if trials else _DEFAULT_SECONDS)
    options = settle_options(
        target,
        threads=threads,
        io_in_workspace=io_in_workspace,
        max_ram=max_ram,
        pools=pools,
        rounding=rounding,
        precision=precision,
    )
    _check_one_target(options)
    file = read_model(model)
    for path in records.sources if isinstance(records, Database) else [records]:
        refuse_overwriting(path, file.sources)
    fuse = partial(to_kernels, file, Binding(shapes, dims, constants, bounds, state), options)
    del file
    with deciding(_earlier_decisions(records, options)) as asked:
        subject = _Model(fuse(), options)
    _check_tasks(tasks, len(extract_workloads(subject.kernels)))
    with ExitStack() as stack:
        runner = runner or stack.enter_context(closing(_runner_here(subject, timeout)))
        builder = builder or stack.enter_context(closing(LocalBuilder()))
        database = as_database(records, create=True)
        if trials is None and tasks is None and space is sketch_for:
            deadline = start + _DECISIONS_SHARE * budget
            subject = _with_best_decisions(subject, fuse, asked, runner, database, deadline)
        del fuse  # The file holds a copy of the weights.
        strategy = strategy or GuidedSearch()
        # Between two calls of a kernel, a run of the model reads all the other weights.
        weights = sum(x.nbytes for x in subject.kernels.constants)
        cold = min(weights, _MAX_FLUSH_BYTES) if flush else 0
        contexts = [
            TuneContext(x, options.target, strategy, space, options.threads, x.name, seed, cold)
            for x in extract_workloads(subject.kernels)
        ]
        wanted = [x for number, x in enumerate(contexts) if tasks is None or number in tasks]
        counted = isinstance(runner, BoardRunner)
        unit = "instructions" if counted else "seconds"
        unit = "estimated cycles" if estimates_cycles(runner) else unit
        observe = stack.enter_context(live_table(unit)) if progress else None
        driver = scheduler(builder, runner, database, observe=observe)

        low, high = _CONFIRMATION_SECONDS
        timing = min(max(_CONFIRMATION_SHARE * budget, low), high) if budget < math.inf else 1.0
        untuned, compiling = _untuned(subject, contexts, start + budget)
        # Sending and loading the two models takes about a third as long as compiling one.
        confirming = timing + 1.3 * compiling if untuned else 0

        def reserve(states: Sequence[TaskState]) -> float:
            finals = min(driver.finals_seconds(states), _FINALS_SHARE * budget)
            return finals and finals + confirming

        left = start + budget - time.monotonic()
        earlier = {x: driver.standing(x) for x in wanted}
        states = driver.tune(wanted, trials=trials, seconds=left, reserve=reserve)
        made = [x for task in states for x in task.records[len(task.records) - task.trials :]]
        errors = [x.error for x in made if x.error]
        if errors and len(errors) == len(made):
            log.warning("every trial failed; the first: %s", errors[0])
        elif not made and not all(x.exhausted for x in states):
            log.warning("the time ran out before the first trial; give more seconds (--seconds)")

        # The last batch may have added finalists, so the finals get some of the overtime.
        left = start + budget * (1 + _OVERTIME / 2) - confirming - time.monotonic()
        decided = {x.key: x for x in driver.verdicts(states, left)}
        verdicts = {x: decided.get(x.key) or driver.standing(x) for x in contexts}
        won, confirmation = any(not x.default for x in decided.values()), None
        if won and untuned:
            verdicts, tuned = _within_ram(subject, verdicts)
            runs = 0 if counted else _CONFIRMATION_RUNS * sum(x.weight for x in states)
            job = model_job(tuned, untuned, max(timing, runs))
            keep, confirmation = confirm(job, runner, start + budget * (1 + _OVERTIME))
            for context in (x for x in wanted if not (keep or verdicts[x].default)):
                # A failure stops new winners, but is no evidence against the earlier ones.
                stays = not confirmation and earlier[context] in database.valid(context.key)
                old = earlier[context] if stays else default_verdict(context)
                verdicts[context] = replace(old, verdict=True, time=time.time())
        elif won:
            log.warning(UNCONFIRMED, "the budget is too short to compile it twice")
    _commit_verdicts(verdicts, states, database)
    improved = sum(not verdict.default for verdict in verdicts.values())
    return TuneResult(len(made), len(errors), len(contexts), improved, confirmation, unit)


def _earlier_decisions(
    records: str | os.PathLike[str] | Database | None, options: Options
) -> Decided:
    exists = isinstance(records, Database) or (records and os.path.exists(records))
    database = as_database(records, create=False) if records and exists else None
    return recorded_decisions(database, options.target, options.threads)


def _with_best_decisions(
    subject: _Model,
    fuse: Callable[[], FusedGraph],
    asked: Asked,
    runner: Runner,
    database: Database,
    deadline: float,
) -> _Model:
    """The model with the decisions that have won by the deadline."""
    options, seen, cache = subject.options, set[tuple[str, ...]](), open_cache()
    before = recorded_decisions(database, options.target, options.threads)

    def decided_model(decided: Decided) -> _Model:
        with deciding(decided):
            return subject if decided == before else _Model(fuse(), options)

    def build(decided: Decided) -> Module | None:
        model = decided_model(decided)
        if (kernels := tuple(x.digest for x in extract_workloads(model.kernels))) in seen:
            return None
        seen.add(kernels)
        return model.compile([], cache)

    DecisionSearch(build, runner, database, options.target, options.threads).run(asked, deadline)
    return decided_model(recorded_decisions(database, options.target, options.threads))


def _commit_verdicts(
    verdicts: Mapping[TuneContext, Record], states: Sequence[TaskState], database: Database
) -> None:
    """Another tuner may be at work on the tasks that were not settled here. Its word must stand.

    They still need some verdict, or they would borrow schedules that the confirmation never saw.
    But where there were only failures, the records must mean what they did before.
    """
    failing = {x.context for x in states if x.records and all(y.error for y in x.records)}
    new = {k: x for k, x in verdicts.items() if x.verdict and x not in database.records(k.key)}
    for context in verdicts:
        if context in new:
            database.commit(replace(new[context], time=time.time()))
        elif new and context not in failing and not database.chosen(context.key):
            database.commit(replace(default_verdict(context), time=0))


def _untuned(
    subject: _Model, contexts: Sequence[TuneContext], deadline: float
) -> tuple[Module | None, float]:
    """The model to confirm against, and its compile time. A short budget cannot afford one."""
    if contexts and subject.options.goal is Goal.SPEED:
        typical = sorted(contexts, key=lambda x: x.workload.work)[len(contexts) // 2]
        start = time.monotonic()
        build_kernel(typical.workload.kernel, {}, typical.default.trace, subject.options)
        if (time.monotonic() - start) * len(contexts) > _COMPILE_SHARE * (deadline - start):
            return None, 0
    start = time.monotonic()
    return subject.compile([]), time.monotonic() - start


def _check_one_target(options: Options) -> None:
    if options.fallbacks:
        raise OptionError(
            "each target is tuned on a CPU of its own kind; tune them one at a time, into the same "
            "records, and then compile for all with those"
        )


def _check_positive(name: str, value: Any, kind: type = Real) -> None:
    if value is not None and not (issubclass(type(value), kind) and 0 < value < math.inf):
        noun = "whole number" if kind is Integral else "number"
        raise OptionError(f"{name} is {value!r}; give a positive {noun}")


def _check_parts(space: SpaceGenerator, scheduler: object, **parts: object) -> None:
    try:
        inspect.signature(space).bind("task")
    except TypeError:
        raise OptionError(f"space is {space!r}; give ScheduleFunction(your_function)") from None
    if not (isinstance(scheduler, type) and issubclass(scheduler, TaskScheduler)):
        raise OptionError(f"scheduler is {scheduler!r}; give a class, such as RoundRobin")
    for name, part in parts.items():
        if isinstance(part, type | str):
            raise OptionError(f"{name} is {part!r}; give an instance of a class of mlfc.tuning")


def _check_tasks(tasks: Collection[int] | None, count: int) -> None:
    if tasks is None:
        return
    if not isinstance(tasks, Collection):
        raise OptionError(f"tasks is {tasks!r}; give a list of numbers")
    if unknown := [x for x in tasks if x not in range(count)]:
        raise OptionError(
            f"there is no task {unknown[0]!r}; the model has {count}, numbered from 0, "
            "which `mlfc tune --tasks list` shows"
        )


def _runner_here(subject: _Model, timeout: float | None) -> LocalRunner | BoardRunner:
    target = subject.options.target
    if board := board_for(target):
        return BoardRunner(board, subject.options.max_ram, timeout)
    if problem := why_cannot_run(target):
        raise OptionError(f"this machine {problem}. --cluster and --device-key reach another")
    return LocalRunner(timeout)


def _within_ram(
    subject: _Model, verdicts: dict[TuneContext, Record]
) -> tuple[dict[TuneContext, Record], Module]:
    """Drop winners, the least gain first, until the model fits as it did untuned."""

    def gain(context: TuneContext) -> float:
        verdict = verdicts[context]
        return context.workload.count * ((verdict.default_cost or 0) - (verdict.cost or 0))

    kept = dict(verdicts)
    for context in sorted((x for x in verdicts if not verdicts[x].default), key=gain):
        try:
            return kept, subject.compile(list(kept.values()))
        except RamLimitError:
            kept[context] = default_verdict(context)
    return kept, subject.compile(list(kept.values()))
