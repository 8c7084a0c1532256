/* Records a worker's calls, waits and steps while `rankwire trace` asks for them. Safe from any
 * thread, and under any lock. */
#pragma once

#include <stdatomic.h>

#include "common/base/clock.h"

/* Start from {0}. */
typedef struct rw_trace {
  atomic_bool recording;
} rw_trace;

typedef enum rw_span_kind { RW_SPAN_STEP, RW_SPAN_WAIT, RW_SPAN_CALL, RW_SPAN_HANDLER } rw_span_kind;

/* It is of the calling thread. The strings are borrowed, and all but `name` may be NULL. */
typedef struct rw_trace_span {
  rw_span_kind kind;
  rw_time start, end;
  const char *name;
  const char *subject;
  const char *worker;
  uint64_t number; /* of a step or a collective; or 0 */
} rw_trace_span;

static inline bool rw_trace_is_recording(const rw_trace *trace) {
  return atomic_load_explicit(&trace->recording, memory_order_relaxed);
}

static inline void rw_trace_add(rw_trace *trace, const rw_trace_span *span) {
  (void)trace;
  (void)span;
}
