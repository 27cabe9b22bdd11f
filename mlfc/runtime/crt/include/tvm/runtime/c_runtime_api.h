/* The arguments of packed functions, under TVM's names. */
#if defined(__has_include_next) && !defined(MLFC_TVM_RUNTIME_C_RUNTIME_API_H_)
#pragma GCC system_header
#if __has_include_next(<tvm/runtime/c_runtime_api.h>)
#include_next <tvm/runtime/c_runtime_api.h> /* The program brings the whole header. */
#define MLFC_TVM_RUNTIME_C_RUNTIME_API_H_
#endif
#endif

#ifndef MLFC_TVM_RUNTIME_C_RUNTIME_API_H_
#define MLFC_TVM_RUNTIME_C_RUNTIME_API_H_

#include <dlpack/dlpack.h>

#ifndef TVM_DLL
#define TVM_DLL
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  kTVMArgInt = 0,
  kTVMArgFloat = 2,
  kTVMOpaqueHandle = 3,
  kTVMNullptr = 4,
  kTVMDLTensorHandle = 7,
  kTVMStr = 11,
  kTVMNDArrayHandle = 13
} TVMArgTypeCode;

typedef union {
  int64_t v_int64;
  double v_float64;
  void* v_handle;
  const char* v_str;
  DLDataType v_type;
  DLDevice v_device;
} TVMValue;

typedef void *TVMFunctionHandle, *TVMModuleHandle;

/* mlfc_error.c defines these two. */
void TVMAPISetLastError(const char* message);
const char* TVMGetLastError(void);

/* Nothing here calls this, but firmware for TVM defines it. */
int TVMFuncRegisterGlobal(const char* name, TVMFunctionHandle function, int replace);

#ifdef __cplusplus
}
#endif

#endif /* MLFC_TVM_RUNTIME_C_RUNTIME_API_H_ */
