/* Rebuilds a job from its saves after a takeover, and serves its waiting requests again. */
#include "common/base/buffer.h"
#include "common/base/text.h"
#include "coordinator/core/failed_collectives.h"
#include "coordinator/core/snapshot_entries.h"
#include "coordinator/core/unsaved_changes.h"

static rw_status fail_damaged(const char *what, rw_error *error) {
  return rw_fail(error, RW_DATA_LOSS, "%s is damaged", what);
}

/* No quota is charged for restored messages, since most were confirmed after their save. */
static rw_status restore_blobs(rw_job *job, const rankwire_storage_Job *saved, rw_error *error) {
  rw_journal *journal = job->journal;
  size_t count = 0;
  const upb_StringView *blobs = rankwire_storage_Job_blobs(saved, &count);
  journal->blobs = (rw_buffer **)gpr_realloc(
      (void *)journal->blobs, (journal->blob_count + count + 1) * sizeof(rw_buffer *));
  for (size_t i = 0; i < count; i++) {
    rw_buffer *blob = rw_buffer_copy(blobs[i].data, blobs[i].size);
    if (blob == NULL) {
      return rw_job_fail_for_memory(error);
    }
    journal->blobs[journal->blob_count++] = blob;
  }
  return RW_OK;
}

static rw_status restore_message(const rw_job *job, rw_session *base,
                                 const rankwire_storage_Message *saved, rw_error *error) {
  uint64_t blob = rankwire_storage_Message_blob(saved);
  if (blob > job->journal->blob_count) {
    return fail_damaged("a message", error);
  }
  upb_StringView bytes = rankwire_storage_Message_rest(saved);
  rw_buffer *rest = rw_buffer_copy(bytes.data, bytes.size);
  if (rest == NULL) {
    return rw_job_fail_for_memory(error);
  }
  rw_buffer *message =
      blob == 0 ? rw_buffer_ref(rest) : rw_buffer_pair(job->journal->blobs[blob - 1], rest);
  rw_session_keep(base, message);
  rw_buffer_unref(message);
  rw_buffer_unref(rest);
  return RW_OK;
}

static rw_status restore_session(const rw_job *job, rw_member_session *session,
                                 const rankwire_storage_Session *saved, rw_error *error) {
  if (saved == NULL) {
    return fail_damaged("a session", error);
  }
  rw_session *base = &session->base;
  size_t count = 0;
  const rankwire_storage_Message *const *messages =
      rankwire_storage_Session_messages(saved, &count);
  uint64_t sent = rankwire_storage_Session_sent(saved);
  uint64_t confirmed = rankwire_storage_Session_confirmed(saved);
  if (confirmed > base->sent) {
    rw_session_clear(base);
    base->sent = base->confirmed = confirmed;
  }
  if (base->sent + count != sent || !rw_session_confirm(base, confirmed)) {
    return fail_damaged("a session", error);
  }
  for (size_t i = 0; i < count; i++) {
    RW_TRY(restore_message(job, base, messages[i], error));
  }
  base->received = session->saved_received = rankwire_storage_Session_received(saved);
  session->saved_sent = sent;
  return RW_OK;
}

static void restore_row(rw_worker_row *row, const rankwire_storage_Member *saved) {
  rw_view_to_string(row->info.name, sizeof row->info.name, rankwire_storage_Member_name(saved));
  rw_view_to_string(row->info.ip, sizeof row->info.ip, rankwire_storage_Member_ip(saved));
  rw_view_to_string(row->cause, sizeof row->cause, rankwire_storage_Member_cause(saved));
  row->info.rank = rankwire_storage_Member_rank(saved);
  row->info.port = (uint16_t)rankwire_storage_Member_port(saved);
  row->info.state = (rw_worker_state)rankwire_storage_Member_state(saved);
  row->incarnation = rankwire_storage_Member_incarnation(saved);
}

static void restore_place(rw_job *job, rw_member *member, const rankwire_storage_Member *saved) {
  member->slot = rankwire_storage_Member_slot(saved);
  if (member->slot >= job->slot_count) {
    rw_job_grow_slots(job, member->slot + 1);
  }
  if (rankwire_storage_Member_holds_slot(saved)) {
    job->slots[member->slot] = member;
  }
  const char *name = member->row.info.name;
  if (rankwire_storage_Member_holds_name(saved)) {
    rw_map_put(&job->by_name, RW_TEXT_KEY(name), member);
  }
}

static rw_status restore_membership(const rw_job *job, rw_member *member,
                                    const rankwire_storage_Member *saved, rw_error *error) {
  upb_StringView name = rankwire_storage_Member_group(saved);
  /* A leader of the first release saves no group, and that must not undo an earlier save. */
  if (name.size == 0 && member->group != NULL) {
    return RW_OK;
  }
  member->group = name.size == 0 ? NULL : rw_group_find(job, name);
  member->row.group_rank = name.size == 0 ? RW_NO_RANK : rankwire_storage_Member_group_rank(saved);
  member->unnamed = rankwire_storage_Member_unnamed(saved);
  rw_view_to_string(member->row.group, sizeof member->row.group, name);
  return name.size == 0 || member->group != NULL ? RW_OK : fail_damaged("a worker's group", error);
}

static rw_status restore_member(rw_job *job, const rankwire_storage_Member *saved,
                                rw_error *error) {
  if ((uint32_t)rankwire_storage_Member_slot(saved) >= RW_MAX_WORLD ||
      (uint32_t)rankwire_storage_Member_state(saved) > RW_LOST) {
    return fail_damaged("a worker", error);
  }
  uint64_t serial = rankwire_storage_Member_serial(saved);
  rw_member *member = rw_map_get(&job->journal->by_serial, RW_ID_KEY(serial));
  if (member == NULL) {
    member = rw_member_create(job, serial);
    rw_map_put(&job->journal->by_serial, RW_ID_KEY(serial), member);
  }
  /* The first generation may have renamed it. */
  if (rw_member_named(job, member->row.info.name) == member) {
    rw_map_remove(&job->by_name, RW_TEXT_KEY(member->row.info.name));
  }
  restore_row(&member->row, saved);
  RW_TRY(restore_membership(job, member, saved, error));
  restore_place(job, member, saved);
  rw_view_to_string(member->origin.ip, sizeof member->origin.ip,
                    rankwire_storage_Member_origin(saved));
  rw_view_to_string(member->certificate.uri, sizeof member->certificate.uri,
                    rankwire_storage_Member_certificate_uri(saved));
  rw_view_to_string(member->certificate.serial.text, sizeof member->certificate.serial.text,
                    rankwire_storage_Member_certificate_serial(saved));
  member->had_rank = rankwire_storage_Member_had_rank(saved);
  member->late = rankwire_storage_Member_late(saved);
  member->update_pending = rankwire_storage_Member_update_pending(saved);
  member->bulk_invited = rankwire_storage_Member_bulk_invited(saved);
  member->progress.value = rankwire_storage_Member_progress(saved);
  RW_TRY(restore_session(job, &member->main, rankwire_storage_Member_main(saved), error));
  return restore_session(job, &member->bulk, rankwire_storage_Member_bulk(saved), error);
}

static rw_status restore_waits(rw_job *job, const rankwire_storage_Wait *const *waits, size_t count,
                               bool ended, rw_error *error) {
  for (size_t i = 0; i < count; i++) {
    rw_member *member =
        rw_map_get(&job->journal->by_serial, RW_ID_KEY(rankwire_storage_Wait_member(waits[i])));
    uint64_t id = rankwire_storage_Wait_id(waits[i]);
    if (member != NULL && ended) {
      rw_journal_answer(job, member, id);
    } else if (member == NULL ||
               rw_journal_add_wait(job, member, id, rankwire_storage_Wait_request(waits[i])) ==
                   NULL) {
      return fail_damaged("a wait", error);
    }
  }
  return RW_OK;
}

void rw_failure_restore(const rankwire_storage_Failure *saved, rw_error *failure) {
  rw_fail(failure, rw_status_from_number(rankwire_storage_Failure_code(saved)), "%.*s",
          RW_VIEW(rankwire_storage_Failure_message(saved)));
  size_t count = 0;
  const int32_t *ranks = rankwire_storage_Failure_ranks(saved, &count);
  for (size_t i = 0; i < count; i++) {
    rw_error_blame(failure, ranks[i]);
  }
}

static void resize(rw_group *group, int32_t size) {
  if (size != group->size) {
    free((void *)group->members);
    group->members = (rw_member **)gpr_zalloc((size_t)size * sizeof(rw_member *));
    group->size = size;
  }
}

static rw_status restore_header(rw_job *job, const rankwire_storage_Job *saved, rw_error *error) {
  int32_t size = rankwire_storage_Job_size(saved);
  job->whole.generation = rankwire_storage_Job_generation(saved);
  job->whole.out_of_step = rankwire_storage_Job_out_of_step(saved);
  job->first_lost = rankwire_storage_Job_first_lost(saved);
  job->heartbeat_timeout = rankwire_storage_Job_heartbeat_timeout(saved);
  job->stall_timeout = rankwire_storage_Job_stall_timeout(saved);
  rw_view_to_string(job->progress_name, sizeof job->progress_name,
                    rankwire_storage_Job_progress_name(saved));
  /* A leader of the first release saves neither, and that must not undo an earlier save. */
  if (rankwire_storage_Job_has_version(saved) || job->version.text[0] == '\0') {
    job->version = rw_version_read(rankwire_storage_Job_version(saved));
    job->features = rankwire_storage_Job_features(saved);
  }
  /* Nor does it save these two, which only grow. */
  job->outage_timeout = RW_MAX(job->outage_timeout, rankwire_storage_Job_outage_timeout(saved));
  job->join_timeout = RW_MAX(job->join_timeout, rankwire_storage_Job_join_timeout(saved));
  if (size < 1 || size > RW_MAX_WORLD ||
      (job->whole.generation == 0 && size != job->config.world_size) ||
      job->heartbeat_timeout < 0 || job->stall_timeout < 0) {
    return fail_damaged("its header", error);
  }
  resize(&job->whole, size);
  if (job->failure == NULL && rankwire_storage_Job_has_failure(saved)) {
    job->failure = RW_NEW(rw_error);
    rw_failure_restore(rankwire_storage_Job_failure(saved), job->failure);
  }
  return RW_OK;
}

static rw_status restore_failed_round(rw_job *job, rw_group *group,
                                      const rankwire_storage_FailedRound *saved, rw_error *error) {
  upb_StringView pending = rankwire_storage_FailedRound_pending(saved);
  rw_failed_round *round = NULL;
  if (rankwire_storage_FailedRound_has_failure(saved) &&
      pending.size == rw_failed_round_bitmap_size(group)) {
    rw_error failure;
    rw_failure_restore(rankwire_storage_FailedRound_failure(saved), &failure);
    round =
        failure.code == RW_OK
            ? NULL
            : rw_failed_round_add(job, group, rankwire_storage_FailedRound_name(saved), &failure);
  }
  if (round == NULL) {
    return fail_damaged("a failed collective", error);
  }
  for (rw_rank rank = 0; rank < group->size; rank++) {
    if (((uint8_t)pending.data[rank / 8] & (1U << ((unsigned)rank % 8))) != 0) {
      rw_failed_round_expect(round, rank);
    }
  }
  return RW_OK;
}

static rw_status restore_group(rw_job *job, const rankwire_storage_Group *saved, rw_error *error) {
  upb_StringView name = rankwire_storage_Group_name(saved);
  int32_t size = rankwire_storage_Group_size(saved);
  if (rw_group_name_check(name.data, name.size, NULL) != RW_OK || size < 0 || size > RW_MAX_WORLD ||
      (size == 0) != (rankwire_storage_Group_generation(saved) == 0)) {
    return fail_damaged("a group", error);
  }
  rw_group *group = rw_group_find_or_add(job, name);
  group->generation = rankwire_storage_Group_generation(saved);
  group->out_of_step = rankwire_storage_Group_out_of_step(saved);
  group->initial = rankwire_storage_Group_initial(saved);
  resize(group, size);
  size_t count = 0;
  const rankwire_storage_FailedRound *const *failed =
      rankwire_storage_Group_failed_rounds(saved, &count);
  for (size_t i = 0; i < count; i++) {
    RW_TRY(restore_failed_round(job, group, failed[i], error));
  }
  return RW_OK;
}

rw_status rw_job_restore(rw_job *job, const rankwire_storage_Job *saved, rw_error *error) {
  job->journal->is_new = false;
  TAILQ_EACH (group, &job->groups, groups) {
    rw_failed_rounds_clear(job, group);
  }
  RW_TRY(restore_header(job, saved, error));
  RW_TRY(restore_blobs(job, saved, error));
  size_t count = 0;
  const rankwire_storage_FailedRound *const *failed =
      rankwire_storage_Job_failed_rounds(saved, &count);
  for (size_t i = 0; i < count; i++) {
    RW_TRY(restore_failed_round(job, &job->whole, failed[i], error));
  }
  const rankwire_storage_Group *const *groups = rankwire_storage_Job_groups(saved, &count);
  for (size_t i = 0; i < count; i++) {
    RW_TRY(restore_group(job, groups[i], error));
  }
  const rankwire_storage_Member *const *members = rankwire_storage_Job_members(saved, &count);
  for (size_t i = 0; i < count; i++) {
    RW_TRY(restore_member(job, members[i], error));
  }
  const rankwire_storage_Wait *const *waits = rankwire_storage_Job_ended_waits(saved, &count);
  RW_TRY(restore_waits(job, waits, count, true, error));
  waits = rankwire_storage_Job_waits(saved, &count);
  RW_TRY(restore_waits(job, waits, count, false, error));
  RW_TRY(rw_entries_restore(job, saved, error));
  return rw_snapshots_restore(job, saved, error);
}

/* Derives what was not saved. */
static rw_status resume_member(rw_job *job, rw_member *member, rw_error *error) {
  const rw_worker_info *info = &member->row.info;
  RW_EACH_GROUP_OF (group, job, member) {
    rw_rank rank = rw_rank_in(group, member);
    if (rank == RW_NO_RANK) {
      continue;
    }
    if (rank < 0 || rank >= group->size || group->members[rank] != NULL) {
      return fail_damaged("its table", error);
    }
    group->members[rank] = member;
    group->lost += info->state == RW_LOST;
    group->completed += info->state == RW_COMPLETED;
  }
  uint64_t incarnation = member->row.incarnation;
  if (incarnation != 0 && rw_member_find(job, incarnation) != NULL) {
    return fail_damaged("its table", error);
  }
  if (incarnation != 0) {
    rw_map_put(&job->by_incarnation, RW_ID_KEY(incarnation), member);
  }
  if (incarnation != 0 && !rw_worker_is_gone(info->state)) {
    job->present++;
    rw_member_await_reconnect(job, member);
  }
  if (info->state == RW_STALLED) {
    member->progress = (rw_progress){true, member->progress.value, -job->stall_timeout - 1};
  }
  rw_usage_add(job->config.usage, RW_QUOTA_STORE_BYTES, member->late ? RW_MEMBER_FOOTPRINT : 0);
  return RW_OK;
}

/* A worker and its replacement may both have an update pending, and the one that is gone is first.
 */
static void resume_table_updates(rw_job *job, bool gone) {
  SLIST_EACH (member, &job->all_members, all_members) {
    if (member->update_pending && rw_worker_is_gone(member->row.info.state) == gone) {
      STAILQ_INSERT_TAIL(&job->table_updates, member, table_updates);
    }
  }
}

/* The request waits as it did before, unless a quota is lower now. */
static rw_status resume_wait(rw_job *job, rw_open_request *wait, rw_error *error) {
  upb_Arena *arena = rw_arena_create();
  const rankwire_v1_Request *request = rankwire_v1_Request_parse(wait->request, wait->size, arena);
  rw_member *member = wait->member;
  uint64_t id = wait->id;
  bool sound = request != NULL && rankwire_v1_Request_id(request) == id &&
               !rankwire_v1_Request_has_withdraw(request) && member->reconnecting;
  rw_error refusal;
  if (sound && rw_job_serve(job, member, request, &refusal) != RW_OK) {
    rw_member_respond(job, member, id, &refusal);
  }
  upb_Arena_Free(arena);
  return sound ? RW_OK : fail_damaged("a wait", error);
}

static rw_status check_tables(const rw_job *job, rw_error *error) {
  bool sound = true;
  TAILQ_EACH (group, &job->groups, groups) {
    for (rw_rank rank = 0; group->generation > 0 && rank < group->size; rank++) {
      sound &= group->members[rank] != NULL;
    }
  }
  for (int32_t slot = 0; job->whole.generation > 0 && slot < job->slot_count; slot++) {
    sound &= job->slots[slot] != NULL;
  }
  return sound ? RW_OK : fail_damaged("its table", error);
}

rw_status rw_job_resume(rw_job *job, rw_error *error) {
  rw_journal *journal = job->journal;
  rw_journal_forget_blobs(journal);
  if (job->heartbeat_timeout > 0) {
    job->detector.period = rw_heartbeat_tick(job->heartbeat_timeout);
  }
  SLIST_EACH (member, &job->all_members, all_members) {
    RW_TRY(resume_member(job, member, error));
  }
  RW_TRY(check_tables(job, error));
  rw_job_count_outsiders(job);
  resume_table_updates(job, true);
  resume_table_updates(job, false);
  /* Serving one may answer and free others, so take each from the front and move it to the back. */
  for (rw_open_request *wait = NULL;
       (wait = TAILQ_FIRST(&journal->waits)) != NULL && !wait->saved;) {
    wait->saved = true;
    TAILQ_REMOVE(&journal->waits, wait, order);
    TAILQ_INSERT_TAIL(&journal->waits, wait, order);
    RW_TRY(resume_wait(job, wait, error));
  }
  rw_snapshots_resume(job);
  return RW_OK;
}
