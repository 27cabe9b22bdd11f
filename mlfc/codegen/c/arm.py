"""Arm's DSP and Helium instructions in C. Each has a fallback, so that the file compiles anywhere.

Any compiler gets ACLE's intrinsics. A GNU-like one gets `asm` where ACLE has no intrinsic, and for
floats, which fast math could otherwise rewrite.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mlfc.codegen.c.cursors import CursorBody
from mlfc.codegen.c.features import Feature
from mlfc.codegen.c.instructions import FUSED, Text, function_call
from mlfc.codegen.c.printer import Printer
from mlfc.codegen.c.vectors import (
    Table,
    VectorInstruction,
    place_of,
    start_of,
    tile_vectors,
    vector_type,
)
from mlfc.tir.dtype import INT32, DType
from mlfc.tir.expr import Buffer, Const, Expr, Load, Op
from mlfc.tir.stmt import Function, Stmt, Store, all_expressions
from mlfc.tir.visit import walk

_ARM = "defined(__arm__) || defined(__ICCARM__)"
_ACLE = "#if !defined(__GNUC__)\n#include <arm_acle.h>\n#endif"
# clang also defines the features where code is Thumb-1, which cannot encode them.
_ENCODED = "(__ARM_ARCH_ISA_THUMB + 0 == 2 || !defined(__thumb__))"
_CORE = "Give the C compiler that core"


def _feature(acle: str, name: str) -> Feature:
    condition = f"defined(__ARM_FEATURE_{acle}) && {_ENCODED}"
    return Feature(f"MLFC_{acle}", condition, _ACLE, _ARM, name, _CORE)


# `DSP` is not enough: Armv5TE has that, and none of these instructions.
_SIMD32 = _feature("SIMD32", "Arm's DSP instructions")
_SAT = _feature("SAT", "Arm's saturating instructions")
_THUMB_1 = Feature("MLFC_THUMB_1", "__ARM_ARCH + 0 >= 6 && defined(__thumb__)", "", "0", "", "")
_HELIUM = Feature(
    "MLFC_HELIUM",
    "defined(__ARM_FEATURE_MVE) && !defined(__ARM_BIG_ENDIAN)",
    "#include <arm_mve.h>",
    _ARM,
    "Helium's vectors",
    f"{_CORE} and a hard or softfp -mfloat-abi",
)
_HELIUM_FLOATS = Feature(
    "MLFC_HELIUM_FLOATS",
    "defined(MLFC_HELIUM) && (__ARM_FEATURE_MVE & 2)",
    "#include <arm_mve.h>",
    "defined(MLFC_HELIUM)",
    "Helium's vectors of floats",
    "If the core has none, add +nomve.fp to mlfc's -mcpu",
)


def _definition(head: str, feature: Feature, gnu: str, acle: str, fallback: str) -> str:
    native = f"#if defined(__GNUC__)\n  {gnu}\n#else\n  {acle}\n#endif" if gnu else f"  {acle}"
    return f"""#if defined({feature.macro})
MLFC_INLINE {head} {{
{native}
}}
#else
MLFC_NOINLINE static {head} {{
  {fallback}
}}
#endif"""


class Spelling(NamedTuple):
    """An instruction on words."""

    assembly: str
    """`%0` is the result, and `%1` on are the arguments."""
    portable: str
    """The result, from the arguments `a`, `b` and `c`."""
    intrinsic: str = ""
    """Likewise, if ACLE has one."""
    feature: Feature = _SIMD32
    wide: bool = False
    """Whether the result and the last argument are one pair of registers, `%Q0` and `%R0`."""
    operands: str = ""
    """Those of the `asm`, if any register will not do. The result is `r`."""


_PRODUCT = "(int32_t)(((int64_t)a * b + 0x80000000) >> 32)"
_BYTES = "(int32_t)((uint16_t)(int8_t)(a >> {}) | (uint32_t)(int8_t)(a >> {}) << 16)"


def _saturation(name: str, bits: int, low: int, high: int) -> Spelling:
    portable = f"a < {low} ? {low} : a > {high} ? {high} : a"
    return Spelling(f"{name} %0, #{bits}, %1", portable, f"(int32_t)__{name}(a, {bits})", _SAT)


DSP = {
    "arm_sxtb16": Spelling("sxtb16 %0, %1", _BYTES.format(0, 16), "__sxtb16(a)"),
    "arm_sxtb16_ror8": Spelling(
        "sxtb16 %0, %1, ror #8",
        _BYTES.format(8, 24),
        "__sxtb16((int32_t)((uint32_t)a >> 8 | (uint32_t)a << 24))",
    ),
    "arm_pkhbt": Spelling(
        "pkhbt %0, %1, %2, lsl #16", "(int32_t)((uint16_t)a | (uint32_t)b << 16)"
    ),
    "arm_smlad": Spelling(
        "smlad %0, %1, %2, %3",
        "(int32_t)((uint32_t)c + (uint32_t)((int16_t)a * (int16_t)b) +\n"
        "                   (uint32_t)((a >> 16) * (b >> 16)))",
        "__smlad(a, b, c)",
    ),
    "arm_smlald": Spelling(
        "smlald %Q0, %R0, %1, %2",
        "c + (int16_t)a * (int16_t)b + (a >> 16) * (b >> 16)",
        "__smlald(a, b, c)",
        wide=True,
    ),
    # Left to itself, gcc moves each product to a high register before it adds it.
    "arm_muls_add": Spelling(
        r".syntax unified\n muls %1, %3, %1\n add %0, %1",
        "(int32_t)((uint32_t)c + (uint32_t)a * (uint32_t)b)",
        feature=_THUMB_1,
        operands='"=r"(r), "=l"(a) : "1"(a), "l"(b), "0"(c) : "cc"',
    ),
    "arm_smmulr": Spelling("smmulr %0, %1, %2", _PRODUCT),
    "arm_smmlar": Spelling("smmlar %0, %1, %2, %3", f"(int32_t)((uint32_t)c + {_PRODUCT})"),
    "arm_ssat8": _saturation("ssat", 8, -128, 127),
    "arm_ssat16": _saturation("ssat", 16, -32768, 32767),
    "arm_usat8": _saturation("usat", 8, 0, 255),
}
"""Each DSP instruction, by its primitive's name."""


def _dsp_call(name: str, args: Sequence[Text]) -> Text:
    row, params = DSP[name], "abc"[: len(args)]
    declared, operands = [f"int32_t {x}" for x in params], [f'"r"({x})' for x in params]
    result = "int64_t" if row.wide else "int32_t"
    if row.wide:
        declared[-1], operands[-1] = f"{result} {params[-1]}", f'"0"({params[-1]})'
    head = f"{result} {name}({', '.join(declared)})"
    constraints = row.operands or f'"=r"(r) : {", ".join(operands)}'
    gnu = f'{result} r;\n  __asm__("{row.assembly}" : {constraints});\n  return r;'
    acle, portable = f"return {row.intrinsic or row.portable};", f"return {row.portable};"
    definition = _definition(head, row.feature, gnu, acle, portable)
    return function_call(name, args, row.feature.test, definition)


# Compilers turn this into one load where the processor can read an unaligned word.
_LOAD_WORD = """#if defined(__GNUC__)
__attribute__((unused))
#endif
static inline int32_t load_word(const void* from) {
  const uint8_t* bytes = from;
  return (int32_t)(bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (uint32_t)bytes[3] << 24);
}"""


def _vector_types(feature: Feature, name: str, native: str, lane: str) -> str:
    return f"""#if defined({feature.macro})
typedef {native} {name};
#else
typedef struct {{
  {lane} lane[4];
}} {name};
#endif"""


_WORDS = _HELIUM.test, _vector_types(_HELIUM, "words_t", "int32x4_t", "int32_t")
_FLOATS = (
    _HELIUM_FLOATS.test,
    _vector_types(_HELIUM_FLOATS, "floats_t", "float32x4_t", "float"),
    "typedef int32_t MLFC_ALIAS aliased_word;",
)


def _words(name: str, intrinsic: str, gnu: str = "") -> VectorInstruction:
    return VectorInstruction(
        f"words_t {name}(words_t, words_t)", intrinsic, gnu and f"return {gnu};"
    )


def _floats(name: str, symbol: str, operand: str) -> VectorInstruction:
    form, b, place = ("_n", "%2", "r") if operand == "float" else ("", "%q2", "w")
    return VectorInstruction(
        f"floats_t {name}(floats_t, {operand})",
        f"v{name}q{form}_f32(a, b)",
        f'__asm__("v{name}.f32 %q0, %q1, {b}" : "=w"(a) : "w"(a), "{place}"(b));\n  return a;',
        f"opaque_float32(opaque_float32(A) {symbol} opaque_float32(B))",
    )


def _fused(operand: str) -> VectorInstruction:
    form, b, place = ("_n", "%2", "r") if operand == "float" else ("", "%q2", "w")
    return VectorInstruction(
        f"floats_t fused(floats_t, {operand}, floats_t)",
        f"vfmaq{form}_f32(c, a, b)",
        f'__asm__("vfma.f32 %q0, %q1, {b}" : "+w"(c) : "w"(a), "{place}"(b));\n  return c;',
        "fused(A, B, C)",
    )


def _bound(name: str, greater: str, lesser: str) -> VectorInstruction:
    """It keeps a NaN in `a`, which VMAXNM would drop. Only gcc has a name for the predicate."""
    order = f"%q{'ab'.index(greater)}, %q{'ab'.index(lesser)}"
    code = f'__asm__("vpt.f32 gt, {order}\\n\\tvmovt %q0, %q1" : "+w"(a) : "w"(b)'
    return VectorInstruction(
        f"floats_t arm_{name}(floats_t, floats_t)",
        f"vpselq_f32(b, a, vcmpgtq_f32({greater}, {lesser}))",
        f'#if defined(__clang__)\n  {code});\n#else\n  {code} : "p0");\n#endif\n  return a;',
        f"!has_nan_float32(A) && {greater.upper()} > {lesser.upper()} ? opaque_float32(B) : A",
    )


def _converted(result: str, source: str) -> str:
    """VCVTB to or from floats, by its encoding: binutils 2.40 gives it the wrong source."""
    code = "0xfe3f0e01" if result == "floats_t" else "0xee3f0e01"
    lines = ".irp n,0,1,2,3,4,5,6,7", ".ifc %q0,q\\\\n", f".inst.w {code} + \\\\n * 0x2002"
    text = "\\n".join([*lines, ".endif", ".endr"])
    return f'{result} r = ({result}){source};\n  __asm__("{text}" : "+w"(r));\n  return r;'


def _dot(name: str, sums: str, bits: int, product: str) -> VectorInstruction:
    a, b = (f"vreinterpretq_s{bits}_s32({x})" for x in "bc")
    return VectorInstruction(
        f"{sums} arm_{name}({sums}, words_t, words_t)",
        f"{name.removesuffix('16')}q_s{bits}(a, {a}, {b})",
        # With the intrinsic, gcc moves the sums of a full tile from one register to another.
        f'__asm__("vmladava.s{bits} %0, %q1, %q2" : "+Te"(a) : "w"(b), "w"(c));\n  return a;'
        * (sums == "int32_t"),
        meaning=f"for (int j = 0; j < 32; j += {bits}) a = ({sums})((u{sums})a + {product})",
    )


_BYTE_PRODUCT = "(uint32_t)((int8_t)(B >> j) * (int8_t)(C >> j))"
_HALF_PRODUCT = "(uint64_t)((int16_t)(B >> j) * (int16_t)(C >> j))"
_WORD = "((const aliased_word*)&a)[i]"
"""A fallback for floats may be given Helium's words, which have no member `lane`."""
_STORED = "typedef int32_t stored __attribute__((vector_size(16), aligned(4), may_alias));\n  "

HELIUM = Table([
    _words("add", "vaddq_s32(a, b)"),
    _words("sub", "vsubq_s32(a, b)"),
    _words("mul", "vmulq_s32(a, b)"),
    *(
        VectorInstruction(f"words_t {name}(words_t, int32_t)", f"v{name}q_n_s32(a, b)")
        for name in ("add", "sub", "mul")
    ),
    VectorInstruction("words_t raw_shl(words_t, int32_t)", "vshlq_r_s32(a, b)"),
    VectorInstruction("words_t raw_shr(words_t, int32_t)", "vshlq_r_s32(a, -b)"),
    _words("and", "vandq_s32(a, b)", "a & b"),
    _words("xor", "veorq_s32(a, b)", "a ^ b"),
    _words("raw_shl", "vshlq_s32(a, b)"),
    _words("raw_shr", "vshlq_s32(a, vnegq_s32(b))", "a >> b"),
    _words("arm_vmin", "vminq_s32(a, b)"),
    _words("arm_vmax", "vmaxq_s32(a, b)"),
    _words("arm_vrmulh", "vrmulhq_s32(a, b)"),
    _dot("vmladava", "int32_t", 8, _BYTE_PRODUCT),
    _dot("vmladava16", "int32_t", 16, _HALF_PRODUCT),
    _dot("vmlaldava", "int64_t", 16, _HALF_PRODUCT),
    # gcc 12.2 would load a constant vector with two instructions, count them as one, and so let a
    # branch over them fall short. It does not fold the intrinsic.
    VectorInstruction("words_t broadcast(int32_t)", "vdupq_n_s32(a)"),
    VectorInstruction(
        "words_t load(const int32_t*)",
        "vldrwq_s32(a)",
        f"{_STORED}return (words_t)*(const stored*)a;",
    ),
    VectorInstruction(
        "words_t load(const void*)",
        "vreinterpretq_s32_s8(vldrbq_s8(a))",
        meaning="load_word((const int8_t*)a + 4 * i)",
    ),
    VectorInstruction(
        "words_t arm_vldrb16(const int16_t*)",
        "vreinterpretq_s32_s16(vldrbq_s16((const int8_t*)a))",
        meaning="(uint16_t)(int8_t)A | (uint32_t)(A >> 8) << 16",
    ),
    VectorInstruction("words_t cast(const int8_t*)", "vldrbq_s32(a)"),
    VectorInstruction("words_t cast(const uint8_t*)", "vreinterpretq_s32_u32(vldrbq_u32(a))"),
    VectorInstruction("words_t cast(const int16_t*)", "vldrhq_s32(a)"),
    VectorInstruction(
        "void store(int32_t*, words_t)", "vstrwq_s32(a, b)", f"{_STORED}*(stored*)a = (stored)b;"
    ),
    VectorInstruction("void store(int16_t*, words_t)", "vstrhq_s32(a, b)"),
    VectorInstruction("void store(int8_t*, words_t)", "vstrbq_s32(a, b)"),
    VectorInstruction("void store(uint8_t*, words_t)", "vstrbq_s32((int8_t*)a, b)"),
    *(
        _floats(name, symbol, operand)
        for name, symbol in (("add", "+"), ("sub", "-"), ("mul", "*"))
        for operand in ("floats_t", "float")
    ),
    _fused("floats_t"),
    _fused("float"),
    _bound("vmax", "b", "a"),
    _bound("vmin", "a", "b"),
    VectorInstruction(
        "floats_t arm_from_half(const uint16_t*)",
        "vcvtbq_f32_f16(vreinterpretq_f16_u32(vldrhq_u32(a)))",
        _converted("floats_t", "vldrhq_u32(a)"),
        "from_half(A)",
    ),
    VectorInstruction(
        "floats_t arm_from_half(words_t)",
        "vcvtbq_f32_f16(vreinterpretq_f16_s32(a))",
        _converted("floats_t", "a"),
        f"from_half((uint16_t){_WORD})",
    ),
    VectorInstruction(
        "words_t arm_to_half(floats_t)",
        "vreinterpretq_s32_f16(vcvtbq_f16_f32(vreinterpretq_f16_f32(a), a))",
        _converted("words_t", "a"),
        "to_half(A)",
    ),
    VectorInstruction("void store(uint16_t*, words_t)", "vstrhq_s32((int16_t*)a, b)"),
    VectorInstruction("floats_t broadcast(float)", "vdupq_n_f32(a)"),
    VectorInstruction(
        "floats_t cast(words_t)", "vcvtq_f32_s32(a)", meaning=_WORD
    ),
    VectorInstruction(
        "floats_t load(const float*)",
        "vldrwq_f32(a)",
        f"{_STORED}return (floats_t)*(const stored*)a;",
    ),
    VectorInstruction(
        "void store(float*, floats_t)", "vstrwq_f32(a, b)", f"{_STORED}*(stored*)a = (stored)b;"
    ),
])  # fmt: skip
"""Helium's instructions. A vector has four lanes of 32 bits."""


_FROM_HALF = """MLFC_INLINE float from_half(uint16_t half) {
  uint32_t const size = half & 0x7fff;
  union { float value; uint32_t bits; } r = {(float)size / 16777216};
  if (size >= 0x400) r.bits = (size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000);
  r.bits |= (uint32_t)(half & 0x8000) << 16;
  return r.value;
}"""
_TO_HALF = """MLFC_INLINE uint16_t to_half(float value) {
  union { float value; uint32_t bits; } a = {value};
  MLFC_HIDE_BITS(a.bits);
  uint32_t const size = a.bits & 0x7fffffff, exponent = size >> 23;
  uint32_t const shift = exponent > 112 ? 13 : exponent > 101 ? 126 - exponent : 25;
  uint32_t const wide = exponent > 112 ? size - 0x38000000 : (size & 0x7fffff) | 0x800000;
  uint32_t const code = (wide + (1u << (shift - 1)) - 1 + (wide >> shift & 1)) >> shift;
  if (size > 0x7f800000) return 0x7e00;
  return (uint16_t)((a.bits >> 16 & 0x8000) | (code < 0x7c00 ? code : 0x7c00));
}"""
_SCALARS = {"load_word": _LOAD_WORD, "fused": FUSED, "from_half": _FROM_HALF, "to_half": _TO_HALF}
"""The functions that fallbacks call."""


# gcc 12.2 would join known words that a vector loads into a constant: see `broadcast`.
_OPAQUE_WORD = """MLFC_INLINE int32_t opaque_word(int32_t a) {
#if defined(__GNUC__) && !defined(__clang__) && defined(__ARM_FEATURE_MVE)
  __asm__("" : "+r"(a));
#endif
  return a;
}"""


def _helium_call(row: VectorInstruction, args: Sequence[Text]) -> Text:
    floats, result = "floats_t" in row.types, row.types[0]
    fallback = row.fallback(4)
    acle = f"{'return ' * (result != 'void')}{row.intrinsic};"
    head = f"{result} {row.name}({', '.join(row.params)})"
    definition = _definition(head, _HELIUM_FLOATS if floats else _HELIUM, row.gnu, acle, fallback)
    needs = [text for name, text in _SCALARS.items() if f"{name}(" in fallback]
    return function_call(row.name, args, *needs, *_WORDS, *_FLOATS * floats, definition)


def _is_in_helium(expr: Expr) -> bool:
    """A vector of four bytes is packed in one word."""
    return expr.dtype.lanes > 1 and expr.dtype.bytes > 4


def _may_be_padding(word: Expr) -> bool:
    """A vector of zeros needs no load, so those do not count."""
    if isinstance(word, Const):
        return bool(word.value)
    return any(isinstance(x, Op) and x.name == "guard" for x in walk(word))


class ArmBody(CursorBody):
    """The `Body` of the target `c` for any core but one with RISC-V's vectors."""

    def __init__(self, printer: Printer) -> None:
        super().__init__(printer)
        self._tiles: dict[Expr, Text] = {}
        """The variable that stands for each vector of a tile."""
        self._read_by_vectors: set[Buffer] = set()

    def prologue(self, function: Function) -> None:
        super().prologue(function)
        nodes = walk(*all_expressions(function.body))
        self._read_by_vectors = {
            x.buffer for x in nodes if isinstance(x, Load) and _is_in_helium(x)
        }

    def _type(self, dtype: DType) -> str:
        if dtype.lanes == 1:
            return super()._type(dtype)
        return "int32_t" if dtype.bytes == 4 else vector_type(dtype)

    def _allocate(self, buffer: Buffer, pointer: Expr | None, body: Stmt) -> None:
        vectors = tile_vectors(buffer, body) if pointer is None else []
        if not vectors:
            super()._allocate(buffer, pointer, body)
        for vector in vectors:
            self._tiles[vector] = name = Text(self.names.fresh(f"{self.names(buffer)}_v"))
            self.line(f"{self._type(vector.dtype)} {name.code};")

    def _stored(self, store: Store) -> Text:
        text, word = super()._stored(store), store.value
        if store.buffer in self._read_by_vectors and word.dtype == INT32 and _may_be_padding(word):
            return self._use(function_call("opaque_word", [text], _OPAQUE_WORD))
        return text

    def _single(self, stmt: Stmt) -> None:
        if not isinstance(stmt, Store) or stmt.value.dtype.lanes == 1:
            return super()._single(stmt)
        if variable := self._tiles.get(place_of(stmt)):
            self.line(f"{variable.code} = {self._value(stmt.value).code};")
        else:
            self.line(f"{self._helium(stmt).code};")
        return self._available.overwrite([stmt.buffer])

    def _spell(self, expr: Expr) -> Text:
        match expr:
            case Op(name, args) if name in DSP:
                return self._use(_dsp_call(name, [self._value(x) for x in args]))
            case Op("bitcast", (x,)) if x.dtype.lanes > 1:
                return self._value(x)
            case Load() if (start := start_of(expr)) is not None:
                if _is_in_helium(expr):
                    return self._tiles.get(expr) or self._helium(expr)
                return self._use(function_call("load_word", [self._value(start)], _LOAD_WORD))
            case Op(name, args) if name != "guard" and any(map(_is_in_helium, (expr, *args))):
                return self._helium(expr)
        return super()._spell(expr)

    def _helium(self, node: Expr | Store) -> Text:
        row, operands = HELIUM.select(node)
        return self._use(_helium_call(row, [self._value(x) for x in operands]))
