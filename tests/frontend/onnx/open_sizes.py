"""Writes small models as text, and checks one build of each against onnxruntime in several runs."""

import numpy as np
from onnx import numpy_helper, parser

import mlfc
from tests.models import assert_same, i64, reference

_COMMON = {f"v{n}": i64(n) for n in range(5)} | {"last": i64(-1), "end": i64(2**63 - 1)}


def parsed(text, opset=18, **constants):
    """A model of the graph in `text`, in which `v1` is the vector [1], and `last` is [-1]."""
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> test {text}')
    weights = {k: v for k, v in _COMMON.items() if k in text} | constants
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    return model


def serves(model, runs, **options):
    """The loaded model, once it has given onnxruntime's values for each tuple of inputs."""
    loaded = mlfc.load(mlfc.build(model, threads=1, **options), threads=1)
    for arrays in runs:
        feeds = {x.name: np.asarray(y) for x, y in zip(model.graph.input, arrays, strict=True)}
        assert_same(loaded.run(feeds), reference(model, feeds))
    return loaded
