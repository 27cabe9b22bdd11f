/* Drives the thread pool as a C program would. The argument names the scenario to run. */
#define _DEFAULT_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "mlfc_thread_pool.h"

#define CHECK(condition)                                      \
  do {                                                        \
    if (!(condition)) {                                       \
      fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
      _exit(1);                                               \
    }                                                         \
  } while (0)

enum { MAX_COUNT = 200, MAX_SLOTS = 9, NAP_US = 20000 };

/* `runs` is not atomic: the pool has to order the tasks' writes before its return. */
struct loop {
  int64_t count, max_slots;
  pthread_t caller;
  int runs[MAX_COUNT];
  atomic_int occupied[MAX_SLOTS];
};

static void record(void *context, int64_t index, int64_t slot) {
  struct loop *loop = context;
  CHECK(0 <= index && index < loop->count);
  CHECK(0 <= slot && slot < loop->max_slots);
  CHECK((slot == 0) == !!pthread_equal(pthread_self(), loop->caller));
  CHECK(!atomic_exchange_explicit(&loop->occupied[slot], 1, memory_order_relaxed));
  for (volatile int work = 0; work < 50; work++) continue;
  loop->runs[index]++;
  atomic_store_explicit(&loop->occupied[slot], 0, memory_order_relaxed);
}

static void checked_loop(int64_t count, int64_t max_slots) {
  struct loop loop = {.count = count, .max_slots = max_slots, .caller = pthread_self()};
  mlfc_parallel_for(record, &loop, count, max_slots);
  for (int index = 0; index < count; index++) CHECK(loop.runs[index] == 1);
}

static void varied_loops(int loops) {
  for (int i = 0; i < loops; i++) checked_loop(i * 7 % (i % 2 ? 11 : MAX_COUNT), 1 + i % MAX_SLOTS);
}

/* Each slot's first task waits for all the others, so this ends only if every worker joins. */
struct meeting {
  int slots;
  atomic_int arrived;
  int64_t first[MAX_SLOTS];
};

static void attend(void *context, int64_t index, int64_t slot) {
  struct meeting *meeting = context;
  if (meeting->first[slot] >= 0) return;
  meeting->first[slot] = index;
  meeting->arrived++;
  while (meeting->arrived < meeting->slots) sched_yield();
}

static void meet(int slots) {
  struct meeting meeting = {.slots = slots};
  memset(meeting.first, -1, sizeof meeting.first);
  mlfc_parallel_for(attend, &meeting, 10 * slots, MAX_SLOTS);
  for (int slot = 0; slot < slots; slot++) CHECK(meeting.first[slot] == 10 * slot);
}

static void without_a_pool(void) {
  mlfc_pool_stop();
  checked_loop(-1, 4);
  varied_loops(100);
}

static void every_index_runs_once(void) {
  for (int threads = 1; threads <= MAX_SLOTS + 3; threads *= 2) {
    CHECK(mlfc_pool_start(threads) == 0);
    varied_loops(10000);
  }
}

static void each_thread_starts_on_its_own_share(void) {
  const int sizes[] = {2, 5, 5, 1, 3};
  for (int i = 0; i < 5; i++) {
    CHECK(mlfc_pool_start(sizes[i]) == 0);
    meet(sizes[i]);
  }
}

static void sleeping_workers_wake(void) {
  CHECK(mlfc_pool_start(3) == 0);
  /* The naps straddle the moment at which a worker gives up spinning. */
  for (int nap = 0; nap < 3000; nap += 20) {
    usleep(nap);
    meet(3);
  }
  usleep(NAP_US);
}

/* Holds up one slot until the others have run everything else, its share included. */
struct stall {
  int64_t slot;
  atomic_int finished;
};

static void stall(void *context, int64_t index, int64_t slot) {
  struct stall *stall = context;
  (void)index;
  while (slot == stall->slot && stall->finished < MAX_COUNT - 1) sched_yield();
  stall->finished++;
}

static void a_slow_thread_loses_its_share(void) {
  CHECK(mlfc_pool_start(3) == 0);
  for (int slot = 0; slot < 3; slot++) {
    struct stall slow = {.slot = slot};
    mlfc_parallel_for(stall, &slow, MAX_COUNT, 3);
    CHECK(slow.finished == MAX_COUNT);
  }
}

static void nest(void *context, int64_t index, int64_t slot) {
  (void)context, (void)slot;
  checked_loop(index, 4);
}

static void nested_loops(void) {
  CHECK(mlfc_pool_start(3) == 0);
  for (int i = 0; i < 200; i++) mlfc_parallel_for(nest, NULL, 20, 3);
}

static void *call(void *unused) {
  varied_loops(5000);
  return unused;
}

static void callers_and_resizes_at_once(void) {
  pthread_t callers[3];
  for (int i = 0; i < 3; i++) CHECK(pthread_create(&callers[i], NULL, call, NULL) == 0);
  for (int i = 0; i < 40; i++) {
    CHECK(mlfc_pool_start(1 + i % 4) == 0);
    varied_loops(50);
  }
  for (int i = 0; i < 3; i++) pthread_join(callers[i], NULL);
}

static void a_bad_size_changes_nothing(void) {
  CHECK(mlfc_pool_start(2) == 0);
  CHECK(mlfc_pool_start(0) == EINVAL && mlfc_pool_start(-1) == EINVAL);
  meet(2);
}

static void use_the_pool_in_a_child(void) {
  int status;
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    alarm(60);
    varied_loops(100);
    CHECK(mlfc_pool_start(3) == 0);
    meet(3);
    mlfc_pool_stop();
    _exit(0);
  }
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static atomic_int held, released;

static void hold(void *context, int64_t index, int64_t slot) {
  (void)context, (void)index, (void)slot;
  held = 1;
  while (!released) usleep(100);
}

static void *hold_the_pool(void *unused) {
  mlfc_parallel_for(hold, NULL, 3, 3);
  return unused;
}

static void forked_children(void) {
  pthread_t holder;
  CHECK(mlfc_pool_start(3) == 0);
  meet(3);
  use_the_pool_in_a_child(); /* The workers are spinning. */
  usleep(NAP_US);
  use_the_pool_in_a_child(); /* They are asleep. */
  CHECK(pthread_create(&holder, NULL, hold_the_pool, NULL) == 0);
  while (!held) sched_yield();
  use_the_pool_in_a_child(); /* Another thread is in the middle of a loop. */
  released = 1;
  pthread_join(holder, NULL);
  meet(3);
}

#define SCENARIO(function) {#function, function}

static const struct {
  const char *name;
  void (*run)(void);
} scenarios[] = {
    SCENARIO(without_a_pool),
    SCENARIO(every_index_runs_once),
    SCENARIO(each_thread_starts_on_its_own_share),
    SCENARIO(sleeping_workers_wake),
    SCENARIO(a_slow_thread_loses_its_share),
    SCENARIO(nested_loops),
    SCENARIO(callers_and_resizes_at_once),
    SCENARIO(a_bad_size_changes_nothing),
    SCENARIO(forked_children),
};

int main(int argc, char **argv) {
  CHECK(argc == 2);
  for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++) {
    if (strcmp(argv[1], scenarios[i].name) != 0) continue;
    scenarios[i].run();
    mlfc_pool_stop();
    varied_loops(20);
    return 0;
  }
  fprintf(stderr, "there is no scenario %s\n", argv[1]);
  return 2;
}
