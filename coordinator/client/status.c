/* Makes the unary calls to a coordinator, and finds the one that leads. */
#include "coordinator/client/status.h"

#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/grpc/blocking_call.h"
#include "common/grpc/methods.h"

/* With standbys: how long each gets to answer, and how long to wait for one to take over. */
static const rw_time failover_call_timeout = 3 * RW_SECOND;
static const rw_time takeover_time = 5 * RW_SECOND;

static rankwire_v1_StatusRequest *new_request(const rw_status_query *query, upb_Arena *arena) {
  rankwire_v1_StatusRequest *request = rankwire_v1_StatusRequest_new(arena);
  /* Only a job that the user named: a certificate for many jobs may read whichever is there. */
  rankwire_v1_StatusRequest_set_job(request, rw_view(query->runtime->settings.job));
  rankwire_v1_StatusRequest_set_tenant(request, rw_view(query->tenant ? query->tenant : ""));
  rankwire_v1_StatusRequest_set_launch(request, rw_view(query->launch ? query->launch : ""));
  return request;
}

static rw_status ask_one(const rw_status_query *query, const rw_endpoint *coordinator,
                         const char *path, const rankwire_v1_StatusRequest *request,
                         upb_Arena *arena, upb_StringView *reply, rw_error *error) {
  rw_runtime *runtime = query->runtime;
  rw_address address;
  RW_TRY(rw_endpoint_resolve(coordinator, &address, error));
  rw_blocking_call call = {.arena = arena};
  rw_dial dial = {.address = &address, RW_EXPECT_COORDINATOR, path, .brief = true};
  rw_buffer *encoded =
      rw_message_encode(request, &rankwire__v1__StatusRequest_msg_init, rw_arena_create());
  rw_time deadline =
      rw_after(RW_MIN(runtime->settings.connect_timeout,
                      query->coordinators->count > 1 ? failover_call_timeout : RW_NEVER));
  rw_blocking_call_run(&call, runtime, &dial, encoded, deadline);

  rw_address_text where = rw_endpoint_format(coordinator);
  if (call.no_memory) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "no memory for the answer of the coordinator at %s", where.text);
  }
  if (call.code == RW_OK && call.answered) {
    *reply = call.reply;
    return RW_OK;
  }
  if (call.code == RW_NOT_FOUND || strstr(call.details, RW_STANDING_BY) == call.details) {
    return rw_fail(error, call.code, "the coordinator at %s answers, but %s", where.text,
                   call.details);
  }
  if (rw_stream_was_rejected(call.code) || call.code == RW_RESOURCE_EXHAUSTED) {
    return rw_fail(error, call.code, "the coordinator at %s refused us: %s", where.text,
                   call.details);
  }
  if (rw_credentials_explain(runtime->credentials, where.text, call.details, error) ||
      rw_credentials_probe(runtime->credentials, where.text, call.details, error)) {
    return error->code;
  }
  return rw_fail(
      error, RW_UNAVAILABLE,
      "no coordinator answers at %s (%s): check that the job is running, and its address",
      where.text, call.code == RW_CANCELLED ? "timed out" : rw_stream_failure_cause(call.details));
}

static rw_status ask(const rw_status_query *query, const char *path,
                     const rankwire_v1_StatusRequest *request, upb_Arena *arena,
                     upb_StringView *reply, rw_error *error) {
  const rw_endpoints *all = query->coordinators;
  rw_time deadline = rw_after(all->count > 1 ? takeover_time : 0);
  for (;;) {
    rw_error best = {0}; /* the most telling: a standby's, then one of TLS, then any other */
    for (size_t i = 0; i < all->count; i++) {
      rw_error failure;
      rw_status status = ask_one(query, &all->each[i], path, request, arena, reply, &failure);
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
    rw_pool_sleep(query->runtime->pool, rw_after(RW_SECOND / 4));
  }
}

bool rw_status_is_standby(const rw_error *failure) {
  return failure->code == RW_UNAVAILABLE && strstr(failure->message, RW_STANDING_BY) != NULL;
}

static rw_status check_parsed(const rw_status_query *query, const void *parsed, rw_error *error) {
  return parsed != NULL ? RW_OK
                        : rw_fail(error, RW_UNAVAILABLE,
                                  "the answer from %s is no coordinator's: check the address",
                                  rw_endpoints_format(query->coordinators).text);
}

rw_status rw_status_fetch(const rw_status_query *query, upb_Arena *arena,
                          const rankwire_v1_JobStatus **status, rw_error *error) {
  return rw_status_report_node(query, NULL, arena, status, error);
}

rw_status rw_status_report_node(const rw_status_query *query, rankwire_v1_NodeReport *node,
                                upb_Arena *arena, const rankwire_v1_JobStatus **status,
                                rw_error *error) {
  upb_StringView reply = {0};
  rankwire_v1_StatusRequest *request = new_request(query, arena);
  if (node != NULL) {
    rankwire_v1_StatusRequest_set_node(request, node);
  }
  RW_TRY(ask(query, RW_PATH_GET_STATUS, request, arena, &reply, error));
  *status = rankwire_v1_JobStatus_parse(reply.data, reply.size, arena);
  return check_parsed(query, *status, error);
}

rw_status rw_status_list(const rw_status_query *query, upb_Arena *arena,
                         const rankwire_v1_JobList **list, rw_error *error) {
  upb_StringView reply = {0};
  RW_TRY(ask(query, RW_PATH_LIST_JOBS, new_request(query, arena), arena, &reply, error));
  *list = rankwire_v1_JobList_parse(reply.data, reply.size, arena);
  return check_parsed(query, *list, error);
}

rw_status rw_status_remove(const rw_status_query *query, rw_error *error) {
  upb_Arena *arena = rw_arena_create();
  upb_StringView reply = {0};
  rw_status status =
      ask(query, RW_PATH_REMOVE_JOB, new_request(query, arena), arena, &reply, error);
  upb_Arena_Free(arena);
  return status;
}

rw_status rw_status_evict(const rw_status_query *query, const char *worker, upb_Arena *arena,
                          const rankwire_v1_Worker **evicted, rw_error *error) {
  upb_StringView reply = {0};
  rankwire_v1_StatusRequest *request = new_request(query, arena);
  rankwire_v1_StatusRequest_set_worker(request, rw_view(worker));
  RW_TRY(ask(query, RW_PATH_EVICT, request, arena, &reply, error));
  *evicted = rankwire_v1_Worker_parse(reply.data, reply.size, arena);
  return check_parsed(query, *evicted, error);
}
