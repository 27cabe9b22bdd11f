/* Runs a GPU module. The driver is found at run time, so linking needs only -ldl. */
#ifndef MLFC_GPU_H_
#define MLFC_GPU_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mlfc_gpu_model mlfc_gpu_model;

/* Readies `tvmgen_<mod>_model` of a graph module from <mod>.graph (NUL-terminated) and
 * <mod>.params, which must be aligned to 8 bytes. Neither is needed afterwards. Returns 0 or -1. */
int32_t mlfc_gpu_load_graph(mlfc_gpu_model* model, const char* json, const void* params,
                            size_t params_size);

/* Runs the model on buffers in host memory. Returns 0, the status of a check that failed, or -1.
 * Runs of one model must not overlap in time. */
int32_t mlfc_gpu_run(mlfc_gpu_model* model, void* const* inputs, void* const* outputs);

/* The same for a model whose sizes vary: `sizes` has those that the caller sets, and then room for
 * those that the run sets. */
int32_t mlfc_gpu_run_with_sizes(mlfc_gpu_model* model, void* const* inputs, void* const* outputs,
                                int64_t* sizes);

/* On CUDA: puts a run on `stream`, a CUstream or a cudaStream_t, and does not wait. The buffers
 * are in device memory, aligned to 16 bytes. `sizes` is NULL if none vary. If an earlier such run is
 * found to have failed a check, this and mlfc_gpu_run start nothing, and return its status. */
int32_t mlfc_cuda_enqueue(mlfc_gpu_model* model, void* const* inputs, void* const* outputs,
                          const int64_t* sizes, void* stream);

/* Waits for those runs. Returns 0, the status of a check that one of them failed, or -1. Unless
 * `sizes` is NULL, it gets those that the last run set. */
int32_t mlfc_cuda_synchronize(mlfc_gpu_model* model, int64_t* sizes);

/* The same two on ROCm, where `stream` is a hipStream_t that is not being captured. */
int32_t mlfc_rocm_enqueue(mlfc_gpu_model* model, void* const* inputs, void* const* outputs,
                          const int64_t* sizes, void* stream);
int32_t mlfc_rocm_synchronize(mlfc_gpu_model* model, int64_t* sizes);

/* Gives the model's state its first value, after any runs on a stream. Returns 0, -1, or the status
 * of a check that one of those failed. */
int32_t mlfc_gpu_reset(mlfc_gpu_model* model);

/* Why a function last returned -1. */
const char* mlfc_gpu_error(const mlfc_gpu_model* model);

/* Frees what the model holds. A graph must be loaded again before another run. Returns 0, or the
 * status of a failed check that no call has yet returned. */
int32_t mlfc_gpu_release(mlfc_gpu_model* model);

/* The rest is for generated code and for the drivers. A model has one block of device memory, and
 * every place is an offset in it. */

/* Bytes of one of a launch's arguments. */
typedef struct {
  uint32_t argument;
  uint64_t start, size;
  int writes;
} mlfc_gpu_binding;

/* A kernel's SPIR-V, with the columns and rows in which its blocks are dispatched. */
typedef struct {
  const char* code;
  size_t size;
  uint32_t columns, rows, shared_bytes, descriptors, num_bindings;
  const mlfc_gpu_binding* bindings;
} mlfc_gpu_shader;

typedef struct {
  const char *name, *symbol;
  uint32_t grid, block;
  int32_t status; /* Of a check, which takes its status word last. Otherwise 0. */
  uint32_t shared_bytes; /* What a launch asks for, beside what the kernel declares. */
  int starts_early;      /* It waits for the launch before it itself. */
  const mlfc_gpu_shader* shader; /* On Vulkan alone. */
} mlfc_gpu_kernel;

typedef struct {
  uint32_t kernel, num_args;
  const uint64_t* args;
} mlfc_gpu_launch;

/* A tensor has `unit` bytes, times each of the sizes that `sizes` numbers. */
typedef struct {
  uint64_t offset, unit;
  size_t num_sizes;
  const uint32_t* sizes;
} mlfc_gpu_port;

typedef struct {
  int64_t low, high;
} mlfc_gpu_range;

typedef struct {
  uint64_t offset;
  size_t count;
} mlfc_gpu_sizes;

typedef struct {
  uint64_t size;
  uint64_t status; /* An int32 for each launch that can fail, in order, ends the block. */
  size_t num_inputs, num_outputs, num_launches;
  const mlfc_gpu_port* ports;
  const mlfc_gpu_launch* launches;
  const char* constants; /* They go at the start of the block. */
  size_t constants_size;
  mlfc_gpu_sizes given, found; /* The sizes that the caller sets, and those that a run sets. */
  const mlfc_gpu_range* ranges;
} mlfc_gpu_plan;

/* Each returns 0, or -1 from mlfc_gpu_fail. `close` also undoes an `open` that failed. */
typedef struct {
  int (*open)(mlfc_gpu_model* model);
  /* `data` must last until the next wait. */
  int (*write)(mlfc_gpu_model* model, uint64_t offset, const void* data, size_t size);
  /* This waits. */
  int (*read)(mlfc_gpu_model* model, uint64_t offset, void* data, size_t size);
  int (*launch)(mlfc_gpu_model* model);
  /* Waits for all work. It may also return the status of the first check that failed. */
  int32_t (*finish)(mlfc_gpu_model* model);
  /* The same for runs on the caller's streams. NULL where there are none. */
  int32_t (*settle)(mlfc_gpu_model* model);
  /* Whether a reset of the device has taken all that `open` made. NULL where none can. */
  int (*is_lost)(mlfc_gpu_model* model);
  void (*close)(mlfc_gpu_model* model);
} mlfc_gpu_driver;

extern const mlfc_gpu_driver mlfc_cuda_driver, mlfc_rocm_driver, mlfc_opencl_driver,
    mlfc_vulkan_driver;

struct mlfc_gpu_model {
  const mlfc_gpu_driver* driver;
  const char* const* images; /* Each holds every kernel. The last is NULL. */
  const mlfc_gpu_kernel* kernels;
  size_t num_kernels;
  const mlfc_gpu_plan* plan;
  void* session;    /* The driver's own. */
  void* graph_plan; /* The memory of a plan that was made from a graph. */
  int device;       /* That of the last session, for the one that follows a reset. */
  char error[1024];
  struct {
    uint64_t offset;
    const char* first; /* What a reset writes there. */
    size_t size;
  } state;
};

/* Opens the device and uploads the plan's constants and the first state. */
int mlfc_gpu_open(mlfc_gpu_model* model);

/* Opens the device unless it is open, as the first run and the first after a reset must. */
int mlfc_gpu_prepare(mlfc_gpu_model* model);

/* How many launches can fail. */
size_t mlfc_gpu_count_checks(const mlfc_gpu_model* model);

/* The status of the first of those whose word is set, or 0. */
int32_t mlfc_gpu_first_failure(const mlfc_gpu_model* model, const volatile int32_t* words);

/* The same where the words lie in the block: reads their `size` bytes, and clears them. */
int32_t mlfc_gpu_collect_failure(mlfc_gpu_model* model, int32_t* words, size_t size);

/* Where the longest allocation from `start` ends that cuts no buffer, and has at most `limit` bytes.
 * `name` is the driver's for that limit. */
int mlfc_gpu_part_end(mlfc_gpu_model* model, uint64_t start, uint64_t limit, const char* name,
                      uint64_t* stop);

/* Sets `device` to the one that a variable of the environment numbers, if that is set. */
int mlfc_gpu_named_device(mlfc_gpu_model* model, const char* variable, void* const* devices,
                          size_t count, void** device);

/* Whether each size that the caller sets is in its range. */
int mlfc_gpu_sizes_fit(const mlfc_gpu_plan* plan, const int64_t* sizes);

/* A tensor's bytes at these sizes, or with NULL at the largest. */
size_t mlfc_gpu_bytes(const mlfc_gpu_plan* plan, const mlfc_gpu_port* port, const int64_t* sizes);

/* Keeps a message, and returns -1. */
int mlfc_gpu_fail(mlfc_gpu_model* model, const char* format, ...);

/* Fills a struct of function pointers from the names, each of which ends in a NUL. */
int mlfc_gpu_bind(mlfc_gpu_model* model, const char* library, const char* names, void* table);

#ifdef __cplusplus
}
#endif

#endif /* MLFC_GPU_H_ */
