/* Decides when a worker is LOST: it was silent for the heartbeat timeout, its port refuses a probe
 * after its stream broke, the launcher saw it exit, or it never started. */
#include "common/base/text.h"
#include "coordinator/core/job_internal.h"

/* The most that one tick does, so that it stays short. The rest waits for the next. */
enum { LOSSES_PER_TICK = 1024, PROBES_PER_TICK = 32 };

/* After a takeover, a worker may first wait in vain at other coordinators. */
static const rw_time reconnect_time = 5 * RW_SECOND;

RW_PRINTF(3) static void declare_lost(rw_job *job, rw_member *member, const char *cause, ...) {
  va_list arguments;
  va_start(arguments, cause);
  rw_member_set_state(job, member, RW_LOST, rw_text_format(cause, arguments).text);
  va_end(arguments);
}

static void set_offline(rw_job *job, rw_member *member, bool offline) {
  if (offline && !member->is_offline) {
    LIST_INSERT_HEAD(&job->offline, member, offline);
    member->offline_since = job->detector.awake;
    member->next_probe = 0;
  } else if (!offline && member->is_offline) {
    LIST_REMOVE(member, offline);
  }
  member->is_offline = offline;
}

void rw_member_await_reconnect(rw_job *job, rw_member *member) {
  member->reconnecting = true;
  set_offline(job, member, true);
  rw_time detection = 2 * rw_heartbeat_spacing(job->config.world_size);
  job->reconnect_deadline =
      RW_MAX(job->reconnect_deadline, reconnect_time + detection) + RW_HANDSHAKE_TIME;
}

static void end_reconnect_period(rw_job *job) {
  LIST_EACH (member, &job->offline, offline) {
    if (member->reconnecting) {
      member->reconnecting = false;
      rw_detector_heard(&job->detector, &member->liveness);
    }
  }
  job->reconnect_deadline = 0;
}

static void probe(rw_job *job, rw_member *member, bool suspect) {
  if (!member->probing && member->port.ip[0] != '\0') {
    member->probing = true;
    job->output.probe(job->output.context, &member->port, suspect, member->row.incarnation);
  }
}

void rw_loss_detection_connected(rw_job *job, rw_member *member) {
  set_offline(job, member, false);
  if (member->reconnecting) {
    /* The other workers may be queued behind this one, so they get more time. */
    member->reconnecting = false;
    job->reconnect_deadline =
        RW_MAX(job->reconnect_deadline,
               job->detector.awake + RW_SECOND + rw_heartbeat_spacing(job->config.world_size));
  }
  if (member->row.info.state != RW_COMPLETED) {
    rw_detector_heard(&job->detector, &member->liveness);
  }
  if (!member->port_answered && !member->probing) {
    member->port = member->main.stream->origin;
    member->port.port = member->row.info.port;
    probe(job, member, false);
  }
}

void rw_loss_detection_disconnected(rw_job *job, rw_member *member) {
  rw_member_trace(job, member,
                  member->port_answered
                      ? "has lost its control stream, so its port is probed"
                      : "has lost its control stream, and its port has never answered a probe");
  set_offline(job, member, true);
  /* A worker that finds us slow tries the standbys, and in a large job it queues for them first. */
  rw_time queue = job->config.world_size * RW_HANDSHAKE_TIME;
  if (job->config.durable && queue > rw_heartbeat_interval(job->heartbeat_timeout)) {
    member->reconnecting = true;
    rw_detector_forget(&job->detector, &member->liveness);
    job->reconnect_deadline = RW_MAX(job->reconnect_deadline, job->detector.awake + queue);
  }
  if (member->port_answered) {
    probe(job, member, true);
  }
}

void rw_loss_detection_forget(rw_job *job, rw_member *member) {
  member->reconnecting = false;
  rw_detector_forget(&job->detector, &member->liveness);
  set_offline(job, member, false);
}

void rw_member_beat(rw_job *job, rw_member *member, const rankwire_v1_Beat *beat) {
  if (member->liveness.watched) {
    rw_detector_heard(&job->detector, &member->liveness);
  }
  if (beat == NULL || !rw_worker_is_live(member->row.info.state)) {
    return;
  }
  rw_time now = job->detector.awake;
  if (rankwire_v1_Beat_busy(beat)) {
    job->last_activity = now;
    rw_deadlocks_on_call(job, member);
  }
  const char *monitored = job->progress_name[0] == '\0' ? RW_DEFAULT_COUNTER : job->progress_name;
  size_t count = 0;
  const rankwire_v1_Counter *const *counters = rankwire_v1_Beat_counters(beat, &count);
  for (size_t i = 0; i < count; i++) {
    if (rw_view_equals(rankwire_v1_Counter_name(counters[i]), monitored)) {
      rw_progress_report(&member->progress, rankwire_v1_Counter_value(counters[i]), now);
    }
  }
  rw_worker_state state = rw_progress_state(
      &member->progress, now, job->stall_timeout == 0 ? RW_NEVER : job->stall_timeout);
  if (state != member->row.info.state) {
    rw_member_set_state(job, member, state, "");
  }
}

void rw_job_probed(rw_job *job, uint64_t incarnation, rw_probe_result result) {
  rw_member *member = rw_member_find(job, incarnation);
  if (member == NULL) {
    return;
  }
  member->probing = false;
  if (result == RW_PROBE_REFUSED && member->port_answered && member->is_offline) {
    declare_lost(job, member, "its process has ended, or has closed its port");
  }
  if (result == RW_PROBE_ANSWERED && !member->port_answered) {
    member->port_answered = true;
    if (member->is_offline) {
      probe(job, member, true);
    }
  }
}

void rw_job_exited(rw_job *job, rw_rank rank, const char *how) {
  if (rank < 0 || rank >= job->config.world_size) {
    return;
  }
  rw_member *member = job->generation == 0 ? job->members[rank] : job->slots[rank];
  if (member == NULL) {
    declare_lost(job, rw_member_add(job, &(rw_worker_row){.info.rank = rank}),
                 "its process %s before it joined", how);
  } else if (!rw_worker_is_gone(member->row.info.state)) {
    declare_lost(job, member, "its process %s", how);
  }
}

void rw_job_abandon(rw_job *job, rw_rank rank) {
  if (rank < 0 || rank >= job->config.world_size) {
    return;
  }
  /* The process ended during an earlier run, whose other workers have begun this one. */
  if (job->generation == 0 && job->members[rank] == NULL) {
    rw_job_expect_no_replacement(job);
    rw_job_exited(job, rank, "ended");
  }
  rw_member *member = job->slots[rank];
  member->abandoned = rw_worker_is_gone(member->row.info.state);
}

static void lose_missing_ranks(rw_job *job) {
  for (int32_t slot = 0; slot < job->config.world_size; slot++) {
    if (job->slots[slot]->row.incarnation == 0 && job->slots[slot]->row.info.state == RW_UNINITED) {
      declare_lost(job, job->slots[slot], "it did not start within %g s",
                   rw_seconds(job->config.join_timeout));
    }
  }
  job->join_overdue = true;
}

/* The interval grows with the time offline, since a heartbeat timeout may be days. */
static void probe_offline(rw_job *job) {
  rw_time now = job->detector.awake;
  int probes = PROBES_PER_TICK;
  LIST_EACH (member, &job->offline, offline) {
    if (member->port_answered && now >= member->next_probe && probes-- > 0) {
      member->next_probe = now + ((now - member->offline_since) / 4);
      probe(job, member, false);
    }
  }
}

void rw_loss_detection_tick(rw_job *job) {
  if (job->reconnect_deadline != 0 && job->detector.awake > job->reconnect_deadline) {
    end_reconnect_period(job);
  }
  rw_detector_entry *silent = NULL;
  for (int32_t losses = LOSSES_PER_TICK;
       losses > 0 &&
       (silent = rw_detector_take_overdue(&job->detector, job->heartbeat_timeout)) != NULL;
       losses--) {
    declare_lost(job, RW_CONTAINER(silent, rw_member, liveness), "it was silent for %g s",
                 rw_seconds(job->heartbeat_timeout));
  }
  probe_offline(job);
  if (job->config.workers != NULL && !job->join_overdue &&
      job->detector.awake > job->config.join_timeout) {
    lose_missing_ranks(job);
  }
}
