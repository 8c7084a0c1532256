/* The errors of a collective that cannot complete, or has timed out. */
#include <stdio.h>

#include "coordinator/core/collective_rounds.h"

/* Where a worker waits. */
typedef struct place {
  const rw_member *member;
  const rw_round_entry *entry; /* NULL if it does not */
  const rw_round *round;       /* NULL in the shutdown */
} place;

typedef struct location {
  char text[(2 * RW_MAX_NAME) + 192];
} location;

static place find_place(rw_job *job, const rw_member *member, bool main_thread) {
  RW_EACH_GROUP_OF (group, job, member) {
    rw_rank rank = rw_rank_in(group, member);
    for (const rw_round *round = rank == RW_NO_RANK ? NULL : LIST_FIRST(&group->rounds);
         round != NULL; round = LIST_NEXT(round, rounds)) {
      const rw_round_entry *at = &round->by_rank[rank];
      if (main_thread ? at->main_thread : at->request != 0) {
        return (place){member, at, round};
      }
    }
  }
  bool settling = main_thread ? member->shutdown.main_thread : member->shutdown.request != 0;
  return (place){member, settling ? &member->shutdown : NULL, NULL};
}

bool rw_member_waits_in_round(rw_job *job, const rw_member *member) {
  return find_place(job, member, true).entry != NULL;
}

/* `rank 2 is in broadcast "lr" from rank 0`, for an error of `group`. */
static location locate(const rw_group *group, place at) {
  const char *name = at.round == NULL ? "" : at.round->name;
  const char *quote = name[0] == '\0' ? "" : "\"";
  char who[RW_MAX_NAME + 3];
  char root[32] = "";
  const char *scope = "";
  if (rw_rank_in(group, at.member) == RW_NO_RANK) {
    (void)snprintf(who, sizeof who, "\"%s\"", at.member->row.info.name);
  } else {
    (void)snprintf(who, sizeof who, "rank %d", rw_rank_in(group, at.member));
  }
  if (at.entry->kind == rankwire_v1_Arrival_BROADCAST) {
    (void)snprintf(root, sizeof root, " from rank %d", at.entry->root);
  }
  if (at.round != NULL && at.round->group != group) {
    scope = rw_group_is_named(group) ? "the whole job's " : "its group's ";
  }
  location out;
  (void)snprintf(out.text, sizeof out.text, "%s is in %s%s%s%s%s%s%s", who, scope,
                 rw_round_kind_name(at.entry->kind), *quote ? " " : "", quote, name, quote, root);
  return out;
}

void rw_member_append_location(rw_job *job, const rw_member *member, const rw_group *group,
                               rw_error *answer) {
  place at = find_place(job, member, false);
  if (at.entry != NULL) {
    rw_error_append(answer, "; ");
    rw_error_append(answer, locate(group == NULL ? &job->whole : group, at).text);
  }
}

static rw_status fail_apart(const rw_group *group, place one, place other, rw_error *error) {
  return rw_fail(error, RW_FAILED_PRECONDITION,
                 "%s, but %s: all workers must call the same operations in the same order",
                 locate(group, one).text, locate(group, other).text);
}

static place place_in(const rw_round *round, rw_rank rank) {
  return (place){round->group->members[rank], &round->by_rank[rank], round};
}

static void describe_obstacle(const rw_group *group, rw_worker_state culprit, rw_error *error) {
  rw_rank_list ranks = {0};
  for (rw_rank rank = 0; rank < group->size; rank++) {
    const rw_member *member = group->members[rank];
    if (culprit == RW_RUNNING ? member->regroups[rw_group_is_named(group)].id != 0
                              : member->row.info.state == culprit) {
      rw_rank_list_add(&ranks, rank);
    }
  }
  RW_ASSERT(ranks.count > 0);
  rw_worker_row first = group->members[ranks.ranks[0]]->row;
  first.info.rank = ranks.ranks[0];
  if (culprit == RW_LOST) {
    rw_worker_fail_lost(&first, &ranks, error);
  } else if (culprit == RW_COMPLETED) {
    rw_worker_fail_gone(&first, error);
  } else {
    rw_fail(error, RW_ABORTED, "%s called regroup", rw_rank_list_format(&ranks).text);
    rw_rank_list_blame(&ranks, error);
  }
}

rw_status rw_group_fail_for(const rw_job *job, rw_group *group, rw_worker_state culprit,
                            rw_error *error) {
  if (!rw_memo_holds(&group->obstacle_memo, culprit, group->size, job->detector.awake)) {
    describe_obstacle(group, culprit, &group->obstacle_memo.answer);
  }
  return rw_fail_with(error, &group->obstacle_memo.answer);
}

rw_status rw_round_check_feasible(const rw_job *job, rw_group *group, rw_error *error) {
  if (group->lost + group->completed + group->regrouping == 0) {
    return RW_OK;
  }
  rw_worker_state culprit = group->completed > 0 ? RW_COMPLETED : RW_RUNNING;
  return rw_group_fail_for(job, group, group->lost > 0 ? RW_LOST : culprit, error);
}

rw_status rw_round_check_agreed(const rw_round *round, rw_error *error) {
  const rw_round_entry *first = &round->by_rank[0];
  for (rw_rank rank = 1; rank < round->group->size; rank++) {
    const rw_round_entry *at = &round->by_rank[rank];
    if (at->kind != first->kind || at->root != first->root) {
      return fail_apart(round->group, place_in(round, 0), place_in(round, rank), error);
    }
  }
  return RW_OK;
}

void rw_round_describe_wait(rw_job *job, const rw_round *round, const rw_member *member,
                            rw_error *answer) {
  const rw_group *group = round->group;
  rw_missing_ranks absent = {.since = round->by_rank[rw_rank_in(group, member)].stamp};
  for (rw_rank rank = 0; rank < group->size; rank++) {
    if (round->by_rank[rank].request == 0) {
      rw_missing_ranks_add(&absent, rank, NULL, round->by_rank[rank].stamp);
    }
  }
  rw_missing_ranks_describe(&absent, group->size, "arrived", answer);
  rw_member_append_location(job, group->members[answer->ranks[0]], group, answer);
}

/* Whether every member's main thread waits, some in a round of the group and some elsewhere. */
static bool find_apart(rw_job *job, const rw_group *group, place apart[2]) {
  bool in_own_round = false;
  for (rw_rank rank = 0; rank < group->size; rank++) {
    place at = find_place(job, group->members[rank], true);
    /* A round of a named group may still end, or fails by itself. */
    if (at.entry == NULL ||
        (at.round != NULL && at.round->group != group && rw_group_is_named(at.round->group))) {
      return false;
    }
    in_own_round |= at.round != NULL && at.round->group == group;
    if (rank == 0 || (apart[1].entry == NULL && at.round != apart[0].round)) {
      apart[rank > 0] = at;
    }
  }
  return in_own_round && apart[1].entry != NULL;
}

rw_status rw_round_check_apart(rw_job *job, rw_group *group, rw_error *error) {
  int32_t waiting = job->settling;
  for (const rw_group *each = group; each != NULL;
       each = each == &job->whole ? NULL : &job->whole) {
    LIST_EACH (round, &each->rounds, rounds) {
      waiting += round->main_threads;
    }
  }
  place apart[2] = {{0}};
  if (LIST_EMPTY(&group->rounds) || waiting < group->size || !find_apart(job, group, apart)) {
    group->last_activity = job->detector.awake;
    return RW_OK;
  }
  rw_time quiet = job->detector.awake - RW_MAX(group->last_activity, job->last_call);
  return quiet <= job->heartbeat_timeout ? RW_OK : fail_apart(group, apart[0], apart[1], error);
}
