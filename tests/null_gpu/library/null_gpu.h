/* What the stand-ins for NVIDIA's libraries share. ../README.md gives the overview.

   A stand-in declares only the leading arguments that it uses, which C's calling convention allows.
   A function that has no stand-in here returns success and does nothing (build.py). */
#pragma once

#include <stddef.h>

enum { SUCCESS = 0 };

typedef void *Handle;

/* Add a line to the log, if one is open. A line is a kind, a name and then key=value pairs. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Log a kernel's launch. */
int launch(const char *name);

/* Give `handle` a value that no other has. Nothing is behind it. */
int new_handle(Handle *handle);

#define RETURNS_NEW_HANDLE(function) \
  int function(Handle *handle) { return new_handle(handle); }

/* The part of the runtime on which the driver's stand-in is built. */
int cudaGetDeviceCount(int *count);
int cudaGetDevice(int *device);
int cudaDeviceGetAttribute(int *value, int attribute, int device);
int cudaDriverGetVersion(int *version);
