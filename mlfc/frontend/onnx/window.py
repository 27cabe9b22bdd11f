"""The geometry of a window that slides over an image, as convolutions and pools have it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlfc.frontend.common.arguments import expect, one_of
from mlfc.relay_ir.tensors.dim import capacity, greatest, least
from mlfc.tir.expr import Expr
from mlfc.tir.indexing import ceil_div
from mlfc.tir.visit import conjunction


@dataclass(frozen=True)
class Slide:
    """A window along one axis of `extent`, which takes `count` positions."""

    extent: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int = 0

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1


@dataclass(frozen=True)
class Window:
    slides: tuple[Slide, ...]

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(slide.size for slide in self.slides)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(slide.count for slide in self.slides)

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(slide.extent for slide in self.slides)

    def source(self, at: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
        """Where in the image a tap of the window falls."""
        parts = zip(at, tap, self.slides, strict=True)
        return [i * slide.stride + k * slide.dilation - slide.before for i, k, slide in parts]

    def inside(self, at: Sequence[Expr], tap: Sequence[Expr], *, padded: bool = False) -> Expr:
        return conjunction(
            [
                (i >= -slide.before * padded) & (i < slide.extent + slide.after * padded)
                for i, slide in zip(self.source(at, tap), self.slides, strict=True)
            ]
        )


def make_window(
    image: Sequence[int],
    size: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
    ceil_mode: int = 0,
) -> Window:
    slides = []
    for slide in _as_given(image, size, strides, dilations, pads, auto_pad):
        extent, stride, reach = slide.extent, slide.stride, slide.reach
        if auto_pad.startswith("SAME"):
            total = (ceil_div(extent, stride) - 1) * stride + reach - extent
            slide = _padded(slide, total, auto_pad)
        travel = slide.before + extent + slide.after - reach
        count = (ceil_div(travel, stride) if ceil_mode else travel // stride) + 1
        # A last position that rounding up adds counts only if it starts before the end padding.
        if ceil_mode:
            count = least(count, greatest(count - 1, ceil_div(slide.before + extent, stride)))
        expect(capacity(count) > 0, f"a window of {reach} does not fit in {extent}")
        slides.append(replace(slide, count=greatest(count, 0)))
    return Window(tuple(slides))


def make_transposed_window(
    counts: Sequence[int],
    size: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
    output_padding: Sequence[int] | None,
    output_shape: Sequence[int] | None,
) -> Window:
    """The window that takes `counts` positions, over an image whose extents follow from that."""
    rank, slides = len(counts), []
    extras = output_padding or [0] * rank
    expect(len(extras) == rank and min(extras, default=0) >= 0, f"output_padding is {extras}")
    expect(len(output_shape or counts) == rank, f"output_shape is {output_shape}")
    for axis, slide in enumerate(_as_given(counts, size, strides, dilations, pads, auto_pad)):
        covered = (counts[axis] - 1) * slide.stride + slide.reach + extras[axis]
        extent = covered - slide.before - slide.after
        if output_shape or auto_pad.startswith("SAME"):
            extent = output_shape[axis] if output_shape else counts[axis] * slide.stride
            slide = _padded(slide, covered - extent, auto_pad)
        expect(capacity(extent) > 0, f"its result would have an extent of {extent}")
        slides.append(replace(slide, extent=greatest(extent, 0), count=counts[axis]))
    return Window(tuple(slides))


def _as_given(
    image: Sequence[int],
    size: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
) -> list[Slide]:
    """The slides that the attributes spell out, with no count yet."""
    rank = len(image)
    auto_pad = one_of(
        auto_pad or "NOTSET", "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"
    )
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    lengths = {len(size), len(strides), len(dilations), len(pads) / 2}
    expect(rank > 0 and lengths == {rank}, f"its window does not suit {rank} spatial axes")
    expect(min(*size, *strides, *dilations) > 0 <= min(pads), "its window is not positive")
    axes = zip(image, size, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Slide(*fields) for fields in axes]


def _padded(slide: Slide, total: int, auto_pad: str) -> Slide:
    total = greatest(total, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(slide, before=before, after=total - before)
