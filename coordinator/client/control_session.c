#include "coordinator/client/control_session.h"

#include <grpc/support/string_util.h>
#include <stdio.h>

#include "common/base/error.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/text.h"
#include "common/grpc/methods.h"
#include "common/tls/handshake_errors.h"
#include "coordinator/client/protocol.h"

/* Between attempts to connect: short at first, since a job's workers start together. */
static const rw_time first_backoff = 10 * RW_MILLISECOND;
static const rw_time max_backoff = 320 * RW_MILLISECOND;

/* With etcd, another coordinator may lead once the lease of a silent one has run out. */
static const rw_time lease_time = 3 * RW_SECOND;
/* What a coordinator that has standbys gets, to let us in. */
static const rw_time turn_time = 2 * RW_SECOND;
/* More handshakes than this at once time out, and starve the heartbeats of those who are in. */
enum { DIALS_AT_ONCE = 1000 };

/* Why the coordinator's port is probed. */
enum { PROBE_BEFORE_JOIN, PROBE_AFTER_BREAK, PROBE_IN_SILENCE };

/* How long this many workers take to get in, beyond those that may dial at once. */
static rw_time queueing_time(int32_t workers) {
  return RW_MAX(workers - DIALS_AT_ONCE, 0) * RW_HANDSHAKE_TIME;
}

/* The first workers of a large job dial in the order of their ranks. */
static bool is_queueing(const rw_control_session *control_session) {
  const rw_hello *self = &control_session->self;
  return !control_session->joined && !self->bulk && !self->join_running && !self->from_table;
}

static void on_probed(void *context, uint64_t reason, rw_probe_result result) {
  rw_control_session *control_session = context;
  rw_lock(control_session->lock);
  if (reason == PROBE_IN_SILENCE) {
    control_session->path_works = result == RW_PROBE_ANSWERED;
  } else if (reason == PROBE_AFTER_BREAK && result == RW_PROBE_REFUSED &&
             !control_session->welcomed && !is_durable(control_session)) {
    rw_protocol_end(control_session, NULL, "its process has ended, or has closed its port");
  } else if (result != RW_PROBE_ANSWERED) {
    control_session->rebuffed_since = RW_NEVER;
  } else if (control_session->rebuffed_since == RW_NEVER) {
    control_session->rebuffed_since = control_session->watch.awake;
  }
  rw_unlock(control_session->lock);
}

static void plan_retry(rw_control_session *control_session, rw_status code, const char *details) {
  /* What a standby has said explains more than that another is down. */
  bool explained = control_session->turned_away && has_standbys(control_session);
  control_session->turned_away = control_session->refused || explained;
  control_session->over_quota = code == RW_RESOURCE_EXHAUSTED;
  if (control_session->over_quota) {
    rw_text_copy(control_session->last_failure, sizeof control_session->last_failure, details);
  }
  if (control_session->turned_away || code == RW_CANCELLED || control_session->self.bulk) {
    control_session->rebuffed_since = RW_NEVER;
  } else {
    rw_text_copy(control_session->last_failure, sizeof control_session->last_failure,
                 code == RW_OK ? "it hung up" : rw_stream_failure_cause(details));
    rw_prober_start(control_session->prober, &control_session->self.coordinator,
                    control_session->joined,
                    control_session->joined ? PROBE_AFTER_BREAK : PROBE_BEFORE_JOIN);
  }
  rw_time backoff = RW_MIN(first_backoff << RW_MIN(control_session->attempts, 8), max_backoff);
  backoff = RW_MIN(backoff, usual_interval(control_session));
  if (is_queueing(control_session)) {
    /* The same for all, which keeps them apart for when the coordinator comes up. */
    backoff = RW_MAX(backoff, queueing_time(control_session->self.world_size));
  }
  backoff /= (rw_time)rw_endpoint_list_size(control_session->self.endpoint_list);
  /* A stream that merely broke gets a second try at the same coordinator. */
  if (control_session->self.endpoint_list != NULL &&
      (control_session->attempts > 0 || code == RW_CANCELLED)) {
    control_session->self.coordinator = rw_endpoint_list_next(control_session->self.endpoint_list);
    /* The whole job is probably on the move, and a new leader allows for the queue. */
    if (is_durable(control_session) && !control_session->has_queued) {
      control_session->has_queued = true;
      backoff += queueing_time(control_session->self.worker.info.rank);
    }
  }
  control_session->retry_at = control_session->watch.awake + backoff;
  rw_timer_start(control_session->runtime->heartbeats, &control_session->ticker,
                 rw_after(RW_MIN(backoff, control_session->watch.period)));
}

/* One standby with a bad certificate must not end a job that the others could serve. */
static void take_rejection(rw_control_session *control_session, const rw_error *reason) {
  if (control_session->self.bulk ? is_durable(control_session)
                                 : ++control_session->rejections <
                                       rw_endpoint_list_size(control_session->self.endpoint_list)) {
    rw_text_copy(control_session->last_failure, sizeof control_session->last_failure,
                 reason->message);
    control_session->refused = true;
    plan_retry(control_session, reason->code, reason->message);
  } else {
    rw_protocol_end(control_session, reason, NULL);
  }
}

static void inquire(rw_task *inquiry) {
  rw_control_session *control_session = RW_CONTAINER(inquiry, rw_control_session, inquiry);
  rw_address_text where = rw_address_format(&control_session->self.coordinator);
  rw_error error;
  bool named = rw_credentials_probe(control_session->runtime->credentials, where.text,
                                    control_session->dropped, &error);
  rw_lock(control_session->lock);
  if (named && !control_session->ended) {
    take_rejection(control_session, &error);
  } else if (!control_session->ended) {
    plan_retry(control_session, RW_UNAVAILABLE, control_session->dropped);
    control_session->events->attempted(control_session);
  }
  gpr_free(control_session->dropped);
  control_session->dropped = NULL;
  pthread_cond_signal(&control_session->stream_closed);
  rw_unlock(control_session->lock);
}

static void on_closed(void *context, rw_status code, const char *details) {
  rw_control_session *control_session = context;
  rw_lock(control_session->lock);
  rw_fragments_clear(&control_session->fragments);
  rw_stream_release(control_session->stream);
  control_session->stream = NULL;
  control_session->welcomed = false;
  rw_address_text where = rw_address_format(&control_session->self.coordinator);
  rw_error error;
  if (control_session->ended) {
    pthread_cond_signal(&control_session->stream_closed);
  } else if (rw_stream_was_refused(code) ||
             (code == RW_RESOURCE_EXHAUSTED && !control_session->joined &&
              !control_session->self.bulk)) {
    /* A quota ends a join. A worker that has joined has more to lose, and tries again. */
    rw_fail(&error, code, "%s", details);
    if (control_session->joined) {
      take_rejection(control_session, &error);
    } else {
      rw_protocol_end(control_session, &error, NULL);
    }
  } else if (rw_credentials_explain(control_session->runtime->credentials, where.text, details,
                                    &error)) {
    take_rejection(control_session, &error);
  } else if (!control_session->joined && !control_session->self.bulk &&
             rw_refusal_is_drop(details)) {
    control_session->dropped = gpr_strdup(details);
    control_session->retry_at = RW_NEVER;
    rw_pool_submit(control_session->runtime->pool, RW_TASK_CALLBACK, &control_session->inquiry);
  } else {
    /* A job that runs waits for this coordinator to come back. A join should fail quickly. */
    control_session->rejections = control_session->joined ? 0 : control_session->rejections;
    plan_retry(control_session, code, details);
    control_session->events->attempted(control_session);
  }
  rw_unlock(control_session->lock);
}

static void dial(rw_control_session *control_session) {
  static const rw_stream_events events = {.received = rw_protocol_received, .closed = on_closed};
  rw_dial to = {
      .address = &control_session->self.coordinator, RW_EXPECT_COORDINATOR, RW_PATH_ATTEND};
  control_session->attempts++;
  control_session->refused = false;
  control_session->dialled_at = control_session->watch.awake;
  control_session->stream = rw_stream_dial(control_session->runtime, &to);
  rw_stream_start(control_session->stream, &events, control_session);
  rw_protocol_hello(control_session);
}

/* How much rarer a large job's heartbeats are. */
static rw_time stretch(const rw_control_session *control_session) {
  return control_session->interval - usual_interval(control_session);
}

/* The coordinator's silence, less the part that is due to that. */
static rw_time lateness(const rw_control_session *control_session) {
  return rw_watch_silence(&control_session->watch, &control_session->pulse) -
         stretch(control_session);
}

/* A large job's leader is late whenever it sends a table, and to leave it then makes it later. */
static bool leader_is_overdue(const rw_control_session *control_session) {
  return is_durable(control_session) &&
         lateness(control_session) > RW_MIN(lease_time + (RW_SPACINGS * stretch(control_session)),
                                            control_session->runtime->patience);
}

static bool doubts_path(const rw_control_session *control_session) {
  return !is_durable(control_session) || stretch(control_session) == 0;
}

/* Whether to give the stream up for a new one. After a partition, TCP can take as long again to
 * retransmit, whereas a new connection works at once. But if the path has worked all along, the
 * coordinator is only slow, and a handshake would take it longer than a heartbeat. */
static bool is_stale(const rw_control_session *control_session) {
  const rw_settings *settings = &control_session->runtime->settings;
  rw_time age = control_session->watch.awake - control_session->dialled_at;
  if (!control_session->welcomed) {
    return age - (control_session->self.world_size * RW_HANDSHAKE_TIME) >
           (has_standbys(control_session) ? turn_time : settings->connect_timeout);
  }
  bool cut_off = doubts_path(control_session) && !control_session->path_works &&
                 lateness(control_session) > control_session->runtime->patience / 2;
  return !control_session->self.bulk && (cut_off || leader_is_overdue(control_session));
}

static void probe_if_silent(rw_control_session *control_session) {
  if (doubts_path(control_session) && control_session->welcomed && control_session->pulse.watched &&
      !control_session->path_probed &&
      lateness(control_session) > control_session->runtime->patience / 4) {
    control_session->path_probed = true;
    control_session->path_works = false;
    rw_prober_start(control_session->prober, &control_session->self.coordinator, false,
                    PROBE_IN_SILENCE);
  }
}

/* A coordinator that has not answered the last one gets only as many as the timeout needs. At the
 * usual rate, one that is short of CPU would fall ever further behind, and requests with it. */
static bool beat_is_due(const rw_control_session *control_session) {
  rw_time respite =
      RW_MAX((control_session->runtime->patience / RW_SPACINGS) - control_session->interval, 0);
  return control_session->watch.awake - control_session->beat_at >=
         (control_session->beat_unanswered ? respite : 0);
}

static void advance(rw_control_session *control_session) {
  const rw_settings *settings = &control_session->runtime->settings;
  rw_time now = control_session->watch.awake;
  bool silent =
      rw_watch_take_overdue(&control_session->watch, control_session->runtime->patience) != NULL;
  if (silent && is_durable(control_session)) {
    /* Once for a job is enough for its log. */
    rw_log(control_session->self.worker.info.rank == 0 ? RW_LOG_WARNING : RW_LOG_INFO,
           "no coordinator has served this job for %g s (%s): calls go on, and coordination waits",
           rw_seconds(control_session->runtime->patience), control_session->last_failure);
  } else if (silent) {
    char cause[RW_CAUSE_SIZE];
    (void)snprintf(cause, sizeof cause, "it was silent for %g s",
                   rw_seconds(control_session->runtime->patience));
    rw_protocol_end(control_session, NULL, cause);
  } else if (!control_session->joined &&
             now - settings->connect_timeout -
                     (2 * queueing_time(control_session->self.world_size)) >
                 control_session->rebuffed_since) {
    rw_error error;
    rw_fail(&error, RW_UNAUTHENTICATED,
            "what listens there hangs up on us (%s): it is no coordinator, or does not trust our "
            "certificate, or only one of us has RANKWIRE_INSECURE set",
            control_session->last_failure);
    rw_protocol_end(control_session, &error, NULL);
  } else if (control_session->stream == NULL) {
    if (now >= control_session->retry_at) {
      dial(control_session);
    }
  } else if (is_stale(control_session)) {
    rw_stream_cancel(control_session->stream);
  } else if (control_session->welcomed && beat_is_due(control_session)) {
    rw_protocol_beat(control_session);
  }
}

static void tick(rw_timer *ticker) {
  rw_control_session *control_session = RW_CONTAINER(ticker, rw_control_session, ticker);
  rw_lock(control_session->lock);
  rw_watch_tick(&control_session->watch, rw_now());
  if (!control_session->ended) {
    probe_if_silent(control_session);
    advance(control_session);
    rw_timer_start(control_session->runtime->heartbeats, ticker,
                   rw_after(control_session->watch.period));
  }
  rw_unlock(control_session->lock);
}

void rw_control_session_start(rw_control_session *control_session, rw_runtime *runtime,
                              const rw_hello *self, const rw_control_session_events *events,
                              rw_mutex *lock) {
  *control_session = (rw_control_session){
      .runtime = runtime,
      .lock = lock,
      .events = events,
      .self = *self,
      .prober = rw_prober_create(runtime->heartbeats, on_probed, control_session),
      .ticker.fire = tick,
      .inquiry.run = inquire,
      .last_failure = "it has not answered",
      .rebuffed_since = RW_NEVER};
  control_session->interval = usual_interval(control_session);
  pthread_cond_init(&control_session->stream_closed, NULL);
  rw_session_init(&control_session->session);
  rw_watch_init(&control_session->watch, rw_heartbeat_tick(runtime->settings.heartbeat_timeout));
  rw_watch_tick(&control_session->watch, rw_now());
  control_session->retry_at =
      is_queueing(control_session) ? queueing_time(self->worker.info.rank) : 0;
  if (control_session->retry_at == 0) {
    dial(control_session);
  }
  rw_timer_start(runtime->heartbeats, &control_session->ticker,
                 rw_after(control_session->watch.period));
}

void rw_control_session_finish(rw_control_session *control_session) {
  rw_lock(control_session->lock);
  rw_control_session_end(control_session);
  while (control_session->stream != NULL || control_session->dropped != NULL) {
    rw_pool_wait(control_session->runtime->pool, &control_session->stream_closed,
                 control_session->lock, RW_NEVER);
  }
  rw_session_clear(&control_session->session);
  rw_unlock(control_session->lock);
  rw_timer_finish(control_session->runtime->heartbeats, &control_session->ticker);
  rw_prober_destroy(control_session->prober);
}
