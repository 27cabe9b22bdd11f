/* The thread pool that the parallel loops of an `llvm` archive run on. Link with -pthread. */
#ifndef MLFC_THREAD_POOL_H_
#define MLFC_THREAD_POOL_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Starts the pool, or resizes it, to `threads` threads, counting the one that runs the model.
 * Waits for a loop in progress, so a task must not call it. Idle workers sleep.
 *
 * Returns 0, or an errno value: EINVAL if `threads` is below 1, ENOMEM or EAGAIN if the system
 * refuses. After a refusal, loops still run, on the threads that did start.
 *
 * A forked child has no workers until it calls this itself. */
int32_t mlfc_pool_start(int32_t threads);

/* Joins the workers and frees their memory. Call it before unloading the code. */
void mlfc_pool_stop(void);

/* One iteration of a loop. No two threads of a loop have the same `slot`, so it can select
 * scratch memory. */
typedef void (*mlfc_task)(void *context, int64_t index, int64_t slot);

/* Calls `task` once for each index in [0, count), with slots below `max_slots` (at least 1), and
 * returns when all calls have. The calling thread takes part as slot 0. Never allocates.
 *
 * Safe to call from any thread, and from a task. While the pool is stopped or runs another loop,
 * the calling thread runs every index itself. */
void mlfc_parallel_for(mlfc_task task, void *context, int64_t count, int64_t max_slots);

#ifdef __cplusplus
}
#endif

#endif /* MLFC_THREAD_POOL_H_ */
