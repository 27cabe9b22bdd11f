// What CUDA or HIP source needs in order to compile as C++ for the driver's double.
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <utility>

// The double fills this in. Blocks run one after another, so a static array can be shared memory.
extern "C" {
struct {
  struct {
    unsigned x;
  } block, thread;
  void (*barrier)();
  void (*meet)();
  unsigned char* shared;
} fake_state;
}

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static
#define __syncthreads() fake_state.barrier()
#define blockIdx fake_state.block
#define threadIdx fake_state.thread
#define __fmul_rn(a, b) ((float)(a) * (float)(b))
#define __dmul_rn(a, b) ((double)(a) * (double)(b))

#define shared_memory fake_state.shared

#include "fake_instructions.h"

template <typename... Params, size_t... I>
void fake_call(void (*kernel)(Params...), void** args, std::index_sequence<I...>) {
  kernel(static_cast<Params>(args[I])...);
}

// Runs one thread, or with no arguments only counts them.
template <typename... Params>
size_t fake_thread(void (*kernel)(Params...), void** args) {
  if (args) fake_start(), fake_call(kernel, args, std::index_sequence_for<Params...>());
  return sizeof...(Params);
}

#define FAKE_EXPORT(name) \
  extern "C" size_t fake_##name(void** args) { return fake_thread(name, args); }
