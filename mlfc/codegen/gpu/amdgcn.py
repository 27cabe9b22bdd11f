"""HIP functions for sums of integers, narrow floats, and passing values within a wavefront."""

OPAQUE = """\
/* Keeps the compiler from merging what makes a value with what uses it. */
#ifdef __HIP_DEVICE_COMPILE__
#define OPAQUE(value) asm("" : "+v"(value))
#else
#define OPAQUE(value)
#endif
"""

FUNCTIONS = {
    # CUDA's warp is a wavefront of 32, or either half of one of 64.
    "exchange": """\
template <typename T> static __device__ inline T exchange(T value, int mask) {
  return __shfl_xor(value, mask, 32);
}
""",
    "multiply_add": """\
static __device__ inline int32_t multiply_add(int32_t a, int32_t b, int32_t c) {
  uint32_t sum = (uint32_t)a * (uint32_t)b + (uint32_t)c;
  OPAQUE(sum);
  return (int32_t)sum;
}
""",
    "from_float16": """\
static __device__ inline float from_float16(uint16_t a) { return __builtin_bit_cast(_Float16, a); }
""",
    "to_float16": """\
static __device__ inline uint16_t to_float16(float a) {
  /* LLVM would merge a product with this rounding, as v_fma_mixlo_f16, which makes 0 of -0. */
  OPAQUE(a);
  return __builtin_bit_cast(uint16_t, (_Float16)a);
}
""",
    "from_bfloat16": """\
static __device__ inline float from_bfloat16(uint16_t a) {
  return __builtin_bit_cast(float, (uint32_t)a << 16);
}
""",
    "to_bfloat16": """\
static __device__ inline uint16_t to_bfloat16(float a) {
  uint32_t bits = __builtin_bit_cast(uint32_t, a);
  return a != a ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
""",
}
"""The definition of each, by its name."""
