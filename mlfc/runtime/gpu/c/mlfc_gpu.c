/* Runs a plan of launches, on whichever driver. */
#include "mlfc_gpu.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int mlfc_gpu_fail(mlfc_gpu_model* model, const char* format, ...) {
  va_list args;
  va_start(args, format);
  vsnprintf(model->error, sizeof model->error, format, args);
  va_end(args);
  return -1;
}

const char* mlfc_gpu_error(const mlfc_gpu_model* model) { return model->error; }

/* The library is never closed: a driver's threads outlive its objects. */
int mlfc_gpu_bind(mlfc_gpu_model* model, const char* library, const char* names, void* table) {
  void* handle = dlopen(library, RTLD_NOW);
  if (!handle) return mlfc_gpu_fail(model, "cannot load the driver (%s); install it", dlerror());
  for (char* slot = table; *names; names += strlen(names) + 1, slot += sizeof(void*)) {
    void* entry = dlsym(handle, names);
    if (!entry) return mlfc_gpu_fail(model, "%s lacks %s; update the driver", library, names);
    memcpy(slot, &entry, sizeof entry);
  }
  return 0;
}

int mlfc_gpu_named_device(mlfc_gpu_model* model, const char* variable, void* const* devices,
                          size_t count, void** device) {
  char *end, *choice = getenv(variable);
  if (!choice || !*choice) return 0;
  unsigned long number = strtoul(choice, &end, 10);
  if (*end || number >= count) return mlfc_gpu_fail(model, "%s names no device", variable);
  *device = devices[number];
  return 0;
}

static void close_session(mlfc_gpu_model* model) {
  if (model->session) model->driver->close(model);
  model->session = NULL;
}

static int start_state(mlfc_gpu_model* model) {
  if (!model->state.size) return 0;
  return model->driver->write(model, model->state.offset, model->state.first, model->state.size);
}

int mlfc_gpu_open(mlfc_gpu_model* model) {
  const mlfc_gpu_plan* plan = model->plan;
  int failed = model->driver->open(model);
  if (!failed && plan->constants_size) {
    failed = model->driver->write(model, 0, plan->constants, plan->constants_size);
  }
  if (!failed) failed = start_state(model);
  if (!failed && !model->graph_plan) failed = model->driver->finish(model);
  if (failed) close_session(model);
  return failed;
}

static int is_lost(mlfc_gpu_model* model) {
  return model->session && model->driver->is_lost && model->driver->is_lost(model);
}

static int32_t settle(mlfc_gpu_model* model) {
  return model->driver->settle ? model->driver->settle(model) : 0;
}

int32_t mlfc_gpu_release(mlfc_gpu_model* model) {
  int32_t status = model->session && !is_lost(model) ? settle(model) : 0;
  close_session(model);
  if (model->graph_plan) model->plan = NULL;
  free(model->graph_plan);
  model->graph_plan = NULL;
  model->device = 0;
  return status;
}

int mlfc_gpu_prepare(mlfc_gpu_model* model) {
  if (!model->plan) return mlfc_gpu_fail(model, "there is no graph; call mlfc_gpu_load_graph");
  if (is_lost(model)) {
    if (model->graph_plan) {
      mlfc_gpu_release(model);
      return mlfc_gpu_fail(model, "a reset of the device took the weights; call mlfc_gpu_load_graph");
    }
    close_session(model);
  }
  return model->session ? 0 : mlfc_gpu_open(model);
}

int32_t mlfc_gpu_reset(mlfc_gpu_model* model) {
  /* Opening the device starts the state. */
  if (!model->session || is_lost(model)) return 0;
  int32_t status = settle(model);
  return start_state(model) || model->driver->finish(model) ? -1 : status;
}

static int32_t status_of(const mlfc_gpu_model* model, size_t launch) {
  return model->kernels[model->plan->launches[launch].kernel].status;
}

size_t mlfc_gpu_count_checks(const mlfc_gpu_model* model) {
  size_t count = 0;
  for (size_t i = 0; i < model->plan->num_launches; ++i) count += status_of(model, i) != 0;
  return count;
}

int32_t mlfc_gpu_first_failure(const mlfc_gpu_model* model, const volatile int32_t* words) {
  for (size_t i = 0; i < model->plan->num_launches; ++i) {
    if (status_of(model, i) && *words++) return status_of(model, i);
  }
  return 0;
}

int32_t mlfc_gpu_collect_failure(mlfc_gpu_model* model, int32_t* words, size_t size) {
  if (model->driver->read(model, model->plan->status, words, size)) return -1;
  int32_t status = mlfc_gpu_first_failure(model, words);
  memset(words, 0, size);
  return status && model->driver->write(model, model->plan->status, words, size) ? -1 : status;
}

static uint64_t later(uint64_t place, uint64_t after, uint64_t best) {
  return after < place && place < best ? place : best;
}

/* The first offset after `start` that no buffer reaches across. */
static uint64_t next_boundary(const mlfc_gpu_model* model, uint64_t start) {
  const mlfc_gpu_plan* plan = model->plan;
  uint64_t next = later(plan->status, start, plan->size);
  for (size_t i = 0; i < plan->num_inputs + plan->num_outputs; ++i) {
    next = later(plan->ports[i].offset, start, next);
  }
  if (plan->given.count) next = later(plan->given.offset, start, next);
  if (plan->found.count) next = later(plan->found.offset, start, next);
  if (!model->graph_plan) {
    /* The workspace follows the constants. Buffers of different sizes take turns in it. */
    if (start >= plan->constants_size) return next;
    next = plan->constants_size;
  }
  for (size_t i = 0; i < plan->num_launches; ++i) {
    const mlfc_gpu_launch* launch = &plan->launches[i];
    for (uint32_t n = 0; n < launch->num_args; ++n) next = later(launch->args[n], start, next);
  }
  return start < plan->status ? next : plan->size;
}

int mlfc_gpu_part_end(mlfc_gpu_model* model, uint64_t start, uint64_t limit, const char* name,
                      uint64_t* stop) {
  uint64_t size = model->plan->size, next;
  *stop = size - start <= limit ? size : next_boundary(model, start);
  if (*stop - start > limit) {
    return mlfc_gpu_fail(model,
                         "a tensor or the workspace takes %llu bytes, and the device allocates at "
                         "most %llu at once (%s); compile for a smaller batch, or with the graph "
                         "executor, which keeps tensors apart",
                         (unsigned long long)(*stop - start), (unsigned long long)limit, name);
  }
  while (*stop < size && (next = next_boundary(model, *stop)) - start <= limit) *stop = next;
  return 0;
}

int mlfc_gpu_sizes_fit(const mlfc_gpu_plan* plan, const int64_t* sizes) {
  for (size_t i = 0; i < plan->given.count; ++i) {
    if (sizes[i] < plan->ranges[i].low || sizes[i] > plan->ranges[i].high) return 0;
  }
  return 1;
}

size_t mlfc_gpu_bytes(const mlfc_gpu_plan* plan, const mlfc_gpu_port* port, const int64_t* sizes) {
  size_t bytes = port->unit;
  for (size_t i = 0; i < port->num_sizes; ++i) {
    int64_t high = plan->ranges[port->sizes[i]].high, size = sizes ? sizes[port->sizes[i]] : high;
    bytes *= (size_t)(size < 0 ? 0 : size < high ? size : high);
  }
  return bytes;
}

static int write_inputs(mlfc_gpu_model* model, void* const* inputs, const int64_t* sizes) {
  const mlfc_gpu_plan* plan = model->plan;
  /* A size that is out of range fails a check of the model, and says nothing of the buffers. */
  for (size_t i = 0; i < plan->num_inputs && mlfc_gpu_sizes_fit(plan, sizes); ++i) {
    size_t bytes = mlfc_gpu_bytes(plan, &plan->ports[i], sizes);
    if (bytes && model->driver->write(model, plan->ports[i].offset, inputs[i], bytes)) return -1;
  }
  size_t bytes = plan->given.count * sizeof *sizes;
  return bytes ? model->driver->write(model, plan->given.offset, sizes, bytes) : 0;
}

/* `waited` is set if anything was read. The sizes come first, and tell how much the others have. */
static int read_outputs(mlfc_gpu_model* model, void* const* outputs, int64_t* sizes, int* waited) {
  const mlfc_gpu_plan* plan = model->plan;
  size_t bytes = plan->found.count * sizeof *sizes;
  if (bytes && model->driver->read(model, plan->found.offset, sizes + plan->given.count, bytes)) {
    return -1;
  }
  *waited |= bytes > 0;
  for (size_t i = plan->num_outputs; i--;) {
    const mlfc_gpu_port* port = &plan->ports[plan->num_inputs + i];
    bytes = mlfc_gpu_bytes(plan, port, sizes);
    if (bytes && model->driver->read(model, port->offset, outputs[i], bytes)) return -1;
    *waited |= bytes > 0;
  }
  return 0;
}

int32_t mlfc_gpu_run_with_sizes(mlfc_gpu_model* model, void* const* inputs, void* const* outputs,
                                int64_t* sizes) {
  if (mlfc_gpu_prepare(model)) return -1;
  if (model->plan->ranges && !sizes) {
    return mlfc_gpu_fail(model, "the model has sizes that vary; pass them");
  }
  int32_t status = settle(model);
  if (status) return status;
  if (write_inputs(model, inputs, sizes)) return -1;
  if (model->plan->num_launches && model->driver->launch(model)) return -1;
  int waited = mlfc_gpu_count_checks(model) > 0;
  if (waited && (status = model->driver->finish(model))) return status;
  if (read_outputs(model, outputs, sizes, &waited)) return -1;
  return waited ? 0 : model->driver->finish(model);
}

int32_t mlfc_gpu_run(mlfc_gpu_model* model, void* const* inputs, void* const* outputs) {
  return mlfc_gpu_run_with_sizes(model, inputs, outputs, NULL);
}
