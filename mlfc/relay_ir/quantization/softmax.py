"""Softmax of an 8-bit tensor, in integers."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlfc.relay_ir.quantization.scaled_sums import Term
from mlfc.relay_ir.quantization.stage_constants import StageConstants
from mlfc.tir.dtype import INDEX, INT32, INT64
from mlfc.tir.expr import ONE, TRUE, ZERO, Expr, Load, cast, const, op
from mlfc.tir.stage import Axis, Reduce, Stage, extents, make_axes, make_map, positions

_WEIGHT_BITS = 22
_SUM_BITS = 30
_RESULT_BITS = 20
_MIN_WEIGHT_BITS = 12


class IntegerSoftmax(NamedTuple):
    stages: list[Stage]
    result: Term


def integer_softmax(peak: Reduce, logits: Term, scope: StageConstants) -> IntegerSoftmax | None:
    """A softmax in integers, or None unless its logits have 8 bits and its rows are short enough.

    `peak` is the float softmax's first stage, and `logits` is what that reduces.

    The distance below the peak has 256 values, so its exponential comes from a table.
    """
    element = logits.element
    if element is None or element.dtype.bits != 8:
        return None
    if logits.scale.size > 1 or logits.zero.size > 1 or logits.scale.item() <= 0:
        return None
    bits = min(_WEIGHT_BITS, _SUM_BITS - math.prod(extents(peak.over)).bit_length())
    if bits < _MIN_WEIGHT_BITS:
        return None
    weights = np.exp(-np.arange(256) * logits.scale.item())

    top = replace(peak, outputs=(replace(peak.output, dtype=element.dtype),), values=(element,))
    row, stages = positions(peak.axes), [top]
    distance = cast(top.output[row], INT32) - logits.steps
    # Beyond the sizes of a run the peak is no peak, and yet the table may be read.
    entry = cast(distance if peak.needed is TRUE else distance & 255, INDEX)
    if peak.where is TRUE or bits == _WEIGHT_BITS:
        weight = scope.table(np.rint(weights * 2**bits), INT32)[entry]
    else:
        # A shorter row has finer weights, as it has when compiled for that length.
        stages.append(count := _summed(peak, const(1, INT32)))
        finer = np.arange(bits, _WEIGHT_BITS + 1)
        shorter = (count.output[row] < 1 << _SUM_BITS - int(x) for x in finer[1:])
        level = sum((op("select", x, ONE, ZERO) for x in shorter), ZERO)
        weight = scope.table(np.rint(np.outer(2.0**finer, weights)), INT32)[level, entry]
    total = _summed(peak, weight)
    share = cast(weight, INT64) * (1 << _RESULT_BITS) / cast(total.output[row], INT64)

    # The peak's operand is indexed by its kept and reduced axes in the order of the result.
    source = peak.value
    assert isinstance(source, Load)
    axes = make_axes(source.buffer.shape)
    own = {x: axis for x, axis in zip(source.indices, axes, strict=True) if isinstance(x, Axis)}
    result = replace(make_map("softmax", axes, cast(share, INT32)), domain=peak.needed)
    result = result.substituted(dict(own.items()))
    steps = result.output[positions(axes)]
    scale = np.array(2.0**-_RESULT_BITS)
    return IntegerSoftmax([*stages, total, result], Term(steps, 0, 1 << _RESULT_BITS, scale=scale))


def _summed(peak: Reduce, value: Expr) -> Reduce:
    output = replace(peak.output, dtype=INT32)
    return replace(peak, outputs=(output,), values=(value,), reducer="add")
