/* The bound on a trace's memory. */
#include "common/telemetry/trace.h"

#include <criterion/criterion.h>
#include <string.h>

#include "common/base/protobuf.h"
#include "proto/inspect.upb.h"

Test(trace, a_full_trace_keeps_its_first_spans_and_counts_the_rest) {
  enum { SPANS = 25000 };
  char text[1000] = "";
  memset(text, 0xff, sizeof text - 1);
  rw_trace trace = {0};
  rw_trace_init(&trace);
  cr_assert(rw_trace_start(&trace));
  for (uint64_t i = 1; i <= SPANS; i++) {
    rw_trace_add(&trace, &(rw_trace_span){RW_SPAN_WAIT, 1, 2, text, text, text, .number = i});
  }
  rw_buffer *encoded = rw_trace_stop(&trace);
  cr_assert_leq(rw_buffer_size(encoded), RW_TRACE_BYTES);
  rw_bytes bytes = rw_buffer_segment(encoded, 0);
  upb_Arena *arena = rw_arena_create();
  const rankwire_v1_TraceReply *reply = rankwire_v1_TraceReply_parse(bytes.data, bytes.size, arena);
  size_t kept = 0;
  const rankwire_v1_Span *const *spans = rankwire_v1_TraceReply_spans(reply, &kept);
  cr_assert_lt(kept, SPANS);
  cr_assert_eq(rankwire_v1_Span_number(spans[kept - 1]), kept);
  cr_assert_eq(rankwire_v1_TraceReply_dropped(reply), SPANS - kept);
  upb_Arena_Free(arena);
  rw_buffer_unref(encoded);

  /* A thread that saw it recording may add a span after the stop. */
  rw_trace_add(&trace, &(rw_trace_span){.name = "late"});
  cr_assert_null(rw_trace_stop(&trace));
}
