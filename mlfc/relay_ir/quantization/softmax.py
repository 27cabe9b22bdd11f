"""Softmax of an 8-bit tensor, in integers."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlfc.relay_ir.quantization.fixed import Term
from mlfc.relay_ir.quantization.scope import Scope
from mlfc.tir.dtype import INDEX, INT32, INT64
from mlfc.tir.expr import cast
from mlfc.tir.stage import Axis, Reduce, Stage, make_map, positions
from mlfc.tir.visit import substitute

_WEIGHT_BITS = 22
_RESULT_BITS = 20
_MIN_WEIGHT_BITS = 12


class IntegerSoftmax(NamedTuple):
    stages: list[Stage]
    result: Term


def integer_softmax(peak: Reduce, logits: Term, scope: Scope) -> IntegerSoftmax | None:
    """`peak` is the float softmax's first stage, and `logits` is what that reduces.

    The distance below the peak has 256 values, so its exponential comes from a table.
    """
    element = logits.element
    if element is None or element.dtype.bits != 8:
        return None
    count = math.prod(axis.extent for axis in peak.over)
    bits = min(_WEIGHT_BITS, 30 - count.bit_length())
    if logits.scale.size > 1 or logits.zero.size > 1 or logits.scale.item() <= 0:
        return None
    if bits < _MIN_WEIGHT_BITS:
        return None
    table = scope.table(np.rint(np.exp(-np.arange(256) * logits.scale.item()) * 2**bits), INT32)

    top = replace(peak, outputs=(replace(peak.output, dtype=element.dtype),), values=(element,))
    row = positions(peak.axes)
    weight = table[cast(cast(top.output[row], INT32) - logits.steps, INDEX)]
    total = replace(
        peak, outputs=(replace(peak.output, dtype=INT32),), values=(weight,), reducer="add"
    )
    share = cast(weight, INT64) * (1 << _RESULT_BITS) / cast(total.output[row], INT64)

    # The peak's operand is indexed by its kept and reduced axes in the order of the result.
    (source,) = peak.loads
    axes = [Axis(f"i{n}", extent) for n, extent in enumerate(source.buffer.shape)]
    own = {x: axis for x, axis in zip(source.indices, axes, strict=True) if isinstance(x, Axis)}
    result = make_map("softmax", axes, substitute(cast(share, INT32), dict(own.items())))
    steps = result.output[positions(axes)]
    scale = np.array(2.0**-_RESULT_BITS)
    return IntegerSoftmax([top, total, result], Term(steps, 0, 1 << _RESULT_BITS, scale=scale))
