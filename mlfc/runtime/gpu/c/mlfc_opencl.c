/* The OpenCL driver. It uses the device that MLFC_OPENCL_DEVICE numbers, or else the first GPU, or
 * else the first device. */
#include <stdlib.h>

#include "mlfc_gpu.h"

enum { MAX_DEVICES = 64, TYPE_GPU = 1 << 2, READ_WRITE = 1, EXACT_DIVISION = 1 << 7 };
enum { DEVICE_TYPE = 0x1000, DEVICE_FLOAT_CONFIG = 0x101B, PROGRAM_BUILD_LOG = 0x1183 };
enum { DEVICE_MAX_ALLOCATION = 0x1010, KERNEL_THREADS = 0x11B0 };

#define ENTRY_POINTS(X)                                                                          \
  X(int32_t, clGetPlatformIDs, (uint32_t, void**, uint32_t*))                                    \
  X(int32_t, clGetDeviceIDs, (void*, uint64_t, uint32_t, void**, uint32_t*))                     \
  X(int32_t, clGetDeviceInfo, (void*, uint32_t, size_t, void*, size_t*))                         \
  X(void*, clCreateContext, (const void*, uint32_t, void* const*, void*, void*, int32_t*))       \
  X(void*, clCreateCommandQueue, (void*, void*, uint64_t, int32_t*))                             \
  X(void*, clCreateBuffer, (void*, uint64_t, size_t, void*, int32_t*))                           \
  X(void*, clCreateProgramWithSource, (void*, uint32_t, const char* const*, void*, int32_t*))    \
  X(int32_t, clBuildProgram, (void*, uint32_t, void* const*, const char*, void*, void*))         \
  X(int32_t, clGetProgramBuildInfo, (void*, void*, uint32_t, size_t, void*, size_t*))            \
  X(void*, clCreateKernel, (void*, const char*, int32_t*))                                       \
  X(int32_t, clGetKernelWorkGroupInfo, (void*, void*, uint32_t, size_t, void*, size_t*))         \
  X(int32_t, clSetKernelArg, (void*, uint32_t, size_t, const void*))                             \
  X(int32_t, clEnqueueNDRangeKernel,                                                             \
    (void*, void*, uint32_t, const size_t*, const size_t*, const size_t*, uint32_t, void*,       \
     void*))                                                                                     \
  X(int32_t, clEnqueueWriteBuffer,                                                               \
    (void*, void*, uint32_t, size_t, size_t, const void*, uint32_t, void*, void*))               \
  X(int32_t, clEnqueueReadBuffer,                                                                \
    (void*, void*, uint32_t, size_t, size_t, void*, uint32_t, void*, void*))                     \
  X(int32_t, clFinish, (void*))                                                                  \
  X(int32_t, clReleaseKernel, (void*))                                                           \
  X(int32_t, clReleaseProgram, (void*))                                                          \
  X(int32_t, clReleaseMemObject, (void*))                                                        \
  X(int32_t, clReleaseCommandQueue, (void*))                                                     \
  X(int32_t, clReleaseContext, (void*))
#define POINTER(result, name, parameters) result(*name) parameters;
#define NAME(result, name, parameters) #name "\0"

/* One allocation. A block that is too large for one has several, in order. */
typedef struct part {
  uint64_t start, stop;
  void* memory;
  struct part* next;
} part;

typedef struct {
  struct {
    ENTRY_POINTS(POINTER)
  } api;
  int32_t status;
  void *device, *context, *queue, *program;
  part* parts;
  int32_t* words; /* A copy of the status words. */
  size_t words_size;
  void* kernels[]; /* One for each launch, so that arguments are set only once. */
} session;

static int check(mlfc_gpu_model* model, const char* call, int32_t status) {
  return status ? mlfc_gpu_fail(model, "%s failed with OpenCL error %d", call, (int)status) : 0;
}

#define CALL(name, ...) check(model, #name, s->api.name(__VA_ARGS__))
#define CREATE(object, name, ...) \
  ((object) = s->api.name(__VA_ARGS__, &s->status), check(model, #name, s->status))

static int choose_device(mlfc_gpu_model* model, session* s) {
  void *platforms[MAX_DEVICES], *devices[MAX_DEVICES];
  uint32_t num_platforms, count = 0, more;
  /* OpenCL reports an empty list as an error. */
  if (s->api.clGetPlatformIDs(MAX_DEVICES, platforms, &num_platforms)) num_platforms = 0;
  for (uint32_t i = 0; i < num_platforms && i < MAX_DEVICES && count < MAX_DEVICES; ++i) {
    uint32_t room = MAX_DEVICES - count;
    if (s->api.clGetDeviceIDs(platforms[i], 0xFFFFFFFF, room, devices + count, &more)) continue;
    count += more < room ? more : room;
  }
  if (!count) return mlfc_gpu_fail(model, "no OpenCL platform has a device; install a driver");
  s->device = devices[0];
  for (uint32_t i = count; i--;) {
    uint64_t type;
    if (CALL(clGetDeviceInfo, devices[i], DEVICE_TYPE, sizeof type, &type, NULL)) return -1;
    if (type & TYPE_GPU) s->device = devices[i];
  }
  return mlfc_gpu_named_device(model, "MLFC_OPENCL_DEVICE", devices, count, &s->device);
}

static int allocate(mlfc_gpu_model* model, session* s) {
  uint64_t limit, size = model->plan->size;
  if (CALL(clGetDeviceInfo, s->device, DEVICE_MAX_ALLOCATION, sizeof limit, &limit, NULL)) return -1;
  part** link = &s->parts;
  for (uint64_t start = 0, stop; start < size; start = stop) {
    if (mlfc_gpu_part_end(model, start, limit, "CL_DEVICE_MAX_MEM_ALLOC_SIZE", &stop)) return -1;
    part* p = *link = calloc(1, sizeof *p);
    if (!p) return mlfc_gpu_fail(model, "the host is out of memory");
    p->start = start, p->stop = stop, link = &p->next;
    if (CREATE(p->memory, clCreateBuffer, s->context, READ_WRITE, stop - start, NULL)) return -1;
  }
  return 0;
}

static const part* part_at(const session* s, uint64_t offset) {
  const part* p = s->parts;
  while (p->next && offset >= p->stop) p = p->next;
  return p;
}

static int build(mlfc_gpu_model* model, session* s) {
  uint64_t config;
  size_t size = 0;
  if (CALL(clGetDeviceInfo, s->device, DEVICE_FLOAT_CONFIG, sizeof config, &config, NULL) ||
      CREATE(s->program, clCreateProgramWithSource, s->context, 1, model->images, NULL)) {
    return -1;
  }
  const char* exact = "-w -cl-fp32-correctly-rounded-divide-sqrt -DMLFC_DEVICE_ROUNDS";
  const char* flags = config & EXACT_DIVISION ? exact : "-w";
  if (!CALL(clBuildProgram, s->program, 1, &s->device, flags, NULL, NULL)) return 0;
  s->api.clGetProgramBuildInfo(s->program, s->device, PROGRAM_BUILD_LOG, 0, NULL, &size);
  char* log = calloc(size + 1, 1);
  if (log && !s->api.clGetProgramBuildInfo(s->program, s->device, PROGRAM_BUILD_LOG, size, log, 0)) {
    mlfc_gpu_fail(model, "clBuildProgram failed: %s", log);
  }
  free(log);
  return -1;
}

/* A kernel that takes many registers may have fewer threads than the device allows. */
static int check_threads(mlfc_gpu_model* model, session* s) {
  size_t least = SIZE_MAX, threads = 0, limit;
  for (size_t i = 0; i < model->plan->num_launches; ++i) {
    size_t block = model->kernels[model->plan->launches[i].kernel].block;
    if (CALL(clGetKernelWorkGroupInfo, s->kernels[i], s->device, KERNEL_THREADS, sizeof limit,
             &limit, NULL)) {
      return -1;
    }
    if (block > limit && limit < least) least = limit, threads = block;
  }
  if (!threads) return 0;
  return mlfc_gpu_fail(model,
                       "a kernel has %zu threads in a block, and the device allows it %zu "
                       "(CL_KERNEL_WORK_GROUP_SIZE); compile with the target "
                       "'opencl -max_num_threads=%zu'",
                       threads, least, least);
}

static int opencl_open(mlfc_gpu_model* model) {
  const mlfc_gpu_plan* plan = model->plan;
  session* s = model->session = calloc(1, sizeof *s + plan->num_launches * sizeof(void*));
  if (!s) return mlfc_gpu_fail(model, "the host is out of memory");
  s->words_size = mlfc_gpu_count_checks(model) * sizeof *s->words;
  if (!(s->words = calloc(s->words_size + 1, 1))) {
    return mlfc_gpu_fail(model, "the host is out of memory");
  }
  if (mlfc_gpu_bind(model, "libOpenCL.so.1", ENTRY_POINTS(NAME), &s->api) ||
      choose_device(model, s) ||
      CREATE(s->context, clCreateContext, NULL, 1, &s->device, NULL, NULL) ||
      CREATE(s->queue, clCreateCommandQueue, s->context, s->device, 0) ||
      allocate(model, s) || model->driver->write(model, plan->status, s->words, s->words_size) ||
      (model->num_kernels && build(model, s))) {
    return -1;
  }
  for (size_t i = 0; i < plan->num_launches; ++i) {
    const mlfc_gpu_launch* launch = &plan->launches[i];
    const char* symbol = model->kernels[launch->kernel].symbol;
    if (CREATE(s->kernels[i], clCreateKernel, s->program, symbol)) return -1;
    for (uint32_t n = 0; n < launch->num_args; ++n) {
      const part* p = part_at(s, launch->args[n]);
      uint64_t offset = launch->args[n] - p->start;
      if (CALL(clSetKernelArg, s->kernels[i], 2 * n, sizeof p->memory, &p->memory) ||
          CALL(clSetKernelArg, s->kernels[i], 2 * n + 1, sizeof offset, &offset)) {
        return -1;
      }
    }
  }
  return check_threads(model, s);
}

static int opencl_write(mlfc_gpu_model* model, uint64_t offset, const void* data, size_t size) {
  session* s = model->session;
  /* The constants come in one piece, which may fill several parts. */
  for (size_t done = 0, count; done < size; done += count) {
    const part* p = part_at(s, offset + done);
    uint64_t at = offset + done, room = p->stop - at;
    count = p->next && room < size - done ? room : size - done;
    if (CALL(clEnqueueWriteBuffer, s->queue, p->memory, 1, at - p->start, count,
             (const char*)data + done, 0, NULL, NULL)) {
      return -1;
    }
  }
  return 0;
}

static int opencl_read(mlfc_gpu_model* model, uint64_t offset, void* data, size_t size) {
  session* s = model->session;
  const part* p = part_at(s, offset);
  return CALL(clEnqueueReadBuffer, s->queue, p->memory, 1, offset - p->start, size, data, 0, 0, 0);
}

static int opencl_launch(mlfc_gpu_model* model) {
  session* s = model->session;
  for (size_t i = 0; i < model->plan->num_launches; ++i) {
    const mlfc_gpu_kernel* kernel = &model->kernels[model->plan->launches[i].kernel];
    size_t block = kernel->block, all = block * kernel->grid;
    if (CALL(clEnqueueNDRangeKernel, s->queue, s->kernels[i], 1, NULL, &all, &block, 0, 0, 0)) {
      return -1;
    }
  }
  return 0;
}

static int32_t opencl_finish(mlfc_gpu_model* model) {
  session* s = model->session;
  if (!s->words_size) return CALL(clFinish, s->queue);
  return mlfc_gpu_collect_failure(model, s->words, s->words_size);
}

/* There is no remedy for a failure to free, and its message would hide the cause of closing. */
static void opencl_close(mlfc_gpu_model* model) {
  session* s = model->session;
  for (size_t i = 0; i < model->plan->num_launches; ++i) {
    if (s->kernels[i]) s->api.clReleaseKernel(s->kernels[i]);
  }
  if (s->program) s->api.clReleaseProgram(s->program);
  for (part* p; (p = s->parts); free(p)) {
    if (p->memory) s->api.clReleaseMemObject(p->memory);
    s->parts = p->next;
  }
  if (s->queue) s->api.clReleaseCommandQueue(s->queue);
  if (s->context) s->api.clReleaseContext(s->context);
  free(s->words);
  free(s);
}

const mlfc_gpu_driver mlfc_opencl_driver = {
    .open = opencl_open,
    .write = opencl_write,
    .read = opencl_read,
    .launch = opencl_launch,
    .finish = opencl_finish,
    .close = opencl_close,
};
