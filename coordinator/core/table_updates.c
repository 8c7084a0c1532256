/* Sends the worker table, and each change of a worker's state, to all members. In a large job close
 * changes share a message, since many losses would otherwise cost the square of its size. */
#include "common/membership/rows.h"
#include "coordinator/core/job_internal.h"

/* Past this many messages in one tick, changes are batched. */
enum { UPDATES_PER_TICK = 2048 };

static rw_row_writer update_writer(const rw_job *job, rw_draft draft) {
  rankwire_v1_Table *table = rankwire_v1_ToWorker_mutable_table_update(draft.message, draft.arena);
  rankwire_v1_Table_set_joined(table, job->last_serial);
  return (rw_row_writer){table, .arena = draft.arena};
}

void rw_table_updates_flush(rw_job *job) {
  if (STAILQ_EMPTY(&job->table_updates)) {
    return;
  }
  rw_draft draft = rw_draft_begin();
  rw_row_writer writer = update_writer(job, draft);
  STAILQ_EACH (member, &job->table_updates, table_updates) {
    rw_worker_row row = rw_member_shown_row(job, member);
    rw_rows_write(&writer, &row);
    member->update_pending = false;
    rw_member_mark_changed(job, member);
  }
  STAILQ_INIT(&job->table_updates);
  job->update_debt += job->whole.size;
  rw_draft_send_to_group(job, &job->whole, draft);
}

static void defer(rw_job *job, rw_member *member) {
  if (!member->update_pending) {
    member->update_pending = true;
    STAILQ_INSERT_TAIL(&job->table_updates, member, table_updates);
  }
}

void rw_table_updates_add(rw_job *job, rw_member *member) {
  defer(job, member);
  /* The first loss or departure fails the others' waits, so they must hear of it before that. */
  rw_worker_state state = member->row.info.state;
  bool first_to_go = false;
  RW_EACH_GROUP_OF (group, job, member) {
    first_to_go |= rw_rank_in(group, member) != RW_NO_RANK && rw_worker_is_gone(state) &&
                   (state == RW_LOST ? group->lost : group->completed) == 0;
  }
  /* A shutdown outlasts the losses in named groups, and fails for the first outside them. */
  first_to_go |= state == RW_LOST && member->group == NULL && member->row.info.rank != RW_NO_RANK &&
                 job->whole.lost == job->lost_in_groups;
  if (first_to_go || job->update_debt < UPDATES_PER_TICK) {
    rw_table_updates_flush(job);
  }
}

void rw_table_updates_tick(rw_job *job) {
  job->update_debt = RW_MAX(job->update_debt - UPDATES_PER_TICK, 0);
  if (job->update_debt < UPDATES_PER_TICK) {
    rw_table_updates_flush(job);
  }
}

void rw_table_updates_catch_up(rw_job *job, rw_member *member) {
  rw_draft draft = rw_draft_begin();
  rw_row_writer writer = update_writer(job, draft);
  for (rw_rank rank = 0; rank < job->whole.size; rank++) {
    if (job->whole.members[rank]->row.info.state != RW_UNINITED) {
      rw_rows_write(&writer, &job->whole.members[rank]->row);
    }
  }
  rw_draft_send_main(job, member, draft);
}

void rw_table_updates_defer_group(rw_job *job, const rw_group *group) {
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    rw_member *member = job->slots[slot];
    if (member->group == group && (rw_worker_is_live(member->row.info.state) ||
                                   rw_member_shown_row(job, member).group_rank != RW_NO_RANK)) {
      defer(job, member);
    }
  }
}

static rw_draft draft_table(const rw_job *job, const rw_group *group) {
  rw_draft draft = rw_draft_begin();
  rw_row_writer writer = {.table = rankwire_v1_ToWorker_mutable_table(draft.message, draft.arena),
                          .arena = draft.arena};
  bool named = rw_group_is_named(group);
  rankwire_v1_Table_set_generation(writer.table, group->generation);
  rankwire_v1_Table_set_own_group(writer.table, named);
  rankwire_v1_Table_set_joined(writer.table, job->last_serial);
  for (rw_rank rank = 0; rank < group->size; rank++) {
    const rw_member *member = group->members[rank];
    rw_worker_row row = named ? member->row : rw_member_shown_row(job, member);
    row.info.rank = rank;
    rw_rows_write(&writer, &row);
  }
  for (int32_t slot = 0; !named && job->named_groups > 0 && slot < job->slot_count; slot++) {
    const rw_member *member = job->slots[slot];
    rw_worker_row row = rw_member_shown_row(job, member);
    if (member->group != NULL && member->row.info.rank == RW_NO_RANK &&
        (rw_member_is_outsider(member) || row.inherited || row.group_rank != RW_NO_RANK)) {
      rw_rows_write(&writer, &row);
    }
  }
  return draft;
}

void rw_table_updates_send_generation(rw_job *job, const rw_group *group, bool first) {
  rw_table_updates_flush(job);
  TAILQ_EACH (each, &job->groups, groups) {
    if (each == group || first) {
      rw_draft_send_to_group(job, each, draft_table(job, each));
    }
  }
}

/* The others are told first, so that they mostly know it by the time that it calls them. */
void rw_table_updates_introduce(rw_job *job, rw_member *member) {
  rw_table_updates_flush(job);
  rw_draft_send_main(job, member, draft_table(job, &job->whole));
}
