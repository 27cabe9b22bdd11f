"""Resize and Upsample."""

import functools
import math
from collections.abc import Sequence

from mlfc.errors import ModelError
from mlfc.frontend.common import arguments
from mlfc.frontend.common.arguments import axes_in, one_of
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.bounds import value_bounds
from mlfc.relay_ir.tensors.dim import capacity, is_dynamic
from mlfc.relay_ir.tensors.nn.resize import (
    Alignment,
    Crop,
    Interpolation,
    Rounding,
    Scaling,
    resample,
)
from mlfc.relay_ir.tensors.nn.taps import cubic_taps, linear_taps
from mlfc.relay_ir.tensors.operations import cast, maximum, minimum, reshape, take
from mlfc.relay_ir.tensors.tensor import Shape, Tensor, constant, expect, require
from mlfc.tir.dtype import FLOAT32, INT64

_CROP = "tf_crop_and_resize"
_ALIGNMENTS = {
    "half_pixel": Alignment.CENTRES,
    "half_pixel_symmetric": Alignment.SYMMETRIC_CENTRES,
    "pytorch_half_pixel": Alignment.CENTRES_OR_START,
    "tf_half_pixel_for_nn": Alignment.CENTRES_FROM_EDGE,
    "align_corners": Alignment.CORNERS,
    "asymmetric": Alignment.START,
}
_ROUNDINGS = {
    "round_prefer_floor": Rounding.HALF_DOWN,
    "round_prefer_ceil": Rounding.HALF_UP,
    "floor": Rounding.DOWN,
    "ceil": Rounding.UP,
}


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
    one_of(transform, "coordinate_transformation_mode", *_ALIGNMENTS, _CROP)
    one_of(mode, "mode", "nearest", "linear", "cubic")
    one_of(nearest_mode, "nearest_mode", *_ROUNDINGS)
    chosen = axes_in(axes or range(x.rank), x.rank)
    most = [bound[n] for n in chosen] if bound and len(bound) == x.rank else None
    targets = _targets([x.shape[n] for n in chosen], scales, sizes, keep_aspect_ratio_policy, most)
    crops = _crops(roi, len(chosen)) if transform == _CROP else [None] * len(chosen)
    scalings = [
        Scaling(axis, x.shape[axis], size, crop or _ALIGNMENTS[transform], scale)
        for axis, (size, scale), crop in zip(chosen, targets, crops, strict=True)
    ]
    if mode == "nearest":
        rounding = _ROUNDINGS[nearest_mode] if opset >= 11 else Rounding.UP_IF_SHRINKING
        return resample(x, scalings, rounding, extrapolation_value)
    taps = linear_taps if mode == "linear" else functools.partial(cubic_taps, a=cubic_coeff_a)
    method = Interpolation(taps, bool(antialias), bool(exclude_outside))
    return resample(x, scalings, method, extrapolation_value)


@onnx_op("Upsample")
def upsample(
    x: Tensor,
    scales: Tensor | Sequence[float],
    *,
    mode: str = "nearest",
    bound: Shape | None = None,
) -> Tensor:
    factors = scales if isinstance(scales, Tensor) else constant(scales, FLOAT32)
    return resize(x, factors, mode="linear" if mode == "bilinear" else mode, opset=10, bound=bound)


def _targets(
    extents: Sequence[int],
    scales: Tensor | None,
    sizes: Tensor | None,
    policy: str,
    bound: Sequence[int] | None,
) -> list[tuple[int, float | Tensor | None]]:
    """The new extent and the scale of each axis, which is None if it is just the extents' ratio."""
    given = [x for x in (scales, sizes) if x is not None and x.size]
    expect(len(given) == 1, "it needs either scales or sizes")
    expect(
        tuple(map(int, given[0].shape)) == (len(extents),),
        f"it needs {len(extents)} scales or sizes",
    )
    if given[0] is scales:
        factors = given[0]
        require((factors > 0) & (factors < math.inf), "its scales are not all positive numbers")
        each = [_scale(factors, n) for n in range(len(extents))]
        return [
            (_scaled(extents[n], x, bound[n] if bound else None), x) for n, x in enumerate(each)
        ]
    pairs = list(zip(arguments.sizes(given[0], "sizes", bound), extents, strict=True))
    for size, extent in pairs:
        fits = size == extent or ((is_dynamic(size) or size >= 0) and capacity(extent) > 0)
        expect(fits, f"an extent of {extent} cannot become {size}")
    one_of(policy, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return [(size, None) for size, _ in pairs]
    if any(is_dynamic(*pair) for pair in pairs):
        shares = (constant(size, FLOAT32) / constant(extent, FLOAT32) for size, extent in pairs)
        common = functools.reduce(minimum if policy == "not_larger" else maximum, shares)
        most = [capacity(size) for size, _ in pairs] if policy == "not_larger" else bound
        rounded = (common * constant(extent, FLOAT32) + 0.5 for extent in extents)
        return [(_truncated(x, most[n] if most else None), common) for n, x in enumerate(rounded)]
    ratios = [1.0 if size == extent else size / extent for size, extent in pairs]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(extent * scale + 0.5), scale) for extent in extents]


def _scale(scales: Tensor, at: int) -> float | Tensor:
    """A number if it is the same in every run, as twice a size over that size is."""
    if scales.value is not None:
        return float(scales.value[at])
    scale = reshape(take(scales, 0, range(at, at + 1)), ())
    low, high = value_bounds(scale[()])
    return float(low) if low == high and 0 < low < math.inf else scale


def _scaled(extent: int, scale: float | Tensor, bound: int | None) -> int:
    """The product is rounded to float32, and then down. Where it is exact, it stays a formula."""
    if not isinstance(scale, Tensor):
        above, below = scale.as_integer_ratio()
        if below == 1 or capacity(extent) * above < 2**24:
            return extent * above // below
    return _truncated(constant(extent, FLOAT32) * scale, bound)


def _truncated(size: Tensor, bound: int | None) -> int:
    return arguments.sizes(cast(size, INT64), "size", None if bound is None else [bound])[0]


def _crops(roi: Tensor | None, count: int) -> list[Crop | None]:
    if roi is None or roi.shape != (2 * count,):
        raise ModelError(f"its roi must have {2 * count} elements")
    ends = [take(roi, 0, range(n, n + 1)) for n in range(2 * count)]
    return list(map(Crop, ends[:count], ends[count:]))
