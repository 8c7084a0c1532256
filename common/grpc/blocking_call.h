/* A brief call on a connection of its own, for a thread that may block. */
#pragma once

#include "common/grpc/stream.h"

typedef struct rw_blocking_call rw_blocking_call;
struct rw_blocking_call {
  upb_Arena *arena; /* for the replies */
  /* NULL for a unary call. Otherwise it runs on the polling thread after each reply, and returns
   * the next request, which is taken over, or NULL after the last. */
  rw_buffer *(*next_request)(rw_blocking_call *call);

  upb_StringView reply; /* the last */
  bool answered;
  bool no_memory; /* for a reply */
  rw_status code; /* RW_CANCELLED if it timed out */
  char details[RW_ERROR_SIZE];
};

/* Takes over `request`, and fills in the second group of fields, which must be 0. */
void rw_blocking_call_run(rw_blocking_call *call, const rw_runtime *runtime, const rw_dial *dial,
                          rw_buffer *request, rw_time deadline);
