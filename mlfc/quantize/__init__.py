"""Makes a quantised model from a float one, and measures what it loses."""

import logging
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Real
from pathlib import Path
from typing import NoReturn

from numpy.typing import ArrayLike

from mlfc.errors import InputError, OptionError, UnsupportedError
from mlfc.frontend import read_model
from mlfc.frontend.onnx.quantizer.mixed import MixedModel
from mlfc.frontend.onnx.quantizer.ports import IntegerPorts
from mlfc.frontend.onnx.quantizer.simplify import simplified, standardized
from mlfc.frontend.onnx.quantizer.static import dense_layers, rounded_tensors, unrounded_nodes
from mlfc.frontend.onnx.quantizer.variants import FLOAT, Precision, Variants
from mlfc.frontend.onnx.quantizer.weights import CompressedModel
from mlfc.frontend.onnx.reader import ModelSource
from mlfc.frontend.onnx.reference import Model, is_quantized, self_contained
from mlfc.frontend.tflite.model import LiteFile
from mlfc.quantize.calibration import Calibration
from mlfc.quantize.evaluation import Evaluation
from mlfc.quantize.ruin import ruin
from mlfc.quantize.samples import Samples, held_out, labels_of, samples_in, warn_of_overlap
from mlfc.quantize.search import Search
from mlfc.support.files import refuse_overwriting, replacing, writing
from mlfc.support.wording import first_few

log = logging.getLogger("mlfc")

_NAMES_SHOWN = 5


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
    if mode == "static" and calibration is None:
        raise OptionError(
            "static quantisation needs calibration samples; give them, or choose the mode "
            '"dynamic" or "weights"'
        )
    if mode != "static" and evaluation is None:
        calibration, evaluation = None, calibration
    if calibration is None and evaluation is None and (labels is not None or max_error):
        raise OptionError("labels and a bound on the error need evaluation samples; give those")

    original, sources = _read(model)
    float_bytes, skipped = original.ByteSize(), _convolutions(original, skip_conv_layers)
    simple = standardized(original, plain_ports=io == "int8")
    del original
    known = [] if calibration is None else samples_in(simple, calibration, "calibration")
    unseen = [] if evaluation is None else samples_in(simple, evaluation, "evaluation")
    simple = simplified(simple, next(iter(known + unseen), None))
    skipped += dense_layers(simple) if skip_dense_layers else []
    skipped += _matching(simple, [skip_nodes] if isinstance(skip_nodes, str) else skip_nodes)

    variants: Variants
    ports = None
    if mode == "static":
        unrounded = unrounded_nodes(simple, skipped)
        seen = Calibration(simple, rounded_tensors(simple, unrounded), known)
        numbers = list(seen.samples)
        if evaluation is None:
            held = held_out(numbers)
            unseen = [seen.samples[number] for number in held]
            labels = None if labels is None else labels_of(labels, held, len(known))
            numbers = sorted({*numbers} - {*held}) or numbers
        known, ranges = [seen.samples[number] for number in numbers], seen.ranges(numbers)
        variants = MixedModel(simple, ranges, seen.sizes, unrounded)
        ports = IntegerPorts(variants.model({}), ranges) if io == "int8" else None
    else:
        known, variants = [], CompressedModel(simple, bits=bits, dynamic=mode == "dynamic")
    _check_layers(simple, variants, skipped)
    floats = dict.fromkeys(skipped, FLOAT)
    if not unseen:
        log.warning("the model's error has not been measured; give evaluation samples")
        return Quantized(variants.model(floats).SerializeToString(), float_bytes, _sources=sources)

    judge = Evaluation(simple, unseen, labels)
    if evaluation is None:
        _check_saturation(judge)
    if evaluation is not None or len(known) == 1:
        warn_of_overlap(known, unseen)
    search = Search(variants, frozenset(skipped), ports, judge, float_bytes)
    widened = search.within(max_error) if max_error else {}
    precisions = {name: x.name for name, x in widened.items()}
    result, figures = variants.model(precisions | floats), search.measure(precisions)
    plain = result if ports else None
    if cause := None if max_error else ruin(simple, (mode, bits), figures, judge, known, plain):
        log.warning("the quantised model is not fit for use, with an error of %.2g", figures.worst)
    return Quantized(
        (ports.attached(result) if ports else result).SerializeToString(),
        float_bytes,
        samples=len(unseen),
        output_errors=figures.errors,
        accuracy=figures.accuracy,
        float_accuracy=judge.float_accuracy,
        agreement=figures.agreement,
        widened=widened,
        ruin=cause,
        _gains=partial(search.gains, precisions),
        _sources=sources,
    )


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
    if mode == "static" and bits != 8:
        raise OptionError('static quantisation has 8 bits; for 4 choose the mode "weights"')
    if mode != "static" and io == "int8":
        raise OptionError(f'the mode "{mode}" computes in floats; for int8 ports choose "static"')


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


def _convolutions(model: Model, numbers: Iterable[int]) -> list[str]:
    names = dict(enumerate(x.name for x in model.graph.node if x.op_type == "Conv"))
    try:
        return [names[number] for number in numbers]
    except (KeyError, TypeError):
        raise OptionError(
            f"cannot skip the convolutions {numbers!r}: the model has {len(names)}; give a list of "
            "their numbers, counted from 0"
        ) from None


def _matching(model: Model, patterns: Iterable[str]) -> Iterator[str]:
    for text in patterns:
        nodes = model.graph.node
        found = [x.name for x in nodes if text == x.op_type or f"{x.name}/".startswith(f"{text}/")]
        if not found:
            raise OptionError(f"no node to skip matches {text!r}; give a name or an operator")
        yield from found


def _check_layers(model: Model, variants: Variants, skipped: Collection[str]) -> None:
    if not variants.layers:
        operators = list(dict.fromkeys(x.op_type for x in model.graph.node))
        raise UnsupportedError(
            "the model has nothing to quantise: no convolution, dense or recurrent layer is among "
            f"its operators ({first_few(operators, _NAMES_SHOWN)}); compile it as it is"
        )
    if not variants.layers.keys() - {*skipped}:
        raise UnsupportedError("the model has nothing to quantise but what is skipped; skip less")


def _check_saturation(judge: Evaluation) -> None:
    if judge.is_saturated():
        raise InputError(
            "the calibration samples cannot be typical, since the float model's softmax gives "
            "exactly 0 or 1 for most, as it does for inputs that are not normalised; scale them as "
            "in training, or if they are right give evaluation samples too"
        )
