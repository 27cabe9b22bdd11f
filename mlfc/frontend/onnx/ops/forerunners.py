"""onnxruntime's own forms of operators that ONNX has, or has since gained."""

from collections.abc import Sequence

from mlfc.frontend.onnx.ops import arrangement, indexing, sampling, shape
from mlfc.frontend.onnx.ops.contributed import contributed
from mlfc.frontend.onnx.ops.pooling import max_pool
from mlfc.relay_ir.tensors.operations import move_axis
from mlfc.relay_ir.tensors.tensor import Shape, Tensor, constant, expect

contributed("Trilu")(arrangement.trilu)
contributed("GridSample")(sampling.grid_sample)
contributed("ExpandDims")(shape.unsqueeze)


@contributed("GatherND")
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    expect(indices.dtype.kind == "int", f"its indices cannot be {indices.dtype}")
    return indexing.gather_nd(x, indices)


@contributed("Range")
def range_of(
    start: Tensor, limit: Tensor, delta: Tensor | None = None, *, bound: Shape | None
) -> Tensor:
    delta = delta or constant(1, start.dtype)
    expect(start.dtype == limit.dtype == delta.dtype, "its inputs differ in type")
    return shape.range_of(start, limit, delta, bound=bound)


@contributed("NhwcMaxPool")
def nhwc_max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    expect(x.rank > 2, f"{x.shape} is not a batch of images")
    y = max_pool(
        move_axis(x, -1, 1), kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode,
        dilations=dilations, pads=pads, strides=strides,
    )  # fmt: skip
    assert isinstance(y, Tensor)
    return move_axis(y, 1, -1)
