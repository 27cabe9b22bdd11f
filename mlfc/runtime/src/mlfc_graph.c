/* Loads the graph JSON and the parameter file that mlfc writes, and runs them. */
#include "mlfc_graph.h"

#include <string.h>

enum { MAX_RANK = 6, MAX_ARGS = MLFC_GRAPH_MAX_ARGS };

typedef struct {
  const char* start;
  size_t length;
} text;

struct mlfc_node {
  text name, callee; /* An input or a parameter has no callee. */
  mlfc_packed_function* function;
  uint32_t first_entry, num_args, args[MAX_ARGS];
};

struct mlfc_entry {
  mlfc_tensor tensor;
  int64_t shape[MAX_RANK];
  uint32_t storage;
};

struct mlfc_storage {
  void* data;
  size_t size, offset;
  int is_external; /* An input, a parameter or an output: not in the workspace. */
};

/* JSON is read in place. A value is a pointer to its first character, and NULL if it is absent or
 * malformed; every function passes NULL on. */

static const char* blank(const char* at) { return at ? at + strspn(at, " \t\r\n") : NULL; }

/* The format's strings have no escapes. */
static text string(const char* at) {
  const char* end = at && *at == '"' ? strchr(at + 1, '"') : NULL;
  text result = {NULL, 0};
  if (end) {
    result.start = at + 1;
    result.length = (size_t)(end - result.start);
  }
  return result;
}

static int equals(text a, const char* b, size_t length) {
  return a.start && a.length == length && !memcmp(a.start, b, length);
}

static int is(text a, const char* b) { return equals(a, b, strlen(b)); }

/* What follows a value. */
static const char* after(const char* at) {
  size_t depth = 0;
  for (; at && *at; ++at) {
    if (*at == '"' && !(at = strchr(at + 1, '"'))) break;
    if (!depth && strchr(",:]}", *at)) return at;
    if (*at == '[' || *at == '{') ++depth;
    if (*at == ']' || *at == '}') --depth;
  }
  return NULL;
}

static const char* first(const char* at) {
  at = at && (*at == '[' || *at == '{') ? blank(at + 1) : NULL;
  return at && *at && *at != ']' && *at != '}' ? at : NULL;
}

/* The next element of an array. An object counts as its keys and values in turn. */
static const char* next(const char* at) {
  at = after(at);
  return at && (*at == ',' || *at == ':') ? blank(at + 1) : NULL;
}

static size_t length(const char* array) {
  size_t count = 0;
  for (array = first(array); array; array = next(array)) ++count;
  return count;
}

static const char* member(const char* object, const char* key) {
  const char* at = first(object);
  while (at && !is(string(at), key)) at = next(next(at));
  return next(at);
}

/* A whole number, or -1. */
static int64_t number(const char* at) {
  int64_t value = 0;
  size_t digits = at ? strspn(at, "0123456789") : 0;
  if (!digits || digits > 18) return -1;
  while (digits--) value = value * 10 + (*at++ - '0');
  return value;
}

static int below(int64_t value, size_t limit) { return value >= 0 && (uint64_t)value < limit; }

/* One of the lists that have an element for each entry. */
static const char* column(const char* json, const char* key) {
  return next(first(member(member(json, "attrs"), key)));
}

/* Loading */

static const char DAMAGED_GRAPH[] = "the graph is damaged";
static const char DAMAGED_PARAMS[] = "the parameter file is damaged, or is another graph's";

static size_t round_up(size_t size, size_t alignment) {
  return (size + alignment - 1) / alignment * alignment;
}

static void* reserve(mlfc_graph* graph, void* tables, size_t size) {
  size_t offset = graph->tables_size;
  graph->tables_size += round_up(size, 8);
  return tables ? (char*)tables + offset : NULL;
}

static void lay_out_tables(mlfc_graph* graph, void* tables) {
  graph->tables_size = 0;
  graph->nodes = reserve(graph, tables, (graph->num_nodes + 1) * sizeof *graph->nodes);
  graph->entries = reserve(graph, tables, graph->num_entries * sizeof *graph->entries);
  /* The format allows no more storage ids than nodes. */
  graph->storages = reserve(graph, tables, graph->num_nodes * sizeof *graph->storages);
  graph->inputs = reserve(graph, tables, graph->num_nodes * sizeof *graph->inputs);
  graph->outputs = reserve(graph, tables, graph->num_outputs * sizeof *graph->outputs);
}

static int read_dtype(mlfc_tensor* tensor, text name) {
  static const char* const kinds[] = {"int", "uint", "float"};
  for (uint8_t code = 0; name.start && code < 3; ++code) {
    if (strncmp(name.start, kinds[code], strlen(kinds[code]))) continue;
    int64_t bits = number(name.start + strlen(kinds[code]));
    tensor->code = code;
    tensor->bits = (uint8_t)bits;
    tensor->lanes = 1;
    return bits == 8 || bits == 16 || bits == 32 || bits == 64;
  }
  return 0;
}

static int read_entries(mlfc_graph* graph, const char* json) {
  const char* id = first(column(json, "storage_id"));
  const char* dtype = first(column(json, "dltype"));
  const char* shape = first(column(json, "shape"));
  for (size_t i = 0; i < graph->num_entries; ++i) {
    struct mlfc_entry* entry = &graph->entries[i];
    mlfc_tensor* tensor = &entry->tensor;
    if (!below(number(id), graph->num_nodes) || !read_dtype(tensor, string(dtype))) return 0;
    entry->storage = (uint32_t)number(id);
    tensor->device_type = MLFC_DEVICE_CPU;
    tensor->shape = entry->shape;
    for (const char* extent = first(shape); extent; extent = next(extent)) {
      if (tensor->rank == MAX_RANK || number(extent) < 0) return 0;
      entry->shape[tensor->rank++] = number(extent);
    }
    if (!tensor->rank) return 0;
    size_t* size = &graph->storages[entry->storage].size;
    if (mlfc_tensor_size(tensor) > *size) *size = mlfc_tensor_size(tensor);
    id = next(id), dtype = next(dtype), shape = next(shape);
  }
  return 1;
}

static int read_rows(mlfc_graph* graph, const char* json) {
  const char* row = first(member(json, "node_row_ptr"));
  int64_t last = 0;
  for (size_t i = 0; i <= graph->num_nodes; ++i, row = next(row)) {
    if (number(row) < last || !below(last = number(row), graph->num_entries + 1)) return 0;
    graph->nodes[i].first_entry = (uint32_t)last;
  }
  return 1;
}

/* Finds the entry of [node, output index]. */
static int read_reference(const mlfc_graph* graph, const char* reference, uint32_t* entry) {
  int64_t node = number(first(reference)), index = number(next(first(reference)));
  if (!below(node, graph->num_nodes)) return 0;
  uint32_t start = graph->nodes[node].first_entry;
  *entry = start + (uint32_t)index;
  return below(index, graph->nodes[node + 1].first_entry - start);
}

static mlfc_packed_function* look_up(const mlfc_registry* registry, text name) {
  const char* known = registry->names + sizeof(uint16_t);
  for (size_t i = 0; *known; ++i, known += strlen(known) + 1) {
    if (is(name, known)) return registry->functions[i];
  }
  return NULL;
}

static const char* read_nodes(mlfc_graph* graph, const char* json, const mlfc_module* module) {
  const char* at = first(member(json, "nodes"));
  for (size_t i = 0; i < graph->num_nodes; ++i, at = next(at)) {
    struct mlfc_node* node = &graph->nodes[i];
    node->name = string(member(at, "name"));
    if (is(string(member(at, "op")), "null")) {
      if (node[1].first_entry != node->first_entry + 1) return DAMAGED_GRAPH;
      graph->storages[graph->entries[node->first_entry].storage].is_external = 1;
      continue;
    }
    node->callee = string(member(member(at, "attrs"), "func_name"));
    node->function = module ? look_up(module->registry, node->callee) : NULL;
    if (module ? !node->function : !node->callee.start) {
      return "the graph calls a function that the module does not have";
    }
    for (const char* input = first(member(at, "inputs")); input; input = next(input)) {
      if (node->num_args == MAX_ARGS) return DAMAGED_GRAPH;
      if (!read_reference(graph, input, &node->args[node->num_args++])) return DAMAGED_GRAPH;
    }
    for (uint32_t entry = node->first_entry; entry < node[1].first_entry; ++entry) {
      if (node->num_args == MAX_ARGS) return DAMAGED_GRAPH;
      node->args[node->num_args++] = entry;
    }
  }
  at = first(member(json, "heads"));
  for (size_t i = 0; i < graph->num_outputs; ++i, at = next(at)) {
    if (!read_reference(graph, at, &graph->outputs[i])) return DAMAGED_GRAPH;
    graph->storages[graph->entries[graph->outputs[i]].storage].is_external = 1;
  }
  return NULL;
}

/* The next `size` bytes of a file, or NULL from the first time that there are too few. */
static const char* take(text* file, uint64_t size) {
  const char* start = size <= file->length ? file->start : NULL;
  file->start = start ? start + size : NULL;
  file->length = start ? file->length - (size_t)size : 0;
  return start;
}

static uint64_t take_integer(text* file, size_t size) {
  const char* bytes = take(file, size);
  uint64_t value = 0;
  while (bytes && size--) value = value << 8 | (uint8_t)bytes[size];
  return value;
}

static const char* read_params(mlfc_graph* graph, text file) {
  if (take_integer(&file, 8) != UINT64_C(0xF7E58D4F05049CB7)) return DAMAGED_PARAMS;
  take(&file, 8);
  uint64_t count = take_integer(&file, 8);
  text names = file;
  for (uint64_t i = 0; i < count && file.start; ++i) take(&file, take_integer(&file, 8));
  if (take_integer(&file, 8) != count || !file.start) return DAMAGED_PARAMS;
  while (count--) {
    size_t name_length = (size_t)take_integer(&names, 8);
    const char* name = take(&names, name_length);
    const struct mlfc_node *node = graph->nodes, *end = node + graph->num_nodes;
    while (node < end && (node->callee.start || !equals(node->name, name, name_length))) ++node;
    take(&file, 24); /* The magic number, a reserved word and the device. */
    take(&file, 4 + 8 * take_integer(&file, 4)); /* The dtype and the shape. */
    uint64_t size = take_integer(&file, 8);
    const char* data = take(&file, size);
    if (node == end || !data) return DAMAGED_PARAMS;
    const struct mlfc_entry* entry = &graph->entries[node->first_entry];
    if (size != mlfc_tensor_size(&entry->tensor)) return DAMAGED_PARAMS;
    if ((uintptr_t)data % (entry->tensor.bits / 8)) return "the parameters are not aligned";
    graph->storages[entry->storage].data = (void*)data;
  }
  return NULL;
}

/* Inputs are the first nodes. Any later one without a function is a parameter, and needs data. */
static const char* find_inputs(mlfc_graph* graph) {
  for (size_t i = 0; i < graph->num_nodes; ++i) {
    const struct mlfc_node* node = &graph->nodes[i];
    if (node->callee.start || is(node->name, "__unused")) continue;
    if (graph->storages[graph->entries[node->first_entry].storage].data) continue;
    if (i != graph->num_inputs) return DAMAGED_PARAMS;
    graph->inputs[graph->num_inputs++] = node->first_entry;
  }
  return NULL;
}

static void lay_out_workspace(mlfc_graph* graph) {
  for (size_t i = 0; i < graph->num_nodes; ++i) {
    struct mlfc_storage* storage = &graph->storages[i];
    if (storage->is_external || !storage->size) continue;
    storage->offset = round_up(graph->workspace_size, MLFC_GRAPH_ALIGNMENT);
    graph->workspace_size = storage->offset + storage->size;
  }
}

const char* mlfc_graph_load(mlfc_graph* graph, const mlfc_module* module, const char* json,
                            const void* params, size_t params_size, void* tables,
                            size_t tables_size) {
  text file = {params, params_size};
  json = blank(json);
  memset(graph, 0, sizeof *graph);
  graph->num_nodes = length(member(json, "nodes"));
  graph->num_entries = length(column(json, "storage_id"));
  graph->num_outputs = length(member(json, "heads"));
  lay_out_tables(graph, NULL);
  if (!graph->num_nodes || !graph->num_outputs) return DAMAGED_GRAPH;
  if (!tables || tables_size < graph->tables_size) return "the tables are too small";
  if ((uintptr_t)tables % 8) return "the tables are not aligned";
  memset(tables, 0, graph->tables_size);
  lay_out_tables(graph, tables);

  if (!read_entries(graph, json) || !read_rows(graph, json)) return DAMAGED_GRAPH;
  const char* error = read_nodes(graph, json, module);
  if (!error) error = read_params(graph, file);
  if (!error) error = find_inputs(graph);
  if (!error) lay_out_workspace(graph);
  return error;
}

/* Running */

const mlfc_tensor* mlfc_graph_input(const mlfc_graph* graph, size_t index) {
  return &graph->entries[graph->inputs[index]].tensor;
}

const mlfc_tensor* mlfc_graph_output(const mlfc_graph* graph, size_t index) {
  return &graph->entries[graph->outputs[index]].tensor;
}

size_t mlfc_tensor_size(const mlfc_tensor* tensor) {
  size_t size = tensor->bits / 8;
  for (int32_t axis = 0; axis < tensor->rank; ++axis) size *= (size_t)tensor->shape[axis];
  return size;
}

static void bind(mlfc_graph* graph, const uint32_t* entries, void* const* data, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    graph->storages[graph->entries[entries[i]].storage].data = data[i];
  }
}

static int32_t call(mlfc_graph* graph, const struct mlfc_node* node, char* workspace) {
  mlfc_value args[MAX_ARGS] = {{0}}, result;
  int codes[MAX_ARGS] = {0}, result_code;
  for (uint32_t i = 0; i < node->num_args; ++i) {
    struct mlfc_entry* entry = &graph->entries[node->args[i]];
    const struct mlfc_storage* storage = &graph->storages[entry->storage];
    entry->tensor.data = storage->is_external ? storage->data : workspace + storage->offset;
    args[i].handle = &entry->tensor;
    codes[i] = MLFC_TYPE_TENSOR;
  }
  return node->function(args, codes, (int32_t)node->num_args, &result, &result_code, NULL);
}

int32_t mlfc_graph_run(mlfc_graph* graph, void* const* inputs, void* const* outputs,
                       void* workspace) {
  int32_t status = 0;
  if (graph->workspace_size && !workspace) return -1;
  bind(graph, graph->inputs, inputs, graph->num_inputs);
  bind(graph, graph->outputs, outputs, graph->num_outputs);
  for (size_t i = 0; i < graph->num_nodes && !status; ++i) {
    if (graph->nodes[i].function) status = call(graph, &graph->nodes[i], workspace);
  }
  return status;
}

/* Reading, for a GPU's executor */

mlfc_graph_call mlfc_graph_node(const mlfc_graph* graph, size_t index) {
  const struct mlfc_node* node = &graph->nodes[index];
  mlfc_graph_call found = {node->callee.start, node->callee.length, node->num_args, {0}};
  for (uint32_t i = 0; i < node->num_args; ++i) {
    found.storages[i] = graph->entries[node->args[i]].storage;
  }
  return found;
}

size_t mlfc_graph_storage(const mlfc_graph* graph, size_t id, const void** data) {
  *data = graph->storages[id].data;
  return graph->storages[id].size;
}

size_t mlfc_graph_port(const mlfc_graph* graph, size_t index) {
  size_t inputs = graph->num_inputs;
  return graph->entries[index < inputs ? graph->inputs[index] : graph->outputs[index - inputs]]
      .storage;
}
