"""Defines FlowNet's correlation layer in Python, and finds with it how far an image has moved."""

import numpy as np
from onnx import ModelProto, TensorProto, helper

import mlfc
from mlfc import tensor as T

SHAPE, RADIUS, SHIFT = (8, 24, 32), 3, (2, -1)


def correlation_type(a: T.TensorType, b: T.TensorType, *, radius: int) -> T.TensorType:
    if a != b or len(a.shape) != 3:
        raise ValueError("the inputs must be two like images of channels, rows and columns")
    return T.TensorType((2 * radius + 1, 2 * radius + 1, *a.shape[1:]), a.dtype)


@mlfc.register_op("Correlation", domain="com.example", type_relation=correlation_type)
def correlation(a: T.Tensor, b: T.Tensor, *, radius: int = 1) -> T.Tensor:
    """How well each pixel of `a` matches each pixel of `b` that is within `radius` of it."""
    channels, height, width = a.shape

    def term(dy, dx, y, x, c):
        return a[c, y, x] * b[c, y + dy - radius, x + dx - radius]

    def inside(dy, dx, y, x, c):
        row, column = y + dy - radius, x + dx - radius
        return (row >= 0) & (row < height) & (column >= 0) & (column < width)

    shape = 2 * radius + 1, 2 * radius + 1, height, width
    return T.reduce("sum", shape, [channels], term, where=inside) / channels


def make_model() -> ModelProto:
    nodes = [
        helper.make_node("Correlation", ["a", "b"], ["cost"], domain="com.example", radius=RADIUS),
        helper.make_node("Relu", ["cost"], ["match"]),
    ]
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, SHAPE) for name in "ab"]
    outputs = [helper.make_tensor_value_info("match", TensorProto.FLOAT, None)]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.example", 1)]
    return helper.make_model(
        helper.make_graph(nodes, "flow", inputs, outputs), opset_imports=opsets
    )


def main() -> None:
    library = mlfc.build(make_model())
    print("kernels:", ", ".join(kernel.name for kernel in library.module.kernels))
    image = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    match = mlfc.load(library).run({"a": image, "b": np.roll(image, SHIFT, (1, 2))})["match"]
    dy, dx = np.unravel_index(match.sum((2, 3)).argmax(), match.shape[:2])
    print(f"the image moved by {dy - RADIUS} rows and {dx - RADIUS} columns")


if __name__ == "__main__":
    main()
