/* Encodes each span as it ends. Concatenated protobuf messages read as one, so the buffer is the
 * reply, and a trace takes no more memory when it is collected. */
#include "common/telemetry/trace.h"

#include <string.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/base/thread.h"
#include "proto/inspect.upb.h"

/* In bytes: of each string, of an arena that holds one span, and of the reply's other fields. */
enum { MAX_TEXT = 255, ARENA = 8192, SUMMARY = 64 };

static _Thread_local pid_t this_thread;

static void forget_thread(void) { this_thread = 0; }

RW_AT_FORK(RW_LOCK_TRACE, NULL, NULL, forget_thread)

pid_t rw_trace_thread(void) {
  this_thread = this_thread != 0 ? this_thread : rw_thread_id();
  return this_thread;
}

void rw_trace_init(rw_trace *trace) { rw_mutex_init(&trace->lock, RW_LOCK_TRACE); }

bool rw_trace_start(rw_trace *trace) {
  rw_lock(&trace->lock);
  trace->encoded = trace->encoded != NULL ? trace->encoded : malloc(RW_TRACE_BYTES);
  trace->size = trace->dropped = 0;
  trace->started = rw_now();
  bool started = trace->encoded != NULL;
  trace->recording = started;
  rw_unlock(&trace->lock);
  return started;
}

static void append(rw_trace *trace, const char *bytes, size_t size, size_t limit) {
  RW_ASSERT_HELD(&trace->lock);
  if (bytes == NULL || trace->size + size > limit) {
    trace->dropped++;
  } else if (trace->encoded != NULL) {
    memcpy(trace->encoded + trace->size, bytes, size);
    trace->size += size;
  }
}

static upb_StringView view_of(const char *text) {
  return (upb_StringView){text, text == NULL ? 0 : strnlen(text, MAX_TEXT)};
}

void rw_trace_add(rw_trace *trace, const rw_trace_span *span) {
  char memory[ARENA];
  upb_Arena *arena = upb_Arena_Init(memory, sizeof memory, &upb_alloc_global);
  rankwire_v1_TraceReply *reply = rankwire_v1_TraceReply_new(arena);
  rankwire_v1_Span *out = rankwire_v1_TraceReply_add_spans(reply, arena);
  rankwire_v1_Span_set_kind(out, (int32_t)span->kind);
  rankwire_v1_Span_set_start(out, span->start);
  rankwire_v1_Span_set_end(out, span->end);
  rankwire_v1_Span_set_thread(out, span->thread != 0 ? span->thread : rw_trace_thread());
  rankwire_v1_Span_set_name(out, view_of(span->name));
  rankwire_v1_Span_set_subject(out, view_of(span->subject));
  rankwire_v1_Span_set_worker(out, view_of(span->worker));
  rankwire_v1_Span_set_number(out, span->number);
  size_t size = 0;
  const char *bytes = rankwire_v1_TraceReply_serialize(reply, arena, &size);
  rw_lock(&trace->lock);
  append(trace, bytes, size, RW_TRACE_BYTES - SUMMARY);
  rw_unlock(&trace->lock);
  upb_Arena_Free(arena);
}

rw_buffer *rw_trace_stop(rw_trace *trace) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_TraceReply *reply = rankwire_v1_TraceReply_new(arena);
  rw_lock(&trace->lock);
  rankwire_v1_TraceReply_set_now(reply, rw_now());
  rankwire_v1_TraceReply_set_started(reply, trace->started);
  rankwire_v1_TraceReply_set_dropped(reply, trace->dropped);
  rankwire_v1_TraceReply_set_process(reply, getpid());
  size_t size = 0;
  const char *bytes = rankwire_v1_TraceReply_serialize(reply, arena, &size);
  append(trace, bytes, size, RW_TRACE_BYTES);
  char *encoded = trace->encoded;
  rw_bytes whole = {encoded, trace->size};
  trace->encoded = NULL;
  trace->recording = false;
  rw_unlock(&trace->lock);
  upb_Arena_Free(arena);
  return encoded == NULL ? NULL : rw_buffer_wrap(&whole, 1, free, encoded);
}
