/* Each task waits for all the others of its loop, so a loop ends only if its threads are real. */
#include <stdint.h>
#include <stdio.h>

#include "mlfc_thread_pool.h"

#ifdef _WIN32
#include <windows.h>
#define pause_ms Sleep
#else
#include <unistd.h>
#define pause_ms(n) usleep(1000 * (n))
#endif

static int slots, sums[1000];

static void meet(void* all, int64_t index, int64_t slot) {
  __atomic_fetch_or(&slots, 1 << slot, __ATOMIC_SEQ_CST);
  while (__atomic_load_n(&slots, __ATOMIC_SEQ_CST) != *(int*)all) pause_ms(1);
}

static void add(void* unused, int64_t index, int64_t slot) { sums[index] += (int)index; }

int main(void) {
  for (int threads = 4; threads > 1; threads--) {
    if (mlfc_pool_start(threads)) return 1;
    for (int round = 0; round < 2; round++) {
      int all = (1 << threads) - 1;
      slots = 0;
      mlfc_parallel_for(meet, &all, threads, threads);
      for (int n = 0; n < 50; n++) mlfc_parallel_for(add, NULL, 1000, threads);
      pause_ms(50); /* The workers fall asleep. */
    }
  }
  mlfc_pool_stop();
  for (int n = 0; n < 1000; n++) {
    if (sums[n] != 300 * n) return 2;
  }
  return 0;
}
