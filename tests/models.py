"""Makes small ONNX models, and compares what mlfc computes with what onnxruntime does."""

import platform
from dataclasses import replace

import numpy as np
import onnxruntime
from onnx import ValueInfoProto, helper, numpy_helper

import mlfc
from mlfc.build import to_kernels
from mlfc.codegen.options import Options
from mlfc.frontend import Binding
from mlfc.target import missing_features, parse_target


def _targets():
    older = ["llvm -mcpu=haswell", "llvm -mcpu=x86-64"] if platform.machine() == "x86_64" else []
    return ["llvm", *(x for x in older if not missing_features(parse_target(x).features))]


TARGETS = _targets()
"""The host, and the CPUs with narrower vectors whose code it runs."""


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


def i64(*values):
    return np.array(values, np.int64)


class Net:
    """A model under construction. Tensors are names, and `feeds` holds a value for each input.

    `net.Conv("x", weights, pads=[1, 1])` adds a node. Among its operands, an array becomes an
    initializer and None is an input left out.
    """

    def __init__(self, opset=17):
        self.opset, self.feeds, self.weights, self.nodes, self._inputs = opset, {}, {}, [], []

    def input(self, value, name=None, declared=None):
        name = name or f"x{len(self.feeds)}"
        self.feeds[name] = value = np.asarray(value)
        dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
        self._inputs.append(helper.make_tensor_value_info(name, dtype, declared or value.shape))
        return name

    def constant(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(value)
        return name

    def node(self, op, *operands, outputs=1, **attributes):
        inputs = [
            x if isinstance(x, str) else "" if x is None else self.constant(x) for x in operands
        ]
        names = [f"t{len(self.nodes)}" + "_" * n for n in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *operands, **attributes: self.node(op, *operands, **attributes)

    def model(self, *outputs):
        """Without `outputs`, those of the last node."""
        results = [ValueInfoProto(name=name) for name in outputs or self.nodes[-1].output]
        weights = [numpy_helper.from_array(value, name) for name, value in self.weights.items()]
        graph = helper.make_graph(self.nodes, "test", self._inputs, results, weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def check(self, *outputs, **options):
        return check(self.model(*outputs), self.feeds, **options)


def reference(model, feeds):
    """The outputs by name, from onnxruntime with its graph optimisations off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds), strict=True))


def run(model, feeds, *, threads=1, **options):
    """`options` go to `mlfc.build`."""
    return mlfc.load(mlfc.build(model, threads=threads, **options), threads=threads).run(feeds)


def assert_same(actual, expected, tolerance=1e-4, relative=()):
    """Floats may differ by `tolerance` times the largest finite one. Other types must be equal.

    In the outputs that `relative` names, each must also be within `tolerance` times itself.
    """
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        if isinstance(wanted, list):
            for ours, theirs in zip(actual[name], wanted, strict=True):
                assert ours.keys() == theirs.keys(), name
                np.testing.assert_allclose([ours[x] for x in theirs], [*theirs.values()], 0, 1e-5)
        elif wanted.dtype.kind == "f":
            room = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0.1)
            np.testing.assert_allclose(actual[name], wanted, 0, room, err_msg=name, strict=True)
            if name in relative:
                subnormal = np.finfo(wanted.dtype).tiny
                np.testing.assert_allclose(actual[name], wanted, tolerance, subnormal, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name, strict=True)


def convolved(x, weights, pads=1):
    """Conv in float64, in which a tap over the padding is left out, whatever its weight."""
    (height, width), (rows, columns) = x.shape[2:], weights.shape[2:]
    total = np.zeros((len(x), len(weights), height + rows - 1, width + columns - 1))
    with np.errstate(all="ignore"):
        for i, j in np.ndindex(rows, columns):
            tap = weights[:, :, rows - 1 - i, columns - 1 - j].astype(np.float64)
            total[:, :, i : i + height, j : j + width] += np.einsum("nchw,fc->nfhw", x, tap)
    top, left = rows - 1 - pads, columns - 1 - pads
    return total[:, :, top : total.shape[2] - top, left : total.shape[3] - left]


_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Neg", "Abs", "Sign", "Reciprocal", "Sqrt", "Exp"),
    *("Log", "Erf", "Floor", "Ceil", "Round", "Min", "Max", "Clip", "Where", "Cast", "CastLike"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh"),
    *("Atanh", "Relu", "LeakyRelu", "PRelu", "ThresholdedRelu", "Shrink", "Softsign", "Identity"),
    *("HardSigmoid", "HardSwish"),
}
"""onnxruntime loses the small results of Sigmoid, Gelu, Elu and their kin, so those are held to
their formulas instead, in `test_small_results_keep_their_precision`."""


def elementwise_results(model):
    """Those of one such operator on exact operands. An earlier node's error could be magnified."""
    graph = model.graph
    computed = {name for node in graph.node for name in node.output if name}
    nodes = (x for x in graph.node if x.op_type in _ELEMENTWISE and computed.isdisjoint(x.input))
    return {node.output[0] for node in nodes}


def check(model, feeds, *, tolerance=1e-4, **options):
    """Build with `options`, run, and assert that onnxruntime agrees. Returns the outputs."""
    actual = run(model, feeds, **options)
    assert_same(actual, reference(model, feeds), tolerance, elementwise_results(model))
    return actual


def kernels_of(model, target="llvm", *, for_speed=False, rounding="onnx", **binding):
    """The fused graph. Only `for_speed` has the methods that spend memory, such as Winograd's."""
    options = Options(parse_target(target), "default", 1, rounding=rounding)
    return to_kernels(model, Binding(**binding), replace(options, max_ram=None if for_speed else 1))
