"""Loops that stay loops, the sequences that they carry, and ranks that a run chooses."""

import random

import numpy as np
import onnx.parser
import pytest

import mlfc
from mlfc.frontend import Binding, import_model
from tests.models import assert_same, normal, reference
from tests.sampling import seeds

CONSTANTS = {f"i{n}": np.array(n) for n in range(5)} | {f"v{n}": np.array([n]) for n in range(5)}
CONSTANTS |= {
    "yes": np.array(True),
    "vm1": np.array([-1]),
    "m1": np.array(-1),
    "far": np.array([9999]),
}
CONSTANTS |= {"edge": np.float32(-0.1)}
CONSTANTS |= {"many": np.array(100), "most": np.array(2**63 - 1), "zero": np.float32(0)}
CONSTANTS |= {"w": normal(3, 70) / 2, "u": normal(70, 70) / 9, "h0": np.zeros((1, 70), "f4")}
CONSTANTS |= {"none": np.zeros((0, 3), "f4"), "threes": np.array([-1, 3]), "nine": np.float32(9)}


def parsed(body, outputs="y", length="t"):
    """`x` has `n` rows of 3."""
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g (float[{length}, 3] x) => ({outputs}) '
        f"{{ shape = Shape(x) n = Gather(shape, i0) {body} }}"
    )
    words = set(f"i0 {body}".translate(dict.fromkeys(b"(),", " ")).split())
    used = (onnx.numpy_helper.from_array(x, k) for k, x in CONSTANTS.items() if k in words)
    model.graph.initializer.extend(used)
    return model


def loop(results, inputs, carried, made, body):
    return f"""{results} = Loop({inputs}) <body = b (int64 i, bool c, {carried}) => (bool d, {made})
        {{ {"" if " d = " in body else "d = Identity(c)"} {body} }}>"""


def listing(body, join, source=""):
    """A loop over `n` that adds to a sequence `s`, which gives `more`."""
    carried, made = "seq(float[]) s", "seq(float[]) more"
    inner = loop("all", "n, yes, empty", carried, made, body)
    return f"{source} empty = SequenceEmpty() {inner} y = ConcatFromSequence <{join}> (all)"


def squeezing(rest):
    return f"""one = Equal(n, i1) e = If(one) <
        then_branch = a () => (t) {{ t = Squeeze(x, v0) }},
        else_branch = b () => (k) {{ k = Identity(x) }}> {rest}"""


ROW, ROWS = "row = Gather(x, i)", "at = Unsqueeze(i, v0) row = Gather(x, at)"
COUNT = "top = ArgMax <keepdims = 0, axis = 1> (row)"
CELL = f"{ROWS} fed = MatMul(row, w) back = Gemm <transB = 1> (h, u, fed) next = Tanh(back)"
LOOPS = {
    "cell": loop("h1, y", "n, yes, h0", "float[] h", "next, out", f"{CELL} out = Softmax(next)"),
    "several rows": loop(
        "y", "n, yes, wide", "float[] h", "next", "back = MatMul(h, u) next = Cos(back)"
    ).replace("y = Loop", "wide = MatMul(x, w) y = Loop"),
    "swap": loop(
        "y, b1", "n, yes, x, x", "float[] a, float[] b", "p, q", "p = Identity(b) q = Sin(a)"
    ),
    "counter ends it": loop(
        "last, y",
        "most, yes, i0",
        "int64 k",
        "next, row",
        "row = Gather(x, k) next = Add(k, i2) d = Less(next, n)",
    ),
    "data or a counter ends it": loop(
        "total, y",
        '"", yes, zero',
        "float s",
        "next, row",
        f"""{ROW} size = ReduceL1 <keepdims = 0> (row) next = Add(s, size) low = Less(next, nine)
        k = Add(i, i1) left = Less(k, n) d = And(low, left)""",
    ),
    "append": loop("y", "n, yes, none", "float[] s", "t", f"{ROWS} t = Concat <axis = 0> (s, row)"),
    "prepend": loop(
        "y", "n, yes, none", "float[] s", "t", f"{ROWS} t = Concat <axis = 0> (row, s)"
    ),
    "append what it has seen": loop(
        "y",
        "n, yes, x",
        "float[] s",
        "t",
        "mean = ReduceMean(s, v0) wave = Cos(mean) t = Concat <axis = 0> (s, wave)",
    ),
    "sliding window": loop(
        "y",
        "n, yes, none",
        "float[] s",
        "t",
        f"{ROWS} all = Concat <axis = 0> (s, row) back = Neg(v4) t = Slice(all, back, far)",
    ),
    "append at times": loop(
        "y",
        "n, yes, none",
        "float[] s",
        "t",
        f"""{ROWS} sum = ReduceSum <keepdims = 0> (row) keep = Greater(sum, zero) t = If(keep) <
        then_branch = p () => (a) {{ a = Concat <axis = 0> (s, row) }},
        else_branch = q () => (k) {{ k = Identity(s) }}>""",
    ),
    "nested": loop(
        "y",
        "n, yes, x",
        "float[] s",
        "t",
        " d = Identity(yes) "
        + loop("t", "i, yes, s", "float[] a", "k", "k = Cos(a)")
        .replace("int64 i, bool c", "int64 j, bool g")
        .replace("bool d", "bool e")
        .replace("d = Identity(c)", "e = Identity(g)"),
    ),
    "nested appends": loop(
        "y",
        "n, yes, none",
        "float[] s",
        "t",
        """t = Loop(i, yes, s) <body = e (int64 j, bool g, float[] a) => (bool f, k) {
        f = Identity(g) at = Unsqueeze(j, v0) row = Gather(x, at)
        k = Concat <axis = 0> (a, row) }>""",
    ),
    "rows of a size that it computes": loop(
        "h1, y",
        "many, yes, x",
        "float[] s",
        "t, out",
        """above = Greater(x, zero) first = Slice(above, v0, v1, v1) keep = Reshape(first, vm1)
        t = Cos(s) out = Compress <axis = 0> (t, keep)""",
    ),
    "first value broadcasts": loop(
        "last, y", "n, yes, zero", "float[] s", "t, out", f"{ROW} t = Add(s, row) out = Sin(t)"
    ),
    "break": loop(
        "y",
        "n, yes, x",
        "float[] s",
        "t",
        """top = ReduceMax <keepdims = 0> (s) low = Less(top, nine) d = Identity(low)
        go, stop = If(low) <
            then_branch = p () => (a, k) { a = Add(s, s) k = Identity(zero) },
            else_branch = q () => (e, f) { e = Identity(zero) f = Neg(s) }>
        high = Not(low) t = If(high) <then_branch = r () => (g) { g = Identity(stop) },
                                      else_branch = m () => (l) { l = Identity(go) }>""",
    ),
    "reductions": loop(
        "h1, y",
        "n, yes, h0",
        "float[] h",
        "next, out",
        f"{CELL} best = ArgMax <axis = 1> (next) real = Cast <to = 1> (best) "
        "norm = LayerNormalization(next, next) out = Add(norm, real)",
    ),
    "long body": loop(
        "y",
        "n, yes, x",
        "float[] a0",
        "a300",
        " ".join(f"a{k + 1} = {['Sin', 'Neg'][k % 2]}(a{k})" for k in range(300)),
    ),
}
REPEAT = f"{COUNT} size = Concat <axis = 0> (top, v3) copies = Expand(row, size)"
SEQUENCES = {
    "stack": listing(f"{ROW} more = SequenceInsert(s, row)", "axis = 1, new_axis = 1"),
    "join columns": listing(f"{ROWS} more = SequenceInsert(s, row)", "axis = 1"),
    "repeat rows": listing(f"{ROWS} {REPEAT} more = SequenceInsert(s, copies)", "axis = 0"),
    "repeat columns": listing(
        f"{ROWS} {REPEAT} side = Transpose(copies) more = SequenceInsert(s, side)", "axis = -1"
    ),
    "two at a time": listing(
        f"{ROW} one = SequenceInsert(s, row) two = SequenceAt(one, m1) neg = Neg(two) "
        "more = SequenceInsert(one, neg)",
        "axis = 0",
    ),
    "unbind": listing(
        "row = SequenceAt(rows, i) more = SequenceInsert(s, row)",
        "axis = 0, new_axis = 1",
        "wide = Transpose(x) rows = SplitToSequence <axis = 1, keepdims = 0> (wide)",
    ),
    "split by a list": listing(
        "row = SequenceAt(rows, i) more = SequenceInsert(s, row)",
        "axis = 0",
        """count = Unsqueeze(n, v0) ones = Expand(i1, count) wide = Transpose(x)
        rows = SplitToSequence <axis = 1> (wide, ones)""",
    ),
    "insert in front": listing(f"{ROWS} {REPEAT} more = SequenceInsert(s, copies, i0)", "axis = 0"),
    "replace an item": listing(
        f"""{ROW} one = SequenceInsert(s, row) at = Div(i, i2) old = SequenceAt(one, at)
        rest = SequenceErase(one, at) new = Sub(row, old) more = SequenceInsert(rest, new, at)""",
        "axis = 1, new_axis = 1",
    ),
    "uneven chunks": """chunks = SplitToSequence(x, i2) last = SequenceAt(chunks, m1)
        more = SequenceInsert(chunks, last) y = ConcatFromSequence <axis = 0> (more)""",
    "map": """rows = SplitToSequence(x) all = SequenceMap(rows) <
        body = b (float[] a) => (float[] k) { k = Softmax(a) }>
        y = ConcatFromSequence <axis = 0> (all)""",
}
RANKS = {
    "rejoin later": squeezing("p = MatMul(e, w) q = Softmax(p) y = Flatten <axis = -1> (q)"),
    "two readers meet": squeezing("p = Sin(e) q = Cos(e) r = Mul(p, q) y = Reshape(r, threes)"),
    "its shape is read": squeezing(
        "s = Shape(e) z = ConstantOfShape(s) p = Add(z, e) y = Reshape(p, vm1)"
    ),
    "its rank is tested": squeezing("""s = Shape(e) rank = Size(s) low = Equal(rank, i1)
        y = If(low) <then_branch = p () => (f) { f = Unsqueeze(e, v0) },
                     else_branch = q () => (g) { g = Neg(e) }>"""),
    "broadcast": squeezing("y = Add(e, x)"),
    "squeeze all": "e = Squeeze(x) p = Exp(e) y = ReduceSum <keepdims = 0> (p)",
    "squeeze what was found": """above = Greater(x, zero) flat = Reshape(above, vm1)
        found = NonZero(flat) e = Squeeze(found) all = Reshape(x, vm1) p = Gather(all, e)
        y = Reshape(p, vm1)""",
}
CASES = LOOPS | SEQUENCES | RANKS
DIMS = {"t": range(1, 81)}


def check(model, lengths=(1, 2, 7, 80), **options):
    loaded = mlfc.load(mlfc.build(model, **options))
    for length in lengths:
        feeds = {"x": normal(length, 3)}
        assert_same(loaded.run(feeds), reference(model, feeds))
    return loaded


@pytest.mark.parametrize("name", CASES)
def test_one_build_serves_every_length(name):
    check(parsed(CASES[name]), dims=DIMS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cell", "append at times", "repeat columns", "rejoin later"])
def test_in_c(name):
    check(parsed(CASES[name]), dims=DIMS, target="c")


@pytest.mark.parametrize("name", sorted({*LOOPS, *SEQUENCES} - {"long body"}))
def test_the_graph_does_not_grow_with_the_trip_count(name):
    def nodes(most):
        return len(import_model(parsed(CASES[name]), Binding(dims={"t": range(1, most)})).nodes)

    assert nodes(100) == nodes(900)


@pytest.mark.parametrize("name", ["cell", "counter ends it", "append", "stack", "unbind"])
@pytest.mark.parametrize(
    "target", ["llvm", pytest.param("opencl", marks=pytest.mark.requires_gpu("opencl"))]
)
def test_a_fixed_length_gives_fixed_shapes_and_suits_the_graph_executor(name, target):
    check(parsed(CASES[name], length=50), [50], target=target, executor="graph")


def test_the_graph_executor_takes_a_loop_of_many_tensors():
    names = range(9)
    body = loop(
        ", ".join(f"e{k}" for k in names),
        "n, yes, " + ", ".join(["x"] * 9),
        ", ".join(f"float[] s{k}" for k in names),
        ", ".join(f"t{k}" for k in names),
        " ".join(f"a{k} = Add(s{(k + 1) % 9}, p{k}) t{k} = Sin(a{k})" for k in names),
    )
    before = "p0 = Cos(x) " + " ".join(f"p{k + 1} = Cos(p{k})" for k in names)
    check(parsed(f"{before} {body} y = Sum(e0, e4, e8)", length=50), [50], executor="graph")


def test_gemm_takes_a_vector_for_a_row_as_scripts_need():
    x, model = normal(2, 3), parsed("row = Gather(x, i1) y = Gemm(row, w)", length=2)
    assert_same(mlfc.load(mlfc.build(model)).run({"x": x}), {"y": x[1:] @ CONSTANTS["w"]})


def random_loop(seed):
    """It carries a row, a matrix and a sequence, and may end early."""
    draw, lines = random.Random(seed), ["at = Unsqueeze(i, v0) upto = Add(at, v1)"]

    def new(text):
        lines.append(f"z{len(lines)} = {text}")
        return f"z{len(lines) - 1}"

    def branch(a, b):
        test, k = new(f"Greater({new(f'ReduceSum <keepdims = 0> ({a})')}, zero)"), len(lines)
        return f"""If({test}) <then_branch = p () => (p{k}) {{ p{k} = Neg({a}) }},
            else_branch = q () => (q{k}) {{ q{k} = Cos({b}) }}>"""

    rows, matrices = [new("Gather(x, at)"), "a"], ["s", "x"]
    steps = [
        (rows, lambda a, b, m: f"{draw.choice(['Add', 'Sub', 'Max'])}({a}, {b})"),
        (rows, lambda a, b, m: f"{draw.choice(['Sin', 'Tanh', 'Softmax'])}({a})"),
        (rows, lambda a, b, m: f"{draw.choice(['ReduceMean', 'ReduceMax'])}({m}, v0)"),
        (rows, lambda a, b, m: f"MatMul({new(f'Gemm <transB = 1, alpha = 0.1> ({a}, {m})')}, {m})"),
        (rows, lambda a, b, m: branch(a, b)),
        (matrices, lambda a, b, m: f"Concat <axis = 0> ({m}, {a})"),
        (matrices, lambda a, b, m: f"Cos({new(f'Add({m}, {a})')})"),
        (matrices, lambda a, b, m: "Slice(x, v0, upto)"),
        (matrices, lambda a, b, m: f"Slice({m}, {draw.choice(['vm1', 'v0'])}, far)"),
        (matrices, lambda a, b, m: f"Softmax <axis = 0> ({m})"),
        (matrices, lambda a, b, m: f"CumSum({new(f'Sin({m})')}, i0)"),
    ]
    for kind, step in draw.choices(steps, k=draw.randint(2, 8)):
        kind.append(new(step(*draw.choices(rows, k=2), draw.choice(matrices))))
    a, b, c = draw.choices(rows, k=3)
    grown = [f"Concat <axis = 0> (s, {c})", f"Sin({draw.choice(matrices)})", f"Neg({c})"]
    lines.append(f"an = Tanh({a}) out = Identity({b}) sn = {draw.choice(grown)}")
    lines.append(f"qn = SequenceInsert(q, {draw.choice(rows + matrices)})")
    if draw.random() < 0.4:
        lines.append("top = ReduceMin <keepdims = 0> (an) d = Less(top, edge)")
    carried, made = "float[] a, float[] s, seq(float[]) q", "an, sn, seq(float[]) qn, out"
    inner = loop("y, y2, all, y3", "n, yes, first, first, empty", carried, made, " ".join(lines))
    return f"""first = Slice(x, v0, v1) empty = SequenceEmpty() {inner}
        y4 = ConcatFromSequence <axis = 0> (all)"""


@pytest.mark.parametrize("seed", seeds(6, 300))
def test_a_random_loop(seed):
    body, outputs, target = random_loop(seed), "y, y2, y3, y4", ["llvm", "c"][seed % 2]
    if seed % 3:
        check(parsed(body, outputs), [1, 2, 9, 36], dims={"t": range(1, 37)}, target=target)
    else:
        check(parsed(body, outputs, 40), [40], target=target)


def test_uneven_chunks_of_a_fixed_length_keep_fixed_shapes():
    body = "row = SequenceAt(rows, i) wave = Sin(row) more = SequenceInsert(s, wave)"
    text = listing(body, "axis = 0", "rows = SplitToSequence(x, i3) count = SequenceLength(rows)")
    loaded = check(parsed(text.replace("Loop(n,", "Loop(count,"), length=100), [100])
    assert [(x.shape, any(x.dims)) for x in loaded.outputs] == [((100, 3), False)]


def test_an_integer_that_constants_give_may_size_a_later_node():
    body = loop(
        "k, z", "n, yes, v0, x", "int64[1] a, float[] s", "b, t", "b = Add(a, i) t = Sin(s)"
    )
    check(parsed(f"{body} flat = Reshape(z, vm1) y = Tile(flat, k)", length=33), [33])


def test_a_loop_that_makes_no_trip_runs_none_of_its_body():
    """The inner loop is the same in every trip, and would never end for `n` of 0."""
    inner = """twice = Loop("", yes, n) <body = c (int64 j, bool g, int64 a) => (bool e, k) {
        k = Add(a, a) e = Less(k, many) }> real = Cast <to = 1> (twice)"""
    body = f"{inner} last = Gather(x, m1) sum = Add(s, last) t = Add(sum, real)"
    model = parsed(
        "first = ReduceSum <keepdims = 0> (x, v0)"
        + loop(" y", "n, yes, first", "float[] s", "t", body)
    )
    check(model, [0, 3], dims={"t": range(5)})


def test_a_later_bound_limits_what_a_loop_appends():
    body = loop("all", "n, yes, x", "float[] s", "t", "t = Concat <axis = 0> (s, s)")
    model = parsed(f"{body} y = Neg(all)")
    with pytest.raises(mlfc.UnsupportedError, match=r"grows .* bounds=\{'all'"):
        mlfc.build(model, dims=DIMS)
    loaded = check(model, [1, 4], dims=DIMS, bounds={"y": (100, 3)})
    with pytest.raises(mlfc.InputError, match="exceeds the bounds"):
        loaded.run({"x": normal(5, 3)})


def test_rows_of_different_shapes_fail_the_run():
    body = loop("h, y", "n, yes, x", "float[] s", "t, copies", f"t = Neg(s) {ROWS} {REPEAT}")
    loaded = check(parsed(body), [1], dims=DIMS)
    with pytest.raises(mlfc.InputError, match="changes its shape"):
        loaded.run({"x": np.eye(3, dtype="f4")})


def test_a_rank_that_a_later_node_cannot_take_fails_only_its_own_runs():
    loaded = check(parsed(squeezing("y = Transpose <perm = [1, 0]> (e)")), [2, 7], dims=DIMS)
    with pytest.raises(mlfc.InputError, match="Transpose"):
        loaded.run({"x": normal(1, 3)})


def test_a_fault_in_a_branch_fails_only_the_runs_that_take_it():
    model = parsed(
        """top = ReduceMax <keepdims = 0> (x) high = Greater(top, nine) y = If(high) <
        then_branch = a () => (t) { t = Reshape(x, v4) },
        else_branch = b () => (k) { k = Neg(x) }>""",
        length=2,
    )
    with pytest.raises(mlfc.InputError, match="cannot take the shape"):
        check(model, [2]).run({"x": np.full((2, 3), 10, "f4")})


def test_an_inner_branch_forgets_the_run_before():
    model = parsed(
        """top = ReduceMax <keepdims = 0> (x) high = Greater(top, nine) at = Cast <to = 7> (top)
        y = If(high) <else_branch = b () => (k) { k = Neg(x) }, then_branch = a () => (t) {
            low = ReduceMin <keepdims = 0> (x) odd = Less(low, zero)
            t = If(odd) <else_branch = d () => (f) { f = Abs(x) }, then_branch = c () => (e) {
                gap = Sub(at, many) row = Gather(x, gap) e = Add(x, row) }> }>""",
        length=2,
    )
    loaded = mlfc.load(mlfc.build(model))
    for top in 101, 1, 101, 1:
        feeds = {"x": np.float32([[top, -1, 0]] * 2)}
        assert_same(loaded.run(feeds), reference(model, feeds))


def test_an_output_has_one_rank():
    with pytest.raises(mlfc.UnsupportedError, match="choice between ranks"):
        mlfc.build(parsed(squeezing("y = Neg(e)")), dims=DIMS)
