/* The state machine of a worker's control stream. */
#include "coordinator/client/protocol.h"

#include <string.h>

#include "common/base/assert.h"
#include "common/base/text.h"
#include "common/grpc/stream.h"
#include "common/membership/features.h"
#include "common/membership/proto_conversions.h"
#include "common/tls/handshake_errors.h"

/* Where each state may lead, besides to a final one. */
#define TO(state) (1U << RW_PROTOCOL_##state)
static const unsigned transitions[RW_PROTOCOL_STOPPED] = {
    [RW_PROTOCOL_IDLE] = TO(BACKOFF),
    [RW_PROTOCOL_BACKOFF] = TO(CONNECTING),
    [RW_PROTOCOL_CONNECTING] = TO(READY) | TO(BACKOFF) | TO(DRAINING) | TO(CHECKING_TLS),
    [RW_PROTOCOL_READY] = TO(BACKOFF) | TO(DRAINING),
    [RW_PROTOCOL_DRAINING] = TO(BACKOFF),
    [RW_PROTOCOL_CHECKING_TLS] = TO(BACKOFF)};
static const unsigned states_with_stream = TO(CONNECTING) | TO(READY) | TO(DRAINING);

/* Between attempts to connect: short at first, since a job's workers start together. */
static const rw_time first_backoff = 10 * RW_MILLISECOND;
static const rw_time max_backoff = 320 * RW_MILLISECOND;
/* With etcd, another coordinator may lead once the lease of a silent one has run out. */
static const rw_time lease_time = 3 * RW_SECOND;
/* How long to wait for a Welcome, if there are standbys to try. */
static const rw_time failover_connect_timeout = 2 * RW_SECOND;
/* More handshakes than this at once time out, and starve the heartbeats of those who are in. */
enum { DIALS_AT_ONCE = 1000 };

/* Why the coordinator's port is probed. A probe in a silence adds its number. */
enum { PROBE_AFTER_BREAK, PROBE_IN_SILENCE };

#define LOG_DEBUG(self, format, ...)                                                            \
  (self)->actions->log(RW_LOG_DEBUG, "%s's %s stream to the coordinator at %s: " format,        \
                       (self)->hello.worker.info.name, (self)->hello.bulk ? "bulk" : "control", \
                       rw_address_format(&(self)->hello.coordinator).text, __VA_ARGS__)

static bool is_durable(const rw_protocol *self) { return self->hello.group != 0; }

static bool is_overloaded(const rw_protocol *self) {
  return self->actions->host_is_overloaded != NULL && self->actions->host_is_overloaded();
}

static rw_time usual_interval(const rw_protocol *self) {
  return rw_heartbeat_interval(self->paced_timeout);
}

/* How long this many workers take to get in, beyond those that may dial at once. */
static rw_time queueing_time(int32_t workers) {
  return RW_MAX(workers - DIALS_AT_ONCE, 0) * RW_HANDSHAKE_TIME;
}

/* The first workers of a large job dial in the order of their ranks. */
static bool is_queueing(const rw_protocol *self) {
  return !self->joined && !self->hello.bulk && !self->hello.join_running && !self->hello.from_table;
}

static void enter(rw_protocol *self, rw_protocol_state next) {
  RW_ASSERT(!rw_protocol_has_ended(self));
  RW_ASSERT(next >= RW_PROTOCOL_STOPPED || (transitions[self->state] & (1U << next)) != 0);
  self->state = next;
}

static void cancel_stream(rw_protocol *self) {
  if ((states_with_stream & (1U << self->state)) != 0) {
    self->actions->cancel(self);
  }
}

static void end(rw_protocol *self, rw_protocol_state final, const rw_error *reason) {
  LOG_DEBUG(self, "giving up: %s", reason->message);
  cancel_stream(self);
  enter(self, final);
  self->events->ended(self, reason);
}

/* Ends with an error that is made as by rw_fail. */
#define END(self, final, ...)      \
  do {                             \
    rw_error reason;               \
    rw_fail(&reason, __VA_ARGS__); \
    end(self, final, &reason);     \
  } while (0)

static void set_last_failure(rw_protocol *self, const char *text) {
  rw_text_copy(self->last_failure, sizeof self->last_failure, text);
}

/* Sends a message that is not counted or kept, and takes over `arena`. */
static void send_once(rw_protocol *self, const rankwire_v1_FromWorker *message, upb_Arena *arena) {
  rw_buffer *encoded = rw_message_encode(message, &rankwire__v1__FromWorker_msg_init, arena);
  self->actions->send(self, encoded);
  rw_buffer_unref(encoded);
}

static void send_hello(rw_protocol *self) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_new(arena);
  rankwire_v1_Hello *hello = rankwire_v1_FromWorker_mutable_hello(message, arena);
  rankwire_v1_Hello_set_job(hello, rw_view(self->job));
  rw_worker_to_wire(&self->hello.worker, rankwire_v1_Hello_mutable_worker(hello, arena), arena);
  rankwire_v1_Hello_set_world_size(hello, self->hello.world_size);
  rankwire_v1_Hello_set_instance(hello, self->hello.instance);
  rankwire_v1_Hello_set_group(hello, self->hello.group);
  rankwire_v1_Hello_set_received(hello, rw_session_report(&self->session));
  rankwire_v1_Hello_set_heartbeat_timeout(hello, rw_seconds(self->settings->heartbeat_timeout));
  rankwire_v1_Hello_set_outage_timeout(hello, rw_seconds(self->settings->outage_timeout));
  rankwire_v1_Hello_set_join_timeout(hello, rw_seconds(self->settings->join_timeout));
  rankwire_v1_Hello_set_stall_timeout(hello, rw_seconds(self->settings->stall_timeout));
  rankwire_v1_Hello_set_progress_name(hello, rw_view(self->settings->progress_name));
  rankwire_v1_Hello_set_bulk(hello, self->hello.bulk);
  rankwire_v1_Hello_set_join_running(hello, self->hello.join_running);
  rankwire_v1_Hello_set_unnamed(hello, self->hello.unnamed);
  rankwire_v1_Hello_set_launch(hello, rw_view(self->hello.launch.id));
  rankwire_v1_Hello_set_by_hand(hello, self->hello.launch.by_hand);
  rankwire_v1_Hello_set_version(hello, rw_view(RW_VERSION));
  rankwire_v1_Hello_set_features(hello, RW_FEATURES);
  send_once(self, message, arena);
}

static void send_beat(rw_protocol *self) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_new(arena);
  rankwire_v1_Beat *beat = rankwire_v1_FromWorker_mutable_beat(message, arena);
  rankwire_v1_Beat_set_received(beat, rw_session_report(&self->session));
  if (!self->hello.bulk && self->events->beat != NULL) {
    self->events->beat(self, beat, arena);
  }
  send_once(self, message, arena);
  self->beat_at = self->detector.last_tick + self->limits.interval;
  self->beat_unanswered = true;
}

/* An attempt can go unanswered while the next would succeed, and meanwhile each end takes the other
 * for frozen. So a worker that has joined tries again within its heartbeat timeout, unless the
 * handshake is merely short of CPU. */
static rw_time dial_timeout(const rw_protocol *self) {
  if (self->endpoints > 1) {
    return failover_connect_timeout;
  }
  rw_time timeout = RW_MIN(self->settings->connect_timeout, RW_NEVER / 2);
  if (!self->joined || is_overloaded(self)) {
    return timeout;
  }
  return RW_MIN(timeout, (self->limits.heartbeat_timeout / 4) << RW_MIN(self->overdue_dials, 8));
}

static void dial(rw_protocol *self) {
  rw_time timeout = dial_timeout(self);
  enter(self, RW_PROTOCOL_CONNECTING);
  if (self->returning) {
    self->hello.coordinator = self->leader;
  }
  self->deadline = self->detector.awake + timeout + (self->hello.world_size * RW_HANDSHAKE_TIME);
  self->attempts++;
  self->returning = false;
  LOG_DEBUG(self, "dialling (attempt %d), with a Hello to %s job \"%s\"", self->attempts,
            self->joined || self->hello.bulk ? "resume" : "join", self->job);
  self->actions->dial(self);
  send_hello(self);
}

/* Plans the next attempt. `refusal` says that a coordinator has just given `last_failure`. */
static void back_off(rw_protocol *self, rw_status code, const char *details, bool refusal) {
  const char *cause = code == RW_OK ? "it hung up" : rw_stream_failure_cause(details);
  enter(self, RW_PROTOCOL_BACKOFF);
  LOG_DEBUG(self, "closed: %s", refusal ? self->last_failure : cause);
  /* What a standby has said explains more than that another is down. */
  self->failure_is_refusal = refusal || (self->failure_is_refusal && self->endpoints > 1);
  if (code == RW_RESOURCE_EXHAUSTED) {
    set_last_failure(self, details);
  }
  if (!self->failure_is_refusal && code != RW_CANCELLED && !self->hello.bulk &&
      strstr(cause, "timed out") == NULL) {
    set_last_failure(self, cause);
    /* Before the join, a port that hangs up may be a proxy with nothing behind it yet. */
    if (self->joined) {
      self->actions->probe(self, &self->hello.coordinator, true, PROBE_AFTER_BREAK);
    }
  }
  rw_time backoff = RW_MIN(first_backoff << RW_MIN(self->attempts, 8), max_backoff);
  backoff = RW_MIN(backoff, usual_interval(self));
  if (is_queueing(self)) {
    /* The same for all, which keeps them apart for when the coordinator comes up. */
    backoff = RW_MAX(backoff, queueing_time(self->hello.world_size));
  }
  backoff /= (rw_time)RW_MAX(self->endpoints, 1);
  /* A stream that merely broke gets a second try at the same coordinator. */
  if (self->returning) {
    backoff = 0;
  } else if (self->endpoints > 0 && (self->attempts > 0 || code == RW_CANCELLED)) {
    self->hello.coordinator = self->actions->next_endpoint(self);
    if (self->endpoints > 1) {
      LOG_DEBUG(self, "turning to this one of %zu, which may lead", self->endpoints);
    }
    /* The whole job is probably moving to a new leader. Workers dial it in rank order, and it
     * extends its deadline for that. */
    if (is_durable(self) && !self->has_queued) {
      self->has_queued = true;
      backoff += queueing_time(self->hello.worker.info.rank);
    }
  }
  self->deadline = self->detector.awake + backoff;
  self->actions->set_timer(self, RW_MIN(backoff, self->detector.period));
}

/* One standby with a bad certificate must not end a job that the others could serve. */
static void take_rejection(rw_protocol *self, rw_status code, const char *text) {
  if (self->hello.bulk ? is_durable(self) : ++self->rejections < self->endpoints) {
    set_last_failure(self, text);
    back_off(self, code, text, true);
  } else {
    END(self, RW_PROTOCOL_FAILED, code, "%s", text);
  }
}

void rw_protocol_closed(rw_protocol *self, rw_status code, const char *details,
                        const rw_error *tls_error) {
  if (rw_protocol_has_ended(self)) {
    return;
  }
  RW_ASSERT((states_with_stream & (1U << self->state)) != 0);
  bool joining = !self->joined && !self->hello.bulk;
  /* A quota ends a join. A worker that has joined has more to lose, and tries again. */
  bool rejected = rw_stream_was_rejected(code) || (joining && code == RW_RESOURCE_EXHAUSTED);
  if (rejected && !self->joined) {
    END(self, RW_PROTOCOL_FAILED, code, "%s", details);
  } else if (rejected) {
    take_rejection(self, code, details);
  } else if (tls_error != NULL) {
    take_rejection(self, tls_error->code, tls_error->message);
  } else if (joining && self->state == RW_PROTOCOL_CONNECTING &&
             rw_handshake_was_dropped(details)) {
    enter(self, RW_PROTOCOL_CHECKING_TLS);
    self->actions->check_tls(self, details);
  } else {
    /* A job that runs waits for this coordinator to come back. A join should fail quickly. */
    self->rejections = self->joined ? 0 : self->rejections;
    back_off(self, code, details, self->state == RW_PROTOCOL_DRAINING);
    self->events->attempted(self, code);
  }
}

void rw_protocol_tls_checked(rw_protocol *self, const char *details, const rw_error *tls_error) {
  RW_ASSERT(self->state == RW_PROTOCOL_CHECKING_TLS || rw_protocol_has_ended(self));
  if (self->state == RW_PROTOCOL_CHECKING_TLS && tls_error != NULL) {
    take_rejection(self, tls_error->code, tls_error->message);
  } else if (self->state == RW_PROTOCOL_CHECKING_TLS) {
    back_off(self, RW_UNAVAILABLE, details, false);
    self->events->attempted(self, RW_UNAVAILABLE);
  }
}

/* After an outage, TCP may take as long again to repeat a segment or a SYN. */
static void return_to_leader(rw_protocol *self) {
  LOG_DEBUG(self, "%s answers again", rw_address_format(&self->leader).text);
  self->returning = true;
  self->overdue_dials = 0;
  if (self->state == RW_PROTOCOL_BACKOFF) {
    dial(self);
  } else {
    cancel_stream(self);
  }
}

/* A refusal is left to the next dial, which meets it too. */
static void take_probe_in_silence(rw_protocol *self, uint64_t number, rw_probe_result result) {
  if (number <= self->newest_result || rw_protocol_has_ended(self)) {
    return;
  }
  /* A probe that a later one overtakes has not got through. */
  if (result == RW_PROBE_UNKNOWN || number > self->newest_result + 1) {
    rw_reachability_record(&self->host, false, self->detector.awake);
  }
  self->newest_result = number;
  if (result == RW_PROBE_ANSWERED) {
    if (self->host.state == RW_HOST_UNREACHABLE) {
      return_to_leader(self);
    }
    rw_reachability_record(&self->host, true, self->detector.awake);
  }
}

void rw_protocol_probed(rw_protocol *self, uint64_t token, rw_probe_result result) {
  if (token > PROBE_IN_SILENCE) {
    take_probe_in_silence(self, token - PROBE_IN_SILENCE, result);
  } else if (token == PROBE_AFTER_BREAK && result == RW_PROBE_REFUSED && !is_durable(self) &&
             self->state != RW_PROTOCOL_READY && !rw_protocol_has_ended(self)) {
    END(self, RW_PROTOCOL_COORDINATOR_GONE, RW_UNAVAILABLE,
        "its process has ended, or has closed its port");
  }
}

/* A job does not raise its timeout to a guest's, which must then keep up. */
static void quicken(rw_protocol *self, rw_time timeout) {
  self->paced_timeout = self->limits.heartbeat_timeout = timeout;
  self->detector.period = rw_heartbeat_tick(timeout);
  self->beat_at = 0;
  self->actions->set_timer(self, self->detector.period);
}

static void take_pace(rw_protocol *self, const rankwire_v1_Pace *pace) {
  rw_time timeout = pace == NULL ? RW_NEVER : rw_span(rankwire_v1_Pace_heartbeat_timeout(pace));
  if (timeout >= 10 * RW_MILLISECOND && timeout < self->paced_timeout) {
    quicken(self, timeout);
  }
  if (timeout != RW_NEVER) {
    rw_time spacing = rw_span(rankwire_v1_Pace_heartbeat_spacing(pace));
    rw_silence_limits *limits = &self->limits;
    limits->heartbeat_timeout = RW_MAX(timeout, limits->heartbeat_timeout);
    rw_time outage = RW_MIN(rw_span(rankwire_v1_Pace_outage_timeout(pace)), RW_NEVER / 4);
    limits->outage_timeout = RW_MAX(outage, limits->heartbeat_timeout);
    limits->interval = RW_MAX(usual_interval(self), RW_MIN(spacing, timeout / RW_SPACINGS));
  }
}

/* A job that runs has met an old standby, and waits for a newer one to lead. A worker that joins
 * fails, and is soon found lost. It must not ask to leave instead: version 0.1.0 would then tell
 * the job's other workers to try again, until their join timeout. */
static void decline_old_coordinator(rw_protocol *self, upb_StringView version) {
  rw_error error = rw_error_of(
      RW_FAILED_PRECONDITION,
      "the coordinator is version %s, which is too old for this worker's " RW_VERSION
      ": upgrade the coordinator first; or, if it lives in rank 0 or a launcher, run one "
      "release on all hosts",
      rw_version_read(version).text);
  if (self->joined || self->hello.bulk) {
    set_last_failure(self, error.message);
    enter(self, RW_PROTOCOL_DRAINING);
    cancel_stream(self);
  } else {
    end(self, RW_PROTOCOL_FAILED, &error);
  }
}

static bool take_welcome(rw_protocol *self, const rankwire_v1_Welcome *welcome) {
  if ((RW_FEATURES_OF_COORDINATOR & ~rankwire_v1_Welcome_features(welcome)) != 0) {
    decline_old_coordinator(self, rankwire_v1_Welcome_version(welcome));
    return true;
  }
  if (!rw_session_confirm(&self->session, rankwire_v1_Welcome_received(welcome))) {
    return false;
  }
  enter(self, RW_PROTOCOL_READY);
  LOG_DEBUG(self, "%s by a Welcome of version %.*s; requests to send: %d",
            self->joined ? "resumed" : "opened", RW_VIEW(rankwire_v1_Welcome_version(welcome)),
            (int)(self->session.sent - self->session.confirmed));
  self->joined = true;
  self->leader = self->hello.coordinator;
  self->beat_unanswered = false;
  self->failure_is_refusal = false;
  self->has_queued = false;
  self->attempts = 0;
  self->overdue_dials = 0;
  self->rejections = 0;
  self->hello.group = rankwire_v1_Welcome_group(welcome);
  self->hello.instance = rankwire_v1_Welcome_instance(welcome);
  self->in_rank_zero = rankwire_v1_Welcome_in_rank_zero(welcome);
  self->max_value = rankwire_v1_Welcome_max_value(welcome);
  take_pace(self, rankwire_v1_Welcome_pace(welcome));
  STAILQ_EACH (kept, &self->session.kept, next) {
    self->actions->send(self, kept->message);
  }
  self->events->attempted(self, RW_OK);
  if (self->endpoints > 1 && !is_durable(self) && !rw_protocol_has_ended(self)) {
    END(self, RW_PROTOCOL_FAILED, RW_INVALID_ARGUMENT,
        "the coordinator at %s runs without --etcd, so the others that are listed cannot stand in "
        "for it: list it alone, or give them all one etcd",
        rw_address_format(&self->hello.coordinator).text);
  }
  return true;
}

/* False if the message breaks the protocol. */
static bool take(rw_protocol *self, const rankwire_v1_ToWorker *message, size_t size,
                 upb_Arena **arena) {
  rw_error error;
  switch (rankwire_v1_ToWorker_kind_case(message)) {
    case rankwire_v1_ToWorker_kind_refusal:
      if (rw_error_from_wire(rankwire_v1_ToWorker_refusal(message), &error) == RW_UNAVAILABLE) {
        enter(self, RW_PROTOCOL_DRAINING);
        self->rejections = 0;
        set_last_failure(self, error.message);
      } else {
        end(self, RW_PROTOCOL_FAILED, &error);
      }
      return true;
    case rankwire_v1_ToWorker_kind_removal:
      rw_error_from_wire(rankwire_v1_ToWorker_removal(message), &error);
      end(self, RW_PROTOCOL_JOB_REMOVED, &error);
      return true;
    case rankwire_v1_ToWorker_kind_welcome:
      return self->state == RW_PROTOCOL_CONNECTING &&
             take_welcome(self, rankwire_v1_ToWorker_welcome(message));
    case rankwire_v1_ToWorker_kind_beat: {
      const rankwire_v1_Beat *beat = rankwire_v1_ToWorker_beat(message);
      self->beat_unanswered = false;
      if (rankwire_v1_Beat_behind(beat)) {
        self->limits.overloaded_at = self->detector.awake;
      }
      take_pace(self, rankwire_v1_Beat_pace(beat));
      if (self->events->heard_beat != NULL) {
        self->events->heard_beat(self, beat);
      }
      return rw_session_confirm(&self->session, rankwire_v1_Beat_received(beat));
    }
    default:
      if (self->state != RW_PROTOCOL_READY) {
        return false;
      }
      if (rw_session_receive(&self->session, size)) {
        send_beat(self);
      }
      self->events->received(self, message, arena);
      return true;
  }
}

void rw_protocol_heard(rw_protocol *self) {
  if (self->state == RW_PROTOCOL_READY && !self->hello.bulk) {
    rw_detector_heard(&self->detector, &self->liveness);
    self->host = (rw_reachability){0};
    self->newest_result = self->probes_started;
  }
}

void rw_protocol_receive(rw_protocol *self, const rankwire_v1_ToWorker *message, size_t size,
                         upb_Arena **arena) {
  if (self->state == RW_PROTOCOL_CONNECTING || self->state == RW_PROTOCOL_READY) {
    if (message == NULL || !take(self, message, size, arena)) {
      END(self, RW_PROTOCOL_FAILED, RW_INTERNAL,
          "the coordinator broke the protocol of the control stream");
    }
    rw_protocol_heard(self);
  }
}

/* How much rarer a large job's heartbeats are. */
static rw_time extra_interval(const rw_protocol *self) {
  return self->limits.interval - usual_interval(self);
}

static rw_time lateness_of(const rw_protocol *self) {
  return rw_detector_silence(&self->detector, &self->liveness) - extra_interval(self);
}

/* The leader of a large job is late whenever it sends a table, and to leave it then would make it
 * later. */
static bool probes_in_silence(const rw_protocol *self) {
  return self->joined && !self->hello.bulk && (!is_durable(self) || extra_interval(self) == 0);
}

/* Each probe sends a SYN of its own, so the end of an outage shows within half an interval. */
static void probe_if_due(rw_protocol *self) {
  rw_time period = rw_silence_probe_period(&self->limits);
  bool answers = self->host.state == RW_HOST_ANSWERS && self->newest_result == self->probes_started;
  rw_time pause = answers ? period : self->limits.interval / 2;
  if (lateness_of(self) > period && self->detector.awake - self->probed_at >= pause) {
    self->probed_at = self->detector.awake;
    if (is_overloaded(self)) {
      self->limits.overloaded_at = self->detector.awake;
    }
    self->actions->probe(self, &self->leader, false, PROBE_IN_SILENCE + ++self->probes_started);
  }
}

/* Why to give a READY stream up for a new one, or NULL. If its host answers, the coordinator is
 * only slow, and a handshake would cost it more than a heartbeat. */
static const char *judge_stream(const rw_protocol *self) {
  rw_time timeout = self->limits.heartbeat_timeout;
  rw_time lateness = lateness_of(self);
  if (probes_in_silence(self) && self->host.state != RW_HOST_ANSWERS && lateness > timeout / 2) {
    return "it is silent, and so is its port";
  }
  return is_durable(self) &&
                 lateness > RW_MIN(lease_time + (RW_SPACINGS * extra_interval(self)), timeout)
             ? "it is silent, and another may lead by now"
             : NULL;
}

/* The timeout after which the coordinator's silence has just become too long; or 0. */
static rw_time judge_coordinator(rw_protocol *self) {
  rw_silence_limits limits = self->limits;
  if (is_durable(self)) {
    bool overdue = rw_detector_take_overdue(&self->detector, limits.heartbeat_timeout) != NULL;
    return overdue ? limits.heartbeat_timeout : 0;
  }
  if (!self->liveness.watched) {
    return 0;
  }
  rw_time silence = rw_detector_silence(&self->detector, &self->liveness);
  rw_time timeout = rw_silence_verdict(&limits, &self->host, silence, self->detector.awake);
  /* It may have been suspended with us, and be resumed after all the workers. What we read in the
   * first interval may have been sent before. */
  if (timeout != 0 && self->resumed_at != 0 &&
      self->liveness.heard <= self->resumed_at + limits.interval) {
    rw_time in_turn = rw_span(limits.workers * rw_seconds(limits.heartbeat_timeout));
    timeout = RW_MAX(timeout, RW_MIN(in_turn, self->settings->join_timeout));
    return self->detector.awake - self->resumed_at > timeout ? timeout : 0;
  }
  return timeout;
}

static void tick_ready(rw_protocol *self, rw_time now) {
  const char *trouble = self->hello.bulk ? NULL : judge_stream(self);
  /* A coordinator that has not answered the last heartbeat gets only as many as the timeout needs.
   * At the usual rate, one that is short of CPU would fall ever further behind. */
  rw_time delay = self->beat_unanswered
                      ? (self->limits.heartbeat_timeout / RW_SPACINGS) - self->limits.interval
                      : 0;
  if (trouble != NULL) {
    LOG_DEBUG(self, "cancelling: %s", trouble);
    cancel_stream(self);
  } else if (now >= self->beat_at + RW_MAX(delay, 0)) {
    send_beat(self);
  }
}

void rw_protocol_tick(rw_protocol *self, rw_time now) {
  if (rw_protocol_has_ended(self)) {
    return;
  }
  self->actions->set_timer(self, self->detector.period);
  bool was_stopped = now - self->limits.heartbeat_timeout > self->detector.last_tick;
  rw_detector_tick(&self->detector, now);
  rw_time awake = self->detector.awake;
  self->resumed_at = was_stopped ? awake : self->resumed_at;
  /* Where hundreds of threads compete for the cores, ours may be seconds behind with its reading.
   */
  if (self->state == RW_PROTOCOL_READY && !self->hello.bulk &&
      lateness_of(self) > rw_silence_probe_period(&self->limits) &&
      self->actions->has_unread(self)) {
    self->limits.overloaded_at = awake;
    rw_protocol_heard(self);
  }
  if (probes_in_silence(self)) {
    probe_if_due(self);
  }
  rw_time expired = judge_coordinator(self);
  if (expired != 0 && is_durable(self)) {
    /* Once for a job is enough for its log. */
    self->actions->log(
        self->hello.worker.info.rank == 0 ? RW_LOG_WARNING : RW_LOG_INFO,
        "no coordinator has served this job for %g s (%s): calls go on, and coordination waits",
        rw_seconds(expired), self->last_failure);
  } else if (expired != 0) {
    END(self, RW_PROTOCOL_COORDINATOR_GONE, RW_UNAVAILABLE, "it was silent for %g s%s",
        rw_seconds(expired),
        self->host.state == RW_HOST_UNREACHABLE ? ", and its host does not answer" : "");
  } else if (self->state == RW_PROTOCOL_READY) {
    tick_ready(self, now);
  } else if (self->state == RW_PROTOCOL_BACKOFF && awake >= self->deadline) {
    dial(self);
  } else if (awake > self->deadline) {
    self->overdue_dials++;
    cancel_stream(self);
  }
}

void rw_protocol_start(rw_protocol *self, rw_time now) {
  self->paced_timeout = self->settings->heartbeat_timeout;
  enter(self, RW_PROTOCOL_BACKOFF);
  self->deadline = is_queueing(self) ? queueing_time(self->hello.worker.info.rank) : 0;
  self->limits =
      (rw_silence_limits){self->settings->heartbeat_timeout, self->settings->outage_timeout,
                          usual_interval(self), .workers = self->hello.world_size};
  set_last_failure(self, "it has not answered");
  rw_session_init(&self->session);
  rw_detector_init(&self->detector, rw_heartbeat_tick(self->limits.heartbeat_timeout));
  rw_protocol_tick(self, now);
}

void rw_protocol_stop(rw_protocol *self) {
  if (!rw_protocol_has_ended(self)) {
    cancel_stream(self);
    enter(self, RW_PROTOCOL_STOPPED);
  }
}

void rw_protocol_send(rw_protocol *self, rw_buffer *message) {
  RW_ASSERT(self->state != RW_PROTOCOL_IDLE && !rw_protocol_has_ended(self));
  rw_session_keep(&self->session, message);
  if (self->state == RW_PROTOCOL_READY) {
    self->actions->send(self, message);
  }
}

rw_time rw_protocol_user_timeout(const rw_protocol *self) {
  /* Before the first Welcome, a large job's timeout is known only from its size. */
  rw_time timeout = RW_MAX(self->limits.heartbeat_timeout,
                           RW_SPACINGS * rw_heartbeat_spacing(self->hello.world_size));
  return RW_MAX(self->hello.bulk ? timeout : timeout / 2, RW_SECOND);
}

void rw_protocol_redirect(rw_protocol *self, const rw_address *coordinator) {
  self->hello.coordinator = *coordinator;
  cancel_stream(self);
}
