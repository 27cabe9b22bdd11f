"""What every quantised network is held to."""

import numpy as np
import onnx

import mlfc
from mlfc.tir.visit import walk
from tests import models
from tests.models import kernels_of
from tests.relay_ir.quantization.reference import Reference
from tests.sampling import sample

TARGETS = ["llvm", "c", "c -mcpu=cortex-m4", "c -mcpu=cortex-m55"]


def kernels(model, rounding="onnx"):
    return kernels_of(model, rounding=rounding)


def assert_integer(graph):
    """Only a kernel that converts an input or an output has floats, and no sum is stored."""
    ports = {port.buffer for port in (*graph.inputs, *graph.outputs)}
    for call in graph.calls:
        assert all(x in ports or x.dtype.bits <= 16 for x in call.results), call.origins
        if not any(x in ports and x.dtype.is_float for x in (*call.args, *call.results)):
            exprs = walk(*(x for stage in call.kernel.stages for x in stage.exprs))
            assert not any(x.dtype.is_float for x in exprs), call.origins


def assert_exact(model, samples, target="llvm", rounding="onnx"):
    """Each output equals the reference's. Returns them, for each sample."""
    compiled = mlfc.load(mlfc.build(model, target=target, rounding=rounding, threads=1), threads=1)
    results = [compiled.run(feeds) for feeds in samples]
    for feeds, outputs in sample(list(zip(samples, results, strict=True)), 6):
        expected = Reference(model, rounding).run(feeds)
        for name, actual in outputs.items():
            np.testing.assert_array_equal(actual, expected[name], err_msg=name, strict=True)
    return results


def with_outputs(model, names):
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    del changed.graph.output[:]
    changed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return changed


def assert_layers_near_onnxruntime(model, feeds):
    """Given onnxruntime's inputs to a layer, the reference's result is within a step of its."""
    reference = Reference(model)
    layers = [name for name, x in reference.run(feeds).items() if x.dtype.itemsize <= 2]
    theirs = models.reference(with_outputs(model, layers), feeds)
    ours = reference.run(feeds, given=theirs)
    assert layers
    for name in layers:
        assert np.abs(ours[name].astype(int) - theirs[name]).max() <= 1, name


def integers(*shape, dtype=np.int8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(
        limits.min, limits.max, shape, dtype, True
    )
