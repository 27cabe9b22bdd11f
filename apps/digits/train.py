"""Trains a small convolutional network on scikit-learn's digits and writes it as ONNX.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from the
UCI Machine Learning Repository.
"""

import math
from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from sklearn.datasets import load_digits

Array = NDArray[np.float64]
Weights = dict[str, Array]

FOLDER = Path(__file__).parent
HELD_OUT = 200
EPOCHS = 40
BATCH = 32
MAX_INK = 16  # A pixel counts the inked dots in a 4x4 block of the scan.
LAYERS = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "dense": (10, 32 * 2 * 2)}


def windows(x: Array) -> Array:
    """The zero-padded 3x3 neighbourhood of each pixel of an NCHW array, as two more axes."""
    return sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), axis=(2, 3))


def convolve(x: Array, kernel: Array) -> Array:
    return np.einsum("nchwij,ocij->nohw", windows(x), kernel, optimize=True)


def block(x: Array, weights: Weights, layer: str) -> tuple[Array, Array]:
    """Convolution, ReLU and 2x2 max pooling. Also gives a mask of the values that got through."""
    y = convolve(x, weights[f"{layer}.weight"]) + weights[f"{layer}.bias"][:, None, None]
    n, c, h, w = y.shape
    pooled = y.reshape(n, c, h // 2, 2, w // 2, 2).max(axis=(3, 5)).clip(min=0)
    return pooled, y == upsample(pooled)


def upsample(x: Array) -> Array:
    return x.repeat(2, axis=2).repeat(2, axis=3)


def gradients(weights: Weights, images: Array, labels: NDArray[np.int64]) -> Weights:
    """The gradient of the mean cross-entropy for each weight."""
    first, first_mask = block(images, weights, "conv1")
    second, second_mask = block(first, weights, "conv2")
    features = second.reshape(len(images), -1)
    logits = features @ weights["dense.weight"].T + weights["dense.bias"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))

    d_logits = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels]) / len(images)
    d_conv2 = upsample((d_logits @ weights["dense.weight"]).reshape(second.shape)) * second_mask
    transposed = weights["conv2.weight"].transpose(1, 0, 2, 3)[:, :, ::-1, ::-1]
    d_conv1 = upsample(convolve(d_conv2, transposed)) * first_mask

    result = {"dense.weight": d_logits.T @ features, "dense.bias": d_logits.sum(axis=0)}
    for layer, x, d_y in [("conv1", images, d_conv1), ("conv2", first, d_conv2)]:
        result[f"{layer}.weight"] = np.einsum("nchwij,nohw->ocij", windows(x), d_y, optimize=True)
        result[f"{layer}.bias"] = d_y.sum(axis=(0, 2, 3))
    return result


def train(images: Array, labels: NDArray[np.int64], rng: np.random.Generator) -> Weights:
    """Stochastic gradient descent with momentum, from He's initialisation."""
    weights = {}
    for layer, shape in LAYERS.items():
        weights[f"{layer}.weight"] = rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
        weights[f"{layer}.bias"] = np.zeros(shape[0])
    velocity = {name: np.zeros_like(value) for name, value in weights.items()}
    for epoch in range(EPOCHS):
        rate = 0.03 * (1 - epoch / EPOCHS)
        for batch in np.array_split(rng.permutation(len(images)), len(images) // BATCH):
            for name, gradient in gradients(weights, images[batch], labels[batch]).items():
                velocity[name] = 0.9 * velocity[name] - rate * gradient
                weights[name] += velocity[name]
    return weights


def to_onnx(weights: Weights) -> onnx.ModelProto:
    nodes: list[onnx.NodeProto] = []

    def append(op: str, name: str, **attributes: object) -> None:
        source = nodes[-1].output[0] if nodes else "image"
        parameters = [f"{name}.weight", f"{name}.bias"] if name in LAYERS else []
        nodes.append(helper.make_node(op, [source, *parameters], [name], name, **attributes))

    for i in (1, 2):
        append("Conv", f"conv{i}", kernel_shape=[3, 3], pads=[1, 1, 1, 1])
        append("Relu", f"relu{i}")
        append("MaxPool", f"pool{i}", kernel_shape=[2, 2], strides=[2, 2])
    append("Flatten", "features")
    append("Gemm", "dense", transB=1)
    append("Softmax", "probabilities")
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 1, 8, 8])],
        [helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, [1, 10])],
        [numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    rng = np.random.default_rng(0)
    digits = load_digits()
    images = digits.images[:, None] / MAX_INK
    held_out, training = np.split(rng.permutation(len(images)), [HELD_OUT])
    weights = train(images[training], digits.target[training], rng)
    onnx.save(to_onnx(weights), FOLDER / "digits.onnx")
    np.savez_compressed(
        FOLDER / "samples.npz",
        images=images[held_out].astype(np.float32),
        labels=digits.target[held_out].astype(np.uint8),
    )
    print(f"Wrote digits.onnx, trained on {len(training)} images, and {HELD_OUT} held-out samples.")


if __name__ == "__main__":
    main()
