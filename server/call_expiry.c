#include "server/call_expiry.h"

#include <endian.h>
#include <search.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/grpc/cert_renewal.h"
#include "common/grpc/methods.h"

/* A certificate holds through the second that it names, so a call ends within 1.5 s of that. */
static const rw_time sweep_period = 500 * RW_MILLISECOND;

typedef struct pass {
  rw_escort escort;
  rw_call_expiry *call_expiry;
  rw_stream *stream;
  rw_usage *usage;
  rw_method method;
  rw_identity holder;
  uint8_t token[RW_PASS_TOKEN_SIZE];
  bool indexed;
  bool expired;
  time_t end;
  LIST_ENTRY(pass) list;
} pass;

struct rw_call_expiry {
  rw_runtime *runtime;
  rw_timer sweeper;
  rw_mutex lock;
  LIST_HEAD(, pass) list;
  void *index; /* a tree of <search.h> */
  bool destroyed;
};

/* A token means something only together with its holder's identity. */
static int compare(const void *one, const void *other) {
  const pass *a = one;
  const pass *b = other;
  int order = memcmp(a->token, b->token, sizeof a->token);
  order = order != 0 ? order : (int)a->holder.role - (int)b->holder.role;
  order = order != 0 ? order : strcmp(a->holder.tenant, b->holder.tenant);
  return order != 0 ? order : strcmp(a->holder.job, b->holder.job);
}

rw_status rw_pass_check(time_t end, rw_error *error) {
  if (time(NULL) <= end) {
    return RW_OK;
  }
  struct tm date;
  char text[32];
  (void)strftime(text, sizeof text, "%Y-%m-%d %H:%M:%S UTC", gmtime_r(&end, &date));
  return rw_fail(error, RW_UNAUTHENTICATED,
                 "the caller's certificate expired on %s: renew it, and connect again", text);
}

static void sweep(rw_timer *sweeper) {
  rw_call_expiry *call_expiry = RW_CONTAINER(sweeper, rw_call_expiry, sweeper);
  time_t now = time(NULL);
  rw_lock(&call_expiry->lock);
  pass *each = NULL;
  LIST_FOREACH (each, &call_expiry->list, list) {
    rw_error reason;
    if (each->end < now && !each->expired && rw_pass_check(each->end, &reason) != RW_OK) {
      each->expired = true;
      rw_telemetry_refusal(call_expiry->runtime->telemetry, &each->holder, NULL,
                           rw_method_path(each->method), &reason);
      rw_stream_cancel_with(each->stream, &reason);
    }
  }
  rw_unlock(&call_expiry->lock);
  rw_timer_start(call_expiry->runtime->timers, sweeper, rw_after(sweep_period));
}

rw_call_expiry *rw_call_expiry_create(rw_runtime *runtime) {
  rw_call_expiry *call_expiry = RW_NEW(rw_call_expiry);
  call_expiry->runtime = runtime;
  call_expiry->sweeper.fire = sweep;
  rw_mutex_init(&call_expiry->lock, RW_LOCK_CALL_EXPIRY);
  sweep(&call_expiry->sweeper);
  return call_expiry;
}

static void free_if_unused_and_unlock(rw_call_expiry *call_expiry) {
  bool unused = call_expiry->destroyed && LIST_EMPTY(&call_expiry->list);
  rw_unlock(&call_expiry->lock);
  if (unused) {
    free(call_expiry);
  }
}

void rw_call_expiry_destroy(rw_call_expiry *call_expiry) {
  rw_timer_finish(call_expiry->runtime->timers, &call_expiry->sweeper);
  rw_lock(&call_expiry->lock);
  call_expiry->destroyed = true;
  free_if_unused_and_unlock(call_expiry);
}

static void on_gone(rw_escort *escort) {
  pass *ended = RW_CONTAINER(escort, pass, escort);
  rw_call_expiry *call_expiry = ended->call_expiry;
  if (ended->usage != NULL) {
    rw_usage_add(ended->usage, RW_QUOTA_OPEN_CALLS, -1);
    rw_usage_unref(ended->usage);
  }
  rw_lock(&call_expiry->lock);
  LIST_REMOVE(ended, list);
  if (ended->indexed) {
    tdelete(ended, &call_expiry->index, compare);
  }
  free_if_unused_and_unlock(call_expiry);
  free(ended);
}

static bool read_token(const rw_incoming *incoming, pass *into) {
  upb_StringView token = rw_metadata_find(incoming->metadata, RW_KEY_PASS);
  into->holder = incoming->caller;
  if (token.size == sizeof into->token) {
    memcpy(into->token, token.data, token.size);
  }
  return token.size == sizeof into->token;
}

static void state_terms(rw_stream *stream, time_t end) {
  uint64_t left = htole64((uint64_t)RW_MAX(end - time(NULL), 0));
  rw_stream_add_header(stream, RW_KEY_PASS, (rw_bytes){&left, sizeof left});
}

void rw_call_expiry_issue(rw_call_expiry *call_expiry, const rw_incoming *incoming,
                          rw_usage *usage) {
  pass *issued = RW_NEW(pass);
  issued->escort.gone = on_gone;
  issued->call_expiry = call_expiry;
  issued->stream = incoming->stream;
  issued->method = incoming->method;
  issued->end = incoming->expiry;
  if (usage != NULL) {
    issued->usage = rw_usage_ref(usage);
    rw_usage_add(usage, RW_QUOTA_OPEN_CALLS, 1);
  }
  bool renewable = read_token(incoming, issued) && incoming->method != RW_METHOD_RENEW;
  if (renewable) {
    state_terms(incoming->stream, issued->end);
  }
  rw_stream_escort(incoming->stream, &issued->escort);
  rw_lock(&call_expiry->lock);
  LIST_INSERT_HEAD(&call_expiry->list, issued, list);
  pass *const *entry =
      renewable ? (pass *const *)tsearch(issued, &call_expiry->index, compare) : NULL;
  issued->indexed = entry != NULL && *entry == issued;
  rw_unlock(&call_expiry->lock);
}

void rw_call_expiry_serve(void *context, const rw_incoming *incoming) {
  rw_call_expiry *call_expiry = context;
  pass wanted = {0};
  bool named = read_token(incoming, &wanted);
  rw_lock(&call_expiry->lock);
  pass *const *found = named ? (pass *const *)tfind(&wanted, &call_expiry->index, compare) : NULL;
  bool open = found != NULL && !(*found)->expired;
  if (open) {
    (*found)->end = RW_MAX((*found)->end, incoming->expiry);
    state_terms(incoming->stream, (*found)->end);
  }
  rw_unlock(&call_expiry->lock);
  rw_error error;
  rw_fail(&error, RW_NOT_FOUND, "this identity has no open call with that " RW_KEY_PASS);
  rw_stream_dismiss(incoming->stream, open ? NULL : &error);
}
