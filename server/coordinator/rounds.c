/* Waits that end when every worker has arrived. */
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "server/coordinator/state.h"

struct rw_round {
  LIST_ENTRY(rw_round) rounds;
  int32_t kind;
  int32_t arrivals;
  bool restless;
  uint64_t requests[]; /* by rank; 0 for a worker that has not arrived */
};

static void drop(rw_round *round) {
  LIST_REMOVE(round, rounds);
  free(round);
}

void rw_rounds_clear(rw_job *job) {
  for (rw_round *round = LIST_FIRST(&job->rounds); round != NULL;) {
    rw_round *following = LIST_NEXT(round, rounds);
    drop(round);
    round = following;
  }
}

static rw_round *find_or_open(rw_job *job, int32_t kind) {
  rw_round *round = NULL;
  LIST_FOREACH (round, &job->rounds, rounds) {
    if (round->kind == kind) {
      return round;
    }
  }
  round = gpr_zalloc(sizeof *round + ((size_t)job->size * sizeof round->requests[0]));
  round->kind = kind;
  LIST_INSERT_HEAD(&job->rounds, round, rounds);
  return round;
}

static rw_round *find_by_request(const rw_job *job, const rw_member *member, uint64_t id) {
  rw_round *round = NULL;
  LIST_FOREACH (round, &job->rounds, rounds) {
    if (id != 0 && round->requests[member->row.info.rank] == id) {
      break;
    }
  }
  return round;
}

static rw_worker_state state_of(const rw_job *job, rw_rank rank) {
  return job->members[rank] == NULL ? RW_UNINITED : job->members[rank]->row.info.state;
}

/* One that has left is as good as arrived for a shutdown. */
static int32_t excused(const rw_job *job, int32_t kind) {
  return kind == rankwire_v1_Arrival_SETTLE ? job->completed : 0;
}

/* Whether a round of this kind can still end well. */
static rw_status check_feasible(const rw_job *job, int32_t kind, rw_error *error) {
  if (job->failure != NULL) {
    return rw_fail_with(error, job->failure);
  }
  if (job->lost == 0 && job->completed == excused(job, kind)) {
    return RW_OK;
  }
  rw_worker_state culprit = job->lost > 0 ? RW_LOST : RW_COMPLETED;
  rw_rank_list gone = {0};
  for (rw_rank rank = 0; rank < job->size; rank++) {
    if (state_of(job, rank) == culprit) {
      rw_rank_list_add(&gone, rank);
    }
  }
  const rw_worker_row *first = &job->members[gone.ranks[0]]->row;
  return culprit == RW_LOST ? rw_worker_fail_lost(first, &gone, error)
                            : rw_worker_fail_gone(first, error);
}

static void describe_missing(const rw_job *job, const rw_round *round, rw_error *error) {
  bool joining = round->kind == rankwire_v1_Arrival_FORM;
  rw_rank_list missing = {0};
  for (rw_rank rank = 0; rank < job->size; rank++) {
    if (round->requests[rank] == 0 && state_of(job, rank) != RW_COMPLETED) {
      rw_rank_list_add(&missing, rank);
    }
  }
  rw_fail(error, RW_DEADLINE_EXCEEDED, "%zu of %d workers %s; missing %s",
          (size_t)job->size - missing.count, job->size, joining ? "joined" : "arrived",
          rw_rank_list_format(&missing).text);
  rw_rank_list_blame(&missing, error);
}

static void fail_round(rw_job *job, rw_round *round, const rw_error *error) {
  for (rw_rank rank = 0; rank < job->size; rank++) {
    if (round->requests[rank] != 0) {
      rw_member_respond(job, job->members[rank], round->requests[rank], error);
    }
  }
  drop(round);
}

/* The first generation needs every worker, so when one gives up or dies, all are told the same. */
static void fail_job(rw_job *job, const rw_error *error) {
  if (job->failure == NULL) {
    job->failure = RW_NEW(rw_error);
    *job->failure = *error;
  }
}

static void finish_if_full(rw_job *job, rw_round *round) {
  if (round->arrivals + excused(job, round->kind) < job->size) {
    return;
  }
  if (round->kind == rankwire_v1_Arrival_FORM) {
    job->generation++;
    rw_job_broadcast_table(job);
  } else if (round->kind == rankwire_v1_Arrival_SETTLE && !round->restless) {
    rw_job_complete(job);
  }
  for (rw_rank rank = 0; rank < job->size; rank++) {
    if (round->requests[rank] != 0) {
      rankwire_v1_Response *response = NULL;
      rw_draft draft = rw_draft_response(round->requests[rank], &response);
      rankwire_v1_Response_set_restless(response, round->restless);
      rw_draft_send(job, job->members[rank], draft);
    }
  }
  drop(round);
}

void rw_rounds_arrive(rw_job *job, rw_member *member, uint64_t id,
                      const rankwire_v1_Arrival *arrival) {
  int32_t kind = rankwire_v1_Arrival_round(arrival);
  rw_error error;
  if (id == 0 || kind < rankwire_v1_Arrival_FORM || kind > rankwire_v1_Arrival_SETTLE ||
      (kind == rankwire_v1_Arrival_FORM) != (job->generation == 0)) {
    rw_fail(&error, RW_FAILED_PRECONDITION, "the job has no round of kind %d now", kind);
    rw_member_respond(job, member, id, &error);
    return;
  }
  if (check_feasible(job, kind, &error) != RW_OK) {
    rw_member_respond(job, member, id, &error);
    return;
  }
  rw_round *round = find_or_open(job, kind);
  uint64_t *request = &round->requests[member->row.info.rank];
  if (*request != 0) {
    rw_fail(&error, RW_FAILED_PRECONDITION,
            "another thread of this worker is waiting there already");
    rw_member_respond(job, member, id, &error);
    return;
  }
  *request = id;
  round->arrivals++;
  round->restless |= rankwire_v1_Arrival_restless(arrival);
  finish_if_full(job, round);
}

static void take_back(rw_job *job, rw_round *round, rw_member *member, const rw_error *reason) {
  uint64_t *request = &round->requests[member->row.info.rank];
  if (*request != 0) {
    rw_member_respond(job, member, *request, reason);
    *request = 0;
    round->arrivals--;
  }
}

void rw_rounds_withdraw(rw_job *job, rw_member *member, uint64_t id) {
  rw_round *round = find_by_request(job, member, id);
  if (round == NULL) {
    return;
  }
  rw_error error;
  describe_missing(job, round, &error);
  if (job->generation == 0) {
    fail_job(job, &error);
    fail_round(job, round, &error);
    return;
  }
  take_back(job, round, member, &error);
  if (round->arrivals == 0) {
    drop(round);
  }
}

void rw_rounds_inquire(const rw_job *job, const rw_member *member, uint64_t id, rw_error *answer) {
  const rw_round *round = find_by_request(job, member, id);
  if (round == NULL) {
    rw_fail(answer, RW_NOT_FOUND, "the wait is over");
  } else {
    describe_missing(job, round, answer);
  }
}

void rw_rounds_member_gone(rw_job *job, rw_member *member) {
  rw_error gone;
  rw_worker_fail_gone(&member->row, &gone);
  if (job->generation == 0) {
    fail_job(job, &gone);
  }
  for (rw_round *round = LIST_FIRST(&job->rounds); round != NULL;) {
    rw_round *following = LIST_NEXT(round, rounds);
    rw_error error;
    take_back(job, round, member, &gone);
    if (check_feasible(job, round->kind, &error) != RW_OK) {
      fail_round(job, round, &error);
    } else {
      finish_if_full(job, round);
    }
    round = following;
  }
}
