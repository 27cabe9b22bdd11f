"""What exporters write for sizes that vary, and for loops and lists, against onnxruntime."""

import numpy as np
import onnx.parser
import pytest

import mlfc
from tests.models import assert_same, normal, reference

DIMS = {"n": range(1, 3), "h": range(2, 10), "w": range(3, 12)}
SIZES = [(1, 2, 3), (2, 9, 11), (2, 5, 4)]
PREAMBLE = """
    <int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64 i3 = {3}, int64[1] v0 = {0},
     int64[1] v1 = {1}, int64[1] v2 = {2}, int64[1] v3 = {3}, bool yes = {1}, float f0 = {0},
     float f1 = {1}, float f2 = {2}, float f9 = {9}> {
    shape = Shape(x) h = Gather(shape, i2) hs = Gather(shape, v2) ws = Gather(shape, v3)
"""
HALVED = "small = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)"
POSITIVE = "above = Greater(x, f0) flags = Cast <to = 7> (above)"
CASES = {
    **{
        f"resize like another, {mode}, {transform}": f"""{HALVED} y = Resize <mode = "{mode}",
            nearest_mode = "floor", coordinate_transformation_mode = "{transform}">
            (small, "", "", shape)"""
        for mode, transform in [
            ("nearest", "asymmetric"),
            ("linear", "align_corners"),
            ("cubic", "half_pixel"),
        ]
    },
    "resize by a fraction": """s = Constant <value_floats = [1.0, 1.0, 0.5, 1.7]> ()
        y = Resize <mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel">
        (x, "", s)""",
    "sort": "y, order = TopK(x, ws)",
    "top as many as are positive": f"""{POSITIVE} each = ReduceSum(flags, v3)
        most = ReduceMax <keepdims = 0> (each) k = Unsqueeze(most, v0) y, order = TopK(x, k)""",
    "range of a count": f"{POSITIVE} k = ReduceSum <keepdims = 0> (flags) y = Range(i0, k, i1)",
    "size through floats": """real = Cast <to = 1> (ws) half = Div(real, f2) up = Ceil(half)
        size = Cast <to = 7> (up) y = Expand(f1, size)""",
    "pad that may cut": """real = Cast <to = 1> (ws) half = Div(real, f2) less = Sub(half, f2)
        p = Cast <to = 7> (less) pads = Concat <axis = 0> (v0, v0, v0, p, v0, v0, v1, v0)
        y = Pad(x, pads)""",
    "reflection": """pads = Concat <axis = 0> (v0, v0, v1, v2, v0, v0, v1, v1)
        y = Pad <mode = "reflect"> (x, pads)""",
    "edited shape": "edited = ScatterElements(shape, v1, v3) y = Expand(f1, edited)",
    "product of gathered sizes": """axes = Constant <value_ints = [3, 0]> ()
        picked = Gather(shape, axes) rows = ReduceProd(picked) rest = Neg(v1)
        s = Concat <axis = 0> (rows, rest) y = Reshape(x, s)""",
    "moving window": """flat = Neg(v1)
        all = ArgMax <axis = 3> (x) list = Reshape(all, flat) at = Slice(list, v0, v1)
        end = Add(at, v1) column = Slice(x, at, end, v3) y = Mul(x, column)""",
    "branch on a moving window": """flat = Neg(v1) all = ArgMax <axis = 1> (x)
        list = Reshape(all, flat) at = Slice(list, v0, v1) end = Add(at, v1)
        k = Slice(list, at, end) c = Greater(k, v0)
        y = If(c) <then_branch = a () => (float[] t) { t = Slice(x, k, ws, v3) },
                   else_branch = b () => (float[] u) { u = Neg(x) }>""",
    "best of those found": """above = Greater(x, f0) places = NonZero(above)
        rows = Transpose(places) found = GatherND(x, rows) y = ArgMax(found)""",
    "three factors": 'y = Einsum <equation = "nchw,ncgw,ncgv->nhv"> (x, x, x)',
    "scan": """first = Gather <axis = 2> (x, i0)
        last, y = Scan(first, x, x) <
            num_scan_inputs = 2, scan_input_axes = [2, 2], scan_input_directions = [1, 0],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = g (float[] s, float[] a, float[] b) => (float[] t, float[] out) {
                sum = Add(s, a) t = Tanh(sum) out = Mul(t, b)
            }
        >""",
    "long scan": """count = Constant <value_float = 5000.0> () table = Range(f0, count, f1)
        last, y = Scan(x, table) <num_scan_inputs = 1,
            body = g (float[] s, float[] a) => (float[] t, float[] out) {
                t = Identity(s) gap = Sub(s, a) out = ReduceSumSquare <keepdims = 0> (gap)
            }
        >""",
    "one hot": """best = ArgMax <axis = 2> (x) pair = Constant <value_floats = [0.0, 1.0]> ()
        y = OneHot(best, h, pair)""",
    "hardmax": "y = Hardmax <axis = 2> (x)",
    "warp": """rows = Slice(x, v0, v3, v3) theta = ReduceMean <keepdims = 0> (rows, v2)
        grid = AffineGrid(theta, shape) y = GridSample <padding_mode = "reflection"> (x, grid)""",
    "split off one": """rest = Sub(hs, v1) s = Concat <axis = 0> (v1, rest)
        a, y = Split <axis = 2> (x, s)""",
    "unbind": """rows = SplitToSequence <axis = 2, keepdims = 0> (x, i1)
        count = SequenceLength(rows) none = SequenceEmpty()
        all = Loop(count, yes, none) <body = g (int64 i, bool c, seq(float[]) s)
                                             => (bool d, seq(float[]) t) {
            d = Identity(c) row = SequenceAt(rows, i) soft = Softmax(row)
            t = SequenceInsert(s, soft)
        }>
        y = ConcatFromSequence <axis = 1, new_axis = 1> (all)""",
    "list that a size ends": """none = SequenceEmpty()
        all = Loop("", yes, none) <body = g (int64 i, bool c, seq(float[]) s)
                                          => (bool d, seq(float[]) t) {
            row = Gather <axis = 2> (x, i) t = SequenceInsert(s, row) k = Add(i, i1) d = Less(k, h)
        }>
        y = ConcatFromSequence <axis = 2> (all)""",
    "last chunk": """chunks = SplitToSequence <axis = 3> (x, i3) last = Neg(i1)
        y = SequenceAt(chunks, last)""",
    "list that may grow": """one = SequenceConstruct(x) odd = Mod(h, i2) c = Cast <to = 9> (odd)
        some = If(c) <
            then_branch = a () => (seq(float[]) t) { e = Exp(x) t = SequenceInsert(one, e) },
            else_branch = b () => (seq(float[]) u) { u = Identity(one) }
        >
        minus = Neg(x) all = SequenceInsert(some, minus) y = ConcatFromSequence <axis = 3> (all)""",
    "loop that counts in a list": """last, y = Loop(i3, yes, x) <
        body = g (int64[1] i, bool c, float[] s) => (bool d, float[] t, int64[] row) {
            d = Identity(c) t = Neg(s) row = Concat <axis = 0> (i, ws)
        }>""",
    "blank padding": 'y = MaxPool <kernel_shape = [2, 2], auto_pad = ""> (x)',
    "loop that shrinks": """y = Loop("", yes, x) <body = g (int64 i, bool c, float[] s)
                                                         => (bool d, float[] t) {
            rest = Slice(s, v1, ws, v3) t = Add(rest, f1) top = ReduceMax <keepdims = 0> (t)
            size = Size(t) some = Greater(size, h) low = Less(top, f9) d = And(some, low)
        }>""",
    "loop with rows that vary": """last, y = Loop(i3, yes, x) <
        body = g (int64 i, bool c, float[] s) => (bool d, float[] t, float[] row) {
            t = Add(s, s) row = Neg(s) top = ReduceMax <keepdims = 0> (t) d = Less(top, f9)
        }>""",
    "open loop with rows that vary": f"""{POSITIVE} k = ReduceSum <keepdims = 0> (flags)
        last, y = Loop(k, yes, x) <
        body = g (int64 i, bool c, float[] s) => (bool d, float[] t, float[] row) {{
            t = Tanh(s) row = Neg(s) d = Identity(c)
        }}>""",
}
GROWING = """y = Loop("", yes, x) <body = g (int64 i, bool c, float[] s) => (bool d, float[] t) {
    mean = ReduceMean(s, v3) top = ReduceMax(s, v3) next = Add(top, f1) gap = Sub(next, mean)
    t = Concat <axis = 3> (s, next) widest = ReduceMax <keepdims = 0> (gap) d = Less(widest, f9)
}>"""


def parsed(body):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 20]> test (float[n,2,h,w] x) => (float[] y) '
        f"{PREAMBLE} {body} }}"
    )
    model.graph.output[0].ClearField("type")
    return model


def assert_serves_every_size(model, **options):
    loaded = mlfc.load(mlfc.build(model, dims=DIMS, **options))
    for n, h, w in SIZES:
        feeds = {"x": normal(n, 2, h, w)}
        assert_same(loaded.run(feeds), reference(model, feeds))
    return loaded


@pytest.mark.parametrize("name", CASES)
def test_one_build_serves_every_size(name):
    assert_serves_every_size(parsed(CASES[name]))


@pytest.mark.parametrize("target", ["llvm", "c"])
def test_a_value_that_grows_in_a_loop_is_held_to_its_bounds(target):
    model = parsed(GROWING)
    with pytest.raises(mlfc.UnsupportedError, match=r"grows .* bounds=\{'y'"):
        mlfc.build(model, dims=DIMS)
    loaded = assert_serves_every_size(model, bounds={"y": (2, 2, 9, 24)}, target=target)
    with pytest.raises(mlfc.InputError, match="exceeds the bounds"):
        loaded.run({"x": np.full((1, 2, 2, 11), 2**30, np.float32)})


def test_a_position_beyond_a_sequence_that_varies_fails_the_run():
    model = parsed("rows = SplitToSequence <axis = 2> (x) y = SequenceAt(rows, i3)")
    loaded, feeds = mlfc.load(mlfc.build(model, dims=DIMS)), {"x": normal(1, 2, 4, 3)}
    assert_same(loaded.run(feeds), reference(model, feeds))
    with pytest.raises(mlfc.InputError, match="an index is outside"):
        loaded.run({"x": normal(1, 2, 3, 3)})
