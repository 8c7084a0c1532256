/* The CUDA driver. Unlike the runtime it is one library for every version of the toolkit. */
#pragma once

#include <cuda.h>

#include "gpu/dynamic_loader.h"

#define RW_DRIVER_FUNCTIONS(EACH) \
  EACH(cuInit)                    \
  EACH(cuDriverGetVersion)        \
  EACH(cuGetErrorString)          \
  EACH(cuDeviceGetCount)          \
  EACH(cuDeviceGet)               \
  EACH(cuDeviceGetName)           \
  EACH(cuDeviceTotalMem)          \
  EACH(cuDevicePrimaryCtxRetain)  \
  EACH(cuCtxPushCurrent)          \
  EACH(cuCtxPopCurrent)           \
  EACH(cuPointerGetAttributes)    \
  EACH(cuMemHostAlloc)            \
  EACH(cuMemcpyDtoHAsync)         \
  EACH(cuMemcpyHtoDAsync)         \
  EACH(cuStreamCreate)            \
  EACH(cuStreamQuery)             \
  EACH(cuStreamSynchronize)

typedef struct rw_driver {
  RW_DRIVER_FUNCTIONS(RW_FUNCTION_POINTER)
  int version; /* 12040 for CUDA 12.4 */
  int devices; /* at least one */
  bool absent; /* after a failed load: there is no driver or no device, and nothing is broken */
} rw_driver;

/* Loads and initializes it, once. The error says whether the driver or a device is missing. */
RW_MUST_USE rw_status rw_driver_load(const rw_driver **driver, rw_error *error);

/* RW_OK for CUDA_SUCCESS; or else an error that names `doing`. */
RW_MUST_USE rw_status rw_driver_check(const rw_driver *driver, CUresult result, const char *doing,
                                      rw_error *error);

typedef struct rw_device {
  const rw_driver *driver;
  int ordinal;
  CUcontext context; /* the primary one, kept for the life of the process */
} rw_device;

RW_MUST_USE rw_status rw_device_open(int ordinal, rw_device *device, rw_error *error);

/* Makes the device the thread's current one, until rw_device_leave. */
RW_MUST_USE rw_status rw_device_enter(const rw_device *device, rw_error *error);
void rw_device_leave(const rw_device *device);

/* The device's stream for uploads, which waits for no other stream, not even the default one. It is
 * kept for the life of the process. */
RW_MUST_USE rw_status rw_device_upload_stream(int ordinal, CUstream *stream, rw_error *error);
