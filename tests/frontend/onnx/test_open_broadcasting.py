"""A size that varies broadcasts in the runs in which it is 1."""

import itertools

import numpy as np
import pytest

import mlfc
from mlfc.frontend import Binding, import_model
from tests.frontend.onnx.open_sizes import parsed, serves
from tests.models import i64, normal

TARGETS = pytest.mark.parametrize("target", ["llvm", "c"])
DIMS = {"m": range(1, 20), "n": range(1, 35)}
PAIRS = [(1, 1), (1, 34), (19, 1), (17, 17), (2, 2)]
CASES = {
    "inner axis": ("3, m", "3, n", "y = Sub(a, b)"),
    "outer axis": ("m, 5", "n, 5", "y = Div(a, b)"),
    "lower rank": ("2, m, 1", "n, 3", "y = Pow(two, b)  z = Mul(a, y)"),
    "both axes": ("m, n", "n, m", "y = Max(a, b)"),
    "where": ("m, 2", "n, 1", "c = Less(a, two)  y = Where(c, b, a)"),
    "three operands": ("m", "n", "y = Sum(a, b, a)"),
    "again": ("m, 2", "n, 2", "s = Add(a, b)  t = Mul(s, a)  y = Sub(b, t)"),
    "expand": ("m, 2", "n, 2", "s = Shape(b)  y = Expand(a, s)"),
    "matmul": ("m, 2, 3", "n, 3, 4", "y = MatMul(a, b)"),
    "einsum": ("m, 2, 3", "n, 3, 4", 'y = Einsum<equation = "...ik,...kj->...ij">(a, b)'),
    "softmax": ("2, m", "2, n", "s = Add(a, b)  y = Softmax(s)"),
    "product": (
        "4, m",
        "1, n",
        "t = Transpose(a)  p = MatMul(t, w)  q = Transpose(p)  y = Add(q, b)",
    ),
    "reshaped": ("m, 4", "n, 4", "s = Add(a, b)  y = Reshape(s, last)"),
}


def shaped(shape, seed, **sizes):
    return normal(*(sizes.get(x) or int(x) for x in shape.split(", ")), seed=seed)


@TARGETS
@pytest.mark.parametrize("name", CASES)
def test_either_operand_may_be_the_one_that_repeats(name, target):
    a, b, body = CASES[name]
    text = f"(float[{a}] a, float[{b}] b) => ({'z' if ' z = ' in body else 'y'}) {{ {body} }}"
    runs = [[shaped(a, 0, m=m, n=n), shaped(b, 1, m=m, n=n)] for m, n in PAIRS]
    serves(parsed(text, two=np.float32(2), w=normal(4, 3)), runs, dims=DIMS, target=target)


ADD = "(float[m, 2] a, float[n, 2] b) => (y) { y = Add(a, b) }"


@pytest.mark.parametrize(
    ("m", "n"),
    [
        (range(4), range(4)),
        (range(2), range(4)),
        (range(2), range(2)),
        (range(1, 3), range(3, 5)),
        (range(4), range(3, 4)),
    ],
)
def test_every_pair_of_sizes_either_broadcasts_or_fails(m, n):
    model, pairs = parsed(ADD), list(itertools.product(m, n))
    good = [(i, j) for i, j in pairs if i == j or 1 in (i, j)]
    loaded = serves(model, [[normal(i, 2), normal(j, 2)] for i, j in good], dims={"m": m, "n": n})
    for i, j in set(pairs) - set(good):
        with pytest.raises(mlfc.InputError, match="must be equal"):
            loaded.run({"a": normal(i, 2), "b": normal(j, 2)})


def test_a_size_from_data_broadcasts():
    text = """(float[4] x, bool[4] keep) => (y) { few = Compress(x, keep)  y = Mul(few, x) }"""
    serves(parsed(text), [[normal(4), np.array(k, bool)] for k in ([0, 0, 1, 0], [1] * 4)])


@pytest.mark.parametrize("body", ["y = Gemm(a, w, b)", "y = PRelu(a, b)"])
def test_a_parameter_repeats_and_leaves_the_size_of_the_result(body):
    model = parsed(f"(float[m, 3] a, float[n, 3] b) => (y) {{ {body} }}", w=normal(3, 3))
    runs = [[normal(m, 3), normal(n, 3, seed=1)] for m, n in ((5, 1), (5, 5), (1, 1))]
    assert serves(model, runs, dims=DIMS).outputs[0].dims == ("m", None)


def faults(text, **constants):
    graph = import_model(parsed(text, **constants), Binding(dims={"n": range(1, 4097)}))
    return [x.fault for x in graph.nodes if x.fault and "outside" not in x.fault]


def test_sizes_that_are_one_together_do_not_broadcast():
    text = """(float[n] x) => (y) {
        half = Slice(x, v0, end, v0, v2)  s = Shape(x)  more = Add(s, v1)  less = Div(more, v2)
        ones = ConstantOfShape(less)  y = Add(half, ones) }"""
    assert not [x for x in faults(text) if "broadcasts" in x]
    text = (
        "(float[n] x) => (y) { square = Mul(x, x)  few = Slice(x, v0, v4)  y = Add(square, few) }"
    )
    assert faults(text) == ["two sizes that must be equal differ, in the Add node 'y'"]


def test_sizes_that_an_earlier_node_has_checked_do_not_broadcast():
    text = (
        """(float[2, m] a, float[2, n] b) => (c, y) { c = Concat<axis = 0>(a, b)  y = Add(a, b) }"""
    )
    graph = import_model(parsed(text), Binding(dims=DIMS))
    assert [x.dims for x in graph.outputs] == [(None, "m"), (None, "m")]


def test_a_check_in_a_branch_says_nothing_about_the_other_runs():
    text = """(float[2, m] a, float[2, n] b, bool join) => (c, y) {
        c = If(join) <then_branch = t () => (p) { p = Concat<axis = 0>(a, b) },
            else_branch = e () => (q) { q = Neg(a) }>
        y = Add(a, b) }"""
    runs = [[normal(2, 1), normal(2, 7), False], [normal(2, 7), normal(2, 7), True]]
    serves(parsed(text), runs, dims=DIMS)


def test_expand_to_a_shape_from_data():
    model = parsed("(float[m, 3] x, int64[2] shape) => (y) { y = Expand(x, shape) }")
    runs = [(1, (4, 3)), (4, (1, 1)), (4, (4, 1)), (1, (0, 3))]
    runs = [[normal(m, 3), i64(*shape)] for m, shape in runs]
    serves(model, runs, dims={"m": range(1, 5)}, bounds={"y": (4, 3)})
