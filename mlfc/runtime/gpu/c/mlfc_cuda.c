/* The CUDA driver. A model stays in the context that was current when it opened, or else in the
 * primary context of the first device. */
#include <stddef.h>

enum { STATIC_SHARED_BYTES = 1, MAX_DYNAMIC_SHARED_BYTES = 8 };
enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, MAX_SHARED_BYTES = 97 };
enum { MAPPED = 2, POINTER_CONTEXT = 1, ADD_EDGES_VERSION = 12030 };

/* CUDA_KERNEL_NODE_PARAMS_v2. */
typedef struct {
  void* function;
  unsigned grid[3], block[3], shared_bytes;
  void **args, *unused[3];
} kernel_node;

/* CUlaunchConfig. */
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const void* attributes;
  unsigned num_attributes;
} launch_config;

/* A CUlaunchAttribute that allows programmatic stream serialisation. */
static const union {
  int words[18];
  void* aligned;
} programmatic_launch = {{6, 0, 1}};

/* A CUgraphEdgeData with the programmatic `from_port` and `type`. */
static const unsigned char programmatic_edge[8] = {1, 0, 1};

/* Under the names that cuda.h's macros select. All are in drivers from CUDA 12.0 on. */
#define ENTRY_POINTS(X)                                              \
  X(cuGetErrorName, (int, const char**))                             \
  X(cuDriverGetVersion, (int*))                                      \
  X(cuDeviceGet, (int*, int))                                        \
  X(cuDeviceGetAttribute, (int*, int, int))                          \
  X(cuDevicePrimaryCtxRetain, (void**, int))                         \
  X(cuDevicePrimaryCtxRelease_v2, (int))                             \
  X(cuCtxGetCurrent, (void**))                                       \
  X(cuCtxGetId, (void*, unsigned long long*))                        \
  X(cuCtxPushCurrent_v2, (void*))                                    \
  X(cuCtxPopCurrent_v2, (void**))                                    \
  X(cuFuncGetAttribute, (int*, int, void*))                          \
  X(cuFuncSetAttribute, (void*, int, int))                           \
  X(cuEventRecordWithFlags, (void*, void*, unsigned))                \
  X(cuLaunchKernelEx, (const launch_config*, void*, void**, void**))
#define OWN(cuda, hip) cuda
#define OWN_MEMORY "CUDA memory of the model's context"

typedef struct {
  /* cuGraphAddDependencies_v2, or NULL in a driver that is too old for it. */
  int (*add_edges)(void*, void* const*, void* const*, const void*, size_t);
  int is_primary;
  void* context;
  unsigned long long context_id; /* A reset of the device changes this, but not the handle. */
} own_state;

#include "mlfc_streams.h"

static int start(mlfc_gpu_model* model, session* s) {
  if (mlfc_gpu_bind(model, "libcuda.so.1", NAMES, &s->api)) return -1;
  int version;
  if (CALL(cuInit, 0) || CALL(cuDriverGetVersion, &version)) return -1;
  if (version >= ADD_EDGES_VERSION &&
      mlfc_gpu_bind(model, "libcuda.so.1", "cuGraphAddDependencies_v2\0", &s->own.add_edges)) {
    return -1;
  }
  void* context;
  if (CALL(cuCtxGetCurrent, &context)) return -1;
  /* A primary context that has been reset stays current, and starts again when it is retained. */
  if (!context || s->api.cuCtxGetId(context, &s->own.context_id)) {
    if (!model->device && CALL(cuDeviceGet, &model->device, 0)) return -1;
    if (CALL(cuDevicePrimaryCtxRetain, &context, model->device)) return -1;
    s->own.is_primary = 1;
  }
  if (CALL(cuCtxGetId, context, &s->own.context_id)) return -1;
  s->own.context = context;
  return 0;
}

static void stop(mlfc_gpu_model* model, session* s) {
  if (s->own.is_primary) s->api.cuDevicePrimaryCtxRelease_v2(model->device);
}

static int has_started(const session* s) { return s->own.context != NULL; }

static int is_lost(mlfc_gpu_model* model) {
  enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, DESTROYED = 709 };
  session* s = model->session;
  unsigned long long id;
  int status = s->api.cuCtxGetId(s->own.context, &id);
  if (status) return status == INVALID_VALUE || status == INVALID_CONTEXT || status == DESTROYED;
  return id != s->own.context_id;
}

static const char* error_name(session* s, int status) {
  const char* name = NULL;
  s->api.cuGetErrorName(status, &name);
  return name;
}

static int enter(mlfc_gpu_model* model, session* s) {
  return CALL(cuCtxPushCurrent_v2, s->own.context);
}

static int leave(mlfc_gpu_model* model, session* s, int failed) {
  void* context;
  int status = s->api.cuCtxPopCurrent_v2(&context);
  return failed ? -1 : CHECK(cuCtxPopCurrent_v2, status);
}

static int identify(mlfc_gpu_model* model, session* s) {
  return CALL(cuCtxGetDevice, &model->device);
}

/* Machine code serves one family of GPUs. For any later one, the driver compiles the PTX. */
static void explain_image(mlfc_gpu_model* model, session* s, int status) {
  (void)s, (void)status;
  add_to_error(model, "; compile for this GPU's architecture, or update the driver");
}

static int allow_shared(mlfc_gpu_model* model, session* s, void* function, int bytes) {
  int device, limit, declared, major, minor;
  if (CALL(cuCtxGetDevice, &device) ||
      CALL(cuDeviceGetAttribute, &limit, MAX_SHARED_BYTES, device) ||
      CALL(cuFuncGetAttribute, &declared, STATIC_SHARED_BYTES, function)) {
    return -1;
  }
  if (declared + bytes <= limit) {
    return CALL(cuFuncSetAttribute, function, MAX_DYNAMIC_SHARED_BYTES, bytes);
  }
  return CALL(cuDeviceGetAttribute, &major, CAPABILITY_MAJOR, device) ||
         CALL(cuDeviceGetAttribute, &minor, CAPABILITY_MINOR, device) ||
         mlfc_gpu_fail(model,
                       "a kernel needs %d bytes of shared memory in a block, and the device has "
                       "%d; compile with the target 'cuda -arch=sm_%d%d "
                       "-max_shared_memory_per_block=%d'",
                       declared + bytes, limit, major, minor, limit);
}

static int add_node(mlfc_gpu_model* model, session* s, void* graph, void** last,
                    const mlfc_gpu_launch* launch, void** args) {
  const mlfc_gpu_kernel* kernel = &model->kernels[launch->kernel];
  void* before = *last;
  kernel_node node = {s->functions[launch->kernel], {kernel->grid, 1, 1}, {kernel->block, 1, 1},
                      kernel->shared_bytes, args, {NULL}};
  int early = before && kernel->starts_early && s->own.add_edges, plain = before && !early;
  return CALL(cuGraphAddKernelNode_v2, last, graph, plain ? &before : NULL, plain, &node) ||
         (early && check(model, "cuGraphAddDependencies_v2",
                         s->own.add_edges(graph, &before, last, programmatic_edge, 1)));
}

/* The driver frees a graph once it has run. */
static int retire_graphs(mlfc_gpu_model* model, session* s, void* stream) {
  return (void)model, (void)s, (void)stream, 0;
}

/* A pool's memory belongs to a device, and to no context. */
static int is_reachable(const mlfc_gpu_model* model, session* s, uint64_t address) {
  void* owner;
  int ordinal, device;
  if (s->api.cuPointerGetAttribute(&owner, POINTER_CONTEXT, address)) return 0;
  if (owner) return owner == s->own.context;
  return !s->api.cuPointerGetAttribute(&ordinal, POINTER_DEVICE, address) &&
         !s->api.cuDeviceGet(&device, ordinal) && device == model->device;
}

/* For a stream that is being captured, on which no graph can be launched. */
static int launch_each(mlfc_gpu_model* model, session* s, void* stream) {
  for (size_t i = 0; i < model->plan->num_launches; ++i) {
    const mlfc_gpu_launch* launch = &model->plan->launches[i];
    const mlfc_gpu_kernel* kernel = &model->kernels[launch->kernel];
    uint64_t values[launch->num_args + 1];
    void* args[launch->num_args + 1];
    place_args(model, s, launch, values, args);
    launch_config config = {{kernel->grid, 1, 1}, {kernel->block, 1, 1}, kernel->shared_bytes, stream,
                            &programmatic_launch, i && kernel->starts_early && s->own.add_edges};
    if (CALL(cuLaunchKernelEx, &config, s->functions[launch->kernel], args, NULL)) return -1;
  }
  return 0;
}

static int join_capture(mlfc_gpu_model* model, session* s, const int64_t* sizes, void* stream) {
  return take_turn(model, s, sizes, stream, 1, launch_each);
}

static int mark_done(mlfc_gpu_model* model, session* s, void* stream, int capturing, int failed) {
  int status = s->api.cuEventRecordWithFlags(s->done, stream, capturing);
  return failed ? -1 : CHECK(cuEventRecordWithFlags, status);
}

int32_t mlfc_cuda_enqueue(mlfc_gpu_model* model, void* const* inputs, void* const* outputs,
                          const int64_t* sizes, void* stream) {
  return stream_enqueue(model, inputs, outputs, sizes, stream);
}

int32_t mlfc_cuda_synchronize(mlfc_gpu_model* model, int64_t* sizes) {
  return stream_synchronize(model, sizes);
}

const mlfc_gpu_driver mlfc_cuda_driver = STREAM_DRIVER;
