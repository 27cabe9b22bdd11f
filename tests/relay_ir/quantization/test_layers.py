"""Recurrent layers and norms between conversions run in integers, close to onnxruntime's floats."""

import numpy as np
import onnx
import pytest

import mlfc
from mlfc.testing import enabled_devices
from mlfc.tir.visit import walk
from tests.models import Net, i64, kernels_of, normal, reference, run
from tests.relay_ir.quantization.checks import TARGETS, integers
from tests.sampling import seeds

f32, i8, u8, i16 = np.float32, np.int8, np.uint8, np.int16
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


class Quantized(Net):
    def __init__(self, dtype):
        super().__init__(21)
        self.dtype = dtype

    def _grid(self, reach):
        limits = np.iinfo(self.dtype)
        return f32(2 * reach / (limits.max - limits.min)), self.dtype(
            {i8: -3, u8: 128, i16: 0}[self.dtype]
        )

    def real(self, values, reach, declared=None):
        return self.DequantizeLinear(self.input(values, None, declared), *self._grid(reach))

    def noise(self, *shape, reach=2, declared=None):
        return self.real(integers(*shape, dtype=self.dtype, seed=len(self.feeds)), reach, declared)

    def q(self, x, reach=1):
        return self.QuantizeLinear(x, *self._grid(reach))

    def matrix(self, ways, rows, depth, seed, by_row=True):
        scales = f32(np.linspace(0.5, 1, rows if by_row else 1).squeeze() / 74 / np.sqrt(depth))
        values = integers(ways, rows, depth, seed=seed)
        return self.DequantizeLinear(values, scales, np.zeros_like(scales, i8), axis=1)


def has_floats(model, **binding):
    stages = (x for call in kernels_of(model, **binding).calls for x in call.kernel.stages)
    return any(x.dtype.is_float for stage in stages for x in walk(*stage.exprs))


def distance(model, feeds, targets=("llvm",), **binding):
    """The most steps from onnxruntime. All targets must agree, and none may compute a float."""
    assert not has_floats(model, **binding)
    first, *others = (run(model, feeds, target=x, **binding) for x in targets)
    for other in others:
        np.testing.assert_equal(other, first)
    return max(np.abs(first[x].astype(int) - y).max() for x, y in reference(model, feeds).items())


def recurrent(op, dtype, seed, steps, declared=None, **attributes):
    rng, net = np.random.default_rng(seed), Quantized(dtype)
    batch, depth, size = (int(rng.choice(x)) for x in ([1, 2], [1, 9, 32], [3, 16, 45]))
    direction = ["forward", "reverse", "bidirectional"][seed % 3]
    ways, rows = 1 + (direction == "bidirectional"), GATES[op] * size
    x = net.noise(steps, batch, depth, declared=declared and (declared, batch, depth))
    w, r = (net.matrix(ways, rows, n, seed + n, seed % 4 < 3) for n in (depth, size))
    inputs = [x, w, r, normal(ways, 2 * rows, seed=seed) / 2]
    if seed % 2:
        inputs.append(net.input(np.int32(rng.integers(steps // 2, steps + 1, batch))))
        inputs += [net.noise(ways, batch, size, reach=1.5) for _ in range(1 + (op == "LSTM"))]
        inputs += [normal(ways, 3 * size) / 4] * (op == "LSTM")
        attributes |= {"clip": 3.0} if seed % 4 == 3 else {}
    count = 2 + (op == "LSTM")
    results = net.node(
        op, *inputs, outputs=count, hidden_size=size, direction=direction, **attributes
    )
    return net, results


CELLS = [
    ("LSTM", {}),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1}),
    ("LSTM", {"input_forget": 1}),
    ("RNN", {}),
]


@pytest.mark.parametrize("seed", seeds(2, 12))
@pytest.mark.parametrize("number", range(len(CELLS)))
def test_a_thousand_steps_stay_close(number, seed, caplog):
    (op, attributes), dtype = CELLS[number], [i16, i8, i16, u8][(number + seed) % 4]
    net, results = recurrent(op, dtype, seed + 2 * number, 1000, **attributes)
    model = net.model(*(net.q(x, reach) for x, reach in zip(results, (1, 1, 4), strict=False)))
    # A step of int16 is 2**-15 here, so that is 2**-12.
    assert distance(model, net.feeds) <= (8 if dtype == i16 else 1)
    assert not caplog.messages


@pytest.mark.uses_gpu
def test_every_target_gives_the_same_bits():
    net, (y, _) = recurrent("GRU", i16, 1, 7, "time")
    y = net.DequantizeLinear(net.q(y), f32(2**-15), i16(0))
    model = net.model(net.q(net.LayerNormalization(y, f32([1.5])), 4))
    distance(model, net.feeds, {*TARGETS, *enabled_devices()}, dims={"time": range(1, 12)})


def test_an_open_batch_runs_in_integers(caplog):
    net = Quantized(i8)
    x = net.noise(6, 3, 9, declared=(6, "batch", 9))
    y = net.q(net.GRU(x, net.matrix(1, 48, 9, 0), net.matrix(1, 48, 16, 1), hidden_size=16))
    ours = run(net.model(), net.feeds, dims={"batch": range(1, 6)})[y]
    assert np.abs(ours.astype(int) - reference(net.model(), net.feeds)[y]).max() <= 1
    assert not caplog.messages


def test_a_float_result_keeps_the_layer_in_float(caplog):
    net, (y, _, memory) = recurrent("LSTM", i8, 0, 5, name="cell")
    model = net.model(net.q(y), memory)
    np.testing.assert_allclose(
        run(model, net.feeds)[memory], reference(model, net.feeds)[memory], 0, 1e-6
    )
    assert caplog.messages == ["these nodes stay in float: LSTM 'cell'"]


def test_other_activations_stay_in_float(caplog):
    net, (y, _) = recurrent("GRU", i8, 0, 5, name="cell", activations=["HardSigmoid", "Tanh"])
    model = net.model(y := net.q(y))
    assert np.abs(run(model, net.feeds)[y].astype(int) - reference(model, net.feeds)[y]).max() <= 1
    assert caplog.messages == ["these nodes stay in float: GRU 'cell'"]


def _spelled_out(net, x, scale, bias, axes=(-1, -1)):
    x = net.Sub(x, net.ReduceMean(x, i64(axes[0])))
    variance = net.ReduceMean(net.Pow(x, f32(2)), i64(axes[1]))
    return net.Add(net.Mul(net.Div(x, net.Sqrt(net.Add(variance, f32(1e-5)))), scale), bias)


NORMS = {
    "operator": lambda net, *inputs: net.LayerNormalization(*inputs),
    "two axes": lambda net, *inputs: net.LayerNormalization(*inputs, axis=1, epsilon=0.5),
    "spelled out": _spelled_out,
    "instance": lambda net, x, *_: net.InstanceNormalization(x, normal(3), normal(3)),
}


@pytest.mark.parametrize("seed", seeds(2, 12))
@pytest.mark.parametrize("number", range(len(NORMS)))
def test_a_norm_is_within_a_step(number, seed, caplog):
    dtype, size = [i8, i16, u8][(seed + number) % 3], [64, 4099, 2, 768][(seed // 3 + number) % 4]
    net, values = Quantized(dtype), integers(2, 3, size, dtype=dtype, seed=seed)
    # Rows with no spread, with the least, and with the most.
    values[0, :2], values[0, 2] = 0, np.resize([np.iinfo(dtype).min, np.iinfo(dtype).max], size)
    values[0, 1, 0] = 1
    y = [*NORMS.values()][number](net, net.real(values, 5), normal(size), normal(size, seed=1))
    assert distance(net.model(net.q(y, 6)), net.feeds) <= 1
    assert not caplog.messages


def test_a_mean_over_another_axis_is_no_layer_norm(caplog):
    net = Quantized(i8)
    y = net.q(_spelled_out(net, net.noise(8, 8), normal(8), normal(8), axes=(0, 1)), 4)
    ours, theirs = (function(net.model(), net.feeds)[y] for function in (run, reference))
    assert np.abs(ours.astype(int) - theirs).max() <= 1
    assert "stay in float" in caplog.text


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_what_quantize_writes_runs_in_integers(op, caplog):
    net, rows, data = Net(), GATES[op] * 48, normal(16, 12, 1, 40)
    weights = normal(1, rows, 40) / 6, normal(1, rows, 48) / 7, normal(1, 2 * rows) / 2
    y = net.Squeeze(net.node(op, net.input(data[0]), *weights, hidden_size=48), i64(1))
    net.MatMul(net.LayerNormalization(y, normal(48), normal(48, seed=1)), normal(48, 5))
    result = mlfc.quantize(net.model(), calibration=data)
    assert max(result.output_errors.values()) < 0.05
    assert len(result.model) < 0.45 * result.float_bytes
    caplog.clear()
    library = mlfc.build(result.model)
    assert not caplog.messages
    (ours,) = mlfc.load(library).run(net.feeds).values()
    (theirs,) = reference(onnx.load_from_string(result.model), net.feeds).values()
    assert np.abs(ours - theirs).mean() < np.ptp(theirs) / 255
