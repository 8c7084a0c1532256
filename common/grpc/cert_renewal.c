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
#include "common/tls/peer_certificates.h"

/* Renewals are tried within this many seconds of the end, each after half of what is left. */
enum { RENEWAL_WINDOW = 3600 };
static const rw_time shortest_pause = 500 * RW_MILLISECOND;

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
  time_t server_end;
  time_t own_end; /* as the server will judge it, on our clock */
  rw_stream *attempt;
  bool ending;
} renewal;

static void schedule(renewal *self) {
  time_t left = RW_MIN(self->server_end, self->own_end) - time(NULL);
  rw_time pause = RW_MIN(RW_MAX(left, 0), RENEWAL_WINDOW) * (RW_SECOND / 2);
  rw_timer_start(self->runtime->timers, &self->timer, rw_after(RW_MAX(pause, shortest_pause)));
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
  time_t server_end = rw_peer_expiry(call);
  rw_lock(&self->lock);
  self->server_end = RW_MAX(self->server_end, server_end);
  self->own_end = time(NULL) + (time_t)left;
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
  self->attempt = rw_stream_dial(self->runtime, &dial);
  rw_stream_add_header(self->attempt, RW_KEY_RENEWAL, (rw_bytes){self->token, sizeof self->token});
  rw_stream_observe(self->attempt, &self->attempt_observer);
  rw_stream_start(self->attempt, &events, self);
  rw_stream_write(self->attempt, rw_slices_create());
  rw_stream_finish(self->attempt, NULL);
}

static void fire(rw_timer *timer) {
  renewal *self = RW_CONTAINER(timer, renewal, timer);
  time_t now = time(NULL);
  rw_lock(&self->lock);
  if (!self->ending && now > self->server_end) {
    rw_error reason =
        rw_error_of(RW_UNAUTHENTICATED, "the certificate of the server at %s has expired: renew it",
                    rw_address_format(&self->address).text);
    rw_stream_cancel_with(self->stream, &reason);
  } else if (!self->ending) {
    if (self->attempt == NULL && RW_MIN(self->server_end, self->own_end) - now <= RENEWAL_WINDOW &&
        rw_stream_hold_open(self->stream)) {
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
                    .timer.fire = fire};
  rw_mutex_init(&self->lock, RW_LOCK_CERT_RENEWAL);
  rw_stream_add_header(stream, RW_KEY_RENEWAL, (rw_bytes){self->token, sizeof self->token});
  rw_stream_observe(stream, &self->observer);
}
