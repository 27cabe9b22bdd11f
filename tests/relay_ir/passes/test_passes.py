"""What each pass achieves. Every model here is also checked against onnxruntime."""

import numpy as np
import pytest

from mlfc.tir.expr import Op
from mlfc.tir.visit import walk
from tests.models import Net, i64, kernels_of, normal


def optimized(net, *outputs):
    net.check(*outputs)
    return kernels_of(net.model(*outputs))


def operators(graph):
    return [{origin.op for origin in call.origins} for call in graph.calls]


def primitives(stage):
    return sorted(x.name for x in walk(*stage.values) if isinstance(x, Op))


def conv(net, x, seed=0):
    return net.Conv(x, normal(16, 16, 3, 3, seed=seed) / 12, pads=[1] * 4)


def channels_last(net):
    return net.Transpose(net.input(normal(1, 6, 6, 16)), perm=[0, 3, 1, 2])


def test_constants_fold_and_dead_code_goes():
    net = Net()
    x = net.input(normal(5))
    net.Exp(x)
    net.Add(x, net.Tanh(net.MatMul(normal(3), normal(3, 5))))
    graph = optimized(net)
    assert operators(graph) == [{"Add"}]
    assert [array.shape for array in graph.constants.values()] == [(5,)]


def test_a_broadcast_constant_is_not_stored_at_full_size():
    net = Net()
    net.Add(net.input(normal(100, 5)), net.Expand(normal(5), i64(100, 5)))
    assert [array.size for array in optimized(net).constants.values()] == [5]


def test_an_exporters_transposes_cancel():
    net = Net()
    x = net.Transpose(net.Relu(conv(net, channels_last(net))), perm=[0, 2, 3, 1])
    x = conv(net, net.Transpose(x, perm=[0, 3, 1, 2]), seed=1)
    net.Transpose(x, perm=[0, 2, 3, 1])
    assert operators(optimized(net)) == [{"Conv", "Relu"}, {"Conv"}]


def test_channels_first_is_converted_only_at_the_ends():
    net = Net()
    x = net.MaxPool(conv(net, net.input(normal(1, 16, 6, 6))), kernel_shape=[2, 2])
    conv(net, net.Relu(conv(net, x, seed=1)), seed=2)
    assert len(optimized(net).calls) <= 4 + 2


def test_batch_norm_folds_into_the_weights():
    net = Net()
    vectors = [abs(normal(16, seed=n)) + 0.1 for n in range(4)]
    y = net.Relu(net.BatchNormalization(conv(net, channels_last(net)), *vectors))
    net.Transpose(y, perm=[0, 2, 3, 1])
    graph = optimized(net)
    (call,) = graph.calls
    assert primitives(call.kernel.stages[-1]) == ["add", "max"]
    assert sorted(array.size for array in graph.constants.values()) == [16, 16 * 16 * 9]


@pytest.mark.parametrize("scale", [np.inf, 0.0, -2.0])
def test_a_scale_does_not_reach_other_users_of_the_weights(scale):
    net = Net()
    x, weights = net.input(normal(3, 8)), net.constant(normal(8, 5))
    own = net.Mul(net.MatMul(x, normal(8, 5) * (normal(8, 1) > 0)), np.float32(scale))
    net.check(own, net.Mul(net.MatMul(x, weights), np.float32(scale)), net.MatMul(x, weights))


def test_a_residual_is_part_of_the_epilogue_and_equal_kernels_are_shared():
    net = Net()
    x = net.input(normal(9, 24))
    for seed in range(4):
        x = net.Relu(net.Add(x, net.MatMul(x, normal(24, 24, seed=seed))))
    graph = optimized(net)
    assert operators(graph) == [{"MatMul", "Add", "Relu"}] * 4
    assert len({call.kernel for call in graph.calls}) == 1


def test_kernels_that_differ_in_one_literal_are_not_shared():
    net = Net()
    x = net.input(np.float32([1, -1]))
    outputs = [net.Div(x, np.float32(zero)) for zero in (0.0, -0.0)]
    assert len({call.kernel for call in optimized(net, *outputs).calls}) == 2


@pytest.mark.parametrize("shape", [(40,), (1, 1000), (2, 12, 40)])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "LayerNormalization"])
def test_a_normalisation_is_one_kernel(op, shape):
    net = Net()
    vectors = [normal(shape[-1], seed=n) for n in (1, 2)] if op == "LayerNormalization" else []
    net.node(op, net.input(normal(*shape)), *vectors)
    assert operators(optimized(net)) == [{op}]


def test_a_chain_of_maps_is_one_kernel():
    net = Net()
    x = net.Add(net.input(normal(4, 6)), normal(6))
    net.Tanh(net.Reshape(net.Mul(x, net.Sigmoid(x)), i64(-1)))
    assert len(optimized(net).calls) == 1


def test_a_map_is_not_repeated_for_each_broadcast_use():
    net = Net()
    net.Mul(net.Exp(net.input(normal(50))), net.input(normal(300, 50)))
    stages = [stage for call in optimized(net).calls for stage in call.kernel.stages]
    assert [primitives(stage) for stage in stages] == [["exp"], ["mul"]]


@pytest.mark.parametrize("step", ["doubling", "views", "maps of views", "gathers"])
def test_a_long_chain_compiles(step):
    net = Net()
    x = net.input(normal(6, 10))
    for n in range(60):
        if step == "doubling":
            x = net.Sin(net.Add(x, x)) if n % 4 else net.Sigmoid(x)
        elif step.endswith("views"):
            x = net.Reshape(net.Transpose(x), i64(*[(4, 15), (6, 10), (12, 5)][n % 3]))
            x = x if step == "views" else net.Neg(x)
        else:
            x = net.Gather(x, np.random.default_rng(n).permutation(6))
    net.check()


@pytest.mark.slow
@pytest.mark.parametrize("op", ["Tanh", "Erf"])
def test_a_chain_of_approximated_functions_does_not_exhaust_the_stack(op):
    net = Net()
    x = net.input(normal(16))
    for _ in range(160):
        x = net.node(op, x)
    net.check()
