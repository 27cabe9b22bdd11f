"""The geometry of a window that slides over an image, as convolutions and pools have it."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlfc.frontend.arguments import expect, one_of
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
    count: int


@dataclass(frozen=True)
class Window:
    slides: tuple[Slide, ...]

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(slide.size for slide in self.slides)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(slide.count for slide in self.slides)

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
    rank = len(image)
    one_of(auto_pad, "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    lengths = {len(size), len(strides), len(dilations), len(pads) / 2}
    expect(rank > 0 and lengths == {rank}, f"its window does not suit {rank} spatial axes")
    expect(min(*size, *strides, *dilations) > 0 <= min(pads), "its window is not positive")
    slides = []
    for axis, extent in enumerate(image):
        stride, reach = strides[axis], (size[axis] - 1) * dilations[axis] + 1
        before, after = (pads[axis], pads[axis + rank]) if auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            total = max(0, (ceil_div(extent, stride) - 1) * stride + reach - extent)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        travel = before + extent + after - reach
        count = (ceil_div(travel, stride) if ceil_mode else travel // stride) + 1
        # A last position that rounding up adds counts only if it starts before the end padding.
        if ceil_mode and (count - 1) * stride >= before + extent:
            count -= 1
        expect(count > 0, f"a window of {reach} does not fit in {extent}")
        slides.append(Slide(extent, size[axis], stride, dilations[axis], before, after, count))
    return Window(tuple(slides))
