"""HIP functions for narrow floats, and for passing values among the threads of a wavefront."""

FUNCTIONS = {
    # CUDA's warp is a wavefront of 32, or either half of one of 64.
    "exchange": """\
template <typename T> static __device__ inline T exchange(T value, int mask) {
  return __shfl_xor(value, mask, 32);
}
""",
    "from_float16": """\
static __device__ inline float from_float16(uint16_t a) { return __builtin_bit_cast(_Float16, a); }
""",
    "to_float16": """\
static __device__ inline uint16_t to_float16(float a) {
  /* LLVM would merge a product with this rounding, as v_fma_mixlo_f16, which makes 0 of -0. */
#ifdef __HIP_DEVICE_COMPILE__
  asm("" : "+v"(a));
#endif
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
