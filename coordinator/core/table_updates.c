/* Sends the worker table, and each change of a worker's state, to all members. In a large job close
 * changes share a message, since many losses would otherwise cost the square of its size. */
#include "common/membership/rows.h"
#include "coordinator/core/job_internal.h"

/* Past this many messages in one tick, changes are batched. */
enum { UPDATES_PER_TICK = 2048 };

static rw_row_writer update_writer(rw_draft draft) {
  return (rw_row_writer){
      .table = rankwire_v1_ToWorker_mutable_table_update(draft.message, draft.arena),
      .arena = draft.arena};
}

void rw_table_updates_flush(rw_job *job) {
  if (STAILQ_EMPTY(&job->table_updates)) {
    return;
  }
  rw_draft draft = rw_draft_begin();
  rw_row_writer writer = update_writer(draft);
  STAILQ_EACH (member, &job->table_updates, table_updates) {
    rw_rows_write(&writer, &member->row);
    member->update_pending = false;
    rw_member_mark_changed(job, member);
  }
  STAILQ_INIT(&job->table_updates);
  job->update_debt += job->size;
  rw_draft_broadcast(job, draft);
}

void rw_table_updates_add(rw_job *job, rw_member *member) {
  if (!member->update_pending) {
    member->update_pending = true;
    STAILQ_INSERT_TAIL(&job->table_updates, member, table_updates);
  }
  /* The first loss or departure fails the others' waits, so they must hear of it before that. */
  const rw_worker_info *info = &member->row.info;
  bool first_to_go = info->rank != RW_NO_RANK && rw_worker_is_gone(info->state) &&
                     (info->state == RW_LOST ? job->lost : job->completed) == 0;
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
  rw_row_writer writer = update_writer(draft);
  for (rw_rank rank = 0; rank < job->size; rank++) {
    if (job->members[rank]->row.info.state != RW_UNINITED) {
      rw_rows_write(&writer, &job->members[rank]->row);
    }
  }
  rw_draft_send_main(job, member, draft);
}

void rw_table_updates_send_table(rw_job *job) {
  rw_draft draft = rw_draft_begin();
  rw_row_writer writer = {.table = rankwire_v1_ToWorker_mutable_table(draft.message, draft.arena),
                          .arena = draft.arena};
  rankwire_v1_Table_set_generation(writer.table, job->generation);
  for (rw_rank rank = 0; rank < job->size; rank++) {
    rw_rows_write(&writer, &job->members[rank]->row);
  }
  rw_draft_broadcast(job, draft);
}
