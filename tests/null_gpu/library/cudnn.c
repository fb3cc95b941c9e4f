/* cuDNN's graph API, which PyTorch uses for attention. It offers one engine for any graph. */
#include <stdint.h>
#include <string.h>

#include "null_gpu.h"

/* From cudnn_graph.h, whose prototypes would clash with the shorter ones here. */
enum { EXECUTION_PLAN_DESCRIPTOR = 5, ENGINE_HEURISTIC_RESULTS = 202 };
enum { TYPE_BOOLEAN = 2, TYPE_INT64 = 3, TYPE_DESCRIPTOR = 15, TYPE_CHAR = 24 };

RETURNS_NEW_HANDLE(cudnnCreate)

int cudnnBackendCreateDescriptor(int type, Handle *descriptor) {
  if (type == EXECUTION_PLAN_DESCRIPTOR) note("plan cudnn\n");
  return new_handle(descriptor);
}

/* A number is zero and a list is empty, but for the list of engines. */
int cudnnBackendGetAttribute(Handle descriptor, int name, int type, int64_t wanted, int64_t *found,
                             void *value) {
  if (found) *found = name == ENGINE_HEURISTIC_RESULTS || type == TYPE_INT64 || type == TYPE_DESCRIPTOR;
  if (!value || wanted != 1) return SUCCESS;
  if (type == TYPE_DESCRIPTOR) return *(Handle *)value ? SUCCESS : new_handle(value);
  memset(value, 0, type == TYPE_INT64 ? 8 : type == TYPE_BOOLEAN || type == TYPE_CHAR ? 1 : 4);
  return SUCCESS;
}

int cudnnBackendExecute(void) { return launch("cudnn_attention"); }
