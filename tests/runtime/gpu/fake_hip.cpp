// A double of the HIP runtime. It is that of the CUDA driver, behind HIP's entry points, and the
// same variables control it.
//
// It has two devices. The first is a gfx90a, or a gfx1100 if $FAKE_HIP_ARCH is 1100, and the second
// is the other. Each refuses a code object for any other processor. Like the oldest runtime that is
// supported, it knows the default stream only as 0, has no external events, and reads a module's
// image where it lies. It refuses to destroy a graph that is still to run.
// With FAKE_HIP_HEADER defined it includes HIP's header, against which the compiler then checks every
// prototype, layout and constant.
#include "fake_cuda.cpp"

#ifdef FAKE_HIP_HEADER
#include <hip/hip_runtime_api.h>
#define CONSTANT(name, value) static_assert(name == value)
// Only later releases make the source of a copy const.
template <typename T>
T source_of(hipError_t(hipDeviceptr_t, T, size_t, hipStream_t));
typedef decltype(source_of(hipMemcpyHtoDAsync)) Source;
#else
#define CONSTANT(name, value) constexpr int name = value
enum hipError_t : unsigned {};
enum hipDeviceAttribute_t : unsigned {};
enum hipPointer_attribute : unsigned {};
enum hipStreamCaptureMode : unsigned {};
enum hipStreamCaptureStatus : unsigned {};
typedef int hipDevice_t;
typedef void *hipDeviceptr_t, *Source;
typedef struct ihipModule_t* hipModule_t;
typedef struct ihipModuleSymbol_t* hipFunction_t;
typedef struct ihipStream_t* hipStream_t;
typedef struct ihipEvent_t* hipEvent_t;
typedef struct ihipGraph* hipGraph_t;
typedef struct hipGraphNode* hipGraphNode_t;
typedef struct hipGraphExec* hipGraphExec_t;
struct dim3 {
  unsigned x, y, z;
};
struct hipKernelNodeParams {
  dim3 blockDim;
  void **extra, *func;
  dim3 gridDim;
  void** kernelParams;
  unsigned sharedMemBytes;
};
#endif
#if HIP_VERSION_MAJOR < 6
struct hipDeviceProp_tR0600 {
  uint64_t before[145];
  char gcnArchName[256];
  uint64_t after[7];
};
#endif
static_assert(sizeof(hipDeviceProp_tR0600) == 1472);
static_assert(offsetof(hipDeviceProp_tR0600, gcnArchName) == 1160);
static_assert(sizeof(hipKernelNodeParams) == 64 && offsetof(hipKernelNodeParams, func) == 24);
static_assert(offsetof(hipKernelNodeParams, blockDim) == 0);
static_assert(offsetof(hipKernelNodeParams, gridDim) == 32);
static_assert(offsetof(hipKernelNodeParams, kernelParams) == 48);
static_assert(offsetof(hipKernelNodeParams, sharedMemBytes) == 56);
CONSTANT(hipErrorInvalidValue, INVALID_VALUE);
CONSTANT(hipErrorOutOfMemory, OUT_OF_MEMORY);
CONSTANT(hipErrorInvalidConfiguration, 9);
CONSTANT(hipErrorInvalidDevice, 101);
CONSTANT(hipErrorInvalidImage, 200);
CONSTANT(hipErrorNoBinaryForGpu, NO_BINARY);
CONSTANT(hipErrorSharedObjectInitFailed, 303);
CONSTANT(hipErrorInvalidHandle, 400);
CONSTANT(hipDeviceAttributeClockRate, 5);
CONSTANT(hipDeviceAttributeMaxThreadsPerBlock, 56);
CONSTANT(hipDeviceAttributeMultiprocessorCount, 63);
CONSTANT(hipDeviceAttributeMaxSharedMemoryPerBlock, 74);
CONSTANT(hipDeviceAttributeWarpSize, 87);
CONSTANT(HIP_POINTER_ATTRIBUTE_BUFFER_ID, 7);
CONSTANT(HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9);
CONSTANT(hipHostMallocMapped, 2);
CONSTANT(hipHostMallocCoherent, 0x40000000);
CONSTANT(hipStreamNonBlocking, 1);
CONSTANT(hipEventDisableTiming, 2);

namespace {

enum { ELF_GFX90A = 0x3f, ELF_GFX1100 = 0x41 };

CUctx_st second;
CUcontext const devices[] = {&primary, &second};
thread_local int ordinal;
std::map<hipModule_t, std::pair<const void*, std::string>> images;
std::map<hipGraphExec_t, CUevent_st> last_launches;

bool is_gfx90a(int device) { return (setting("FAKE_HIP_ARCH", 0) == 1100) == device; }

// Any call starts the runtime, and the thread's device.
int enter_hip(const char* name) {
  initialized = true;
  if (!primary.id) primary = CUctx_st();
  contexts = {devices[ordinal]};
  return enter(name);
}

// The table of sections ends a code object.
size_t size_of(const Elf64_Ehdr* elf) { return elf->e_shoff + elf->e_shnum * elf->e_shentsize; }

}  // namespace

#define HIP(name, parameters, ...) DEFINE_ENTRY(hipError_t, enter_hip, name, parameters, __VA_ARGS__)
#define ON_STREAM(call) return (uintptr_t)stream == 1 ? (int)hipErrorInvalidHandle : (int)call

extern "C" const char* hipGetErrorName(hipError_t error) {
  if ((int)error == NO_BINARY) return "hipErrorNoBinaryForGpu";
  return (int)error == OUT_OF_MEMORY ? "hipErrorOutOfMemory" : "hipErrorUnknown";
}

HIP(hipInit, (unsigned flags), { return cuInit(flags); })
HIP(hipRuntimeGetVersion, (int* number), { return give(number, 60342134); })
HIP(hipGetDeviceCount, (int* count), { return give(count, 2); })
HIP(hipDeviceGet, (hipDevice_t * device, int n), { return cuDeviceGet(device, n); })
HIP(hipDeviceGetName, (char* name, int size, hipDevice_t device), {
  return cuDeviceGetName(name, size, device);
})
HIP(hipDeviceGetAttribute, (int* value, hipDeviceAttribute_t key, int device), {
  switch ((int)key) {
    case hipDeviceAttributeClockRate: return give(value, 1700000);
    case hipDeviceAttributeMaxThreadsPerBlock: return give(value, MAX_THREADS);
    case hipDeviceAttributeMultiprocessorCount: return give(value, is_gfx90a(device) ? 104 : 48);
    case hipDeviceAttributeMaxSharedMemoryPerBlock: return give(value, 65536);
    case hipDeviceAttributeWarpSize: return give(value, is_gfx90a(device) ? 64 : 32);
    default: return INVALID_VALUE;
  }
})
HIP(hipGetDevicePropertiesR0600, (hipDeviceProp_tR0600 * properties, int device), {
  memset(properties, '?', sizeof *properties);
  return !strcpy(properties->gcnArchName, is_gfx90a(device) ? "gfx90a:sramecc+:xnack-" : "gfx1100");
})
HIP(hipGetDevice, (int* device), { return give(device, ordinal); })
HIP(hipSetDevice, (int device), {
  return device == 0 || device == 1 ? give(&ordinal, device) : (int)hipErrorInvalidDevice;
})
HIP(hipDeviceReset, (), { return ordinal ? (int)INVALID_VALUE : cuDevicePrimaryCtxReset_v2(0); })

HIP(hipModuleLoadData, (hipModule_t * module, const void* image), {
  auto* elf = (const Elf64_Ehdr*)image;
  REQUIRE(!memcmp(image, ELFMAG, SELFMAG) && elf->e_machine == EM_AMDGPU, hipErrorInvalidImage);
  REQUIRE((elf->e_flags & 0xFF) == (is_gfx90a(ordinal) ? ELF_GFX90A : ELF_GFX1100), NO_BINARY);
  TRY(load_kernels((CUmodule*)module, image, size_of(elf)));
  return give(&images[*module], std::pair(image, std::string((const char*)image, size_of(elf))));
})
HIP(hipModuleGetFunction, (hipFunction_t * function, hipModule_t module, const char* name), {
  return cuModuleGetFunction((CUfunction*)function, (CUmodule)module, name);
})
HIP(hipModuleUnload, (hipModule_t module), {
  auto& [place, bytes] = images.at(module);
  if (memcmp(place, bytes.data(), bytes.size())) abort();
  return cuModuleUnload((CUmodule)module);
})

HIP(hipMalloc, (void** address, size_t size), { return cuMemAlloc_v2((CUdeviceptr*)address, size); })
HIP(hipFree, (void* address), { return cuMemFree_v2((CUdeviceptr)address); })
HIP(hipHostMalloc, (void** address, size_t size, unsigned flags), {
  REQUIRE(flags == (hipHostMallocMapped | hipHostMallocCoherent), INVALID_VALUE);
  return allocate((CUdeviceptr*)address, size, true);
})
HIP(hipHostGetDevicePointer, (void** mapped, void* address, unsigned flags), {
  return cuMemHostGetDevicePointer_v2((CUdeviceptr*)mapped, address, flags);
})
HIP(hipHostFree, (void* address), { return cuMemFreeHost(address); })
HIP(hipMemcpyHtoDAsync, (hipDeviceptr_t to, Source from, size_t size, hipStream_t stream), {
  ON_STREAM(cuMemcpyHtoDAsync_v2((CUdeviceptr)to, from, size, (CUstream)stream));
})
HIP(hipMemcpyDtoHAsync, (void* to, hipDeviceptr_t from, size_t size, hipStream_t stream), {
  ON_STREAM(cuMemcpyDtoHAsync_v2(to, (CUdeviceptr)from, size, (CUstream)stream));
})
HIP(hipMemcpyDtoDAsync, (hipDeviceptr_t to, hipDeviceptr_t from, size_t size, hipStream_t stream), {
  ON_STREAM(cuMemcpyDtoDAsync_v2((CUdeviceptr)to, (CUdeviceptr)from, size, (CUstream)stream));
})
HIP(hipMemsetD32Async, (hipDeviceptr_t to, int value, size_t count, hipStream_t stream), {
  ON_STREAM(cuMemsetD32Async((CUdeviceptr)to, value, count, (CUstream)stream));
})
// An id has only 32 bits.
HIP(hipPointerGetAttribute, (void* value, hipPointer_attribute key, hipDeviceptr_t address), {
  const Allocation* found = holding((CUdeviceptr)address, 1);
  REQUIRE(found, INVALID_VALUE);
  if ((int)key == HIP_POINTER_ATTRIBUTE_BUFFER_ID) return give((unsigned*)value, found->id);
  REQUIRE((int)key == HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL, INVALID_VALUE);
  return give((int*)value, found->context == &second);
})

HIP(hipStreamCreateWithFlags, (hipStream_t * stream, unsigned flags), {
  return flags > hipStreamNonBlocking ? (int)INVALID_VALUE : cuStreamCreate((CUstream*)stream, flags);
})
HIP(hipStreamSynchronize, (hipStream_t stream), { ON_STREAM(cuStreamSynchronize((CUstream)stream)); })
HIP(hipStreamDestroy, (hipStream_t stream), { ON_STREAM(cuStreamDestroy_v2((CUstream)stream)); })
HIP(hipStreamBeginCapture, (hipStream_t stream, hipStreamCaptureMode mode), {
  return cuStreamBeginCapture_v2((CUstream)stream, (CUstreamCaptureMode)mode);
})
HIP(hipStreamEndCapture, (hipStream_t stream, hipGraph_t* graph), {
  return cuStreamEndCapture((CUstream)stream, (CUgraph*)graph);
})
HIP(hipStreamIsCapturing, (hipStream_t stream, hipStreamCaptureStatus* capturing), {
  ON_STREAM(cuStreamIsCapturing((CUstream)stream, (CUstreamCaptureStatus*)capturing));
})

HIP(hipEventCreateWithFlags, (hipEvent_t * event, unsigned flags), {
  return flags == hipEventDisableTiming ? cuEventCreate((CUevent*)event, flags) : (int)INVALID_VALUE;
})
HIP(hipEventRecord, (hipEvent_t event, hipStream_t stream), {
  ON_STREAM(cuEventRecordWithFlags((CUevent)event, (CUstream)stream, 0));
})
HIP(hipStreamWaitEvent, (hipStream_t stream, hipEvent_t event, unsigned flags), {
  REQUIRE(!flags, INVALID_VALUE);
  ON_STREAM(cuStreamWaitEvent((CUstream)stream, (CUevent)event, 0));
})
HIP(hipEventSynchronize, (hipEvent_t event), { return cuEventSynchronize((CUevent)event); })
HIP(hipEventDestroy, (hipEvent_t event), { return cuEventDestroy_v2((CUevent)event); })

HIP(hipGraphCreate, (hipGraph_t * graph, unsigned flags), {
  return cuGraphCreate((CUgraph*)graph, flags);
})
HIP(hipGraphAddKernelNode,
    (hipGraphNode_t * node, hipGraph_t graph, const hipGraphNode_t* after, size_t count,
     const hipKernelNodeParams* p),
    {
      dim3 grid = p->gridDim, block = p->blockDim;
      REQUIRE((uint64_t)grid.x * block.x <= UINT32_MAX, hipErrorInvalidConfiguration);
      CUDA_KERNEL_NODE_PARAMS same{(CUfunction)p->func, grid.x, grid.y, grid.z, block.x, block.y,
                                   block.z, p->sharedMemBytes, p->kernelParams, p->extra};
      auto* before = (const CUgraphNode*)after;
      return cuGraphAddKernelNode_v2((CUgraphNode*)node, (CUgraph)graph, before, count, &same);
    })
HIP(hipGraphInstantiateWithFlags, (hipGraphExec_t * made, hipGraph_t graph, unsigned long long flags), {
  return cuGraphInstantiateWithFlags((CUgraphExec*)made, (CUgraph)graph, flags);
})
HIP(hipGraphLaunch, (hipGraphExec_t graph, hipStream_t stream), {
  REQUIRE((uintptr_t)stream != 1, hipErrorInvalidHandle);
  CUstream on = (CUstream)stream;
  TRY(cuGraphLaunch((CUgraphExec)graph, on));
  resolve(on);
  return give(&last_launches[graph], CUevent_st{on, on->done + on->work.size()});
})
HIP(hipGraphDestroy, (hipGraph_t graph), { return cuGraphDestroy((CUgraph)graph); })
HIP(hipGraphExecDestroy, (hipGraphExec_t graph), {
  CUevent_st end = last_launches[graph];
  if (end.stream && end.stream->done < end.position) abort();
  last_launches.erase(graph);
  return cuGraphExecDestroy((CUgraphExec)graph);
})
