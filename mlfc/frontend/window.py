"""The geometry of a window that slides over an image, as convolutions and pools have it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from mlfc.frontend.arguments import expect, one_of
from mlfc.relay_ir.dim import capacity, greatest, least
from mlfc.relay_ir.library import padded_to
from mlfc.relay_ir.tensor import Index, Tensor, compute, reduce
from mlfc.tir.expr import Expr, op
from mlfc.tir.indexing import ceil_div, ravel, round_up, unravel
from mlfc.tir.visit import conjunction

_FEW_CHANNELS = 16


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


@dataclass(frozen=True)
class _Phases:
    """Sorts a slide's taps by where they fall between two strides.

    Tap `phase + step * count` of position `cell - step * lag` falls on the same pixel at every
    step. So a cell and a phase name a pixel, and the steps list just the taps that reach it.
    """

    slide: Slide

    @property
    def spacing(self) -> int:
        """Taps fall only on the multiples of this."""
        return math.gcd(self.slide.stride, self.slide.dilation)

    @property
    def count(self) -> int:
        return self.slide.stride // self.spacing

    @property
    def lag(self) -> int:
        return self.slide.dilation // self.spacing

    @property
    def steps(self) -> int:
        return ceil_div(self.slide.size, self.count)

    @property
    def first_cell(self) -> int:
        slide = self.slide
        return ceil_div(slide.before - (self.count - 1) * slide.dilation, slide.stride)

    @property
    def cells(self) -> int:
        return ceil_div(self.slide.before + self.slide.extent, self.slide.stride) - self.first_cell

    def source(self, cell: Expr, phase: Expr, step: Expr) -> tuple[Expr, Expr, Expr]:
        """The position, the tap, and whether both exist."""
        at, tap = cell + self.first_cell - step * self.lag, phase + step * self.count
        return at, tap, (at >= 0) & (at < self.slide.count) & (tap < self.slide.size)

    def locate(self, pixel: Expr) -> tuple[Expr, Expr, Expr]:
        """The cell, the phase, and whether there are such."""
        slide, padded = self.slide, pixel + self.slide.before
        phase = padded // self.spacing * pow(self.lag, -1, self.count) % self.count
        cell = padded // slide.stride - phase * slide.dilation // slide.stride
        return cell - self.first_cell, phase, padded % self.spacing < 1


def in_whole_steps(w: Tensor, window: Window) -> Tensor:
    """Weights with room for the taps that `overlap_add` skips, so that a schedule can pack them."""
    size = [round_up(slide.size, _Phases(slide).count) for slide in window.slides]
    return padded_to(w, (*w.shape[:2], *size))


def overlap_add(
    window: Window,
    batch: int,
    channels: Sequence[int],
    over: Sequence[int],
    term: Callable[[Index, Index], Expr],
) -> Tensor:
    """The image of shape `(batch, *extents, *channels)` to which each tap of each position adds.

    What it adds is the sum of `term((n, *position, *channel), (*tap, *r))` for `r` within `over`.
    """
    axes, rank = [_Phases(slide) for slide in window.slides], len(window.slides)

    counts, whole = [x.count for x in axes], all(x.slide.size % x.count == 0 for x in axes)
    # Each phase follows its cell, which makes the sums an image. But a few channels would leave
    # most of a vector empty, and so take the phases beside them, if those read the same data.
    merged = bool(over) and whole and math.prod(channels) == channels[-1] < _FEW_CHANNELS

    def place(n: Expr, cells: Index, phases: Index, channel: Index) -> Index:
        if merged:
            return (n, *cells, ravel([*phases, *channel], [*counts, *channels]))
        return (n, *chain.from_iterable(zip(cells, phases, strict=True)), *channel)

    def parts(i: Index) -> tuple[Index, Index, Index]:
        if merged:
            last = unravel(i[-1], [*counts, *channels])
            return i[1:-1], last[:rank], last[rank:]
        return i[1 : 1 + 2 * rank : 2], i[2 : 2 + 2 * rank : 2], i[1 + 2 * rank :]

    def sources(i: Index, r: Index) -> tuple[Index, ...]:
        return tuple(zip(*map(_Phases.source, axes, *parts(i)[:2], r), strict=True))

    def added(i: Index, r: Index) -> Expr:
        at, tap, _ = sources(i, r)
        return term((i[0], *at, *parts(i)[2]), (*tap, *r[rank:]))

    shape = (batch, *(n for x in axes for n in (x.cells, x.count)), *channels)
    if merged:
        shape = (batch, *(x.cells for x in axes), math.prod([*counts, *channels]))
    steps = (*(x.steps for x in axes), *over)
    sums = reduce("add", shape, steps, added, lambda i, r: conjunction([*sources(i, r)[2]]))

    def pixel(i: Index) -> Expr:
        cells, phases, reached = zip(*map(_Phases.locate, axes, i[1:]), strict=True)
        value = sums[place(i[0], cells, phases, i[1 + rank :])]
        return op("guard", conjunction([*reached]), value, 0)

    return compute((batch, *window.extents, *channels), pixel)
