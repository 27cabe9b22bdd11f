/* The part of Vulkan 1.1 that the hosts call, so that building needs no SDK.
 *
 * The Python host reads this file too, so keep to its forms. A member that starts with `unused`
 * stands for a run of Vulkan's own. `T_TYPE` is the `sType` of a `T`. */
#ifndef MLFC_VULKAN_API_H_
#define MLFC_VULKAN_API_H_

#include <stddef.h>
#include <stdint.h>

enum {
  VK_API_VERSION_1_1 = 0x401000,
  VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU = 1,
  VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU = 2,
  VK_QUEUE_COMPUTE_BIT = 2,
  VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT = 1,
  VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT = 2,
  VK_MEMORY_PROPERTY_HOST_COHERENT_BIT = 4,
  VK_MEMORY_PROPERTY_HOST_CACHED_BIT = 8,
  VK_BUFFER_USAGE_TRANSFER_SRC_BIT = 1,
  VK_BUFFER_USAGE_TRANSFER_DST_BIT = 2,
  VK_BUFFER_USAGE_STORAGE_BUFFER_BIT = 0x20,
  VK_DESCRIPTOR_TYPE_STORAGE_BUFFER = 7,
  VK_SHADER_STAGE_COMPUTE_BIT = 0x20,
  VK_PIPELINE_BIND_POINT_COMPUTE = 1,
  VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT = 2,
  VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT = 0x800,
  VK_PIPELINE_STAGE_TRANSFER_BIT = 0x1000,
  VK_PIPELINE_STAGE_HOST_BIT = 0x4000,
  VK_ACCESS_SHADER_READ_BIT = 0x20,
  VK_ACCESS_SHADER_WRITE_BIT = 0x40,
  VK_ACCESS_TRANSFER_READ_BIT = 0x800,
  VK_ACCESS_TRANSFER_WRITE_BIT = 0x1000,
  VK_ACCESS_HOST_READ_BIT = 0x2000,

  VkApplicationInfo_TYPE = 0,
  VkInstanceCreateInfo_TYPE = 1,
  VkDeviceQueueCreateInfo_TYPE = 2,
  VkDeviceCreateInfo_TYPE = 3,
  VkSubmitInfo_TYPE = 4,
  VkMemoryAllocateInfo_TYPE = 5,
  VkBufferCreateInfo_TYPE = 12,
  VkShaderModuleCreateInfo_TYPE = 16,
  VkPipelineShaderStageCreateInfo_TYPE = 18,
  VkComputePipelineCreateInfo_TYPE = 29,
  VkPipelineLayoutCreateInfo_TYPE = 30,
  VkDescriptorSetLayoutCreateInfo_TYPE = 32,
  VkDescriptorPoolCreateInfo_TYPE = 33,
  VkDescriptorSetAllocateInfo_TYPE = 34,
  VkWriteDescriptorSet_TYPE = 35,
  VkCommandPoolCreateInfo_TYPE = 39,
  VkCommandBufferAllocateInfo_TYPE = 40,
  VkCommandBufferBeginInfo_TYPE = 42,
  VkMemoryBarrier_TYPE = 46,
  VkPhysicalDeviceFeatures2_TYPE = 1000059000,
  VkPhysicalDeviceProperties2_TYPE = 1000059001,
  VkPhysicalDevice16BitStorageFeatures_TYPE = 1000083000,
  VkPhysicalDeviceSubgroupProperties_TYPE = 1000094000,
  VkPhysicalDeviceMaintenance3Properties_TYPE = 1000168000,
  VkPhysicalDevice8BitStorageFeatures_TYPE = 1000177000,
  VkPhysicalDeviceFloatControlsProperties_TYPE = 1000197000,
};

#define VK_HEAD uint32_t sType; const void* pNext;

/* What a device has. */
typedef struct { char extensionName[256]; uint32_t specVersion; } VkExtensionProperties;
typedef struct { uint32_t queueFlags, unused[5]; } VkQueueFamilyProperties;
typedef struct {
  uint32_t unused0[7], maxStorageBufferRange, unused1[3]; uint64_t unused2[2];
  uint32_t unused3[3], maxPerStageDescriptorStorageBuffers, unused4[34];
  uint32_t maxComputeSharedMemorySize, maxComputeWorkGroupCount[3];
  uint32_t maxComputeWorkGroupInvocations, maxComputeWorkGroupSize[3], unused5[13];
  size_t minMemoryMapAlignment; uint64_t unused6[2], minStorageBufferOffsetAlignment;
  uint32_t unused7[35]; uint64_t unused8[3];
} VkPhysicalDeviceLimits;
typedef struct {
  uint32_t apiVersion, driverVersion, vendorID, deviceID, deviceType;
  char deviceName[256], unused0[16]; VkPhysicalDeviceLimits limits; uint32_t unused1[5];
} VkPhysicalDeviceProperties;
typedef struct { VK_HEAD VkPhysicalDeviceProperties properties; } VkPhysicalDeviceProperties2;
typedef struct { VK_HEAD uint32_t subgroupSize, unused[3]; } VkPhysicalDeviceSubgroupProperties;
typedef struct {
  VK_HEAD uint32_t maxPerSetDescriptors; uint64_t maxMemoryAllocationSize;
} VkPhysicalDeviceMaintenance3Properties;
typedef struct {
  VK_HEAD uint32_t unused0[3], shaderSignedZeroInfNanPreserveFloat32;
  uint32_t shaderSignedZeroInfNanPreserveFloat64, unused1[7];
  uint32_t shaderRoundingModeRTEFloat32, shaderRoundingModeRTEFloat64, unused2[3];
} VkPhysicalDeviceFloatControlsProperties;
typedef struct {
  uint32_t unused0[39], shaderFloat64, shaderInt64, unused1[14];
} VkPhysicalDeviceFeatures;
typedef struct { VK_HEAD VkPhysicalDeviceFeatures features; } VkPhysicalDeviceFeatures2;
typedef struct {
  VK_HEAD uint32_t storageBuffer8BitAccess, unused[2];
} VkPhysicalDevice8BitStorageFeatures;
typedef struct {
  VK_HEAD uint32_t storageBuffer16BitAccess, unused[3];
} VkPhysicalDevice16BitStorageFeatures;
typedef struct { uint32_t propertyFlags, heapIndex; } VkMemoryType;
typedef struct { uint64_t size; uint32_t flags; } VkMemoryHeap;
typedef struct {
  uint32_t memoryTypeCount; VkMemoryType memoryTypes[32];
  uint32_t memoryHeapCount; VkMemoryHeap memoryHeaps[16];
} VkPhysicalDeviceMemoryProperties;

/* Instances and devices. */
typedef struct {
  VK_HEAD const char* pApplicationName; uint32_t applicationVersion;
  const char* pEngineName; uint32_t engineVersion, apiVersion;
} VkApplicationInfo;
typedef struct {
  VK_HEAD uint32_t flags; const void* pApplicationInfo;
  uint32_t enabledLayerCount; const void* ppEnabledLayerNames;
  uint32_t enabledExtensionCount; const void* ppEnabledExtensionNames;
} VkInstanceCreateInfo;
typedef struct {
  VK_HEAD uint32_t flags, queueFamilyIndex, queueCount; const float* pQueuePriorities;
} VkDeviceQueueCreateInfo;
typedef struct {
  VK_HEAD uint32_t flags, queueCreateInfoCount; const void* pQueueCreateInfos;
  uint32_t enabledLayerCount; const void* ppEnabledLayerNames;
  uint32_t enabledExtensionCount; const void* ppEnabledExtensionNames; const void* pEnabledFeatures;
} VkDeviceCreateInfo;

/* Memory. */
typedef struct {
  VK_HEAD uint32_t flags; uint64_t size;
  uint32_t usage, sharingMode, queueFamilyIndexCount; const void* pQueueFamilyIndices;
} VkBufferCreateInfo;
typedef struct { uint64_t size, alignment; uint32_t memoryTypeBits; } VkMemoryRequirements;
typedef struct { VK_HEAD uint64_t allocationSize; uint32_t memoryTypeIndex; } VkMemoryAllocateInfo;
typedef struct { uint64_t srcOffset, dstOffset, size; } VkBufferCopy;
typedef struct { VK_HEAD uint32_t srcAccessMask, dstAccessMask; } VkMemoryBarrier;

/* Pipelines. */
typedef struct {
  VK_HEAD uint32_t flags; size_t codeSize; const void* pCode;
} VkShaderModuleCreateInfo;
typedef struct { uint32_t constantID, offset; size_t size; } VkSpecializationMapEntry;
typedef struct {
  uint32_t mapEntryCount; const void* pMapEntries; size_t dataSize; const void* pData;
} VkSpecializationInfo;
typedef struct {
  VK_HEAD uint32_t flags, stage; uint64_t module; const char* pName;
  const void* pSpecializationInfo;
} VkPipelineShaderStageCreateInfo;
typedef struct {
  VK_HEAD uint32_t flags; VkPipelineShaderStageCreateInfo stage;
  uint64_t layout, basePipelineHandle; int32_t basePipelineIndex;
} VkComputePipelineCreateInfo;
typedef struct {
  VK_HEAD uint32_t flags, setLayoutCount; const void* pSetLayouts;
  uint32_t pushConstantRangeCount; const void* pPushConstantRanges;
} VkPipelineLayoutCreateInfo;

/* Descriptors. */
typedef struct {
  uint32_t binding, descriptorType, descriptorCount, stageFlags; const void* pImmutableSamplers;
} VkDescriptorSetLayoutBinding;
typedef struct {
  VK_HEAD uint32_t flags, bindingCount; const void* pBindings;
} VkDescriptorSetLayoutCreateInfo;
typedef struct { uint32_t type, descriptorCount; } VkDescriptorPoolSize;
typedef struct {
  VK_HEAD uint32_t flags, maxSets, poolSizeCount; const void* pPoolSizes;
} VkDescriptorPoolCreateInfo;
typedef struct {
  VK_HEAD uint64_t descriptorPool; uint32_t descriptorSetCount; const void* pSetLayouts;
} VkDescriptorSetAllocateInfo;
typedef struct { uint64_t buffer, offset, range; } VkDescriptorBufferInfo;
typedef struct {
  VK_HEAD uint64_t dstSet; uint32_t dstBinding, dstArrayElement, descriptorCount, descriptorType;
  const void* pImageInfo; const void* pBufferInfo; const void* pTexelBufferView;
} VkWriteDescriptorSet;

/* Commands. */
typedef struct { VK_HEAD uint32_t flags, queueFamilyIndex; } VkCommandPoolCreateInfo;
typedef struct {
  VK_HEAD uint64_t commandPool; uint32_t level, commandBufferCount;
} VkCommandBufferAllocateInfo;
typedef struct { VK_HEAD uint32_t flags; const void* pInheritanceInfo; } VkCommandBufferBeginInfo;
typedef struct {
  VK_HEAD uint32_t waitSemaphoreCount; const void* pWaitSemaphores; const void* pWaitDstStageMask;
  uint32_t commandBufferCount; const void* pCommandBuffers;
  uint32_t signalSemaphoreCount; const void* pSignalSemaphores;
} VkSubmitInfo;

/* An instance, a device, a queue and a command buffer are pointers. Other handles have 64 bits. */
#define VK_ENTRY_POINTS(X)                                                                        \
  X(int32_t, vkCreateInstance, (void*, void*, void*))                                             \
  X(void, vkDestroyInstance, (void*, void*))                                                      \
  X(int32_t, vkEnumeratePhysicalDevices, (void*, void*, void*))                                   \
  X(int32_t, vkEnumerateDeviceExtensionProperties, (void*, void*, void*, void*))                  \
  X(void, vkGetPhysicalDeviceProperties, (void*, void*))                                          \
  X(void, vkGetPhysicalDeviceProperties2, (void*, void*))                                         \
  X(void, vkGetPhysicalDeviceFeatures2, (void*, void*))                                           \
  X(void, vkGetPhysicalDeviceMemoryProperties, (void*, void*))                                    \
  X(void, vkGetPhysicalDeviceQueueFamilyProperties, (void*, void*, void*))                        \
  X(int32_t, vkCreateDevice, (void*, void*, void*, void*))                                        \
  X(void, vkDestroyDevice, (void*, void*))                                                        \
  X(void, vkGetDeviceQueue, (void*, uint32_t, uint32_t, void*))                                   \
  X(int32_t, vkCreateBuffer, (void*, void*, void*, void*))                                        \
  X(void, vkDestroyBuffer, (void*, uint64_t, void*))                                              \
  X(void, vkGetBufferMemoryRequirements, (void*, uint64_t, void*))                                \
  X(int32_t, vkAllocateMemory, (void*, void*, void*, void*))                                      \
  X(void, vkFreeMemory, (void*, uint64_t, void*))                                                 \
  X(int32_t, vkBindBufferMemory, (void*, uint64_t, uint64_t, uint64_t))                           \
  X(int32_t, vkMapMemory, (void*, uint64_t, uint64_t, uint64_t, uint32_t, void*))                 \
  X(int32_t, vkCreateShaderModule, (void*, void*, void*, void*))                                  \
  X(void, vkDestroyShaderModule, (void*, uint64_t, void*))                                        \
  X(int32_t, vkCreateDescriptorSetLayout, (void*, void*, void*, void*))                           \
  X(void, vkDestroyDescriptorSetLayout, (void*, uint64_t, void*))                                 \
  X(int32_t, vkCreatePipelineLayout, (void*, void*, void*, void*))                                \
  X(void, vkDestroyPipelineLayout, (void*, uint64_t, void*))                                      \
  X(int32_t, vkCreateComputePipelines, (void*, uint64_t, uint32_t, void*, void*, void*))          \
  X(void, vkDestroyPipeline, (void*, uint64_t, void*))                                            \
  X(int32_t, vkCreateDescriptorPool, (void*, void*, void*, void*))                                \
  X(void, vkDestroyDescriptorPool, (void*, uint64_t, void*))                                      \
  X(int32_t, vkAllocateDescriptorSets, (void*, void*, void*))                                     \
  X(void, vkUpdateDescriptorSets, (void*, uint32_t, void*, uint32_t, void*))                      \
  X(int32_t, vkCreateCommandPool, (void*, void*, void*, void*))                                   \
  X(void, vkDestroyCommandPool, (void*, uint64_t, void*))                                         \
  X(int32_t, vkAllocateCommandBuffers, (void*, void*, void*))                                     \
  X(int32_t, vkResetCommandBuffer, (void*, uint32_t))                                             \
  X(int32_t, vkBeginCommandBuffer, (void*, void*))                                                \
  X(int32_t, vkEndCommandBuffer, (void*))                                                         \
  X(void, vkCmdBindPipeline, (void*, uint32_t, uint64_t))                                         \
  X(void, vkCmdBindDescriptorSets,                                                                \
    (void*, uint32_t, uint64_t, uint32_t, uint32_t, void*, uint32_t, void*))                      \
  X(void, vkCmdDispatch, (void*, uint32_t, uint32_t, uint32_t))                                   \
  X(void, vkCmdCopyBuffer, (void*, uint64_t, uint64_t, uint32_t, void*))                          \
  X(void, vkCmdPipelineBarrier,                                                                   \
    (void*, uint32_t, uint32_t, uint32_t, uint32_t, void*, uint32_t, void*, uint32_t, void*))     \
  X(int32_t, vkQueueSubmit, (void*, uint32_t, void*, uint64_t))                                   \
  X(int32_t, vkQueueWaitIdle, (void*))

#endif /* MLFC_VULKAN_API_H_ */
