"""Tells whether quantising has ruined a model, and finds what would not."""

import logging
from dataclasses import replace

import numpy as np

from mlfc.frontend.onnx.quantizer.weights import CompressedModel
from mlfc.frontend.onnx.reference import Model
from mlfc.quantize.evaluation import Evaluation, Figures
from mlfc.quantize.samples import Data
from mlfc.quantize.search import Search

log = logging.getLogger("mlfc")

_RUINOUS_ERROR = 1 / 3
_RUINOUS_LOSS = 0.1
_FEWEST_MISTAKES = 5
"""A loss of accuracy counts only if it is more than the luck of a few samples."""
_OTHER_SCALE = 4
_UNLIKE_SIZES = 32
_REMEDIES = (("dynamic", 8), ("weights", 8))
"""The modes and bits to try, from the less exact."""


def ruin(
    model: Model, mode: tuple[str, int], search: Search, figures: Figures, data: Data
) -> str | None:
    """The damage, its cause and the remedy, if that mode and bits have ruined the float model."""
    judge = search.evaluation
    if not (damage := _damage(figures, judge)):
        return None
    log.warning("the quantised model is not fit for use, with an error of %.2g", figures.worst)
    if search.ports and not _damage(replace(search, ports=None).measure({}), judge):
        return (
            f"int8 ports ruin this model: {damage}. A port has one scale, so bring its features to "
            'like sizes before they reach the model, or keep the ports "float32"'
        )
    causes = [_other_scale(data) or _better_mode(model, mode, judge), _unlike_features(data)]
    return (
        f"quantising ruins this model: {damage}. {''.join(causes)}A bound on the error (max_error, "
        "--max-error) keeps the worst layers wider"
    )


def _damage(figures: Figures, judge: Evaluation) -> str | None:
    before, after = judge.float_accuracy, figures.accuracy
    least = max(_RUINOUS_LOSS, _FEWEST_MISTAKES / len(judge.samples))
    if before is not None and after is not None and before - after >= least:
        return f"its accuracy falls from {before:.1%} to {after:.1%}"
    if figures.score_error > _RUINOUS_ERROR:
        return f"its error is {figures.score_error:.0%}"
    return None


def _other_scale(data: Data) -> str:
    for name, array in data.calibration[0].items() if data.calibration else ():
        if array.dtype.kind == "f":
            ours, theirs = (
                max(float(np.nanmax(np.abs(x[name]), initial=0)) for x in samples)
                for samples in (data.calibration, data.evaluation)
            )
            if max(ours, theirs) > _OTHER_SCALE * min(ours, theirs):
                return (
                    f"The input {name!r} reaches {ours:.3g} in calibration and {theirs:.3g} in "
                    "evaluation, so prepare both alike. "
                )
    return ""


def _unlike_features(data: Data) -> str:
    for name, array in data.evaluation[0].items():
        if array.dtype.kind == "f" and array.ndim == 2:
            sizes = [np.nan_to_num(abs(x[name])).max(0, initial=0) for x in data.evaluation]
            if len({x.shape for x in sizes}) > 1:
                continue
            most, usual = np.max(sizes, initial=0), np.median(np.max(sizes, axis=0))
            if most > _UNLIKE_SIZES * usual > 0:
                return (
                    f"Most features of {name!r} stay under {usual:.3g} while one reaches "
                    f"{most:.3g}, so scale them to like sizes, as a StandardScaler does. "
                )
    return ""


def _better_mode(model: Model, mode: tuple[str, int], judge: Evaluation) -> str:
    for name, bits in _REMEDIES[_REMEDIES.index(mode) + 1 :] if mode in _REMEDIES else _REMEDIES:
        variants = CompressedModel(model, bits=bits, dynamic=name == "dynamic")
        if variants.layers and not _damage(figures := judge.measure(variants.model({})), judge):
            return (
                f'The mode "{name}" in {bits} bits (--mode {name}) works, with an error of '
                f"{figures.score_error:.1%}. "
            )
    return ""
