/* Records a plan's launches in a Vulkan command buffer, with their pipelines and barriers.
 *
 * Binding n of a kernel has two specialisation constants: its offset in its descriptor, and that
 * one's index. A kernel with fewer descriptors than bindings has them as one array. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mlfc_vulkan_device.h"

enum { OP_NAME = 5, OP_EXTENSION = 10, OP_EXECUTION_MODE = 16, OP_CAPABILITY = 17 };
enum { HEADER_WORDS = 5, VECTOR_BYTES = 16 };

static const struct {
  uint32_t capability, mode;
} float_controls[MLFC_VULKAN_FLOAT_CONTROLS] = {{4466, 4461}, {4467, 4462}};

static const struct {
  uint32_t capability;
  const char* name;
} features[MLFC_VULKAN_FEATURES] = {{4448, "storageBuffer8BitAccess"},
                                    {4433, "storageBuffer16BitAccess"},
                                    {11, "shaderInt64"},
                                    {10, "shaderFloat64"}};

/* Each instruction of a kernel's SPIR-V before the first name. */
#define PREAMBLE(x, code) for (x = (code) + HEADER_WORDS; (*x & 0xFFFF) != OP_NAME; x += *x >> 16)

static const mlfc_gpu_shader* shader_of(const mlfc_vulkan* vk, size_t launch) {
  return vk->model->kernels[vk->model->plan->launches[launch].kernel].shader;
}

static uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

static uint64_t alignment(const mlfc_vulkan* vk) {
  return larger(vk->limits.minStorageBufferOffsetAlignment, VECTOR_BYTES);
}

static void lack(char* list, const char* format, const char* name, uint64_t needed) {
  if (*list) strcat(list, ", ");
  sprintf(list + strlen(list), format, name, (unsigned long long)needed);
}

int mlfc_vulkan_check_kernels(mlfc_vulkan* vk) {
  const VkPhysicalDeviceLimits* has = &vk->limits;
  uint32_t threads = has->maxComputeWorkGroupInvocations, width = has->maxComputeWorkGroupSize[0];
  struct {
    const char* name;
    uint64_t limit, needed;
  } limits[] = {
      {"maxComputeWorkGroupInvocations", threads < width ? threads : width, 0},
      {"maxComputeSharedMemorySize", has->maxComputeSharedMemorySize, 0},
      {"maxPerStageDescriptorStorageBuffers", has->maxPerStageDescriptorStorageBuffers, 0},
      {"maxStorageBufferRange", has->maxStorageBufferRange, 0},
  };
  int used[MLFC_VULKAN_FEATURES] = {0};
  for (size_t i = 0; i < vk->model->num_kernels; ++i) {
    const mlfc_gpu_shader* shader = vk->model->kernels[i].shader;
    const uint32_t* x;
    PREAMBLE(x, (const uint32_t*)shader->code) {
      for (int n = 0; n < MLFC_VULKAN_FEATURES; ++n) {
        used[n] |= (*x & 0xFFFF) == OP_CAPABILITY && x[1] == features[n].capability;
      }
    }
    limits[0].needed = larger(limits[0].needed, vk->model->kernels[i].block);
    limits[1].needed = larger(limits[1].needed, shader->shared_bytes);
    limits[2].needed = larger(limits[2].needed, shader->descriptors);
    for (uint32_t n = 0; n < shader->num_bindings; ++n) {
      limits[3].needed = larger(limits[3].needed, shader->bindings[n].size + alignment(vk));
    }
  }
  char list[512] = "";
  for (int n = 0; n < MLFC_VULKAN_FEATURES; ++n) {
    if (used[n] && !vk->features[n]) lack(list, "%s", features[n].name, 0);
  }
  for (size_t n = 0; n < sizeof limits / sizeof *limits; ++n) {
    uint64_t needed = limits[n].needed;
    if (needed > limits[n].limit) lack(list, "a %s of %llu", limits[n].name, needed);
  }
  if (!*list) return 0;
  return mlfc_gpu_fail(vk->model, "the model needs %s, which the device lacks; compile it with the "
                       "target that `mlfc devices` gives", list);
}

typedef struct {
  uint64_t start, stop;
  int writes;
} span;

static span span_of(const mlfc_vulkan* vk, size_t launch, uint32_t number) {
  const mlfc_gpu_binding* binding = &shader_of(vk, launch)->bindings[number];
  uint64_t start = vk->model->plan->launches[launch].args[binding->argument] + binding->start;
  return (span){start, start + binding->size, binding->writes};
}

/* Whether a launch must wait for one of those from `first` up to it. */
static int must_wait(const mlfc_vulkan* vk, size_t first, size_t launch) {
  for (; first < launch; ++first) {
    for (uint32_t m = 0; m < shader_of(vk, first)->num_bindings; ++m) {
      for (uint32_t n = 0; n < shader_of(vk, launch)->num_bindings; ++n) {
        span x = span_of(vk, first, m), y = span_of(vk, launch, n);
        if ((x.writes || y.writes) && x.start < y.stop && y.start < x.stop) return 1;
      }
    }
  }
  return 0;
}

/* What a launch binds. The arrays have room for each binding of its kernel. */
typedef struct {
  uint64_t module, set_layout, layout, pipeline;
  uint32_t (*constants)[2];
  VkDescriptorBufferInfo* buffers;
  VkSpecializationMapEntry* entries;
  VkDescriptorSetLayoutBinding* slots;
} dispatch;

/* The binding that starts first, of those that have no descriptor yet. */
static uint32_t next_binding(const mlfc_vulkan* vk, size_t launch, const dispatch* d) {
  uint32_t count = shader_of(vk, launch)->num_bindings, next = count;
  for (uint32_t n = 0; n < count; ++n) {
    if (d->constants[n][1] != UINT32_MAX) continue;
    if (next == count || span_of(vk, launch, n).start < span_of(vk, launch, next).start) next = n;
  }
  return next;
}

static int find_descriptors(mlfc_vulkan* vk, const mlfc_vulkan_part* parts, size_t launch,
                            dispatch* d) {
  const mlfc_gpu_shader* shader = shader_of(vk, launch);
  int share = shader->num_bindings > shader->descriptors;
  VkDescriptorBufferInfo* last = NULL;
  uint32_t count = 0;
  memset(d->constants, 0xFF, shader->num_bindings * sizeof *d->constants);
  for (uint32_t turn = 0; turn < shader->num_bindings; ++turn) {
    uint32_t n = share ? next_binding(vk, launch, d) : turn;
    span x = span_of(vk, launch, n);
    const mlfc_vulkan_part* p = mlfc_vulkan_part_at(parts, x.start);
    uint64_t start = x.start - p->start, stop = (x.stop < p->stop ? x.stop : p->stop) - p->start;
    if (!(share && last && last->buffer == p->buffer &&
          stop - last->offset <= vk->limits.maxStorageBufferRange)) {
      last = &d->buffers[count++];
      *last = (VkDescriptorBufferInfo){p->buffer, start - start % alignment(vk), 0};
    }
    last->range = larger(last->range, stop - last->offset);
    d->constants[n][0] = (uint32_t)(start - last->offset), d->constants[n][1] = count - 1;
  }
  if (count > shader->descriptors) {
    return mlfc_gpu_fail(vk->model, "a kernel's buffers lie too far apart for its %u descriptors; "
                         "compile the model with the target that `mlfc devices` gives, or for a "
                         "smaller batch", (unsigned)shader->descriptors);
  }
  while (count < shader->descriptors) d->buffers[count++] = d->buffers[0];
  return 0;
}

/* Whether an instruction asks for a float control that the device does not have. */
static int is_lacking(const mlfc_vulkan* vk, const uint32_t* x) {
  uint32_t opcode = *x & 0xFFFF;
  int has_any = 0;
  for (int n = 0; n < MLFC_VULKAN_FLOAT_CONTROLS; ++n) {
    int asks = (opcode == OP_CAPABILITY && x[1] == float_controls[n].capability) ||
               (opcode == OP_EXECUTION_MODE && x[2] == float_controls[n].mode);
    if (asks) return !vk->float_controls[n];
    has_any |= vk->float_controls[n];
  }
  if (opcode != OP_EXTENSION || has_any) return 0;
  return !strcmp((const char*)(x + 1), "SPV_KHR_float_controls");
}

/* It leaves out the float controls that the device lacks. */
static int make_module(mlfc_vulkan* vk, const mlfc_gpu_shader* shader, dispatch* d) {
  const uint32_t *x, *code = (const uint32_t*)shader->code;
  uint32_t* kept = malloc(shader->size);
  if (!kept) return mlfc_gpu_fail(vk->model, "the host is out of memory");
  size_t count = HEADER_WORDS;
  memcpy(kept, code, 4 * count);
  PREAMBLE(x, code) {
    if (is_lacking(vk, x)) continue;
    memcpy(kept + count, x, 4 * (*x >> 16));
    count += *x >> 16;
  }
  size_t rest = shader->size - 4 * (size_t)(x - code);
  memcpy(kept + count, x, rest);
  int failed = CREATE(d->module, ShaderModule, .codeSize = 4 * count + rest, .pCode = kept);
  free(kept);
  return failed;
}

static int make_layout(mlfc_vulkan* vk, const mlfc_gpu_shader* shader, dispatch* d) {
  int share = shader->num_bindings > shader->descriptors;
  uint32_t count = share ? 1 : shader->descriptors;
  for (uint32_t n = 0; n < count; ++n) {
    d->slots[n] = (VkDescriptorSetLayoutBinding){n, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                                 share ? shader->descriptors : 1,
                                                 VK_SHADER_STAGE_COMPUTE_BIT, NULL};
  }
  return CREATE(d->set_layout, DescriptorSetLayout, .bindingCount = count, .pBindings = d->slots) ||
         CREATE(d->layout, PipelineLayout, .setLayoutCount = 1, .pSetLayouts = &d->set_layout);
}

/* Launches of a kernel share a pipeline, if their buffers lie alike in their descriptors. */
static int make_pipeline(mlfc_vulkan* vk, size_t launch, dispatch* all) {
  const mlfc_gpu_shader* shader = shader_of(vk, launch);
  dispatch* d = &all[launch];
  uint32_t count = 2 * shader->num_bindings;
  for (size_t i = 0; i < launch; ++i) {
    if (shader_of(vk, i) != shader) continue;
    d->module = all[i].module, d->set_layout = all[i].set_layout, d->layout = all[i].layout;
    if (!memcmp(d->constants, all[i].constants, 4 * count)) return d->pipeline = all[i].pipeline, 0;
  }
  if (!d->module && (make_module(vk, shader, d) || make_layout(vk, shader, d))) return -1;
  for (uint32_t n = 0; n < count; ++n) d->entries[n] = (VkSpecializationMapEntry){n, 4 * n, 4};
  VkSpecializationInfo values = {count, d->entries, 4 * count, d->constants};
  VkPipelineShaderStageCreateInfo* stage =
      INFO(VkPipelineShaderStageCreateInfo, .stage = VK_SHADER_STAGE_COMPUTE_BIT,
           .module = d->module, .pName = "main", .pSpecializationInfo = &values);
  return OWN(d->pipeline, vkDestroyPipeline, vkCreateComputePipelines, 0, 1,
             INFO(VkComputePipelineCreateInfo, .stage = *stage, .layout = d->layout));
}

static int record_dispatch(mlfc_vulkan* vk, uint64_t pool, size_t launch, const dispatch* d,
                           void* commands) {
  uint32_t count = shader_of(vk, launch)->descriptors;
  uint64_t set;
  if (CALL(vkAllocateDescriptorSets, vk->device,
           INFO(VkDescriptorSetAllocateInfo, .descriptorPool = pool, .descriptorSetCount = 1,
                .pSetLayouts = &d->set_layout),
           &set)) {
    return -1;
  }
  /* A write goes on into the bindings that follow. */
  vk->api.vkUpdateDescriptorSets(
      vk->device, count > 0,
      INFO(VkWriteDescriptorSet, .dstSet = set, .descriptorCount = count,
           .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, .pBufferInfo = d->buffers),
      0, NULL);
  vk->api.vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, d->pipeline);
  vk->api.vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, d->layout, 0, 1, &set,
                                  0, NULL);
  vk->api.vkCmdDispatch(commands, shader_of(vk, launch)->columns, shader_of(vk, launch)->rows, 1);
  return 0;
}

static int make_room(mlfc_vulkan* vk, size_t launch, dispatch* d) {
  size_t count = shader_of(vk, launch)->num_bindings + 1;
  d->constants = calloc(count, sizeof *d->constants);
  d->buffers = calloc(count, sizeof *d->buffers);
  d->entries = calloc(2 * count, sizeof *d->entries);
  d->slots = calloc(count, sizeof *d->slots);
  if (d->constants && d->buffers && d->entries && d->slots) return 0;
  return mlfc_gpu_fail(vk->model, "the host is out of memory");
}

int mlfc_vulkan_record(mlfc_vulkan* vk, const mlfc_vulkan_part* parts, void* commands) {
  size_t count = vk->model->plan->num_launches;
  VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1};
  for (size_t i = 0; i < count; ++i) size.descriptorCount += shader_of(vk, i)->descriptors;
  uint64_t pool;
  if (CREATE(pool, DescriptorPool, .maxSets = (uint32_t)count + 1, .poolSizeCount = 1,
             .pPoolSizes = &size) ||
      mlfc_vulkan_begin(vk, commands)) {
    return -1;
  }
  mlfc_vulkan_barrier(vk, commands, 0);
  dispatch* all = calloc(count + 1, sizeof *all);
  if (!all) return mlfc_gpu_fail(vk->model, "the host is out of memory");
  int failed = 0;
  for (size_t i = 0, first = 0; i < count && !failed; ++i) {
    if (must_wait(vk, first, i)) mlfc_vulkan_barrier(vk, commands, 0), first = i;
    failed = make_room(vk, i, &all[i]) || find_descriptors(vk, parts, i, &all[i]) ||
             make_pipeline(vk, i, all) || record_dispatch(vk, pool, i, &all[i], commands);
  }
  for (size_t i = 0; i < count; ++i) {
    free(all[i].constants), free(all[i].buffers), free(all[i].entries), free(all[i].slots);
  }
  free(all);
  return failed ? -1 : CALL(vkEndCommandBuffer, commands);
}
