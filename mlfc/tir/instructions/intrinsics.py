"""Rules that rewrite a primitive into what a back end can print, by primitive and target.

A target names its keys from the most specific on, such as `("llvm", "default")`. A primitive takes
the first rule that has a result for its operands, and stays as it is if none has.

The default rules leave four `raw_` primitives, which are C's operators with C's undefined cases.
"""

from collections.abc import Callable, Sequence
from functools import partial

from mlfc.tir.dtype import BFLOAT16, BOOL, FLOAT16, FLOAT32, DType
from mlfc.tir.encoding import decode, encode, narrowed, storage_type
from mlfc.tir.expr import Const, Expr, Op, call, const, op
from mlfc.tir.instructions import approximations
from mlfc.tir.primitives import LIBRARY_FUNCTIONS

Rule = Callable[..., Expr | None]
"""From a primitive's operands to what replaces it, or to None if the rule does not serve them."""
_RULES: dict[str, dict[str, Rule]] = {}


def intrinsic(primitive: str, target: str = "default") -> Callable[[Rule], Rule]:
    """A decorator that makes a function the rule for a primitive, under one key of a target."""

    def register(rule: Rule) -> Rule:
        _RULES.setdefault(primitive, {})[target] = rule
        return rule

    return register


def apply_rule(node: Op, keys: Sequence[str]) -> Expr | None:
    """The result of the first rule under `keys` that has one for the node, or else None."""
    rules = _RULES.get(node.name, {})
    for key in keys if rules else ():
        rule = rules.get(key)
        if rule and (result := rule(*node.args)) is not None:
            return result
    return None


def _libm(name: str, *args: Expr) -> Expr:
    return call(name + ("f" if args[0].dtype.bits == 32 else ""), args[0].dtype, *args)


def _in_float32(approximate: Callable[[Expr], Expr], x: Expr) -> Expr | None:
    return approximate(x) if x.dtype.scalar == FLOAT32 else None


def _periodic(name: str, x: Expr) -> Expr | None:
    """Only a vector that holds a huge angle calls the library."""
    if (usual := _in_float32(getattr(approximations, name), x)) is None:
        return None
    huge = ~(op("abs", x) <= approximations.MAX_ANGLE)
    some = op("reduce_or", huge, dtype=BOOL) if x.dtype.lanes > 1 else huge
    return op("select", huge, op("guard", some, _libm(name, x), x), usual)


for _name in LIBRARY_FUNCTIONS:
    intrinsic(_name)(partial(_libm, _name))
for _name in ("exp", "erf", "tanh"):
    intrinsic(_name, "llvm")(partial(_in_float32, getattr(approximations, _name)))
for _name in ("sin", "cos"):
    intrinsic(_name, "llvm")(partial(_periodic, _name))


intrinsic("decoded")(lambda value, *_: value)
intrinsic("from_half")(lambda x: decode(x, FLOAT16))
intrinsic("to_half")(lambda x: encode(x, FLOAT16))
intrinsic("round_float16")(lambda x: decode(encode(x, FLOAT16), FLOAT16))
intrinsic("round_bfloat16")(lambda x: decode(narrowed(x, BFLOAT16), BFLOAT16))


def _converting(instruction: str, dtype: DType, x: Expr) -> Expr:
    return op(instruction, x, dtype=dtype.with_lanes(x.dtype.lanes))


for _feature in ("f16c", "neon", "armv7-vfp4"):
    intrinsic("from_half", _feature)(partial(_converting, "extend_half", FLOAT32))
    intrinsic("to_half", _feature)(partial(_converting, "truncate_to_half", storage_type(FLOAT16)))


@intrinsic("fma", "no-fma")
def _multiply_then_add(a: Expr, b: Expr, c: Expr) -> Expr:
    return a * b + c


@intrinsic("fma", "fused")
def _fuse_float32(a: Expr, b: Expr, c: Expr) -> Expr | None:
    """A microcontroller may have no instructions for float64."""
    return op("fused", a, b, c) if a.dtype.scalar == FLOAT32 else None


@intrinsic("fma")
def _integer_fma(a: Expr, b: Expr, c: Expr) -> Expr | None:
    return None if a.dtype.is_float else a * b + c


def _constant(x: Expr) -> float | None:
    match x:
        case Const(value) | Op("broadcast", (Const(value),)):
            return float(value)
    return None


def _extreme(name: str, a: Expr, b: Expr) -> Expr:
    """A comparison with NaN is false, so each `select` falls to the operand that may be NaN."""

    def pick(x: Expr, y: Expr) -> Expr:
        return op("select", x < y if name == "min" else x > y, x, y)

    for known, other in ((b, a), (a, b)):
        value = _constant(known)
        if not a.dtype.is_float or (value is not None and value == value):
            return pick(known, other)
    return op("select", op("ne", a, a), a, pick(a, b))


intrinsic("min")(partial(_extreme, "min"))
intrinsic("max")(partial(_extreme, "max"))


@intrinsic("abs")
def _integer_abs(x: Expr) -> Expr | None:
    if x.dtype.is_float:
        return None
    return op("select", x < 0, -x, x) if x.dtype.is_signed else x


def _integer_division(raw: str, a: Expr, b: Expr) -> Expr:
    """Hardware traps on a zero divisor, and on the least integer over -1."""
    if (_constant(b) or 0) > 0:
        return op(raw, a, b)
    zero = op("eq", b, 0)
    if not a.dtype.is_signed:
        return op("select", zero, 0, op(raw, a, op("select", zero, const(1, b.dtype), b)))
    minus_one = op("eq", b, -1)
    result = op(raw, a, op("select", zero | minus_one, const(1, b.dtype), b))
    return op("select", zero, 0, op("select", minus_one, -result, result))


@intrinsic("div")
def _div(a: Expr, b: Expr) -> Expr | None:
    return None if a.dtype.is_float else _integer_division("raw_div", a, b)


@intrinsic("rem")
def _rem(a: Expr, b: Expr) -> Expr:
    return _libm("fmod", a, b) if a.dtype.is_float else _integer_division("raw_rem", a, b)


def _rounded_up(a: Expr, b: Expr) -> Expr:
    """Whether truncating `a / b` rounds it up."""
    remainder = op("rem", a, b)
    return op("ne", remainder, 0) & op("ne", remainder < 0, b < 0)


@intrinsic("floordiv")
def _floordiv(a: Expr, b: Expr) -> Expr:
    if a.dtype.is_float:
        return op("floor", a / b)
    return op("select", _rounded_up(a, b), a / b - 1, a / b)


@intrinsic("mod")
def _mod(a: Expr, b: Expr) -> Expr:
    remainder = op("rem", a, b)
    if a.dtype.is_float:
        # Even a zero takes the divisor's sign.
        size = op("abs", remainder)
        return op("select", _rounded_up(a, b), remainder + b, op("select", b < 0, -size, size))
    return op("select", _rounded_up(a, b), remainder + b, remainder)


def _shift(name: str, a: Expr, count: Expr) -> Expr:
    known = _constant(count)
    if known is not None and 0 <= known < a.dtype.bits:
        return op(f"raw_{name}", a, count)
    last = a.dtype.bits - 1
    valid = (count >= 0) & (count <= last) if a.dtype.is_signed else count <= last
    shifted = op(f"raw_{name}", a, op("select", valid, count, last))
    return shifted if name == "shr" and a.dtype.is_signed else op("select", valid, shifted, 0)


intrinsic("shl")(partial(_shift, "shl"))
intrinsic("shr")(partial(_shift, "shr"))
