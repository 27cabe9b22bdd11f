"""Resizes one axis at a time, from tables of places and weights that fold into constants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from mlfc.errors import UnsupportedError
from mlfc.relay_ir.tensors.dim import capacity, greatest, is_dynamic, least
from mlfc.relay_ir.tensors.nn.taps import Taps, in_floats, nearest_taps, short_sum
from mlfc.relay_ir.tensors.operations import along, cast, where, with_item
from mlfc.relay_ir.tensors.tensor import Index, Tensor, compute, constant, primitive
from mlfc.tir import expr
from mlfc.tir.dtype import FLOAT32, FLOAT64, INDEX, DType
from mlfc.tir.expr import Expr

_TIE = 1e-6
"""How far rounding errors may move a coordinate that is meant to lie halfway between two pixels."""


class Alignment(Enum):
    """Where in the input element `i` of the result lies."""

    START = auto()
    """At `i / scale`."""
    CORNERS = auto()
    """Evenly from the first element to the last."""
    CENTRES = auto()
    """At `(i + 0.5) / scale - 0.5`."""
    CENTRES_OR_START = auto()
    """As `CENTRES`, but a lone element lies at 0."""
    CENTRES_FROM_EDGE = auto()
    """At `(i + 0.5) / scale`."""
    SYMMETRIC_CENTRES = auto()
    """As `CENTRES`, but both ends share what is lost in rounding the size."""


class Crop(NamedTuple):
    """The result spans this part of an axis, on which 0 is the first element and 1 the last."""

    start: Tensor
    end: Tensor


class Rounding(Enum):
    """Which one element a coordinate between two of them takes."""

    HALF_DOWN = auto()
    HALF_UP = auto()
    DOWN = auto()
    UP = auto()
    UP_IF_SHRINKING = auto()


_REPEATING = [
    (Alignment.START, Rounding.DOWN),
    (Alignment.START, Rounding.UP_IF_SHRINKING),
    (Alignment.CENTRES, Rounding.HALF_DOWN),
    (Alignment.CENTRES, Rounding.HALF_UP),
]
"""With these, growing by a whole factor repeats each element that often."""


class Interpolation(NamedTuple):
    """Blends the elements around a coordinate, with weights that are made to add up to 1."""

    taps: Callable[[Tensor, float], Taps]
    """`linear_taps` or `cubic_taps`."""
    antialias: bool = False
    """Whether the filter widens as much as an axis shrinks."""
    exclude_outside: bool = False
    """Whether taps beyond the ends are dropped. If not, they read the end elements."""


@dataclass(frozen=True)
class Scaling:
    """An axis that goes from `extent` elements to `size`."""

    axis: int
    extent: int
    size: int
    alignment: Alignment | Crop
    scale: float | Tensor | None = None
    """Where it is given apart from their ratio, which it need not equal. A tensor may vary."""

    @property
    def varies(self) -> bool:
        """Whether the scale changes from run to run."""
        unequal = self.scale is None and self.size != self.extent
        return isinstance(self.scale, Tensor) or (unequal and is_dynamic(self.size, self.extent))

    @property
    def fixed_scale(self) -> float:
        if self.varies:
            raise UnsupportedError(
                "antialias needs a scale that is the same in every run; give the sizes that the "
                "scale comes from one value each, with dims= or shapes= (--dim, --input-shapes)"
            )
        if self.scale is not None and not isinstance(self.scale, Tensor):
            return self.scale
        return 1.0 if self.size == self.extent else self.size / self.extent

    def scale_in(self, dtype: DType) -> Tensor | float:
        """The scale as an operand: a number if it is fixed, and else a scalar of that type."""
        if isinstance(self.scale, Tensor):
            return cast(self.scale, dtype)
        return constant(self.size, dtype) / self.extent if self.varies else self.fixed_scale

    @property
    def is_identity(self) -> bool:
        return not (isinstance(self.alignment, Crop) or self.varies) and self.fixed_scale == 1

    def coordinates(self, dtype: DType) -> Tensor:
        """Where in the input each element of the result lies."""
        at = compute([self.size], lambda i: expr.cast(i[0], dtype))
        last, gaps = self.extent - 1, self.size - 1
        if isinstance(self.alignment, Crop):
            start, end = (cast(x, dtype) for x in self.alignment)
            if not gaps:
                return (start + end) * 0.5 * last
            return start * last + at * (end - start) * last / gaps
        size = constant(self.size, dtype)
        scale = self.scale_in(dtype)
        centres = (at + 0.5) / scale
        match self.alignment:
            case Alignment.START:
                return at / scale
            case Alignment.CORNERS:
                return at * last / greatest(gaps, 1)
            case Alignment.CENTRES:
                return centres - 0.5
            case Alignment.CENTRES_OR_START:
                return (centres - 0.5) * least(gaps, 1)
            case Alignment.CENTRES_FROM_EDGE:
                return where(primitive("eq", scale, 1), at, centres) if self.varies else centres
            case Alignment.SYMMETRIC_CENTRES:
                return centres + (self.extent - size / scale) / 2 - 0.5


def resample(
    x: Tensor, scalings: Sequence[Scaling], method: Rounding | Interpolation, fill: float = 0.0
) -> Tensor:
    """`x` with those axes resized, in its own type. Where a `Crop` leaves it, there is `fill`."""
    scalings = [scaling for scaling in scalings if not scaling.is_identity]
    # onnxruntime works in float32, which decides the side of a whole number that one falls on.
    directed = method in (Rounding.DOWN, Rounding.UP, Rounding.UP_IF_SHRINKING)
    precision = FLOAT32 if directed else FLOAT64
    y = x if isinstance(method, Rounding) else in_floats(x)
    # Axes that shrink go first, and then the later ones, which cost most for each element.
    for scaling in sorted(scalings, key=lambda s: (capacity(s.size) > capacity(s.extent), -s.axis)):
        if isinstance(method, Rounding) and (times := _repeats(scaling, method)):
            y = _repeated(y, scaling.axis, times)
            continue
        at, extent = scaling.coordinates(precision), scaling.extent
        if isinstance(method, Rounding):
            y = pick(y, scaling.axis, nearest_taps(_rounded(at, method, scaling)).within(extent))
            continue
        wide = max(1 / scaling.fixed_scale, 1) if method.antialias and scaling.fixed_scale else 1
        taps = method.taps(at, wide)
        taps = taps.zero_outside(extent) if method.exclude_outside else taps
        y = _blend(y, scaling.axis, taps.normalized().within(extent))
    y = y if y.dtype == x.dtype else cast(primitive("round", y), x.dtype)
    for scaling in (s for s in scalings if isinstance(s.alignment, Crop)):
        at = along(scaling.coordinates(precision), scaling.axis, x.rank)
        outside = (at < 0) | (at > scaling.extent - 1)
        y = where(outside, cast(constant(fill), y.dtype), y)
    return y


def _repeats(scaling: Scaling, rounding: Rounding) -> int:
    """How often each element is repeated, if that is all that happens to an extent that varies."""
    if not is_dynamic(scaling.extent) or (scaling.alignment, rounding) not in _REPEATING:
        return 0
    times = scaling.size // scaling.extent
    is_whole = not is_dynamic(times) and scaling.size == scaling.extent * times
    return times if is_whole and scaling.scale in (None, times) else 0


def _repeated(x: Tensor, axis: int, times: int) -> Tensor:
    shape = with_item(x.shape, axis, x.shape[axis] * times)
    return compute(shape, lambda i: x[with_item(i, axis, i[axis] // times)])


def _rounded(at: Tensor, rounding: Rounding, scaling: Scaling) -> Tensor:
    match rounding:
        case Rounding.HALF_DOWN:
            return primitive("ceil", at - (0.5 + _TIE))
        case Rounding.HALF_UP:
            return primitive("floor", at + (0.5 + _TIE))
        case Rounding.UP_IF_SHRINKING if scaling.varies:
            shrinks = primitive("lt", scaling.scale_in(at.dtype), 1)
            return where(shrinks, primitive("ceil", at), primitive("floor", at))
        case Rounding.UP_IF_SHRINKING:
            return primitive("ceil" if scaling.fixed_scale < 1 else "floor", at)
    return primitive("ceil" if rounding is Rounding.UP else "floor", at)


def pick(x: Tensor, axis: int, taps: Taps) -> Tensor:
    """The elements at single taps. Repeating or skipping evenly needs no table, so is a view."""
    size, table = taps.places.shape[0], taps.places.value
    shape = with_item(x.shape, axis, size)
    if table is not None and table.size:
        places = table.ravel()
        first, repeats = int(places[0]), int(np.sum(places == places[0]))
        step = int(places[repeats]) - first if repeats < size else 0
        if np.array_equal(places, np.arange(size) // repeats * step + first):
            return compute(
                shape, lambda i: x[with_item(i, axis, i[axis] // repeats * step + first)]
            )
    return compute(
        shape, lambda i: x[with_item(i, axis, expr.cast(taps.places[i[axis], 0], INDEX))]
    )


def _blend(x: Tensor, axis: int, taps: Taps) -> Tensor:
    taps = Taps(taps.places, cast(taps.weights, x.dtype))

    def term(i: Index, tap: Expr) -> Expr:
        return taps.term((i[axis], tap), lambda place: x[with_item(i, axis, place)])

    return short_sum(with_item(x.shape, axis, taps.places.shape[0]), taps.count, term)
