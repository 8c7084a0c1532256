#include "server/call_expiry.h"

#include <endian.h>
#include <search.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/grpc/cert_renewal.h"
#include "common/grpc/methods.h"

/* A certificate holds through the second that it names, so a call ends within 1.5 s of that. */
static const rw_time sweep_period = 500 * RW_MILLISECOND;

typedef struct pass {
  rw_escort escort;
  rw_passes *passes;
  rw_stream *stream;
  rw_meter *meter;
  rw_method method;
  rw_identity holder;
  uint8_t token[RW_PASS_TOKEN_SIZE];
  bool indexed;
  bool expired;
  time_t end;
  LIST_ENTRY(pass) list;
} pass;

struct rw_passes {
  rw_node *node;
  rw_timer sweeper;
  pthread_mutex_t lock;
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
  rw_passes *passes = RW_CONTAINER(sweeper, rw_passes, sweeper);
  time_t now = time(NULL);
  pthread_mutex_lock(&passes->lock);
  pass *each = NULL;
  LIST_FOREACH (each, &passes->list, list) {
    rw_error reason;
    if (each->end < now && !each->expired && rw_pass_check(each->end, &reason) != RW_OK) {
      each->expired = true;
      rw_telemetry_refusal(passes->node->telemetry, &each->holder, NULL,
                           rw_method_path(each->method), &reason);
      rw_stream_cancel_with(each->stream, &reason);
    }
  }
  pthread_mutex_unlock(&passes->lock);
  rw_timer_start(passes->node->timers, sweeper, rw_after(sweep_period));
}

rw_passes *rw_passes_create(rw_node *node) {
  rw_passes *passes = RW_NEW(rw_passes);
  passes->node = node;
  passes->sweeper.fire = sweep;
  pthread_mutex_init(&passes->lock, NULL);
  sweep(&passes->sweeper);
  return passes;
}

static void free_if_unused_and_unlock(rw_passes *passes) {
  bool unused = passes->destroyed && LIST_EMPTY(&passes->list);
  pthread_mutex_unlock(&passes->lock);
  if (unused) {
    free(passes);
  }
}

void rw_passes_destroy(rw_passes *passes) {
  rw_timer_finish(passes->node->timers, &passes->sweeper);
  pthread_mutex_lock(&passes->lock);
  passes->destroyed = true;
  free_if_unused_and_unlock(passes);
}

static void on_gone(rw_escort *escort) {
  pass *ended = RW_CONTAINER(escort, pass, escort);
  rw_passes *passes = ended->passes;
  if (ended->meter != NULL) {
    rw_meter_add(ended->meter, RW_QUOTA_OPEN_CALLS, -1);
    rw_meter_unref(ended->meter);
  }
  pthread_mutex_lock(&passes->lock);
  LIST_REMOVE(ended, list);
  if (ended->indexed) {
    tdelete(ended, &passes->index, compare);
  }
  free_if_unused_and_unlock(passes);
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

void rw_passes_issue(rw_passes *passes, const rw_incoming *incoming, rw_meter *meter) {
  pass *issued = RW_NEW(pass);
  issued->escort.gone = on_gone;
  issued->passes = passes;
  issued->stream = incoming->stream;
  issued->method = incoming->method;
  issued->end = incoming->expiry;
  if (meter != NULL) {
    issued->meter = rw_meter_ref(meter);
    rw_meter_add(meter, RW_QUOTA_OPEN_CALLS, 1);
  }
  bool renewable = read_token(incoming, issued) && incoming->method != RW_METHOD_RENEW;
  if (renewable) {
    state_terms(incoming->stream, issued->end);
  }
  rw_stream_escort(incoming->stream, &issued->escort);
  pthread_mutex_lock(&passes->lock);
  LIST_INSERT_HEAD(&passes->list, issued, list);
  pass *const *entry = renewable ? (pass *const *)tsearch(issued, &passes->index, compare) : NULL;
  issued->indexed = entry != NULL && *entry == issued;
  pthread_mutex_unlock(&passes->lock);
}

void rw_passes_serve(void *context, const rw_incoming *incoming) {
  rw_passes *passes = context;
  pass wanted = {0};
  bool named = read_token(incoming, &wanted);
  pthread_mutex_lock(&passes->lock);
  pass *const *found = named ? (pass *const *)tfind(&wanted, &passes->index, compare) : NULL;
  bool open = found != NULL && !(*found)->expired;
  if (open) {
    (*found)->end = RW_MAX((*found)->end, incoming->expiry);
    state_terms(incoming->stream, (*found)->end);
  }
  pthread_mutex_unlock(&passes->lock);
  rw_error error;
  rw_fail(&error, RW_NOT_FOUND, "this identity has no open call with that " RW_KEY_PASS);
  rw_stream_dismiss(incoming->stream, open ? NULL : &error);
}
