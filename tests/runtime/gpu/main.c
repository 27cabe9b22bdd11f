/* Runs a GPU module twice, from standard input to standard output. `sizes.h` describes it. */
#include <stdio.h>
#include <stdlib.h>

#include "mlfc_gpu.h"
#include "sizes.h"

static const size_t sizes[] = {SIZES};
enum { PORTS = sizeof sizes / sizeof *sizes };
static void* ports[PORTS];

#ifdef GRAPH
extern mlfc_gpu_model tvmgen_default_model;

static char* read_file(const char* path, size_t* size) {
  FILE* file = fopen(path, "rb");
  char* data = calloc(1 << 20, 1);
  *size = fread(data, 1, 1 << 20, file);
  fclose(file);
  return data;
}

static int32_t load(void) {
  size_t size;
  char* json = read_file("executor-config/graph/default.graph", &size);
  char* params = read_file("parameters/default.params", &size);
  int32_t status = mlfc_gpu_load_graph(&tvmgen_default_model, json, params, size);
  free(json), free(params);
  return status;
}

#define run() mlfc_gpu_run(&tvmgen_default_model, ports, ports + INPUTS)
#define error() mlfc_gpu_error(&tvmgen_default_model)
#define release() mlfc_gpu_release(&tvmgen_default_model)
#else
#include <string.h>

#include "tvmgen_default.h"

static int32_t run(void) {
  struct tvmgen_default_inputs inputs;
  struct tvmgen_default_outputs outputs;
  memcpy(&inputs, ports, sizeof inputs);
  memcpy(&outputs, ports + INPUTS, sizeof outputs);
  return tvmgen_default_run(&inputs, &outputs);
}

#define load() 0
#define error tvmgen_default_error
#define release tvmgen_default_release
#endif

int main(void) {
  for (size_t i = 0; i < PORTS; ++i) ports[i] = malloc(sizes[i]);
  for (size_t i = 0; i < INPUTS; ++i) {
    if (fread(ports[i], 1, sizes[i], stdin) != sizes[i]) return 99;
  }
  int32_t status = load();
  for (int turn = 0; turn < 2 && !status; ++turn) status = run();
  if (status < 0) fputs(error(), stderr);
  for (size_t i = INPUTS; i < PORTS && !status; ++i) fwrite(ports[i], 1, sizes[i], stdout);
  release();
  return status;
}
