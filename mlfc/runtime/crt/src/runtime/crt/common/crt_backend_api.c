/* Passes a module's requests for a workspace on to the firmware's hooks. */
#include <tvm/runtime/c_backend_api.h>
#include <tvm/runtime/crt/platform.h>

/* A program that builds every file of the archive, and allocates nothing, need not have hooks. */
#if defined(__GNUC__)
__attribute__((weak)) tvm_crt_error_t TVMPlatformMemoryAllocate(size_t size, DLDevice device,
                                                                void** memory) {
  (void)size, (void)device, (void)memory;
  return kTvmErrorFunctionCallNotImplemented;
}

__attribute__((weak)) tvm_crt_error_t TVMPlatformMemoryFree(void* memory, DLDevice device) {
  (void)memory, (void)device;
  return kTvmErrorFunctionCallNotImplemented;
}
#endif

void* TVMBackendAllocWorkspace(int device_type, int device_id, uint64_t size, int code, int bits) {
  DLDevice device = {(DLDeviceType)device_type, device_id};
  void* memory = NULL;
  (void)code, (void)bits;
  return TVMPlatformMemoryAllocate((size_t)size, device, &memory) ? NULL : memory;
}

int TVMBackendFreeWorkspace(int device_type, int device_id, void* memory) {
  DLDevice device = {(DLDeviceType)device_type, device_id};
  return TVMPlatformMemoryFree(memory, device) ? -1 : 0;
}
