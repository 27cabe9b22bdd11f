"""How LLVM spells our types, constants and primitives."""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from mlfc.tir.dtype import BOOL, INT16, INT32, DType


class Value(NamedTuple):
    """An operand: a register or a constant."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@cache
def type_of(dtype: DType, *, in_memory: bool = False) -> str:
    """The LLVM type of a `dtype`. A bool is a bit in a register, and a byte `in_memory`."""
    match dtype.kind:
        case "float":
            scalar = "float" if dtype.bits == 32 else "double"
        case "pointer":
            scalar = "ptr"
        case _:
            scalar = "i1" if dtype.kind == "bool" and not in_memory else f"i{dtype.bits}"
    return scalar if dtype.lanes == 1 else f"<{dtype.lanes} x {scalar}>"


def suffix_of(dtype: DType, *, in_memory: bool = False) -> str:
    """The type as the name of an overloaded intrinsic has it."""
    scalar = f"f{dtype.bits}" if dtype.is_float else type_of(dtype.scalar, in_memory=in_memory)
    return scalar if dtype.lanes == 1 else f"v{dtype.lanes}{scalar}"


def literal(value: float, dtype: DType) -> Value:
    """A number as an LLVM constant, exact to the bit, in every lane of `dtype`."""
    text = f"0x{struct.pack('>d', value).hex()}" if dtype.is_float else str(int(value))
    if dtype.lanes > 1:
        text = f"splat ({type_of(dtype.scalar)} {text})"
    return Value(type_of(dtype), text)


# For each primitive: the instruction for floats, for signed and for unsigned integers.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "", ""),
    "raw_div": ("", "sdiv", "udiv"),
    "raw_rem": ("", "srem", "urem"),
    "raw_shl": ("", "shl", "shl"),
    "raw_shr": ("", "ashr", "lshr"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    "fma": ("fma", "", ""),
    "fmuladd": ("fmuladd", "", ""),
    "abs": ("fabs", "", ""),
    "sqrt": ("sqrt", "", ""),
    "floor": ("floor", "", ""),
    "ceil": ("ceil", "", ""),
    # The rounding mode is never changed, and not every libm has `roundeven`.
    "round": ("nearbyint", "", ""),
    "reduce_add": ("vector.reduce.fadd", "vector.reduce.add", "vector.reduce.add"),
    "reduce_mul": ("vector.reduce.fmul", "vector.reduce.mul", "vector.reduce.mul"),
    "reduce_min": ("vector.reduce.fminimum", "vector.reduce.smin", "vector.reduce.umin"),
    "reduce_max": ("vector.reduce.fmaximum", "vector.reduce.smax", "vector.reduce.umax"),
    "reduce_or": ("", "vector.reduce.or", "vector.reduce.or"),
}

# For each shuffle of two vectors of `n` lanes: which lane of the first, and then of the second,
# makes the `k`-th pair of the result.
_SHUFFLES: dict[str, Callable[[int, int], int]] = {
    "zip_low": lambda n, k: k,
    "zip_high": lambda n, k: n // 2 + k,
    "zip_odd": lambda n, k: 2 * k + 1,
}

PRIMITIVES = frozenset(
    {*_BINARY, *_INTRINSICS, *_SHUFFLES, "neg", "not", "select", "bitcast", "cast"}
    | {"vpdpbusd", "sdot", "pmaddubsw", "pmaddubsw_pairs", "pmaddwd", "dot_i16x8"}
    | {"extend_half", "truncate_to_half"}
)
"""Those that `instruction` spells."""


class Instruction(NamedTuple):
    """An instruction without the register of its result, and the declaration that it needs."""

    text: str
    declaration: str | None = None


def call(result: str, symbol: str, args: Sequence[Value], flags: str = "") -> Instruction:
    """A call of `symbol`, which returns the LLVM type `result`, with its declaration."""
    types = ", ".join(arg.type.partition(" align")[0] for arg in args)
    text = f"call {flags}{result} @{symbol}({', '.join(map(str, args))})"
    return Instruction(text, f"declare {result} @{symbol}({types})")


def instruction(name: str, dtype: DType, operand: DType, args: Sequence[Value]) -> Instruction:
    """The primitive `name`, from values of type `operand` to one of type `dtype`."""
    column = 0 if operand.is_float else 1 if operand.is_signed else 2
    if name in _BINARY and (opcode := _BINARY[name][column]):
        return Instruction(f"{opcode} {args[0]}, {args[1].name}")
    if name in _INTRINSICS and (function := _INTRINSICS[name][column]):
        flags = ""
        if operand.is_float and name in ("reduce_add", "reduce_mul"):
            flags, args = "reassoc ", [literal(-0.0 if name == "reduce_add" else 1, dtype), *args]
        elif operand.is_float and name in ("reduce_min", "reduce_max"):
            flags = "nsz "
        return call(type_of(dtype), f"llvm.{function}.{suffix_of(operand)}", args, flags)
    if name in _SHUFFLES:
        n = dtype.lanes
        picks = (f"i32 {_SHUFFLES[name](n, lane // 2) + lane % 2 * n}" for lane in range(n))
        return Instruction(f"shufflevector {args[0]}, {args[1]}, <{n} x i32> <{', '.join(picks)}>")
    match name:
        case "neg":
            negated = f"sub {literal(0, dtype)}, {args[0].name}"
            return Instruction(f"fneg {args[0]}" if dtype.is_float else negated)
        case "not":
            return Instruction(f"xor {args[0]}, {literal(-1, dtype).name}")
        case "vpdpbusd" | "sdot":
            return _byte_products(name, dtype, args)
        case "pmaddubsw" | "pmaddubsw_pairs":
            return _clipped_products(name, dtype, args)
        case "dot_i16x8":
            return _wasm_dot(args)
        case "pmaddwd":
            return _pairwise_products(dtype, args)
        case "extend_half" | "truncate_to_half":
            return _half_conversion(name, dtype, args[0])
        case "select":
            return Instruction(f"select {', '.join(map(str, args))}")
        case "bitcast":
            return Instruction(f"bitcast {args[0]} to {type_of(dtype)}")
        case "cast":
            return _cast(args[0], operand, dtype)
    raise NotImplementedError(f"LLVM has no instruction for {name} of {operand}")


def _half_conversion(name: str, dtype: DType, value: Value) -> Instruction:
    result, halves = type_of(dtype), "half" if dtype.lanes == 1 else f"<{dtype.lanes} x half>"
    first, second = ("bitcast", "fpext") if dtype.is_float else ("fptrunc", "bitcast")
    definition = f"""define internal {result} @{name}.{dtype.lanes}({value.type} %x) alwaysinline {{
  %halves = {first} {value.type} %x to {halves}
  %result = {second} {halves} %halves to {result}
  ret {result} %result
}}"""
    return call(result, f"{name}.{dtype.lanes}", [value])._replace(declaration=definition)


def _pairwise_products(dtype: DType, args: Sequence[Value]) -> Instruction:
    """LLVM knows this sequence, and picks `pmaddwd`, `vpdpwssd` or NEON's widening multiplies."""
    lanes, words = dtype.lanes, type_of(dtype)
    halves, wide = f"<{2 * lanes} x i16>", f"<{2 * lanes} x i32>"
    even, odd = (", ".join(f"i32 {2 * n + first}" for n in range(lanes)) for first in (0, 1))
    definition = f"""define internal {words} @dot2.{lanes}({words} %a, {words} %b) alwaysinline {{
  %a.halves = bitcast {words} %a to {halves}
  %b.halves = bitcast {words} %b to {halves}
  %a.wide = sext {halves} %a.halves to {wide}
  %b.wide = sext {halves} %b.halves to {wide}
  %products = mul {wide} %a.wide, %b.wide
  %even = shufflevector {wide} %products, {wide} poison, <{lanes} x i32> <{even}>
  %odd = shufflevector {wide} %products, {wide} poison, <{lanes} x i32> <{odd}>
  %sums = add {words} %even, %odd
  ret {words} %sums
}}"""
    return call(words, f"dot2.{lanes}", args)._replace(declaration=definition)


def _wasm_dot(args: Sequence[Value]) -> Instruction:
    definition = """define internal <4 x i32> @dot.4(<4 x i32> %a, <4 x i32> %b) alwaysinline #0 {
  %a.halves = bitcast <4 x i32> %a to <8 x i16>
  %b.halves = bitcast <4 x i32> %b to <8 x i16>
  %sums = call <4 x i32> @llvm.wasm.dot(<8 x i16> %a.halves, <8 x i16> %b.halves)
  ret <4 x i32> %sums
}
declare <4 x i32> @llvm.wasm.dot(<8 x i16>, <8 x i16>)"""
    return call("<4 x i32>", "dot.4", args)._replace(declaration=definition)


def _clipped_products(name: str, dtype: DType, args: Sequence[Value]) -> Instruction:
    lanes, words = dtype.lanes, type_of(dtype)
    octets, halves = f"<{4 * lanes} x i8>", f"<{2 * lanes} x i16>"
    multiply, widen = {
        4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
        8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    }[lanes]
    operands = [Value(octets, "%a.bytes"), Value(octets, "%b.bytes")]
    pairs = call(halves, f"llvm.x86.{multiply}", operands)
    ones = literal(1, INT16.with_lanes(2 * lanes))
    sums = call(words, f"llvm.x86.{widen}", [Value(halves, "%pairs"), ones])
    if name == "pmaddubsw_pairs":
        sums = Instruction(f"bitcast {halves} %pairs to {words}", "")
    head = f"{words} @{name}.{lanes}({words} %a, {words} %b)"
    definition = f"""define internal {head} alwaysinline #0 {{
  %a.bytes = bitcast {words} %a to {octets}
  %b.bytes = bitcast {words} %b to {octets}
  %pairs = {pairs.text}
  %sums = {sums.text}
  ret {words} %sums
}}
{pairs.declaration}
{sums.declaration}"""
    return call(words, f"{name}.{lanes}", args)._replace(declaration=definition)


def _byte_products(name: str, dtype: DType, args: Sequence[Value]) -> Instruction:
    lanes, words, octets = dtype.lanes, type_of(dtype), f"<{dtype.bytes} x i8>"
    symbol = (
        f"x86.avx512.vpdpbusd.{32 * lanes}"
        if name == "vpdpbusd"
        else "aarch64.neon.sdot.v4i32.v16i8"
    )
    operands = [Value(words, "%sum"), Value(octets, "%a.bytes"), Value(octets, "%b.bytes")]
    text, declaration = call(words, f"llvm.{symbol}", operands)
    head = f"{words} @{name}.{lanes}({words} %sum, {words} %a, {words} %b)"
    definition = f"""define internal {head} alwaysinline #0 {{
  %a.bytes = bitcast {words} %a to {octets}
  %b.bytes = bitcast {words} %b to {octets}
  %result = {text}
  ret {words} %result
}}
{declaration}"""
    return call(words, f"{name}.{lanes}", args)._replace(declaration=definition)


def _narrowing(value: Value, old: DType, new: DType) -> Instruction:
    """LLVM's own saturating conversion takes a vector apart."""
    real, narrow, flags = type_of(old), type_of(new), type_of(BOOL.with_lanes(new.lanes))
    wide, (low, high) = type_of(INT32.with_lanes(new.lanes)), (literal(x, old) for x in new.limits)
    name = f"{old}.to.{new}"
    definition = f"""define internal {narrow} @{name}({real} %x) alwaysinline {{
  %is.nan = fcmp uno {real} %x, %x
  %number = select {flags} %is.nan, {literal(0, old)}, {real} %x
  %is.above = fcmp ogt {real} %number, {low.name}
  %raised = select {flags} %is.above, {real} %number, {low}
  %is.below = fcmp olt {real} %raised, {high.name}
  %clamped = select {flags} %is.below, {real} %raised, {high}
  %whole = fptosi {real} %clamped to {wide}
  %result = trunc {wide} %whole to {narrow}
  ret {narrow} %result
}}"""
    return call(narrow, name, [value])._replace(declaration=definition)


def _cast(value: Value, old: DType, new: DType) -> Instruction:
    if new.kind == "bool":
        return instruction("ne", new, old, [value, literal(0, old)])
    if old.is_float and not new.is_float and new.lanes > 1 and new.bits <= 16:
        return _narrowing(value, old, new)
    if old.is_float and not new.is_float:
        function = f"llvm.fpto{'s' if new.is_signed else 'u'}i.sat"
        return call(type_of(new), f"{function}.{suffix_of(new)}.{suffix_of(old)}", [value])
    if old.is_float:
        opcode = "fpext" if new.bits > old.bits else "fptrunc"
    elif new.is_float:
        opcode = "sitofp" if old.is_signed else "uitofp"
    elif new.bits > old.bits or old.kind == "bool":
        opcode = "sext" if old.is_signed else "zext"
    else:
        opcode = "trunc" if new.bits < old.bits else "bitcast"
    return Instruction(f"{opcode} {value} to {type_of(new)}")
