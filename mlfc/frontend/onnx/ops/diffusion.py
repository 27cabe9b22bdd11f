"""The operators that onnxruntime's optimiser leaves in a diffusion model, with channels last."""

from collections.abc import Sequence

from mlfc.frontend.common.arguments import fitting, one_of
from mlfc.frontend.onnx.ops.activation import gelu, swish
from mlfc.frontend.onnx.ops.contributed import biased, contributed, of_floats, standard
from mlfc.frontend.onnx.ops.convolution import conv
from mlfc.frontend.onnx.ops.indexing import split_along
from mlfc.relay_ir.tensors.operations import move_axis, reshape
from mlfc.relay_ir.tensors.tensor import Tensor, expect


@contributed("BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return biased(biased(of_floats(x), bias), skip)


@contributed("BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    expect(x.rank == 3, f"{x.shape} is not a batch of sequences")
    values, gates = split_along(biased(of_floats(x), bias), 2, [x.shape[2] // 2] * 2)
    return values * gelu(gates)


@contributed("GroupNorm")
def group_norm(
    x: Tensor, gamma: Tensor, beta: Tensor,
    *,
    activation: int, groups: int, channels_last: int = 1, epsilon: float = 1e-5,
) -> Tensor:  # fmt: skip
    expect(x.rank == 4, f"{x.shape} is not a batch of images")
    x = move_axis(x, 3, 1) if channels_last else x
    y = standard(
        "GroupNormalization", of_floats(x), gamma, beta, num_groups=groups, epsilon=epsilon
    )
    y = swish(y) if one_of(activation, "activation", 0, 1) else y
    return move_axis(y, 1, 3) if channels_last else y


@contributed("SkipGroupNorm")
def skip_group_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, skip: Tensor, bias: Tensor | None = None,
    *,
    activation: int, groups: int, channels_last: int = 1, epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    one_of(channels_last, "channels_last", 1)
    skip = reshape(skip, (skip.shape[0], 1, 1, skip.shape[1])) if skip.rank == 2 else skip
    total = biased(x + fitting(skip, x), bias)
    y = group_norm(total, gamma, beta, activation=activation, groups=groups, epsilon=epsilon)
    return y, total


@contributed("NhwcConv")
def nhwc_conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:  # fmt: skip
    """The filters have their channels last too."""
    expect(x.rank == w.rank > 2, f"filters of shape {w.shape} do not suit {x.shape}")
    y = conv(
        move_axis(of_floats(x), -1, 1), move_axis(w, -1, 1), bias,
        auto_pad=auto_pad, dilations=dilations, group=group,
        kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    return move_axis(y, 1, -1)
