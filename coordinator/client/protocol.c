/* What is said on an uplink's stream. */
#include "coordinator/client/protocol.h"

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/membership/wire.h"

static void send_once(rw_uplink *uplink, const rankwire_v1_FromWorker *message, upb_Arena *arena) {
  rw_buffer *encoded = rw_message_encode(message, &rankwire__v1__FromWorker_msg_init, arena);
  rw_stream_send(uplink->stream, encoded);
  rw_buffer_unref(encoded);
}

void rw_talk_hello(rw_uplink *uplink) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_new(arena);
  rankwire_v1_Hello *hello = rankwire_v1_FromWorker_mutable_hello(message, arena);
  rankwire_v1_Hello_set_job(hello, rw_view(rw_credentials_self(uplink->node->credentials)->job));
  rw_worker_to_wire(&uplink->self.worker, rankwire_v1_Hello_mutable_worker(hello, arena), arena);
  rankwire_v1_Hello_set_world_size(hello, uplink->self.world_size);
  rankwire_v1_Hello_set_instance(hello, uplink->self.instance);
  rankwire_v1_Hello_set_group(hello, uplink->self.group);
  rankwire_v1_Hello_set_received(hello, rw_session_report(&uplink->session));
  const rw_settings *settings = &uplink->node->settings;
  rankwire_v1_Hello_set_heartbeat_timeout(hello, rw_seconds(settings->heartbeat_timeout));
  rankwire_v1_Hello_set_stall_timeout(hello, rw_seconds(settings->stall_timeout));
  rankwire_v1_Hello_set_progress_name(hello, rw_view(settings->progress_name));
  rankwire_v1_Hello_set_bulk(hello, uplink->self.bulk);
  rankwire_v1_Hello_set_join_running(hello, uplink->self.join_running);
  rankwire_v1_Hello_set_launch(hello, rw_view(uplink->self.launch.id));
  rankwire_v1_Hello_set_by_hand(hello, uplink->self.launch.by_hand);
  send_once(uplink, message, arena);
}

void rw_talk_beat(rw_uplink *uplink) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_new(arena);
  rankwire_v1_Beat *beat = rankwire_v1_FromWorker_mutable_beat(message, arena);
  rankwire_v1_Beat_set_received(beat, rw_session_report(&uplink->session));
  uplink->events->beat(uplink, beat, arena);
  send_once(uplink, message, arena);
  uplink->beat_at = uplink->watch.awake + uplink->interval;
  uplink->beat_unanswered = true;
}

void rw_uplink_send(rw_uplink *uplink, rw_buffer *message) {
  rw_session_keep(&uplink->session, message);
  if (uplink->welcomed) {
    rw_parcel_send(uplink->stream, message);
  }
}

void rw_uplink_end(rw_uplink *uplink) {
  uplink->ended = true;
  if (uplink->stream != NULL) {
    rw_stream_cancel(uplink->stream);
  }
}

void rw_talk_end(rw_uplink *uplink, const rw_error *refusal, const char *cause) {
  if (!uplink->ended) {
    rw_uplink_end(uplink);
    uplink->events->ended(uplink, refusal, cause);
  }
}

static void take_pace(rw_uplink *uplink, const rankwire_v1_Pace *pace) {
  rw_time timeout = pace == NULL ? RW_NEVER : rw_span(rankwire_v1_Pace_heartbeat_timeout(pace));
  if (timeout != RW_NEVER) {
    rw_time spacing = rw_span(rankwire_v1_Pace_heartbeat_spacing(pace));
    uplink->node->patience = RW_MAX(timeout, uplink->node->patience);
    uplink->interval = RW_MAX(usual_interval(uplink), RW_MIN(spacing, timeout / RW_SPACINGS));
  }
}

static bool take_welcome(rw_uplink *uplink, const rankwire_v1_Welcome *welcome) {
  if (!rw_session_confirm(&uplink->session, rankwire_v1_Welcome_received(welcome))) {
    return false;
  }
  uplink->welcomed = true;
  uplink->joined = true;
  uplink->beat_unanswered = false;
  uplink->turned_away = false;
  uplink->over_quota = false;
  uplink->attempts = 0;
  uplink->has_queued = false;
  uplink->rejections = 0;
  uplink->self.group = rankwire_v1_Welcome_group(welcome);
  uplink->self.instance = rankwire_v1_Welcome_instance(welcome);
  uplink->in_rank_zero = rankwire_v1_Welcome_in_rank_zero(welcome);
  uplink->max_value = rankwire_v1_Welcome_max_value(welcome);
  take_pace(uplink, rankwire_v1_Welcome_pace(welcome));
  const rw_kept_message *kept = NULL;
  STAILQ_FOREACH (kept, &uplink->session.kept, next) {
    rw_parcel_send(uplink->stream, kept->message);
  }
  uplink->events->attempted(uplink);
  if (has_standbys(uplink) && !is_durable(uplink)) {
    rw_error error;
    rw_fail(&error, RW_INVALID_ARGUMENT,
            "the coordinator at %s runs without --etcd, so the others that are listed cannot stand "
            "in for it: list it alone, or give them all one etcd",
            rw_address_format(&uplink->self.coordinator).text);
    rw_talk_end(uplink, &error, NULL);
  }
  return true;
}

static bool take_beat(rw_uplink *uplink, const rankwire_v1_Beat *beat) {
  uplink->beat_unanswered = false;
  take_pace(uplink, rankwire_v1_Beat_pace(beat));
  return rw_session_confirm(&uplink->session, rankwire_v1_Beat_received(beat));
}

static void take_refusal(rw_uplink *uplink, const rankwire_v1_Failure *refusal) {
  rw_error error;
  if (rw_error_from_wire(refusal, &error) == RW_UNAVAILABLE) {
    uplink->refused = true;
    uplink->rejections = 0;
    rw_text_copy(uplink->last_failure, sizeof uplink->last_failure, error.message);
  } else {
    rw_talk_end(uplink, &error, NULL);
  }
}

static void take_removal(rw_uplink *uplink, const rankwire_v1_Failure *removal) {
  rw_error error;
  rw_error_from_wire(removal, &error);
  uplink->removed = true;
  rw_talk_end(uplink, &error, NULL);
}

/* False if the message makes no sense. */
static bool take(rw_uplink *uplink, const rankwire_v1_ToWorker *message, size_t size,
                 upb_Arena **arena) {
  switch (rankwire_v1_ToWorker_kind_case(message)) {
    case rankwire_v1_ToWorker_kind_refusal:
      take_refusal(uplink, rankwire_v1_ToWorker_refusal(message));
      return true;
    case rankwire_v1_ToWorker_kind_removal:
      take_removal(uplink, rankwire_v1_ToWorker_removal(message));
      return true;
    case rankwire_v1_ToWorker_kind_welcome:
      return !uplink->welcomed && take_welcome(uplink, rankwire_v1_ToWorker_welcome(message));
    case rankwire_v1_ToWorker_kind_beat:
      return take_beat(uplink, rankwire_v1_ToWorker_beat(message));
    default:
      if (rw_session_receive(&uplink->session, size)) {
        rw_talk_beat(uplink);
      }
      uplink->events->received(uplink, message, arena);
      return uplink->welcomed;
  }
}

bool rw_talk_received(void *context, const grpc_byte_buffer *slices) {
  rw_uplink *uplink = context;
  if (slices == NULL) {
    return false;
  }
  rw_parcel *parcel = &uplink->parcel;
  rw_parcel_state state = rw_parcel_add(parcel, slices, &(rw_parcel_terms){.limit = INT32_MAX});
  upb_StringView bytes = parcel->bytes;
  const rankwire_v1_ToWorker *message =
      state != RW_PARCEL_WHOLE
          ? NULL
          : rankwire_v1_ToWorker_parse_ex(bytes.data, bytes.size, NULL,
                                          kUpb_DecodeOption_AliasString, parcel->arena);
  pthread_mutex_lock(uplink->lock);
  if (!uplink->ended && state != RW_PARCEL_PARTIAL &&
      (message == NULL || !take(uplink, message, bytes.size, &parcel->arena))) {
    rw_error error;
    rw_fail(&error, RW_INTERNAL, "the coordinator broke the protocol of the control stream");
    rw_talk_end(uplink, &error, NULL);
  }
  if (uplink->welcomed && !uplink->self.bulk) {
    rw_watch_heard(&uplink->watch, &uplink->pulse);
    uplink->path_probed = false;
  }
  pthread_mutex_unlock(uplink->lock);
  if (state != RW_PARCEL_PARTIAL) {
    rw_parcel_clear(parcel);
  }
  return true;
}
