/* Creates, ticks and destroys a job, and dispatches each message from a worker. */
#include "coordinator/core/failed_collectives.h"
#include "coordinator/core/unsaved_changes.h"
#include "coordinator/core/waiters.h"

rw_status rw_job_check_world_size(int32_t size, rw_error *error) {
  return size >= 1 && size <= RW_MAX_WORLD
             ? RW_OK
             : rw_fail(error, RW_INVALID_ARGUMENT, "a job has 1 to %d workers, not %d",
                       RW_MAX_WORLD, size);
}

rw_status rw_job_fail_for_memory(rw_error *error) {
  return rw_fail(error, RW_RESOURCE_EXHAUSTED, "the coordinator is out of memory");
}

rw_job *rw_job_create(const rw_job_config *config, const rw_job_output *output) {
  rw_job *job = RW_NEW(rw_job);
  job->config = *config;
  job->output = *output;
  job->whole.size = config->world_size;
  job->whole.members = (rw_member **)gpr_zalloc((size_t)job->whole.size * sizeof(rw_member *));
  rw_job_grow_slots(job, job->whole.size);
  job->first_lost = RW_NO_RANK;
  STAILQ_INIT(&job->table_updates);
  TAILQ_INIT(&job->groups);
  rw_group_init(job, &job->whole);
  TAILQ_INIT(&job->entries);
  TAILQ_INIT(&job->snapshots);
  TAILQ_INIT(&job->retired_snapshots);
  job->journal = config->durable ? rw_journal_create() : NULL;
  rw_detector_init(&job->detector, rw_heartbeat_tick(RW_NEVER));
  if (config->workers != NULL) {
    job->whole.generation = 1;
    rw_worker_row row;
    for (rw_rank rank = 0; rank < job->whole.size &&
                           rw_worker_table_find(config->workers, NULL, rank, &row, NULL) == RW_OK;
         rank++) {
      rw_member_add(job, &row);
    }
  }
  return job;
}

void rw_job_clear_store(rw_job *job) {
  rw_snapshots_clear(job);
  rw_store_clear(job);
}

void rw_job_destroy(rw_job *job) {
  TAILQ_EACH (group, &job->groups, groups) {
    rw_rounds_fail(job, group, NULL);
    rw_failed_rounds_clear(job, group);
  }
  rw_job_clear_store(job);
  while (!SLIST_EMPTY(&job->all_members)) {
    rw_member *member = SLIST_FIRST(&job->all_members);
    SLIST_REMOVE_HEAD(&job->all_members, all_members);
    rw_member_disconnect(job, member);
    rw_stalls_forget(member);
    free(member);
  }
  rw_journal_destroy(job);
  rw_usage_clear(job->config.usage, RW_QUOTA_WORKERS);
  rw_groups_destroy(job);
  free((void *)job->slots);
  free(job->failure);
  free(job->events);
  gpr_free(job->launchers);
  rw_map_clear(&job->by_name);
  rw_map_clear(&job->by_incarnation);
  free(job);
}

rw_time rw_job_tick(rw_job *job, rw_time now) {
  rw_loss_detection_tick(job, now);
  rw_table_updates_tick(job);
  rw_deadlocks_tick(job);
  rw_stalls_tick(job);
  return job->detector.period;
}

static void record_refusal(rw_job *job, rw_job_stream *stream, const rw_error *reason) {
  if (job->output.refusal != NULL) {
    job->output.refusal(job->output.context, stream, reason);
  }
}

void rw_job_announce_removal(rw_job *job, const rw_error *reason) {
  rw_buffer *message = rw_job_encode_refusal(reason, true);
  SLIST_EACH (member, &job->all_members, all_members) {
    if (member->main.stream != NULL) {
      rw_job_send(job, member->main.stream, message);
    }
  }
  rw_buffer_unref(message);
}

void rw_job_refuse(rw_job *job, rw_job_stream *stream, const rw_error *reason) {
  rw_buffer *message = rw_job_encode_refusal(reason, false);
  stream->outcome = reason->code;
  record_refusal(job, stream, reason);
  rw_job_send(job, stream, message);
  rw_buffer_unref(message);
  rw_job_disconnected(job, stream);
  job->output.hang_up(job->output.context, stream);
}

rw_rank rw_job_first_lost(const rw_job *job) { return job->first_lost; }

rw_worker_state rw_job_state_of(const rw_job *job, rw_rank started_as) {
  const rw_member *member = rw_job_launched_member(job, started_as);
  return member != NULL ? member->row.info.state : RW_UNINITED;
}

bool rw_job_has_left(const rw_job *job, rw_rank started_as) {
  return rw_job_state_of(job, started_as) == RW_COMPLETED &&
         rw_job_launched_member(job, started_as)->had_rank;
}

void rw_job_expect_no_replacement(rw_job *job) { job->config.elastic = false; }

bool rw_job_has_ended(const rw_job *job) {
  return job->whole.generation > 0 && job->whole.lost + job->whole.completed == job->whole.size &&
         job->outsiders == 0;
}

/* Others' shutdown does not fail for it, and yet the job has. */
static bool was_wiped_out(const rw_job *job, const rw_group *group) {
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    if (job->slots[slot]->group == group && job->slots[slot]->row.info.state != RW_LOST) {
      return false;
    }
  }
  return group->initial;
}

bool rw_job_has_completed(const rw_job *job) {
  bool completed = rw_job_has_ended(job) && job->last_left_well;
  TAILQ_EACH (group, &job->groups, groups) {
    completed = completed && !was_wiped_out(job, group);
  }
  return completed;
}

bool rw_job_is_empty(const rw_job *job) { return job->present == 0; }

bool rw_job_knows(const rw_job *job, const rankwire_v1_Hello *hello) {
  const rankwire_v1_Worker *worker = rankwire_v1_Hello_worker(hello);
  return worker != NULL && rw_member_find(job, rankwire_v1_Worker_incarnation(worker)) != NULL;
}

bool rw_job_is_superseded_by(const rw_job *job, const rankwire_v1_Hello *hello) {
  return rw_job_is_empty(job) && rankwire_v1_Hello_instance(hello) == 0 &&
         !(rw_job_has_ended(job) && rankwire_v1_Hello_join_running(hello)) &&
         rankwire_v1_Hello_has_worker(hello) && !rw_job_knows(job, hello);
}

const char *rw_job_launch(const rw_job *job) { return job->config.launch; }

uint64_t rw_job_generation(const rw_job *job) { return job->whole.generation; }

static void send_beat(rw_job *job, rw_job_stream *stream, bool behind, const char *stall) {
  rw_draft draft = rw_draft_begin();
  rankwire_v1_Beat *beat = rankwire_v1_ToWorker_mutable_beat(draft.message, draft.arena);
  rankwire_v1_Beat_set_received(beat, rw_journal_report(job, stream->session));
  rankwire_v1_Beat_set_behind(beat, behind);
  rankwire_v1_Beat_set_paused(beat, rw_job_is_paused(job));
  rankwire_v1_Beat_set_stall(beat, rw_view(stall));
  rw_job_describe_pace(job, rankwire_v1_Beat_mutable_pace(beat, draft.arena));
  rw_draft_send_once(job, stream, draft,
                     job->config.durable ? job->output.send_now : job->output.send);
}

void rw_job_send_beat(rw_job *job, rw_job_stream *stream, bool behind) {
  send_beat(job, stream, behind, "");
}

void rw_job_send_stall(rw_job *job, rw_job_stream *stream, const char *text) {
  send_beat(job, stream, false, text);
}

static void fail_request(rw_job *job, rw_job_stream *stream, uint64_t id, const rw_error *reason) {
  stream->outcome = reason->code;
  if (reason->code == RW_RESOURCE_EXHAUSTED) {
    record_refusal(job, stream, reason);
  }
  if (stream->member != NULL) {
    rw_member_respond(job, stream->member, id, reason);
  }
}

rw_status rw_job_serve(rw_job *job, rw_member *member, const rankwire_v1_Request *request,
                       rw_error *error) {
  uint64_t id = rankwire_v1_Request_id(request);
  rankwire_v1_Request_kind_oneofcases kind = rankwire_v1_Request_kind_case(request);
  if (kind == rankwire_v1_Request_kind_withdraw) {
    uint64_t target = rankwire_v1_Request_withdraw(request);
    (void)(rw_waiters_withdraw(job, member, target) || rw_regroup_withdraw(job, member, target) ||
           rw_rounds_withdraw(job, member, target) || rw_shutdown_withdraw(job, member, target));
    job->store_viable_at = job->detector.awake; /* the thread that waited may now set a key */
    return RW_OK;
  }
  if (kind == rankwire_v1_Request_kind_leave) {
    if (member->row.info.state != RW_COMPLETED) {
      rw_member_set_state(job, member, RW_COMPLETED, "");
    }
    rw_member_respond(job, member, id, NULL);
    return RW_OK;
  }
  if (member->row.info.state == RW_COMPLETED) {
    return rw_worker_fail_gone(&member->row, error);
  }
  if (id == 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the request has no id");
  }
  switch (kind) {
    case rankwire_v1_Request_kind_arrival:
      return rw_rounds_arrive(job, member, id, rankwire_v1_Request_arrival(request), error);
    case rankwire_v1_Request_kind_collective_abort:
      return rw_rounds_abort(job, member, id, rankwire_v1_Request_collective_abort(request), error);
    case rankwire_v1_Request_kind_regroup:
      return rw_regroup_arrive(job, member, id, rankwire_v1_Request_regroup(request), error);
    case rankwire_v1_Request_kind_store:
      return rw_store_serve(job, member, id, rankwire_v1_Request_store(request), error);
    case rankwire_v1_Request_kind_snapshot:
      return rw_snapshots_serve(job, member, id, rankwire_v1_Request_snapshot(request), error);
    case rankwire_v1_Request_kind_describe_wait: {
      uint64_t target = rankwire_v1_Request_describe_wait(request);
      bool waits = rw_regroup_describe(job, member, target, error) ||
                   rw_rounds_describe(job, member, target, error) ||
                   rw_shutdown_describe(job, member, target, error);
      return waits ? error->code : rw_fail(error, RW_NOT_FOUND, "the wait is over");
    }
    default:
      return rw_fail(error, RW_UNIMPLEMENTED,
                     "the coordinator does not know this request: upgrade it");
  }
}

void rw_job_receive(rw_job *job, rw_job_stream *stream, const rankwire_v1_FromWorker *message,
                    size_t size) {
  if (stream->hung_up) {
    return;
  }
  rw_member *member = stream->member;
  const rankwire_v1_Beat *beat = rankwire_v1_FromWorker_beat(message);
  const rankwire_v1_Request *request = rankwire_v1_FromWorker_request(message);
  rw_error error;
  if (member == NULL && rankwire_v1_FromWorker_has_hello(message)) {
    if (rw_job_admit(job, stream, rankwire_v1_FromWorker_hello(message), &error) != RW_OK) {
      rw_job_refuse(job, stream, &error);
    }
    return;
  }
  if (member == NULL || rankwire_v1_FromWorker_has_hello(message) ||
      (beat != NULL &&
       !rw_session_confirm(&stream->session->base, rankwire_v1_Beat_received(beat)))) {
    rw_fail(&error, RW_INVALID_ARGUMENT, "the control stream broke its protocol");
    rw_job_refuse(job, stream, &error);
    return;
  }
  if (beat != NULL || (request != NULL && rw_session_receive(&stream->session->base, size))) {
    rw_job_send_beat(job, stream, false);
  }
  if (stream->session == &member->main) {
    rw_member_beat(job, member, beat);
  }
  if (request == NULL) {
    return;
  }
  rw_member_mark_changed(job, member);
  rw_journal_begin_request(job, member, request);
  if (rw_job_serve(job, member, request, &error) != RW_OK) {
    fail_request(job, stream, rankwire_v1_Request_id(request), &error);
  }
  rw_journal_end_request(job, request);
}

void rw_job_decline(rw_job *job, rw_job_stream *stream, uint64_t id, size_t size,
                    const rw_error *reason) {
  RW_ASSERT(stream->member != NULL);
  if (rw_session_receive(&stream->session->base, size)) {
    rw_job_send_beat(job, stream, false);
  }
  rw_member_mark_changed(job, stream->member);
  fail_request(job, stream, id, reason);
}
