/* Status codes and errors. */
#ifndef RANKWIRE_ERROR_H
#define RANKWIRE_ERROR_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define RW_API extern "C" __attribute__((visibility("default")))
#else
#define RW_API __attribute__((visibility("default")))
#endif
#define RW_MUST_USE __attribute__((warn_unused_result))

/* 0 to 16 are gRPC's codes, and reach stock clients unchanged. */
typedef enum rw_status {
  RW_OK = 0,
  RW_CANCELLED = 1,
  RW_UNKNOWN = 2,
  RW_INVALID_ARGUMENT = 3,
  RW_DEADLINE_EXCEEDED = 4,
  RW_NOT_FOUND = 5,
  RW_ALREADY_EXISTS = 6,
  RW_PERMISSION_DENIED = 7,
  RW_RESOURCE_EXHAUSTED = 8,
  RW_FAILED_PRECONDITION = 9,
  RW_ABORTED = 10,
  RW_OUT_OF_RANGE = 11,
  RW_UNIMPLEMENTED = 12,
  RW_INTERNAL = 13,
  RW_UNAVAILABLE = 14,
  RW_DATA_LOSS = 15,
  RW_UNAUTHENTICATED = 16,
  /* A worker that the operation needs is gone. A handler's caller sees UNAVAILABLE. */
  RW_WORKER_LOST = 100,
} rw_status;

typedef int32_t rw_rank;
#define RW_NO_RANK ((rw_rank)(-1))

enum { RW_ERROR_RANKS = 32, RW_ERROR_SIZE = 1024 };

/* Filled by a function that fails, and left alone by one that succeeds. Every `rw_error *`
 * parameter may be NULL. */
typedef struct rw_error {
  rw_status code;
  /* The first RW_ERROR_RANKS of the ranks that were lost, or that a timeout waited for. */
  uint32_t rank_count;
  rw_rank ranks[RW_ERROR_RANKS];
  /* One line of UTF-8 without control characters: what happened, to whom, and what to do. */
  char message[RW_ERROR_SIZE];
} rw_error;

/* "OK", "NOT_FOUND" and so on. Never NULL. */
RW_API const char *rw_status_name(rw_status status);

#endif
