/* Runs any graph archive: raw inputs from standard input, raw outputs to standard output. */
#include <stdio.h>
#include <stdlib.h>

#include "mlfc_graph.h"

static void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

/* The runner never allocates; firmware would use static arrays here. */
static void* allocate(size_t size) {
  void* memory = calloc(size + 1, 1);
  if (!memory) fail("out of memory");
  return memory;
}

/* The file's bytes, and a NUL after them. */
static char* read_file(const char* path, size_t* size) {
  FILE* file = fopen(path, "rb");
  if (!file || fseek(file, 0, SEEK_END)) fail("cannot open a file");
  *size = (size_t)ftell(file);
  char* data = allocate(*size);
  rewind(file);
  if (fread(data, 1, *size, file) != *size) fail("cannot read a file");
  fclose(file);
  return data;
}

int main(int argc, char** argv) {
  if (argc != 3) fail("usage: graph MODULE.graph MODULE.params < inputs > outputs");
  size_t json_size, params_size;
  const char* json = read_file(argv[1], &json_size);
  const char* params = read_file(argv[2], &params_size);

  /* The first call only measures the tables. */
  mlfc_graph graph;
  const mlfc_module* module = TVMSystemLibEntryPoint();
  mlfc_graph_load(&graph, module, json, params, params_size, NULL, 0);
  size_t room = graph.tables_size;
  void* tables = allocate(room);
  const char* error = mlfc_graph_load(&graph, module, json, params, params_size, tables, room);
  if (error) fail(error);

  void** inputs = allocate(graph.num_inputs * sizeof *inputs);
  void** outputs = allocate(graph.num_outputs * sizeof *outputs);
  for (size_t i = 0; i < graph.num_inputs; ++i) {
    size_t size = mlfc_tensor_size(mlfc_graph_input(&graph, i));
    inputs[i] = allocate(size);
    if (fread(inputs[i], 1, size, stdin) != size) fail("an input is cut short");
  }
  for (size_t i = 0; i < graph.num_outputs; ++i) {
    outputs[i] = allocate(mlfc_tensor_size(mlfc_graph_output(&graph, i)));
  }

  char* workspace = allocate(graph.workspace_size + MLFC_GRAPH_ALIGNMENT);
  workspace += -(uintptr_t)workspace % MLFC_GRAPH_ALIGNMENT;
  if (mlfc_graph_run(&graph, inputs, outputs, workspace)) fail("the model failed");

  for (size_t i = 0; i < graph.num_outputs; ++i) {
    fwrite(outputs[i], 1, mlfc_tensor_size(mlfc_graph_output(&graph, i)), stdout);
  }
  return 0;
}
