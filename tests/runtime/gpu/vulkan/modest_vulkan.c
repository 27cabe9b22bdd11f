/* Passes calls on to the Vulkan loader at LOADER, as the least of devices would take them.
 *
 * It has no optional feature, aligns descriptors to 256 bytes, and aborts on a call beyond a limit.
 * MODEST_BYTES limits an allocation, and MODEST_RANGE a descriptor. The call that MODEST_FAIL names
 * fails, and the file MODEST_TRACE gets a line for each command and pipeline. */
#define VK_NO_PROTOTYPES
#undef NDEBUG
#include <assert.h>
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#define REAL(name) ((PFN_##name)dlsym(dlopen(LOADER, RTLD_NOW), #name))
#define MAY_FAIL if (fails(__func__)) return VK_ERROR_OUT_OF_DEVICE_MEMORY

static int fails(const char* name) {
  return getenv("MODEST_FAIL") && !strcmp(getenv("MODEST_FAIL"), name);
}

static uint64_t limit(const char* name, uint64_t usual) {
  return getenv(name) ? strtoull(getenv(name), NULL, 10) : usual;
}

static void trace(const char* format, ...) {
  if (!getenv("MODEST_TRACE")) return;
  FILE* file = fopen(getenv("MODEST_TRACE"), "a");
  va_list args;
  va_start(args, format);
  vfprintf(file, format, args);
  va_end(args);
  fclose(file);
}

/* Each takes at most six integers or pointers. */
#define PASS(name)                                                                 \
  VkResult name(void* a, void* b, void* c, void* d, void* e, void* f) {            \
    MAY_FAIL;                                                                      \
    return ((__typeof__(&name))dlsym(dlopen(LOADER, RTLD_NOW), #name))(a, b, c, d, e, f); \
  }
PASS(vkCreateInstance) PASS(vkEnumeratePhysicalDevices) PASS(vkCreateBuffer)
PASS(vkBindBufferMemory) PASS(vkMapMemory) PASS(vkCreatePipelineLayout) PASS(vkCreateDescriptorPool)
PASS(vkAllocateDescriptorSets) PASS(vkCreateCommandPool) PASS(vkAllocateCommandBuffers)
PASS(vkResetCommandBuffer) PASS(vkBeginCommandBuffer) PASS(vkEndCommandBuffer)

VkResult vkQueueWaitIdle(VkQueue queue) {
  VkResult result = REAL(vkQueueWaitIdle)(queue);
  MAY_FAIL;
  return result;
}

VkResult vkQueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo* work, VkFence fence) {
  MAY_FAIL;
  trace("submit %u\n", work->commandBufferCount);
  return REAL(vkQueueSubmit)(queue, count, work, fence);
}

VkResult vkEnumerateDeviceExtensionProperties(void* device, void* layer, uint32_t* count,
                                              void* all) {
  MAY_FAIL;
  *count = 0;
  return VK_SUCCESS;
}

void vkGetPhysicalDeviceFeatures2(void* device, VkPhysicalDeviceFeatures2* all) {}

void vkGetPhysicalDeviceProperties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2* all) {
  REAL(vkGetPhysicalDeviceProperties2)(device, all);
  VkPhysicalDeviceLimits* limits = &all->properties.limits;
  limits->maxStorageBufferRange = limit("MODEST_RANGE", 1 << 27);
  limits->maxPerStageDescriptorStorageBuffers = 4;
  limits->maxComputeSharedMemorySize = 16384;
  limits->maxComputeWorkGroupInvocations = 128;
  limits->minStorageBufferOffsetAlignment = 256;
  for (VkBaseOutStructure* x = all->pNext; x; x = x->pNext) {
    assert(x->sType != VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FLOAT_CONTROLS_PROPERTIES);
    if (x->sType != VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES) continue;
    ((VkPhysicalDeviceMaintenance3Properties*)x)->maxMemoryAllocationSize =
        limit("MODEST_BYTES", 1 << 30);
  }
}

/* The validation layer then refuses a kernel that needs any feature or extension. */
VkResult vkCreateDevice(VkPhysicalDevice device, const VkDeviceCreateInfo* info, void* with,
                        VkDevice* made) {
  MAY_FAIL;
  assert(!info->enabledExtensionCount);
  return REAL(vkCreateDevice)(device, info, with, made);
}

VkResult vkAllocateMemory(VkDevice device, const VkMemoryAllocateInfo* info, void* with,
                          VkDeviceMemory* made) {
  MAY_FAIL;
  trace("allocate %lu\n", info->allocationSize);
  assert(info->allocationSize <= limit("MODEST_BYTES", 1 << 30));
  return REAL(vkAllocateMemory)(device, info, with, made);
}

VkResult vkCreateShaderModule(VkDevice device, const VkShaderModuleCreateInfo* info, void* with,
                              VkShaderModule* made) {
  MAY_FAIL;
  trace("module %zu\n", info->codeSize);
  return REAL(vkCreateShaderModule)(device, info, with, made);
}

VkResult vkCreateDescriptorSetLayout(VkDevice device, const VkDescriptorSetLayoutCreateInfo* info,
                                     void* with, VkDescriptorSetLayout* made) {
  MAY_FAIL;
  assert(!info->bindingCount || info->bindingCount * info->pBindings->descriptorCount <= 4);
  return REAL(vkCreateDescriptorSetLayout)(device, info, with, made);
}

VkResult vkCreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                  const VkComputePipelineCreateInfo* info, void* with,
                                  VkPipeline* made) {
  MAY_FAIL;
  const VkSpecializationInfo* constants = info->stage.pSpecializationInfo;
  trace("pipeline");
  for (uint32_t n = 0; n < constants->mapEntryCount; ++n) {
    trace(" %u", ((uint32_t*)constants->pData)[n]);
  }
  trace("\n");
  return REAL(vkCreateComputePipelines)(device, cache, count, info, with, made);
}

void vkUpdateDescriptorSets(VkDevice device, uint32_t count, const VkWriteDescriptorSet* write,
                            uint32_t copies, void* copy) {
  for (uint32_t n = 0; count && n < write->descriptorCount; ++n) {
    const VkDescriptorBufferInfo* x = &write->pBufferInfo[n];
    trace("descriptor %lu %lu\n", x->offset, x->range);
    assert(x->offset % 256 == 0 && x->range <= limit("MODEST_RANGE", 1 << 27));
  }
  REAL(vkUpdateDescriptorSets)(device, count, write, copies, copy);
}

void vkCmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
  trace("command dispatch %u %u\n", x, y);
  assert(x <= 65535 && y <= 65535);
  REAL(vkCmdDispatch)(commands, x, y, z);
}

void vkCmdPipelineBarrier(VkCommandBuffer commands, uint32_t before, uint32_t after, uint32_t flags,
                          uint32_t count, const VkMemoryBarrier* barrier, uint32_t buffers,
                          void* buffer, uint32_t images, void* image) {
  trace("command barrier %x %x %x %x\n", before, after, barrier->srcAccessMask,
        barrier->dstAccessMask);
  REAL(vkCmdPipelineBarrier)(commands, before, after, flags, count, barrier, buffers, buffer,
                             images, image);
}
