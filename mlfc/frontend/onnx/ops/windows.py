"""Reads the attributes that give a convolution or a pool its window."""

from collections.abc import Sequence

from mlfc.frontend.common.arguments import one_of
from mlfc.relay_ir.tensors.nn.window import Padding, Same, Window, make_window
from mlfc.relay_ir.tensors.tensor import Tensor, expect

_AUTO_PADS = {"VALID": None, "SAME_UPPER": Same.MORE_AFTER, "SAME_LOWER": Same.MORE_BEFORE}


def padding_of(pads: Sequence[int] | None, auto_pad: str = "NOTSET") -> Padding:
    """What the two attributes mean. `pads` lists every axis's start, and then every axis's end."""
    if one_of(auto_pad or "NOTSET", "auto_pad", "NOTSET", *_AUTO_PADS) != "NOTSET":
        return _AUTO_PADS[auto_pad]
    pads = pads or ()
    rank, odd = divmod(len(pads), 2)
    expect(not odd, f"its pads {list(pads)} are not two for each spatial axis")
    return list(zip(pads[:rank], pads[rank:], strict=True))


def window_over(
    x: Tensor,
    size: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Window:
    """The window that the attributes slide over the spatial axes of `x`."""
    padding = padding_of(pads, auto_pad)
    return make_window(x.shape[2:], size, strides, dilations, padding, overhang=bool(ceil_mode))


def window_size(w: Tensor, kernel_shape: Sequence[int] | None) -> tuple[int, ...]:
    """The spatial extents of the weights, which `kernel_shape` may only repeat."""
    size = tuple(map(int, w.shape[2:]))
    expect(tuple(kernel_shape or size) == size, f"kernel_shape is not the weights' {size}")
    return size
