"""Functions, branches, loops and sequences, against onnxruntime."""

import numpy as np
import onnx.parser
import pytest

import mlfc
from tests.models import check, normal, run

OPERATORS = ("ConcatFromSequence", "Optional", "SequenceAt", "SequenceConstruct", "SequenceErase")
X = {"x": normal(4, 3)}


def parsed(body, functions="", *, outputs="float[?,?] y", opset=18):
    opsets = f'opset_import: ["" : {opset}, "local" : 1]'
    functions = functions.replace("function ", f'<domain: "local", {opsets}> ')
    functions = functions.replace("overload ", f'<domain: "local", overload: "other", {opsets}> ')
    graph = f"test (float[4,3] x) => ({outputs}) {{ {body} }}"
    return onnx.parser.parse_model(f"<ir_version: 10, {opsets}> {graph} {functions}")


def test_functions_with_references_defaults_overloads_and_omitted_inputs():
    functions = """
        function Leak <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }
        overload Leak <slope> (a) => (b) { b = Elu <alpha: float = @slope> (a) }
        function Outer <gain: float = 0.5> (a, low, high) => (b) {
            x = local.Leak <slope: float = @gain> (a)
            b = Clip(x, low, high)
        }
    """
    body = """
        one = Constant <value_float = 1.0> ()
        a = local.Outer(x, "", one)
        b = local.Outer <gain = 0.25> (x)
        c = local.Leak(x)
        d = local.Leak:other <slope = 2.0> (x)
        y = Concat <axis = 0> (a, b, c, d)
    """
    x = X["x"]
    parts = [np.where(x < 0, below, x) for below in (x / 2, x / 4, x / 100, 2 * np.expm1(x))]
    expected = np.concatenate([np.minimum(parts[0], 1), *parts[1:]])
    np.testing.assert_allclose(run(parsed(body, functions), X)["y"], expected, 1e-5)


@pytest.mark.parametrize(
    ("body", "functions", "message"),
    [
        ("y = local.F(x)", "function F (a) => (b) { b = local.F(a) }", "calls itself"),
        ("y = local.F(x, x)", "function F (a) => (b) { b = Neg(a) }", "has 1 inputs"),
        ("y = local.F <k = 1> (x)", "function F (a) => (b) { b = Neg(a) }", "no attribute k"),
        ("y = local.F(x)", "function F (a) => (b) { b = Neg(x) }", "F node 'y': the Neg node 'b'"),
    ],
)
def test_a_faulty_function(body, functions, message):
    with pytest.raises(mlfc.ModelError, match=message):
        mlfc.build(parsed(body, functions))


def test_nested_unsupported_operators_are_reported_with_the_rest():
    body = """
        c = local.First(x)
        y = If(c) <
            then_branch = g () => (float t) { t = local.F(x) },
            else_branch = g () => (float e) { e = local.Third(x) }
        >
    """
    with pytest.raises(mlfc.UnsupportedError) as caught:
        mlfc.build(parsed(body, "function F (a) => (b) { b = local.Second(a) }"))
    assert str(caught.value).splitlines()[1:-1] == [
        "  local.First: 'c'",
        "  local.Second: 'y/t/b'",
        "  local.Third: 'y/e'",
    ]


BRANCH = """
    outer = Relu(x)
    y = If(c) <
        then_branch = g () => (float[?,?] t) <float[3] w = {1, 2, 3}> { t = Mul(outer, w) },
        else_branch = g () => (float[?,?] e) { e = Transpose(outer) }
    >
"""


@pytest.mark.parametrize("size", [12, 13])
def test_a_branch_on_a_shape(size):
    check(parsed(f"n = Size(x) k = Constant <value_int = {size}> () c = Equal(n, k) {BRANCH}"), X)


def loop(count, condition, stop=3):
    return f"""
        count = Constant <value_int = {count}> ()
        go = Constant <value = bool {{{int(condition == "go")}}}> ()
        stop = Constant <value_int = {stop}> ()
        y, rows = Loop({"count" if count >= 0 else '""'}, go, x) <
            body = g (int64 i, bool c, float[4,3] s) => (bool more, float[4,3] t, float[?] row) {{
                more = Less(i, stop)
                row = Gather(s, i)
                shifted = Add(s, row)
                t = Softmax(shifted)
            }}
        >
    """


@pytest.mark.parametrize("count", [1, 2, 10, -1])
def test_a_loop_ends_by_its_count_or_its_condition(count):
    check(parsed(loop(count, "go"), outputs="float[4,3] y, float[?,?] rows"), X)


@pytest.mark.parametrize(("count", "condition"), [(0, "go"), (5, "stay")])
def test_a_loop_that_never_runs(count, condition):
    outputs = run(parsed(loop(count, condition), outputs="float[4,3] y, float[?,?] rows"), X)
    np.testing.assert_array_equal(outputs["y"], X["x"])
    assert outputs["rows"].shape == (0, 3)


def test_a_loop_of_many_rows():
    body = """
        count = Constant <value_int = 52> ()
        go = Constant <value = bool {1}> ()
        last, y = Loop(count, go, x) <
            body = g (int64 i, bool c, float[4,3] s) => (bool d, float[4,3] t, float[4,3] row) {
                d = Identity(c)
                t = Add(s, x)
                row = Identity(s)
            }
        >
    """
    check(parsed(body, outputs="float[?,4,3] y"), X)


def test_an_endless_loop_is_refused():
    body = """
        go = Constant <value = bool {1}> ()
        y = Loop("", go, x) <body = g (int64 i, bool c, float s) => (bool d, float t) {
            d = Identity(c)
            t = Identity(s)
        }>
    """
    with pytest.raises(mlfc.UnsupportedError, match="it never ends"):
        mlfc.build(parsed(body))


@pytest.mark.parametrize(("backward", "axis"), [(0, 0), (1, -1)])
def test_a_scan(backward, axis):
    body = f"""
        zero = Constant <value = float[4] {{0, 0, 0, 0}}> ()
        total, y = Scan(zero, x, x) <
            num_scan_inputs = 2, scan_input_axes = [1, -1], scan_input_directions = [0, 1],
            scan_output_axes = [{axis}], scan_output_directions = [{backward}],
            body = g (float[4] s, float[4] a, float[4] b) => (float[4] t, float[4] out) {{
                t = Add(s, a)
                out = Mul(t, b)
            }}
        >
    """
    check(parsed(body, outputs="float[4] total, float[?,?] y"), X)


def test_a_scan_of_batches_in_opset_8():
    body = """
        zero = Constant <value = float[4,1] {0, 0, 0, 0}> ()
        cube = Unsqueeze <axes = [2]> (x)
        total, y = Scan(lengths, zero, cube) <
            num_scan_inputs = 1, directions = [1],
            body = g (float[1] s, float[1] a) => (float[1] t, float[1] out) {
                t = Add(s, a)
                out = Neg(t)
            }
        >
    """
    model = parsed(body, outputs="float[4,1] total, float[4,3,1] y", opset=8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([3, 1, 2, 3]), "lengths"))
    check(model, X)


def test_sequences():
    body = """
        three = Constant <value_int = 3> ()
        last = Constant <value_int = -1> ()
        chunks = SplitToSequence(x, three)
        tail = SequenceAt(chunks, last)
        longer = SequenceInsert(chunks, tail, last)
        shorter = SequenceErase(longer)
        negated = SequenceMap(shorter) <body = g (float[?,3] a) => (float[?,3] b) { b = Neg(a) }>
        y = ConcatFromSequence <axis = 0> (negated)
        columns = SplitToSequence <axis = 1, keepdims = 0> (x)
        z = ConcatFromSequence <axis = -1, new_axis = 1> (columns)
        n = SequenceLength(columns)
    """
    check(parsed(body, outputs="float[?,?] y, float[?,?] z, int64 n"), X)


def test_an_optional_that_holds_a_constructed_sequence():
    body = """
        negated = Neg(x)
        pair = SequenceConstruct(x, negated)
        held = Optional(pair)
        found = OptionalGetElement(held)
        y = ConcatFromSequence <axis = 1> (found)
    """
    check(parsed(body), X)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = SequenceConstruct(x)", "the output 'y' is a sequence of float32"),
        ("s = SequenceConstruct(x) y = Neg(s)", "cannot be a sequence of float32"),
        ("s = SequenceEmpty() y = SequenceErase(s)", "length 0 has no position -1"),
        ("s = SequenceEmpty <dtype = 7> () y = SequenceInsert(s, x)", "cannot hold float32"),
        ("o = Optional <type = float[1]> () y = OptionalGetElement(o)", "the optional is empty"),
    ],
)
def test_a_misused_sequence(body, message):
    with pytest.raises(mlfc.Error, match=message):
        mlfc.build(parsed(body))


def test_operators_in_a_real_loop_may_be_named_like_keywords_and_functions_of_c():
    body = """
        total = ReduceSum <keepdims = 0> (x)
        trips = Cast <to = 7> (total)
        wide = Cast <to = 11> (x)
        y = Loop(trips, "", wide) <body = step (int64 i, bool c, double[4,3] p)
                                             => (bool d, double[4,3] r) {
            d = Identity(c)
            later = Cast <to = 9> (i)
            r = If(later) <
                then_branch = a () => (double[4,3] u) { u = Sqrt(p) },
                else_branch = b () => (double[4,3] v) { v = Exp(p) }
            >
        }>
    """
    check(parsed(body, outputs="double[4,3] y"), {"x": np.abs(X["x"])}, target="c")


@pytest.mark.parametrize("rows", [8, 40])
def test_each_iteration_draws_noise_of_its_own(rows):
    body = f"""
        outer = Constant <value_ints = [{rows}, {rows}]> ()
        grid = ConstantOfShape(outer)
        y = Scan <num_scan_inputs = 1, body = lines (float[{rows}] line) => (float[?] drawn) {{
            drawn = Scan <num_scan_inputs = 1, body = items (float item) => (float z) {{
                z = RandomNormalLike(item)
            }}> (line)
        }}> (grid)
    """
    y = run(parsed(body), X)["y"]
    assert y.shape == (rows, rows) and np.unique(y).size > 0.99 * y.size
    assert abs(y.mean()) < 3 / rows and abs(y.std() - 1) < 3 / rows
