"""Writes seeded networks of kinds that the zoo lacks, to show whether a lead is general.

Each has the blocks and widths of a published network, with fewer repeats. Batch norm is folded
into the convolution before it, as exporters do.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from tests.models import Net, i64


class Layers(Net):
    """Weights are scaled so that activations stay near 1. `width` has each tensor's channels."""

    def __init__(self) -> None:
        super().__init__()
        self.width: dict[str, int] = {}
        self._rng = np.random.default_rng(0)

    def random(self, *shape: int, fan_in: float = 100) -> np.ndarray:
        return self._rng.standard_normal(shape, np.float32) / math.sqrt(fan_in)

    def node(self, op, *operands, width=None, **attributes):
        result = super().node(op, *operands, **attributes)
        first = operands[0]
        self.width[result] = width or (self.width.get(first, 0) if isinstance(first, str) else 0)
        return result

    def image(self, *shape: int) -> str:
        self.width["input"] = shape[1]
        return self.input(self.random(*shape, fan_in=1), "input")

    def linear_conv(self, x, width, side=1, stride=1, group=1, pad=None):
        shape = (self.width[x] // group, side, side)
        weights = self.random(width, *shape, fan_in=math.prod(shape) / 2)
        pads = [side // 2 if pad is None else pad] * 4
        strides = np.broadcast_to(stride, 2).tolist()
        window = {"kernel_shape": [side] * 2, "strides": strides, "pads": pads}
        return self.Conv(x, weights, self.random(width), group=group, width=width, **window)

    def conv(self, x, *arguments, **options):
        return self.Relu(self.linear_conv(x, *arguments, **options))

    def doubled(self, x, width, side):
        weights = self.random(self.width[x], width, side, side, fan_in=self.width[x] * side**2 / 8)
        window = {"kernel_shape": [side] * 2, "strides": [2, 2], "pads": [side // 2 - 1] * 4}
        return self.ConvTranspose(x, weights, self.random(width), width=width, **window)

    def pool(self, x, side=3, stride=2, op="MaxPool"):
        pads = [(side - 1) // 2] * 4
        return self.node(op, x, kernel_shape=[side] * 2, strides=[stride] * 2, pads=pads)

    def joined(self, *parts):
        return self.Concat(*parts, axis=1, width=sum(self.width[x] for x in parts))

    def split(self, x, *widths):
        parts = Net.node(self, "Split", x, i64(*widths), axis=1, outputs=len(widths))
        self.width |= zip(parts, widths, strict=True)
        return parts

    def dense(self, x, width):
        weights = self.random(self.width[x], width, fan_in=self.width[x])
        return self.Add(self.MatMul(x, weights, width=width), self.random(width))

    def affine(self, x):
        return 1 + self.random(self.width[x]), self.random(self.width[x])

    def gelu(self, x):
        erf = self.Erf(self.Div(x, np.float32(math.sqrt(2))))
        return self.Mul(self.Mul(x, self.Add(erf, np.float32(1))), np.float32(0.5))

    def stem(self, x):
        return self.pool(self.conv(x, 64, 7, 2))

    def residual(self, x, y, stride):
        same = stride == 1 and self.width[x] == self.width[y]
        return self.Relu(self.Add(y, x if same else self.linear_conv(x, self.width[y], 1, stride)))

    def classify(self, x):
        weights = self.random(1000, self.width[x], fan_in=self.width[x])
        self.Gemm(self.Flatten(self.GlobalAveragePool(x)), weights, self.random(1000), transB=1)


def grouped_conv(net: Layers, side: int = 224) -> None:
    """ResNeXt 32x4d."""
    x = net.stem(net.image(1, 3, side, side))
    for width, stride in [(128, 1), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1), (1024, 2)]:
        y = net.conv(net.conv(x, width), width, 3, stride, group=32)
        x = net.residual(x, net.linear_conv(y, 2 * width), stride)
    net.classify(x)


def depthwise7(net: Layers, side: int = 224) -> None:
    """ConvNeXt-T."""

    def channels_last(x: str, layers: Callable[[str], str] = lambda x: x) -> str:
        x = net.Transpose(x, perm=[0, 2, 3, 1])
        x = layers(net.LayerNormalization(x, *net.affine(x), epsilon=1e-6))
        return net.Transpose(x, perm=[0, 3, 1, 2])

    def mixed(x: str) -> str:
        y = net.dense(net.gelu(net.dense(x, 4 * net.width[x])), net.width[x])
        return net.Mul(y, net.random(net.width[x], fan_in=4))

    x = channels_last(net.linear_conv(net.image(1, 3, side, side), 96, 4, 4, pad=0))
    for width, blocks in [(96, 2), (192, 2), (384, 2), (768, 1)]:
        if width != net.width[x]:
            x = net.linear_conv(channels_last(x), width, 2, 2, pad=0)
        for _ in range(blocks):
            x = net.Add(x, channels_last(net.linear_conv(x, width, 7, group=width), mixed))
    net.classify(x)


def odd_sizes(net: Layers, side: int = 299) -> None:
    """Residual and inverted blocks, as pruning leaves them: no extent is a multiple of a vector."""
    x = net.conv(net.image(1, 3, side, side * 3 // 4 | 1), 23, 3, 2)
    for width, window in [(37, 3), (71, 5), (139, 3), (250, 5)]:
        x = net.residual(x, net.linear_conv(net.conv(x, width - 6, 3, 2), width, 3), 2)
        wide = 3 * width + 4
        y = net.conv(net.conv(x, wide), wide, window, group=wide)
        x = net.Add(x, net.linear_conv(y, width))
    net.classify(x)


def transposed_conv(net: Layers, side: int = 8) -> None:
    """The generator of DCGAN, from a map of 8x8 to an image of 128x128."""
    x = net.image(1, 512, side, side)
    for width in (256, 128, 64):
        x = net.Relu(net.doubled(x, width, 4))
    net.Tanh(net.doubled(x, 3, 4))


def long_sequence(net: Layers, tokens: int = 1024) -> None:
    """Two layers of BERT-mini, with layer norm and GELU in the pieces that exporters write."""
    width, heads, words = 256, 4, 8000

    def norm(x: str) -> str:
        centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
        variance = net.ReduceMean(net.Pow(centred, np.float32(2)), axes=[-1])
        scale, shift = net.affine(x)
        scaled = net.Div(centred, net.Sqrt(net.Add(variance, np.float32(1e-12))))
        return net.Add(net.Mul(scaled, scale), shift)

    def by_head(x: str, *order: int) -> str:
        return net.Transpose(net.Reshape(net.dense(x, width), i64(1, -1, heads, 64)), perm=order)

    ids = net.input(np.arange(tokens)[None] * 7919 % words, "input_ids")
    mask = net.input(np.int64(np.arange(tokens)[None] < 0.9 * tokens), "attention_mask")
    mask = net.Cast(net.Unsqueeze(mask, i64(1, 2)), to=onnx.TensorProto.FLOAT)
    mask = net.Mul(net.Sub(np.float32(1), mask), np.finfo(np.float32).min)
    x = net.Gather(net.random(words, width), ids, width=width)
    x = norm(net.Add(x, net.random(1, tokens, width)))
    for _ in range(2):
        scores = net.MatMul(by_head(x, 0, 2, 1, 3), by_head(x, 0, 2, 3, 1))
        weights = net.Softmax(net.Add(net.Div(scores, np.float32(8)), mask), axis=-1)
        y = net.Transpose(net.MatMul(weights, by_head(x, 0, 2, 1, 3)), perm=[0, 2, 1, 3])
        x = norm(net.Add(net.dense(net.Reshape(y, i64(1, -1, width), width=width), width), x))
        x = norm(net.Add(net.dense(net.gelu(net.dense(x, 4 * width)), width), x))


def batch_of_8(net: Layers, side: int = 128) -> None:
    """ResNet-10."""
    x = net.stem(net.image(8, 3, side, side))
    for width, stride in [(64, 1), (128, 2), (256, 2), (512, 2)]:
        x = net.residual(x, net.linear_conv(net.conv(x, width, 3, stride), width, 3), stride)
    net.classify(x)


def densenet(net: Layers, side: int = 224) -> None:
    def activated(x: str) -> str:
        return net.Relu(net.BatchNormalization(x, *net.affine(x), *reversed(net.affine(x))))

    x = net.stem(net.image(1, 3, side, side))
    for block, layers in enumerate((4, 6, 8)):
        if block:
            x = net.pool(net.linear_conv(activated(x), net.width[x] // 2), 2, op="AveragePool")
        parts = [x]
        for _ in range(layers):
            parts.append(net.linear_conv(net.conv(activated(x), 128), 32, 3))
            x = net.joined(*parts)
    net.classify(activated(x))


def inception(net: Layers, side: int = 224) -> None:
    """GoogLeNet, up to its fourth module."""
    x = net.conv(net.conv(net.stem(net.image(1, 3, side, side)), 64), 192, 3)
    for modules in (
        [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
        [(192, 96, 208, 16, 48, 64), (160, 112, 224, 24, 64, 64)],
    ):
        x = net.pool(x)
        for one, before_three, three, before_five, five, pooled in modules:
            x = net.joined(
                net.conv(x, one),
                net.conv(net.conv(x, before_three), three, 3),
                net.conv(net.conv(x, before_five), five, 5),
                net.conv(net.pool(x, stride=1), pooled),
            )
    net.classify(x)


def unet(net: Layers, side: int = 192) -> None:
    def level(x: str, width: int) -> str:
        x = net.conv(net.conv(x, width, 3), width, 3)
        if width == 128:
            return x
        below = net.doubled(level(net.pool(x, 2), 2 * width), width, 2)
        return net.conv(net.conv(net.joined(x, below), width, 3), width, 3)

    net.linear_conv(level(net.image(1, 3, side, side), 16), 2)


NETWORKS = {
    network.__name__: network
    for network in (
        *(grouped_conv, depthwise7, odd_sizes, transposed_conv, long_sequence, batch_of_8),
        *(densenet, inception, unet),
    )
}


def write(name: str, folder: Path, *size: int) -> None:
    """Writes NAME.onnx and NAME.npz. `size` replaces the image's side, or the count of tokens."""
    net = Layers()
    NETWORKS[name](net, *size)
    onnx.save(onnx.shape_inference.infer_shapes(net.model()), folder / f"{name}.onnx")
    np.savez(folder / f"{name}.npz", **net.feeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m apps.benchmarks.networks", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name in NETWORKS:
        write(name, folder)
        print(name)
