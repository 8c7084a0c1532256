#include "client/status.h"

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/rpc/methods.h"
#include "common/rpc/slices.h"
#include "common/rpc/stream.h"

typedef struct inquiry {
  pthread_mutex_t lock;
  pthread_cond_t done;
  upb_Arena *arena;
  const rankwire_v1_JobStatus *status;
  bool closed;
  rw_status code;
  char details[RW_ERROR_SIZE];
} inquiry;

static bool on_received(void *context, const grpc_byte_buffer *message) {
  inquiry *asked = context;
  if (message != NULL && asked->status == NULL) {
    upb_StringView bytes = rw_slices_flatten(message, asked->arena);
    asked->status = rankwire_v1_JobStatus_parse(bytes.data, bytes.size, asked->arena);
  }
  return true;
}

static void on_closed(void *context, rw_status code, const char *details) {
  inquiry *asked = context;
  pthread_mutex_lock(&asked->lock);
  asked->closed = true;
  asked->code = code;
  rw_text_copy(asked->details, sizeof asked->details, details);
  pthread_cond_signal(&asked->done);
  pthread_mutex_unlock(&asked->lock);
}

static rw_buffer *encode_request(const rw_node *node) {
  const rw_identity *self = rw_credentials_self(node->credentials);
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_StatusRequest *request = rankwire_v1_StatusRequest_new(arena);
  /* Only a job that the user named: a certificate for many jobs may read whichever is there. */
  rankwire_v1_StatusRequest_set_job(request, rw_view(node->settings.job[0] ? self->job : ""));
  return rw_message_encode(request, &rankwire__v1__StatusRequest_msg_init, arena);
}

rw_status rw_status_fetch(rw_node *node, const rw_endpoint *coordinator, upb_Arena *arena,
                          const rankwire_v1_JobStatus **status, rw_error *error) {
  static const rw_stream_events events = {.received = on_received, .closed = on_closed};
  rw_address address;
  RW_TRY(rw_endpoint_resolve(coordinator, &address, error));
  inquiry asked = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, .arena = arena};
  rw_dial dial = {.address = &address, RW_EXPECT_COORDINATOR, RW_PATH_GET_STATUS, .brief = true};
  rw_stream *stream = rw_stream_dial(node, &dial);
  rw_stream_start(stream, &events, &asked);
  rw_buffer *request = encode_request(node);
  rw_stream_send(stream, request);
  rw_buffer_unref(request);
  rw_stream_finish(stream, NULL);

  rw_time deadline = rw_after(node->settings.connect_timeout);
  pthread_mutex_lock(&asked.lock);
  while (!asked.closed) {
    if (!rw_pool_wait(node->pool, &asked.done, &asked.lock, deadline)) {
      rw_stream_cancel(stream);
      deadline = RW_NEVER;
    }
  }
  pthread_mutex_unlock(&asked.lock);
  rw_stream_release(stream);

  rw_address_text where = rw_endpoint_format(coordinator);
  rw_error failure;
  if (asked.code == RW_OK && asked.status != NULL) {
    *status = asked.status;
    return RW_OK;
  }
  if (rw_stream_was_refused(asked.code)) {
    return rw_fail(error, asked.code, "the coordinator at %s refused us: %s", where.text,
                   asked.details);
  }
  if (rw_credentials_explain(node->credentials, where.text, asked.details, &failure)) {
    return rw_fail_with(error, &failure);
  }
  return rw_fail(
      error, RW_UNAVAILABLE,
      "no coordinator answers at %s (%s): check that the job is running, and its address",
      where.text,
      asked.code == RW_CANCELLED ? "timed out" : rw_stream_failure_cause(asked.details));
}
