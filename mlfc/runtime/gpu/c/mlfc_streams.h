/* The driver for CUDA and HIP, as far as they agree. It is no public header: mlfc_cuda.c and
 * mlfc_rocm.c each include it, and define the functions that it only declares. Before that they
 * define the types `kernel_node` and `own_state`, the flags MAPPED, and these macros:
 *
 *   ENTRY_POINTS(X)   their entry points that the other lacks, each as X(name, parameters);
 *   OWN(cuda, hip)    which picks their own name of one that both have;
 *   OWN_MEMORY        what a message calls the memory that kernels can use. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mlfc_gpu.h"

enum { NON_BLOCKING = 1, NO_TIMING = 2, POINTER_DEVICE = 9, ALIGNMENT = 16, MAX_GRAPHS = 64 };

/* Each is called by CUDA's name, which is the one that cuda.h's macros select. */
#define SHARED_ENTRY_POINTS(X)                                                                      \
  X(cuInit, hipInit, (unsigned))                                                                    \
  X(cuCtxGetDevice, hipGetDevice, (int*))                                                           \
  X(cuModuleLoadData, hipModuleLoadData, (void**, const void*))                                     \
  X(cuModuleGetFunction, hipModuleGetFunction, (void**, void*, const char*))                        \
  X(cuModuleUnload, hipModuleUnload, (void*))                                                       \
  X(cuMemAlloc_v2, hipMalloc, (uint64_t*, size_t))                                                  \
  X(cuMemFree_v2, hipFree, (uint64_t))                                                              \
  X(cuMemHostAlloc, hipHostMalloc, (void**, size_t, unsigned))                                      \
  X(cuMemHostGetDevicePointer_v2, hipHostGetDevicePointer, (uint64_t*, void*, unsigned))            \
  X(cuMemFreeHost, hipHostFree, (void*))                                                            \
  X(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, (uint64_t, const void*, size_t, void*))               \
  X(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, (void*, uint64_t, size_t, void*))                     \
  X(cuMemsetD32Async, hipMemsetD32Async, (uint64_t, unsigned, size_t, void*))                       \
  X(cuPointerGetAttribute, hipPointerGetAttribute, (void*, int, uint64_t))                          \
  X(cuStreamCreate, hipStreamCreateWithFlags, (void**, unsigned))                                   \
  X(cuStreamIsCapturing, hipStreamIsCapturing, (void*, int*))                                       \
  X(cuStreamWaitEvent, hipStreamWaitEvent, (void*, void*, unsigned))                                \
  X(cuStreamSynchronize, hipStreamSynchronize, (void*))                                             \
  X(cuStreamDestroy_v2, hipStreamDestroy, (void*))                                                  \
  X(cuEventCreate, hipEventCreateWithFlags, (void**, unsigned))                                     \
  X(cuEventSynchronize, hipEventSynchronize, (void*))                                               \
  X(cuEventDestroy_v2, hipEventDestroy, (void*))                                                    \
  X(cuGraphCreate, hipGraphCreate, (void**, unsigned))                                              \
  X(cuGraphAddKernelNode_v2, hipGraphAddKernelNode,                                                 \
    (void**, void*, void* const*, size_t, const kernel_node*))                                      \
  X(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, (void**, void*, unsigned long long)) \
  X(cuGraphLaunch, hipGraphLaunch, (void*, void*))                                                  \
  X(cuGraphDestroy, hipGraphDestroy, (void*))                                                       \
  X(cuGraphExecDestroy, hipGraphExecDestroy, (void*))
#define SHARED_POINTER(cuda, hip, parameters) int(*cuda) parameters;
#define SHARED_NAME(cuda, hip, parameters) OWN(#cuda, #hip) "\0"
#define POINTER(name, parameters) int(*name) parameters;
#define NAME(name, parameters) #name "\0"
#define NAMES SHARED_ENTRY_POINTS(SHARED_NAME) ENTRY_POINTS(NAME)

typedef struct {
  struct {
    SHARED_ENTRY_POINTS(SHARED_POINTER)
    ENTRY_POINTS(POINTER)
  } api;
  own_state own;
  void *stream, *module;
  void** functions; /* One for each kernel. */
  uint64_t block;
  /* The status words lie in host memory that the device can write, at `mapped_words`. So a run that
   * passes its checks neither clears nor copies them. */
  int32_t* words;
  uint64_t mapped_words;
  void* done; /* An event at the end of the last run that was enqueued without a wait. */
  size_t num_graphs;
  void* graphs[MAX_GRAPHS];
  /* A graph holds its pointers. These are the addresses of the ports in each, and in the next run. */
  uint64_t addresses[];
} session;

/* Fills `api` from NAMES, and chooses where the model runs. */
static int start(mlfc_gpu_model* model, session* s);
/* Undoes that, even if it failed. */
static void stop(mlfc_gpu_model* model, session* s);
/* Whether `start` got so far that there may be something to free. */
static int has_started(const session* s);
static int is_lost(mlfc_gpu_model* model);
static const char* error_name(session* s, int status);
/* Makes the model's context or device current. */
static int enter(mlfc_gpu_model* model, session* s);
/* Gives the caller its own back. After a failure, the first error is the one to tell. */
static int leave(mlfc_gpu_model* model, session* s, int failed);
/* Notes where the block lies, once there is one. */
static int identify(mlfc_gpu_model* model, session* s);
/* Adds the remedy to the message of an image that was refused. */
static void explain_image(mlfc_gpu_model* model, session* s, int status);
/* Lets a kernel take all the shared memory that it asks for. */
static int allow_shared(mlfc_gpu_model* model, session* s, void* function, int bytes);
/* Adds a launch after the node `last`, if there is one, and makes it the last. */
static int add_node(mlfc_gpu_model* model, session* s, void* graph, void** last,
                    const mlfc_gpu_launch* launch, void** args);
/* Waits, if it must, until graphs that were launched on the stream may be destroyed. */
static int retire_graphs(mlfc_gpu_model* model, session* s, void* stream);
static int is_reachable(const mlfc_gpu_model* model, session* s, uint64_t address);
/* Puts a run on a stream that is being captured. */
static int join_capture(mlfc_gpu_model* model, session* s, const int64_t* sizes, void* stream);
/* Records `done`. After a failure, it keeps that one's message. */
static int mark_done(mlfc_gpu_model* model, session* s, void* stream, int capturing, int failed);

static size_t count_ports(const mlfc_gpu_model* model) {
  return model->plan->num_inputs + model->plan->num_outputs;
}

static uint64_t* addresses_of(const mlfc_gpu_model* model, session* s, size_t graph) {
  return s->addresses + graph * count_ports(model);
}

static int check(mlfc_gpu_model* model, const char* call, int status) {
  if (!status) return 0;
  const char* name = error_name(model->session, status);
  return mlfc_gpu_fail(model, "%s failed with %s (%d)", call, name ? name : "an error", status);
}

/* The library's own name of the entry point in a member of `api`. */
static const char* name_at(size_t offset) {
  const char* name = NAMES;
  for (; offset; offset -= sizeof(void*)) name += strlen(name) + 1;
  return name;
}

static int check_entry(mlfc_gpu_model* model, size_t offset, int status) {
  return status ? check(model, name_at(offset), status) : 0;
}

#define CHECK(name, status) check_entry(model, offsetof(session, api.name), status)
#define CALL(name, ...) CHECK(name, s->api.name(__VA_ARGS__))

static void add_to_error(mlfc_gpu_model* model, const char* text) {
  size_t used = strlen(model->error);
  snprintf(model->error + used, sizeof model->error - used, "%s", text);
}

/* The first image that the driver accepts. */
static int load(mlfc_gpu_model* model, session* s) {
  int status = 0;
  for (const char* const* image = model->images; *image; ++image) {
    if (!(status = s->api.cuModuleLoadData(&s->module, *image))) return 0;
    s->module = NULL;
  }
  CHECK(cuModuleLoadData, status);
  explain_image(model, s, status);
  return -1;
}

static int find_functions(mlfc_gpu_model* model, session* s) {
  s->functions = calloc(model->num_kernels, sizeof *s->functions);
  if (!s->functions) return mlfc_gpu_fail(model, "the host is out of memory");
  for (size_t i = 0; i < model->num_kernels; ++i) {
    int bytes = (int)model->kernels[i].shared_bytes;
    if (CALL(cuModuleGetFunction, &s->functions[i], s->module, model->kernels[i].symbol) ||
        (bytes && allow_shared(model, s, s->functions[i], bytes))) {
      return -1;
    }
  }
  return 0;
}

static int map_words(mlfc_gpu_model* model, session* s) {
  size_t size = mlfc_gpu_count_checks(model) * sizeof *s->words;
  void* memory;
  if (!size) return 0;
  if (CALL(cuMemHostAlloc, &memory, size, MAPPED)) return -1;
  s->words = memset(memory, 0, size);
  return CALL(cuMemHostGetDevicePointer_v2, &s->mapped_words, memory, 0);
}

static int stream_open(mlfc_gpu_model* model) {
  size_t table_size = (MAX_GRAPHS + 1) * count_ports(model) * sizeof(uint64_t);
  session* s = model->session = calloc(1, sizeof *s + table_size);
  if (!s) return mlfc_gpu_fail(model, "the host is out of memory");
  if (start(model, s) || enter(model, s)) return -1;
  return leave(model, s,
               CALL(cuStreamCreate, &s->stream, NON_BLOCKING) ||
                   CALL(cuMemAlloc_v2, &s->block, model->plan->size) || identify(model, s) ||
                   map_words(model, s) ||
                   (model->num_kernels && (load(model, s) || find_functions(model, s))));
}

static int stream_write(mlfc_gpu_model* model, uint64_t offset, const void* data, size_t size) {
  session* s = model->session;
  if (enter(model, s)) return -1;
  return leave(model, s, CALL(cuMemcpyHtoDAsync_v2, s->block + offset, data, size, s->stream));
}

static int stream_read(mlfc_gpu_model* model, uint64_t offset, void* data, size_t size) {
  session* s = model->session;
  if (enter(model, s)) return -1;
  return leave(model, s,
               CALL(cuMemcpyDtoHAsync_v2, data, s->block + offset, size, s->stream) ||
                   CALL(cuStreamSynchronize, s->stream));
}

/* Fills `values` with a launch's arguments in the next run, and `args` with pointers to those. */
static void place_args(const mlfc_gpu_model* model, session* s, const mlfc_gpu_launch* launch,
                       uint64_t* values, void** args) {
  const mlfc_gpu_plan* plan = model->plan;
  for (uint32_t i = 0; i < launch->num_args; ++i) {
    uint64_t offset = launch->args[i];
    values[i] = s->block + offset, args[i] = &values[i];
    for (size_t n = 0; n < count_ports(model); ++n) {
      uint64_t address = addresses_of(model, s, MAX_GRAPHS)[n];
      if (address && plan->ports[n].offset == offset) values[i] = address;
    }
    if (i + 1 == launch->num_args && model->kernels[launch->kernel].status) {
      values[i] = s->mapped_words + (offset - plan->status);
    }
  }
}

/* Made of nodes, since a capture fails if another thread synchronises the context. */
static int instantiate(mlfc_gpu_model* model, session* s, void** made) {
  void *graph, *last = NULL;
  if (CALL(cuGraphCreate, &graph, 0)) return -1;
  int failed = 0;
  for (size_t i = 0; i < model->plan->num_launches && !failed; ++i) {
    const mlfc_gpu_launch* launch = &model->plan->launches[i];
    uint64_t values[launch->num_args + 1];
    void* args[launch->num_args + 1];
    place_args(model, s, launch, values, args);
    failed = add_node(model, s, graph, &last, launch, args);
  }
  failed = failed || CALL(cuGraphInstantiateWithFlags, made, graph, 0);
  int destroyed = s->api.cuGraphDestroy(graph);
  if (destroyed && !failed) s->api.cuGraphExecDestroy(*made);
  return failed || CHECK(cuGraphDestroy, destroyed);
}

static void destroy_graphs(session* s) {
  while (s->num_graphs) s->api.cuGraphExecDestroy(s->graphs[--s->num_graphs]);
}

static int launch_graph(mlfc_gpu_model* model, session* s, void* stream) {
  const uint64_t* wanted = addresses_of(model, s, MAX_GRAPHS);
  size_t n = 0, size = count_ports(model) * sizeof *wanted;
  while (n < s->num_graphs && memcmp(addresses_of(model, s, n), wanted, size)) ++n;
  if (n == MAX_GRAPHS) {
    if (retire_graphs(model, s, stream)) return -1;
    destroy_graphs(s), n = 0;
  }
  if (n == s->num_graphs) {
    if (instantiate(model, s, &s->graphs[n])) return -1;
    memcpy(addresses_of(model, s, s->num_graphs++), wanted, size);
  }
  return CALL(cuGraphLaunch, s->graphs[n], stream);
}

static int stream_launch(mlfc_gpu_model* model) {
  session* s = model->session;
  memset(addresses_of(model, s, MAX_GRAPHS), 0, count_ports(model) * sizeof(uint64_t));
  return enter(model, s) ? -1 : leave(model, s, launch_graph(model, s, s->stream));
}

static int32_t take_failure(mlfc_gpu_model* model, session* s) {
  int32_t status = mlfc_gpu_first_failure(model, s->words);
  if (status) memset(s->words, 0, mlfc_gpu_count_checks(model) * sizeof *s->words);
  return status;
}

static int32_t stream_finish(mlfc_gpu_model* model) {
  session* s = model->session;
  if (enter(model, s) || leave(model, s, CALL(cuStreamSynchronize, s->stream))) return -1;
  return take_failure(model, s);
}

static int32_t stream_settle(mlfc_gpu_model* model) {
  session* s = model->session;
  if (!s->done) return 0;
  if (enter(model, s) || leave(model, s, CALL(cuEventSynchronize, s->done))) return -1;
  return take_failure(model, s);
}

/* Checks the caller's buffers, and makes them those of the next run. Empty ones stay in the block. */
static int adopt_buffers(mlfc_gpu_model* model, session* s, void* const* inputs,
                         void* const* outputs, const int64_t* sizes) {
  const mlfc_gpu_plan* plan = model->plan;
  uint64_t *starts = addresses_of(model, s, MAX_GRAPHS), stops[count_ports(model) + 1];
  for (size_t i = 0; i < count_ports(model); ++i) {
    int is_output = i >= plan->num_inputs;
    size_t number = is_output ? i - plan->num_inputs : i;
    size_t bytes = mlfc_gpu_bytes(plan, &plan->ports[i], is_output ? NULL : sizes);
    starts[i] = bytes ? (uintptr_t)(is_output ? outputs : inputs)[number] : 0;
    stops[i] = starts[i] + bytes;
    if (!bytes) continue;
    const char* problem = NULL;
    for (size_t n = 0; n < i && is_output; ++n) {
      if (starts[n] < stops[i] && starts[i] < stops[n]) problem = "overlaps another buffer";
    }
    if (starts[i] % ALIGNMENT) problem = "is not aligned to 16 bytes";
    if (!is_reachable(model, s, starts[i])) problem = "is not " OWN_MEMORY;
    if (problem) {
      return mlfc_gpu_fail(model, "%s %zu %s", is_output ? "output" : "input", number, problem);
    }
  }
  return 0;
}

/* As values, which the host need not keep, even in a capture. */
static int set_sizes(mlfc_gpu_model* model, session* s, const int64_t* sizes, void* stream) {
  for (size_t at = 0; at < model->plan->given.count * sizeof *sizes; at += sizeof(uint32_t)) {
    uint32_t word;
    memcpy(&word, (const char*)sizes + at, sizeof word);
    if (CALL(cuMemsetD32Async, s->block + model->plan->given.offset + at, word, 1, stream)) return -1;
  }
  return 0;
}

/* A run follows the last, which had the same workspace. In a capture the event is an external one,
 * so that each replay takes its turn too. */
static int take_turn(mlfc_gpu_model* model, session* s, const int64_t* sizes, void* stream,
                     int capturing, int (*launch)(mlfc_gpu_model*, session*, void*)) {
  if (!s->done) {
    void* event;
    if (CALL(cuEventCreate, &event, NO_TIMING)) return -1;
    s->done = event;
  }
  if (CALL(cuStreamWaitEvent, stream, s->done, capturing)) return -1;
  int failed =
      set_sizes(model, s, sizes, stream) || (model->plan->num_launches && launch(model, s, stream));
  return mark_done(model, s, stream, capturing, failed);
}

static int32_t enqueue(mlfc_gpu_model* model, session* s, const int64_t* sizes, void* stream) {
  int capturing;
  if (CALL(cuStreamIsCapturing, stream, &capturing)) return -1;
  if (capturing) return join_capture(model, s, sizes, stream);
  if (s->done && mlfc_gpu_first_failure(model, s->words)) {
    return CALL(cuEventSynchronize, s->done) ? -1 : take_failure(model, s);
  }
  return take_turn(model, s, sizes, stream, 0, launch_graph);
}

static int32_t stream_enqueue(mlfc_gpu_model* model, void* const* inputs, void* const* outputs,
                              const int64_t* sizes, void* stream) {
  if (mlfc_gpu_prepare(model)) return -1;
  if (model->plan->given.count && !(sizes && mlfc_gpu_sizes_fit(model->plan, sizes))) {
    return mlfc_gpu_fail(model, "a size is out of the range that the header gives");
  }
  session* s = model->session;
  if (enter(model, s)) return -1;
  int32_t status = adopt_buffers(model, s, inputs, outputs, sizes);
  if (!status) status = enqueue(model, s, sizes, stream);
  return leave(model, s, status < 0) ? -1 : status;
}

static int32_t stream_synchronize(mlfc_gpu_model* model, int64_t* sizes) {
  session* s = model->session;
  if (!s || !s->done || is_lost(model)) return 0;
  const mlfc_gpu_plan* plan = model->plan;
  int32_t status = stream_settle(model);
  if (status || !sizes || !plan->found.count) return status;
  size_t bytes = plan->found.count * sizeof *sizes;
  return stream_read(model, plan->found.offset, sizes + plan->given.count, bytes);
}

/* There is no remedy for a failure to free, and its message would hide the cause of closing. All
 * that was in a lost context has gone, and its handles may now be another's. */
static void stream_close(mlfc_gpu_model* model) {
  session* s = model->session;
  char cause[sizeof model->error];
  memcpy(cause, model->error, sizeof cause);
  if (has_started(s) && !is_lost(model) && !enter(model, s)) {
    if (s->done) s->api.cuEventDestroy_v2(s->done);
    destroy_graphs(s);
    if (s->module) s->api.cuModuleUnload(s->module);
    if (s->words) s->api.cuMemFreeHost(s->words);
    if (s->block) s->api.cuMemFree_v2(s->block);
    if (s->stream) s->api.cuStreamDestroy_v2(s->stream);
    leave(model, s, 1);
  }
  stop(model, s);
  memcpy(model->error, cause, sizeof cause);
  free(s->functions);
  free(s);
}

#define STREAM_DRIVER                                                                           \
  {.open = stream_open, .write = stream_write, .read = stream_read, .launch = stream_launch,    \
   .finish = stream_finish, .settle = stream_settle, .is_lost = is_lost, .close = stream_close}
