"""Writes the files that later releases must read. Run it with the release's own mlfc installed:

python -m tests.released.write tests/released/VERSION
"""

import sys
from dataclasses import replace
from pathlib import Path

import mlfc
from mlfc.tuning import JSONDatabase
from tests.pinned import models, pins

BASELINE = {"target": "llvm -mcpu=x86-64", "threads": 2}
ARCHIVES = {
    "aot": (models.classifier, BASELINE),
    "graph": (models.classifier, {**BASELINE, "executor": "graph"}),
    "packed": (models.classifier, {**BASELINE, "interface": "packed"}),
    "bare": (models.classifier, {**BASELINE, "executor": "none"}),
    "open-sizes": (models.attention, {**BASELINE, "dims": {"tokens": range(1, 65)}}),
    "checks": (models.procedures, BASELINE),
    "c-graph": (models.classifier, {"target": "c", "executor": "graph"}),
    "c-cortex-m4": (models.quantized, {**models.M4, "io_in_workspace": True}),
    "opencl": (models.classifier, {"target": "opencl"}),
}


def write_verdicts(path):
    """For each pinned task, a verdict for its second-best schedule, which nothing measured."""
    database = JSONDatabase(path)
    for context in (x for name in models.BUILDS for x in pins.contexts(name)):
        records = (
            context.record(x.choices, context.sketch.schedule(x.choices))
            for x in context.candidates
        )
        rival = next((x for x in records if not x.default), context.record({}, context.default))
        if not database.records(context.key):
            database.commit(replace(rival, verdict=True))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, (make, options) in ARCHIVES.items():
        mlfc.build(make()[0], **options).export(folder / f"{name}.tar.gz")
    write_verdicts(folder / "verdicts.jsonl")
    mlfc.tune(models.classifier()[0], records=folder / "trials.jsonl", trials=8, **BASELINE)
