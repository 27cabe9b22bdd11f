/* An allocator over the firmware's array, last in and first out. */
#include <tvm/runtime/crt/stack_allocator.h>

tvm_crt_error_t StackMemoryManager_Init(tvm_workspace_t* arena, uint8_t* memory, size_t size) {
  arena->next_alloc = arena->workspace = memory;
  arena->workspace_size = size;
  return kTvmErrorNoError;
}

tvm_crt_error_t StackMemoryManager_Allocate(tvm_workspace_t* arena, int32_t size, void** block) {
  size_t room = arena->workspace_size - (size_t)(arena->next_alloc - arena->workspace);
  size_t padding = (0 - (uintptr_t)arena->next_alloc) % TVM_RUNTIME_ALLOC_ALIGNMENT_BYTES;
  if (size < 0 || padding + (size_t)size > room) return kTvmErrorPlatformNoMemory;
  *block = arena->next_alloc + padding;
  arena->next_alloc += padding + (size_t)size;
  return kTvmErrorNoError;
}

tvm_crt_error_t StackMemoryManager_Free(tvm_workspace_t* arena, void* block) {
  uintptr_t offset = (uintptr_t)block - (uintptr_t)arena->workspace;
  if (offset > (uintptr_t)(arena->next_alloc - arena->workspace)) {
    return kTvmErrorPlatformStackAllocBadFree;
  }
  arena->next_alloc = (uint8_t*)block;
  return kTvmErrorNoError;
}
