/* Cancels open calls whose caller's certificate no longer holds, and serves their renewals. */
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

typedef struct open_call {
  rw_stream_observer observer;
  rw_stream_observer *next_observer; /* a stream takes only one */
  rw_call_expiry *expiry;
  rw_stream *stream;
  rw_usage *usage;
  rw_method method;
  rw_identity holder;
  uint8_t token[RW_RENEWAL_TOKEN_SIZE];
  bool indexed;
  bool cancelled;
  rw_certificate_id certificate; /* the last that the caller has shown */
  rw_validity validity;
  LIST_ENTRY(open_call) list;
} open_call;

struct rw_call_expiry {
  rw_runtime *runtime;
  rw_timer sweeper;
  rw_mutex lock;
  LIST_HEAD(, open_call) list;
  void *index; /* a tree of <search.h> */
  bool destroyed;
};

/* A token means something only together with its holder's identity. */
static int compare(const void *one, const void *other) {
  const open_call *a = one;
  const open_call *b = other;
  int order = memcmp(a->token, b->token, sizeof a->token);
  order = order != 0 ? order : (int)a->holder.role - (int)b->holder.role;
  order = order != 0 ? order : strcmp(a->holder.tenant, b->holder.tenant);
  return order != 0 ? order : strcmp(a->holder.job, b->holder.job);
}

rw_status rw_certificate_check_unexpired(time_t end, rw_error *error) {
  if (time(NULL) <= end) {
    return RW_OK;
  }
  struct tm date;
  char text[32];
  (void)strftime(text, sizeof text, "%Y-%m-%d %H:%M:%S UTC", gmtime_r(&end, &date));
  return rw_fail(error, RW_UNAUTHENTICATED,
                 "the caller's certificate expired on %s: renew it, and connect again", text);
}

static rw_status check(open_call *call, rw_error *error) {
  RW_TRY(rw_certificate_check_unexpired(call->validity.end, error));
  rw_trust *trust = rw_credentials_trust(call->expiry->runtime->credentials);
  rw_error cause;
  return rw_trust_recheck(trust, &call->validity, &cause) == RW_OK
             ? RW_OK
             : rw_fail(error, cause.code, "the caller's certificate %s", cause.message);
}

static void sweep(rw_timer *sweeper) {
  rw_call_expiry *expiry = RW_CONTAINER(sweeper, rw_call_expiry, sweeper);
  rw_lock(&expiry->lock);
  LIST_EACH (each, &expiry->list, list) {
    rw_error reason;
    if (!each->cancelled && check(each, &reason) != RW_OK) {
      each->cancelled = true;
      rw_telemetry_refusal(expiry->runtime->telemetry, &each->holder, &each->certificate, NULL,
                           rw_method_path(each->method), &reason);
      rw_stream_cancel_with(each->stream, &reason);
    }
  }
  rw_unlock(&expiry->lock);
  rw_timer_start(expiry->runtime->timers, sweeper, rw_after(sweep_period));
}

rw_call_expiry *rw_call_expiry_create(rw_runtime *runtime) {
  rw_call_expiry *expiry = RW_NEW(rw_call_expiry);
  expiry->runtime = runtime;
  expiry->sweeper.fire = sweep;
  rw_mutex_init(&expiry->lock, RW_LOCK_CALL_EXPIRY);
  sweep(&expiry->sweeper);
  return expiry;
}

static void free_if_unused_and_unlock(rw_call_expiry *expiry) {
  bool unused = expiry->destroyed && LIST_EMPTY(&expiry->list);
  rw_unlock(&expiry->lock);
  if (unused) {
    free(expiry);
  }
}

void rw_call_expiry_destroy(rw_call_expiry *expiry) {
  rw_timer_finish(expiry->runtime->timers, &expiry->sweeper);
  rw_lock(&expiry->lock);
  expiry->destroyed = true;
  free_if_unused_and_unlock(expiry);
}

static void on_gone(rw_stream_observer *observer) {
  open_call *ended = RW_CONTAINER(observer, open_call, observer);
  rw_call_expiry *expiry = ended->expiry;
  if (ended->next_observer != NULL) {
    ended->next_observer->gone(ended->next_observer);
  }
  if (ended->usage != NULL) {
    rw_usage_add(ended->usage, RW_QUOTA_OPEN_CALLS, -1);
    rw_usage_unref(ended->usage);
  }
  rw_lock(&expiry->lock);
  LIST_REMOVE(ended, list);
  if (ended->indexed) {
    tdelete(ended, &expiry->index, compare);
  }
  free_if_unused_and_unlock(expiry);
  rw_validity_release(&ended->validity);
  free(ended);
}

static bool read_token(const rw_incoming *incoming, open_call *into) {
  upb_StringView token = rw_metadata_find(incoming->metadata, RW_KEY_RENEWAL);
  into->holder = incoming->caller;
  if (token.size == sizeof into->token) {
    memcpy(into->token, token.data, token.size);
  }
  return token.size == sizeof into->token;
}

static void send_expiry(rw_stream *stream, const rw_validity *validity) {
  time_t end = RW_MIN(validity->end, validity->authority_end);
  uint64_t left = htole64((uint64_t)RW_MAX(end - time(NULL), 0));
  rw_stream_add_header(stream, RW_KEY_RENEWAL, (rw_bytes){&left, sizeof left});
}

void rw_call_expiry_track(rw_call_expiry *expiry, const rw_incoming *incoming, rw_usage *usage) {
  open_call *added = RW_NEW(open_call);
  added->observer.gone = on_gone;
  added->next_observer = incoming->observer;
  added->expiry = expiry;
  added->stream = incoming->stream;
  added->method = incoming->method;
  added->certificate = incoming->certificate;
  added->validity = rw_validity_copy(&incoming->validity);
  if (usage != NULL) {
    added->usage = rw_usage_ref(usage);
    rw_usage_add(usage, RW_QUOTA_OPEN_CALLS, 1);
  }
  bool renewable = read_token(incoming, added) && incoming->method != RW_METHOD_RENEW;
  if (renewable) {
    send_expiry(incoming->stream, &added->validity);
  }
  rw_stream_observe(incoming->stream, &added->observer);
  rw_lock(&expiry->lock);
  LIST_INSERT_HEAD(&expiry->list, added, list);
  open_call *const *entry =
      renewable ? (open_call *const *)tsearch(added, &expiry->index, compare) : NULL;
  added->indexed = entry != NULL && *entry == added;
  rw_unlock(&expiry->lock);
}

static void renew(open_call *call, const rw_incoming *incoming) {
  if (strcmp(call->certificate.serial.text, incoming->certificate.serial.text) != 0) {
    rw_address origin;
    rw_telemetry_access(call->expiry->runtime->telemetry, "renewed", call->holder.tenant,
                        call->holder.job, NULL, &call->holder, &incoming->certificate,
                        rw_incoming_address(incoming, &origin) ? &origin : NULL);
  }
  call->certificate = incoming->certificate;
  rw_validity_release(&call->validity);
  call->validity = rw_validity_copy(&incoming->validity);
  send_expiry(incoming->stream, &call->validity);
}

void rw_call_expiry_serve(void *context, const rw_incoming *incoming) {
  rw_call_expiry *expiry = context;
  open_call wanted = {0};
  bool named = read_token(incoming, &wanted);
  rw_lock(&expiry->lock);
  open_call *const *found =
      named ? (open_call *const *)tfind(&wanted, &expiry->index, compare) : NULL;
  bool open = found != NULL && !(*found)->cancelled;
  if (open) {
    renew(*found, incoming);
  }
  rw_unlock(&expiry->lock);
  rw_error error =
      rw_error_of(RW_NOT_FOUND, "this identity has no open call with that " RW_KEY_RENEWAL);
  rw_stream_dismiss(incoming->stream, open ? NULL : &error);
}
