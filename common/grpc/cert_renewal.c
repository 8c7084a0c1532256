/* Proves a renewed certificate on a second, short connection, so that a stream can stay open. */
#include "common/grpc/cert_renewal.h"

#include <endian.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/random.h"
#include "common/grpc/methods.h"
#include "common/grpc/slices.h"

/* Renewals are tried within this many seconds of the end, each after half of what is left. */
enum { RENEWAL_WINDOW = 3600 };
static const rw_time shortest_pause = 500 * RW_MILLISECOND;
/* Between attempts to show a new certificate of ours, the pause doubles up to this. */
static const rw_time longest_retry_pause = 8 * RW_SECOND;

/* A server whose certificate is no longer trusted may have a newer one, which only a new connection
 * shows. Attempts begin for the first of these times, and the last may go on until the second. */
static const rw_time proof_attempts_time = 2 * RW_SECOND;
static const rw_time proof_timeout = 5 * RW_SECOND;

typedef struct renewal {
  rw_stream_observer observer;
  rw_stream_observer attempt_observer;
  const rw_runtime *runtime;
  rw_stream *stream;
  rw_address address;
  rw_expected_server expected;
  uint64_t token[RW_RENEWAL_TOKEN_SIZE / sizeof(uint64_t)];
  rw_timer timer;

  rw_mutex lock;
  rw_validity server;       /* the last certificate that it has shown */
  rw_time distrusted_since; /* 0 while that passes rw_trust_recheck */
  time_t own_end;           /* as the server will judge it, on our clock */
  uint64_t shown_version;   /* of our certificate, as the server has it */
  uint64_t attempt_version;
  rw_time attempted_at;
  rw_time retry_pause;
  rw_time expiry_attempt_at;
  rw_stream *attempt;
  bool ending;
} renewal;

static rw_trust *trust_of(const renewal *self) {
  return rw_credentials_trust(self->runtime->credentials);
}

static time_t seconds_left(const renewal *self) {
  return RW_MIN(self->server.end, self->own_end) - time(NULL);
}

static void plan_expiry_attempt(renewal *self) {
  rw_time pause = RW_MIN(RW_MAX(seconds_left(self), 0), RENEWAL_WINDOW) * (RW_SECOND / 2);
  self->expiry_attempt_at = rw_after(RW_MAX(pause, shortest_pause));
}

/* A folder can change at any time. All streams look at the same instants, for one wake-up. */
static void schedule(renewal *self) {
  rw_time tick = ((rw_now() / shortest_pause) + 1) * shortest_pause;
  rw_timer_start(self->runtime->timers, &self->timer,
                 trust_of(self) != NULL ? tick : self->expiry_attempt_at);
}

/* A server that accepts the token says so in its metadata. */
static void read_expiry(renewal *self, grpc_call *call, const grpc_metadata_array *metadata,
                        bool first) {
  upb_StringView terms = rw_metadata_find(metadata, RW_KEY_RENEWAL);
  uint64_t left = UINT32_MAX;
  if (terms.size == sizeof left) {
    memcpy(&left, terms.data, sizeof left);
    left = RW_MIN(le64toh(left), (uint64_t)UINT32_MAX);
  } else if (!first) {
    return;
  }
  rw_peer_certificates shown = rw_peer_certificates_of_call(call);
  rw_validity server;
  bool trusted = rw_trust_verify(trust_of(self), &shown, &server, NULL) == RW_OK;
  bool connected = shown.leaf != NULL;
  rw_peer_certificates_release(&shown);
  if (!connected) {
    return; /* The stream is about to close, with the reason. */
  }
  rw_lock(&self->lock);
  rw_validity_release(&self->server);
  self->server = server;
  self->distrusted_since = trusted ? 0 : self->distrusted_since;
  self->own_end = time(NULL) + (time_t)left;
  self->shown_version = self->attempt_version;
  self->retry_pause = 0;
  plan_expiry_attempt(self);
  if (!self->ending) {
    schedule(self);
  }
  rw_unlock(&self->lock);
}

static void on_opened(rw_stream_observer *observer, grpc_call *call,
                      const grpc_metadata_array *metadata) {
  read_expiry(RW_CONTAINER(observer, renewal, observer), call, metadata, true);
}

static void on_renewed(rw_stream_observer *observer, grpc_call *call,
                       const grpc_metadata_array *metadata) {
  read_expiry(RW_CONTAINER(observer, renewal, attempt_observer), call, metadata, false);
}

static bool read_on(void *context RW_UNUSED, const grpc_byte_buffer *message RW_UNUSED) {
  return true;
}

static void on_attempt_closed(void *context, rw_status code RW_UNUSED,
                              const char *details RW_UNUSED) {
  renewal *self = context;
  rw_lock(&self->lock);
  rw_stream_release(self->attempt);
  self->attempt = NULL;
  rw_unlock(&self->lock);
  rw_stream_let_close(self->stream);
}

static void attempt(renewal *self) {
  static const rw_stream_events events = {.received = read_on, .closed = on_attempt_closed};
  rw_dial dial = {.address = &self->address,
                  .expected = self->expected,
                  .method = RW_PATH_RENEW,
                  .brief = true};
  self->attempt_version = rw_credentials_certificate_version(self->runtime->credentials);
  self->attempted_at = rw_now();
  self->retry_pause = RW_MIN(RW_MAX(2 * self->retry_pause, shortest_pause), longest_retry_pause);
  self->attempt = rw_stream_dial(self->runtime, &dial);
  rw_stream_add_header(self->attempt, RW_KEY_RENEWAL, (rw_bytes){self->token, sizeof self->token});
  rw_stream_observe(self->attempt, &self->attempt_observer);
  rw_stream_start(self->attempt, &events, self);
  rw_stream_write(self->attempt, rw_slices_create());
  rw_stream_finish(self->attempt, NULL);
}

/* Fails once the stream must end. */
static rw_status check_server(renewal *self, rw_error *error) {
  rw_error cause;
  if (time(NULL) > self->server.end) {
    rw_fail(&cause, RW_UNAUTHENTICATED, "has expired: renew it");
  } else if (rw_trust_recheck(trust_of(self), &self->server, &cause) == RW_OK) {
    self->distrusted_since = 0;
    return RW_OK;
  } else {
    self->distrusted_since = self->distrusted_since != 0 ? self->distrusted_since : rw_now();
    if (rw_now() - self->distrusted_since <
        (self->attempt != NULL ? proof_timeout : proof_attempts_time)) {
      return RW_OK;
    }
  }
  return rw_fail(error, RW_UNAUTHENTICATED, "the certificate of the server at %s %s",
                 rw_address_format(&self->address).text, cause.message);
}

static bool wants_attempt(renewal *self) {
  bool near_expiry = false;
  if (rw_now() >= self->expiry_attempt_at) {
    near_expiry = seconds_left(self) <= RENEWAL_WINDOW;
    plan_expiry_attempt(self);
  }
  bool renewed =
      self->shown_version != rw_credentials_certificate_version(self->runtime->credentials);
  return near_expiry || self->distrusted_since != 0 ||
         (renewed && rw_now() - self->attempted_at >= self->retry_pause);
}

static void fire(rw_timer *timer) {
  renewal *self = RW_CONTAINER(timer, renewal, timer);
  rw_error reason;
  rw_lock(&self->lock);
  if (!self->ending && check_server(self, &reason) != RW_OK) {
    rw_stream_cancel_with(self->stream, &reason);
  } else if (!self->ending) {
    if (wants_attempt(self) && self->attempt == NULL && rw_stream_hold_open(self->stream)) {
      attempt(self);
    }
    schedule(self);
  }
  rw_unlock(&self->lock);
}

static void on_ending(rw_stream_observer *observer) {
  renewal *self = RW_CONTAINER(observer, renewal, observer);
  rw_lock(&self->lock);
  self->ending = true;
  if (self->attempt != NULL) {
    rw_stream_cancel(self->attempt);
  }
  rw_unlock(&self->lock);
}

static void on_gone(rw_stream_observer *observer) {
  renewal *self = RW_CONTAINER(observer, renewal, observer);
  rw_timer_finish(self->runtime->timers, &self->timer);
  rw_validity_release(&self->server);
  free(self);
}

void rw_renewal_attach(rw_stream *stream, const rw_runtime *runtime, const rw_dial *dial) {
  renewal *self = RW_NEW(renewal);
  *self = (renewal){.observer = {on_opened, on_ending, on_gone},
                    .attempt_observer.opened = on_renewed,
                    .runtime = runtime,
                    .stream = stream,
                    .address = *dial->address,
                    .expected = dial->expected,
                    .token = {rw_random_id(), rw_random_id()},
                    .attempt_version = rw_credentials_certificate_version(runtime->credentials),
                    .timer.fire = fire};
  rw_mutex_init(&self->lock, RW_LOCK_CERT_RENEWAL);
  rw_stream_add_header(stream, RW_KEY_RENEWAL, (rw_bytes){self->token, sizeof self->token});
  rw_stream_observe(stream, &self->observer);
}
