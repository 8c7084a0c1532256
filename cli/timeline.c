/* Moves spans onto the command's clock, and lays them out: a process for each worker, with a track
 * for its steps and one for each thread. Times are whole microseconds, which a reader's
 * floating-point numbers cannot move past each other. */
#include "cli/timeline.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/base/protobuf.h"

enum { MAX_DEPTH = 64 };

typedef struct process {
  rw_timeline *timeline;
  size_t id;
  const rw_clock_offset *offsets;
  const rankwire_v1_TraceReply *reply;
  size_t track;
  size_t depth;
  int64_t ends[MAX_DEPTH]; /* of the track's slices that are open */
} process;

static bool may_be_zero(const rw_clock_offset *offset) {
  return offset->low <= 0 && offset->high >= 0;
}

static double middle(const rw_clock_offset *offset) {
  return ((double)offset->low + (double)offset->high) / 2;
}

/* Clocks drift, so the offset moves from the first measure to the second. Where neither can tell
 * the worker's clock from ours, it most likely is ours, and is left exact. */
static int64_t microseconds(const process *self, rw_time time) {
  const rw_clock_offset *first = &self->offsets[0];
  const rw_clock_offset *last = &self->offsets[1];
  double at = (double)RW_MAX(time, rankwire_v1_TraceReply_started(self->reply));
  if (!may_be_zero(first) || !may_be_zero(last)) {
    double share = (at - (double)first->at) / RW_MAX((double)last->at - (double)first->at, 1.0);
    at -= middle(first) + (share * (middle(last) - middle(first)));
  }
  at = (at - (double)self->timeline->zero) / RW_MICROSECOND;
  return (int64_t)RW_MIN(RW_MAX(at, 0.0), 1e15);
}

static void print_escaped(FILE *file, const char *before, upb_StringView text) {
  char cleaned[RW_MAX_NAME + 1];
  rw_job_view_text(cleaned, text);
  (void)fputs(text.size == 0 ? "" : before, file);
  for (const char *at = cleaned; *at != '\0'; at++) {
    if (*at == '"' || *at == '\\') {
      (void)putc('\\', file);
    }
    (void)putc(*at, file);
  }
}

/* The caller adds the event's other fields, and its closing brace. */
static FILE *begin_event(const process *self, char phase) {
  (void)fprintf(self->timeline->file, ",\n{\"ph\":\"%c\",\"pid\":%zu,\"tid\":%zu,", phase, self->id,
                self->track);
  return self->timeline->file;
}

static void print_slice(const process *self, const rankwire_v1_Span *span, char phase,
                        int64_t time) {
  static const char *const kinds[] = {"step", "wait", "call", "handler"};
  unsigned kind = (unsigned)rankwire_v1_Span_kind(span);
  FILE *file = begin_event(self, phase);
  (void)fprintf(file, "\"ts\":%" PRId64 ",\"cat\":\"%s\",\"name\":\"", time,
                kind < RW_COUNT(kinds) ? kinds[kind] : "other");
  print_escaped(file, "", rankwire_v1_Span_name(span));
  if (kind == rankwire_v1_Span_WAIT) {
    print_escaped(file, " ", rankwire_v1_Span_subject(span));
  }
  (void)fputs("\",", file);
}

static void print_arguments(const process *self, const rankwire_v1_Span *span) {
  FILE *file = self->timeline->file;
  bool earlier = rankwire_v1_Span_start(span) < rankwire_v1_TraceReply_started(self->reply);
  (void)fprintf(file, "\"args\":{\"began\":\"%s", earlier ? "earlier" : "here");
  print_escaped(file, "\",\"worker\":\"", rankwire_v1_Span_worker(span));
  if (rankwire_v1_Span_kind(span) == rankwire_v1_Span_CALL) {
    print_escaped(file, "\",\"error\":\"", rankwire_v1_Span_subject(span));
  }
  uint64_t number = rankwire_v1_Span_number(span);
  (void)fprintf(file, number == 0 ? "\"}}" : "\",\"number\":%" PRIu64 "}}", number);
}

/* A span that would not nest on its track is async, as are calls: a coroutine's wait, for one. */
static void print_span(process *self, const rankwire_v1_Span *span) {
  FILE *file = self->timeline->file;
  int64_t start = microseconds(self, rankwire_v1_Span_start(span));
  int64_t end = RW_MAX(microseconds(self, rankwire_v1_Span_end(span)), start);
  while (self->depth > 0 && self->ends[self->depth - 1] <= start) {
    self->depth--;
  }
  bool nests = self->depth == 0 || (self->depth < MAX_DEPTH && end <= self->ends[self->depth - 1]);
  if (nests && rankwire_v1_Span_kind(span) != rankwire_v1_Span_CALL) {
    self->ends[self->depth++] = end;
    print_slice(self, span, 'X', start);
    (void)fprintf(file, "\"dur\":%" PRId64 ",", end - start);
    print_arguments(self, span);
    return;
  }
  size_t id = ++self->timeline->last_id;
  print_slice(self, span, 'b', start);
  (void)fprintf(file, "\"id2\":{\"local\":\"%#zx\"},", id);
  print_arguments(self, span);
  print_slice(self, span, 'e', end);
  (void)fprintf(file, "\"id2\":{\"local\":\"%#zx\"}}", id);
}

/* Any thread may report progress, so steps have a track of their own. Calls are on none. */
static int32_t thread_of(const rankwire_v1_Span *span) {
  int32_t kind = rankwire_v1_Span_kind(span);
  if (kind == rankwire_v1_Span_CALL) {
    return -1;
  }
  return kind == rankwire_v1_Span_STEP ? 0 : rankwire_v1_Span_thread(span);
}

/* Threads of different hosts may have one id, so tracks are numbered anew. */
static void begin_track(process *self, int32_t thread) {
  self->depth = 0;
  self->track = thread < 0 ? self->id : ++self->timeline->last_id;
  if (thread >= 0) {
    bool is_main = thread == rankwire_v1_TraceReply_process(self->reply);
    char name[32];
    (void)snprintf(name, sizeof name, thread == 0 ? "steps" : "thread %" PRId32, thread);
    (void)fprintf(begin_event(self, 'M'), "\"name\":\"thread_name\",\"args\":{\"name\":\"%s\"}}",
                  is_main ? "main thread" : name);
  }
}

static int order(int64_t a, int64_t b) { return (a > b) - (a < b); }

static int compare(const void *left, const void *right) {
  const rankwire_v1_Span *a = *(const rankwire_v1_Span *const *)left;
  const rankwire_v1_Span *b = *(const rankwire_v1_Span *const *)right;
  return (4 * order(thread_of(a), thread_of(b))) +
         (2 * order(rankwire_v1_Span_start(a), rankwire_v1_Span_start(b))) +
         order(rankwire_v1_Span_end(b), rankwire_v1_Span_end(a));
}

void rw_timeline_add(rw_timeline *timeline, size_t index, const rw_job_row *worker,
                     const rw_clock_offset offsets[2], rankwire_v1_TraceReply *reply) {
  process self = {timeline, index + 1, offsets, reply, .track = index + 1};
  FILE *file = begin_event(&self, 'M');
  (void)fputs("\"name\":\"process_name\",\"args\":{\"name\":\"", file);
  print_escaped(file, "", rw_view(worker->name));
  (void)fprintf(file, worker->rank == RW_NO_RANK ? "\"}}" : " (rank %d)\"}}", worker->rank);
  (void)fprintf(begin_event(&self, 'M'),
                "\"name\":\"process_sort_index\",\"args\":{\"sort_index\":%zu}}", index);
  size_t count = 0;
  rankwire_v1_Span **spans = rankwire_v1_TraceReply_mutable_spans(reply, &count);
  if (count > 0) {
    qsort((void *)spans, count, sizeof *spans, compare);
  }
  for (size_t i = 0; i < count; i++) {
    if (i == 0 || thread_of(spans[i]) != thread_of(spans[i - 1])) {
      begin_track(&self, thread_of(spans[i]));
    }
    print_span(&self, spans[i]);
  }
}

/* With a first event, so that each of the others follows a comma. */
void rw_timeline_begin(const rw_timeline *timeline) {
  (void)fputs("{\"traceEvents\":[\n{\"ph\":\"M\",\"name\":\"rankwire\",\"pid\":1,\"tid\":1}",
              timeline->file);
}

void rw_timeline_end(const rw_timeline *timeline) { (void)fputs("\n]}\n", timeline->file); }
