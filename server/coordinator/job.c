/* The members of a job, their streams, and whether they are alive. */
#include <stdio.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/message.h"
#include "common/base/text.h"
#include "common/membership/wire.h"
#include "server/coordinator/state.h"

rw_member *rw_member_add(rw_job *job, const rw_worker_row *row) {
  rw_member *member = RW_NEW(rw_member);
  member->row = *row;
  member->row.info.state = RW_UNINITED;
  member->row.cause[0] = '\0';
  rw_session_init(&member->session);
  job->members[row->info.rank] = member;
  const char *name = row->info.name;
  if (name[0] != '\0') {
    upb_strtable_insert(&job->by_name, name, strlen(name), upb_value_ptr(member), job->arena);
  }
  return member;
}

rw_member *rw_member_find(const rw_job *job, uint64_t incarnation) {
  upb_value found;
  return upb_inttable_lookup(&job->by_incarnation, incarnation, &found) ? upb_value_getptr(found)
                                                                        : NULL;
}

rw_job *rw_job_create(const rw_job_config *config, const rw_job_output *output) {
  rw_job *job = RW_NEW(rw_job);
  job->config = *config;
  job->output = *output;
  job->arena = rw_arena_create();
  upb_strtable_init(&job->by_name, 8, job->arena);
  upb_inttable_init(&job->by_incarnation, job->arena);
  job->size = config->world_size;
  job->first_lost = RW_NO_RANK;
  job->members = (rw_member **)gpr_zalloc((size_t)job->size * sizeof(rw_member *));
  rw_watch_init(&job->watch, rw_heartbeat_tick(RW_NEVER));
  if (config->workers != NULL) {
    job->generation = 1;
    rw_worker_row row;
    for (rw_rank rank = 0;
         rank < job->size && rw_worker_table_find(config->workers, NULL, rank, &row, NULL) == RW_OK;
         rank++) {
      rw_member_add(job, &row);
    }
  }
  return job;
}

static void hang_up(rw_job *job, rw_line *line) {
  if (line->member != NULL) {
    line->member->line = NULL;
    line->member = NULL;
  }
  line->hung_up = true;
  job->output.hang_up(job->output.context, line);
}

void rw_job_destroy(rw_job *job) {
  rw_rounds_clear(job);
  for (rw_rank rank = 0; rank < job->size; rank++) {
    rw_member *member = job->members[rank];
    if (member != NULL) {
      if (member->line != NULL) {
        hang_up(job, member->line);
      }
      rw_session_clear(&member->session);
      free(member);
    }
  }
  free((void *)job->members);
  free(job->failure);
  upb_Arena_Free(job->arena);
  free(job);
}

static void set_offline(rw_job *job, rw_member *member, bool offline) {
  if (offline && !member->is_offline) {
    LIST_INSERT_HEAD(&job->offline, member, offline);
  } else if (!offline && member->is_offline) {
    LIST_REMOVE(member, offline);
  }
  member->is_offline = offline;
}

static void probe(rw_job *job, rw_member *member, bool suspect) {
  if (!member->probing && member->port.ip[0] != '\0') {
    member->probing = true;
    job->output.probe(job->output.context, &member->port, suspect, member->row.incarnation);
  }
}

void rw_member_attach(rw_job *job, rw_member *member, rw_line *line) {
  if (member->line != NULL) {
    hang_up(job, member->line);
  }
  member->line = line;
  line->member = member;
  set_offline(job, member, false);
  if (member->row.info.state != RW_COMPLETED) {
    rw_watch_heard(&job->watch, &member->pulse);
  }
  if (!member->port_answered && !member->probing) {
    member->port = line->origin;
    member->port.port = member->row.info.port;
    probe(job, member, false);
  }
}

void rw_job_disconnected(rw_job *job, rw_line *line) {
  rw_member *member = line->member;
  line->member = NULL;
  line->hung_up = true;
  if (member == NULL) {
    return;
  }
  member->line = NULL;
  if (rw_worker_is_live(member->row.info.state)) {
    set_offline(job, member, true);
    if (member->port_answered) {
      probe(job, member, true);
    }
  }
}

void rw_job_refuse(rw_job *job, rw_line *line, const rw_error *reason) {
  rw_draft draft = rw_draft_begin();
  rw_error_to_wire(reason, rankwire_v1_ToWorker_mutable_refusal(draft.message, draft.arena),
                   draft.arena);
  rw_draft_send_once(job, line, draft);
  job->output.hang_up(job->output.context, line);
  rw_job_disconnected(job, line);
}

static void retire(rw_job *job, rw_member *member, rw_worker_state state) {
  member->row.info.state = state;
  if (state == RW_LOST && job->first_lost == RW_NO_RANK) {
    job->first_lost = member->row.info.rank;
  }
  job->lost += state == RW_LOST;
  job->completed += state == RW_COMPLETED;
  rw_watch_forget(&job->watch, &member->pulse);
  set_offline(job, member, false);
}

void rw_member_set_state(rw_job *job, rw_member *member, rw_worker_state state, const char *cause) {
  rw_text_clean(member->row.cause, sizeof member->row.cause, cause);
  member->row.info.state = state;
  if (rw_worker_is_gone(state)) {
    retire(job, member, state);
  }
  if (job->generation > 0) {
    rw_draft_broadcast(job, rw_draft_change(member));
  }
  if (rw_worker_is_gone(state)) {
    rw_rounds_member_gone(job, member);
  }
  if (state == RW_LOST) {
    rw_session_clear(&member->session);
    if (member->line != NULL) {
      hang_up(job, member->line); /* if it lives, it learns why when it tries to resume */
    }
  }
}

void rw_job_complete(rw_job *job) {
  for (rw_rank rank = 0; rank < job->size; rank++) {
    if (rw_worker_is_live(job->members[rank]->row.info.state)) {
      retire(job, job->members[rank], RW_COMPLETED);
    }
  }
}

rw_rank rw_job_first_lost(const rw_job *job) { return job->first_lost; }

bool rw_job_has_ended(const rw_job *job) {
  return job->generation > 0 && job->lost + job->completed == job->size;
}

static void send_beat(rw_job *job, rw_member *member) {
  rw_draft draft = rw_draft_begin();
  rankwire_v1_Beat_set_received(rankwire_v1_ToWorker_mutable_beat(draft.message, draft.arena),
                                rw_session_report(&member->session));
  rw_draft_send_once(job, member->line, draft);
}

static void serve_request(rw_job *job, rw_member *member, const rankwire_v1_Request *request) {
  uint64_t id = rankwire_v1_Request_id(request);
  rankwire_v1_Request_kind_oneofcases kind = rankwire_v1_Request_kind_case(request);
  rw_error answer;
  if (kind == rankwire_v1_Request_kind_withdraw) {
    rw_rounds_withdraw(job, member, rankwire_v1_Request_withdraw(request));
  } else if (kind == rankwire_v1_Request_kind_leave) {
    if (member->row.info.state != RW_COMPLETED) {
      rw_member_set_state(job, member, RW_COMPLETED, "");
    }
    rw_member_respond(job, member, id, NULL);
  } else if (member->row.info.state == RW_COMPLETED) {
    rw_worker_fail_gone(&member->row, &answer);
    rw_member_respond(job, member, id, &answer);
  } else if (kind == rankwire_v1_Request_kind_arrival) {
    rw_rounds_arrive(job, member, id, rankwire_v1_Request_arrival(request));
  } else if (kind == rankwire_v1_Request_kind_inquire) {
    rw_rounds_inquire(job, member, rankwire_v1_Request_inquire(request), &answer);
    rw_member_respond(job, member, id, &answer);
  } else {
    rw_fail(&answer, RW_UNIMPLEMENTED, "the coordinator does not know this request: upgrade it");
    rw_member_respond(job, member, id, &answer);
  }
}

void rw_job_receive(rw_job *job, rw_line *line, const rankwire_v1_FromWorker *message,
                    size_t size) {
  if (line->hung_up) {
    return;
  }
  rw_member *member = line->member;
  const rankwire_v1_Beat *beat = rankwire_v1_FromWorker_beat(message);
  if (member == NULL && rankwire_v1_FromWorker_has_hello(message)) {
    rw_job_admit(job, line, rankwire_v1_FromWorker_hello(message));
    return;
  }
  if (member == NULL || rankwire_v1_FromWorker_has_hello(message) ||
      (beat != NULL && !rw_session_confirm(&member->session, rankwire_v1_Beat_received(beat)))) {
    rw_error error;
    rw_fail(&error, RW_INVALID_ARGUMENT, "the control stream broke its protocol");
    rw_job_refuse(job, line, &error);
    return;
  }
  if (member->pulse.watched) {
    rw_watch_heard(&job->watch, &member->pulse);
  }
  if (beat != NULL) {
    send_beat(job, member);
  } else if (rankwire_v1_FromWorker_has_request(message)) {
    if (rw_session_receive(&member->session, size)) {
      send_beat(job, member);
    }
    serve_request(job, member, rankwire_v1_FromWorker_request(message));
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
  member->port_answered |= result == RW_PROBE_ANSWERED;
}

void rw_job_exited(rw_job *job, rw_rank rank, const char *how) {
  if (rank < 0 || rank >= job->size) {
    return;
  }
  rw_member *member = job->members[rank];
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

static void lose_absentees(rw_job *job) {
  char cause[RW_CAUSE_SIZE];
  (void)snprintf(cause, sizeof cause, "it did not start within %g s",
                 rw_seconds(job->config.join_timeout));
  for (rw_rank rank = 0; rank < job->size; rank++) {
    if (job->members[rank]->row.info.state == RW_UNINITED) {
      rw_member_set_state(job, job->members[rank], RW_LOST, cause);
    }
  }
  job->join_overdue = true;
}

rw_time rw_job_tick(rw_job *job, rw_time now) {
  rw_watch_tick(&job->watch, now);
  for (rw_pulse *silent = rw_watch_take_overdue(&job->watch, job->heartbeat_timeout);
       silent != NULL; silent = rw_watch_take_overdue(&job->watch, job->heartbeat_timeout)) {
    char cause[RW_CAUSE_SIZE];
    (void)snprintf(cause, sizeof cause, "it was silent for %g s",
                   rw_seconds(job->heartbeat_timeout));
    rw_member_set_state(job, RW_CONTAINER(silent, rw_member, pulse), RW_LOST, cause);
  }
  rw_member *member = NULL;
  LIST_FOREACH (member, &job->offline, offline) {
    if (member->port_answered) {
      probe(job, member, false);
    }
  }
  if (job->config.workers != NULL && !job->join_overdue &&
      job->watch.awake > job->config.join_timeout) {
    lose_absentees(job);
  }
  return job->watch.period;
}
