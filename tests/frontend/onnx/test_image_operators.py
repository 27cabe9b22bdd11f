"""Operators on images agree with onnxruntime at attributes that ONNX's own cases leave out."""

import itertools

import numpy as np
import pytest

import mlfc
from mlfc.frontend import import_model
from mlfc.tir.analysis.patterns import is_view
from tests.frontend.onnx.comparing import Cases, assert_compiled_and_folded, result, single_node
from tests.models import Net, assert_same, check, i64, normal, reference
from tests.sampling import sample, seeds

CASES = Cases()
case = CASES.add
LINE, IMAGE, VOLUME = normal(2, 3, 11), normal(2, 4, 5, 7), normal(1, 2, 3, 4, 5)
f32 = np.float32

case("ConvTranspose", IMAGE, normal(4, 19, 3, 2))
case("ConvTranspose", IMAGE, normal(4, 1, 4, 4), normal(4), group=4, strides=[2, 2], pads=[1] * 4)
case("ConvTranspose", IMAGE, normal(4, 3, 1, 2), normal(3), strides=[3, 4], fed=2)
case("ConvTranspose", IMAGE, normal(4, 3, 3, 3), strides=[2, 2], output_shape=[10, 12], opset=10)
case("ConvTranspose", LINE, normal(3, 2, 5), strides=[3], output_shape=[36], output_padding=[1])
case("ConvTranspose", LINE, normal(3, 2, 3), normal(2), strides=[4], dilations=[6], pads=[5, 1])
case(
    "Col2Im",
    normal(2, 12, 12),
    i64(5, 7),
    i64(2, 3),
    strides=[2, 1],
    dilations=[1, 2],
    pads=[1, 0, 2, 0],
)
case("Col2Im", normal(1, 6, 3), i64(9), i64(2), strides=[3])
case("DeformConv", IMAGE, normal(3, 4, 2, 2), normal(2, 8, 4, 6) * 3, fed=3)
case(
    "DeformConv",
    *(IMAGE, normal(6, 2, 2, 3), normal(2, 48, 3, 5), normal(6), normal(2, 24, 3, 5)),
    group=2,
    offset_group=4,
    strides=[2, 1],
    dilations=[1, 2],
    pads=[1] * 4,
)
for order in (0, 1):
    for x, size in [(LINE, [3]), (IMAGE, [2, 3]), (VOLUME, [2, 2, 3])]:
        options = {"kernel_shape": size, "pads": [1] * 2 * len(size), "strides": [2] * len(size)}
        case("MaxPool", np.round(x), storage_order=order, outputs=2, **options)
case("MaxPool", np.int8(LINE * 9), kernel_shape=[2], dilations=[3], outputs=2)
case("LpPool", IMAGE, kernel_shape=[2, 3], p=3, strides=[2, 3], auto_pad="SAME_LOWER", opset=7)
case("LpPool", LINE, kernel_shape=[3], p=1, dilations=[2], strides=[4], ceil_mode=1)
case("GlobalLpPool", IMAGE)
case("GlobalLpPool", LINE, p=3)
for mode in ("DCR", "CRD"):
    case("DepthToSpace", normal(2, 18, 2, 3), blocksize=3, mode=mode)
case("SpaceToDepth", normal(2, 2, 6, 9), blocksize=3)
case("CenterCropPad", IMAGE, i64(4, 8), axes=[-1, 2])

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
KINDS = [
    *({"nearest_mode": rounding} for rounding in ROUNDINGS),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
]
SIZES = [(f32([1, 1, 2, 3]),), (f32([1, 1, 0.6, 1.7]),), (None, i64(2, 4, 1, 10))]
for transform, kind, size in sample(
    list(itertools.product([*TRANSFORMS, "asymmetric"], KINDS, SIZES)), 30
):
    case("Resize", IMAGE, None, *size, coordinate_transformation_mode=transform, **kind)
for mode in ("nearest", "linear"):
    case("Resize", IMAGE, f32([1, 1, 0.7, 2.5]), mode=mode, opset=10)
    case("Upsample", IMAGE, f32([1, 1, 1.5, 2]), mode=mode, opset=9)
    case("Upsample", IMAGE, scales=[1.0, 1.0, 3.0, 2.5], mode=mode, opset=7)
    case("Resize", VOLUME, None, None, i64(1, 2, 5, 2, 7), mode=mode)
    case("Resize", normal(0, 2, 3, 3), None, f32([1, 1, 2, 2]), mode=mode)
for mode in ("linear", "cubic"):
    case(
        "Resize",
        normal(1, 2, 19, 9),
        None,
        None,
        i64(1, 2, 4, 13),
        mode=mode,
        antialias=1,
        exclude_outside=1,
    )
for mode in ("nearest", "linear", "cubic"):
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    roi = f32([0, 0, -0.2, 0.9, 1, 1, 0.7, 0.15])
    case("Resize", IMAGE, roi, None, i64(2, 4, 6, 4), mode=mode, fed=2, **crop)
for old, new, transform in [(14, 6, "half_pixel"), (20, 6, "half_pixel"), (26, 64, "asymmetric")]:
    ties = {"coordinate_transformation_mode": transform, "nearest_mode": "round_prefer_ceil"}
    case("Resize", normal(1, old), None, None, i64(1, new), **ties)
old = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "opset": 11}
case("Resize", IMAGE, f32([]), f32([]), i64(2, 4, 3, 9), **old)
case("Resize", np.uint8(IMAGE * 9), None, f32([2, 0.5]), axes=[3, 1])
case("Resize", IMAGE, None, None, i64(9, 9), axes=[2, 3], keep_aspect_ratio_policy="not_smaller")

for mode, padding, corners in itertools.product(
    ["nearest", "linear", "cubic"], ["zeros", "border", "reflection"], [0, 1]
):
    options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    case("GridSample", IMAGE, normal(2, 3, 9, 2) * 2, fed=2, opset=20, **options)
case("GridSample", VOLUME, normal(1, 2, 3, 2, 3), fed=2, opset=20, padding_mode="reflection")
case("GridSample", IMAGE, normal(2, 1, 3, 2), fed=2, opset=16, mode="bicubic")
case("AffineGrid", normal(2, 2, 3), i64(2, 3, 4, 5), opset=20)
case("AffineGrid", normal(1, 3, 4), i64(1, 3, 2, 4, 5), opset=20, align_corners=1)

REGIONS = f32(
    [[0, 0, 6, 4], [1.3, 2.1, 1.5, 3.7], [-3, -2, 9, 9], [2, 2, 2, 2], [-190, -99, 170, 80]]
)
for mode, ratio in itertools.product(["avg", "max"], [0, 2]):
    options = {"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3}
    case("RoiAlign", IMAGE, REGIONS, i64(0, 1, 1, 0, 1), fed=3, **options)
case("RoiAlign", IMAGE, REGIONS, i64(1, 0, 0, 1, 0), fed=3, opset=10, spatial_scale=0.7)
case("RoiAlign", IMAGE, REGIONS[:0], i64(), fed=3)
for scale in (1.0, 0.5):
    regions = np.column_stack([f32([0, 1, 1, 0, 1]), REGIONS])
    case("MaxRoiPool", IMAGE, regions, fed=2, pooled_shape=[3, 2], spatial_scale=scale)

OPERATORS = CASES.operators


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_agrees_with_onnxruntime(model, feeds):
    assert_compiled_and_folded(model, feeds)


def _random_window(rng, rank):
    size, strides, dilations = (rng.integers(1, high, rank).tolist() for high in (5, 5, 4))
    auto_pad = str(rng.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    options = {"kernel_shape": size, "strides": strides, "dilations": dilations}
    if auto_pad == "NOTSET":
        return options | {"pads": rng.integers(0, size * 2).tolist()}
    if auto_pad != "VALID":
        # onnxruntime shrinks the result of SAME under dilation, and lets its padding go negative.
        options |= {"dilations": [1] * rank, "strides": np.minimum(strides, size).tolist()}
    return options | {"auto_pad": auto_pad}


@pytest.mark.parametrize("seed", seeds(16, 300))
def test_random_transposed_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, group, depth, filters = rng.integers(1, [4, 3, 4, 10]).tolist()
    options = _random_window(rng, rank)
    options["output_padding"] = rng.integers(0, options["strides"]).tolist()
    x = normal(2, group * depth, *rng.integers(4, 7, rank))
    w, bias = normal(group * depth, filters, *options["kernel_shape"]), normal(group * filters)
    check(*single_node("ConvTranspose", x, w, bias, group=group, **options))


@pytest.mark.parametrize("seed", seeds(18, 300))
def test_random_pool(seed):
    rng = np.random.default_rng(seed)
    rank, ceil_mode, choice = rng.integers([1, 0, 0], [4, 2, 2]).tolist()
    op, own = [
        ("MaxPool", {"outputs": 2, "storage_order": choice}),
        ("AveragePool", {"count_include_pad": choice}),
        ("LpPool", {"p": choice + 1}),
    ][seed % 3]
    x = normal(1, 2, *rng.integers(10, 14, rank))
    check(*single_node(op, x, ceil_mode=ceil_mode, **_random_window(rng, rank), **own))


def test_transposed_convolution_spreads_infinity_only_to_its_own_taps():
    x = f32([[[1, np.inf, 1, 1]]])
    y = result("ConvTranspose", x, np.ones((1, 1, 3), f32), strides=[2])
    np.testing.assert_array_equal(y[0, 0], [1, 1, np.inf, np.inf, np.inf, 1, 2, 1, 1])


@pytest.mark.parametrize("scales", [[1, 1, 2, 3], [1, 0.5, 1, 1]])
def test_nearest_by_whole_factors_is_a_view(scales):
    graph = import_model(single_node("Resize", IMAGE, None, f32(scales))[0])
    live = {port.buffer for port in graph.inputs}
    for stage in (node.stage for node in graph.nodes):
        if live & set(stage.inputs):
            assert is_view(stage)
            live.add(stage.output)
    assert graph.outputs[0].buffer in live


def test_interpolated_integers_round_and_saturate():
    x = np.uint8([[0, 0, 255, 255, 7]])
    options = {"mode": "cubic"}
    real = reference(*single_node("Resize", f32(x), None, f32([1, 3]), **options))["t0"]
    assert real.min() < 0 < 255 < real.max()
    y = result("Resize", x, None, f32([1, 3]), **options)
    np.testing.assert_array_equal(y, np.uint8(np.clip(np.round(real), 0, 255)), strict=True)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_wild_coordinates_read_only_the_image(padding):
    grid = f32([np.nan, 0, np.inf, 0, 0, -1e30, 3e9, 3e9, 0, 0]).reshape(1, 1, 5, 2)
    y = result("GridSample", np.ones((1, 1, 3, 3), f32), grid, fed=2, padding_mode=padding)
    assert y.ravel()[-1] == 1


def test_region_of_no_image_fails():
    with pytest.raises(mlfc.Error, match="batch index is outside 0 to 1"):
        result("RoiAlign", IMAGE, REGIONS[:1], i64(2), fed=3)


@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [
        ("ConvTranspose", [normal(3, 5, 4), normal(5)], {"strides": [2], "pads": [1, 1]}),
        ("ConvTranspose", [normal(3, 5, 3)], {"strides": [2], "auto_pad": "SAME_UPPER"}),
        ("Conv", [normal(5, 3, 3)], {"strides": [2], "auto_pad": "SAME_LOWER"}),
        ("Resize", [None, f32([1, 1, 2])], {}),
        ("Resize", [None, f32([1, 1, 3])], {"mode": "linear"}),
    ],
)
def test_dynamic_batch_and_length(op, operands, options):
    net = Net(19)
    net.node(op, net.input(LINE, declared=["batch", 3, "length"]), *operands, **options)
    model = net.model()
    loaded = mlfc.load(mlfc.build(model, dims={"batch": range(1, 3), "length": range(1, 12)}))
    for x in (LINE, normal(1, 3, 1), normal(2, 3, 6)):
        assert_same(loaded.run({"x0": x}), reference(model, {"x0": x}))


@pytest.mark.parametrize(
    ("op", "operands", "options", "message"),
    [
        ("ConvTranspose", [normal(3, 2, 2, 2)], {}, "do not suit 4 channels"),
        ("ConvTranspose", [normal(4, 2, 2, 2)], {"pads": [9] * 4}, "would have an extent"),
        ("Resize", [None, f32([1, 1, 2, 2]), i64(2, 4, 3, 3)], {}, "either scales or sizes"),
        ("Resize", [None, f32([1, 1, 0, 2])], {}, "its scales are"),
        ("Resize", [None, f32([2, 2])], {}, "needs 4 scales"),
        ("DepthToSpace", [], {"blocksize": 3}, "do not fill blocks"),
        ("DeformConv", [normal(3, 4, 2, 2), normal(2, 8, 5, 7)], {}, "offset must have the shape"),
        ("GridSample", [normal(2, 3, 3, 3)], {}, "does not suit"),
    ],
)
def test_refusals(op, operands, options, message):
    with pytest.raises(mlfc.Error, match=message):
        result(op, IMAGE, *operands, **options)
