"""Whole models give onnxruntime's results on the GPU targets."""

import itertools
import runpy

import numpy as np
import onnx
import pytest

import mlfc
from mlfc.codegen.gpu.nvrtc import compile_cuda
from tests.models import Net, assert_same, convolved, i64, normal, reference, run
from tests.node_suite.cases import FAULTY, PASS, REFUSED, case_names, run_case
from tests.relay_ir.passes.test_sparse import layer
from tests.sampling import FULL, SEED, sample

pytestmark = pytest.mark.slow
f32 = np.float32


def assert_compiles_for_sm_90(library):
    for name, source in library.module.files.items():
        if name.endswith(".cu"):
            cubin, ptx = compile_cuda(source.decode(), "sm_90")
            assert cubin.startswith(b"\x7fELF") and b".target sm_90" in ptx


def test_the_stress_cases(shared, target):
    cases = runpy.run_path(shared / "cases" / "stress_cases.py")["CASES"]
    failures = {}
    for number, (name, make) in enumerate(cases.items()):
        model, feeds = make()
        try:
            library = mlfc.build(model, target=target, executor=("aot", "graph")[number % 2])
            assert_same(mlfc.load(library).run(feeds), reference(model, feeds), 1e-5)
            assert_compiles_for_sm_90(library)
        except Exception as error:
            failures[name] = error
    assert cases
    assert failures == {}


@pytest.mark.parametrize("dtype", ["f32", "int8"])
@pytest.mark.parametrize("name", sample(["ad", "kws", "resnet8", "vww"], 1, SEED))
def test_the_tiny_models(shared, target, name, dtype):
    model = onnx.load(shared / "tiny" / f"{name}_{dtype}.onnx")
    peers = np.load(shared / "tiny" / f"{name}_{dtype}.npz")
    library = mlfc.build(model, target=target)
    loaded, count = mlfc.load(library), 16 if FULL else 4
    feeds = [{loaded.inputs[0].name: x[None]} for x in peers["input"][:count]]
    output, expected = loaded.outputs[0].name, peers["onnxruntime"][:count]
    actual = np.concatenate([loaded.run(x)[output] for x in feeds])
    if dtype == "f32":
        assert_same({output: actual}, {output: expected})
    else:
        # Correct engines differ in rounding, so the CPU's result, which is exact, is the oracle.
        assert_same({output: actual[:1]}, run(model, feeds[0]))
        assert np.abs(actual.astype(int) - expected).mean() < 1
    assert_compiles_for_sm_90(library)
    # Many OpenCL devices have no float64.
    assert not any(
        b"double" in x for name, x in library.module.files.items() if name.endswith(".cl")
    )


@pytest.mark.parametrize("name", sample(case_names(), 16))
def test_a_node_case(stream_target, name):
    outcome = run_case(name, stream_target)
    if outcome.status == REFUSED:
        assert run_case(name, "llvm").status == REFUSED, outcome.detail
    else:
        assert outcome.status in (PASS, FAULTY), outcome.detail


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_weight_that_is_not_finite_spares_the_results_that_meet_it_in_the_padding(target, value):
    net, x, weights = Net(), normal(1, 8, 9, 9), normal(16, 8, 3, 3)
    weights[3, 5, 0, 0] = value
    y = net.Conv(net.input(x), weights, pads=[1] * 4)
    actual = run(net.model(), net.feeds, target=target)[y]
    assert np.isfinite(actual[0, 3, 0]).all()
    np.testing.assert_allclose(actual, convolved(x, weights), atol=1e-4)


def test_a_pruned_matrix_passes_on_a_nan(target):
    net = layer(19, (16, 16), 0.1)
    net.feeds["x0"][4, 7] = np.nan
    (y,) = net.check(target=target).values()
    assert np.isnan(y[4]).all() and np.isnan(y).sum() == y.shape[1]


def sentence_encoder(width=32, heads=4, words=50):
    """MiniLM's parts in one narrow layer, with the arithmetic on shapes that exporters write."""
    net, layers = Net(), itertools.count()
    ids, mask = (net.input(i64([0]), name, ["batch", "length"]) for name in ("ids", "mask"))

    def dense(x, inputs=width, outputs=width):
        seed = next(layers)
        weights = normal(inputs, outputs, seed=seed) / inputs**0.5
        return net.Add(net.MatMul(x, weights), normal(outputs, seed=seed))

    def norm(x):
        return net.LayerNormalization(x, normal(width), normal(width, seed=1))

    def in_heads(x, *order):
        shape = net.Concat(net.Shape(ids), i64(heads, width // heads), axis=0)
        return net.Transpose(net.Reshape(dense(x), shape), perm=order)

    places = net.Slice(np.arange(64)[None], i64(0), net.Shape(ids, start=1), i64(1))
    x = norm(net.Add(net.Gather(normal(words, width), ids), net.Gather(normal(64, width), places)))
    hidden = net.Sub(f32(1), net.Cast(net.Unsqueeze(mask, i64(1, 2)), to=onnx.TensorProto.FLOAT))
    scores = net.Div(net.MatMul(in_heads(x, 0, 2, 1, 3), in_heads(x, 0, 2, 3, 1)), f32(8**0.5))
    weights = net.Softmax(net.Add(scores, net.Mul(hidden, np.finfo(f32).min)))
    mixed = net.Transpose(net.MatMul(weights, in_heads(x, 0, 2, 1, 3)), perm=[0, 2, 1, 3])
    x = norm(net.Add(x, dense(net.Reshape(mixed, i64(0, 0, width)))))
    wide = dense(x, width, 4 * width)
    gelu = net.Mul(wide, net.Add(net.Erf(net.Div(wide, f32(2**0.5))), f32(1)))
    x = norm(net.Add(x, dense(net.Mul(gelu, f32(0.5)), 4 * width)))
    return net.model(x, net.ReduceMean(x, axes=[1]))


def test_a_sentence_encoder_of_open_sizes(target):
    model, random = sentence_encoder(), np.random.default_rng(0)
    library = mlfc.build(model, target=target, dims={"batch": range(1, 4), "length": range(1, 65)})
    loaded = mlfc.load(library)
    # Short runs follow long ones, whose values still lie in the workspace.
    for shape in [(3, 64), (1, 1), (2, 37), (3, 5), (1, 33)]:
        lengths = random.integers(1, shape[1], (shape[0], 1), endpoint=True)
        feeds = {
            "ids": random.integers(0, 50, shape),
            "mask": np.int64(np.r_[: shape[1]] < lengths),
        }
        assert_same(loaded.run(feeds), reference(model, feeds))
        with pytest.raises(mlfc.InputError, match="an index is outside -50 to 49"):
            loaded.run({**feeds, "ids": feeds["ids"] + 50})
    assert_compiles_for_sm_90(library)


def detector(classes=3):
    """A box and its scores at each cell of an image of any size, and those that NMS keeps."""
    net = Net()
    x = net.input(normal(1, 3, 8, 8), "image", [1, 3, "height", "width"])
    for inputs, outputs in [(3, 8), (8, 16)]:
        weights = normal(outputs, inputs, 3, 3) / (3 * inputs**0.5)
        x = net.Relu(net.Conv(x, weights, normal(outputs) / 4, pads=[1] * 4, strides=[2, 2]))
    cells = net.Reshape(net.Conv(x, normal(4 + classes, 16, 1, 1) / 2), i64(1, 4 + classes, -1))
    boxes, scores = net.Split(net.Sigmoid(cells), i64(4, classes), axis=1, outputs=2)
    boxes, least = net.Transpose(boxes, perm=[0, 2, 1]), net.input(f32([0]), "least")
    kept = net.NonMaxSuppression(boxes, scores, i64(12), f32([0.4]), least, center_point_box=1)
    found = net.GatherND(boxes, net.Gather(kept, i64(0, 2), axis=1))
    return net.model(found, net.GatherND(scores, kept), net.Gather(kept, np.int64(1), axis=1))


def test_a_detector_gives_as_many_boxes_as_it_finds(target):
    model, counts = detector(), set()
    library = mlfc.build(model, target=target, dims={"height": range(8, 49), "width": range(8, 41)})
    loaded = mlfc.load(library)
    for height, width, least in [(48, 40, 0), (8, 8, 0), (29, 35, 0.6), (48, 40, 1), (17, 40, 0.5)]:
        feeds = {"image": normal(1, 3, height, width), "least": f32([least])}
        outputs = loaded.run(feeds)
        assert_same(outputs, reference(model, feeds))
        counts.add(len(next(iter(outputs.values()))))
    assert 0 in counts and len(counts) > 3
    assert_compiles_for_sm_90(library)
