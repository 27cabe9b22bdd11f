/* The function that firmware for TVM defines to print with. */
#if defined(__has_include_next) && !defined(MLFC_TVM_RUNTIME_CRT_LOGGING_H_)
#pragma GCC system_header
#if __has_include_next(<tvm/runtime/crt/logging.h>)
#include_next <tvm/runtime/crt/logging.h> /* The program brings the whole header. */
#define MLFC_TVM_RUNTIME_CRT_LOGGING_H_
#endif
#endif

#ifndef MLFC_TVM_RUNTIME_CRT_LOGGING_H_
#define MLFC_TVM_RUNTIME_CRT_LOGGING_H_

#include <tvm/runtime/crt/platform.h>

#ifdef __cplusplus
extern "C" {
#endif

void TVMLogf(const char* format, ...);

#ifdef __cplusplus
}
#endif

#endif /* MLFC_TVM_RUNTIME_CRT_LOGGING_H_ */
