"""Arm's DSP and Helium instructions in C. Each has a fallback, so that the file compiles anywhere.

They are single instructions in `asm`, since ACLE has no intrinsic for several, and gcc's for the
rest hide the rotation or the addressing mode that makes them worth using.
"""

from typing import NamedTuple

from mlfc.tir.dtype import INT32

WORDS = INT32.with_lanes(4)
"""The one vector type of C code: a Helium register."""


class Spelling(NamedTuple):
    assembly: str
    """`%0` is the result, and `%1` on are the arguments."""
    portable: str
    """The result, from the arguments `a`, `b` and `c`."""


_PRODUCT = "(int32_t)(((int64_t)a * b + 0x80000000) >> 32)"
_BYTES = "(int32_t)((uint16_t)(int8_t)(a >> {}) | (uint32_t)(int8_t)(a >> {}) << 16)"

DSP = {
    "arm_sxtb16": Spelling("sxtb16 %0, %1", _BYTES.format(0, 16)),
    "arm_sxtb16_ror8": Spelling("sxtb16 %0, %1, ror #8", _BYTES.format(8, 24)),
    "arm_smlad": Spelling(
        "smlad %0, %1, %2, %3",
        "(int32_t)((uint32_t)c + (uint32_t)((int16_t)a * (int16_t)b) +\n"
        "                   (uint32_t)((a >> 16) * (b >> 16)))",
    ),
    "arm_smmulr": Spelling("smmulr %0, %1, %2", _PRODUCT),
    "arm_smmlar": Spelling("smmlar %0, %1, %2, %3", f"(int32_t)((uint32_t)c + {_PRODUCT})"),
    "arm_ssat8": Spelling("ssat %0, #8, %1", "a < -128 ? -128 : a > 127 ? 127 : a"),
    "arm_usat8": Spelling("usat %0, #8, %1", "a < 0 ? 0 : a > 255 ? 255 : a"),
}


def dsp_function(name: str, count: int) -> str:
    spelling, params = DSP[name], "abc"[:count]
    signature = f"int32_t {name}({', '.join(f'int32_t {x}' for x in params)})"
    operands = ", ".join(f'"r"({x})' for x in params)
    return f"""#if defined(__ARM_FEATURE_DSP) && defined(__GNUC__)
static inline __attribute__((always_inline)) {signature} {{
  int32_t result;
  __asm__("{spelling.assembly}" : "=r"(result) : {operands});
  return result;
}}
#else
MLFC_NOINLINE static {signature} {{
  return {spelling.portable};
}}
#endif"""


# Compilers turn this into one load where the processor can read an unaligned word.
LOAD_WORD = """#if defined(__GNUC__)
__attribute__((unused))
#endif
static inline int32_t load_word(const void* from) {
  const uint8_t* bytes = from;
  return (int32_t)(bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (uint32_t)bytes[3] << 24);
}"""

HELIUM = """#if defined(__ARM_FEATURE_MVE) && defined(__GNUC__) && !defined(__ARM_BIG_ENDIAN)
typedef int8_t words_t __attribute__((vector_size(16)));
typedef int8_t unaligned_words_t __attribute__((vector_size(16), aligned(1), may_alias));
#define load_bytes(from) (*(const unaligned_words_t*)(from))
#define load_words(from) load_bytes(from)
#define store_words(to, words) (*(unaligned_words_t*)(to) = (words))
#define repeat_word(word) ((words_t)((int32_t __attribute__((vector_size(16)))){0} + (word)))
#define arm_vmladava(total, a, b) __extension__({ \\
  int32_t sum = (total); \\
  __asm__("vmladava.s8 %0, %q1, %q2" : "+Te"(sum) : "w"(a), "w"(b)); \\
  sum; })
#else
typedef struct {
  int32_t word[4];
} words_t;
#define EACH_WORD(value) { words_t r; int i; for (i = 0; i < 4; ++i) r.word[i] = value; return r; }
#if defined(__GNUC__)
#define HELPER static inline __attribute__((unused))
#else
#define HELPER static inline
#endif
HELPER words_t load_bytes(const void* from) EACH_WORD(load_word((const int8_t*)from + 4 * i))
HELPER words_t load_words(const int32_t* from) EACH_WORD(from[i])
HELPER words_t repeat_word(int32_t word) EACH_WORD(word)
HELPER void store_words(int32_t* to, words_t words) {
  for (int i = 0; i < 4; ++i) to[i] = words.word[i];
}
HELPER int32_t arm_vmladava(int32_t total, words_t a, words_t b) {
  uint32_t sum = (uint32_t)total;
  for (int i = 0; i < 16; ++i) {
    sum += (uint32_t)((int8_t)(a.word[i / 4] >> i % 4 * 8) * (int8_t)(b.word[i / 4] >> i % 4 * 8));
  }
  return (int32_t)sum;
}
#endif"""
