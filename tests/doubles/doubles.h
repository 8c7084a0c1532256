/* Test doubles of libcuda.so.1 and libnccl.so.2, for machines with no GPU. They show that Rankwire
 * keeps the libraries' documented rules, not that the real libraries work.
 *
 * Put this package's output folder in LD_LIBRARY_PATH, after its subfolder no_revoke for an NCCL
 * without ncclCommRevoke. A broken rule aborts the process, saying which. Beyond the vendors'
 * functions, they export those below. */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

static inline void double_require(bool kept, const char *rule) {
  if (!kept) {
    (void)fprintf(stderr, "test double: a rule was broken: %s\n", rule);
    abort();
  }
}

/* CUDA_DOUBLE_DEVICES is the number of devices, 2 by default. The host cannot read or write device
 * memory, and a stream's work advances only while it is queried or synchronized. */

/* Queues work, which is tried until it returns true. It runs under the double's lock. */
void cuda_double_enqueue(CUstream stream, bool (*step)(void *work), void *work);
/* Where the bytes of this device memory really are, or NULL if it is not device memory. */
void *cuda_double_memory(CUdeviceptr pointer, size_t size);
/* The device of the thread's current context, or -1. */
int cuda_double_current_device(void);

/* Replaces the fault of this process, which starts as NCCL_DOUBLE_FAULT: "none", "init_hangs",
 * "init_fails", "launch_hangs", "async_error", "finalize_hangs" or "one_host". With the last,
 * ncclCommFinalize waits for every member's, as it does among the ranks of one host.
 *
 * A member's abort or revoke lets the others' operations finish with garbage, as real kernels can.
 * NCCL_DOUBLE_VERSION replaces the version code. */
void nccl_double_set_fault(const char *name);

/* How many communicators of this process have come to each point. */
typedef struct nccl_double_counts {
  int created;
  int revoked;
  int aborted;
  int destroyed;
} nccl_double_counts;

nccl_double_counts nccl_double_count(void);
