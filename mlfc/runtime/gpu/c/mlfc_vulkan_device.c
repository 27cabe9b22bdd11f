/* Opens the Vulkan device that MLFC_VULKAN_DEVICE numbers, or else the first discrete GPU, the
 * first integrated one, or the first device. */
#include "mlfc_vulkan_device.h"

#include <stdlib.h>
#include <string.h>

#ifdef __ANDROID__
#define LIBRARY "libvulkan.so"
#else
#define LIBRARY "libvulkan.so.1"
#endif
#define NAME(result, name, parameters) #name "\0"

enum { MAX_LISTED = 64, INCOMPLETE = 5 };

#define SMALLER "free some of the device's memory, or compile for a smaller batch"
#define INSTALL "install your GPU's Vulkan driver, or mesa-vulkan-drivers to run on the CPU"
#define OTHER "choose another device with MLFC_VULKAN_DEVICE"

/* The last stands for all others. */
static const struct {
  int32_t status;
  const char *meaning, *remedy;
} errors[] = {
    {-1, "VK_ERROR_OUT_OF_HOST_MEMORY", SMALLER},
    {-2, "VK_ERROR_OUT_OF_DEVICE_MEMORY", SMALLER},
    {-3, "VK_ERROR_INITIALIZATION_FAILED", INSTALL},
    {-4, "VK_ERROR_DEVICE_LOST", "release the model, or use a smaller one if a run timed out"},
    {-9, "VK_ERROR_INCOMPATIBLE_DRIVER", INSTALL},
    {0, "a Vulkan error", OTHER},
};

int mlfc_vulkan_check(mlfc_vulkan* vk, const char* call, int32_t status) {
  if (!status) return 0;
  size_t n = 0;
  while (errors[n].status && errors[n].status != status) ++n;
  return mlfc_gpu_fail(vk->model, "%s failed with %s (%d); %s", call, errors[n].meaning,
                       (int)status, errors[n].remedy);
}

int mlfc_vulkan_own(mlfc_vulkan* vk, mlfc_vulkan_destroy destroy, uint64_t handle) {
  mlfc_vulkan_object* object = malloc(sizeof *object);
  if (!object) {
    destroy(vk->device, handle, NULL);
    return mlfc_gpu_fail(vk->model, "the host is out of memory");
  }
  *object = (mlfc_vulkan_object){destroy, handle, vk->objects};
  vk->objects = object;
  return 0;
}

static int choose_device(mlfc_vulkan* vk) {
  void* devices[MAX_LISTED];
  uint32_t listed = MAX_LISTED, count = 0;
  int32_t status = vk->api.vkEnumeratePhysicalDevices(vk->instance, &listed, devices);
  if (status == INCOMPLETE) status = 0;
  if (mlfc_vulkan_check(vk, "vkEnumeratePhysicalDevices", status)) return -1;
  int best = -1;
  for (uint32_t i = 0; i < listed; ++i) {
    VkPhysicalDeviceProperties has;
    vk->api.vkGetPhysicalDeviceProperties(devices[i], &has);
    if (has.apiVersion < VK_API_VERSION_1_1) continue;
    int rank = 2 * (has.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU) +
               (has.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU);
    if (rank > best) best = rank, vk->physical = devices[i];
    devices[count++] = devices[i];
  }
  if (!count) return mlfc_gpu_fail(vk->model, "no device has Vulkan 1.1; " INSTALL);
  return mlfc_gpu_named_device(vk->model, "MLFC_VULKAN_DEVICE", devices, count, &vk->physical);
}

static int has_extension(mlfc_vulkan* vk, const char* name, int* found) {
  uint32_t count;
  if (CALL(vkEnumerateDeviceExtensionProperties, vk->physical, NULL, &count, NULL)) return -1;
  VkExtensionProperties* all = calloc(count + 1, sizeof *all);
  if (!all) return mlfc_gpu_fail(vk->model, "the host is out of memory");
  int failed = CALL(vkEnumerateDeviceExtensionProperties, vk->physical, NULL, &count, all);
  for (*found = 0; !failed && count--;) *found |= !strcmp(all[count].extensionName, name);
  free(all);
  return failed;
}

static int find_family(mlfc_vulkan* vk, uint32_t* family) {
  VkQueueFamilyProperties families[MAX_LISTED];
  uint32_t count = MAX_LISTED;
  vk->api.vkGetPhysicalDeviceQueueFamilyProperties(vk->physical, &count, families);
  for (*family = 0; *family < count; ++*family) {
    if (families[*family].queueFlags & VK_QUEUE_COMPUTE_BIT) return 0;
  }
  return mlfc_gpu_fail(vk->model, "the device has no queue for computing; " OTHER);
}

static void read_properties(mlfc_vulkan* vk, int has_controls) {
  VkPhysicalDeviceFloatControlsProperties* floats = BLANK(VkPhysicalDeviceFloatControlsProperties);
  VkPhysicalDeviceMaintenance3Properties* memory =
      INFO(VkPhysicalDeviceMaintenance3Properties, .pNext = has_controls ? floats : NULL);
  VkPhysicalDeviceProperties2* all = INFO(VkPhysicalDeviceProperties2, .pNext = memory);
  vk->api.vkGetPhysicalDeviceProperties2(vk->physical, all);
  vk->limits = all->properties.limits;
  vk->max_allocation = memory->maxMemoryAllocationSize;
  /* An index into a descriptor is signed. */
  if (vk->limits.maxStorageBufferRange > 1u << 31) vk->limits.maxStorageBufferRange = 1u << 31;
  int no_doubles = !vk->features[3];
  vk->float_controls[0] = floats->shaderSignedZeroInfNanPreserveFloat32 &&
                          (floats->shaderSignedZeroInfNanPreserveFloat64 || no_doubles);
  vk->float_controls[1] =
      floats->shaderRoundingModeRTEFloat32 && (floats->shaderRoundingModeRTEFloat64 || no_doubles);
}

/* It gets each feature that a kernel could use, and no other: checked buffer accesses cost time. */
static int create_device(mlfc_vulkan* vk, uint32_t family) {
  const char* extensions[] = {"VK_KHR_8bit_storage", "VK_KHR_shader_float_controls"};
  int has_bytes = 0, has_controls = 0;
  if (has_extension(vk, extensions[0], &has_bytes) ||
      has_extension(vk, extensions[1], &has_controls)) {
    return -1;
  }
  VkPhysicalDevice8BitStorageFeatures* bytes = BLANK(VkPhysicalDevice8BitStorageFeatures);
  VkPhysicalDevice16BitStorageFeatures* halves =
      INFO(VkPhysicalDevice16BitStorageFeatures, .pNext = has_bytes ? bytes : NULL);
  VkPhysicalDeviceFeatures2* all = INFO(VkPhysicalDeviceFeatures2, .pNext = halves);
  vk->api.vkGetPhysicalDeviceFeatures2(vk->physical, all);
  uint32_t* has = vk->features;
  has[0] = bytes->storageBuffer8BitAccess, has[1] = halves->storageBuffer16BitAccess;
  has[2] = all->features.shaderInt64, has[3] = all->features.shaderFloat64;
  memset(bytes->unused, 0, sizeof bytes->unused);
  memset(halves->unused, 0, sizeof halves->unused);
  all->features = (VkPhysicalDeviceFeatures){.shaderInt64 = has[2], .shaderFloat64 = has[3]};
  read_properties(vk, has_controls);

  float priority = 1;
  VkDeviceQueueCreateInfo* queue = INFO(VkDeviceQueueCreateInfo, .queueFamilyIndex = family,
                                        .queueCount = 1, .pQueuePriorities = &priority);
  return CALL(vkCreateDevice, vk->physical,
              INFO(VkDeviceCreateInfo, .pNext = all, .queueCreateInfoCount = 1,
                   .pQueueCreateInfos = queue, .enabledExtensionCount = has_bytes + has_controls,
                   .ppEnabledExtensionNames = extensions + !has_bytes),
              NULL, &vk->device);
}

int mlfc_vulkan_open(mlfc_vulkan* vk) {
  VkApplicationInfo* application = INFO(VkApplicationInfo, .apiVersion = VK_API_VERSION_1_1);
  void* instance;
  uint32_t family;
  if (mlfc_gpu_bind(vk->model, LIBRARY, VK_ENTRY_POINTS(NAME), &vk->api) ||
      CALL(vkCreateInstance, INFO(VkInstanceCreateInfo, .pApplicationInfo = application), NULL,
           &instance)) {
    return -1;
  }
  vk->instance = instance;
  if (choose_device(vk) || find_family(vk, &family)) return -1;
  if (create_device(vk, family)) return vk->device = NULL, -1;
  vk->api.vkGetDeviceQueue(vk->device, family, 0, &vk->queue);
  return -CREATE(vk->pool, CommandPool, .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                 .queueFamilyIndex = family);
}

void mlfc_vulkan_close(mlfc_vulkan* vk) {
  for (mlfc_vulkan_object* object; (object = vk->objects); free(object)) {
    object->destroy(vk->device, object->handle, NULL);
    vk->objects = object->older;
  }
  if (vk->device) vk->api.vkDestroyDevice(vk->device, NULL);
  if (vk->instance) vk->api.vkDestroyInstance(vk->instance, NULL);
}

/* Vulkan promises a type that has the `least` properties. */
static uint32_t memory_type(mlfc_vulkan* vk, uint32_t allowed, uint32_t wished, uint32_t least) {
  VkPhysicalDeviceMemoryProperties has;
  vk->api.vkGetPhysicalDeviceMemoryProperties(vk->physical, &has);
  for (uint32_t n = 0; n < has.memoryTypeCount; ++n) {
    if (allowed >> n & 1 && (has.memoryTypes[n].propertyFlags & wished) == wished) return n;
  }
  return wished == least ? 0 : memory_type(vk, allowed, least, least);
}

int mlfc_vulkan_buffer(mlfc_vulkan* vk, uint64_t size, uint64_t* buffer, char** mapped) {
  uint32_t usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  uint32_t mappable = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  if (!mapped) usage |= VK_BUFFER_USAGE_STORAGE_BUFFER_BIT;
  if (CREATE(*buffer, Buffer, .size = size, .usage = usage)) return -1;
  VkMemoryRequirements needs;
  vk->api.vkGetBufferMemoryRequirements(vk->device, *buffer, &needs);
  uint32_t allowed = needs.memoryTypeBits;
  uint32_t cached = mappable | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  uint32_t type = mapped ? memory_type(vk, allowed, cached, mappable)
                         : memory_type(vk, allowed, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0);
  uint64_t memory;
  return -(OWN(memory, vkFreeMemory, vkAllocateMemory,
               INFO(VkMemoryAllocateInfo, .allocationSize = needs.size, .memoryTypeIndex = type)) ||
           CALL(vkBindBufferMemory, vk->device, *buffer, memory, 0) ||
           (mapped && CALL(vkMapMemory, vk->device, memory, 0, size, 0, mapped)));
}

int mlfc_vulkan_command_buffer(mlfc_vulkan* vk, void** commands) {
  return CALL(vkAllocateCommandBuffers, vk->device,
              INFO(VkCommandBufferAllocateInfo, .commandPool = vk->pool, .commandBufferCount = 1),
              commands);
}

int mlfc_vulkan_begin(mlfc_vulkan* vk, void* commands) {
  return -(CALL(vkResetCommandBuffer, commands, 0) ||
           CALL(vkBeginCommandBuffer, commands, BLANK(VkCommandBufferBeginInfo)));
}

void mlfc_vulkan_barrier(mlfc_vulkan* vk, void* commands, int for_host) {
  uint32_t stages = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
  uint32_t writes = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
  uint32_t accesses = writes | VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT;
  VkMemoryBarrier* barrier = INFO(VkMemoryBarrier, .srcAccessMask = writes,
                                  .dstAccessMask = for_host ? VK_ACCESS_HOST_READ_BIT : accesses);
  vk->api.vkCmdPipelineBarrier(commands, stages, for_host ? VK_PIPELINE_STAGE_HOST_BIT : stages, 0,
                               1, barrier, 0, NULL, 0, NULL);
}
