"""Resize, one axis at a time, from tables of places and weights that fold into constants."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mlfc.errors import ModelError
from mlfc.frontend.common import arguments
from mlfc.frontend.common.arguments import axes_in, expect, known, one_of
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.frontend.onnx.taps import (
    Taps,
    cubic_taps,
    in_floats,
    linear_taps,
    nearest_taps,
    short_sum,
)
from mlfc.relay_ir.tensors.dim import capacity, greatest, is_dynamic, least
from mlfc.relay_ir.tensors.operations import along, cast, take, where, with_item
from mlfc.relay_ir.tensors.tensor import Index, Shape, Tensor, compute, constant, primitive
from mlfc.tir import expr
from mlfc.tir.dtype import FLOAT32, FLOAT64, INDEX, INT64, DType
from mlfc.tir.expr import Expr

_CROP = "tf_crop_and_resize"
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", _CROP),
)
_TIE = 1e-6
"""How far rounding errors may move a coordinate that is meant to lie halfway between two pixels."""
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: primitive("ceil", x - (0.5 + _TIE)),
    "round_prefer_ceil": lambda x: primitive("floor", x + (0.5 + _TIE)),
    "floor": lambda x: primitive("floor", x),
    "ceil": lambda x: primitive("ceil", x),
}


@dataclass(frozen=True)
class _Scaling:
    """An axis that goes from `extent` elements to `size`. `scale` need not be their ratio."""

    axis: int
    extent: int
    size: int
    scale: float | None
    """None where it is their ratio, and that varies from run to run."""
    crop: tuple[Tensor, Tensor] | None

    @property
    def fixed_scale(self) -> float:
        return self.size / self.extent if self.scale is None else self.scale

    def coordinates(self, transform: str, dtype: DType) -> Tensor:
        """Where in the input each element of the result lies."""
        at, last, gaps = (
            compute([self.size], lambda i: expr.cast(i[0], dtype)),
            self.extent - 1,
            self.size - 1,
        )
        if self.crop:
            start, end = (cast(x, dtype) for x in self.crop)
            if not gaps:
                return (start + end) * 0.5 * last
            return start * last + at * (end - start) * last / gaps
        size = constant(self.size, dtype)
        scale = size / self.extent if self.scale is None else self.scale
        centres = (at + 0.5) / scale
        match transform:
            case "pytorch_half_pixel":
                return (centres - 0.5) * least(gaps, 1)
            case "align_corners":
                return at * last / greatest(gaps, 1)
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return centres
            case "half_pixel_symmetric":
                return centres + (self.extent - size / scale) / 2 - 0.5
        return centres - 0.5


@onnx_op("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
    bound: Shape | None = None,
) -> Tensor:
    transform = coordinate_transformation_mode
    if opset < 11:
        roi, scales, transform = None, roi, "asymmetric"
    one_of(transform, "coordinate_transformation_mode", *_TRANSFORMS)
    one_of(mode, "mode", "nearest", "linear", "cubic")
    one_of(nearest_mode, "nearest_mode", *_ROUNDINGS)
    chosen = axes_in(axes or range(x.rank), x.rank)
    most = [bound[n] for n in chosen] if bound and len(bound) == x.rank else None
    targets = _targets([x.shape[n] for n in chosen], scales, sizes, keep_aspect_ratio_policy, most)
    crops = _crops(roi, len(chosen)) if transform == _CROP else [None] * len(chosen)
    scalings = [
        _Scaling(axis, x.shape[axis], size, scale, crop)
        for axis, (size, scale), crop in zip(chosen, targets, crops, strict=True)
        if scale != 1 or crop
    ]
    # onnxruntime works in float32, which decides the side of a whole number that one falls on.
    directed = mode == "nearest" and (opset < 11 or nearest_mode in ("floor", "ceil"))
    precision = FLOAT32 if directed else FLOAT64
    y = x if mode == "nearest" else in_floats(x)
    # Axes that shrink go first, and then the later ones, which cost most for each element.
    for scaling in sorted(scalings, key=lambda s: (capacity(s.size) > capacity(s.extent), -s.axis)):
        at, extent = scaling.coordinates(transform, precision), scaling.extent
        if mode == "nearest":
            rounding = (
                nearest_mode if opset >= 11 else "ceil" if scaling.fixed_scale < 1 else "floor"
            )
            y = _pick(y, scaling.axis, nearest_taps(_ROUNDINGS[rounding](at)).within(extent))
            continue
        wide = max(1 / scaling.fixed_scale, 1) if antialias and scaling.fixed_scale else 1
        taps = linear_taps(at, wide) if mode == "linear" else cubic_taps(at, wide, cubic_coeff_a)
        taps = taps.zero_outside(extent) if exclude_outside else taps
        y = _blend(y, scaling.axis, taps.normalized().within(extent))
    y = y if y.dtype == x.dtype else cast(primitive("round", y), x.dtype)
    for scaling in (s for s in scalings if s.crop):
        at = along(scaling.coordinates(transform, precision), scaling.axis, x.rank)
        outside = (at < 0) | (at > scaling.extent - 1)
        y = where(outside, cast(constant(extrapolation_value), y.dtype), y)
    return y


@onnx_op("Upsample")
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    factors = scales if isinstance(scales, Tensor) else constant(scales, FLOAT32)
    return resize(x, factors, mode="linear" if mode == "bilinear" else mode, opset=10)


def _targets(
    extents: Sequence[int],
    scales: Tensor | None,
    sizes: Tensor | None,
    policy: str,
    bound: Sequence[int] | None,
) -> list[tuple[int, float | None]]:
    """The new extent and the scale of each axis."""
    given = [x for x in (scales, sizes) if x is not None and x.size]
    expect(len(given) == 1, "it needs either scales or sizes")
    expect(given[0].shape == (len(extents),), f"it needs {len(extents)} scales or sizes")
    if given[0] is scales:
        factors = known(given[0], "scales")
        expect(bool(np.all((factors > 0) & np.isfinite(factors))), f"its scales are {factors}")
        return [(_scaled(n, x), x) for n, x in zip(extents, map(float, factors), strict=True)]
    pairs = list(zip(arguments.sizes(given[0], "sizes", bound), extents, strict=True))
    for size, extent in pairs:
        fits = size == extent or ((is_dynamic(size) or size >= 0) and capacity(extent) > 0)
        expect(fits, f"an extent of {extent} cannot become {size}")
    one_of(policy, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return [(size, _ratio(size, extent)) for size, extent in pairs]
    ratios = [1.0 if size == extent else size / extent for size, extent in pairs]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(extent * scale + 0.5), scale) for extent in extents]


def _scaled(extent: int, scale: float) -> int:
    """The product is rounded to float32, and then down. Where it is exact, it stays a formula."""
    above, below = scale.as_integer_ratio()
    if below == 1 or capacity(extent) * above < 2**24:
        return extent * above // below
    return arguments.sizes(cast(constant(extent, FLOAT32) * scale, INT64), "size")[0]


def _ratio(size: int, extent: int) -> float | None:
    if size == extent:
        return 1.0
    return None if is_dynamic(size, extent) else size / extent


def _crops(roi: Tensor | None, count: int) -> list[tuple[Tensor, Tensor] | None]:
    if roi is None or roi.shape != (2 * count,):
        raise ModelError(f"its roi must have {2 * count} elements")
    ends = [take(roi, 0, range(n, n + 1)) for n in range(2 * count)]
    return list(zip(ends[:count], ends[count:], strict=True))


def _pick(x: Tensor, axis: int, taps: Taps) -> Tensor:
    """Repeating or skipping elements evenly needs no table, and so is a view."""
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
