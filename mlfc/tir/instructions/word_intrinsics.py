"""Intrinsic rules for the primitives on words of packed integers, and for `mul_high`."""

from collections.abc import Sequence
from functools import partial, reduce

from mlfc.tir.dtype import INT16, INT32, INT64
from mlfc.tir.expr import Const, Expr, Load, Op, cast, load, op
from mlfc.tir.instructions.intrinsics import Rule, intrinsic


def _field(word: Expr, bits: int, number: int) -> Expr:
    """A signed field of a word."""
    return op("shr", op("shl", word, 32 - bits * (number + 1)), 32 - bits)


def _join(fields: Sequence[Expr]) -> Expr:
    bits = 32 // len(fields)
    parts = [x & ((1 << bits) - 1) for x in fields]
    return reduce(Expr.__or__, (op("shl", x, bits * n) if n else x for n, x in enumerate(parts)))


def _consecutive(fields: Sequence[Expr]) -> Load | None:
    """One load of all the fields, if they lie side by side in memory."""
    found = []
    for field in fields:
        match field:
            case Op("cast", (Load(buffer, (index,), mask=None),)):
                match index:
                    case Op("ramp", (base, Const(stride))) if stride == len(fields):
                        index = base
                found.append((buffer, index))
    if len(found) < len(fields) or found[0][1].dtype.lanes > 1:
        return None
    buffer, first = found[0]
    if any(place != (buffer, first + n) for n, place in enumerate(found)):
        return None
    lanes = fields[0].dtype.lanes * len(fields)
    return load(buffer, [op("ramp", first, 1, dtype=first.dtype.with_lanes(lanes))])


def pack_by_loading(*fields: Expr, widening: bool = True) -> Expr | None:
    """The words as one load, if their fields lie side by side in memory."""
    elements = _consecutive(fields)
    if elements is None:
        return None
    if elements.dtype.bits * len(fields) == 32:
        return op("bitcast", elements, dtype=fields[0].dtype)
    is_halves = widening and len(fields) == 2
    return op("bitcast", cast(elements, INT16), dtype=fields[0].dtype) if is_halves else None


def _dot(count: int, a: Expr, b: Expr) -> Expr:
    bits = 32 // count
    return reduce(Expr.__add__, (_field(a, bits, n) * _field(b, bits, n) for n in range(count)))


for _name in ("pack8", "pack16"):
    intrinsic(_name)(lambda *fields: _join(fields))
    intrinsic(_name, "llvm")(pack_by_loading)
intrinsic("pack8", "arm-dsp")(pack_by_loading)
intrinsic("even_bytes")(lambda x: op("pack16", _field(x, 8, 0), _field(x, 8, 2)))
intrinsic("odd_bytes")(lambda x: op("pack16", _field(x, 8, 1), _field(x, 8, 3)))
intrinsic("both_bytes")(lambda x: op("pack16", *(_field(cast(x, INT32), 8, n) for n in (0, 1))))
intrinsic("dot2")(partial(_dot, 2))
intrinsic("dot4")(partial(_dot, 4))
intrinsic("dot2", "llvm")(lambda a, b: op("pmaddwd", a, b) if a.dtype.lanes > 1 else None)


@intrinsic("pack16", "arm-dsp")
def _pack_halves(low: Expr, high: Expr) -> Expr | None:
    loaded = pack_by_loading(low, high, widening=False)
    if loaded is not None or low.dtype.lanes > 1 or isinstance(low, Const):
        return loaded
    return None if isinstance(high, Const) else op("arm_pkhbt", low, high)


def _pair_sums(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    p, q, r, s = ((_field(a, 8, n) & 255) * _field(b, 8, n) for n in range(4))
    return p + q, r + s


intrinsic("dot4u")(lambda a, b: op("add", *_pair_sums(a, b)))


def _clipped_sums(a: Expr, b: Expr) -> list[Expr]:
    return [op("max", op("min", x, 2**15 - 1), -(2**15)) for x in _pair_sums(a, b)]


intrinsic("dot4u_clipped")(lambda a, b: op("add", *_clipped_sums(a, b)))
intrinsic("dot_pairs")(lambda a, b: op("pack16", *_clipped_sums(a, b)))
intrinsic("add16")(
    lambda a, b: op("pack16", *(_field(a, 16, n) + _field(b, 16, n) for n in (0, 1)))
)


@intrinsic("add16", "llvm")
def _add_halves(a: Expr, b: Expr) -> Expr:
    x, y = (op("bitcast", v, dtype=INT16.with_lanes(2 * a.dtype.lanes)) for v in (a, b))
    return op("bitcast", x + y, dtype=a.dtype)


def _in_widths(instruction: str, widths: Sequence[int]) -> Rule:
    return lambda *args: op(instruction, *args) if args[0].dtype.lanes in widths else None


for _feature, _lanes in (("ssse3", 4), ("avx2", 8), ("avx512bw", 16)):
    intrinsic("dot4u_clipped", _feature)(_in_widths("pmaddubsw", [_lanes]))
    intrinsic("dot_pairs", _feature)(_in_widths("pmaddubsw_pairs", [_lanes]))


def _accumulating(primitive: str, instruction: str, widths: Sequence[int]) -> Rule:
    def rule(total: Expr, term: Expr) -> Expr | None:
        fits = isinstance(term, Op) and term.name == primitive and term.dtype.lanes in widths
        return op(instruction, total, *term.args) if fits else None

    return rule


intrinsic("add", "avx512vnni")(_accumulating("dot4u", "vpdpbusd", (4, 8, 16)))
intrinsic("add", "avxvnni")(_accumulating("dot4u", "vpdpbusd", (4, 8)))
intrinsic("add", "dotprod")(_accumulating("dot4", "sdot", (4,)))


@intrinsic("mul_high")
def _mul_high(a: Expr, b: Expr) -> Expr:
    match a, b:
        case Op("cast", (short,)), Const(factor) if short.dtype == INT16 and factor % 2**16 == 0:
            return op("shr", a * int(factor >> 16) + 2**15, 16)
    return cast(op("shr", cast(a, INT64) * cast(b, INT64) + (1 << 31), 32), INT32)


@intrinsic("mul_high", "sse4.1")
def _mul_high_in_pairs(a: Expr, b: Expr) -> Expr | None:
    """x86 multiplies the even lanes into double words, and so takes the odd ones in a second go."""
    if a.dtype.lanes % 4:
        return None
    x, y = (op("bitcast", v, dtype=INT64.with_lanes(a.dtype.lanes // 2)) for v in (a, b))
    products = (
        op("shr", p, 32) * op("shr", q, 32) + (1 << 31)
        for p, q in ((op("shl", x, 32), op("shl", y, 32)), (x, y))
    )
    return op("zip_odd", *(op("bitcast", v, dtype=a.dtype) for v in products))
