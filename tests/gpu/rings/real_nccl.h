/* Tests that need the real NCCL. */
#pragma once

#include "tests/support/job.h"

/* The prefix that holds the NCCL and CUDA packages that the build uses. */
const char *gpu_prefix(void);

/* The test's workers will be those of worker/ids.c, and find libraries in the test's folder,
 * where libnccl.so.2 is a link to the real one. */
void use_real_nccl(void);

#define REAL_NCCL_TEST(suite, name)        \
  static void suite##_##name##_body(void); \
  PROCESS_TEST(suite, name) {              \
    use_real_nccl();                       \
    suite##_##name##_body();               \
  }                                        \
  static void suite##_##name##_body(void)
