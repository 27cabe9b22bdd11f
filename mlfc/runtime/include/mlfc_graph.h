/* Runs a module that has the graph executor, with no heap and no recursion. */
#ifndef MLFC_GRAPH_H_
#define MLFC_GRAPH_H_

#include "mlfc_packed.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Buffers lie at multiples of this in the workspace, so align that likewise. */
#define MLFC_GRAPH_ALIGNMENT 64
#define MLFC_GRAPH_MAX_ARGS 9

typedef struct {
  /* The model's inputs and outputs, in its order, and the memory that a run needs besides. */
  size_t num_inputs, num_outputs, workspace_size;
  /* The size of the tables that this graph needs. */
  size_t tables_size;

  /* The rest is private. */
  size_t num_nodes, num_entries;
  struct mlfc_node* nodes;
  struct mlfc_entry* entries;
  struct mlfc_storage* storages;
  uint32_t* inputs;
  uint32_t* outputs;
} mlfc_graph;

/* Reads <mod>.graph (NUL-terminated) and <mod>.params. Returns NULL, or what is wrong.
 *
 * `tables` receives the parsed graph. If it is too small, loading fails and sets
 * `graph->tables_size`, so a first call with no tables tells how much to give. The weights are
 * used in place. Both `params` and `tables` must be aligned to 8 bytes, and outlive the graph. */
const char* mlfc_graph_load(mlfc_graph* graph, const mlfc_module* module, const char* json,
                            const void* params, size_t params_size, void* tables,
                            size_t tables_size);

/* The shape and the dtype of an input or an output. */
const mlfc_tensor* mlfc_graph_input(const mlfc_graph* graph, size_t index);
const mlfc_tensor* mlfc_graph_output(const mlfc_graph* graph, size_t index);

/* The size of a tensor's data, in bytes. */
size_t mlfc_tensor_size(const mlfc_tensor* tensor);

/* Runs the model on the caller's buffers. Returns 0, or the status of the first kernel that fails.
 * Runs of one mlfc_graph must not overlap in time. */
int32_t mlfc_graph_run(mlfc_graph* graph, void* const* inputs, void* const* outputs,
                       void* workspace);

/* A GPU's executor loads a graph with no module, and reads it through the rest. */

typedef struct {
  const char* name; /* Of the function. It has no NUL. */
  size_t name_length;
  uint32_t num_args, storages[MLFC_GRAPH_MAX_ARGS];
} mlfc_graph_call;

/* An input or a parameter gives a call without arguments. */
mlfc_graph_call mlfc_graph_node(const mlfc_graph* graph, size_t index);

/* The size of a storage, and its data if it is a parameter's. Ids are below `num_nodes`. */
size_t mlfc_graph_storage(const mlfc_graph* graph, size_t id, const void** data);

/* The storage of an input, or past those of an output. */
size_t mlfc_graph_port(const mlfc_graph* graph, size_t index);

#ifdef __cplusplus
}
#endif

#endif /* MLFC_GRAPH_H_ */
