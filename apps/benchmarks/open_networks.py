"""Writes seeded networks whose sizes are left open, each with the ranges to compile it for."""

import argparse
import json
from pathlib import Path

import numpy as np
import onnx

from apps.benchmarks.networks import Layers
from tests.models import i64

Ranges = dict[str, tuple[int, int]]
"""The least and the greatest value of each named size."""


def _image(net: Layers, shape: tuple[int, ...], *declared: int | str) -> str:
    net.width["input"] = shape[1]
    return net.input(net.random(*shape, fan_in=1), "input", declared)


def detector(net: Layers, side: int = 640) -> Ranges:
    """YOLOv8n, with the softmax that decodes its boxes."""

    def conv(x: str, *arguments: int) -> str:
        y = net.linear_conv(x, *arguments)
        return net.Mul(y, net.Sigmoid(y))

    def block(x: str, width: int, repeats: int = 1, *, shortcut: bool = False) -> str:
        half = width // 2
        parts = net.split(conv(x, width), half, half)
        for _ in range(repeats):
            y = conv(conv(parts[-1], half, 3), half, 3)
            parts.append(net.Add(parts[-1], y) if shortcut else y)
        return conv(net.joined(*parts), width)

    def doubled(x: str) -> str:
        return net.Resize(x, None, np.float32([1, 1, 2, 2]), nearest_mode="floor", **_ASYMMETRIC)

    def head(x: str) -> str:
        parts = (net.linear_conv(conv(conv(x, n, 3), n, 3), n) for n in (64, 80))
        return net.Reshape(net.joined(*parts), i64(1, 144, -1))

    x = conv(_image(net, (1, 3, side, side), 1, 3, "height", "width"), 16, 3, 2)
    levels = []
    for width, repeats in [(32, 1), (64, 2), (128, 2), (256, 1)]:
        levels.append(x := block(conv(x, width, 3, 2), width, repeats, shortcut=True))
    pooled = [conv(x, 128)]
    for _ in range(3):
        pooled.append(net.pool(pooled[-1], 5, 1))
    coarse = conv(net.joined(*pooled), 256)
    middle = block(net.joined(doubled(coarse), levels[2]), 128)
    fine = block(net.joined(doubled(middle), levels[1]), 64)
    middle = block(net.joined(conv(fine, 64, 3, 2), middle), 128)
    coarse = block(net.joined(conv(middle, 128, 3, 2), coarse), 256)
    found = net.Concat(*map(head, (fine, middle, coarse)), axis=2)
    boxes, classes = net.split(found, 64, 80)
    bins = net.Transpose(net.Reshape(boxes, i64(1, 4, 16, -1)), perm=[0, 2, 1, 3])
    edges = net.Conv(
        net.Softmax(bins, axis=1), np.arange(16, dtype=np.float32).reshape(1, -1, 1, 1)
    )
    net.Concat(net.Reshape(edges, i64(1, 4, -1)), net.Sigmoid(classes), axis=1)
    return {"height": (32, 1280), "width": (32, 1280)}


_ASYMMETRIC = {"coordinate_transformation_mode": "asymmetric"}


def _resnet18(net: Layers, x: str) -> None:
    x = net.stem(x)
    for width in (64, 128, 256, 512):
        for stride in (1 if width == 64 else 2, 1):
            x = net.residual(x, net.linear_conv(net.conv(x, width, 3, stride), width, 3), stride)
    net.classify(x)


def open_batch(net: Layers, batch: int = 4) -> Ranges:
    """ResNet-18."""
    _resnet18(net, _image(net, (batch, 3, 224, 224), "batch", 3, 224, 224))
    return {"batch": (1, 16)}


def open_image(net: Layers, side: int = 320) -> Ranges:
    """ResNet-18."""
    _resnet18(net, _image(net, (1, 3, side, side), 1, 3, "height", "width"))
    return {"height": (32, 1024), "width": (32, 1024)}


def text_line(net: Layers, width: int = 320) -> Ranges:
    """The recogniser of PP-OCR: separable convolutions, and a softmax over 6,625 characters."""

    def conv(x: str, *arguments: int | tuple[int, int], **options: int) -> str:
        return net.HardSwish(net.linear_conv(x, *arguments, **options))

    x = conv(_image(net, (1, 3, 48, width), 1, 3, 48, "width"), 16, 3, 2)
    layers = [(32, 3, 1), (64, 3, 1), (64, 3, 1), (128, 3, (2, 1)), (128, 3, 1), (240, 3, (1, 2))]
    layers += [*[(240, 5, 1)] * 4, (480, 5, (2, 1)), (480, 5, 1), (480, 5, (2, 1)), (480, 5, 1)]
    for channels, side, stride in layers:
        x = conv(conv(x, net.width[x], side, stride, group=net.width[x]), channels)
    x = conv(net.AveragePool(x, kernel_shape=[3, 2], strides=[3, 2]), 120)
    net.Softmax(net.dense(net.Transpose(net.Squeeze(x, i64(2)), perm=[0, 2, 1]), 6625), axis=-1)
    return {"width": (16, 2048)}


NETWORKS = {x.__name__: x for x in (detector, open_batch, open_image, text_line)}


def write(name: str, folder: Path) -> None:
    """Writes NAME.onnx, NAME.npz and NAME.json."""
    net = Layers()
    ranges = NETWORKS[name](net)
    onnx.save(onnx.shape_inference.infer_shapes(net.model()), folder / f"{name}.onnx")
    np.savez(folder / f"{name}.npz", **net.feeds)
    (folder / f"{name}.json").write_text(json.dumps({"dims": ranges}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m apps.benchmarks.open_networks", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name in NETWORKS:
        write(name, folder)
        print(name)
