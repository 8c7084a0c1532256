/* The driver of a control stream's state machine. It makes no decision of its own. */
#include "coordinator/client/control_session.h"

#include <grpc/support/string_util.h>

#include "common/base/load.h"
#include "common/base/memory.h"
#include "common/grpc/methods.h"

static rw_control_session *session_of(rw_protocol *protocol) {
  rw_control_session *session = RW_CONTAINER(protocol, rw_control_session, protocol);
  RW_ASSERT_HELD(session->lock);
  return session;
}

static void publish_timeouts(const rw_control_session *session) {
  const rw_protocol *protocol = &session->protocol;
  if (!protocol->hello.bulk) {
    session->runtime->outage_timeout = protocol->limits.outage_timeout;
    session->runtime->job_timeout =
        RW_MAX(protocol->limits.heartbeat_timeout, session->runtime->job_timeout);
  }
}

static bool on_received(void *context, const grpc_byte_buffer *slices) {
  rw_control_session *session = context;
  if (slices == NULL) {
    return false;
  }
  rw_fragments *fragments = &session->fragments;
  rw_fragments_state state =
      rw_fragments_add(fragments, slices, &(rw_fragments_options){.limit = INT32_MAX});
  const rankwire_v1_ToWorker *message =
      state != RW_FRAGMENTS_WHOLE
          ? NULL
          : rankwire_v1_ToWorker_parse_ex(fragments->bytes.data, fragments->bytes.size, NULL,
                                          kUpb_DecodeOption_AliasString, fragments->arena);
  rw_lock(session->lock);
  if (state == RW_FRAGMENTS_PARTIAL) {
    rw_protocol_heard(&session->protocol);
  } else {
    rw_protocol_receive(&session->protocol, message, fragments->bytes.size, &fragments->arena);
    publish_timeouts(session);
  }
  rw_unlock(session->lock);
  if (state != RW_FRAGMENTS_PARTIAL) {
    rw_fragments_clear(fragments);
  }
  return true;
}

static void on_closed(void *context, rw_status code, const char *details) {
  rw_control_session *session = context;
  rw_fragments_clear(&session->fragments);
  rw_lock(session->lock);
  rw_address_text where = rw_address_format(&session->protocol.hello.coordinator);
  rw_error error;
  bool rejected =
      rw_credentials_explain(session->runtime->credentials, where.text, details, &error);
  rw_protocol_closed(&session->protocol, code, details, rejected ? &error : NULL);
  rw_stream_release(session->stream);
  session->stream = NULL;
  pthread_cond_signal(&session->idle);
  rw_unlock(session->lock);
}

static void on_probed(void *context, uint64_t token, rw_probe_result result) {
  rw_control_session *session = context;
  rw_lock(session->lock);
  rw_protocol_probed(&session->protocol, token, result);
  rw_unlock(session->lock);
}

static void on_timer(rw_timer *timer) {
  rw_control_session *session = RW_CONTAINER(timer, rw_control_session, timer);
  rw_lock(session->lock);
  rw_protocol_tick(&session->protocol, rw_now());
  rw_unlock(session->lock);
}

/* It blocks, so it is a task of the pool. The address does not change meanwhile. */
static void run_tls_check(rw_task *task) {
  rw_control_session *session = RW_CONTAINER(task, rw_control_session, tls_check);
  rw_address_text where = rw_address_format(&session->protocol.hello.coordinator);
  rw_error error;
  bool rejected =
      rw_credentials_probe(session->runtime->credentials, where.text, session->tls_details, &error);
  rw_lock(session->lock);
  rw_protocol_tls_checked(&session->protocol, session->tls_details, rejected ? &error : NULL);
  gpr_free(session->tls_details);
  session->tls_details = NULL;
  pthread_cond_signal(&session->idle);
  rw_unlock(session->lock);
}

static void dial(rw_protocol *protocol) {
  static const rw_stream_events events = {.received = on_received, .closed = on_closed};
  rw_control_session *session = session_of(protocol);
  rw_dial to = {.address = &protocol->hello.coordinator,
                RW_EXPECT_COORDINATOR,
                RW_PATH_ATTEND,
                .user_timeout = rw_protocol_user_timeout(protocol)};
  RW_ASSERT(session->stream == NULL);
  session->stream = rw_stream_dial(session->runtime, &to);
  rw_stream_write_without_polling(session->stream, session->runtime);
  rw_stream_start(session->stream, &events, session);
}

static void send_message(rw_protocol *protocol, rw_buffer *message) {
  rw_fragments_send(session_of(protocol)->stream, message);
}

static void cancel(rw_protocol *protocol) { rw_stream_cancel(session_of(protocol)->stream); }

static void set_timer(rw_protocol *protocol, rw_time delay) {
  rw_control_session *session = session_of(protocol);
  rw_timer_start(session->runtime->control, &session->timer, rw_after(delay));
}

static void probe(rw_protocol *protocol, const rw_address *address, bool suspect, uint64_t token) {
  rw_prober_start(session_of(protocol)->prober, address, suspect, token);
}

static void check_tls(rw_protocol *protocol, const char *details) {
  rw_control_session *session = session_of(protocol);
  session->tls_details = gpr_strdup(details);
  rw_pool_submit(session->runtime->pool, RW_TASK_CALLBACK, &session->tls_check);
}

static rw_address next_endpoint(rw_protocol *protocol) {
  return rw_endpoint_list_next(session_of(protocol)->endpoints);
}

static bool has_unread(rw_protocol *protocol) {
  return rw_unread_sockets_has(&session_of(protocol)->runtime->unread,
                               &protocol->hello.coordinator);
}

void rw_control_session_start(rw_control_session *session, const rw_hello *hello,
                              rw_endpoint_list *endpoints, const rw_protocol_events *events) {
  static const rw_protocol_actions actions = {
      dial,      send_message,  cancel, set_timer,  probe,
      check_tls, next_endpoint, rw_log, has_unread, rw_host_is_overloaded};
  rw_runtime *runtime = session->runtime;
  session->protocol = (rw_protocol){&actions,
                                    events,
                                    &runtime->settings,
                                    rw_credentials_self(runtime->credentials)->job,
                                    *hello,
                                    .endpoints = rw_endpoint_list_size(endpoints)};
  session->endpoints = endpoints;
  session->prober = rw_prober_create(runtime->control, on_probed, session);
  session->timer.fire = on_timer;
  session->tls_check.run = run_tls_check;
  rw_cond_init(&session->idle);
  rw_protocol_start(&session->protocol, rw_now());
}

void rw_control_session_finish(rw_control_session *session) {
  rw_lock(session->lock);
  rw_protocol_stop(&session->protocol);
  while (session->stream != NULL || session->tls_details != NULL) {
    rw_pool_wait(session->runtime->pool, &session->idle, session->lock, RW_NEVER);
  }
  rw_session_clear(&session->protocol.session);
  rw_unlock(session->lock);
  if (session->prober != NULL) {
    rw_timer_finish(session->runtime->control, &session->timer);
    rw_prober_destroy(session->prober);
  }
}
