/* A round: one barrier, gather, broadcast or other wait that ends when every member has arrived. */
#pragma once

#include "coordinator/core/job_internal.h"

struct rw_round {
  LIST_ENTRY(rw_round) rounds;
  rw_group *group;
  int32_t family; /* arrivals of one family and name share a round; see `kinds` */
  char name[RW_MAX_NAME + 1];
  int32_t arrivals;
  int32_t main_threads;
  uint64_t last_stamp;
  size_t bytes;
  rw_memo memo;
  rw_round_entry by_rank[];
};

/* `kind` is a rankwire.v1.Arrival.Round that we know. */
const char *rw_round_kind_name(int32_t kind);

/* The one in which that request of the member waits; or NULL. */
rw_round *rw_round_of_request(rw_job *job, const rw_member *member, uint64_t id);

/* Fails, naming the members that are in that state. With RW_RUNNING it is those that are
 * regrouping. There must be one. */
rw_status rw_group_fail_for(const rw_job *job, rw_group *group, rw_worker_state culprit,
                            rw_error *error);
/* Fails if a member is gone or regrouping. */
RW_MUST_USE rw_status rw_round_check_feasible(const rw_job *job, rw_group *group, rw_error *error);
/* Fails unless all that have arrived called the same operation. */
RW_MUST_USE rw_status rw_round_check_agreed(const rw_round *round, rw_error *error);
/* Fails once all the group's workers have waited in different places for a heartbeat timeout. */
RW_MUST_USE rw_status rw_round_check_apart(rw_job *job, rw_group *group, rw_error *error);
/* The error for a timeout of `member`, which names the ranks that have not arrived. */
void rw_round_describe_wait(rw_job *job, const rw_round *round, const rw_member *member,
                            rw_error *answer);
/* Whether its main thread waits in a round, or in the shutdown. */
bool rw_member_waits_in_round(rw_job *job, const rw_member *member);
/* Adds to an error where the member waits instead, if it does. Its rank is given as in `group`,
 * which may be NULL for the whole job. */
void rw_member_append_location(rw_job *job, const rw_member *member, const rw_group *group,
                               rw_error *answer);
