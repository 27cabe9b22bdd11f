"""Tells whether quantising has ruined a model, and finds what would not."""

from collections.abc import Sequence

import numpy as np

from mlfc.frontend.onnx.quantizer.weights import CompressedModel
from mlfc.frontend.onnx.reference import Model
from mlfc.quantize.evaluation import Evaluation, Figures
from mlfc.support.arrays import Arrays

_RUINOUS_ERROR = 1 / 3
_RUINOUS_LOSS = 0.1
_FEWEST_MISTAKES = 5
"""A loss of accuracy counts only if it is more than the luck of a few samples."""
_OTHER_SCALE = 4
_MODES = (("static", 8), ("dynamic", 4), ("weights", 4), ("dynamic", 8), ("weights", 8))
"""From the least exact. Only the last two are tried as remedies."""


def ruin(
    model: Model,
    mode: tuple[str, int],
    figures: Figures,
    judge: Evaluation,
    calibration: Sequence[Arrays],
    float_ports: Model | None,
) -> str | None:
    """The damage, its cause and the remedy, if that mode and bits have ruined the float model.

    `float_ports` is the same quantised model with float ports, if it was given integer ones.
    """
    if not (damage := _damage(figures, judge)):
        return None
    if float_ports and not _damage(judge.measure(float_ports), judge):
        return (
            f"int8 ports ruin this model: {damage}. A port has one scale, so bring its features to "
            'like sizes before they reach the model, or keep the ports "float32"'
        )
    remedy = _mismatch(calibration, judge.samples) or _better_mode(model, mode, judge)
    bound = "a bound on the error (max_error, --max-error) keeps the worst layers wider"
    return f"quantising ruins this model: {damage}. {remedy}; {bound}"


def _damage(figures: Figures, judge: Evaluation) -> str | None:
    before, after = judge.float_accuracy, figures.accuracy
    least = max(_RUINOUS_LOSS, _FEWEST_MISTAKES / len(judge.samples))
    if before is not None and after is not None and before - after >= least:
        return f"its accuracy falls from {before:.1%} to {after:.1%}"
    if figures.score_error > _RUINOUS_ERROR:
        return f"its error is {figures.score_error:.0%}"
    return None


def _mismatch(calibration: Sequence[Arrays], evaluation: Sequence[Arrays]) -> str | None:
    for name, array in calibration[0].items() if calibration else ():
        if array.dtype.kind == "f":
            ours, theirs = (
                max(float(np.nanmax(np.abs(x[name]), initial=0)) for x in samples)
                for samples in (calibration, evaluation)
            )
            if max(ours, theirs) > _OTHER_SCALE * min(ours, theirs):
                return (
                    f"The input {name!r} reaches {ours:.3g} in calibration and {theirs:.3g} in "
                    "evaluation, so prepare both alike"
                )
    return None


def _better_mode(model: Model, mode: tuple[str, int], judge: Evaluation) -> str:
    for name, bits in _MODES[max(_MODES.index(mode) + 1, len(_MODES) - 2) :]:
        variants = CompressedModel(model, bits=bits, dynamic=name == "dynamic")
        if variants.layers and not _damage(figures := judge.measure(variants.model({})), judge):
            return (
                f'The mode "{name}" in {bits} bits (--mode {name}) works, with an error of '
                f"{figures.score_error:.1%}"
            )
    return "No other mode does better"
