"""Runs a build of a TFLite model beside TFLite Micro."""

from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from mlfc.frontend.common.state_pairs import state_pairs
from mlfc.frontend.tflite.model import LiteFile
from mlfc.frontend.tflite.reference import inner_tensors, run_reference, showing
from mlfc.mlf.module import StateInfo
from mlfc.reports.comparison import (
    Culprit,
    Difference,
    Outcome,
    Verification,
    compare,
    first_wrong,
)
from mlfc.support.arrays import Arrays

_RUNS_WITH_STATE = 64
"""A streaming model's windows hold dozens of frames."""


def beside_tflite_micro(file: LiteFile, job: Verification) -> Iterator[Outcome]:
    """How each run compares."""
    main, built = file.graphs[0], job.load(file)
    states, ports = built.module.states, built.module.outputs
    pairs = state_pairs(
        job.options["state"] or {}, [x.name for x in main.inputs], main.named_outputs
    )
    fixed = {x.tensor.name: _first(x) for x in states if x.tensor.name in pairs}
    for x in main.inputs:
        if x.name in job.constants:
            fixed[x.name] = job.constants[x.name].astype(x.dtype.numpy)
    frames = job.frames(built.module.inputs, _RUNS_WITH_STATE if states else 1)
    is_quantized = any(x.quantization for x in inner_tensors(file))
    exact = job.options["rounding"] in (None, file.rounding)
    differ = partial(compare, tolerance=job.tolerance, quantized=is_quantized, exact=exact)

    def reference(frames: list[Arrays], *, inner: bool = False) -> list[Arrays]:
        return run_reference(file, [x | fixed for x in frames], pairs, inner=inner)

    def culprit(last: int) -> Culprit | None:
        # A wrong state may show only some frames later, so the stream is run again from its start.
        stream = frames[0 if states else last : last + 1]
        expected = reference(stream, inner=True)
        places = {x.name: at for x, (at, _) in inner_tensors(file).items()}

        def differences(names: Collection[str]) -> Iterator[Difference]:
            probe = job.load(showing(file, names), max_ram=None, pools=None)
            for results, wanted in zip(probe.stream(stream), expected, strict=True):
                yield from differ({x: results[x] for x in names if x in results}, wanted)

        reads = [[x.name for x in operator.inputs if x] for operator in main.operators]
        if not (found := first_wrong(places, reads, differences)):
            return None
        at = places[found.tensor]
        return Culprit(f"operator {at}, a {main.operators[at].code}", found)

    # Ours go first, since they check the frames.
    actual = list(built.stream(frames))
    for number, (ours, theirs) in enumerate(zip(actual, reference(frames), strict=True)):
        yield Outcome(differ(ours, theirs), partial(culprit, number), ports, ours, theirs)


def _first(state: StateInfo) -> np.ndarray:
    data = bytes.fromhex(state.initial).ljust(state.tensor.nbytes, b"\0")
    return np.ndarray(state.tensor.shape, state.tensor.dtype, data)
