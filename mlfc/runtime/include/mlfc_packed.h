/* The packed calling convention. Each type has the layout of TVM's, whose name is given. */
#ifndef MLFC_PACKED_H_
#define MLFC_PACKED_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { MLFC_DEVICE_CPU = 1 };
enum { MLFC_DTYPE_INT = 0, MLFC_DTYPE_UINT = 1, MLFC_DTYPE_FLOAT = 2 };
enum { MLFC_TYPE_HANDLE = 3, MLFC_TYPE_TENSOR = 7 };

/* TVMValue */
typedef union {
  int64_t integer;
  double real;
  void* handle;
} mlfc_value;

/* DLTensor. Null strides mean dense. */
typedef struct {
  void* data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
} mlfc_tensor;

/* `args` and `result` point to mlfc_value, and the codes to int. Returns 0 on success. */
typedef int32_t mlfc_packed_function(void* args, void* type_codes, int32_t num_args, void* result,
                                     void* result_code, void* resource);

/* TVMFuncRegistry. `names` is a uint16_t count, each name with its NUL, and one more NUL. */
typedef struct {
  const char* names;
  mlfc_packed_function* const* functions;
} mlfc_registry;

/* TVMModule */
typedef struct {
  const mlfc_registry* registry;
} mlfc_module;

/* TVMTensorInfo */
typedef struct {
  const char* name;
  const int64_t* shape;
  int64_t rank;
  uint8_t code, bits;
  uint16_t lanes;
} mlfc_tensor_info;

/* TVMMetadata: what tvmgen_<mod>_get_c_metadata returns. */
typedef struct {
  int64_t version;
  const mlfc_tensor_info* inputs;
  int64_t num_inputs;
  const mlfc_tensor_info* outputs;
  int64_t num_outputs;
  const mlfc_tensor_info* pools;
  int64_t num_pools;
  const void* constants;
  int64_t num_constants;
  const char* name;
} mlfc_descriptor;

/* The module that was linked first. Each is also `tvmgen_<mod>_system_lib()`. */
const mlfc_module* TVMSystemLibEntryPoint(void);

/* Why a function last refused its arguments. mlfc_error.c defines both, as TVM's runtime does. */
void TVMAPISetLastError(const char* message);
const char* TVMGetLastError(void);

#ifdef __cplusplus
}
#endif

#endif /* MLFC_PACKED_H_ */
