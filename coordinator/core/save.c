/* Writes a job, or what has changed in it, as a rankwire.storage.Job. */
#include <openssl/sha.h>

#include "common/base/buffer.h"
#include "coordinator/core/failed_collectives.h"
#include "coordinator/core/snapshot_entries.h"
#include "coordinator/core/unsaved_changes.h"

/* A shorter message is saved in each session that has it. */
enum { SHORTEST_BLOB = 256 };

typedef struct saving {
  rw_job *job;
  bool whole;
  rankwire_storage_Job *saved;
  upb_Arena *arena;
  rw_map blob_numbers; /* by address, so that a message to all is hashed once */
} saving;

/* Every rank may get one large value, each in an answer of its own, and etcd should get it once. */
static uint64_t save_blob(saving *to, rw_bytes bytes) {
  rw_journal *journal = to->job->journal;
  rw_key address = RW_ID_KEY((uintptr_t)bytes.data);
  void *number = rw_map_get(&to->blob_numbers, address);
  if (number != NULL) {
    return (uintptr_t)number;
  }
  unsigned char digest[SHA256_DIGEST_LENGTH];
  rw_key content = {digest, sizeof digest};
  SHA256(bytes.data, bytes.size, digest);
  number = rw_map_get(&journal->blob_numbers, content);
  if (number == NULL) {
    number = (void *)(uintptr_t)++journal->blob_count;  // NOLINT(performance-no-int-to-ptr)
    rw_map_put(&journal->blob_numbers, content, number);
    rankwire_storage_Job_add_blobs(to->saved, (upb_StringView){bytes.data, bytes.size}, to->arena);
  }
  rw_map_put(&to->blob_numbers, address, number);
  return (uintptr_t)number;
}

/* A message has two segments at most, and others may share the first. */
static void save_message(saving *to, const rw_buffer *message, rankwire_storage_Message *saved) {
  RW_ASSERT(rw_buffer_count(message) <= 2);
  rw_bytes rest = rw_buffer_segment(message, 1);
  if (rw_buffer_segment(message, 0).size >= SHORTEST_BLOB) {
    rankwire_storage_Message_set_blob(saved, save_blob(to, rw_buffer_segment(message, 0)));
  } else {
    uint8_t *joined = upb_Arena_Malloc(to->arena, rw_buffer_size(message));
    rest = (rw_bytes){joined, (size_t)(rw_buffer_flatten(message, joined) - joined)};
  }
  rankwire_storage_Message_set_rest(saved, (upb_StringView){rest.data, rest.size});
}

static void save_session(saving *to, rw_member_session *session, rankwire_storage_Session *saved) {
  const rw_session *base = &session->base;
  rankwire_storage_Session_set_received(saved, base->received);
  rankwire_storage_Session_set_sent(saved, base->sent);
  rankwire_storage_Session_set_confirmed(saved, base->confirmed);
  for (const rw_kept_message *kept = to->whole || base->confirmed >= session->saved_sent
                                         ? STAILQ_FIRST(&base->kept)
                                         : session->first_unsaved;
       kept != NULL; kept = STAILQ_NEXT(kept, next)) {
    save_message(to, kept->message, rankwire_storage_Session_add_messages(saved, to->arena));
  }
  session->first_unsaved = NULL;
  session->saved_sent = base->sent;
  session->earlier_received = session->saved_received;
  session->saved_received = base->received;
  session->saved_in = to->job->journal->saves;
}

static void save_member(saving *to, rw_member *member) {
  const rw_worker_info *info = &member->row.info;
  rankwire_storage_Member *saved = rankwire_storage_Job_add_members(to->saved, to->arena);
  rankwire_storage_Member_set_serial(saved, member->serial);
  rankwire_storage_Member_set_name(saved, rw_view(info->name));
  rankwire_storage_Member_set_rank(saved, info->rank);
  rankwire_storage_Member_set_ip(saved, rw_view(info->ip));
  rankwire_storage_Member_set_port(saved, info->port);
  rankwire_storage_Member_set_state(saved, (int32_t)info->state);
  rankwire_storage_Member_set_incarnation(saved, member->row.incarnation);
  rankwire_storage_Member_set_cause(saved, rw_view(member->row.cause));
  rankwire_storage_Member_set_origin(saved, rw_view(member->origin.ip));
  rankwire_storage_Member_set_certificate_uri(saved, rw_view(member->certificate.uri));
  rankwire_storage_Member_set_certificate_serial(saved, rw_view(member->certificate.serial.text));
  rankwire_storage_Member_set_slot(saved, member->slot);
  rankwire_storage_Member_set_holds_slot(saved, to->job->slots[member->slot] == member);
  rankwire_storage_Member_set_holds_name(saved, rw_member_named(to->job, info->name) == member);
  rankwire_storage_Member_set_had_rank(saved, member->had_rank);
  rankwire_storage_Member_set_group(saved, rw_view(member->row.group));
  rankwire_storage_Member_set_group_rank(saved, member->group == NULL ? 0 : member->row.group_rank);
  rankwire_storage_Member_set_unnamed(saved, member->unnamed);
  rankwire_storage_Member_set_late(saved, member->late);
  rankwire_storage_Member_set_update_pending(saved, member->update_pending);
  rankwire_storage_Member_set_bulk_invited(saved, member->bulk_invited);
  rankwire_storage_Member_set_progress(saved,
                                       info->state == RW_STALLED ? member->progress.value : 0);
  save_session(to, &member->main, rankwire_storage_Member_mutable_main(saved, to->arena));
  save_session(to, &member->bulk, rankwire_storage_Member_mutable_bulk(saved, to->arena));
  member->changed = false;
}

static void save_members(saving *to) {
  rw_job *job = to->job;
  rw_member *member = NULL;
  if (to->whole) {
    SLIST_FOREACH (member, &job->all_members, all_members) {
      save_member(to, member);
    }
  } else {
    SLIST_FOREACH (member, &job->changed_members, changes) {
      save_member(to, member);
    }
  }
  SLIST_INIT(&job->changed_members);
}

static void save_wait(const rw_open_request *wait, rankwire_storage_Wait *saved) {
  rankwire_storage_Wait_set_member(saved, wait->member->serial);
  rankwire_storage_Wait_set_id(saved, wait->id);
  rankwire_storage_Wait_set_request(
      saved, (upb_StringView){wait->size > 0 ? wait->request : "", wait->size});
}

static void save_waits(const saving *to) {
  rw_journal *journal = to->job->journal;
  rw_open_request *wait = NULL;
  TAILQ_FOREACH (wait, &journal->ended_waits, order) {
    if (!to->whole) {
      save_wait(wait, rankwire_storage_Job_add_ended_waits(to->saved, to->arena));
    }
  }
  rw_journal_forget_ended_waits(journal);
  rw_open_request *first = NULL;
  TAILQ_FOREACH_REVERSE (wait, &journal->waits, rw_open_request_list, order) {
    if (wait->saved && !to->whole) {
      break;
    }
    first = wait;
  }
  for (wait = first; wait != NULL; wait = TAILQ_NEXT(wait, order)) {
    save_wait(wait, rankwire_storage_Job_add_waits(to->saved, to->arena));
    wait->saved = true;
  }
}

void rw_failure_save(const rw_error *failure, rankwire_storage_Failure *saved, upb_Arena *arena) {
  rankwire_storage_Failure_set_code(saved, failure->code);
  rankwire_storage_Failure_set_message(saved, rw_view_copy(failure->message, arena));
  for (uint32_t i = 0; i < failure->rank_count; i++) {
    rankwire_storage_Failure_add_ranks(saved, failure->ranks[i], arena);
  }
}

static void save_header(const rw_job *job, rankwire_storage_Job *saved, upb_Arena *arena) {
  rankwire_storage_Job_set_instance(saved, job->config.instance);
  rankwire_storage_Job_set_launch(saved, rw_view(job->config.launch));
  rankwire_storage_Job_set_world_size(saved, job->config.world_size);
  rankwire_storage_Job_set_generation(saved, job->whole.generation);
  rankwire_storage_Job_set_size(saved, job->whole.size);
  rankwire_storage_Job_set_first_lost(saved, job->first_lost);
  rankwire_storage_Job_set_heartbeat_timeout(saved, job->heartbeat_timeout);
  rankwire_storage_Job_set_outage_timeout(saved, job->outage_timeout);
  rankwire_storage_Job_set_join_timeout(saved, job->join_timeout);
  rankwire_storage_Job_set_stall_timeout(saved, job->stall_timeout);
  rankwire_storage_Job_set_progress_name(saved, rw_view(job->progress_name));
  rankwire_storage_Job_set_version(saved, rw_view(job->version.text));
  rankwire_storage_Job_set_features(saved, job->features);
  if (job->failure != NULL) {
    rw_failure_save(job->failure, rankwire_storage_Job_mutable_failure(saved, arena), arena);
  }
}

static void save_failed_round(const rw_group *group, const rw_failed_round *round,
                              rankwire_storage_FailedRound *saved, upb_Arena *arena) {
  rankwire_storage_FailedRound_set_name(saved, rw_view(round->name));
  rw_failure_save(&round->failure, rankwire_storage_FailedRound_mutable_failure(saved, arena),
                  arena);
  rankwire_storage_FailedRound_set_pending(
      saved, (upb_StringView){(const char *)round->pending, rw_failed_round_bitmap_size(group)});
}

static void save_groups(const rw_job *job, rankwire_storage_Job *saved, upb_Arena *arena) {
  rankwire_storage_Job_set_out_of_step(saved, job->whole.out_of_step);
  TAILQ_EACH (round, &job->whole.failed_rounds, order) {
    save_failed_round(&job->whole, round, rankwire_storage_Job_add_failed_rounds(saved, arena),
                      arena);
  }
  RW_EACH(group, TAILQ_NEXT(&job->whole, groups), TAILQ_NEXT(group, groups)) {
    rankwire_storage_Group *each = rankwire_storage_Job_add_groups(saved, arena);
    rankwire_storage_Group_set_name(each, rw_view(group->name));
    rankwire_storage_Group_set_generation(each, group->generation);
    rankwire_storage_Group_set_size(each, group->size);
    rankwire_storage_Group_set_out_of_step(each, group->out_of_step);
    rankwire_storage_Group_set_initial(each, group->initial);
    TAILQ_EACH (round, &group->failed_rounds, order) {
      save_failed_round(group, round, rankwire_storage_Group_add_failed_rounds(each, arena), arena);
    }
  }
}

/* Every other change also marks a member as changed. */
bool rw_job_has_changed(const rw_job *job) {
  return job->journal->is_new || job->journal->snapshot_arena != NULL ||
         !SLIST_EMPTY(&job->changed_members);
}

void rw_job_save(rw_job *job, bool whole, rankwire_storage_Job *saved, upb_Arena *arena) {
  RW_ASSERT(job->config.durable);
  rw_journal *journal = job->journal;
  if (whole) {
    rw_journal_forget_blobs(journal);
    journal->blob_count = 0;
  }
  journal->is_new = false;
  journal->saves++;
  saving to = {.job = job, .whole = whole, .saved = saved, .arena = arena};
  save_header(job, saved, arena);
  save_groups(job, saved, arena);
  save_members(&to);
  rw_map_clear(&to.blob_numbers);
  save_waits(&to);
  rw_entries_save(job, whole, saved, arena);
  rw_snapshots_save(job, whole, saved, arena);
}

void rw_job_committed(rw_job *job) { job->journal->commits = job->journal->saves; }
