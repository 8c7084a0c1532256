/* What is said on an control session's stream. */
#include "coordinator/client/protocol.h"

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/membership/wire.h"

static void send_once(rw_control_session *control_session, const rankwire_v1_FromWorker *message,
                      upb_Arena *arena) {
  rw_buffer *encoded = rw_message_encode(message, &rankwire__v1__FromWorker_msg_init, arena);
  rw_stream_send(control_session->stream, encoded);
  rw_buffer_unref(encoded);
}

void rw_protocol_hello(rw_control_session *control_session) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_new(arena);
  rankwire_v1_Hello *hello = rankwire_v1_FromWorker_mutable_hello(message, arena);
  rankwire_v1_Hello_set_job(
      hello, rw_view(rw_credentials_self(control_session->runtime->credentials)->job));
  rw_worker_to_wire(&control_session->self.worker, rankwire_v1_Hello_mutable_worker(hello, arena),
                    arena);
  rankwire_v1_Hello_set_world_size(hello, control_session->self.world_size);
  rankwire_v1_Hello_set_instance(hello, control_session->self.instance);
  rankwire_v1_Hello_set_group(hello, control_session->self.group);
  rankwire_v1_Hello_set_received(hello, rw_session_report(&control_session->session));
  const rw_settings *settings = &control_session->runtime->settings;
  rankwire_v1_Hello_set_heartbeat_timeout(hello, rw_seconds(settings->heartbeat_timeout));
  rankwire_v1_Hello_set_stall_timeout(hello, rw_seconds(settings->stall_timeout));
  rankwire_v1_Hello_set_progress_name(hello, rw_view(settings->progress_name));
  rankwire_v1_Hello_set_bulk(hello, control_session->self.bulk);
  rankwire_v1_Hello_set_join_running(hello, control_session->self.join_running);
  rankwire_v1_Hello_set_launch(hello, rw_view(control_session->self.launch.id));
  rankwire_v1_Hello_set_by_hand(hello, control_session->self.launch.by_hand);
  send_once(control_session, message, arena);
}

void rw_protocol_beat(rw_control_session *control_session) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_new(arena);
  rankwire_v1_Beat *beat = rankwire_v1_FromWorker_mutable_beat(message, arena);
  rankwire_v1_Beat_set_received(beat, rw_session_report(&control_session->session));
  control_session->events->beat(control_session, beat, arena);
  send_once(control_session, message, arena);
  control_session->beat_at = control_session->watch.awake + control_session->interval;
  control_session->beat_unanswered = true;
}

void rw_control_session_send(rw_control_session *control_session, rw_buffer *message) {
  rw_session_keep(&control_session->session, message);
  if (control_session->welcomed) {
    rw_fragments_send(control_session->stream, message);
  }
}

void rw_control_session_end(rw_control_session *control_session) {
  control_session->ended = true;
  if (control_session->stream != NULL) {
    rw_stream_cancel(control_session->stream);
  }
}

void rw_protocol_end(rw_control_session *control_session, const rw_error *refusal,
                     const char *cause) {
  if (!control_session->ended) {
    rw_control_session_end(control_session);
    control_session->events->ended(control_session, refusal, cause);
  }
}

static void take_pace(rw_control_session *control_session, const rankwire_v1_Pace *pace) {
  rw_time timeout = pace == NULL ? RW_NEVER : rw_span(rankwire_v1_Pace_heartbeat_timeout(pace));
  if (timeout != RW_NEVER) {
    rw_time spacing = rw_span(rankwire_v1_Pace_heartbeat_spacing(pace));
    control_session->runtime->patience = RW_MAX(timeout, control_session->runtime->patience);
    control_session->interval =
        RW_MAX(usual_interval(control_session), RW_MIN(spacing, timeout / RW_SPACINGS));
  }
}

static bool take_welcome(rw_control_session *control_session, const rankwire_v1_Welcome *welcome) {
  if (!rw_session_confirm(&control_session->session, rankwire_v1_Welcome_received(welcome))) {
    return false;
  }
  control_session->welcomed = true;
  control_session->joined = true;
  control_session->beat_unanswered = false;
  control_session->turned_away = false;
  control_session->over_quota = false;
  control_session->attempts = 0;
  control_session->has_queued = false;
  control_session->rejections = 0;
  control_session->self.group = rankwire_v1_Welcome_group(welcome);
  control_session->self.instance = rankwire_v1_Welcome_instance(welcome);
  control_session->in_rank_zero = rankwire_v1_Welcome_in_rank_zero(welcome);
  control_session->max_value = rankwire_v1_Welcome_max_value(welcome);
  take_pace(control_session, rankwire_v1_Welcome_pace(welcome));
  const rw_kept_message *kept = NULL;
  STAILQ_FOREACH (kept, &control_session->session.kept, next) {
    rw_fragments_send(control_session->stream, kept->message);
  }
  control_session->events->attempted(control_session);
  if (has_standbys(control_session) && !is_durable(control_session)) {
    rw_error error;
    rw_fail(&error, RW_INVALID_ARGUMENT,
            "the coordinator at %s runs without --etcd, so the others that are listed cannot stand "
            "in for it: list it alone, or give them all one etcd",
            rw_address_format(&control_session->self.coordinator).text);
    rw_protocol_end(control_session, &error, NULL);
  }
  return true;
}

static bool take_beat(rw_control_session *control_session, const rankwire_v1_Beat *beat) {
  control_session->beat_unanswered = false;
  take_pace(control_session, rankwire_v1_Beat_pace(beat));
  return rw_session_confirm(&control_session->session, rankwire_v1_Beat_received(beat));
}

static void take_refusal(rw_control_session *control_session, const rankwire_v1_Failure *refusal) {
  rw_error error;
  if (rw_error_from_wire(refusal, &error) == RW_UNAVAILABLE) {
    control_session->refused = true;
    control_session->rejections = 0;
    rw_text_copy(control_session->last_failure, sizeof control_session->last_failure,
                 error.message);
  } else {
    rw_protocol_end(control_session, &error, NULL);
  }
}

static void take_removal(rw_control_session *control_session, const rankwire_v1_Failure *removal) {
  rw_error error;
  rw_error_from_wire(removal, &error);
  control_session->removed = true;
  rw_protocol_end(control_session, &error, NULL);
}

/* False if the message makes no sense. */
static bool take(rw_control_session *control_session, const rankwire_v1_ToWorker *message,
                 size_t size, upb_Arena **arena) {
  switch (rankwire_v1_ToWorker_kind_case(message)) {
    case rankwire_v1_ToWorker_kind_refusal:
      take_refusal(control_session, rankwire_v1_ToWorker_refusal(message));
      return true;
    case rankwire_v1_ToWorker_kind_removal:
      take_removal(control_session, rankwire_v1_ToWorker_removal(message));
      return true;
    case rankwire_v1_ToWorker_kind_welcome:
      return !control_session->welcomed &&
             take_welcome(control_session, rankwire_v1_ToWorker_welcome(message));
    case rankwire_v1_ToWorker_kind_beat:
      return take_beat(control_session, rankwire_v1_ToWorker_beat(message));
    default:
      if (rw_session_receive(&control_session->session, size)) {
        rw_protocol_beat(control_session);
      }
      control_session->events->received(control_session, message, arena);
      return control_session->welcomed;
  }
}

bool rw_protocol_received(void *context, const grpc_byte_buffer *slices) {
  rw_control_session *control_session = context;
  if (slices == NULL) {
    return false;
  }
  rw_fragments *fragments = &control_session->fragments;
  rw_fragments_state state =
      rw_fragments_add(fragments, slices, &(rw_fragments_terms){.limit = INT32_MAX});
  upb_StringView bytes = fragments->bytes;
  const rankwire_v1_ToWorker *message =
      state != RW_FRAGMENTS_WHOLE
          ? NULL
          : rankwire_v1_ToWorker_parse_ex(bytes.data, bytes.size, NULL,
                                          kUpb_DecodeOption_AliasString, fragments->arena);
  rw_lock(control_session->lock);
  if (!control_session->ended && state != RW_FRAGMENTS_PARTIAL &&
      (message == NULL || !take(control_session, message, bytes.size, &fragments->arena))) {
    rw_error error;
    rw_fail(&error, RW_INTERNAL, "the coordinator broke the protocol of the control stream");
    rw_protocol_end(control_session, &error, NULL);
  }
  if (control_session->welcomed && !control_session->self.bulk) {
    rw_watch_heard(&control_session->watch, &control_session->pulse);
    control_session->path_probed = false;
  }
  rw_unlock(control_session->lock);
  if (state != RW_FRAGMENTS_PARTIAL) {
    rw_fragments_clear(fragments);
  }
  return true;
}
