/* Runs a plan of launches, on whichever driver. */
#include "mlfc_gpu.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int mlfc_gpu_fail(mlfc_gpu_model* model, const char* format, ...) {
  va_list args;
  va_start(args, format);
  vsnprintf(model->error, sizeof model->error, format, args);
  va_end(args);
  return -1;
}

const char* mlfc_gpu_error(const mlfc_gpu_model* model) { return model->error; }

/* The library is never closed: a driver's threads outlive its objects. */
int mlfc_gpu_bind(mlfc_gpu_model* model, const char* library, const char* names, void* table) {
  void* handle = dlopen(library, RTLD_NOW);
  if (!handle) return mlfc_gpu_fail(model, "cannot load the driver (%s); install it", dlerror());
  for (char* slot = table; *names; names += strlen(names) + 1, slot += sizeof(void*)) {
    void* entry = dlsym(handle, names);
    if (!entry) return mlfc_gpu_fail(model, "%s lacks %s; update the driver", library, names);
    memcpy(slot, &entry, sizeof entry);
  }
  return 0;
}

static void close_session(mlfc_gpu_model* model) {
  if (model->session) model->driver->close(model);
  model->session = NULL;
}

int mlfc_gpu_open(mlfc_gpu_model* model) {
  const mlfc_gpu_plan* plan = model->plan;
  int failed = model->driver->open(model);
  if (!failed && plan->constants_size) {
    failed = model->driver->write(model, 0, plan->constants, plan->constants_size);
  }
  if (failed) close_session(model);
  return failed;
}

void mlfc_gpu_release(mlfc_gpu_model* model) {
  close_session(model);
  if (model->graph_plan) model->plan = NULL;
  free(model->graph_plan);
  model->graph_plan = NULL;
}

/* What follows a check may rely on it, so the host waits for each verdict. */
static int32_t launch_all(mlfc_gpu_model* model) {
  const mlfc_gpu_driver* driver = model->driver;
  const mlfc_gpu_plan* plan = model->plan;
  size_t first = 0;
  for (size_t i = 0; i < plan->num_launches; ++i) {
    int32_t word = 0, status = model->kernels[plan->launches[i].kernel].status;
    if (!status && i + 1 < plan->num_launches) continue;
    if (status && !first && driver->write(model, plan->status, &word, sizeof word)) return -1;
    if (driver->launch(model, first, i + 1 - first)) return -1;
    if (status && driver->read(model, plan->status, &word, sizeof word)) return -1;
    if (word) return status;
    first = i + 1;
  }
  return 0;
}

int32_t mlfc_gpu_run(mlfc_gpu_model* model, void* const* inputs, void* const* outputs) {
  if (!model->plan) return mlfc_gpu_fail(model, "there is no graph; call mlfc_gpu_load_graph");
  if (!model->session && mlfc_gpu_open(model)) return -1;
  const mlfc_gpu_port* port = model->plan->ports;
  for (size_t i = 0; i < model->plan->num_inputs; ++i, ++port) {
    if (port->size && model->driver->write(model, port->offset, inputs[i], port->size)) return -1;
  }
  int32_t status = launch_all(model);
  for (size_t i = 0; i < model->plan->num_outputs && !status; ++i, ++port) {
    if (port->size) status = model->driver->read(model, port->offset, outputs[i], port->size);
  }
  return status;
}
