/* The CUDA runtime: devices, memory, streams, events and the launches of PyTorch's own kernels. */
#include <driver_types.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "null_gpu.h"

/* Devices */

static __thread int current_device;

static long setting(const char *name, long otherwise) {
  const char *value = getenv(name);
  return value ? atol(value) : otherwise;
}

static size_t memory_bytes(void) { return (size_t)setting("NULL_GPU_MIB", 81559) << 20; }

/* Like the real driver, it is unusable in a process that was forked after its first use. */
static int initialize(void) {
  static pid_t first_user;
  if (!first_user) first_user = getpid();
  return first_user == getpid() ? SUCCESS : cudaErrorInitializationError;
}

int cudaGetDeviceCount(int *count) {
  int error = initialize();
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = error || (visible && !*visible) ? 0 : setting("NULL_GPUS", 1);
  return error ? error : *count ? SUCCESS : cudaErrorNoDevice;
}

int cudaSetDevice(int device) {
  current_device = device;
  return initialize();
}

int cudaGetDevice(int *device) {
  *device = current_device;
  return initialize();
}

static int attribute_of_an_h100(int attribute) {
  int capability = setting("NULL_GPU_CAPABILITY", 90);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return capability / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability % 10;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrClockRate: return 1980000;       /* kHz */
    case cudaDevAttrMemoryClockRate: return 2619000; /* kHz */
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute_of_an_h100(attribute);
  return SUCCESS;
}

#define OF_AN_H100(name) attribute_of_an_h100(cudaDevAttr##name)

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "NVIDIA H100 80GB HBM3",
      .uuid.bytes = {1 + device},
      .totalGlobalMem = memory_bytes(),
      .unifiedAddressing = 1,
      .major = OF_AN_H100(ComputeCapabilityMajor),
      .minor = OF_AN_H100(ComputeCapabilityMinor),
      .multiProcessorCount = OF_AN_H100(MultiProcessorCount),
      .warpSize = OF_AN_H100(WarpSize),
      .maxThreadsPerBlock = OF_AN_H100(MaxThreadsPerBlock),
      .maxThreadsDim = {OF_AN_H100(MaxBlockDimX), OF_AN_H100(MaxBlockDimY), OF_AN_H100(MaxBlockDimZ)},
      .maxGridSize = {OF_AN_H100(MaxGridDimX), OF_AN_H100(MaxGridDimY), OF_AN_H100(MaxGridDimZ)},
      .maxThreadsPerMultiProcessor = OF_AN_H100(MaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = OF_AN_H100(MaxBlocksPerMultiprocessor),
      .regsPerBlock = OF_AN_H100(MaxRegistersPerBlock),
      .regsPerMultiprocessor = OF_AN_H100(MaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = OF_AN_H100(MaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = OF_AN_H100(MaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = OF_AN_H100(MaxSharedMemoryPerMultiprocessor),
      .l2CacheSize = OF_AN_H100(L2CacheSize),
      .memoryBusWidth = OF_AN_H100(GlobalMemoryBusWidth),
  };
  return SUCCESS;
}

/* Its name in CUDA 12. */
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}

int cudaDriverGetVersion(int *version) {
  *version = BUILT_FOR_CUDA;
  return SUCCESS;
}

int cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

const char *cudaGetErrorString(int error) {
  return error == cudaErrorInitializationError ? "initialization error" : "null GPU error";
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

/* Memory. No kernel touches it, so it takes address space alone. Its size is on a page before it. */

enum { PAGE = 4096, LARGEST_READ = 1 << 20 };

int cudaMalloc(void **pointer, size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *pages = mmap(NULL, PAGE + bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (pages == MAP_FAILED) return cudaErrorMemoryAllocation;
  *(size_t *)pages = PAGE + bytes;
  *pointer = pages + PAGE;
  return SUCCESS;
}

int cudaFree(char *pointer) {
  if (pointer) munmap(pointer - PAGE, *(size_t *)(pointer - PAGE));
  return SUCCESS;
}

int cudaHostAlloc(void **pointer, size_t bytes) { return cudaMalloc(pointer, bytes); }

int cudaFreeHost(char *pointer) { return cudaFree(pointer); }

int cudaMemGetInfo(size_t *available, size_t *total) {
  *available = *total = memory_bytes();
  return SUCCESS;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes) {
  *attributes = (struct cudaPointerAttributes){0};
  return SUCCESS;
}

/* The host reads zeros. A large read, such as a checkpoint's, leaves its target untouched. */
int cudaMemcpyAsync(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind) {
  int to_host = kind == cudaMemcpyDeviceToHost, from_host = kind == cudaMemcpyHostToDevice;
  if (to_host && bytes <= LARGEST_READ) memset(target, 0, bytes);
  note("copy %s bytes=%zu\n", to_host ? "to_host" : from_host ? "to_device" : "on_device", bytes);
  return SUCCESS;
}

int cudaMemcpy(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind) {
  cudaMemcpyAsync(target, source, bytes, kind);
  note("sync copy\n");
  return SUCCESS;
}

int cudaMemsetAsync(void) { return launch("memset"); }

/* Streams and events */

RETURNS_NEW_HANDLE(cudaStreamCreateWithPriority)
RETURNS_NEW_HANDLE(cudaStreamCreateWithFlags)

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return SUCCESS;
}

int cudaStreamIsCapturing(Handle stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return SUCCESS;
}

int cudaStreamGetCaptureInfo(Handle stream, enum cudaStreamCaptureStatus *status) {
  return cudaStreamIsCapturing(stream, status);
}

static int wait_for(const char *what) {
  note("sync %s\n", what);
  return SUCCESS;
}

int cudaStreamSynchronize(void) { return wait_for("stream"); }
int cudaDeviceSynchronize(void) { return wait_for("device"); }
int cudaEventSynchronize(void) { return wait_for("event"); }

/* An event's handle is odd if it takes the time. */
int cudaEventCreateWithFlags(uintptr_t *event, unsigned flags) {
  new_handle((Handle *)event);
  *event |= !(flags & cudaEventDisableTiming);
  return SUCCESS;
}

int cudaEventCreate(uintptr_t *event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

int cudaEventRecord(uintptr_t event) {
  note("event %s\n", event & 1 ? "timing" : "ordering");
  return SUCCESS;
}

int cudaEventRecordWithFlags(uintptr_t event) { return cudaEventRecord(event); }

/* Long enough that the autotuner is content with a few repetitions. */
int cudaEventElapsedTime(float *milliseconds) {
  *milliseconds = 5;
  return SUCCESS;
}

/* Kernels. A library registers each one's name under the address of its stub on the host. */

enum { SLOTS = 1 << 18 };
static struct Kernel { const void *stub; const char *name; } kernels[SLOTS];

static struct Kernel *kernel_of(const void *stub) {
  size_t slot = ((uintptr_t)stub >> 4) * 2654435761u % SLOTS;
  while (kernels[slot].stub && kernels[slot].stub != stub) slot = (slot + 1) % SLOTS;
  return &kernels[slot];
}

Handle __cudaRegisterFatBinary(void) { return calloc(1, 64); }

void __cudaRegisterFunction(Handle binary, const void *stub, char *code, const char *name) {
  *kernel_of(stub) = (struct Kernel){stub, name};
}

int __cudaGetKernel(const void **kernel, const void *stub) {
  *kernel = stub;
  return SUCCESS;
}

int cudaLaunchKernel(const void *stub) { return launch(kernel_of(stub)->name); }
int __cudaLaunchKernel(const void *stub) { return cudaLaunchKernel(stub); }
int cudaLaunchKernelExC(const void *config, const void *stub) { return cudaLaunchKernel(stub); }

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  *attributes = (struct cudaFuncAttributes){
      .ptxVersion = 90, .binaryVersion = 90, .maxThreadsPerBlock = 1024, .numRegs = 32};
  return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) {
  *blocks = 2;
  return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks);
}
