/* The workers of a job, their streams, and whether they are alive. */
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/message.h"
#include "common/base/text.h"
#include "coordinator/core/job_internal.h"

/* What one tick may set off, so that it is short whatever has happened. The rest waits for the
 * next. */
enum { LOSSES_PER_TICK = 1024, PROBES_PER_TICK = 32 };

/* After a takeover, a worker may first wait in vain at other coordinators. */
static const rw_time reconnect_time = 5 * RW_SECOND;

rw_member *rw_member_find(const rw_job *job, uint64_t incarnation) {
  upb_value found;
  return upb_inttable_lookup(&job->by_incarnation, incarnation, &found) ? upb_value_getptr(found)
                                                                        : NULL;
}

rw_member *rw_member_named(const rw_job *job, const char *name) {
  upb_value found;
  return upb_strtable_lookup(&job->by_name, name, &found) ? upb_value_getptr(found) : NULL;
}

static int32_t find_slot(rw_job *job, const rw_worker_info *info) {
  const rw_member *namesake = rw_member_named(job, info->name);
  if (info->rank != RW_NO_RANK || namesake != NULL) {
    return info->rank != RW_NO_RANK ? info->rank : namesake->slot;
  }
  job->slots = (rw_member **)gpr_realloc((void *)job->slots,
                                         ((size_t)job->slot_count + 1) * sizeof(rw_member *));
  rw_usage_add(job->config.usage, RW_QUOTA_WORKERS, 1);
  return job->slot_count++;
}

rw_member *rw_member_add(rw_job *job, const rw_worker_row *row) {
  rw_member *member = RW_NEW(rw_member);
  member->serial = ++job->last_serial;
  member->row = *row;
  member->row.info.state = RW_UNINITED;
  member->row.cause[0] = '\0';
  rw_session_init(&member->main.base);
  rw_session_init(&member->bulk.base);
  SLIST_INSERT_HEAD(&job->all_members, member, all_members);
  member->slot = find_slot(job, &row->info);
  job->slots[member->slot] = member;
  if (row->info.rank != RW_NO_RANK) {
    job->members[row->info.rank] = member;
    member->had_rank = true;
  }
  const char *name = row->info.name;
  if (name[0] != '\0') {
    upb_strtable_remove(&job->by_name, name, NULL);
    upb_strtable_insert(&job->by_name, name, strlen(name), upb_value_ptr(member), job->arena);
  }
  return member;
}

void rw_member_mark_changed(rw_job *job, rw_member *member) {
  if (job->journal != NULL && !member->changed) {
    member->changed = true;
    SLIST_INSERT_HEAD(&job->changed_members, member, changes);
  }
}

static void detach(rw_job_stream *stream) {
  if (stream->session != NULL) {
    stream->session->stream = NULL;
  }
  stream->member = NULL;
  stream->session = NULL;
  stream->hung_up = true;
}

static void hang_up(rw_job *job, const rw_member_session *session) {
  rw_job_stream *stream = session->stream;
  if (stream != NULL) {
    detach(stream);
    job->output.hang_up(job->output.context, stream);
  }
}

void rw_member_disconnect(rw_job *job, rw_member *member) {
  rw_session_clear(&member->main.base);
  rw_session_clear(&member->bulk.base);
  hang_up(job, &member->main);
  hang_up(job, &member->bulk);
}

static void set_offline(rw_job *job, rw_member *member, bool offline) {
  if (offline && !member->is_offline) {
    LIST_INSERT_HEAD(&job->offline, member, offline);
    member->offline_since = job->watch.awake;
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
  rw_member *member = NULL;
  LIST_FOREACH (member, &job->offline, offline) {
    if (member->reconnecting) {
      member->reconnecting = false;
      rw_watch_heard(&job->watch, &member->pulse);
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

void rw_member_attach(rw_job *job, rw_member *member, rw_member_session *session,
                      rw_job_stream *stream) {
  hang_up(job, session);
  session->stream = stream;
  stream->member = member;
  stream->session = session;
  if (session == &member->bulk) {
    member->bulk_invited = true;
    return;
  }
  set_offline(job, member, false);
  if (member->reconnecting) {
    /* The rest may be queued behind this one. */
    member->reconnecting = false;
    job->reconnect_deadline =
        RW_MAX(job->reconnect_deadline,
               job->watch.awake + RW_SECOND + rw_heartbeat_spacing(job->config.world_size));
  }
  if (member->row.info.state != RW_COMPLETED) {
    rw_watch_heard(&job->watch, &member->pulse);
  }
  if (!member->port_answered && !member->probing) {
    member->port = stream->origin;
    member->port.port = member->row.info.port;
    probe(job, member, false);
  }
}

/* A worker that finds us slow tries the standbys, and in a large job it queues for them first. */
static void allow_for_standbys(rw_job *job, rw_member *member) {
  rw_time queue = job->config.world_size * RW_HANDSHAKE_TIME;
  if (job->config.durable && queue > rw_heartbeat_interval(job->heartbeat_timeout)) {
    member->reconnecting = true;
    rw_watch_forget(&job->watch, &member->pulse);
    job->reconnect_deadline = RW_MAX(job->reconnect_deadline, job->watch.awake + queue);
  }
}

void rw_job_disconnected(rw_job *job, rw_job_stream *stream) {
  rw_member *member = stream->member;
  bool was_main = member != NULL && stream->session == &member->main;
  detach(stream);
  if (was_main && !rw_worker_is_gone(member->row.info.state)) {
    set_offline(job, member, true);
    allow_for_standbys(job, member);
    if (member->port_answered) {
      probe(job, member, true);
    }
  }
}

void rw_member_report(rw_job *job, const rw_member *member, rw_worker_event event) {
  if (job->output.worker != NULL) {
    job->output.worker(job->output.context, event, &member->row, &member->origin);
  }
}

static void retire(rw_job *job, rw_member *member, rw_worker_state state) {
  rw_worker_info *info = &member->row.info;
  info->state = state;
  member->reconnecting = false;
  rw_member_mark_changed(job, member);
  job->present -= member->row.incarnation != 0;
  rw_member_report(job, member, state == RW_LOST ? RW_WORKER_WAS_LOST : RW_WORKER_LEFT);
  rw_watch_forget(&job->watch, &member->pulse);
  set_offline(job, member, false);
  rw_store_member_gone(job, member);
  if (info->rank == RW_NO_RANK) {
    return;
  }
  if (state == RW_LOST && job->first_lost == RW_NO_RANK && member->slot < job->config.world_size) {
    job->first_lost = member->slot;
  }
  job->lost += state == RW_LOST;
  job->completed += state == RW_COMPLETED;
  job->last_left_well = state == RW_COMPLETED;
}

void rw_member_set_state(rw_job *job, rw_member *member, rw_worker_state state, const char *cause) {
  rw_text_clean(member->row.cause, sizeof member->row.cause, cause);
  member->row.info.state = state;
  rw_member_mark_changed(job, member);
  if (job->generation > 0) {
    rw_table_updates_add(job, member);
  }
  if (state == RW_LOST) {
    rw_member_disconnect(job, member); /* if it lives, it learns why when it tries to resume */
  }
  if (rw_worker_is_gone(state)) {
    retire(job, member, state);
    rw_rounds_review(job, member);
    rw_regroup_member_gone(job, member);
  }
}

void rw_job_complete(rw_job *job) {
  for (rw_rank rank = 0; rank < job->size; rank++) {
    if (rw_worker_is_live(job->members[rank]->row.info.state)) {
      retire(job, job->members[rank], RW_COMPLETED);
    }
  }
  rw_regroup_member_gone(job, NULL);
}

void rw_member_beat(rw_job *job, rw_member *member, const rankwire_v1_Beat *beat) {
  if (member->pulse.watched) {
    rw_watch_heard(&job->watch, &member->pulse);
  }
  if (beat == NULL || !rw_worker_is_live(member->row.info.state)) {
    return;
  }
  rw_time now = job->watch.awake;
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
    rw_member_set_state(job, member, RW_LOST, "its process has ended, or has closed its port");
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
  char cause[RW_CAUSE_SIZE];
  (void)snprintf(cause, sizeof cause, "its process %s%s", how,
                 member == NULL ? " before it joined" : "");
  if (member == NULL) {
    member = rw_member_add(job, &(rw_worker_row){.info.rank = rank});
  }
  if (!rw_worker_is_gone(member->row.info.state)) {
    rw_member_set_state(job, member, RW_LOST, cause);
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
  char cause[RW_CAUSE_SIZE];
  (void)snprintf(cause, sizeof cause, "it did not start within %g s",
                 rw_seconds(job->config.join_timeout));
  for (int32_t slot = 0; slot < job->config.world_size; slot++) {
    if (job->slots[slot]->row.incarnation == 0 && job->slots[slot]->row.info.state == RW_UNINITED) {
      rw_member_set_state(job, job->slots[slot], RW_LOST, cause);
    }
  }
  job->join_overdue = true;
}

/* Ever more rarely, since a heartbeat timeout may be days. */
static void probe_offline(rw_job *job) {
  rw_time now = job->watch.awake;
  int probes = PROBES_PER_TICK;
  rw_member *member = NULL;
  LIST_FOREACH (member, &job->offline, offline) {
    if (member->port_answered && now >= member->next_probe && probes-- > 0) {
      member->next_probe = now + ((now - member->offline_since) / 4);
      probe(job, member, false);
    }
  }
}

rw_time rw_job_tick(rw_job *job, rw_time now) {
  rw_watch_tick(&job->watch, now);
  if (job->reconnect_deadline != 0 && job->watch.awake > job->reconnect_deadline) {
    end_reconnect_period(job);
  }
  rw_pulse *silent = NULL;
  for (int32_t losses = LOSSES_PER_TICK;
       losses > 0 && (silent = rw_watch_take_overdue(&job->watch, job->heartbeat_timeout)) != NULL;
       losses--) {
    char cause[RW_CAUSE_SIZE];
    (void)snprintf(cause, sizeof cause, "it was silent for %g s",
                   rw_seconds(job->heartbeat_timeout));
    rw_member_set_state(job, RW_CONTAINER(silent, rw_member, pulse), RW_LOST, cause);
  }
  rw_table_updates_tick(job);
  probe_offline(job);
  if (job->config.workers != NULL && !job->join_overdue &&
      job->watch.awake > job->config.join_timeout) {
    lose_missing_ranks(job);
  }
  rw_rounds_check_stuck(job);
  rw_deadlocks_tick(job);
  return job->watch.period;
}
