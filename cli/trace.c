/* `rankwire trace`: has the workers record, measures their clocks, and collects their spans. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/inspection.h"
#include "cli/timeline.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/grpc/methods.h"

static const char help[] =
    "Usage: rankwire trace --out FILE [OPTION]...\n"
    "Records the steps, waits, calls and handlers of all workers, on one clock, as a JSON trace\n"
    "that Perfetto opens. Ctrl-C ends the recording early, and keeps it.\n"
    "\n"
    "  --out FILE             where to write it\n"
    "  --seconds S            for how long to record; 5\n" RW_LAUNCH_HELP RW_COORDINATOR_HELP
        RW_JOB_HELP;

enum { ROUND_TRIPS = 10, MAX_SECONDS = 3600 };

static const rw_time collect_timeout = 20 * RW_SECOND;

typedef struct traced_worker {
  bool recording;
  rw_clock_offset offsets[2];
} traced_worker;

typedef struct recording {
  rw_job_view view;
  rw_inspection inspection;
  uint64_t id;
  double seconds;
  size_t count;
  traced_worker *workers;
  rw_timeline timeline; /* its file's lock guards it, and the next two */
  size_t collected;
  size_t spans;
} recording;

/* Some round trips that read the worker's clock, and then a request to start or to collect. */
typedef struct visit {
  rw_blocking_call call;
  const recording *all;
  rw_job_row worker;
  bool collects;
  int replies;
  rw_time sent;
  rw_clock_offset offset;
} visit;

/* The worker read its clock between our request and its reply, so each trip bounds the offset. */
static void narrow_offset(visit *self) {
  rw_time received = rw_now();
  const rankwire_v1_TraceReply *reply =
      rankwire_v1_TraceReply_parse(self->call.reply.data, self->call.reply.size, self->call.arena);
  self->offset.at = reply == NULL ? 0 : RW_MAX(rankwire_v1_TraceReply_now(reply), 0);
  self->offset.low = RW_MAX(self->offset.low, self->offset.at - received);
  self->offset.high = RW_MIN(self->offset.high, self->offset.at - self->sent);
}

static rw_buffer *next_request(rw_blocking_call *call) {
  visit *self = RW_CONTAINER(call, visit, call);
  const recording *all = self->all;
  if (++self->replies > ROUND_TRIPS) {
    return NULL;
  }
  narrow_offset(self);
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_InspectRequest *request =
      rw_inspection_request(&all->inspection, &self->worker, arena);
  if (self->replies == ROUND_TRIPS) {
    /* Time enough to visit all the others twice. Past it, this command must have died. */
    double limit = all->seconds + 30 + (double)all->count;
    rankwire_v1_InspectRequest_set_trace_id(request, all->id);
    rankwire_v1_InspectRequest_set_collect(request, self->collects);
    rankwire_v1_InspectRequest_set_record_seconds(request, self->collects ? 0 : limit);
  }
  rw_buffer *encoded = rw_inspection_encode(request, arena);
  self->sent = rw_now();
  return encoded;
}

static rw_status write_spans(recording *all, size_t index, const visit *done, rw_error *error) {
  rankwire_v1_TraceReply *reply = rankwire_v1_TraceReply_new(done->call.arena);
  if (rw_message_try_decode(done->call.reply, reply, &rankwire__v1__TraceReply_msg_init,
                            done->call.arena) != RW_OK) {
    return rw_fail(error, RW_UNKNOWN, "its answer cannot be read");
  }
  size_t count = 0;
  rankwire_v1_TraceReply_spans(reply, &count);
  flockfile(all->timeline.file);
  rw_timeline_add(&all->timeline, index, &done->worker, all->workers[index].offsets, reply);
  all->collected++;
  all->spans += count;
  funlockfile(all->timeline.file);
  if (rankwire_v1_TraceReply_dropped(reply) > 0) {
    rw_say("\"%s\" dropped its last %" PRIu64 " spans, past its %d MiB: trace for less time",
           done->worker.name, rankwire_v1_TraceReply_dropped(reply), RW_TRACE_BYTES >> 20);
  }
  return RW_OK;
}

static void visit_worker(recording *all, size_t index, bool collects) {
  visit self = {.call = {rw_arena_create(), .next_request = next_request},
                .all = all,
                .worker = rw_job_view_row(&all->view, index),
                .collects = collects,
                .sent = rw_now(),
                .offset = {0, INT64_MIN, INT64_MAX}};
  rw_error error;
  rw_status status = rw_inspection_call(&all->inspection, &self.worker, RW_PATH_TRACE, &self.call,
                                        collects ? collect_timeout : RW_INSPECTION_TIMEOUT, &error);
  all->workers[index].offsets[collects] = self.offset;
  all->workers[index].recording = status == RW_OK;
  if (status == RW_OK && collects) {
    status = write_spans(all, index, &self, &error);
  }
  if (status != RW_OK && self.worker.name[0] == '\0') {
    rw_say("rank %zu is not in the trace: %s", index, error.message);
  } else if (status != RW_OK) {
    rw_say("\"%s\" is not in the trace: %s", self.worker.name, error.message);
  }
  upb_Arena_Free(self.call.arena);
}

static void start(void *all, size_t index) { visit_worker(all, index, false); }

static void collect(void *context, size_t index) {
  recording *all = context;
  if (all->workers[index].recording) {
    visit_worker(all, index, true);
  }
}

static void record(recording *all) {
  sigset_t interrupt;
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  all->timeline.zero = rw_now();
  rw_inspection_for_each(all->count, start, all);
  size_t started = 0;
  for (size_t i = 0; i < all->count; i++) {
    started += all->workers[i].recording;
  }
  if (started > 0) {
    pthread_sigmask(SIG_BLOCK, &interrupt, NULL);
    rw_say("recording %zu of %zu workers for %g s", started, all->count, all->seconds);
    rw_time span = rw_span(all->seconds);
    sigtimedwait(&interrupt, NULL, &(struct timespec){span / RW_SECOND, span % RW_SECOND});
    pthread_sigmask(SIG_UNBLOCK, &interrupt, NULL);
  }
  rw_timeline_begin(&all->timeline);
  rw_inspection_for_each(all->count, collect, all);
  rw_timeline_end(&all->timeline);
}

static rw_status trace(recording *all, const rw_options *options, const char *path,
                       rw_error *error) {
  RW_TRY(rw_job_view_open(&all->view, options, RW_ROLE_OBSERVER, error));
  RW_TRY(rw_inspection_open_view(&all->inspection, &all->view, error));
  all->count = all->view.worker_count + all->view.candidate_count;
  all->workers = calloc(all->count + 1, sizeof *all->workers);
  if (all->workers == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "no memory for %zu workers", all->count);
  }
  FILE *file = fopen(path, "we");
  if (file == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "cannot write %s: %s", path, strerror(errno));
  }
  all->timeline = (rw_timeline){file, .last_id = all->count};
  record(all);
  bool failed = ferror(file) != 0;
  if (fclose(file) != 0 || failed) {
    return rw_fail(error, RW_UNKNOWN, "cannot write all of %s: check the room on its disk", path);
  }
  if (all->collected == 0) {
    return rw_fail(error, RW_UNAVAILABLE, "no worker has given its trace");
  }
  rw_say("wrote %zu spans of %zu of %zu workers to %s: open it in Perfetto", all->spans,
         all->collected, all->count, path);
  return RW_OK;
}

static double parse_seconds(const char *text) {
  char *end = NULL;
  double seconds = strtod(text, &end);
  if (*end != '\0' || !(seconds > 0 && seconds <= MAX_SECONDS)) {
    rw_cli_usage("trace", "--seconds is \"%s\": give a number above 0, up to %d", text,
                 MAX_SECONDS);
  }
  return seconds;
}

int rw_cli_trace(int argc, char **argv) {
  enum { FLAG_SECONDS = RW_FLAG_OWN, FLAG_OUT };
  static const struct option table[] = {{"seconds", required_argument, NULL, FLAG_SECONDS},
                                        {"out", required_argument, NULL, FLAG_OUT},
                                        RW_LAUNCH_FLAG,
                                        RW_COORDINATOR_FLAG,
                                        RW_JOB_FLAGS};
  rw_options options = RW_OPTIONS_INIT;
  rw_flags flags = {"trace", help, table, .options = &options};
  recording all = {.id = rw_random_id(), .seconds = 5};
  const char *path = NULL;
  while (rw_flags_next(&flags, argc, argv)) {
    path = flags.flag == FLAG_OUT ? optarg : path;
    all.seconds = flags.flag == FLAG_SECONDS ? parse_seconds(optarg) : all.seconds;
  }
  if (path == NULL) {
    rw_cli_usage("trace", "--out is required");
  }
  all.view.launch = flags.launch;
  rw_error error;
  rw_status status = trace(&all, &options, path, &error);
  free(all.workers);
  rw_inspection_close(&all.inspection);
  rw_job_view_close(&all.view);
  return status == RW_OK ? EXIT_SUCCESS : rw_cli_failed(&error);
}
