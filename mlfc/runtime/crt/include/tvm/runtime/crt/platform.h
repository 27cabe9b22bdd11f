/* The hooks that firmware for TVM defines. */
#if defined(__has_include_next) && !defined(MLFC_TVM_RUNTIME_CRT_PLATFORM_H_)
#pragma GCC system_header
#if __has_include_next(<tvm/runtime/crt/platform.h>)
#include_next <tvm/runtime/crt/platform.h> /* The program brings the whole header. */
#define MLFC_TVM_RUNTIME_CRT_PLATFORM_H_
#endif
#endif

#ifndef MLFC_TVM_RUNTIME_CRT_PLATFORM_H_
#define MLFC_TVM_RUNTIME_CRT_PLATFORM_H_

#include <stdarg.h>
#include <tvm/runtime/c_runtime_api.h>
#include <tvm/runtime/crt/error_codes.h>

#ifdef __cplusplus
extern "C" {
#endif

/* TVMBackendAllocWorkspace and TVMBackendFreeWorkspace call these two. */
tvm_crt_error_t TVMPlatformMemoryAllocate(size_t size, DLDevice device, void** memory);
tvm_crt_error_t TVMPlatformMemoryFree(void* memory, DLDevice device);

/* Only the firmware itself calls the rest. */
#if defined(__GNUC__)
__attribute__((noreturn))
#endif
void TVMPlatformAbort(tvm_crt_error_t status);
tvm_crt_error_t TVMPlatformInitialize(void);
tvm_crt_error_t TVMPlatformTimerStart(void);
tvm_crt_error_t TVMPlatformTimerStop(double* seconds);
tvm_crt_error_t TVMPlatformGenerateRandom(uint8_t* bytes, size_t count);
size_t TVMPlatformFormatMessage(char* text, size_t room, const char* format, va_list values);

#ifdef __cplusplus
}
#endif

#endif /* MLFC_TVM_RUNTIME_CRT_PLATFORM_H_ */
