/* The statuses that a platform's hooks return, with the numbers that TVM gives them. */
#if defined(__has_include_next) && !defined(MLFC_TVM_RUNTIME_CRT_ERROR_CODES_H_)
#pragma GCC system_header
#if __has_include_next(<tvm/runtime/crt/error_codes.h>)
#include_next <tvm/runtime/crt/error_codes.h> /* The program brings the whole header. */
#define MLFC_TVM_RUNTIME_CRT_ERROR_CODES_H_
#endif
#endif

#ifndef MLFC_TVM_RUNTIME_CRT_ERROR_CODES_H_
#define MLFC_TVM_RUNTIME_CRT_ERROR_CODES_H_

typedef enum {
  kTvmErrorNoError = 0,
  kTvmErrorPlatformCheckFailure = 0x500,
  kTvmErrorPlatformMemoryManagerInitialized,
  kTvmErrorPlatformShutdown,
  kTvmErrorPlatformNoMemory,
  kTvmErrorPlatformTimerBadState,
  kTvmErrorPlatformStackAllocBadFree,
  kTvmErrorFunctionCallNumArguments = 0x800,
  kTvmErrorFunctionCallWrongArgType,
  kTvmErrorFunctionCallNotImplemented,
  kTvmErrorFunctionCallInvalidArg,
  kTvmErrorSystemErrorMask = -0x7fffffff - 1
} tvm_crt_error_t;

#endif /* MLFC_TVM_RUNTIME_CRT_ERROR_CODES_H_ */
