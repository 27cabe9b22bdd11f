// A double of the CUDA driver, which runs kernels on the CPU.
//
// It is as strict as the driver about contexts, shared memory and the ranges of copies. Given PTX, it
// loads the library that double.py compiled from the same source, from $FAKE_CUDA_KERNELS. The
// entry point that $FAKE_CUDA_FAIL names fails. If the file $FAKE_CUDA_FAULT exists, a launch
// deletes it and faults with the status that it held, as does every later call of the process.
// The device is an sm_86, or an sm_90 if $FAKE_CUDA_ARCH is 90. $FAKE_CUDA_VERSION is the driver's.
// Work on a stream is done only when something waits for it, so a missing wait gives a wrong result.
// Each call that has an effect is a line of the file $FAKE_CUDA_TRACE.
// With FAKE_CUDA_HEADER defined it includes cuda.h, against which the compiler then checks every
// prototype.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "fake_threads.h"

#ifdef FAKE_CUDA_HEADER
#include <cuda.h>
#else
enum CUresult : unsigned {};
enum CUdevice_attribute : unsigned {};
enum CUpointer_attribute : unsigned {};
enum CUfunction_attribute : unsigned {};
enum CUstreamCaptureMode : unsigned {};
enum CUstreamCaptureStatus : unsigned {};
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st* CUcontext;
typedef struct CUmod_st* CUmodule;
typedef struct CUfunc_st* CUfunction;
typedef struct CUstream_st* CUstream;
typedef struct CUgraph_st* CUgraph;
typedef struct CUgraphExec_st* CUgraphExec;
typedef struct CUgraphNode_st* CUgraphNode;
typedef struct CUevent_st* CUevent;
struct CUlaunchAttribute {
  unsigned id;
  union {
    char pad[64];
    void* aligned;
    int programmaticStreamSerializationAllowed;
  } value;
};
struct CUlaunchConfig {
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  CUstream hStream;
  CUlaunchAttribute* attrs;
  unsigned numAttrs;
};
struct CUDA_KERNEL_NODE_PARAMS {
  CUfunction func;
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  void **kernelParams, **extra, *kern, *ctx;
};
struct CUgraphEdgeData {
  unsigned char from_port, to_port, type, reserved[5];
};
#endif
static_assert(sizeof(CUDA_KERNEL_NODE_PARAMS) == 72 && sizeof(CUgraphEdgeData) == 8);
static_assert(offsetof(CUDA_KERNEL_NODE_PARAMS, sharedMemBytes) == 32);
static_assert(offsetof(CUDA_KERNEL_NODE_PARAMS, kernelParams) == 40);
static_assert(offsetof(CUgraphEdgeData, from_port) == 0 && offsetof(CUgraphEdgeData, type) == 2);
static_assert(sizeof(CUlaunchAttribute) == 72 && offsetof(CUlaunchAttribute, value) == 8);
static_assert(offsetof(CUlaunchConfig, hStream) == 32 && offsetof(CUlaunchConfig, numAttrs) == 48);

struct CUctx_st {
  static inline unsigned long long last_id;
  unsigned long long id = ++last_id;  // Zero from a reset until it is retained again.
};
struct CUfunc_st {
  size_t (*thread)(void**);
  State* state;
  CUcontext context;
  std::string name;
  unsigned max_shared = 48 << 10;
};
struct CUmod_st {
  void* library;
  CUcontext context;
  std::map<std::string, CUfunc_st> functions;
};
struct Launch {
  CUfunc_st function;
  unsigned grid, block, shared;
  std::vector<void*> args;
};
// What launching a graph does to a stream, node by node.
using Step = std::function<void(CUstream)>;
struct CUgraph_st {
  std::vector<Step> steps;
  std::vector<size_t> after;  // The number of the node that each follows, from 1.
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
  CUcontext context;
  std::string name;
  CUgraph capture;
  std::deque<std::function<int()>> work;
  size_t done;
};
struct CUevent_st {
  CUstream stream;
  size_t position;
};

namespace {

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT = 201, NO_BINARY = 209 };
enum { ILLEGAL_STATE = 401, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700, MISALIGNED = 716 };
enum { DESTROYED = 709, LAUNCH_FAILED = 719, CAPTURE_UNSUPPORTED = 900, CAPTURE_ISOLATION = 905 };
enum { PAGE = 4096, MAX_THREADS = 1024 };

struct Allocation {
  size_t size;
  char* mapping;
  size_t mapped;
  CUcontext context;
  int device;
  bool on_host;
  static inline unsigned last_id;
  unsigned id = ++last_id;
};

std::recursive_mutex lock;
int depth;  // An entry point of fake_hip.cpp calls those here, which then count for nothing.
std::map<std::string, long> calls;
std::map<CUdeviceptr, Allocation> allocations;
thread_local std::vector<CUcontext> contexts;
std::vector<CUstream> streams;
CUctx_st primary;
bool initialized;
int sticky;

int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
int arch() { return setting("FAKE_CUDA_ARCH", 86); }
int version() { return setting("FAKE_CUDA_VERSION", 12040); }
int shared_limit() { return (arch() == 90 ? 227 : 99) << 10; }

CUcontext current() { return contexts.empty() ? nullptr : contexts.back(); }

const Allocation* holding(CUdeviceptr address, size_t size) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  auto& [start, found] = *--after;
  return address + size <= start + found.size ? &found : nullptr;
}

int execute(Launch launch) {
  for (void* arg : launch.args) {
    if (!holding((CUdeviceptr)arg, 0)) return ILLEGAL_ADDRESS;
    if ((uintptr_t)arg % 4) return MISALIGNED;
  }
  auto& [thread, state, context, name, max_shared] = launch.function;
  bool agreed =
      threads::run(thread, *state, launch.args.data(), launch.grid, launch.block, launch.shared);
  return agreed ? (int)OK : LAUNCH_FAILED;
}

int enter(const char* name) {
  ++calls[name];
  const char* fault = strstr(name, "GraphLaunch") ? getenv("FAKE_CUDA_FAULT") : nullptr;
  if (FILE* file = fault ? fopen(fault, "r") : nullptr) {
    if (fscanf(file, "%d", &sticky) == 1) remove(fault);
    fclose(file);
  }
  if (sticky) return sticky;
  const char* failing = getenv("FAKE_CUDA_FAIL");
  if (failing && !strcmp(failing, name)) return OUT_OF_MEMORY;
  return initialized || !strcmp(name, "cuInit") ? OK : NOT_INITIALIZED;
}

template <typename T, typename U>
int give(T* place, U value) {
  *place = value;
  return OK;
}

std::string text(CUdeviceptr address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return "nowhere";
  auto& [start, found] = *--after;
  return (found.on_host ? "host" : "device") + ("[" + std::to_string(found.size)) + "]+" +
         std::to_string(address - start);
}
std::string text(void* address) { return text((CUdeviceptr)address); }
std::string text(CUstream stream) { return stream->name; }
std::string text(const std::string& words) { return words; }
std::string text(size_t number) { return std::to_string(number); }
std::string text(unsigned number) { return std::to_string(number); }
std::string text(const Launch& launch) {
  std::string line = launch.function.name;
  for (unsigned number : {launch.grid, launch.block, launch.shared}) line += " " + text(number);
  for (void* arg : launch.args) line += " " + text(arg);
  return line;
}

const char* entered;

template <typename... Parts>
void trace(Parts... parts) {
  FILE* file = getenv("FAKE_CUDA_TRACE") ? fopen(getenv("FAKE_CUDA_TRACE"), "a") : nullptr;
  if (!file) return;
  fprintf(file, "%s\n", (std::string(entered) + ... + (" " + text(parts))).c_str());
  fclose(file);
}

CUstream new_stream(const char* name) {
  return streams.emplace_back(new CUstream_st{current(), name, nullptr, {}, 0});
}

// Turns the handle of a default stream into the context's own.
int resolve(CUstream& stream) {
  static std::map<CUcontext, CUstream> defaults;
  if (!current()) return INVALID_CONTEXT;
  if (!current()->id) return DESTROYED;
  if ((uintptr_t)stream <= 2) {
    CUstream& known = defaults[current()];
    stream = known = known && known->context ? known : new_stream("default");
  }
  return stream->context == current() ? OK : INVALID_CONTEXT;
}

// The same, for a call that no capture allows.
int usable(CUstream& stream) {
  if (int status = resolve(stream)) return status;
  return stream->capture ? (int)CAPTURE_UNSUPPORTED : OK;
}

int drain(CUstream stream, size_t position = -1) {
  int status = OK;
  while (stream->done < position && !stream->work.empty()) {
    auto work = std::move(stream->work.front());
    stream->work.pop_front();
    status = status ? status : work();
    ++stream->done;
  }
  return status;
}

int drain_all() {
  int status = OK;
  for (CUstream stream : streams) status = std::max(status, drain(stream));
  return status;
}

void add(CUgraph graph, Step step, size_t after) {
  graph->steps.push_back(step);
  graph->after.push_back(after);
}

int submit(CUstream stream, Step step) {
  if (stream->capture) add(stream->capture, step, stream->capture->steps.size());
  if (!stream->capture) step(stream);
  return OK;
}

Step queued(std::function<int()> work) {
  return [=](CUstream stream) { stream->work.push_back(work); };
}

template <typename Shape>
int make_launch(Launch& launch, CUfunction function, const Shape& p, void** args) {
  if (function->context != current()) return INVALID_CONTEXT;
  if (!p.gridDimX || !p.blockDimX || p.blockDimX > MAX_THREADS) return INVALID_VALUE;
  if (p.gridDimY * p.gridDimZ * p.blockDimY * p.blockDimZ != 1) return INVALID_VALUE;
  if (p.sharedMemBytes > function->max_shared) return INVALID_VALUE;
  launch = {*function, p.gridDimX, p.blockDimX, p.sharedMemBytes, {}};
  for (size_t i = 0; i < function->thread(nullptr); ++i) launch.args.push_back(*(void**)args[i]);
  return OK;
}

// Memory starts as NaNs, and ends within 256 bytes of a page that faults.
int allocate(CUdeviceptr* address, size_t size, bool on_host) {
  if (!current()) return INVALID_CONTEXT;
  if (!current()->id) return DESTROYED;
  if (!size) return INVALID_VALUE;
  size_t room = (size + PAGE - 1) / PAGE * PAGE, mapped = room + 2 * PAGE;
  char* mapping = (char*)mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mprotect(mapping + PAGE, room, PROT_READ | PROT_WRITE)) return OUT_OF_MEMORY;
  *address = (CUdeviceptr)memset(mapping + PAGE, 0xFF, room) + (room - size) / 256 * 256;
  trace(size);
  return give(&allocations[*address], Allocation{size, mapping, mapped, current(), 0, on_host});
}

int release(CUdeviceptr address) {
  if (!allocations.count(address)) return INVALID_VALUE;
  trace(address);
  drain_all();
  munmap(allocations[address].mapping, allocations[address].mapped);
  return !allocations.erase(address);
}

// The library is named for the image's Adler-32 and its size.
int load_kernels(CUmodule* module, const void* image, size_t size) {
  uint32_t a = 1, b = 0;
  for (size_t i = 0; i < size; ++i) b = (b + (a = (a + ((const uint8_t*)image)[i]) % 65521)) % 65521;
  std::string name = std::to_string(b << 16 | a) + "-" + std::to_string(size);
  void* library = dlopen((getenv("FAKE_CUDA_KERNELS") + ("/" + name) + ".so").c_str(), RTLD_NOW);
  trace();
  return library ? give(module, new CUmod_st{library, current(), {}}) : INVALID_VALUE;
}

}  // namespace

#define DEFINE_ENTRY(Result, enter, name, parameters, ...) \
  extern "C" Result name parameters {                      \
    std::lock_guard<std::recursive_mutex> guard(lock);     \
    int status = depth++ ? OK : enter(entered = #name);    \
    if (!status) status = [&]() -> int __VA_ARGS__();      \
    return --depth, (Result)status;                        \
  }
#define ENTRY(name, parameters, ...) DEFINE_ENTRY(CUresult, enter, name, parameters, __VA_ARGS__)
#define REQUIRE(condition, status) \
  if (!(condition)) return status
#define TRY(call) \
  if (int status = call) return status

extern "C" long fake_calls(const char* name) { return calls[name]; }
extern "C" CUcontext fake_context() { return new CUctx_st; }
extern "C" void fake_pool(CUdeviceptr address, int device) {
  allocations[address].context = nullptr;
  allocations[address].device = device;
}

extern "C" CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = (int)error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : nullptr;
  return (CUresult)(*name ? OK : INVALID_VALUE);
}

ENTRY(cuInit, (unsigned flags), { return flags ? INVALID_VALUE : give(&initialized, true); })
ENTRY(cuDriverGetVersion, (int* number), { return give(number, version()); })
ENTRY(cuDeviceGetCount, (int* count), { return give(count, 1); })
ENTRY(cuDeviceGet, (CUdevice * device, int n), { return give(device, n); })
ENTRY(cuDeviceGetName, (char* name, int size, CUdevice), {
  return snprintf(name, size, "Double") < 0;
})
ENTRY(cuDeviceGetAttribute, (int* value, CUdevice_attribute key, CUdevice), {
  std::map<int, int> known{{1, MAX_THREADS}, {8, 49152}, {10, 32}, {13, 1590000},
                           {16, 40},         {75, arch() / 10}, {76, arch() % 10}, {97, shared_limit()}};
  return known.count(key) ? give(value, known[key]) : INVALID_VALUE;
})

ENTRY(cuDevicePrimaryCtxRetain, (CUcontext * context, CUdevice), {
  if (!primary.id) primary = CUctx_st();
  return give(context, &primary);
})
ENTRY(cuDevicePrimaryCtxReset_v2, (CUdevice), {
  drain_all();
  for (auto [address, found] : std::map(allocations)) {
    if (found.context == &primary) release(address);
  }
  for (CUstream stream : streams) {
    if (stream->context == &primary) stream->context = nullptr;
  }
  return give(&primary.id, 0);
})
ENTRY(cuCtxGetId, (CUcontext context, unsigned long long* id), {
  REQUIRE(context = context ? context : current(), INVALID_CONTEXT);
  return context->id ? give(id, context->id) : DESTROYED;
})
ENTRY(cuDevicePrimaryCtxRelease_v2, (CUdevice), { return OK; })
ENTRY(cuCtxGetCurrent, (CUcontext * context), { return give(context, current()); })
ENTRY(cuCtxGetDevice, (CUdevice * device), { return current() ? give(device, 0) : INVALID_CONTEXT; })
ENTRY(cuCtxPushCurrent_v2, (CUcontext context), {
  REQUIRE(context, INVALID_CONTEXT);
  contexts.push_back(context);
  return OK;
})
ENTRY(cuCtxPopCurrent_v2, (CUcontext * context), {
  REQUIRE(current(), INVALID_CONTEXT);
  *context = current();
  contexts.pop_back();
  return OK;
})

ENTRY(cuModuleLoadData, (CUmodule * module, const void* image), {
  REQUIRE(current(), INVALID_CONTEXT);
  REQUIRE(strncmp((const char*)image, "\177ELF", 4), NO_BINARY);
  return load_kernels(module, image, strlen((const char*)image));
})
ENTRY(cuModuleGetFunction, (CUfunction * function, CUmodule module, const char* name), {
  auto thread = (size_t(*)(void**))dlsym(module->library, (std::string("fake_") + name).c_str());
  REQUIRE(thread, NOT_FOUND);
  CUfunc_st found{thread, (State*)dlsym(module->library, "fake_state"), module->context, name};
  return give(function, &module->functions.emplace(name, found).first->second);
})
ENTRY(cuFuncGetAttribute, (int* value, CUfunction_attribute key, CUfunction), {
  return (int)key == 1 ? give(value, 0) : INVALID_VALUE;
})
ENTRY(cuFuncSetAttribute, (CUfunction function, CUfunction_attribute key, int value), {
  REQUIRE((int)key == 8 && value >= 0 && value <= shared_limit(), INVALID_VALUE);
  trace(function->name, (unsigned)value);
  return give(&function->max_shared, value);
})
ENTRY(cuModuleUnload, (CUmodule module), { return trace(), delete module, OK; })

ENTRY(cuMemAlloc_v2, (CUdeviceptr * address, size_t size), { return allocate(address, size, false); })
ENTRY(cuMemFree_v2, (CUdeviceptr address), { return release(address); })
ENTRY(cuMemHostAlloc, (void** address, size_t size, unsigned flags), {
  return flags == 2 ? allocate((CUdeviceptr*)address, size, true) : INVALID_VALUE;
})
ENTRY(cuMemHostGetDevicePointer_v2, (CUdeviceptr * mapped, void* address, unsigned flags), {
  REQUIRE(!flags && holding((CUdeviceptr)address, 1), INVALID_VALUE);
  return give(mapped, (CUdeviceptr)address);
})
ENTRY(cuMemFreeHost, (void* address), { return release((CUdeviceptr)address); })

// As with pageable memory, the host's side of a copy is done by the time that the call returns.
ENTRY(cuMemcpyHtoDAsync_v2, (CUdeviceptr to, const void* from, size_t size, CUstream stream), {
  TRY(usable(stream));
  REQUIRE(holding(to, size), INVALID_VALUE);
  trace(to, size, stream);
  auto staged = std::make_shared<std::string>((const char*)from, size);
  return submit(stream, queued([=] { return memcpy((void*)to, staged->data(), size), OK; }));
})
ENTRY(cuMemcpyDtoHAsync_v2, (void* to, CUdeviceptr from, size_t size, CUstream stream), {
  TRY(usable(stream));
  REQUIRE(holding(from, size), INVALID_VALUE);
  trace(from, size, stream);
  TRY(drain(stream));
  return memcpy(to, (void*)from, size), OK;
})
ENTRY(cuMemcpyDtoDAsync_v2, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream), {
  TRY(resolve(stream));
  REQUIRE(holding(to, size) && holding(from, size), INVALID_VALUE);
  trace(to, from, size, stream);
  return submit(stream, queued([=] { return memcpy((void*)to, (void*)from, size), OK; }));
})
ENTRY(cuMemsetD32Async, (CUdeviceptr to, unsigned value, size_t count, CUstream stream), {
  TRY(resolve(stream));
  REQUIRE(holding(to, 4 * count) && to % 4 == 0, INVALID_VALUE);
  trace(to, value, count, stream);
  return submit(stream, queued([=] { return std::fill_n((unsigned*)to, count, value), OK; }));
})
ENTRY(cuPointerGetAttribute, (void* value, CUpointer_attribute key, CUdeviceptr address), {
  REQUIRE(holding(address, 1), INVALID_VALUE);
  if ((int)key == 9) return give((int*)value, holding(address, 1)->device);
  return (int)key == 1 ? give((CUcontext*)value, holding(address, 1)->context) : INVALID_VALUE;
})

ENTRY(cuStreamCreate, (CUstream * stream, unsigned flags), {
  REQUIRE(current(), INVALID_CONTEXT);
  REQUIRE(current()->id, DESTROYED);
  trace(flags);
  return give(stream, new_stream(flags ? "non-blocking" : "blocking"));
})
ENTRY(cuStreamSynchronize, (CUstream stream), {
  TRY(usable(stream));
  trace(stream);
  return drain(stream);
})
// An event may still point at it.
ENTRY(cuStreamDestroy_v2, (CUstream stream), {
  TRY(usable(stream));
  trace(stream);
  drain(stream);
  streams.erase(std::find(streams.begin(), streams.end(), stream));
  return give(&stream->context, nullptr);
})
ENTRY(cuStreamBeginCapture_v2, (CUstream stream, CUstreamCaptureMode), {
  REQUIRE((uintptr_t)stream > 2, CAPTURE_UNSUPPORTED);
  TRY(usable(stream));
  return give(&stream->capture, new CUgraph_st);
})
ENTRY(cuStreamEndCapture, (CUstream stream, CUgraph* graph), {
  REQUIRE(*graph = stream->capture, ILLEGAL_STATE);
  return give(&stream->capture, nullptr);
})
ENTRY(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus* capturing), {
  TRY(resolve(stream));
  return give(capturing, (CUstreamCaptureStatus)(stream->capture != nullptr));
})

// In a capture, and only there, an event must be an external one.
ENTRY(cuEventCreate, (CUevent * event, unsigned flags), {
  return trace(flags), give(event, new CUevent_st{});
})
ENTRY(cuEventRecordWithFlags, (CUevent event, CUstream stream, unsigned flags), {
  TRY(resolve(stream));
  REQUIRE(flags == (stream->capture != nullptr), flags ? (int)INVALID_VALUE : CAPTURE_ISOLATION);
  trace(stream, flags);
  return submit(stream, [=](CUstream on) { *event = {on, on->done + on->work.size()}; });
})
ENTRY(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned flags), {
  TRY(resolve(stream));
  REQUIRE(flags == (stream->capture != nullptr), flags ? (int)INVALID_VALUE : CAPTURE_ISOLATION);
  trace(stream, flags);
  return submit(stream, [=](CUstream on) {
    CUevent_st seen = *event;
    if (!seen.stream || seen.stream == on) return;
    on->work.push_back([=] { return drain(seen.stream, seen.position); });
  });
})
ENTRY(cuEventSynchronize, (CUevent event), {
  trace();
  return event->stream ? drain(event->stream, event->position) : OK;
})
ENTRY(cuEventDestroy_v2, (CUevent event), { return trace(), delete event, OK; })

ENTRY(cuLaunchKernelEx, (const CUlaunchConfig* p, CUfunction function, void** args, void** extra), {
  CUstream stream = p->hStream;
  Launch launch;
  TRY(resolve(stream));
  TRY(make_launch(launch, function, *p, args));
  REQUIRE(!extra && p->numAttrs <= 1, INVALID_VALUE);
  if (p->numAttrs) {
    REQUIRE((int)p->attrs->id == 6 && version() >= 12030, INVALID_VALUE);
    REQUIRE(p->attrs->value.programmaticStreamSerializationAllowed == 1, INVALID_VALUE);
  }
  trace(launch, p->numAttrs, stream);
  return submit(stream, queued([=] { return execute(launch); }));
})
ENTRY(cuGraphCreate, (CUgraph * graph, unsigned flags), {
  return flags ? INVALID_VALUE : (trace(), give(graph, new CUgraph_st));
})
ENTRY(cuGraphAddKernelNode_v2,
      (CUgraphNode * node, CUgraph graph, const CUgraphNode* after, size_t count,
       const CUDA_KERNEL_NODE_PARAMS* p),
      {
        Launch launch;
        TRY(make_launch(launch, p->func, *p, p->kernelParams));
        REQUIRE(!p->extra && !p->kern && !p->ctx && count <= 1, INVALID_VALUE);
        trace(launch, count);
        add(graph, queued([=] { return execute(launch); }), count ? (size_t)*after : 0);
        return give(node, (CUgraphNode)graph->steps.size());
      })
ENTRY(cuGraphAddDependencies_v2,
      (CUgraph graph, const CUgraphNode* from, const CUgraphNode* to, const CUgraphEdgeData* edge,
       size_t count),
      {
        REQUIRE(version() >= 12030, NOT_FOUND);
        REQUIRE(count == 1 && edge->from_port == 1 && !edge->to_port && edge->type == 1, INVALID_VALUE);
        trace((size_t)*from, (size_t)*to);
        size_t& after = graph->after.at((size_t)*to - 1);
        return after ? INVALID_VALUE : give(&after, (size_t)*from);
      })
// Nodes with no path between them could run in any order, which no model can bear.
ENTRY(cuGraphInstantiateWithFlags, (CUgraphExec * made, CUgraph graph, unsigned long long), {
  for (size_t i = 0; i < graph->after.size(); ++i) REQUIRE(graph->after[i] == i, INVALID_VALUE);
  trace();
  return give(made, new CUgraphExec_st{*graph});
})
ENTRY(cuGraphLaunch, (CUgraphExec graph, CUstream stream), {
  TRY(usable(stream));
  trace(stream);
  for (Step& step : graph->steps) step(stream);
  return OK;
})
ENTRY(cuGraphDestroy, (CUgraph graph), { return trace(), delete graph, OK; })
ENTRY(cuGraphExecDestroy, (CUgraphExec graph), { return trace(), delete graph, OK; })
