"""Intrinsic rules for WebAssembly and for 32-bit Arm's NEON."""

from mlfc.tir.dtype import FLOAT32, INT8, INT16, INT32
from mlfc.tir.encoding import bitcast
from mlfc.tir.expr import Expr, cast, op
from mlfc.tir.instructions.intrinsics import intrinsic

_WHOLE = 2.0**23
"""From here on every float32 is an integer, so adding this to a smaller one rounds it."""


@intrinsic("fma", "relaxed-simd")
def _fuse_where_fast(a: Expr, b: Expr, c: Expr) -> Expr | None:
    """WebAssembly's engine fuses it if its processor can. A strict one would be a library call."""
    return op("fmuladd", a, b, c) if a.dtype.is_float else None


@intrinsic("dot2", "simd128")
def _dot_of_halves(a: Expr, b: Expr) -> Expr | None:
    return op("dot_i16x8", a, b) if a.dtype.lanes == 4 else None


@intrinsic("both_bytes", "simd128")
def _widen_bytes(pairs: Expr) -> Expr:
    octets = op("bitcast", pairs, dtype=INT8.with_lanes(2 * pairs.dtype.lanes))
    return op("bitcast", cast(octets, INT16), dtype=INT32.with_lanes(pairs.dtype.lanes))


@intrinsic("round", "armv7-neon")
def _round_by_adding(x: Expr) -> Expr | None:
    """ARMv7 has no instruction for it, and would call the C library for each lane."""
    if x.dtype.scalar != FLOAT32:
        return None
    size, sign = op("abs", x), bitcast(x, INT32) & -(2**31)
    rounded = bitcast(bitcast(size + _WHOLE - _WHOLE, INT32) | sign, FLOAT32)
    return op("select", size < _WHOLE, rounded, x)
