/* Machines that lack NCCL, the driver or a device. An empty file hides a library that this machine
 * may have. */
#include <fcntl.h>
#include <unistd.h>

#include "tests/gpu/rings/real_nccl.h"

static void hide(const char *library) {
  unlink(library);
  cr_assert_eq(close(creat(library, 0600)), 0);
}

static void provide(const char *library, const char *path) {
  unlink(library);
  cr_assert(access(path, R_OK) == 0 && symlink(path, library) == 0, "%s", path);
}

static test_process *lone_worker(const char *settings) { return job_start(1, settings).workers[0]; }

REAL_NCCL_TEST(missing, no_library_is_named_and_bytes_can_still_be_shared) {
  hide("libnccl.so.2");
  provide("libcuda.so.1", test_binary("tests/doubles/libcuda.so.1"));
  test_process *worker = lone_worker("");
  ASSERT_HAS(ask(worker, "ids 0 1"), "FAILED_PRECONDITION", "no NCCL library", "LD_LIBRARY_PATH");
  ASSERT_HAS(ask(worker, "try-comm"), "FAILED_PRECONDITION", "no NCCL library");
  ASSERT_ANSWER(ask(worker, "share 0 5a"), "OK 5a");
}

REAL_NCCL_TEST(missing, a_root_without_the_library_does_not_leave_the_others_waiting) {
  hide("libnccl.so.2");
  test_job job = job_start(2, LONG_TIMEOUT);
  job_tell_all(&job, "ids 0 1");
  ASSERT_HAS(process_read(job.workers[0]), "FAILED_PRECONDITION", "no NCCL library");
  ASSERT_HAS(process_read(job.workers[1]), "FAILED_PRECONDITION", "no NCCL library");
}

REAL_NCCL_TEST(missing, no_driver_is_named_and_ids_need_none) {
  hide("libcuda.so.1");
  test_process *worker = lone_worker("");
  ASSERT_HAS(ask(worker, "try-comm"), "FAILED_PRECONDITION", "no CUDA driver", "install");
  ASSERT_HAS(ask(worker, "default-device"), "FAILED_PRECONDITION", "no CUDA driver");
  ASSERT_HAS(ask(worker, "ids 0 1"), "OK 128:");
}

REAL_NCCL_TEST(missing, the_toolkits_stub_is_not_taken_for_a_driver) {
  provide("libcuda.so.1", text("%s/targets/x86_64-linux/lib/stubs/libcuda.so", gpu_prefix()));
  ASSERT_HAS(ask(lone_worker(""), "try-comm"), "FAILED_PRECONDITION", "no CUDA driver", "stub");
}

REAL_NCCL_TEST(missing, no_device_is_named_with_the_variable_that_may_hide_it) {
  provide("libcuda.so.1", test_binary("tests/doubles/libcuda.so.1"));
  test_process *worker = lone_worker("CUDA_DOUBLE_DEVICES=0");
  ASSERT_HAS(ask(worker, "try-comm"), "FAILED_PRECONDITION", "no CUDA device", "nvidia-smi");
  ASSERT_OK(ask(worker, "set CUDA_VISIBLE_DEVICES=9"));
  ASSERT_HAS(ask(worker, "default-device"), "no CUDA device", "CUDA_VISIBLE_DEVICES is \"9\"");
}
