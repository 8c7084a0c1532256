/* Checks the CUDA driver, its devices and NCCL. Calls need none, so their absence is no problem. */
#include "cli/doctor/report.h"
#include "common/base/memory.h"
#include "gpu/driver.h"
#include "gpu/nccl_library.h"

static void check_device(rw_report *report, const rw_driver *driver, int ordinal) {
  CUdevice device = 0;
  char name[256] = "";
  size_t bytes = 0;
  CUresult result = driver->cuDeviceGet(&device, ordinal);
  result = result == CUDA_SUCCESS ? driver->cuDeviceGetName(name, sizeof name - 1, device) : result;
  result = result == CUDA_SUCCESS ? driver->cuDeviceTotalMem(&bytes, device) : result;
  rw_error error;
  if (rw_driver_check(driver, result, "reading its properties", &error) != RW_OK) {
    rw_report_add(report, RW_PROBLEM, "GPU %d: %s; check nvidia-smi", ordinal, error.message);
  } else {
    rw_report_add(report, RW_FINE, "GPU %d: %s, %.1f GiB", ordinal, name,
                  (double)bytes / (double)RW_GIB);
  }
}

void rw_check_cuda(rw_report *report) {
  const rw_driver *driver = NULL;
  rw_error error;
  if (rw_driver_load(&driver, &error) != RW_OK) {
    if (driver->absent) {
      rw_report_add(report, RW_INFO, "calls need no GPU, but for NCCL rings %s", error.message);
    } else {
      rw_report_add(report, RW_PROBLEM, "%s", error.message);
    }
    return;
  }
  report->has_gpu = true;
  rw_report_add(report, RW_FINE, "the driver is for CUDA %d.%d", driver->version / 1000,
                driver->version % 1000 / 10);
  for (int ordinal = 0; ordinal < driver->devices; ordinal++) {
    check_device(report, driver, ordinal);
  }
  if (report->placed && report->placement.gpu >= driver->devices) {
    rw_report_add(
        report, RW_WARNING,
        "local rank %d has no GPU of its number: name a device for each communicator, start "
        "fewer workers on this host, or check CUDA_VISIBLE_DEVICES",
        report->placement.gpu);
  }
}

void rw_check_nccl(rw_report *report) {
  const rw_nccl *nccl = NULL;
  rw_error error;
  if (rw_nccl_load(&nccl, &error) != RW_OK || rw_nccl_check_version(nccl, &error) != RW_OK) {
    rw_report_add(report, report->has_gpu ? RW_PROBLEM : RW_INFO, "%s", error.message);
    return;
  }
  bool revokes = nccl->ncclCommRevoke != NULL;
  rw_report_add(report, RW_FINE, "%d.%d.%d in %s, %s ncclCommRevoke", nccl->version / 10000,
                nccl->version / 100 % 100, nccl->version % 100, nccl->path,
                revokes ? "with" : "without");
  if (!revokes) {
    rw_report_add(report, RW_INFO,
                  "a lost rank makes Rankwire abort the communicator, which frees its handle: NCCL "
                  "2.28 or later can revoke it instead");
  }
}
