/* Runs the module of an unpacked archive in buffers of exactly the stated sizes, full of garbage.
 *
 * Inputs come from standard input, and outputs go to standard output. The exit status is the
 * model's. `sizes.h` says which interface to use, and what the metadata states. */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "mlfc_graph.h"
#include "sizes.h"

#define REQUIRE(condition) ((condition) ? (void)0 : (fputs(#condition "\n", stderr), exit(99)))
#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define OWN(name) JOIN(PREFIX, name)

static const size_t sizes[] = {SIZES};
enum { PORTS = sizeof sizes / sizeof *sizes };
static void* ports[PORTS];

/* A sanitizer cannot see into object files, so FENCE puts a page that faults at one end. */
static void* garbage(size_t size) {
  void* memory;
  const char* fence = getenv("FENCE");
  if (fence) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), room = (size + page - 1) / page * page;
    char* start = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(start != MAP_FAILED && !mprotect(start + page, room, PROT_READ | PROT_WRITE));
    memory = start + page + (strcmp(fence, "end") ? 0 : room - size);
  } else {
    REQUIRE(!posix_memalign(&memory, ALIGNMENT, size));
  }
  /* As a float of either width, this is NaN. */
  return memset(memory, 0xFF, size);
}

static void read_inputs(void) {
  for (size_t i = 0; i != INPUTS; ++i) REQUIRE(fread(ports[i], 1, sizes[i], stdin) == sizes[i]);
}

#if defined(GRAPH)
static char* read_file(const char* path, size_t* size, size_t extra) {
  FILE* file = fopen(path, "rb");
  REQUIRE(file && !fseek(file, 0, SEEK_END));
  *size = (size_t)ftell(file);
  char* data = calloc(*size + extra, 1);
  rewind(file);
  REQUIRE(fread(data, 1, *size, file) == *size);
  return data;
}

static int32_t run(void* workspace) {
  mlfc_graph graph;
  size_t json_size, size;
  const char* json = read_file("executor-config/graph/" NAME ".graph", &json_size, 1);
  const char* params = read_file("parameters/" NAME ".params", &size, 0);
  REQUIRE(mlfc_graph_load(&graph, TVMSystemLibEntryPoint(), json, params, size, NULL, 0));
  size_t room = graph.tables_size;
  const char* error =
      mlfc_graph_load(&graph, TVMSystemLibEntryPoint(), json, params, size, garbage(room), room);
  if (error) fputs(error, stderr), exit(98);
  REQUIRE(graph.workspace_size == WORKSPACE);
  REQUIRE(graph.num_inputs == INPUTS && graph.num_outputs == PORTS - INPUTS);
  read_inputs();
  return mlfc_graph_run(&graph, ports, ports + INPUTS, workspace);
}

#elif defined(PACKED)
static mlfc_packed_function* look_up(const char* name) {
  const mlfc_registry* registry = TVMSystemLibEntryPoint()->registry;
  uint16_t count;
  memcpy(&count, registry->names, sizeof count);
  const char* known = registry->names + sizeof count;
  mlfc_packed_function* found = NULL;
  for (uint16_t i = 0; i < count; ++i, known += strlen(known) + 1) {
    if (!strcmp(known, name)) found = registry->functions[i];
  }
  REQUIRE(found && !*known);
  return found;
}

/* As TVM's AOT executor does, this knows the model only by its descriptor. */
static int32_t run(void* workspace) {
  mlfc_value args[PORTS + 1], result;
  mlfc_tensor tensors[PORTS + 1];
  int codes[PORTS + 1], code, count = 0;
  REQUIRE(!look_up("tvmgen_" NAME "_get_c_metadata")(NULL, NULL, 0, &result, &code, NULL));
  const mlfc_descriptor* model = result.handle;
  REQUIRE(code == MLFC_TYPE_HANDLE && model->version == 1 && !model->num_constants);
  REQUIRE(!strcmp(model->name, "tvmgen_" NAME));
  REQUIRE(model->num_inputs == INPUTS && model->num_outputs == PORTS - INPUTS);
  const int64_t size = WORKSPACE + !WORKSPACE;
  const mlfc_tensor_info pool = {"pool", &size, 1, MLFC_DTYPE_UINT, 8, 1};
  const mlfc_tensor_info* groups[] = {model->inputs, model->outputs, &pool};
  const int64_t counts[] = {model->num_inputs, model->num_outputs, POOLS};
  REQUIRE(!model->num_pools);
  for (int group = 0; group < 3; ++group) {
    for (int i = 0; i < counts[group]; ++i, ++count) {
      const mlfc_tensor_info* x = &groups[group][i];
      mlfc_tensor tensor = {count < PORTS ? ports[count] : workspace, MLFC_DEVICE_CPU, 0,
          (int32_t)x->rank, x->code, x->bits, x->lanes, (int64_t*)x->shape, NULL, 0};
      REQUIRE(mlfc_tensor_size(&tensor) == (count < PORTS ? sizes[count] : WORKSPACE + !WORKSPACE));
      tensors[count] = tensor;
      args[count].handle = &tensors[count];
      codes[count] = MLFC_TYPE_TENSOR;
    }
  }
  read_inputs();
  return look_up("tvmgen_" NAME "_run")(args, codes, count, &result, &code, NULL);
}

#else
static int32_t run(void* workspace) {
  struct OWN(_inputs) inputs = {0};
  struct OWN(_outputs) outputs;
  REQUIRE(HEADER_WORKSPACE == WORKSPACE);
#if defined(IO_IN_WORKSPACE)
  struct OWN(_workspace_pools) pools = {workspace};
  inputs = OWN(_map_inputs)(&pools);
  outputs = OWN(_map_outputs)(&pools);
  memcpy(ports, &inputs, INPUTS * sizeof *ports);
  memcpy(ports + INPUTS, &outputs, sizeof outputs);
  read_inputs();
  return OWN(_run)(&pools);
#else
  memcpy(&inputs, ports, INPUTS * sizeof *ports);
  memcpy(&outputs, ports + INPUTS, sizeof outputs);
  read_inputs();
#if defined(CALLER)
  struct OWN(_workspace_pools) pools = {workspace};
  return OWN(_run)(&inputs, &outputs, &pools);
#else
  (void)workspace;
  return OWN(_run)(&inputs, &outputs);
#endif
#endif
}
#endif

int main(void) {
  for (size_t i = 0; i < PORTS; ++i) ports[i] = garbage(sizes[i]);
  int32_t status = run(garbage(WORKSPACE - (getenv("STINT") != NULL)));
  for (size_t i = INPUTS; i < PORTS && !status; ++i) fwrite(ports[i], 1, sizes[i], stdout);
  return status;
}
