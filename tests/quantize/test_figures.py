"""What `mlfc.quantize` reports is what the model does, and it keeps to a bound."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import mlfc
from tests.models import Net, normal, reference, run
from tests.quantize.test_static import DATA, classifier
from tests.sampling import sample

FOLDER = Path(__file__).parents[2] / "apps/digits"
DIGITS = FOLDER / "digits.onnx"
IMAGES, LABELS = (np.load(FOLDER / "samples.npz")[x] for x in ("images", "labels"))
UNSEEN = {"evaluation": IMAGES[100:], "labels": LABELS[100:]}
OTHERS = normal(24, 3, 8, 8, seed=1)


def error_of(result, model, feeds):
    """As mlfc runs it."""
    (exact,) = reference(model, feeds).values()
    (actual,) = run(result.model, feeds, shapes={x: y.shape for x, y in feeds.items()}).values()
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


def test_accuracy_is_that_of_the_compiled_model():
    result = mlfc.quantize(DIGITS, calibration=IMAGES[:100], **UNSEEN)
    model = mlfc.load(mlfc.build(result.model))
    chosen = [model.run({"image": x[None]})["probabilities"].argmax() for x in IMAGES[100:]]
    assert result.accuracy == np.mean(chosen == LABELS[100:]) >= result.float_accuracy - 0.01
    assert (result.samples, result.agreement) == (100, 1)


def test_held_out_samples_are_not_calibrated_with():
    # Each sample reaches a little further than the last, in a feature of its own.
    net = Net()
    net.MatMul(net.input(normal(1, 5)), np.eye(5, dtype=np.float32))
    data = np.diag(np.float32([1, 1.1, 1.2, 1.3, 1.4]))
    turns = (np.roll(data, n, axis=0) for n in range(5))
    errors = sorted(
        max(mlfc.quantize(net.model(), calibration=x).output_errors.values()) for x in turns
    )
    assert errors[-2] < 0.01 and errors[-1] == pytest.approx(1 - 1.3 / 1.4, abs=0.005)


def test_labels_follow_their_held_out_samples():
    result = mlfc.quantize(DIGITS, calibration=IMAGES, labels=np.eye(10)[LABELS])
    assert result.samples == 40 and result.accuracy > 0.9


def test_pixels_that_are_not_normalised(tmp_path):
    with pytest.raises(mlfc.InputError, match="not normalised"):
        mlfc.quantize(DIGITS, calibration=IMAGES * 255)
    result = mlfc.quantize(DIGITS, calibration=IMAGES[:100] * 255, **UNSEEN)
    assert result.accuracy < 0.8 < result.float_accuracy
    with pytest.raises(mlfc.Error, match="reaches 255 in calibration and 1 in evaluation"):
        result.export(tmp_path / "int8.onnx")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("spoiled", [np.s_[3, 0, 4, 4], np.s_[10:15, 0, 3:5, 4], np.s_[7]])
def test_a_few_outliers_do_no_harm(spoiled, caplog):
    images = IMAGES[:100].copy()
    images[spoiled] = (images[spoiled] + 0.1) * 255
    clean, result = (mlfc.quantize(DIGITS, calibration=x, **UNSEEN) for x in (IMAGES[:100], images))
    assert result.accuracy >= clean.accuracy - 0.01 and result.output_errors["probabilities"] < 0.02
    assert caplog.text.count("outliers") == 1


def test_a_long_tail_is_not_clipped(caplog):
    loudness = np.geomspace(1, 100, 24, dtype=np.float32).reshape(-1, 1, 1, 1)
    mlfc.quantize(classifier(), calibration=DATA * loudness)
    assert "outliers" not in caplog.text


@pytest.mark.slow
def test_a_stray_pixel_leaves_resnet8_as_it_was(shared):
    images = np.load(shared / "tiny/resnet8_f32.npz")["input"]
    stray = images.copy()
    stray[5, 9, 9, 1] *= 255
    clean, spoiled = (
        mlfc.quantize(shared / "tiny/resnet8_f32.onnx", calibration=x, evaluation=images)
        for x in (images, stray)
    )
    assert max(spoiled.output_errors.values()) < 1.3 * max(clean.output_errors.values())


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_a_layer_s_figure_is_what_skipping_it_gains(mode):
    def quantized(*skipped):
        given = {"calibration": DATA, "evaluation": OTHERS, "mode": mode}
        return mlfc.quantize(classifier(), skip_nodes=skipped, **given)

    whole = quantized()
    (before,) = whole.output_errors.values()
    gains = {x: before - max(quantized(x).output_errors.values()) for x in whole.layer_errors}
    assert whole.layer_errors == pytest.approx(gains) and len(gains) >= 3
    assert list(gains.values()) == sorted(gains.values(), reverse=True)


@pytest.mark.parametrize(
    ("opset", "options", "share"),
    [(17, {}, 0.7), (21, {}, 0.5), (17, {}, 0.2), (17, {"mode": "weights", "bits": 4}, 0.3)],
)
def test_a_bound_is_met(opset, options, share):
    model = onnx.shape_inference.infer_shapes(classifier(opset))
    options = {"calibration": DATA, "evaluation": OTHERS, **options}
    bound = share * max(mlfc.quantize(model, **options).output_errors.values())
    result = mlfc.quantize(model, max_error=bound, **options)
    assert result.widened and max(result.output_errors.values()) <= bound
    assert error_of(result, model, {"image": OTHERS}) <= bound
    onnx.checker.check_model(result.model, full_check=True)


def test_only_the_layer_that_needs_it_is_widened(caplog):
    spiked = normal(16, 16, seed=1)
    healthy = normal(16, 16)
    healthy[:, 0], spiked[0] = 0, 300
    net = Net()
    x = net.MatMul(net.input(normal(1, 16)), healthy, name="before")
    net.MatMul(net.MatMul(x, spiked, name="spiked"), normal(16, 4), name="after")
    result = mlfc.quantize(net.model(), calibration=normal(200, 16), max_error=0.1)
    assert result.widened == {"spiked": ("float32", 3 * 256, 3 * 16)}
    assert not mlfc.quantize(net.model(), calibration=normal(200, 16), max_error=2).widened
    assert "allows an error of 200%" in caplog.text


def test_a_bound_that_nothing_meets_says_what_was_reached():
    with pytest.raises(mlfc.OptionError, match="was reached") as caught:
        mlfc.quantize(classifier(), calibration=DATA, max_error=1e-9)
    reached = float(re.search(r"reached is (\S+)", str(caught.value))[1])
    assert mlfc.quantize(classifier(), calibration=DATA, max_error=reached * 1.01).widened


@pytest.mark.slow
@pytest.mark.parametrize("name", sample(["ad", "kws", "resnet8", "vww"], 1))
def test_mlperf_tiny_at_half_the_error(name, shared):
    path, data = shared / f"tiny/{name}_f32.onnx", np.load(shared / f"tiny/{name}_f32.npz")["input"]
    given = {"calibration": data[:8], "evaluation": data[8:]}
    bound = max(mlfc.quantize(path, **given).output_errors.values()) / 2
    result = mlfc.quantize(path, max_error=bound, **given)
    assert error_of(result, onnx.load(path), {"input_1": data[8:]}) <= bound


def test_int8_ports_leave_no_floats(caplog):
    result = mlfc.quantize(DIGITS, calibration=IMAGES[:100], io="int8", **UNSEEN)
    library = mlfc.build(result.model, target="c")
    source = b"".join(bytes(y) for x, y in library.module.files.items() if x.endswith(".c"))
    assert not caplog.messages and not re.search(rb"\bfloat\s*\*", source)
    model = mlfc.load(mlfc.build(result.model))
    (port,), (scores,) = model.inputs, model.outputs
    assert (port.name, port.dtype, scores.dtype) == ("image", np.int8, np.int8) and scores.scale
    steps = np.int8(np.rint(IMAGES[100:] / port.scale) + port.zero_point)
    chosen = [model.run({"image": x[None]})["probabilities"].argmax() for x in steps]
    assert np.mean(chosen == LABELS[100:]) == result.accuracy > 0.95
