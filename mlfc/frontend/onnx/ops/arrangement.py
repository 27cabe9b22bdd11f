"""Operators that move blocks between axes, or that set elements by their position."""

from collections.abc import Sequence

from mlfc.frontend.common.arguments import axis_in, one_of, sizes
from mlfc.frontend.onnx.protos import element_type
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.operations import (
    may_divide,
    reshape,
    scalar,
    transpose,
    with_item,
    with_sizes,
)
from mlfc.relay_ir.tensors.tensor import Index, Shape, Tensor, compute, expect
from mlfc.tir.dtype import INT64
from mlfc.tir.expr import Expr, cast, const, op

_BLOCKS = "nchywx"
"""The axes of an image cut into blocks, where `y` and `x` run within a block."""
_STACKED = {"DCR": "nyxchw", "CRD": "ncyxhw"}


def _rearranged(x: Tensor, old: str, new: str, extents: Sequence[int]) -> Tensor:
    """`extents` are in the order of `_BLOCKS`."""
    split = reshape(x, [extents[_BLOCKS.index(axis)] for axis in old])
    return transpose(split, [old.index(axis) for axis in new])


@onnx_op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    expect(
        x.rank == 4 and blocksize > 0 and may_divide(blocksize**2, x.shape[1]),
        f"the channels of {x.shape} do not fill blocks of {blocksize}",
    )
    n, c, h, w = with_item(x.shape, 1, x.shape[1] // blocksize**2)
    x = with_sizes(x, {1: c * blocksize**2})
    stacked = _STACKED[one_of(mode, "mode", *_STACKED)]
    y = _rearranged(x, stacked, _BLOCKS, (n, c, h, blocksize, w, blocksize))
    return reshape(y, (n, c, h * blocksize, w * blocksize))


@onnx_op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    expect(
        x.rank == 4 and all(may_divide(blocksize, n) for n in x.shape[2:]),
        f"{x.shape} does not divide into blocks of {blocksize}",
    )
    (n, c), (h, w) = x.shape[:2], (extent // blocksize for extent in x.shape[2:])
    x = with_sizes(x, {2: h * blocksize, 3: w * blocksize})
    stacked = _STACKED[one_of(mode, "mode", *_STACKED)]
    y = _rearranged(x, _BLOCKS, stacked, (n, c, h, blocksize, w, blocksize))
    return reshape(y, (n, c * blocksize**2, h, w))


def _diagonal(i: Index) -> Expr:
    return cast(i[-1] - i[-2], INT64)


@onnx_op("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    expect(x.rank == 2, f"{x.shape} is not a matrix")
    wanted = x.dtype if dtype is None else element_type(dtype)
    return compute(x.shape, lambda i: cast(op("eq", _diagonal(i), k), wanted))


@onnx_op("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    expect(x.rank >= 2, f"{x.shape} is not a stack of matrices")
    edge = const(0, INT64) if k is None else scalar(k)

    def element(i: Index) -> Expr:
        return op("select", _diagonal(i) >= edge if upper else _diagonal(i) <= edge, x[i], 0)

    return compute(x.shape, element)


@onnx_op("OneHot")
def one_hot(
    indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, bound: Shape | None
) -> Tensor:
    values = with_sizes(values, {0: 2})
    expect(depth.size == 1 and values.shape == (2,), "it needs one depth and two values")
    axis = axis_in(axis, indices.rank + 1)
    (extent,) = sizes(depth, "depth", bound and bound[axis : axis + 1])

    def element(i: Index) -> Expr:
        index = cast(indices[with_item(i, axis)], INT64)
        is_hot = op("eq", op("select", index < 0, index + extent, index), cast(i[axis], INT64))
        return op("select", is_hot, values[1], values[0])

    return compute((*indices.shape[:axis], extent, *indices.shape[axis:]), element)
