"""The geometry of a window that slides over an image, as convolutions and pools have it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from mlfc.relay_ir.tensors.dim import capacity, greatest, is_dynamic, least
from mlfc.relay_ir.tensors.tensor import expect
from mlfc.tir.expr import Expr
from mlfc.tir.indexing import ceil_div
from mlfc.tir.visit import conjunction


class Same(Enum):
    """Padding that gives each stride a position. The two differ in how they split an odd total."""

    MORE_AFTER = auto()
    MORE_BEFORE = auto()


Padding = Same | Sequence[tuple[int, int]] | None
"""A rule, or the widths before and after each axis, or no padding."""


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

    @property
    def may_pass_the_end(self) -> bool:
        """False if the count is just that of the positions which end within the extent."""
        return self.count != greatest(
            (self.before + self.extent - self.reach) // self.stride + 1, 0
        )


@dataclass(frozen=True)
class Window:
    """A slide along each spatial axis of an image."""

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

    def unpadded(self) -> "Window":
        return Window(tuple(replace(slide, before=0, after=0) for slide in self.slides))

    def source(self, at: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
        """Where in the image a tap of the window falls."""
        parts = zip(at, tap, self.slides, strict=True)
        return [i * slide.stride + k * slide.dilation - slide.before for i, k, slide in parts]

    def inside(self, at: Sequence[Expr], tap: Sequence[Expr], *, padded: bool = False) -> Expr:
        def on_axis(i: Expr, slide: Slide) -> Expr:
            begun = i >= -slide.before * padded
            if is_dynamic(slide.extent) and not slide.may_pass_the_end:
                return begun
            return begun & (i < slide.extent + slide.after * padded)

        return conjunction([*map(on_axis, self.source(at, tap), self.slides)])


def make_window(
    image: Sequence[int],
    size: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    padding: Padding = None,
    *,
    overhang: bool = False,
) -> Window:
    """The window over those extents. With `overhang`, its last position may pass the padding."""
    slides = []
    for slide in _as_given(image, size, strides, dilations, padding):
        extent, stride, reach = slide.extent, slide.stride, slide.reach
        if isinstance(padding, Same):
            total = (ceil_div(extent, stride) - 1) * stride + reach - extent
            slide = _padded(slide, total, padding)
        travel = slide.before + extent + slide.after - reach
        count = (ceil_div(travel, stride) if overhang else travel // stride) + 1
        # A last position that rounding up adds counts only if it starts before the end padding.
        if overhang:
            count = least(count, greatest(count - 1, ceil_div(slide.before + extent, stride)))
        expect(capacity(count) > 0, f"a window of {reach} does not fit in {extent}")
        slides.append(replace(slide, count=greatest(count, 0)))
    return Window(tuple(slides))


def make_transposed_window(
    counts: Sequence[int],
    size: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    padding: Padding = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> Window:
    """The window that takes `counts` positions, over an image whose extents follow from that.

    `output_padding` lengthens each axis at its end. `output_shape` gives the extents outright, and
    the padding is then what they leave, with more before unless it is `Same.MORE_AFTER`.
    """
    rank, slides = len(counts), []
    extras = output_padding or [0] * rank
    expect(len(extras) == rank and min(extras, default=0) >= 0, f"output_padding is {extras}")
    expect(len(output_shape or counts) == rank, f"output_shape is {output_shape}")
    for axis, slide in enumerate(_as_given(counts, size, strides, dilations, padding)):
        covered = (counts[axis] - 1) * slide.stride + slide.reach + extras[axis]
        extent = covered - slide.before - slide.after
        if output_shape or isinstance(padding, Same):
            extent = output_shape[axis] if output_shape else counts[axis] * slide.stride
            slide = _padded(slide, covered - extent, padding)
        expect(capacity(extent) > 0, f"its result would have an extent of {extent}")
        slides.append(replace(slide, extent=greatest(extent, 0), count=counts[axis]))
    return Window(tuple(slides))


def _as_given(
    image: Sequence[int],
    size: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    padding: Padding,
) -> list[Slide]:
    """The slides, with no count yet, and no padding unless its widths are given."""
    rank = len(image)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = [(0, 0)] * rank if not padding or isinstance(padding, Same) else padding
    lengths = {len(size), len(strides), len(dilations), len(pads)}
    expect(rank > 0 and lengths == {rank}, f"its window does not suit {rank} spatial axes")
    expect(
        min(*size, *strides, *dilations) > 0 <= min(map(min, pads)), "its window is not positive"
    )
    axes = zip(image, size, strides, dilations, *zip(*pads, strict=True), strict=True)
    return [Slide(*fields) for fields in axes]


def _padded(slide: Slide, total: int, padding: Padding) -> Slide:
    total = greatest(total, 0)
    before = total // 2 if padding is Same.MORE_AFTER else total - total // 2
    return replace(slide, before=before, after=total - before)
