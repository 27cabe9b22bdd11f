/* An allocator over the firmware's array, last in and first out. */
#if defined(__has_include_next) && !defined(MLFC_TVM_RUNTIME_CRT_STACK_ALLOCATOR_H_)
#pragma GCC system_header
#if __has_include_next(<tvm/runtime/crt/stack_allocator.h>)
#include_next <tvm/runtime/crt/stack_allocator.h> /* The program brings the whole header. */
#define MLFC_TVM_RUNTIME_CRT_STACK_ALLOCATOR_H_
#endif
#endif

#ifndef MLFC_TVM_RUNTIME_CRT_STACK_ALLOCATOR_H_
#define MLFC_TVM_RUNTIME_CRT_STACK_ALLOCATOR_H_

#include <stddef.h>
#include <stdint.h>
#include <tvm/runtime/crt/error_codes.h>

/* A power of two. */
#ifndef TVM_RUNTIME_ALLOC_ALIGNMENT_BYTES
#define TVM_RUNTIME_ALLOC_ALIGNMENT_BYTES 16
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  uint8_t *next_alloc, *workspace;
  size_t workspace_size;
} tvm_workspace_t;

/* `memory` may have any alignment. */
tvm_crt_error_t StackMemoryManager_Init(tvm_workspace_t* arena, uint8_t* memory, size_t size);

tvm_crt_error_t StackMemoryManager_Allocate(tvm_workspace_t* arena, int32_t size, void** block);

/* Also frees every block that was allocated later. */
tvm_crt_error_t StackMemoryManager_Free(tvm_workspace_t* arena, void* block);

#ifdef __cplusplus
}
#endif

#endif /* MLFC_TVM_RUNTIME_CRT_STACK_ALLOCATOR_H_ */
