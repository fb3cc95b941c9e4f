/* The CUDA driver, through which Triton's kernels are loaded and launched. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "null_gpu.h"

enum { FUNCTION_MAX_THREADS = 0, FUNCTION_REGISTERS = 4 }; /* of CUfunction_attribute */

int cuInit(void) {
  int device;
  return cudaGetDevice(&device);
}

int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }

int cuDeviceGet(int *device, int index) {
  *device = index;
  return SUCCESS;
}

/* The driver numbers its attributes as the runtime does. */
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return SUCCESS;
}

RETURNS_NEW_HANDLE(cuCtxGetCurrent)
RETURNS_NEW_HANDLE(cuDevicePrimaryCtxRetain)
RETURNS_NEW_HANDLE(cuModuleLoad)
RETURNS_NEW_HANDLE(cuModuleLoadData)
RETURNS_NEW_HANDLE(cuModuleLoadDataEx)

/* A function's handle is its name. */
int cuModuleGetFunction(char **function, Handle module, const char *name) {
  *function = strdup(name);
  return SUCCESS;
}

int cuLaunchKernel(const char *function) { return launch(function); }
int cuLaunchKernelEx(const void *config, const char *function) { return launch(function); }

int cuFuncGetAttribute(int *value, int attribute) {
  *value = attribute == FUNCTION_MAX_THREADS ? 1024 : attribute == FUNCTION_REGISTERS ? 32 : 0;
  return SUCCESS;
}

/* Launchers ask only for a pointer's address on the device. */
int cuPointerGetAttribute(void **value, int attribute, void *pointer) {
  *value = pointer;
  return SUCCESS;
}

int cuGetErrorString(int error, const char **text) {
  *text = "null GPU error";
  return SUCCESS;
}

static int do_nothing(void) { return SUCCESS; }

/* Find one of the driver's functions by its name, as callers do that aren't linked with it. */
static int look_up(const char *name, void **function, int *status) {
  char second_version[200];
  snprintf(second_version, sizeof second_version, "%s_v2", name);
  *function = dlsym(RTLD_DEFAULT, name) ?: dlsym(RTLD_DEFAULT, second_version) ?: (void *)do_nothing;
  if (status) *status = SUCCESS;
  return SUCCESS;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
  return look_up(name, function, status);
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     uint64_t flags, int *status) {
  return look_up(name, function, status);
}
