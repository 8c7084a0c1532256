/* Jobs whose workers (worker/comms.c) run on the test doubles. Ranks are given as digits. */
#pragma once

#include "tests/support/job.h"

typedef enum nccl_kind { WITH_REVOKE, WITHOUT_REVOKE } nccl_kind;

test_job comm_job(int size, nccl_kind kind, const char *settings);

void tell(const test_job *job, const char *ranks, const char *command);

/* The next answer of each rank must hold the pieces. */
#define EXPECT(job, ranks, ...)                                         \
  for (const char *each = (ranks); *each != '\0'; each++) {             \
    ASSERT_HAS(process_read((job)->workers[*each - '0']), __VA_ARGS__); \
  }
#define ALL_ANSWER(job, ranks, command, ...) \
  tell(job, ranks, command);                 \
  EXPECT(job, ranks, __VA_ARGS__)

/* Sets up a ring on device 0. `ranks` are in the ring's order. */
void set_up(const test_job *job, const char *ranks, const char *ring);
/* Each rank gives its own power of ten to an all-reduce. */
void assert_reduces(const test_job *job, const char *ranks, int ring);
/* Frees the communicator, after which NCCL must hold none. */
void free_last(const test_job *job, const char *ranks, int ring);
