#include "coordinator/client/control_session.h"

#include <grpc/support/string_util.h>
#include <stdio.h>

#include "common/base/error.h"
#include "common/base/log.h"
#include "common/base/memory.h"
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
static bool is_queueing(const rw_uplink *uplink) {
  const rw_introduction *self = &uplink->self;
  return !uplink->joined && !self->bulk && !self->join_running && !self->from_table;
}

static void on_probed(void *context, uint64_t reason, rw_probe_result result) {
  rw_uplink *uplink = context;
  pthread_mutex_lock(uplink->lock);
  if (reason == PROBE_IN_SILENCE) {
    uplink->path_works = result == RW_PROBE_ANSWERED;
  } else if (reason == PROBE_AFTER_BREAK && result == RW_PROBE_REFUSED && !uplink->welcomed &&
             !is_durable(uplink)) {
    rw_talk_end(uplink, NULL, "its process has ended, or has closed its port");
  } else if (result != RW_PROBE_ANSWERED) {
    uplink->rebuffed_since = RW_NEVER;
  } else if (uplink->rebuffed_since == RW_NEVER) {
    uplink->rebuffed_since = uplink->watch.awake;
  }
  pthread_mutex_unlock(uplink->lock);
}

static void plan_retry(rw_uplink *uplink, rw_status code, const char *details) {
  /* What a standby has said explains more than that another is down. */
  bool explained = uplink->turned_away && has_standbys(uplink);
  uplink->turned_away = uplink->refused || explained;
  uplink->over_quota = code == RW_RESOURCE_EXHAUSTED;
  if (uplink->over_quota) {
    rw_text_copy(uplink->last_failure, sizeof uplink->last_failure, details);
  }
  if (uplink->turned_away || code == RW_CANCELLED || uplink->self.bulk) {
    uplink->rebuffed_since = RW_NEVER;
  } else {
    rw_text_copy(uplink->last_failure, sizeof uplink->last_failure,
                 code == RW_OK ? "it hung up" : rw_stream_failure_cause(details));
    rw_prober_start(uplink->prober, &uplink->self.coordinator, uplink->joined,
                    uplink->joined ? PROBE_AFTER_BREAK : PROBE_BEFORE_JOIN);
  }
  rw_time backoff = RW_MIN(first_backoff << RW_MIN(uplink->attempts, 8), max_backoff);
  backoff = RW_MIN(backoff, usual_interval(uplink));
  if (is_queueing(uplink)) {
    /* The same for all, which keeps them apart for when the coordinator comes up. */
    backoff = RW_MAX(backoff, queueing_time(uplink->self.world_size));
  }
  backoff /= (rw_time)rw_lineup_size(uplink->self.lineup);
  /* A stream that merely broke gets a second try at the same coordinator. */
  if (uplink->self.lineup != NULL && (uplink->attempts > 0 || code == RW_CANCELLED)) {
    uplink->self.coordinator = rw_lineup_next(uplink->self.lineup);
    /* The whole job is probably on the move, and a new leader allows for the queue. */
    if (is_durable(uplink) && !uplink->has_queued) {
      uplink->has_queued = true;
      backoff += queueing_time(uplink->self.worker.info.rank);
    }
  }
  uplink->retry_at = uplink->watch.awake + backoff;
  rw_timer_start(uplink->node->heartbeats, &uplink->ticker,
                 rw_after(RW_MIN(backoff, uplink->watch.period)));
}

/* One standby with a bad certificate must not end a job that the others could serve. */
static void take_rejection(rw_uplink *uplink, const rw_error *reason) {
  if (uplink->self.bulk ? is_durable(uplink)
                        : ++uplink->rejections < rw_lineup_size(uplink->self.lineup)) {
    rw_text_copy(uplink->last_failure, sizeof uplink->last_failure, reason->message);
    uplink->refused = true;
    plan_retry(uplink, reason->code, reason->message);
  } else {
    rw_talk_end(uplink, reason, NULL);
  }
}

static void inquire(rw_task *inquiry) {
  rw_uplink *uplink = RW_CONTAINER(inquiry, rw_uplink, inquiry);
  rw_address_text where = rw_address_format(&uplink->self.coordinator);
  rw_error error;
  bool named = rw_credentials_probe(uplink->node->credentials, where.text, uplink->dropped, &error);
  pthread_mutex_lock(uplink->lock);
  if (named && !uplink->ended) {
    take_rejection(uplink, &error);
  } else if (!uplink->ended) {
    plan_retry(uplink, RW_UNAVAILABLE, uplink->dropped);
    uplink->events->attempted(uplink);
  }
  gpr_free(uplink->dropped);
  uplink->dropped = NULL;
  pthread_cond_signal(&uplink->stream_closed);
  pthread_mutex_unlock(uplink->lock);
}

static void on_closed(void *context, rw_status code, const char *details) {
  rw_uplink *uplink = context;
  pthread_mutex_lock(uplink->lock);
  rw_parcel_clear(&uplink->parcel);
  rw_stream_release(uplink->stream);
  uplink->stream = NULL;
  uplink->welcomed = false;
  rw_address_text where = rw_address_format(&uplink->self.coordinator);
  rw_error error;
  if (uplink->ended) {
    pthread_cond_signal(&uplink->stream_closed);
  } else if (rw_stream_was_refused(code) ||
             (code == RW_RESOURCE_EXHAUSTED && !uplink->joined && !uplink->self.bulk)) {
    /* A quota ends a join. A worker that has joined has more to lose, and tries again. */
    rw_fail(&error, code, "%s", details);
    if (uplink->joined) {
      take_rejection(uplink, &error);
    } else {
      rw_talk_end(uplink, &error, NULL);
    }
  } else if (rw_credentials_explain(uplink->node->credentials, where.text, details, &error)) {
    take_rejection(uplink, &error);
  } else if (!uplink->joined && !uplink->self.bulk && rw_refusal_is_drop(details)) {
    uplink->dropped = gpr_strdup(details);
    uplink->retry_at = RW_NEVER;
    rw_pool_submit(uplink->node->pool, RW_TASK_CALLBACK, &uplink->inquiry);
  } else {
    /* A job that runs waits for this coordinator to come back. A join should fail quickly. */
    uplink->rejections = uplink->joined ? 0 : uplink->rejections;
    plan_retry(uplink, code, details);
    uplink->events->attempted(uplink);
  }
  pthread_mutex_unlock(uplink->lock);
}

static void dial(rw_uplink *uplink) {
  static const rw_stream_events events = {.received = rw_talk_received, .closed = on_closed};
  rw_dial to = {.address = &uplink->self.coordinator, RW_EXPECT_COORDINATOR, RW_PATH_ATTEND};
  uplink->attempts++;
  uplink->refused = false;
  uplink->dialled_at = uplink->watch.awake;
  uplink->stream = rw_stream_dial(uplink->node, &to);
  rw_stream_start(uplink->stream, &events, uplink);
  rw_talk_hello(uplink);
}

/* How much rarer a large job's heartbeats are. */
static rw_time stretch(const rw_uplink *uplink) {
  return uplink->interval - usual_interval(uplink);
}

/* The coordinator's silence, less the part that is due to that. */
static rw_time lateness(const rw_uplink *uplink) {
  return rw_watch_silence(&uplink->watch, &uplink->pulse) - stretch(uplink);
}

/* A large job's leader is late whenever it sends a table, and to leave it then makes it later. */
static bool leader_is_overdue(const rw_uplink *uplink) {
  return is_durable(uplink) &&
         lateness(uplink) >
             RW_MIN(lease_time + (RW_SPACINGS * stretch(uplink)), uplink->node->patience);
}

static bool doubts_path(const rw_uplink *uplink) {
  return !is_durable(uplink) || stretch(uplink) == 0;
}

/* Whether to give the stream up for a new one. After a partition, TCP can take as long again to
 * retransmit, whereas a new connection works at once. But if the path has worked all along, the
 * coordinator is only slow, and a handshake would take it longer than a heartbeat. */
static bool is_stale(const rw_uplink *uplink) {
  const rw_settings *settings = &uplink->node->settings;
  rw_time age = uplink->watch.awake - uplink->dialled_at;
  if (!uplink->welcomed) {
    return age - (uplink->self.world_size * RW_HANDSHAKE_TIME) >
           (has_standbys(uplink) ? turn_time : settings->connect_timeout);
  }
  bool cut_off =
      doubts_path(uplink) && !uplink->path_works && lateness(uplink) > uplink->node->patience / 2;
  return !uplink->self.bulk && (cut_off || leader_is_overdue(uplink));
}

static void probe_if_silent(rw_uplink *uplink) {
  if (doubts_path(uplink) && uplink->welcomed && uplink->pulse.watched && !uplink->path_probed &&
      lateness(uplink) > uplink->node->patience / 4) {
    uplink->path_probed = true;
    uplink->path_works = false;
    rw_prober_start(uplink->prober, &uplink->self.coordinator, false, PROBE_IN_SILENCE);
  }
}

/* A coordinator that has not answered the last one gets only as many as the timeout needs. At the
 * usual rate, one that is short of CPU would fall ever further behind, and requests with it. */
static bool beat_is_due(const rw_uplink *uplink) {
  rw_time respite = RW_MAX((uplink->node->patience / RW_SPACINGS) - uplink->interval, 0);
  return uplink->watch.awake - uplink->beat_at >= (uplink->beat_unanswered ? respite : 0);
}

static void advance(rw_uplink *uplink) {
  const rw_settings *settings = &uplink->node->settings;
  rw_time now = uplink->watch.awake;
  bool silent = rw_watch_take_overdue(&uplink->watch, uplink->node->patience) != NULL;
  if (silent && is_durable(uplink)) {
    /* Once for a job is enough for its log. */
    rw_log(uplink->self.worker.info.rank == 0 ? RW_LOG_WARNING : RW_LOG_INFO,
           "no coordinator has served this job for %g s (%s): calls go on, and coordination waits",
           rw_seconds(uplink->node->patience), uplink->last_failure);
  } else if (silent) {
    char cause[RW_CAUSE_SIZE];
    (void)snprintf(cause, sizeof cause, "it was silent for %g s",
                   rw_seconds(uplink->node->patience));
    rw_talk_end(uplink, NULL, cause);
  } else if (!uplink->joined &&
             now - settings->connect_timeout - (2 * queueing_time(uplink->self.world_size)) >
                 uplink->rebuffed_since) {
    rw_error error;
    rw_fail(&error, RW_UNAUTHENTICATED,
            "what listens there hangs up on us (%s): it is no coordinator, or does not trust our "
            "certificate, or only one of us has RANKWIRE_INSECURE set",
            uplink->last_failure);
    rw_talk_end(uplink, &error, NULL);
  } else if (uplink->stream == NULL) {
    if (now >= uplink->retry_at) {
      dial(uplink);
    }
  } else if (is_stale(uplink)) {
    rw_stream_cancel(uplink->stream);
  } else if (uplink->welcomed && beat_is_due(uplink)) {
    rw_talk_beat(uplink);
  }
}

static void tick(rw_timer *ticker) {
  rw_uplink *uplink = RW_CONTAINER(ticker, rw_uplink, ticker);
  pthread_mutex_lock(uplink->lock);
  rw_watch_tick(&uplink->watch, rw_now());
  if (!uplink->ended) {
    probe_if_silent(uplink);
    advance(uplink);
    rw_timer_start(uplink->node->heartbeats, ticker, rw_after(uplink->watch.period));
  }
  pthread_mutex_unlock(uplink->lock);
}

void rw_uplink_start(rw_uplink *uplink, rw_node *node, const rw_introduction *self,
                     const rw_uplink_events *events, pthread_mutex_t *lock) {
  *uplink = (rw_uplink){.node = node,
                        .lock = lock,
                        .events = events,
                        .self = *self,
                        .prober = rw_prober_create(node->heartbeats, on_probed, uplink),
                        .ticker.fire = tick,
                        .inquiry.run = inquire,
                        .last_failure = "it has not answered",
                        .rebuffed_since = RW_NEVER};
  uplink->interval = usual_interval(uplink);
  pthread_cond_init(&uplink->stream_closed, NULL);
  rw_session_init(&uplink->session);
  rw_watch_init(&uplink->watch, rw_heartbeat_tick(node->settings.heartbeat_timeout));
  rw_watch_tick(&uplink->watch, rw_now());
  uplink->retry_at = is_queueing(uplink) ? queueing_time(self->worker.info.rank) : 0;
  if (uplink->retry_at == 0) {
    dial(uplink);
  }
  rw_timer_start(node->heartbeats, &uplink->ticker, rw_after(uplink->watch.period));
}

void rw_uplink_finish(rw_uplink *uplink) {
  pthread_mutex_lock(uplink->lock);
  rw_uplink_end(uplink);
  while (uplink->stream != NULL || uplink->dropped != NULL) {
    rw_pool_wait(uplink->node->pool, &uplink->stream_closed, uplink->lock, RW_NEVER);
  }
  rw_session_clear(&uplink->session);
  pthread_mutex_unlock(uplink->lock);
  rw_timer_finish(uplink->node->heartbeats, &uplink->ticker);
  rw_prober_destroy(uplink->prober);
}
