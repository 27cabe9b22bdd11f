"""Turns a gather of nearby elements in a fixed pattern into one load and a shuffle."""

from dataclasses import replace

import numpy as np

from mlfc.tir.dtype import BOOL, INDEX, Array
from mlfc.tir.expr import ZERO, Const, Expr, Load, Op, const, load, op
from mlfc.tir.instructions.word_intrinsics import pack_by_loading
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.stmt import Function, all_expressions, map_exprs
from mlfc.tir.visit import loads, replace_node, rewrite_loads, walk

_MAX_VECTORS = 4
"""How many vectors the elements may be spread over."""
_DIVISIONS = {"floordiv": np.floor_divide, "mod": np.mod}


class PickGathers(FunctionPass):
    """Replaces each gather of nearby elements by one load and a `pick` of its lanes.

    The load is masked to the elements that are picked, so it never leaves the buffer.
    """

    def run(self, function: Function) -> Function:
        if not any(map(_is_gather, loads(*all_expressions(function.body)))):
            return function
        return replace(function, body=map_exprs(function.body, _without_gathers))


def _without_gathers(expr: Expr) -> Expr:
    """The fields of words are gathers too, but together they may be one plain load."""
    for node in list(walk(expr, reading=True)):
        is_word = isinstance(node, Op) and node.name in ("pack8", "pack16") and node.dtype.lanes > 1
        if is_word and (whole := pack_by_loading(*node.args)) is not None:
            expr = replace_node(expr, node, whole)
    return rewrite_loads(expr, _picked)


def _is_gather(access: Load) -> bool:
    match access.indices:
        case (Op("ramp", (_, Const(1))),):
            return False
    return access.dtype.lanes > 1 and access.mask is None


def _picked(gather: Load) -> Expr:
    parts = _separated(gather.indices[0]) if _is_gather(gather) else None
    if parts is None or np.ptp(parts[1]) >= _MAX_VECTORS * gather.dtype.lanes:
        return gather
    base, offsets = parts
    picks = (offsets - offsets.min()).tolist()
    width = 1 << max(1, max(picks).bit_length())
    flags = (const(lane in picks, BOOL) for lane in range(width))
    span = op("ramp", base + int(offsets.min()), 1, dtype=INDEX.with_lanes(width))
    whole = load(gather.buffer, [span], op("vector", *flags, dtype=BOOL.with_lanes(width)))
    return op("pick", whole, *map(const, picks), dtype=gather.dtype)


def _separated(index: Expr) -> tuple[Expr, Array] | None:
    """A vector of indices as a scalar, plus a number for each lane."""
    lanes = np.arange(index.dtype.lanes)
    match index:
        case Op("broadcast", (base,)):
            return base, lanes * 0
        case Op("ramp", (base, Const(stride))):
            return base, lanes * stride
        case Op("add", (a, b)) if (left := _separated(a)) and (right := _separated(b)):
            return left[0] + right[0], left[1] + right[1]
        case Op(name, (a, Op("broadcast", (Const(number),)))) if parts := _separated(a):
            base, offsets = parts
            if name == "mul":
                return base * number, offsets * number
            if name in _DIVISIONS and isinstance(base, Const) and number > 0:
                return ZERO, _DIVISIONS[name](base.value + offsets, number)
    return None
