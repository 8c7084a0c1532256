/* Decides when a worker is LOST: it was silent for too long (common/membership/silence.h), its port
 * refuses a probe, the launcher saw it exit, or it never started. While all the workers are silent
 * together, the job counts as suspended, and silence loses none of them. */
#include "common/base/text.h"
#include "coordinator/core/job_internal.h"

/* The most that one tick does, so that it stays short. The rest waits for the next. */
enum { LOSSES_PER_TICK = 1024, PROBES_PER_TICK = 32 };
/* After this many intervals, a heartbeat is missing and not merely late. */
enum { MISSED_BEATS = 3 };

/* After a takeover, a worker may first wait in vain at other coordinators. */
static const rw_time reconnect_time = 5 * RW_SECOND;

RW_PRINTF(3) static void declare_lost(rw_job *job, rw_member *member, const char *cause, ...) {
  va_list arguments;
  va_start(arguments, cause);
  rw_member_set_state(job, member, RW_LOST, rw_text_format(cause, arguments).text);
  va_end(arguments);
}

rw_silence_limits rw_job_limits(const rw_job *job) {
  rw_time timeout = job->heartbeat_timeout;
  return (rw_silence_limits){
      timeout, job->config.launcher_is_elastic ? timeout : RW_MAX(timeout, job->outage_timeout),
      RW_MAX(rw_heartbeat_interval(timeout), rw_heartbeat_spacing(job->slot_count)), job->present,
      job->overloaded_at};
}

static bool has_missed_beats(const rw_job *job, rw_time silence) {
  return silence > MISSED_BEATS * rw_job_limits(job).interval;
}

bool rw_job_has_silent_member(const rw_job *job) {
  const rw_detector_entry *oldest = TAILQ_FIRST(&job->detector.entries);
  return oldest != NULL && has_missed_beats(job, rw_detector_silence(&job->detector, oldest));
}

bool rw_member_is_unreachable(const rw_member *member) {
  return member->is_offline || member->host.state == RW_HOST_UNREACHABLE;
}

/* The workers may also be cut off from us together. One alone is just frozen, if its launcher runs
 * on and waits to replace it. */
static bool is_suspended(const rw_job *job) {
  const rw_detector_entry *first = TAILQ_FIRST(&job->detector.entries);
  return first != NULL && (!job->config.in_launcher || TAILQ_NEXT(first, order) != NULL) &&
         has_missed_beats(job, job->detector.awake - job->last_heard);
}

/* What is read in the first interval after our own suspension may have been sent before it. */
static bool has_yet_to_resume(const rw_job *job, const rw_member *member) {
  return job->resumed_at != 0 && member->liveness.watched &&
         member->liveness.heard <= job->resumed_at + rw_job_limits(job).interval;
}

/* A scheduler resumes the workers one by one, so each that returns gives the rest more time. */
static rw_time silence_of(const rw_job *job, const rw_member *member) {
  rw_time silence = rw_detector_silence(&job->detector, &member->liveness);
  return has_yet_to_resume(job, member) ? RW_MIN(silence, job->detector.awake - job->last_return)
                                        : silence;
}

static bool is_silent(const rw_job *job, const rw_member *member) {
  rw_silence_limits limits = rw_job_limits(job);
  return member->liveness.watched &&
         rw_detector_silence(&job->detector, &member->liveness) > rw_silence_probe_period(&limits);
}

static void hear(rw_job *job, rw_member *member) {
  rw_time now = job->detector.awake;
  if (is_suspended(job)) {
    job->resumed_at = job->last_return = now;
  } else if (has_yet_to_resume(job, member)) {
    job->last_return = now;
  }
  job->last_heard = now;
  job->place_claimed = false;
  member->host = (rw_reachability){0};
  rw_detector_heard(&job->detector, &member->liveness);
}

static void set_offline(rw_job *job, rw_member *member, bool offline) {
  if (offline && !member->is_offline) {
    LIST_INSERT_HEAD(&job->offline, member, offline);
    member->offline_since = job->detector.awake;
  } else if (!offline && member->is_offline) {
    LIST_REMOVE(member, offline);
  }
  member->is_offline = offline;
}

void rw_member_await_reconnect(rw_job *job, rw_member *member) {
  member->reconnecting = true;
  member->port = member->origin;
  member->port.port = member->row.info.port;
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
    member->probed_at = job->detector.awake;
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
    hear(job, member);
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
  member->host = (rw_reachability){0};
  rw_detector_forget(&job->detector, &member->liveness);
  set_offline(job, member, false);
}

void rw_member_beat(rw_job *job, rw_member *member, const rankwire_v1_Beat *beat) {
  if (member->liveness.watched) {
    hear(job, member);
  }
  if (beat == NULL || !rw_worker_is_live(member->row.info.state)) {
    return;
  }
  rw_time now = job->detector.awake;
  rw_view_to_string(member->bulk_problem, sizeof member->bulk_problem,
                    rankwire_v1_Beat_bulk_problem(beat));
  if (rankwire_v1_Beat_busy(beat)) {
    job->last_call = now;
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
  rw_stalls_take_report(job, member, rankwire_v1_Beat_activity(beat));
  if (job->stalls.paused_at != 0) {
    member->progress.moved = RW_MAX(member->progress.moved, job->stalls.paused_at);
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
  bool missing = member->is_offline || is_silent(job, member);
  if (missing && result == RW_PROBE_REFUSED && member->port_answered) {
    declare_lost(job, member, "its process has ended, or has closed its port");
  } else if (missing) {
    /* A port that has never answered may be refused by a gateway, which says nothing of the host
     * behind it. But if the stream has closed too, the likely cause is the end of the process. */
    bool answered =
        result == RW_PROBE_ANSWERED || (result == RW_PROBE_REFUSED && member->is_offline);
    rw_reachability_record(&member->host, answered, job->detector.awake);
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
  rw_member *member =
      job->whole.generation == 0 ? job->whole.members[rank] : rw_job_launched_member(job, rank);
  if (member == NULL) {
    declare_lost(job, rw_member_add(job, &(rw_worker_row){.info.rank = rank}),
                 "its process %s before it joined", how);
  } else if (!rw_worker_is_gone(member->row.info.state)) {
    declare_lost(job, member, "its process %s", how);
  }
}

rw_status rw_job_evict(rw_job *job, const char *worker, const char *cause, rw_worker_row *row,
                       rw_error *error) {
  rw_member *member = rw_member_named(job, worker);
  long rank = 0;
  if (member == NULL && rw_text_to_integer(worker, 0, job->whole.size - 1, &rank)) {
    const rw_member *shown = rw_job_shown_member(job, (rw_rank)rank);
    member = shown == NULL ? NULL : rw_member_find(job, shown->row.incarnation);
  }
  if (member == NULL || member->row.incarnation == 0) {
    return rw_fail(
        error, RW_NOT_FOUND,
        "no worker with the name or rank \"%s\" has joined: `rankwire status` lists them", worker);
  }
  *row = rw_member_shown_row(job, member);
  if (rw_worker_is_gone(row->info.state)) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "%s is %s already",
                   rw_worker_describe(&row->info).text, rw_worker_state_name(row->info.state));
  }
  if (job->config.in_rank_zero && member->slot == 0) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "rank 0 hosts the coordinator, so the job cannot go on without it: end its "
                   "process instead");
  }
  declare_lost(job, member, "it was evicted %s", cause);
  return RW_OK;
}

void rw_job_abandon(rw_job *job, rw_rank rank) {
  if (rank < 0 || rank >= job->config.world_size) {
    return;
  }
  /* The process ended during an earlier run, whose other workers have begun this one. */
  if (job->whole.generation == 0 && job->whole.members[rank] == NULL) {
    rw_job_expect_no_replacement(job);
    rw_job_exited(job, rank, "ended");
  }
  rw_member *member = rw_job_launched_member(job, rank);
  member->abandoned = rw_worker_is_gone(member->row.info.state);
  if (member->abandoned && job->named_groups > 0) {
    rw_shutdown_review(job, member);
  }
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

/* Returns whether it was due. The pause grows with the time since the stream broke. It grows
 * without bound in a suspended job, whose workers accept no connection until they are resumed. */
static bool probe_if_due(rw_job *job, rw_member *member) {
  rw_silence_limits limits = rw_job_limits(job);
  rw_time now = job->detector.awake;
  rw_time pause = rw_silence_probe_period(&limits);
  if (member->is_offline) {
    rw_time growing = (now - member->offline_since) / 4;
    pause = is_suspended(job) ? growing : RW_MIN(pause, growing);
  } else if (is_suspended(job)) {
    pause = RW_MAX(pause, (now - member->liveness.heard) / 4);
  }
  bool due = !member->probing && now - member->probed_at >= pause;
  if (due) {
    probe(job, member, false);
  }
  return due;
}

/* Whether a member of a suspended job is kept, since nobody waits for the verdict. */
static bool is_kept(const rw_job *job, const rw_member *member) {
  bool may_have_ended = member->is_offline && !member->port_answered;
  /* A job whose hosts have died must not keep its restart out. */
  bool in_the_way = job->place_claimed && member->host.state != RW_HOST_ANSWERS;
  return is_suspended(job) && job->detector.awake - job->last_heard <= job->join_timeout &&
         !may_have_ended && !in_the_way;
}

/* Where hundreds of threads compete for the cores, ours may be seconds behind with its reading.
 * That shows early in a silence. */
static bool is_unread(const rw_job *job, const rw_member *member) {
  return member->main.stream != NULL && job->output.has_unread != NULL &&
         silence_of(job, member) < 2 * job->heartbeat_timeout &&
         job->output.has_unread(job->output.context, member->main.stream);
}

/* Returns whether it is lost. */
static bool judge(rw_job *job, rw_member *member) {
  rw_silence_limits limits = rw_job_limits(job);
  rw_time timeout =
      rw_silence_verdict(&limits, &member->host, silence_of(job, member), job->detector.awake);
  if (timeout == 0 || is_kept(job, member)) {
    return false;
  }
  if (is_suspended(job) && job->detector.awake - job->last_heard > job->join_timeout) {
    timeout = RW_MAX(timeout, job->join_timeout);
  }
  bool unreachable = member->port_answered && member->host.state == RW_HOST_UNREACHABLE;
  declare_lost(job, member, "it was silent for %g s%s", rw_seconds(timeout),
               unreachable ? ", and its host does not answer" : "");
  return true;
}

void rw_loss_detection_tick(rw_job *job, rw_time now) {
  bool was_stopped =
      now > job->detector.last_tick && has_missed_beats(job, now - job->detector.last_tick);
  rw_detector_tick(&job->detector, now);
  if (was_stopped && !TAILQ_EMPTY(&job->detector.entries)) {
    job->resumed_at = job->last_return = job->detector.awake;
  }
  if (job->reconnect_deadline != 0 && job->detector.awake > job->reconnect_deadline) {
    end_reconnect_period(job);
  }
  if (rw_job_has_silent_member(job) && job->output.host_is_overloaded != NULL &&
      job->output.host_is_overloaded()) {
    job->overloaded_at = job->detector.awake;
  }
  int probes = PROBES_PER_TICK;
  LIST_EACH (member, &job->offline, offline) {
    probes -= probes > 0 && (member->port_answered || is_silent(job, member)) &&
              probe_if_due(job, member);
  }
  /* Each step moves only its own member in the list. */
  int losses = LOSSES_PER_TICK;
  TAILQ_EACH_SAFE (entry, &job->detector.entries, order) {
    rw_member *member = RW_CONTAINER(entry, rw_member, liveness);
    if (losses == 0 || !is_silent(job, member)) {
      break;
    }
    if (is_unread(job, member)) {
      hear(job, member);
      job->overloaded_at = job->detector.awake;
      rw_job_send_beat(job, member->main.stream, true); /* or it would take us for frozen */
    } else if (judge(job, member)) {
      losses--;
    } else if (probes > 0 && !member->is_offline) {
      probes -= probe_if_due(job, member);
    }
  }
  if (job->config.workers != NULL && !job->join_overdue &&
      job->detector.awake > job->config.join_timeout) {
    lose_missing_ranks(job);
  }
}
