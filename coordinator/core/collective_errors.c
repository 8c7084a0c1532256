/* The errors of a collective that cannot complete, or has timed out. */
#include <stdio.h>

#include "coordinator/core/collective_rounds.h"

typedef struct location {
  char text[RW_MAX_NAME + 96];
} location;

/* `rank 2 is in broadcast "lr" from rank 0` */
static location locate(const rw_round *round, rw_rank rank) {
  const rw_round_entry *at = &round->by_rank[rank];
  const char *quote = round->name[0] == '\0' ? "" : "\"";
  char root[32] = "";
  if (at->kind == rankwire_v1_Arrival_BROADCAST) {
    (void)snprintf(root, sizeof root, " from rank %d", at->root);
  }
  location out;
  (void)snprintf(out.text, sizeof out.text, "rank %d is in %s%s%s%s%s%s", rank,
                 rw_round_kind_name(at->kind), *quote ? " " : "", quote, round->name, quote, root);
  return out;
}

static rw_status fail_apart(location one, location other, rw_error *error) {
  return rw_fail(error, RW_FAILED_PRECONDITION,
                 "%s, but %s: all workers must call the same operations in the same order",
                 one.text, other.text);
}

static rw_rank first_arrived(const rw_round *round) {
  RW_ASSERT(round->arrivals > 0);
  rw_rank rank = 0;
  while (round->by_rank[rank].request == 0) {
    rank++;
  }
  return rank;
}

static rw_worker_state state_of(const rw_job *job, rw_rank rank) {
  return job->members[rank]->row.info.state;
}

/* With RW_RUNNING, it is the members that are regrouping. */
static void describe_obstacle(const rw_job *job, rw_worker_state culprit, rw_error *error) {
  rw_rank_list ranks = {0};
  for (rw_rank rank = 0; rank < job->size; rank++) {
    if (culprit == RW_RUNNING ? job->members[rank]->regroup.id != 0
                              : state_of(job, rank) == culprit) {
      rw_rank_list_add(&ranks, rank);
    }
  }
  const rw_worker_row *first = &job->members[ranks.ranks[0]]->row;
  if (culprit == RW_LOST) {
    rw_worker_fail_lost(first, &ranks, error);
  } else if (culprit == RW_COMPLETED) {
    rw_worker_fail_gone(first, error);
  } else {
    rw_fail(error, RW_ABORTED, "%s called regroup", rw_rank_list_format(&ranks).text);
    rw_rank_list_blame(&ranks, error);
  }
}

rw_status rw_round_check_feasible(rw_job *job, int32_t group, rw_error *error) {
  bool member_left = group != rankwire_v1_Arrival_SETTLE && job->completed > 0;
  if (job->lost + job->regrouping == 0 && !member_left) {
    return RW_OK;
  }
  rw_worker_state culprit = member_left ? RW_COMPLETED : RW_RUNNING;
  culprit = job->lost > 0 ? RW_LOST : culprit;
  if (!rw_memo_holds(&job->obstacle_memo, culprit, job->size, job->detector.awake)) {
    describe_obstacle(job, culprit, &job->obstacle_memo.answer);
  }
  return rw_fail_with(error, &job->obstacle_memo.answer);
}

rw_status rw_round_check_agreed(const rw_job *job, const rw_round *round, rw_error *error) {
  rw_rank first = first_arrived(round);
  for (rw_rank rank = first + 1; rank < job->size; rank++) {
    const rw_round_entry *at = &round->by_rank[rank];
    if (at->request != 0 &&
        (at->kind != round->by_rank[first].kind || at->root != round->by_rank[first].root)) {
      return fail_apart(locate(round, first), locate(round, rank), error);
    }
  }
  return RW_OK;
}

void rw_round_describe_wait(const rw_job *job, const rw_round *round, const rw_member *member,
                            rw_error *answer) {
  rw_missing_ranks absent = {.since = round->by_rank[member->row.info.rank].stamp};
  for (rw_rank rank = 0; rank < job->size; rank++) {
    if (round->by_rank[rank].request == 0 && state_of(job, rank) != RW_COMPLETED) {
      rw_missing_ranks_add(&absent, rank, round->by_rank[rank].stamp);
    }
  }
  rw_missing_ranks_describe(&absent, job->size, "arrived", answer);
  LIST_EACH (other, &job->rounds, rounds) {
    if (other != round && other->by_rank[answer->ranks[0]].request != 0) {
      rw_error_append(answer, "; ");
      rw_error_append(answer, locate(other, answer->ranks[0]).text);
      break;
    }
  }
}

rw_status rw_round_check_apart(rw_job *job, rw_error *error) {
  int32_t waiting = 0;
  const rw_round *apart[2] = {NULL, NULL};
  LIST_EACH (round, &job->rounds, rounds) {
    waiting += round->main_threads;
    if (round->main_threads > 0) {
      apart[apart[0] != NULL] = round;
    }
  }
  if (apart[1] == NULL || waiting < job->size - job->lost - job->completed) {
    job->last_activity = job->detector.awake;
    return RW_OK;
  }
  if (job->detector.awake - job->last_activity <= job->heartbeat_timeout) {
    return RW_OK;
  }
  return fail_apart(locate(apart[0], first_arrived(apart[0])),
                    locate(apart[1], first_arrived(apart[1])), error);
}
