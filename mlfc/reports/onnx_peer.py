"""Runs a build of an ONNX model beside onnxruntime."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import zip_longest

import numpy as np

from mlfc.frontend.common.state_pairs import state_pairs
from mlfc.frontend.onnx.reader import ModelFile
from mlfc.frontend.onnx.reference import (
    Model,
    is_quantized,
    reference_runner,
    self_contained,
    with_outputs,
)
from mlfc.frontend.onnx.structure import names_read, output_names
from mlfc.mlf import TensorInfo
from mlfc.reports.comparison import (
    Culprit,
    Difference,
    Outcome,
    Verification,
    compare,
    first_wrong,
)
from mlfc.support.arrays import Arrays

_RUNS_WITH_STATE = 4


def beside_onnxruntime(file: ModelFile, job: Verification) -> Iterator[Outcome]:
    """How each run compares. onnxruntime is passed the state by hand."""
    model = self_contained(file)
    del file  # It holds a copy of the weights.
    built = job.load(model)
    states, ports = built.module.states, built.module.outputs
    names = {x.tensor.name for x in states} & {x.name for x in model.graph.input}
    pairs = state_pairs(job.options["state"] or {}, names, output_names(model.graph))
    held = {x.tensor.name: _first(x.tensor) for x in states if x.tensor.name in pairs}
    frames = job.frames(built.module.inputs, _RUNS_WITH_STATE if pairs else 1)
    _keep_every_token(model)
    reference, quantized = reference_runner(model), _rounds_activations(model)
    for frame, actual in zip(frames, built.stream(frames), strict=True):
        expected = reference(frame | job.constants | held)
        differences = compare(actual, expected, job.tolerance, quantized=quantized)
        yield Outcome(
            differences, partial(_culprit, model, job, frame, held), ports, actual, expected
        )
        held = {name: expected[output] for name, output in pairs.items()}


def _keep_every_token(model: Model) -> None:
    """A windowed cache cannot start empty, as a state does. The window alone decides the result."""
    for attribute in (x for node in model.graph.node for x in node.attribute):
        if attribute.name == "sliding_window_cache":
            attribute.i = 0


def _rounds_activations(model: Model) -> bool:
    attributes = ((x.name, x.i) for node in model.graph.node for x in node.attribute)
    return is_quantized(model) or ("accuracy_level", 4) in attributes


def _first(state: TensorInfo) -> np.ndarray:
    shape = [0 if name else size for size, name in zip_longest(state.shape, state.dims)]
    return np.zeros(shape, state.dtype)


def _culprit(model: Model, job: Verification, frame: Arrays, held: Arrays) -> Culprit | None:
    # A probe lacks the outputs that give the state, so it is passed what onnxruntime was.
    feeds, nodes = frame | held, model.graph.node
    changes = {"shapes": {x: np.shape(feeds[x]) for x in feeds}, "dims": None} if held else {}
    inputs = feeds | job.constants
    places = _varying_tensors(model, inputs)
    expected = reference_runner(with_outputs(model, places))(inputs) if places else {}
    places = {name: at for name, at in places.items() if isinstance(expected[name], np.ndarray)}
    # A tensor of the caller's strings cannot be an output.
    places = {name: at for name, at in places.items() if expected[name].dtype != object}

    def differences(names: Collection[str]) -> list[Difference]:
        probe = job.load(
            with_outputs(model, names), max_ram=None, pools=None, state=None, **changes
        )
        quantized = _rounds_activations(model)
        (actual,) = probe.stream([feeds])
        return compare(actual, expected, job.tolerance, quantized=quantized)

    if not (found := first_wrong(places, [*map(names_read, nodes)], differences)):
        return None
    node = nodes[places[found.tensor]]
    return Culprit(f"the {node.op_type} node {node.name!r}", found)


def _varying_tensors(model: Model, inputs: Mapping[str, object]) -> dict[str, int]:
    """The tensors that depend on the inputs, each with the position of its node."""
    places: dict[str, int] = {}
    for at, node in enumerate(model.graph.node):
        if any(name in places or name in inputs for name in names_read(node)):
            places.update(dict.fromkeys(filter(None, node.output), at))
    return places
