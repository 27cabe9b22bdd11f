"""Gathers of nearby elements become shuffles, which lets narrow groups share a vector."""

import platform

import numpy as np
import pytest

import mlfc
from mlfc.tir.dtype import DType
from mlfc.tir.expr import Buffer
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Kernel, make_axes, make_map
from tests.backends import run_schedule
from tests.models import TARGETS, Net, normal

PATTERNS = {
    "every second": lambda i: 2 * i + 1,
    "every third": lambda i: 3 * i,
    "reversed": lambda i: 63 - i,
    "repeated": lambda i: i // 2,
    "first of four": lambda i: i // 4 * 4 + 3,
    "pairs": lambda i: i // 2 * 5 + i % 2,
    "far apart": lambda i: 9 * i,
}


@pytest.mark.parametrize("lanes", [4, 7, 16])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64, np.bool_])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_reads_nothing_past_its_last_element(pattern, dtype, lanes):
    places = PATTERNS[pattern](np.arange(64))
    values = (np.maximum(normal(places.max() + 1), 0) * 30).astype(dtype)
    x, (axis,) = Buffer("x", values.shape, DType.of(dtype)), make_axes([64])
    schedule = Schedule(Kernel((x,), (make_map("y", [axis], x[PATTERNS[pattern](axis)]),)))
    schedule.vectorize("y", schedule.split("y", axis.name, lanes)[1])
    (result,) = run_schedule(schedule, {x: values}, "llvm", 1)
    np.testing.assert_array_equal(result, values[places], strict=True)


def grouped(groups, channels, filters, stride=1):
    net = Net()
    x = net.Conv(net.input(normal(1, 3, 9, 20)), normal(groups * channels, 3, 1, 1))
    weights, bias = normal(groups * filters, channels, 3, 3), normal(groups * filters)
    net.Relu(net.Conv(x, weights, bias, group=groups, pads=[1] * 4, strides=[stride] * 2))
    return net


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "layer", [(8, 4, 4), (7, 4, 4, 2), (5, 8, 8), (9, 1, 2), (6, 3, 4), (5, 4, 2), (4, 9, 4)]
)
def test_narrow_groups(layer, target):
    grouped(*layer).check(target=target, threads=2)


def test_a_group_keeps_its_nan_to_itself():
    net, image = Net(), normal(1, 5, 20, 32)
    image[0, 2, 7, 5] = np.nan
    x = net.Transpose(net.input(image), perm=[0, 3, 1, 2])
    net.Conv(x, normal(32, 4, 3, 3), group=8, pads=[1] * 4)
    (result,) = net.check().values()
    assert np.flatnonzero(np.isnan(result).any(axis=(0, 2, 3))).tolist() == [4, 5, 6, 7]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the target is x86's")
def test_narrow_groups_need_no_gather():
    net, texts = grouped(8, 4, 4), []
    net.Transpose(net.nodes[-1].output[0], perm=[0, 2, 3, 1])
    mlfc.build(
        net.model(),
        target="llvm -mcpu=skylake-avx512",
        dump=lambda kind, _, text: kind == "ll" and texts.append(text()),
    )
    assert "masked.load.v16f32" in "".join(texts)
    assert "masked.gather" not in "".join(texts)
