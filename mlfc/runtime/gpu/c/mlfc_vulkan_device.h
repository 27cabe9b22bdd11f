/* A model's Vulkan device: which it is, what it allows, and what must be destroyed with it. */
#ifndef MLFC_VULKAN_DEVICE_H_
#define MLFC_VULKAN_DEVICE_H_

#include "mlfc_gpu.h"
#include "mlfc_vulkan_api.h"

enum { MLFC_VULKAN_FEATURES = 4, MLFC_VULKAN_FLOAT_CONTROLS = 2 };

typedef void (*mlfc_vulkan_destroy)(void* device, uint64_t handle, void* allocator);

typedef struct mlfc_vulkan_object {
  mlfc_vulkan_destroy destroy;
  uint64_t handle;
  struct mlfc_vulkan_object* older;
} mlfc_vulkan_object;

typedef struct {
  mlfc_gpu_model* model;
  struct {
#define POINTER(result, name, parameters) result(*name) parameters;
    VK_ENTRY_POINTS(POINTER)
  } api;
  void *instance, *physical, *device, *queue;
  uint64_t pool, max_allocation;
  VkPhysicalDeviceLimits limits;
  uint32_t features[MLFC_VULKAN_FEATURES]; /* 8-bit and 16-bit buffers, int64 and float64. */
  int float_controls[MLFC_VULKAN_FLOAT_CONTROLS]; /* It keeps NaNs, and it rounds to even. */
  mlfc_vulkan_object* objects;
} mlfc_vulkan;

/* These act on `vk`. Each that has a result gives 0, or -1 from mlfc_gpu_fail. */
#define INFO(type, ...) (&(type){.sType = type##_TYPE, __VA_ARGS__})
#define BLANK(type) (&(type){.sType = type##_TYPE})
#define CALL(name, ...) mlfc_vulkan_check(vk, #name, vk->api.name(__VA_ARGS__))
#define OWN(handle, destroy, name, ...)                    \
  (CALL(name, vk->device, __VA_ARGS__, NULL, &(handle)) || \
   mlfc_vulkan_own(vk, vk->api.destroy, handle))
#define CREATE(handle, kind, ...) \
  OWN(handle, vkDestroy##kind, vkCreate##kind, INFO(Vk##kind##CreateInfo, __VA_ARGS__))

int mlfc_vulkan_check(mlfc_vulkan* vk, const char* call, int32_t status);
int mlfc_vulkan_own(mlfc_vulkan* vk, mlfc_vulkan_destroy destroy, uint64_t handle);

/* `close` also undoes an `open` that failed. */
int mlfc_vulkan_open(mlfc_vulkan* vk);
void mlfc_vulkan_close(mlfc_vulkan* vk);

/* A buffer for kernels or, if `mapped` is to get its address on the host, one for copies. */
int mlfc_vulkan_buffer(mlfc_vulkan* vk, uint64_t size, uint64_t* buffer, char** mapped);

int mlfc_vulkan_command_buffer(mlfc_vulkan* vk, void** commands);
int mlfc_vulkan_begin(mlfc_vulkan* vk, void* commands);

/* What follows in the queue, or else the host, waits for all that came before. */
void mlfc_vulkan_barrier(mlfc_vulkan* vk, void* commands, int for_host);

/* One allocation. A block that is too large for one has several, in order. */
typedef struct mlfc_vulkan_part {
  uint64_t start, stop, buffer;
  struct mlfc_vulkan_part* next;
} mlfc_vulkan_part;

static inline const mlfc_vulkan_part* mlfc_vulkan_part_at(const mlfc_vulkan_part* p,
                                                          uint64_t offset) {
  while (p->next && offset >= p->stop) p = p->next;
  return p;
}

/* Names all that the kernels need and the device lacks. */
int mlfc_vulkan_check_kernels(mlfc_vulkan* vk);

/* Makes the pipelines, and records the plan's launches. */
int mlfc_vulkan_record(mlfc_vulkan* vk, const mlfc_vulkan_part* parts, void* commands);

#endif /* MLFC_VULKAN_DEVICE_H_ */
