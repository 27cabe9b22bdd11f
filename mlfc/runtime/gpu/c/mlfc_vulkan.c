/* The Vulkan driver. Copies pass through a staging buffer. Work is only recorded until something
 * waits, so the uploads, the launches and the first download of a run are one submission. */
#include <stdlib.h>
#include <string.h>

#include "mlfc_vulkan_device.h"

enum { STAGING_BYTES = 16 << 20 };

typedef struct {
  mlfc_vulkan vk;
  mlfc_vulkan_part* parts;
  uint64_t staging, room, staged;
  char* mapped;
  void *uploads, *launches, *download;
  int launched;
  size_t words_size;
  int32_t words[]; /* A copy of the status words. */
} session;

static int allocate(mlfc_gpu_model* model, session* s) {
  mlfc_vulkan_part** link = &s->parts;
  for (uint64_t start = 0, stop; start < model->plan->size; start = stop) {
    if (mlfc_gpu_part_end(model, start, s->vk.max_allocation, "maxMemoryAllocationSize", &stop)) {
      return -1;
    }
    mlfc_vulkan_part* p = *link = calloc(1, sizeof *p);
    if (!p) return mlfc_gpu_fail(model, "the host is out of memory");
    p->start = start, p->stop = stop, link = &p->next;
    if (mlfc_vulkan_buffer(&s->vk, stop - start, &p->buffer, NULL)) return -1;
  }
  s->room = model->plan->size < STAGING_BYTES ? model->plan->size : STAGING_BYTES;
  if (s->room > s->vk.max_allocation) s->room = s->vk.max_allocation;
  return mlfc_vulkan_buffer(&s->vk, s->room, &s->staging, &s->mapped);
}

static int vulkan_open(mlfc_gpu_model* model) {
  size_t words_size = mlfc_gpu_count_checks(model) * sizeof(int32_t);
  session* s = model->session = calloc(1, sizeof *s + words_size);
  if (!s) return mlfc_gpu_fail(model, "the host is out of memory");
  mlfc_vulkan* vk = &s->vk;
  vk->model = model, s->words_size = words_size;
  return -(mlfc_vulkan_open(vk) || mlfc_vulkan_check_kernels(vk) || allocate(model, s) ||
           mlfc_vulkan_command_buffer(vk, &s->uploads) ||
           mlfc_vulkan_command_buffer(vk, &s->download) ||
           mlfc_vulkan_command_buffer(vk, &s->launches) ||
           mlfc_vulkan_record(vk, s->parts, s->launches) ||
           model->driver->write(model, model->plan->status, s->words, words_size));
}

/* Submits what has been recorded, and then `last` unless that is NULL, and waits. */
static int submit(session* s, void* last) {
  mlfc_vulkan* vk = &s->vk;
  void* buffers[3];
  uint32_t count = 0;
  int uploads = s->staged > 0;
  if (uploads) buffers[count++] = s->uploads;
  if (s->launched) buffers[count++] = s->launches;
  if (last) buffers[count++] = last;
  s->staged = 0, s->launched = 0;
  if (!count) return 0;
  VkSubmitInfo* work = INFO(VkSubmitInfo, .commandBufferCount = count, .pCommandBuffers = buffers);
  return -((uploads && CALL(vkEndCommandBuffer, s->uploads)) ||
           CALL(vkQueueSubmit, vk->queue, 1, work, 0) || CALL(vkQueueWaitIdle, vk->queue));
}

/* The start of `size` bytes at `offset`: as many as lie in one part, and fit the staging buffer. */
static const mlfc_vulkan_part* chunk(const session* s, uint64_t offset, uint64_t* size) {
  const mlfc_vulkan_part* p = mlfc_vulkan_part_at(s->parts, offset);
  if (p->next && *size > p->stop - offset) *size = p->stop - offset;
  if (*size > s->room) *size = s->room;
  return p;
}

static int vulkan_write(mlfc_gpu_model* model, uint64_t offset, const void* data, size_t size) {
  session* s = model->session;
  mlfc_vulkan* vk = &s->vk;
  for (uint64_t done = 0, count; (count = size - done); done += count) {
    const mlfc_vulkan_part* p = chunk(s, offset + done, &count);
    if ((s->launched || s->staged + count > s->room) && submit(s, NULL)) return -1;
    if (!s->staged && mlfc_vulkan_begin(vk, s->uploads)) return -1;
    memcpy(s->mapped + s->staged, (const char*)data + done, count);
    VkBufferCopy region = {s->staged, offset + done - p->start, count};
    mlfc_vulkan_barrier(vk, s->uploads, 0);
    vk->api.vkCmdCopyBuffer(s->uploads, s->staging, p->buffer, 1, &region);
    s->staged += count;
  }
  return 0;
}

static int vulkan_read(mlfc_gpu_model* model, uint64_t offset, void* data, size_t size) {
  session* s = model->session;
  mlfc_vulkan* vk = &s->vk;
  for (uint64_t done = 0, count; (count = size - done); done += count) {
    const mlfc_vulkan_part* p = chunk(s, offset + done, &count);
    if (mlfc_vulkan_begin(vk, s->download)) return -1;
    VkBufferCopy region = {offset + done - p->start, 0, count};
    mlfc_vulkan_barrier(vk, s->download, 0);
    vk->api.vkCmdCopyBuffer(s->download, p->buffer, s->staging, 1, &region);
    mlfc_vulkan_barrier(vk, s->download, 1);
    if (CALL(vkEndCommandBuffer, s->download) || submit(s, s->download)) return -1;
    memcpy((char*)data + done, s->mapped, count);
  }
  return 0;
}

static int vulkan_launch(mlfc_gpu_model* model) {
  session* s = model->session;
  if (s->launched && submit(s, NULL)) return -1;
  s->launched = 1;
  return 0;
}

static int32_t vulkan_finish(mlfc_gpu_model* model) {
  session* s = model->session;
  return s->words_size ? mlfc_gpu_collect_failure(model, s->words, s->words_size) : submit(s, NULL);
}

static void vulkan_close(mlfc_gpu_model* model) {
  session* s = model->session;
  mlfc_vulkan_close(&s->vk);
  for (mlfc_vulkan_part* p; (p = s->parts); free(p)) s->parts = p->next;
  free(s);
}

const mlfc_gpu_driver mlfc_vulkan_driver = {
    .open = vulkan_open,
    .write = vulkan_write,
    .read = vulkan_read,
    .launch = vulkan_launch,
    .finish = vulkan_finish,
    .close = vulkan_close,
};
