/* Records a worker's calls, waits and steps while `rankwire trace` asks for them. Safe from any
 * thread, and under any lock. */
#pragma once

#include <rankwire/buffer.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "common/base/mutex.h"

enum { RW_TRACE_BYTES = 16 << 20 };

typedef struct rw_trace {
  atomic_bool recording;
  rw_mutex lock;
  char *encoded; /* a rankwire.v1.TraceReply; NULL unless it is recording */
  size_t size;
  rw_time started;
  uint64_t dropped;
} rw_trace;

/* As rankwire.v1.Span.Kind. */
typedef enum rw_span_kind {
  RW_SPAN_STEP,
  RW_SPAN_WAIT,
  RW_SPAN_CALL,
  RW_SPAN_HANDLER
} rw_span_kind;

/* As rankwire.v1.Span. The strings are borrowed, and may be NULL. */
typedef struct rw_trace_span {
  rw_span_kind kind;
  rw_time start, end;
  const char *name;
  const char *subject;
  const char *worker;
  uint64_t number;
  pid_t thread; /* 0 for the caller */
} rw_trace_span;

/* It needs no destruction, once it is stopped. */
void rw_trace_init(rw_trace *trace);

/* Discards what it had. False if there is no memory. */
RW_MUST_USE bool rw_trace_start(rw_trace *trace);
/* Returns the encoded rankwire.v1.TraceReply, or NULL if it was not recording. */
RW_MUST_USE rw_buffer *rw_trace_stop(rw_trace *trace);

static inline bool rw_trace_is_recording(const rw_trace *trace) {
  return atomic_load_explicit(&trace->recording, memory_order_relaxed);
}

/* The start of a span that is needed for nothing else: now, or 0 unless it is recording. */
static inline rw_time rw_trace_now(const rw_trace *trace) {
  return rw_trace_is_recording(trace) ? rw_now() : 0;
}

void rw_trace_add(rw_trace *trace, const rw_trace_span *span);

/* The kernel's id of the calling thread. */
pid_t rw_trace_thread(void);
