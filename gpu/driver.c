/* Loads the CUDA driver, and keeps each device's context and upload stream. */
#include "gpu/driver.h"

#include <dlfcn.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/mutex.h"

static rw_mutex lock = RW_MUTEX(RW_LOCK_CUDA_DRIVER);
static rw_driver loaded;
static CUcontext *contexts;      /* by ordinal; NULL until the driver is loaded */
static CUstream *upload_streams; /* likewise */

rw_status rw_driver_check(const rw_driver *driver, CUresult result, const char *doing,
                          rw_error *error) {
  if (result == CUDA_SUCCESS) {
    return RW_OK;
  }
  const char *text = NULL;
  driver->cuGetErrorString(result, &text);
  return rw_fail(error, result == CUDA_ERROR_OUT_OF_MEMORY ? RW_RESOURCE_EXHAUSTED : RW_INTERNAL,
                 "CUDA error %d %s: %s", (int)result, doing, text == NULL ? "unknown" : text);
}

static rw_status bind_functions(void *library, rw_driver *driver, rw_error *error) {
  const char *missing = NULL;
#define BIND(name) \
  missing = rw_library_bind(library, RW_QUOTE(name), (void *)&driver->name) ? missing : #name;
  RW_DRIVER_FUNCTIONS(BIND)
#undef BIND
  if (missing != NULL) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "the CUDA driver %s has no %s: upgrade it",
                   rw_library_path(library), missing);
  }
  return RW_OK;
}

static rw_status fail_no_device(rw_error *error) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible != NULL) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "there is no CUDA device, and CUDA_VISIBLE_DEVICES is \"%s\": check it against "
                   "nvidia-smi",
                   visible);
  }
  return rw_fail(error, RW_FAILED_PRECONDITION,
                 "there is no CUDA device: check nvidia-smi, and that the job or the container was "
                 "given a GPU");
}

static rw_status load(rw_driver *driver, rw_error *error) {
  RW_ASSERT_HELD(&lock);
  static const char remedy[] =
      "install NVIDIA's driver, or start the container with access to the GPUs";
  void *library = rw_library_open("libcuda.so.1", "cuInit");
  if (library == NULL) {
    const char *cause = dlerror();
    driver->absent = strstr(cause, "libcuda.so.1: cannot open shared object file") == cause;
    return rw_fail(error, RW_FAILED_PRECONDITION, "there is no CUDA driver (%s): %s", cause,
                   remedy);
  }
  RW_TRY(bind_functions(library, driver, error));
  CUresult result = driver->cuInit(0);
  result = result == CUDA_SUCCESS ? driver->cuDeviceGetCount(&driver->devices) : result;
  driver->absent = result == CUDA_ERROR_STUB_LIBRARY || result == CUDA_ERROR_NO_DEVICE ||
                   (result == CUDA_SUCCESS && driver->devices == 0);
  if (result == CUDA_ERROR_STUB_LIBRARY) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "there is no CUDA driver (%s is the toolkit's stub): %s",
                   rw_library_path(library), remedy);
  }
  if (driver->absent) {
    return fail_no_device(error);
  }
  rw_error cause;
  if (rw_driver_check(driver, result, "starting the driver", &cause) != RW_OK) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "%s; check nvidia-smi", cause.message);
  }
  return rw_driver_check(driver, driver->cuDriverGetVersion(&driver->version),
                         "reading the driver's version", error);
}

rw_status rw_driver_load(const rw_driver **driver, rw_error *error) {
  rw_lock(&lock);
  rw_status status = contexts != NULL ? RW_OK : load(&loaded, error);
  if (status == RW_OK && contexts == NULL) {
    contexts = (CUcontext *)gpr_zalloc((size_t)loaded.devices * sizeof(CUcontext));
    upload_streams = (CUstream *)gpr_zalloc((size_t)loaded.devices * sizeof(CUstream));
  }
  rw_unlock(&lock);
  *driver = &loaded;
  return status;
}

rw_status rw_device_open(int ordinal, rw_device *device, rw_error *error) {
  const rw_driver *driver = NULL;
  RW_TRY(rw_driver_load(&driver, error));
  if (ordinal < 0 || ordinal >= driver->devices) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "there is no CUDA device %d: use 0 to %d, or check CUDA_VISIBLE_DEVICES",
                   ordinal, driver->devices - 1);
  }
  rw_lock(&lock);
  CUresult result = CUDA_SUCCESS;
  if (contexts[ordinal] == NULL) {
    CUdevice found = 0;
    CUcontext context = NULL;
    result = driver->cuDeviceGet(&found, ordinal);
    result = result == CUDA_SUCCESS ? driver->cuDevicePrimaryCtxRetain(&context, found) : result;
    contexts[ordinal] = result == CUDA_SUCCESS ? context : NULL;
  }
  *device = (rw_device){driver, ordinal, contexts[ordinal]};
  rw_unlock(&lock);
  return rw_driver_check(driver, result, "opening the device", error);
}

rw_status rw_device_enter(const rw_device *device, rw_error *error) {
  return rw_driver_check(device->driver, device->driver->cuCtxPushCurrent(device->context),
                         "selecting the device", error);
}

void rw_device_leave(const rw_device *device) {
  CUcontext left = NULL;
  device->driver->cuCtxPopCurrent(&left);
}

rw_status rw_device_upload_stream(int ordinal, CUstream *stream, rw_error *error) {
  rw_device device = {.driver = &loaded};
  RW_TRY(rw_device_open(ordinal, &device, error));
  RW_TRY(rw_device_enter(&device, error));
  rw_lock(&lock);
  *stream = upload_streams[ordinal];
  CUresult result = *stream != NULL ? CUDA_SUCCESS
                                    : device.driver->cuStreamCreate(stream, CU_STREAM_NON_BLOCKING);
  upload_streams[ordinal] = result == CUDA_SUCCESS ? *stream : NULL;
  rw_unlock(&lock);
  rw_device_leave(&device);
  return rw_driver_check(device.driver, result, "making a stream", error);
}
