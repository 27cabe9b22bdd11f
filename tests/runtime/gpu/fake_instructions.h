// What the functions of mlfc/codegen/gpu/ptx.py mean, by the PTX manual, for the driver's double.
// The positions of the fragments are those of its sections on mma.m16n8k16 and mma.m16n8k32.

static unsigned fake_lane() { return fake_state.thread.x % 32; }

// Gives `use` what each thread of the warp brings.
template <typename T, typename Use>
static void fake_together(const T& own, Use use) {
  static T all[32];
  all[fake_lane()] = own;
  fake_state.meet();
  use(all);
  fake_state.meet();
}

template <typename T>
static T __shfl_xor(T value, int mask, int width) {
  if (width != 32 || mask >= width) __builtin_trap();
  fake_together(value, [&](const T* all) { value = all[fake_lane() ^ mask]; });
  return value;
}

// HIP's source has no assembly but for an empty line, and so defines the rest itself.
#ifdef FAKE_HIP
static void fake_start() {}
#else
#define exchange(value, mask) __shfl_xor(value, mask, 32)

static float min_or_nan(float a, float b) { return isunordered(a, b) ? NAN : fminf(a, b); }
static float max_or_nan(float a, float b) { return isunordered(a, b) ? NAN : fmaxf(a, b); }

static float rough_exp(float a) { return expf(a); }

static float from_float16(uint16_t a) {
  _Float16 b;
  return memcpy(&b, &a, 2), b;
}
static uint16_t to_float16(float a) {
  _Float16 b = a;
  uint16_t bits;
  return memcpy(&bits, &b, 2), bits;
}
static float from_bfloat16(uint16_t a) {
  uint32_t bits = (uint32_t)a << 16;
  float b;
  return memcpy(&b, &bits, 4), b;
}
static uint16_t to_bfloat16(float a) {
  int power = fmax(ilogb(a), -126);
  if (isfinite(a) && a) a = ldexp(nearbyint(ldexp((double)a, 7 - power)), power - 7);
  uint32_t bits;
  return memcpy(&bits, &a, 4), isnan(a) ? 0x7fff : bits >> 16;
}
template <typename T>
static int32_t fake_widen(T a) {
  return a;
}

template <typename A, typename B, typename Sum, Sum (*widen_a)(A), Sum (*widen_b)(B)>
static void fake_mma(Sum* c, const void* a, const void* b) {
  enum { PER_WORD = 4 / sizeof(A), HALF = 4 * PER_WORD };
  struct Fragments {
    Sum a[4 * PER_WORD], b[2 * PER_WORD];
  } own;
  for (int i = 0; i < 4 * PER_WORD; ++i) own.a[i] = widen_a(((const A*)a)[i]);
  for (int i = 0; i < 2 * PER_WORD; ++i) own.b[i] = widen_b(((const B*)b)[i]);
  fake_together(own, [c](const Fragments* all) {
    for (int i = 0; i < 4; ++i) {
      int row = fake_lane() / 4 + i / 2 * 8, column = fake_lane() % 4 * 2 + i % 2;
      for (int k = 0; k < 2 * HALF; ++k) {
        int thread = k % HALF / PER_WORD, element = k % PER_WORD;
        c[i] += all[row % 8 * 4 + thread].a[(k / HALF * 2 + row / 8) * PER_WORD + element] *
                all[column * 4 + thread].b[k / HALF * PER_WORD + element];
      }
    }
  });
}
#define mma_float16_float16 fake_mma<uint16_t, uint16_t, float, from_float16, from_float16>
#define mma_bfloat16_bfloat16 fake_mma<uint16_t, uint16_t, float, from_bfloat16, from_bfloat16>
#define FAKE_BYTES(A, B) fake_mma<A, B, int32_t, fake_widen<A>, fake_widen<B>>
#define mma_int8_int8 FAKE_BYTES(int8_t, int8_t)
#define mma_int8_uint8 FAKE_BYTES(int8_t, uint8_t)
#define mma_uint8_int8 FAKE_BYTES(uint8_t, int8_t)
#define mma_uint8_uint8 FAKE_BYTES(uint8_t, uint8_t)

static void fake_require_aligned(const void* chunk) {
  if ((uintptr_t)chunk % 16) __builtin_trap();
}

template <bool transposed>
static void fake_ldmatrix(int32_t* words, const void* chunk) {
  fake_require_aligned(chunk);
  fake_together((const uint16_t*)chunk, [words](const uint16_t* const* lines) {
    for (int n = 0; n < 8; ++n) {
      int row = fake_lane() / 4, column = fake_lane() % 4 * 2 + n % 2;
      if (transposed) std::swap(row, column);
      ((uint16_t*)words)[n] = lines[n / 2 * 8 + row][column];
    }
  });
}
#define load_matrices fake_ldmatrix<false>
#define load_matrices_transposed fake_ldmatrix<true>

// A copy spoils its target at once, and arrives only when it is waited for.
static struct FakeCopies {
  struct {
    void* target;
    char bytes[16];
    unsigned group;
  } ring[512];
  unsigned first, end, groups;
} fake_copies[1024];

static void fake_start() {
  FakeCopies& own = fake_copies[fake_state.thread.x];
  own.first = own.end = own.groups = 0;
}
static void copy_async(void* chunk, const void* source, bool valid) {
  FakeCopies& own = fake_copies[fake_state.thread.x];
  auto& copy = own.ring[own.end++ % 512] = {chunk, {}, own.groups};
  fake_require_aligned(chunk);
  if (valid) fake_require_aligned(source), memcpy(copy.bytes, source, 16);
  memset(chunk, 0xFF, 16);
}
static void commit_copies() { ++fake_copies[fake_state.thread.x].groups; }
template <int pending>
static void await_copies() {
  FakeCopies& own = fake_copies[fake_state.thread.x];
  for (; own.first < own.end && own.ring[own.first % 512].group + pending < own.groups; ++own.first) {
    memcpy(own.ring[own.first % 512].target, own.ring[own.first % 512].bytes, 16);
  }
}

// The double runs one launch at a time.
template <typename... T>
static void await_launch(T*...) {}
#endif
