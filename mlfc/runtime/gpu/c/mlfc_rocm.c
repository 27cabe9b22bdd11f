/* The HIP runtime. A model stays on the device that was current when it opened. */
#include <dlfcn.h>
#include <stdint.h>

/* The flags for host memory are hipHostMallocMapped and hipHostMallocCoherent. */
enum { MAPPED = 2 | 1 << 30, POINTER_BUFFER_ID = 7 };
enum { INVALID_VALUE = 1, INVALID_IMAGE = 200, NO_BINARY = 209, OBJECT_INIT_FAILED = 303 };

/* hipKernelNodeParams, under its names. */
typedef struct {
  unsigned blockDim[3];
  void **extra, *func;
  unsigned gridDim[3];
  void** kernelParams;
  unsigned sharedMemBytes;
} kernel_node;

/* hipDeviceProp_tR0600, for its gcnArchName. */
typedef struct {
  uint64_t before[145];
  char processor[256];
  uint64_t after[7];
} properties;

/* All are in runtimes from ROCm 6.0 on. */
#define ENTRY_POINTS(X)                              \
  X(hipSetDevice, (int))                             \
  X(hipGetDevicePropertiesR0600, (properties*, int)) \
  X(hipEventRecord, (void*, void*))
#define OWN(cuda, hip) hip
#define OWN_MEMORY "ROCm memory of the model's device"

typedef struct {
  const char* (*error_name)(int); /* hipGetErrorName. */
  int has_device, device, callers_device;
  uint64_t block_id; /* No later allocation has the same, so its loss shows a reset. */
} own_state;

#include "mlfc_streams.h"

/* Tries the loader's path, and then the usual places. A name with no version may be of any release,
 * so it comes last. `mode` is dlopen's. */
static int find_library(char* path, size_t size, int mode) {
  const char* roots[] = {"", getenv("ROCM_PATH"), "/opt/rocm", getenv("CONDA_PREFIX")};
  const char* suffixes[][3] = {{".7", ".6"}, {""}};
  for (int round = 0; round < 2; ++round) {
    for (int i = 0; i < 4; ++i) {
      if (i && !(roots[i] && *roots[i])) continue;
      for (const char** suffix = suffixes[round]; *suffix; ++suffix) {
        snprintf(path, size, "%s%slibamdhip64.so%s", roots[i], i ? "/lib/" : "", *suffix);
        if (dlopen(path, mode)) return 1;
      }
    }
  }
  return 0;
}

static int start(mlfc_gpu_model* model, session* s) {
  char path[4096];
  /* A runtime that the program already has alone knows its memory and streams. */
  if (!find_library(path, sizeof path, RTLD_NOW | RTLD_NOLOAD) &&
      !find_library(path, sizeof path, RTLD_NOW)) {
    return mlfc_gpu_fail(model,
                         "cannot load the HIP runtime, libamdhip64.so; install ROCm 6 or later, and "
                         "set ROCM_PATH to its folder if that is not /opt/rocm");
  }
  if (mlfc_gpu_bind(model, path, NAMES, &s->api) ||
      mlfc_gpu_bind(model, path, "hipGetErrorName\0", &s->own.error_name) || CALL(cuInit, 0)) {
    return -1;
  }
  s->own.device = model->device - 1;
  if (!model->device && CALL(cuCtxGetDevice, &s->own.device)) return -1;
  s->own.has_device = 1;
  return 0;
}

static void stop(mlfc_gpu_model* model, session* s) { (void)model, (void)s; }

static int has_started(const session* s) { return s->own.has_device; }

static int is_lost(mlfc_gpu_model* model) {
  session* s = model->session;
  uint64_t id = 0;
  if (!s->own.block_id) return 0;
  int status = s->api.cuPointerGetAttribute(&id, POINTER_BUFFER_ID, s->block);
  if (status ? status != INVALID_VALUE : id == s->own.block_id) return 0;
  /* For the next session. It is kept plus one, since the first finds 0 there. */
  model->device = s->own.device + 1;
  return 1;
}

static const char* error_name(session* s, int status) { return s->own.error_name(status); }

static int enter(mlfc_gpu_model* model, session* s) {
  if (CALL(cuCtxGetDevice, &s->own.callers_device)) return -1;
  return s->own.callers_device == s->own.device ? 0 : CALL(hipSetDevice, s->own.device);
}

static int leave(mlfc_gpu_model* model, session* s, int failed) {
  int device = s->own.callers_device;
  int status = device == s->own.device ? 0 : s->api.hipSetDevice(device);
  return failed ? -1 : CHECK(hipSetDevice, status);
}

static int identify(mlfc_gpu_model* model, session* s) {
  return CALL(cuPointerGetAttribute, &s->own.block_id, POINTER_BUFFER_ID, s->block);
}

/* Releases differ in what they say of a code object for another processor. */
static void explain_image(mlfc_gpu_model* model, session* s, int status) {
  properties found;
  if (status != INVALID_IMAGE && status != NO_BINARY && status != OBJECT_INIT_FAILED) return;
  if (CALL(hipGetDevicePropertiesR0600, &found, s->own.device)) return;
  found.processor[strcspn(found.processor, ":")] = 0;
  add_to_error(model, "; a code object runs on one processor only, so compile with the target");
  add_to_error(model, " 'rocm -mcpu=");
  add_to_error(model, found.processor);
  add_to_error(model, "'");
}

/* HIP needs no leave. */
static int allow_shared(mlfc_gpu_model* model, session* s, void* function, int bytes) {
  return (void)model, (void)s, (void)function, (void)bytes, 0;
}

static int add_node(mlfc_gpu_model* model, session* s, void* graph, void** last,
                    const mlfc_gpu_launch* launch, void** args) {
  const mlfc_gpu_kernel* kernel = &model->kernels[launch->kernel];
  kernel_node node = {{kernel->block, 1, 1}, NULL, s->functions[launch->kernel],
                      {kernel->grid, 1, 1},  args, kernel->shared_bytes};
  void* before = *last;
  return CALL(cuGraphAddKernelNode_v2, last, graph, before ? &before : NULL, before != NULL, &node);
}

/* HIP may free a graph that is still running. The stream follows every earlier run. */
static int retire_graphs(mlfc_gpu_model* model, session* s, void* stream) {
  return CALL(cuStreamSynchronize, stream);
}

static int is_reachable(const mlfc_gpu_model* model, session* s, uint64_t address) {
  int device;
  (void)model;
  return !s->api.cuPointerGetAttribute(&device, POINTER_DEVICE, address) && device == s->own.device;
}

/* That would need CUDA's external events. */
static int join_capture(mlfc_gpu_model* model, session* s, const int64_t* sizes, void* stream) {
  (void)s, (void)sizes, (void)stream;
  return mlfc_gpu_fail(
      model, "a ROCm model cannot join a graph that is being captured; run it outside one");
}

static int mark_done(mlfc_gpu_model* model, session* s, void* stream, int capturing, int failed) {
  int status = s->api.hipEventRecord(s->done, stream);
  return (void)capturing, failed ? -1 : CHECK(hipEventRecord, status);
}

int32_t mlfc_rocm_enqueue(mlfc_gpu_model* model, void* const* inputs, void* const* outputs,
                          const int64_t* sizes, void* stream) {
  return stream_enqueue(model, inputs, outputs, sizes, stream);
}

int32_t mlfc_rocm_synchronize(mlfc_gpu_model* model, int64_t* sizes) {
  return stream_synchronize(model, sizes);
}

const mlfc_gpu_driver mlfc_rocm_driver = STREAM_DRIVER;
