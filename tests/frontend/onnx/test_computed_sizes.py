"""Shapes, scales and pads that the model computes, or that a run chooses."""

import numpy as np
import pytest

import mlfc
from tests.frontend.onnx.open_sizes import parsed, serves
from tests.models import i64, normal

f32 = np.float32
TARGETS = pytest.mark.parametrize("target", ["llvm", "c"])
CHOICES = {
    "If": """shape = If(flag) <then_branch = t () => (p) { p = Identity(first) },
        else_branch = e () => (q) { q = Identity(second) }>""",
    "Where": "shape = Where(flag, first, second)",
    "Gather": "at = Cast<to = 7>(flag)  shape = Gather(both, at)",
    "arithmetic": """k = Cast<to = 7>(flag)  gap = Sub(first, second)  step = Mul(k, gap)
        shape = Add(second, step)""",
}


def reshaping(choice, first, second, size=2):
    text = f"(float[{size}, 12] x, bool flag) => (y) {{ {CHOICES[choice]}  y = Reshape(x, shape) }}"
    return parsed(text, first=i64(*first), second=i64(*second), both=i64(second, first))


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize(
    ("first", "second"),
    [((-1, 4), (-1, 6)), ((-1, 4), (3, -1)), ((0, 3, -1), (-1, 0, 1)), ((0, 0), (4, 6))],
)
def test_a_run_chooses_a_shape(choice, first, second):
    serves(reshaping(choice, first, second), [[normal(2, 12), flag] for flag in (True, False)])


@TARGETS
def test_a_choice_of_shapes_needs_only_the_room_of_each(target):
    runs = [[normal(n, 12), flag] for n in (1, 5) for flag in (True, False)]
    model = reshaping("If", (-1, 4), (3, -1), "n")
    assert serves(model, runs, dims={"n": range(1, 6)}, target=target).outputs[0].shape == (15, 20)


def test_a_shape_that_cannot_fit_fails_only_the_runs_that_choose_it():
    model = serves(reshaping("If", (-1, 4), (-1, 5)), [[normal(2, 12), True]])
    with pytest.raises(mlfc.InputError, match="Reshape node"):
        model.run({"x": normal(2, 12), "flag": False})


@TARGETS
def test_a_shape_that_is_an_input(target):
    model = parsed("(float[n, 6] x, int64[3] shape) => (y) { y = Reshape(x, shape) }")
    shapes = [(-1, 2, 3), (0, -1, 2), (2, 0, -1), (0, 0, 1), (4, 3, 2), (1, 1, -1)]
    runs = [[normal(4, 6), i64(*x)] for x in shapes] + [[normal(0, 6), i64(-1, 2, 3)]]
    loaded = serves(model, runs, dims={"n": range(5)}, bounds={"y": (4, 6, 24)}, target=target)
    for shape in ((-1, -1, 1), (-2, 2, 3), (-1, 5, 1), (-1, 1, 1), (4, 6, 0), (-1, 1, 0)):
        with pytest.raises(mlfc.InputError):
            loaded.run({"x": normal(4, 6), "shape": i64(*shape)})


def test_allowzero_keeps_a_zero_that_a_run_gives():
    text = "(float[n, 6] x, int64[2] shape) => (y) { y = Reshape<allowzero = 1>(x, shape) }"
    runs = [[normal(0, 6), i64(3, 0)], [normal(2, 6), i64(-1, 4)]]
    serves(parsed(text), runs, dims={"n": range(3)}, bounds={"y": (4, 4)})


def test_a_size_that_is_computed_to_be_zero_or_minus_one():
    text = """(float[2, 6] x, float[n] other) => (y) { s = Shape(other)  k = Sub(s, v2)
        shape = Concat<axis = 0>(k, six)  y = Reshape(x, shape) }"""
    serves(
        parsed(text, six=i64(6)),
        [[normal(2, 6), normal(n)] for n in (1, 2, 4)],
        dims={"n": range(1, 5)},
    )


@pytest.mark.parametrize(
    ("formula", "most"),
    [
        ("r = Pow(real, half)", 6),
        ("r = Sqrt(real)", 6),
        ("t = Pow(real, third)  r = Round(t)", 3),
        ("r = Pow(real, quirk)", 216),
        ("t = Log(real)  r = Ceil(t)", 4),
        ("t = Log(real)  u = Floor(t)  r = Pow(two, u)", 8),
        ("t = Sqrt(real)  r = Exp(t)", 403),
        ("t = Sub(real, thirty)  r = Abs(t)", 29),
        ("t = Sub(quirk, real)  r = Pow(t, two)", 1190),
        ("t = Reciprocal(real)  r = Mul(t, thirty)", 30),
        ("t = Sigmoid(real)  r = Mul(t, quirk)", 1),
        ("t = Sin(real)  u = Mul(t, thirty)  r = Abs(u)", 30),
        ("r = Pow(count, v2)", 1296),
        ("t = Mod(count, v3)  r = Pow(v2, t)", 4),
        ("t = Concat<axis = 0>(real, half, half)  r = ReduceProd(t)", 9),
    ],
)
def test_a_limit_is_found_through_a_function(formula, most):
    text = f"""(float[n] x) => (y) {{ count = Shape(x)  real = Cast<to = 1>(count)  {formula}
        size = Cast<to = 7>(r)  y = ConstantOfShape(size) }}"""
    numbers = {"half": 0.5, "third": 1 / 3, "quirk": 1.5, "two": 2, "thirty": 30}
    model = parsed(text, **{k: f32([v]) for k, v in numbers.items()})
    loaded = serves(model, [[normal(n)] for n in (1, 7, 29, 35)], dims={"n": range(1, 37)})
    assert loaded.outputs[0].shape == (most,)


def test_a_limit_is_found_through_a_function_of_data():
    text = """(float[1] x) => (y) { t = Tanh(x)  a = Abs(t)  p = Pow(ten, a)  root = Pow(p, half)
        size = Cast<to = 7>(root)  y = ConstantOfShape(size) }"""
    model = parsed(text, ten=f32(10), half=f32(0.5))
    assert serves(model, [[f32([x])] for x in (0, -9, 1)]).outputs[0].shape == (3,)


@TARGETS
def test_tokens_go_back_to_a_square(target):
    text = """(float[1, n, 4] x) => (y) { s = Shape(x)  count = Gather(s, v1)
        real = Cast<to = 1>(count)  root = Pow(real, half)  side = Cast<to = 7>(root)
        grid = Concat<axis = 0>(v1, side, side, last)  y = Reshape(x, grid) }"""
    runs = [[normal(1, n, 4)] for n in (1, 25, 36)]
    serves(parsed(text, half=f32(0.5)), runs, dims={"n": range(1, 37)}, target=target)


RATIOS = """(float[1, 2, h, w] x, float[1, 1, m, n] like) => (y) {{
    a = Shape(x)  b = Shape(like)  old = Gather(a, sides)  new = Gather(b, sides)
    old_real = Cast<to = 1>(old)  new_real = Cast<to = 1>(new)  ratios = Div(new_real, old_real)
    scales = Concat<axis = 0>(ones, ratios)  y = {} }}"""
SIDES = {"h": range(1, 42), "w": range(1, 8), "m": range(1, 31), "n": range(1, 17)}
# In float32, 41 times 1/41 of 2 is less than 2.
RESIZINGS = [(3, 7, 6, 14), (7, 2, 3, 5), (41, 3, 2, 16), (5, 5, 5, 5), (1, 7, 30, 7)]


def placed(how, mode="linear", rounding="floor"):
    attributes = f'mode = "{mode}", nearest_mode = "{rounding}"'
    return f'Resize<{attributes}, coordinate_transformation_mode = "{how}">(x, ones, scales)'


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (10, 'Resize<mode = "nearest">(x, scales)'),
        (10, 'Resize<mode = "linear">(x, scales)'),
        (9, 'Upsample<mode = "nearest">(x, scales)'),
        (9, 'Upsample<mode = "linear">(x, scales)'),
        (13, 'Resize(x, "", scales)'),
        (11, placed("asymmetric", "nearest")),
        (11, placed("align_corners")),
        (11, placed("pytorch_half_pixel")),
        (11, placed("half_pixel", "cubic")),
        (11, placed("tf_half_pixel_for_nn", "nearest", "round_prefer_ceil")),
    ],
)
def test_scales_that_are_ratios_of_sizes(opset, node):
    model = parsed(RATIOS.format(node), opset, ones=f32([1, 1]), sides=i64(2, 3))
    sizes = [x for x in RESIZINGS if opset > 9 or (x[2] >= x[0] and x[3] >= x[1])]
    runs = [[normal(1, 2, h, w), normal(1, 1, m, n)] for h, w, m, n in sizes]
    loaded = serves(model, runs, dims=SIDES, target="c" if opset == 10 else "llvm")
    assert loaded.outputs[0].shape == (1, 2, 30, 16)


def test_a_ratio_of_wide_ranges_needs_little_more_room_than_its_target():
    model = parsed(RATIOS.format("Resize(x, scales)"), 10, ones=f32([1, 1]), sides=i64(2, 3))
    dims = {"h": range(1, 5000), "m": range(1, 9000), "w": 2, "n": 2}
    loaded = serves(model, [[normal(1, 2, 7, 2), normal(1, 1, 8999, 2)]], dims=dims)
    assert loaded.outputs[0].shape[2] < 10_000


def test_a_ratio_that_never_changes_keeps_the_sizes_as_formulas():
    text = """(float[1, 2, h, w] x) => (y, z) { old = Shape(x)  new = Mul(old, factors)
        a = Cast<to = 1>(old)  b = Cast<to = 1>(new)  scales = Div(b, a)
        y = Resize(x, scales)  z = Tile(x, factors) }"""
    model = parsed(text, 10, factors=i64(1, 1, 2, 3))
    y, z = serves(model, [[normal(1, 2, 3, 7)]], dims={k: SIDES[k] for k in "hw"}).outputs
    assert y.dims == z.dims


@TARGETS
def test_scales_that_are_an_input(target):
    model = parsed(
        '(float[1, 2, 4, 6] x, float[4] s) => (y) { y = Resize<mode = "linear">(x, "", s) }'
    )
    runs = [[normal(1, 2, 4, 6), f32([1, 1, *x])] for x in ((2, 2), (0.6, 1.7), (1, 0.5))]
    loaded = serves(model, runs, bounds={"y": (1, 2, 8, 12)}, target=target)
    for scale, message in ((3, "exceeds the bounds"), (0, "positive"), (np.nan, "positive")):
        with pytest.raises(mlfc.InputError, match=message):
            loaded.run({"x": normal(1, 2, 4, 6), "s": f32([1, 1, scale, 1])})


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_an_aspect_ratio_is_kept_where_sizes_vary(policy):
    text = f"""(float[1, 1, h, w] x) => (y) {{ y = Resize<mode = "linear", axes = [2, 3],
        keep_aspect_ratio_policy = "{policy}">(x, "", "", box) }}"""
    runs = [[normal(1, 1, h, w)] for h, w in ((3, 7), (9, 2), (4, 4))]
    serves(parsed(text, box=i64(6, 8)), runs, dims={"h": range(2, 10), "w": range(2, 8)})


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_that_are_an_input(mode):
    text = f'(float[4, n] x, int64[4] pads) => (y) {{ y = Pad<mode = "{mode}">(x, pads) }}'
    runs = [
        [normal(4, n), i64(*x)]
        for n, x in ((5, (1, 2, 2, 0)), (3, (0, 0, 0, 0)), (5, (-1, 1, 1, -2)))
    ]
    loaded = serves(parsed(text, 19), runs, dims={"n": range(1, 6)}, bounds={"y": (7, 8)})
    for pads in ((2, 0, 2, 0), (0, -3, 0, -3), (2**62, 0, 0, 0)):
        with pytest.raises(mlfc.InputError):
            loaded.run({"x": normal(4, 5), "pads": i64(*pads)})


ENDINGS = {
    "a reshape": ("y = Reshape(long, last)", (120,)),
    "a resize in floats": (
        'short = Resize(long, "", third)  y = Resize(short, "", thrice)',
        (120,),
    ),
    "a size in floats, of the bounded node": ('y = Resize(long, "", third)', (40,)),
    "both": ('short = Resize(long, "", third)  y = Reshape(short, last)', (40,)),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_bound_reaches_back_through_later_sizes(ending):
    nodes, bound = ENDINGS[ending]
    text = f"""(float count) => (y) {{ steps = Range(zero, count, one)
        long = Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(
            steps, "", sixfold)  {nodes} }}"""
    scales = {"sixfold": f32([6]), "third": f32([1 / 3]), "thrice": f32([3])}
    model = parsed(text, zero=f32(0), one=f32(1), **{k: v for k, v in scales.items() if k in text})
    loaded = serves(model, [[f32(n)] for n in (1, 7, 20)], bounds={"y": bound})
    with pytest.raises(mlfc.InputError, match="exceeds the bounds"):
        loaded.run({"count": f32(21)})
