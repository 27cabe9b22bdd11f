"""Makes a quantised model from a float one, and measures what it loses."""

import logging
import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Real
from pathlib import Path
from typing import NoReturn

from numpy.typing import ArrayLike

from mlfc.errors import OptionError, UnsupportedError
from mlfc.frontend import read_model
from mlfc.frontend.onnx.quantizer.layers import dense_layers
from mlfc.frontend.onnx.quantizer.mixed import MixedModel
from mlfc.frontend.onnx.quantizer.ports import IntegerPorts
from mlfc.frontend.onnx.quantizer.simplify import simplified, standardized
from mlfc.frontend.onnx.quantizer.static import rounded_tensors, unrounded_nodes
from mlfc.frontend.onnx.quantizer.variants import FLOAT, Precision, Variants
from mlfc.frontend.onnx.quantizer.weights import CompressedModel
from mlfc.frontend.onnx.reader import ModelSource
from mlfc.frontend.onnx.reference import Model, is_quantized, self_contained
from mlfc.frontend.tflite.model import LiteFile
from mlfc.quantize.calibration import Calibration
from mlfc.quantize.evaluation import Evaluation
from mlfc.quantize.layers import check_layers, convolutions, matching, operators_of
from mlfc.quantize.ruin import ruin
from mlfc.quantize.samples import Data, Samples, held_out, labels_of, samples_in, warn_of_overlap
from mlfc.quantize.search import Search
from mlfc.support.files import refuse_overwriting, replacing, writing

log = logging.getLogger("mlfc")


@dataclass(frozen=True)
class Quantized:
    """What `mlfc.quantize` returns. docs/quantizing.md describes its figures."""

    model: bytes = field(repr=False)
    """The ONNX file's content, which `mlfc.build` takes."""
    float_bytes: int
    samples: int = 0
    """How many runs were measured."""
    output_errors: Mapping[str, float] = field(default_factory=dict)
    accuracy: float | None = None
    float_accuracy: float | None = None
    agreement: float | None = None
    """How often a classifier chooses as the float one does."""
    widened: Mapping[str, Precision] = field(default_factory=dict)
    """The layers that `max_error` keeps wider."""
    ruin: str | None = None
    """Why the model is of no use, and what to do instead. `export` then refuses it."""
    _gains: Callable[[], Mapping[str, float]] = field(default=dict, repr=False, compare=False)
    _sources: frozenset[Path] = field(default=frozenset(), repr=False, compare=False)
    """The files of the float model."""

    @cached_property
    def layer_errors(self) -> Mapping[str, float]:
        """By node, the worst first: what leaving it in float would gain. Measured on first use."""
        return self._gains()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the ONNX file."""
        refuse_overwriting(path, self._sources)
        if self.ruin:
            raise UnsupportedError(self.ruin)
        with writing(path), replacing(path) as file:
            file.write(self.model)


def quantize(
    model: ModelSource,
    *,
    calibration: Samples | None = None,
    evaluation: Samples | None = None,
    labels: ArrayLike | None = None,
    max_error: float | None = None,
    mode: str = "static",
    bits: int = 8,
    io: str = "float32",
    skip_conv_layers: Collection[int] = (),
    skip_dense_layers: bool = False,
    skip_nodes: Collection[str] = (),
) -> Quantized:
    """Quantise a float model. docs/quantizing.md describes the arguments."""
    _check_options(mode, bits, io, max_error)
    if mode != "static":
        calibration, evaluation = None, calibration if evaluation is None else evaluation
    _check_samples(mode, calibration, evaluation, are_needed=labels is not None or bool(max_error))

    simple, sources = _read(model)
    float_bytes, operators = simple.ByteSize(), operators_of(simple)
    simple = standardized(simple, plain_ports=io == "int8")
    data = Data(
        samples_in(simple, calibration, "calibration"),
        samples_in(simple, evaluation, "evaluation"),
        labels,
    )
    simple = simplified(simple, next(iter(data.calibration or data.evaluation), None))
    skipped = {*convolutions(operators, skip_conv_layers), *matching(simple, operators, skip_nodes)}
    skipped.update(dense_layers(simple) if skip_dense_layers else ())

    variants: Variants
    if mode == "static":
        variants, ports, data = _calibrated(simple, data, skipped, io)
    else:
        variants, ports = CompressedModel(simple, bits=bits, dynamic=mode == "dynamic"), None
    check_layers(simple, variants, skipped)
    if not data.evaluation:
        log.warning("the model's error has not been measured; give evaluation samples")
        result = variants.model(dict.fromkeys(skipped, FLOAT))
        return Quantized(result.SerializeToString(), float_bytes, _sources=sources)

    judge = Evaluation(simple, data.evaluation, data.labels)
    if evaluation is None:
        judge.check_saturation()
    search = Search(variants, frozenset(skipped), ports, judge, float_bytes)
    widened = search.within(max_error) if max_error else {}
    precisions = {name: x.name for name, x in widened.items()}
    figures = search.measure(precisions)
    return Quantized(
        search.model(precisions).SerializeToString(),
        float_bytes,
        samples=len(data.evaluation),
        output_errors=figures.errors,
        accuracy=figures.accuracy,
        float_accuracy=judge.float_accuracy,
        agreement=figures.agreement,
        widened=widened,
        ruin=None if max_error else ruin(simple, (mode, bits), search, figures, data),
        _gains=partial(search.gains, precisions),
        _sources=sources,
    )


def _calibrated(
    model: Model, data: Data, skipped: Collection[str], io: str
) -> tuple[MixedModel, IntegerPorts | None, Data]:
    """The static variants, their ports, and the data with some held out if need be."""
    unrounded = unrounded_nodes(model, skipped)
    seen = Calibration(model, rounded_tensors(model, unrounded), data.calibration)
    held = [] if data.evaluation else held_out(list(seen.samples))
    used = sorted(seen.samples.keys() - held) or held
    labels = labels_of(data.labels, held, len(data.calibration)) if held else data.labels
    result = Data(seen.numbered(used), data.evaluation or seen.numbered(held), labels)
    if data.evaluation or used == held:
        warn_of_overlap(result)
    ranges = seen.ranges(used)
    variants = MixedModel(model, ranges, seen.sizes, unrounded)
    return variants, IntegerPorts(variants.model({}), ranges) if io == "int8" else None, result


def _check_options(mode: str, bits: int, io: str, max_error: float | None) -> None:
    allowed = [
        ("mode", mode, ("static", "dynamic", "weights")),
        ("bits", bits, (8, 4)),
        ("io", io, ("float32", "int8")),
    ]
    for name, value, values in allowed:
        if value not in values:
            raise OptionError(f"{name} cannot be {value!r}; give {' or '.join(map(repr, values))}")
    if max_error is not None and not (isinstance(max_error, Real) and 0 < max_error < math.inf):
        raise OptionError(f"the error cannot be held to {max_error!r}; give a share, such as 0.02")
    if max_error and max_error >= 1:
        log.warning("a bound of %g allows an error of %g%%", max_error, 100 * max_error)
    if mode == "static" and bits != 8:
        raise OptionError('static quantisation has 8 bits; for 4 choose the mode "weights"')
    if mode != "static" and io == "int8":
        raise OptionError(f'the mode "{mode}" computes in floats; for int8 ports choose "static"')


def _check_samples(
    mode: str, calibration: Samples | None, evaluation: Samples | None, *, are_needed: bool
) -> None:
    if mode == "static" and calibration is None:
        raise OptionError(
            "static quantisation needs calibration samples; give them, or choose the mode "
            '"dynamic" or "weights"'
        )
    if are_needed and calibration is None and evaluation is None:
        raise OptionError("labels and a bound on the error need evaluation samples; give those")


def _read(source: ModelSource) -> tuple[Model, frozenset[Path]]:
    if isinstance(file := read_model(source), LiteFile):
        _refuse_tflite(file)
    model = self_contained(file)
    if is_quantized(model):
        raise UnsupportedError("the model is quantised already; compile it as it is")
    return model, file.sources


def _refuse_tflite(file: LiteFile) -> NoReturn:
    if any(x.quantization for operator in file.graphs[0].operators for x in operator.outputs):
        raise UnsupportedError("the TFLite model is quantised already; compile it as it is")
    raise UnsupportedError(
        "mlfc quantises ONNX models, and this one is TFLite; convert its source again with a "
        "representative_dataset for TFLite's converter, or export that source to ONNX"
    )
