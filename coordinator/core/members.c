/* Adds and finds a job's workers, attaches their streams, and changes their states. */
#include <string.h>

#include "common/base/text.h"
#include "coordinator/core/collective_rounds.h"
#include "coordinator/core/waiters.h"

rw_member *rw_member_find(const rw_job *job, uint64_t incarnation) {
  return rw_map_get(&job->by_incarnation, RW_ID_KEY(incarnation));
}

rw_member *rw_member_named(const rw_job *job, const char *name) {
  return rw_map_get(&job->by_name, RW_TEXT_KEY(name));
}

void rw_job_grow_slots(rw_job *job, int32_t count) {
  RW_ASSERT(count > job->slot_count);
  job->slots = (rw_member **)gpr_realloc((void *)job->slots, (size_t)count * sizeof(rw_member *));
  rw_usage_add(job->config.usage, RW_QUOTA_WORKERS, count - job->slot_count);
  while (job->slot_count < count) {
    job->slots[job->slot_count++] = NULL;
  }
}

static int32_t find_slot(rw_job *job, const rw_worker_info *info) {
  const rw_member *namesake = rw_member_named(job, info->name);
  if (info->rank != RW_NO_RANK || namesake != NULL) {
    return info->rank != RW_NO_RANK ? info->rank : namesake->slot;
  }
  rw_job_grow_slots(job, job->slot_count + 1);
  return job->slot_count - 1;
}

rw_member *rw_member_create(rw_job *job, uint64_t serial) {
  rw_member *member = RW_NEW(rw_member);
  member->serial = serial;
  job->last_serial = RW_MAX(job->last_serial, serial);
  rw_session_init(&member->main.base);
  rw_session_init(&member->bulk.base);
  SLIST_INSERT_HEAD(&job->all_members, member, all_members);
  return member;
}

rw_member *rw_member_add(rw_job *job, const rw_worker_row *row) {
  rw_member *member = rw_member_create(job, job->last_serial + 1);
  member->row = *row;
  member->row.info.state = RW_UNINITED;
  member->row.cause[0] = '\0';
  member->row.inherited = false;
  member->row.group_rank = RW_NO_RANK;
  member->group = row->group[0] == '\0' ? NULL : rw_group_find_or_add(job, rw_view(row->group));
  member->slot = find_slot(job, &row->info);
  job->slots[member->slot] = member;
  if (row->info.rank != RW_NO_RANK) {
    job->whole.members[row->info.rank] = member;
    member->had_rank = true;
  }
  if (row->info.name[0] != '\0') {
    rw_map_put(&job->by_name, RW_TEXT_KEY(row->info.name), member);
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

void rw_member_attach(rw_job *job, rw_member *member, rw_member_session *session,
                      rw_job_stream *stream) {
  RW_ASSERT(stream->member == NULL && member->row.info.state != RW_LOST);
  hang_up(job, session);
  session->stream = stream;
  stream->member = member;
  stream->session = session;
  if (session == &member->bulk) {
    member->bulk_invited = true;
  } else {
    rw_loss_detection_connected(job, member);
  }
}

void rw_job_disconnected(rw_job *job, rw_job_stream *stream) {
  rw_member *member = stream->member;
  bool was_main = member != NULL && stream->session == &member->main;
  detach(stream);
  if (was_main && !rw_worker_is_gone(member->row.info.state)) {
    rw_loss_detection_disconnected(job, member);
  }
}

void rw_member_report(rw_job *job, const rw_member *member, rw_worker_event event) {
  rw_worker_info info = member->row.info;
  if (event == RW_WORKER_WAS_LOST) {
    rw_recent_events_add(job, rankwire_v1_JobEvent_LOST, "%s was lost: %s",
                         rw_worker_describe(&info).text, member->row.cause);
  } else if (event == RW_WORKER_JOINED && member->late) {
    rw_recent_events_add(job, rankwire_v1_JobEvent_JOINED, "%s has joined",
                         rw_worker_describe(&info).text);
  }
  if (job->output.worker != NULL) {
    job->output.worker(job->output.context, event, &member->row, &member->certificate,
                       &member->origin);
  }
}

void rw_member_trace(rw_job *job, const rw_member *member, const char *event) {
  if (job->output.trace != NULL) {
    job->output.trace(job->output.context, &member->row, event);
  }
}

static void count_departure(rw_job *job, const rw_member *member) {
  rw_worker_state state = member->row.info.state;
  RW_EACH_GROUP_OF (group, job, member) {
    if (rw_rank_in(group, member) != RW_NO_RANK) {
      group->lost += state == RW_LOST;
      group->completed += state == RW_COMPLETED;
      RW_ASSERT(group->lost + group->completed <= group->size);
    }
  }
  bool has_rank = member->row.info.rank != RW_NO_RANK;
  if (!has_rank && (member->group == NULL || rw_member_is_guest(member))) {
    return;
  }
  if (state == RW_LOST && job->first_lost == RW_NO_RANK && member->slot < job->config.world_size) {
    job->first_lost = member->slot;
  }
  job->outsiders -= !has_rank;
  job->lost_in_groups += has_rank && state == RW_LOST && member->group != NULL;
  job->last_left_well = state == RW_COMPLETED;
}

static void retire(rw_job *job, rw_member *member, rw_worker_state state) {
  member->row.info.state = state;
  rw_member_mark_changed(job, member);
  job->present -= member->row.incarnation != 0;
  rw_member_report(job, member, state == RW_LOST ? RW_WORKER_WAS_LOST : RW_WORKER_LEFT);
  rw_loss_detection_forget(job, member);
  rw_stalls_forget(member);
  rw_waiters_member_gone(job, member);
  rw_snapshots_member_gone(job, member);
  count_departure(job, member);
  RW_ASSERT(job->present >= 0 && job->outsiders >= 0);
}

void rw_job_count_outsiders(rw_job *job) {
  job->outsiders = job->lost_in_groups = 0;
  for (int32_t slot = 0; job->named_groups > 0 && slot < job->slot_count; slot++) {
    const rw_member *member = job->slots[slot];
    job->outsiders +=
        member != NULL && rw_member_is_outsider(member) && !rw_member_is_guest(member);
  }
  for (rw_rank rank = 0; job->named_groups > 0 && rank < job->whole.size; rank++) {
    const rw_member *member = job->whole.members[rank];
    job->lost_in_groups +=
        member != NULL && member->group != NULL && member->row.info.state == RW_LOST;
  }
}

/* Fails what still waits in a job that has ended, and sends its guests away. */
static void end_job(rw_job *job, const rw_error *reason) {
  TAILQ_EACH (group, &job->groups, groups) {
    rw_rounds_fail(job, group, reason);
  }
  rw_shutdown_fail(job, reason);
  rw_regroups_end(job);
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    rw_member *member = job->slots[slot];
    if (!rw_worker_is_live(member->row.info.state)) {
      continue;
    }
    retire(job, member, RW_COMPLETED);
    if (!member->has_shut_down) {
      rw_buffer *refusal = rw_job_encode_refusal(
          &(rw_error){.code = RW_ABORTED, .message = "the job has ended"}, false);
      if (member->main.stream != NULL) {
        rw_job_send(job, member->main.stream, refusal);
      }
      rw_buffer_unref(refusal);
      rw_member_disconnect(job, member);
    }
  }
}

void rw_member_set_state(rw_job *job, rw_member *member, rw_worker_state state, const char *cause) {
  RW_ASSERT(!rw_worker_is_gone(member->row.info.state));
  rw_text_clean(member->row.cause, sizeof member->row.cause, cause);
  member->row.info.state = state;
  rw_member_mark_changed(job, member);
  if (job->whole.generation > 0) {
    rw_table_updates_add(job, member);
  }
  if (state == RW_LOST) {
    rw_member_disconnect(job, member); /* if it lives, it learns why when it tries to resume */
  }
  if (!rw_worker_is_gone(state)) {
    return;
  }
  retire(job, member, state);
  RW_EACH_GROUP_OF (group, job, member) {
    rw_rounds_review(job, group);
    if (group->lost > 0 && !LIST_EMPTY(&group->waiters)) {
      rw_error loss;
      rw_group_fail_for(job, group, RW_LOST, &loss);
      rw_waiters_end_generation(job, group, &loss);
    }
  }
  rw_shutdown_review(job, member);
  rw_regroup_member_gone(job, member);
  if (rw_job_has_ended(job)) {
    end_job(job, &(rw_error){.code = RW_UNAVAILABLE, .message = "the job has ended"});
  }
}

void rw_job_complete(rw_job *job) {
  end_job(job, &(rw_error){.code = RW_UNAVAILABLE, .message = "the job has shut down"});
}
