"""onnxruntime's own forms of operators that ONNX has, or has since gained."""

from collections.abc import Sequence

from mlfc.frontend.onnx.ops.contributed import contributed, of_floats, standard
from mlfc.frontend.onnx.registry import Results
from mlfc.relay_ir.tensors.operations import move_axis
from mlfc.relay_ir.tensors.tensor import Tensor, constant, expect


def _integers(x: Tensor) -> Tensor:
    expect(x.dtype.kind == "int", f"a position cannot be {x.dtype}")
    return x


@contributed("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return standard("Trilu", x, k and _integers(k), upper=upper)


@contributed("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor,
    *,
    align_corners: int = 0, mode: str = "bilinear", padding_mode: str = "zeros",
) -> Tensor:  # fmt: skip
    operands = of_floats(x), of_floats(grid)
    return standard(
        "GridSample", *operands, align_corners=align_corners, mode=mode, padding_mode=padding_mode
    )


@contributed("ExpandDims")
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return standard("Unsqueeze", x, _integers(axis))


@contributed("GatherND")
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    return standard("GatherND", x, _integers(indices))


@contributed("Range")
def range_of(
    start: Tensor, limit: Tensor, delta: Tensor | None = None, *, results: Results
) -> Tensor:
    delta = delta or constant(1, start.dtype)
    expect(start.dtype == limit.dtype == delta.dtype, "its inputs differ in type")
    return standard("Range", start, limit, delta, results=results)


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
    y = standard(
        "MaxPool", move_axis(x, -1, 1), kernel_shape=kernel_shape, auto_pad=auto_pad,
        ceil_mode=ceil_mode, dilations=dilations, pads=pads, strides=strides,
    )  # fmt: skip
    return move_axis(y, 1, -1)
