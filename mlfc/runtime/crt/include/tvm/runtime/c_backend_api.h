/* What a module with an allocated workspace calls. crt_backend_api.c defines both. */
#if defined(__has_include_next) && !defined(MLFC_TVM_RUNTIME_C_BACKEND_API_H_)
#pragma GCC system_header
#if __has_include_next(<tvm/runtime/c_backend_api.h>)
#include_next <tvm/runtime/c_backend_api.h> /* The program brings the whole header. */
#define MLFC_TVM_RUNTIME_C_BACKEND_API_H_
#endif
#endif

#ifndef MLFC_TVM_RUNTIME_C_BACKEND_API_H_
#define MLFC_TVM_RUNTIME_C_BACKEND_API_H_

#include <tvm/runtime/c_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NULL is a failure. */
void* TVMBackendAllocWorkspace(int device_type, int device_id, uint64_t size, int code, int bits);

/* 0 is success. */
int TVMBackendFreeWorkspace(int device_type, int device_id, void* memory);

#ifdef __cplusplus
}
#endif

#endif /* MLFC_TVM_RUNTIME_C_BACKEND_API_H_ */
