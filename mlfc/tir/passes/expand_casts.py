"""Spells out the casts that a target's own conversions would get wrong."""

import math
from dataclasses import replace

from mlfc.tir.dtype import INDEX, INT32, DType
from mlfc.tir.encoding import bitcast, decode, narrowed, storage_type
from mlfc.tir.expr import Expr, Op, cast, const, op
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.stmt import Function, map_exprs
from mlfc.tir.visit import rewriter


class ExpandCasts(FunctionPass):
    """Converts 16-bit floats through their bits, and makes casts from floats to integers saturate.

    It leaves `raw_cast`, which truncates a float that is in range. Indices must have 32 bits.
    """

    def run(self, function: Function) -> Function:
        return replace(function, body=map_exprs(function.body, rewriter(_expanded)))


def _expanded(node: Expr) -> Expr:
    match node:
        case Op("cast", (x,)) if x.dtype.encoding:
            return _expanded(cast(decode(bitcast(x, storage_type(x.dtype)), x.dtype), node.dtype))
        case Op("cast", (x,)) if node.dtype.encoding:
            return bitcast(narrowed(x, node.dtype), node.dtype)
        case Op("cast", (x,)) if x.dtype.is_float and node.dtype == INDEX:
            return cast(_saturated(x, INT32), INDEX)
        case Op("cast", (x,)) if x.dtype.is_float and node.dtype.kind in ("int", "uint"):
            return _saturated(x, node.dtype)
    return node


def _saturated(x: Expr, dtype: DType) -> Expr:
    least, greatest = dtype.limits
    # Both bounds are powers of two, which every float type holds exactly.
    above = x >= math.ldexp(1, int(greatest).bit_length())
    inside = op("select", above, const(greatest, dtype), op("raw_cast", x, dtype=dtype))
    return op("select", op("ne", x, x), 0, op("select", x <= least, least, inside))
