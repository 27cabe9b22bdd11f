/* Passes calls on to the OpenCL loader at LOADER, as a device with lower limits would take them.
 * MODEST_BYTES limits an allocation, and MODEST_THREADS the threads of any kernel. Its division is
 * by a reciprocal, and it does not offer a better one. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REAL(name) ((__typeof__(&name))dlsym(dlopen(LOADER, RTLD_NOW), #name))

static uint64_t limit(const char* name) {
  return getenv(name) ? strtoull(getenv(name), NULL, 10) : 1 << 30;
}

int32_t clGetDeviceInfo(void* device, uint32_t key, size_t size, void* value, size_t* needed) {
  int32_t status = REAL(clGetDeviceInfo)(device, key, size, value, needed);
  if (value && key == 0x1010) *(uint64_t*)value = limit("MODEST_BYTES");
  if (value && key == 0x101B) *(uint64_t*)value &= ~(uint64_t)(1 << 7);
  return status;
}

void* clCreateBuffer(void* context, uint64_t flags, size_t size, void* host, int32_t* status) {
  if (size > limit("MODEST_BYTES")) return *status = -61, NULL;
  return REAL(clCreateBuffer)(context, flags, size, host, status);
}

int32_t clBuildProgram(void* program, uint32_t count, void* devices, const char* flags, void* done,
                       void* data) {
  char loose[256];
  if (strstr(flags, "correctly-rounded")) return -43;
  snprintf(loose, sizeof loose, "%s -cl-unsafe-math-optimizations", flags);
  return REAL(clBuildProgram)(program, count, devices, loose, done, data);
}

int32_t clGetKernelWorkGroupInfo(void* kernel, void* device, uint32_t key, size_t size, void* value,
                                 size_t* needed) {
  int32_t status = REAL(clGetKernelWorkGroupInfo)(kernel, device, key, size, value, needed);
  if (value && key == 0x11B0 && *(size_t*)value > limit("MODEST_THREADS")) {
    *(size_t*)value = limit("MODEST_THREADS");
  }
  return status;
}

int32_t clEnqueueNDRangeKernel(void* queue, void* kernel, uint32_t rank, size_t* offset, size_t* all,
                               size_t* block, uint32_t waits, void* events, void* event) {
  if (*block > limit("MODEST_THREADS")) return -54;
  return REAL(clEnqueueNDRangeKernel)(queue, kernel, rank, offset, all, block, waits, events, event);
}
