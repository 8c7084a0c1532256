#include "coordinator/client/status.h"

#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/text.h"
#include "common/grpc/methods.h"
#include "common/grpc/slices.h"
#include "common/grpc/stream.h"

/* What each of several coordinators gets to answer, and all for one to take over. */
static const rw_time turn_time = 3 * RW_SECOND;
static const rw_time takeover_time = 5 * RW_SECOND;

typedef struct exchange {
  rw_mutex lock;
  pthread_cond_t done;
  upb_Arena *arena;
  upb_StringView reply;
  bool answered;
  bool no_memory; /* for the answer */
  bool closed;
  rw_status code;
  char details[RW_ERROR_SIZE];
} exchange;

static bool on_received(void *context, const grpc_byte_buffer *message) {
  exchange *asked = context;
  if (message != NULL && !asked->answered) {
    asked->answered = true;
    asked->no_memory = !rw_slices_try_flatten(message, asked->arena, &asked->reply);
  }
  return true;
}

static void on_closed(void *context, rw_status code, const char *details) {
  exchange *asked = context;
  rw_lock(&asked->lock);
  asked->closed = true;
  asked->code = code;
  rw_text_copy(asked->details, sizeof asked->details, details);
  pthread_cond_signal(&asked->done);
  rw_unlock(&asked->lock);
}

static rw_buffer *encode_request(const rw_inquiry *about) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_StatusRequest *request = rankwire_v1_StatusRequest_new(arena);
  /* Only a job that the user named: a certificate for many jobs may read whichever is there. */
  rankwire_v1_StatusRequest_set_job(request, rw_view(about->runtime->settings.job));
  rankwire_v1_StatusRequest_set_tenant(request, rw_view(about->tenant ? about->tenant : ""));
  rankwire_v1_StatusRequest_set_launch(request, rw_view(about->launch ? about->launch : ""));
  return rw_message_encode(request, &rankwire__v1__StatusRequest_msg_init, arena);
}

static rw_status ask_one(const rw_inquiry *about, const rw_endpoint *coordinator, const char *path,
                         upb_Arena *arena, upb_StringView *reply, rw_error *error) {
  rw_runtime *runtime = about->runtime;
  static const rw_stream_events events = {.received = on_received, .closed = on_closed};
  rw_address address;
  RW_TRY(rw_endpoint_resolve(coordinator, &address, error));
  exchange asked = {RW_MUTEX(RW_LOCK_STATUS_QUERY), PTHREAD_COND_INITIALIZER, .arena = arena};
  rw_dial dial = {.address = &address, RW_EXPECT_COORDINATOR, path, .brief = true};
  rw_stream *stream = rw_stream_dial(runtime, &dial);
  rw_stream_start(stream, &events, &asked);
  rw_buffer *request = encode_request(about);
  rw_stream_send(stream, request);
  rw_buffer_unref(request);
  rw_stream_finish(stream, NULL);

  rw_time deadline = rw_after(RW_MIN(runtime->settings.connect_timeout,
                                     about->coordinators->count > 1 ? turn_time : RW_NEVER));
  rw_lock(&asked.lock);
  while (!asked.closed) {
    if (!rw_pool_wait(runtime->pool, &asked.done, &asked.lock, deadline)) {
      rw_stream_cancel(stream);
      deadline = RW_NEVER;
    }
  }
  rw_unlock(&asked.lock);
  rw_stream_release(stream);

  rw_address_text where = rw_endpoint_format(coordinator);
  rw_error failure;
  if (asked.no_memory) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "no memory for the answer of the coordinator at %s", where.text);
  }
  if (asked.code == RW_OK && asked.answered) {
    *reply = asked.reply;
    return RW_OK;
  }
  if (asked.code == RW_NOT_FOUND || strstr(asked.details, RW_STANDING_BY) == asked.details) {
    return rw_fail(error, asked.code, "the coordinator at %s answers, but %s", where.text,
                   asked.details);
  }
  if (rw_stream_was_refused(asked.code) || asked.code == RW_RESOURCE_EXHAUSTED) {
    return rw_fail(error, asked.code, "the coordinator at %s refused us: %s", where.text,
                   asked.details);
  }
  if (rw_credentials_explain(runtime->credentials, where.text, asked.details, &failure) ||
      rw_credentials_probe(runtime->credentials, where.text, asked.details, &failure)) {
    return rw_fail_with(error, &failure);
  }
  return rw_fail(
      error, RW_UNAVAILABLE,
      "no coordinator answers at %s (%s): check that the job is running, and its address",
      where.text,
      asked.code == RW_CANCELLED ? "timed out" : rw_stream_failure_cause(asked.details));
}

static rw_status ask(const rw_inquiry *about, const char *path, upb_Arena *arena,
                     upb_StringView *reply, rw_error *error) {
  const rw_endpoints *all = about->coordinators;
  rw_time deadline = rw_after(all->count > 1 ? takeover_time : 0);
  for (;;) {
    rw_error best = {0}; /* a standby says more than a mistrust, and that more than silence */
    for (size_t i = 0; i < all->count; i++) {
      rw_error failure;
      rw_status status = ask_one(about, &all->each[i], path, arena, reply, &failure);
      if (status != RW_UNAVAILABLE && status != RW_UNAUTHENTICATED) {
        return status == RW_OK ? RW_OK : rw_fail_with(error, &failure);
      }
      if (rw_status_is_standby(&failure) ||
          (!rw_status_is_standby(&best) && best.code != RW_UNAUTHENTICATED)) {
        best = failure;
      }
    }
    if (!rw_status_is_standby(&best) || rw_now() >= deadline) {
      return rw_fail_with(error, &best);
    }
    rw_pool_sleep(about->runtime->pool, rw_after(RW_SECOND / 4));
  }
}

bool rw_status_is_standby(const rw_error *failure) {
  return failure->code == RW_UNAVAILABLE && strstr(failure->message, RW_STANDING_BY) != NULL;
}

static rw_status check_parsed(const rw_inquiry *about, const void *parsed, rw_error *error) {
  return parsed != NULL ? RW_OK
                        : rw_fail(error, RW_UNAVAILABLE,
                                  "the answer from %s is no coordinator's: check the address",
                                  rw_endpoints_format(about->coordinators).text);
}

rw_status rw_status_fetch(const rw_inquiry *about, upb_Arena *arena,
                          const rankwire_v1_JobStatus **status, rw_error *error) {
  upb_StringView reply = {0};
  RW_TRY(ask(about, RW_PATH_GET_STATUS, arena, &reply, error));
  *status = rankwire_v1_JobStatus_parse(reply.data, reply.size, arena);
  return check_parsed(about, *status, error);
}

rw_status rw_status_list(const rw_inquiry *about, upb_Arena *arena,
                         const rankwire_v1_JobList **list, rw_error *error) {
  upb_StringView reply = {0};
  RW_TRY(ask(about, RW_PATH_LIST_JOBS, arena, &reply, error));
  *list = rankwire_v1_JobList_parse(reply.data, reply.size, arena);
  return check_parsed(about, *list, error);
}

rw_status rw_status_remove(const rw_inquiry *about, rw_error *error) {
  upb_Arena *arena = rw_arena_create();
  upb_StringView reply = {0};
  rw_status status = ask(about, RW_PATH_REMOVE_JOB, arena, &reply, error);
  upb_Arena_Free(arena);
  return status;
}
