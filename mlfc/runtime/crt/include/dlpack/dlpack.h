/* The DLPack types that firmware for the CPU names. mlfc_packed.h has the same layouts. */
#if defined(__has_include_next) && !defined(MLFC_DLPACK_DLPACK_H_)
#pragma GCC system_header
#if __has_include_next(<dlpack/dlpack.h>)
#include_next <dlpack/dlpack.h> /* The program brings the whole header. */
#define MLFC_DLPACK_DLPACK_H_
#endif
#endif

#ifndef MLFC_DLPACK_DLPACK_H_
#define MLFC_DLPACK_DLPACK_H_

#include <stddef.h>
#include <stdint.h>

typedef enum { kDLCPU = 1, MLFC_DEVICE_TYPE_IS_32_BITS = 0x7fffffff } DLDeviceType;
typedef enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLOpaqueHandle, kDLBfloat } DLDataTypeCode;

typedef struct {
  DLDeviceType device_type;
  int32_t device_id;
} DLDevice;

typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} DLDataType;

typedef struct {
  void* data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

#endif /* MLFC_DLPACK_DLPACK_H_ */
