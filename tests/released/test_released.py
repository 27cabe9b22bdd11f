"""Archives and records that a release wrote still serve. Commit c349117 wrote those in `1/`."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest

import mlfc
from mlfc.mlf import read_archive, read_summaries
from mlfc.target import runs_here
from mlfc.testing import device_enabled
from mlfc.tir.lowering.lower import lower
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tuning import JSONDatabase
from mlfc.tuning.tasks.records import RecordScheduler
from tests.external import unavailable
from tests.models import assert_same, reference
from tests.pinned import models, pins
from tests.released.write import ARCHIVES, BASELINE

FOLDER = Path(__file__).parent / "1"
NEW_KERNELS = {"residual-avx2": 3, "pruned-avx512": 3, "loop-avx2": 2}
"""Those that replace a Winograd transform, a sparse product, and a loop that had no `While`."""
NEW_KERNELS |= {"attention-fixed": 1, "attention-open": 2, "quantized-m55": 5}
NEW_KERNELS |= {"procedures-avx2": 1}
LATER_BUILDS = (
    "dense-amx",
    "chain-avx2",
    "compressed-avx2",
    "quantized-cuda",
    "attention-halves",
    "attention-long",
    "attention-opencl",
    "recurrent-m4",
    "quantized-rvv",
)
NEW_SKETCHES = {"attention-cuda": 2}
"""Kernels of rows that now stay in a warp's registers. Their records are reported as unused."""
FASTER_SKETCHES = ("quantized-m4", "quantized-m55", "procedures-avx2")
"""Where the same choices now give better code. The recorded trace must still apply."""


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_opens_whole_and_runs(name):
    path, (model, feeds) = FOLDER / f"{name}.tar.gz", ARCHIVES[name][0]()
    (module,), (summary,) = read_archive(path), read_summaries(path)
    assert [x.name for x in module.inputs] == list(feeds)
    assert module.kernels and module.target in summary.targets
    if module.executor == "none":
        return
    if module.linkage and not runs_here(module.linkage.triple):
        pytest.skip("the archive is for Linux on x86-64")
    if not device_enabled(module.target):
        unavailable(f"there is no device for {module.target}")
    actual, expected = mlfc.load(path).run(feeds), reference(model, feeds)
    if name == "c-cortex-m4":
        (ours,), (theirs,) = actual.values(), expected.values()
        assert np.abs(ours.astype(int) - theirs).max() <= 1
    else:
        assert_same(actual, expected, 1e-3 if name == "checks" else 1e-5)


@pytest.mark.parametrize("name", [x for x in models.BUILDS if x not in LATER_BUILDS])
def test_a_verdict_gives_the_schedule_that_it_recorded(name, caplog):
    database, contexts = JSONDatabase(FOLDER / "verdicts.jsonl", create=False), pins.contexts(name)
    scheduler = RecordScheduler(database, contexts[0].target, contexts[0].threads)
    recorded = {x: record for x in contexts if (record := database.chosen(x.key))}
    assert not database.unreadable
    assert len(recorded) == len(contexts) - NEW_KERNELS.get(name, 0)
    replaced = [
        x for x, record in recorded.items() if record.sketch != x.record({}, x.default).sketch
    ]
    assert len(replaced) == NEW_SKETCHES.get(name, 0)
    for context, record in recorded.items():
        trace = context.default.trace if context in replaced else record.trace
        if name in FASTER_SKETCHES and record.sketch in ("dot", "tiled"):
            lower(Schedule.replay(context.workload.kernel, trace), "recorded")
            trace = context.sketch.schedule(record.choices).trace
        assert json.dumps(scheduler(context.workload.kernel).trace) == json.dumps(trace)
    scheduler.report()
    assert (f"{len(replaced)} of a sketch or schedule" in caplog.text) == bool(replaced)


def test_a_tuning_run_applies_to_its_model_and_is_unused_by_another(caplog):
    caplog.set_level(logging.INFO, "mlfc")
    records = FOLDER / "trials.jsonl"
    kernels = len(mlfc.build(models.classifier()[0], records=records, **BASELINE).module.kernels)
    assert (
        f"{kernels} of {kernels} kernels used" in caplog.text and "not applied" not in caplog.text
    )
    mlfc.build(models.open_loop()[0], records=records, **BASELINE)
    assert f"not applied: {len(records.read_text().splitlines())} (" in caplog.text
