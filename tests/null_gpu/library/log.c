/* The log of calls, which recording.py opens and reads. */
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>

#include "null_gpu.h"

static FILE *log_file;

/* Start a log at `path`, or with NULL end it. */
void null_gpu_log_to(const char *path) {
  FILE *before = log_file;
  log_file = path ? fopen(path, "w") : NULL;
  if (before) fclose(before);
}

void note(const char *format, ...) {
  if (!log_file) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(log_file, format, arguments);
  va_end(arguments);
}

int launch(const char *name) {
  note("kernel %s\n", name ? name : "unnamed");
  return SUCCESS;
}

int new_handle(Handle *handle) {
  static uintptr_t last = 4096;
  *handle = (Handle)__sync_add_and_fetch(&last, 64);
  return SUCCESS;
}
