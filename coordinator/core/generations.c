/* Forms each generation of a group, which gives its workers their ranks: at the start, and at each
 * regroup. The first generation of the whole job forms the first of its named groups too. */
#include <inttypes.h>

#include "coordinator/core/failed_collectives.h"
#include "coordinator/core/waiters.h"

static bool has_rank(const rw_group *group, const rw_member *member) {
  return rw_rank_in(group, member) != RW_NO_RANK;
}

static bool is_waiting(const rw_group *group, const rw_member *member) {
  return rw_group_has(group, member) && member->regroups[rw_group_is_named(group)].id != 0;
}

static rw_regroup_wait *wait_of(const rw_group *group, rw_member *member) {
  return &member->regroups[rw_group_is_named(group)];
}

static const char *noun(const rw_group *group) {
  return rw_group_is_named(group) ? "the group" : "the job";
}

static void end_wait(rw_job *job, rw_group *group, rw_member *member, const rw_error *failure) {
  RW_ASSERT(is_waiting(group, member) && group->waiting > 0);
  rw_regroup_wait *wait = wait_of(group, member);
  rw_member_respond(job, member, wait->id, failure);
  wait->id = 0;
  wait->stamp = ++job->last_stamp;
  group->regrouping -= has_rank(group, member);
  group->waiting--;
  group->wanted = 0;
}

static void fail_waits(rw_job *job, rw_group *group, bool candidates, const rw_error *error) {
  for (int32_t slot = 0; slot < job->slot_count && group->waiting > 0; slot++) {
    rw_member *member = job->slots[slot];
    if (is_waiting(group, member) && has_rank(group, member) != candidates) {
      end_wait(job, group, member, error);
    }
  }
}

/* The first generation needs every worker, so when one gives up or dies, all are told the same. */
static void fail_join(rw_job *job, const rw_error *error) {
  if (job->failure == NULL) {
    job->failure = RW_NEW(rw_error);
    *job->failure = *error;
  }
  fail_waits(job, &job->whole, false, job->failure);
}

/* The highest min_workers among those that wait. */
static int32_t count_wanted(const rw_job *job, const rw_group *group) {
  int32_t wanted = 1;
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    if (is_waiting(group, job->slots[slot])) {
      wanted = RW_MAX(wanted, wait_of(group, job->slots[slot])->min_workers);
    }
  }
  return wanted;
}

static void set_rank(rw_job *job, const rw_group *group, rw_member *member, rw_rank rank) {
  *(rw_group_is_named(group) ? &member->row.group_rank : &member->row.info.rank) = rank;
  rw_member_mark_changed(job, member);
}

/* Gives ranks to the workers that wait, or with `everyone` to all of the group's. */
static void give_ranks(rw_job *job, rw_group *group, bool everyone) {
  for (rw_rank rank = 0; rank < group->size; rank++) {
    set_rank(job, group, group->members[rank], RW_NO_RANK);
  }
  int32_t most = everyone ? job->whole.size : group->waiting;
  group->members =
      (rw_member **)gpr_realloc((void *)group->members, (size_t)most * sizeof(rw_member *));
  group->size = 0;
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    rw_member *member = job->slots[slot];
    if (everyone ? rw_group_has(group, member) : is_waiting(group, member)) {
      rw_worker_info *info = &member->row.info;
      info->state = info->state == RW_UNINITED ? RW_RUNNING : info->state;
      set_rank(job, group, member, group->size);
      member->had_rank = true;
      group->members[group->size++] = member;
    }
  }
  group->members =
      (rw_member **)gpr_realloc((void *)group->members, (size_t)group->size * sizeof(rw_member *));
  if (group->generation++ > 0) {
    rw_recent_events_add(job, rankwire_v1_JobEvent_REGROUPED,
                         "%s%s formed generation %" PRIu64 ", of %d workers",
                         rw_group_is_named(group) ? "group " : "the job", group->name,
                         group->generation, group->size);
  }
  group->lost = group->completed = group->regrouping = group->waiting = group->wanted = 0;
  group->regroup_memo.subject = group->obstacle_memo.subject = 0;
}

static void form_first_named_groups(rw_job *job) {
  /* Another group's workers may all have given their places up. */
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    rw_group *group = job->slots[slot]->group;
    if (group != NULL && !group->initial) {
      group->initial = true;
      give_ranks(job, group, true);
    }
  }
  rw_job_name_first_members(job);
}

static void form(rw_job *job, rw_group *group) {
  bool first = job->whole.generation == 0;
  rw_error stale = rw_error_of(RW_ABORTED, "%s has regrouped", noun(group));
  rw_rounds_fail(job, group, &stale);
  rw_waiters_end_generation(job, group, &stale);
  rw_failed_rounds_clear(job, group);
  rw_table_updates_flush(job);
  if (rw_group_is_named(group)) {
    rw_table_updates_defer_group(job, group);
  } else {
    rw_shutdown_fail(job, &stale);
  }
  give_ranks(job, group, false);
  if (first) {
    form_first_named_groups(job);
  }
  rw_job_count_outsiders(job);
  rw_table_updates_send_generation(job, group, first);
  for (rw_rank rank = 0; rank < group->size; rank++) {
    rw_member *member = group->members[rank];
    rw_member_respond(job, member, wait_of(group, member)->id, NULL);
    wait_of(group, member)->id = 0;
    rw_member_trace(job, member,
                    rw_group_is_named(group) ? "is a member of its group's new generation"
                                             : "is a member of this new generation");
  }
}

/* Whether the next generation needs this worker, which is the latest of its slot. A named group
 * needs all its live workers, and the whole job those that others know by a rank. With
 * none of its members left, it is for the newcomers in its named groups to carry the job on. */
static bool is_needed(const rw_job *job, const rw_group *group, const rw_member *member) {
  if (!rw_group_has(group, member) || rw_worker_is_gone(member->row.info.state)) {
    return false;
  }
  return rw_group_is_named(group) || rw_member_shown_row(job, member).info.rank != RW_NO_RANK ||
         (group->lost + group->completed == group->size && rw_member_is_outsider(member) &&
          !rw_member_is_guest(member));
}

bool rw_regroup_awaits(const rw_job *job, const rw_group *group, const rw_member *member) {
  return is_needed(job, group, member) && !is_waiting(group, member);
}

static void form_if_ready(rw_job *job, rw_group *group) {
  if (group->waiting == 0 || group->regrouping + group->lost + group->completed < group->size ||
      group->waiting < group->wanted) {
    return;
  }
  bool asked = group->regrouping > 0;
  for (int32_t slot = 0; job->named_groups > 0 && slot < job->slot_count; slot++) {
    if (is_needed(job, group, job->slots[slot])) {
      if (!is_waiting(group, job->slots[slot])) {
        return;
      }
      asked = true;
    }
  }
  group->wanted = count_wanted(job, group);
  if (asked && group->waiting >= group->wanted) {
    form(job, group);
  }
}

rw_status rw_generation_check(const rw_group *group, const rw_member *member, uint64_t generation,
                              rw_error *error) {
  if (!has_rank(group, member) || group->generation == 0) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   rw_worker_is_live(member->row.info.state) && member->late
                       ? "this worker has joined since the last regroup, and has no part in it"
                       : "this worker is still joining");
  }
  if (generation != group->generation) {
    return rw_fail(error, RW_ABORTED,
                   "%s has regrouped: this belongs to generation %" PRIu64
                   ", and %s is at %" PRIu64,
                   noun(group), generation, noun(group), group->generation);
  }
  return RW_OK;
}

static rw_status fail_ended(rw_error *error) {
  return rw_fail(error, RW_ABORTED, "the job ended before it let this worker in");
}

rw_status rw_regroup_arrive(rw_job *job, rw_member *member, uint64_t id,
                            const rankwire_v1_Regroup *regroup, rw_error *error) {
  rw_group *group = NULL;
  RW_TRY(rw_group_of_request(job, member, rankwire_v1_Regroup_own_group(regroup), &group, error));
  uint64_t generation = rankwire_v1_Regroup_generation(regroup);
  bool joining = group->generation == 0 || !has_rank(group, member);
  bool running = job->whole.generation > 0 && rw_worker_is_live(member->row.info.state);
  if (job->failure != NULL) {
    return rw_fail_with(error, job->failure);
  }
  if (rw_job_has_ended(job)) {
    return fail_ended(error);
  }
  if (running && member->group != NULL && rankwire_v1_Regroup_join(regroup)) {
    rw_member_respond(job, member, id, NULL);
    return RW_OK;
  }
  if (!joining || (!running && (generation != 0 || rw_group_is_named(group)))) {
    RW_TRY(rw_generation_check(group, member, generation, error));
  }
  if (is_waiting(group, member)) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "another thread of this worker is regrouping");
  }
  *wait_of(group, member) = (rw_regroup_wait){
      id, ++job->last_stamp, running ? rankwire_v1_Regroup_min_workers(regroup) : 0,
      rankwire_v1_Regroup_main_thread(regroup)};
  group->regrouping += has_rank(group, member);
  group->waiting++;
  rw_rounds_review(job, group);
  if (!rw_group_is_named(group)) {
    rw_shutdown_review(job, member);
  }
  form_if_ready(job, group);
  return RW_OK;
}

static void describe_shortfall(const rw_job *job, const rw_group *group, int32_t present,
                               int32_t wanted, rw_error *answer) {
  rw_fail(answer, RW_DEADLINE_EXCEEDED, "min_workers is %d, and %s has %d", wanted, noun(group),
          present);
  for (rw_rank rank = 0; rank < group->size; rank++) {
    const rw_member *former = group->members[rank];
    if (former != NULL && former->row.info.state == RW_LOST &&
        !is_waiting(group, job->slots[former->slot])) {
      rw_fail(answer, answer->code, "%s; nobody has replaced \"%s\"", answer->message,
              former->row.info.name);
      return;
    }
  }
}

static void describe_wait(const rw_job *job, const rw_group *group, rw_member *member,
                          rw_error *answer) {
  rw_missing_ranks absent = {.since = wait_of(group, member)->stamp};
  int32_t expected = 0;
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    rw_member *other = job->whole.generation == 0 ? group->members[slot] : job->slots[slot];
    bool needed = other == NULL || is_needed(job, group, other);
    expected += needed;
    if (other == NULL) {
      rw_missing_ranks_add(&absent, slot, NULL, 0);
    } else if (needed && !is_waiting(group, other)) {
      rw_worker_row row = rw_member_shown_row(job, other);
      rw_missing_ranks_add(&absent, rw_group_is_named(group) ? row.group_rank : row.info.rank,
                           row.info.name, wait_of(group, other)->stamp);
    }
  }
  int32_t wanted = count_wanted(job, group);
  int32_t present = group->waiting + (int32_t)absent.gave_up.count;
  if (absent.missing.count + absent.unranked == 0 &&
      (absent.gave_up.count == 0 || present < wanted)) {
    describe_shortfall(job, group, present, wanted, answer);
  } else {
    rw_missing_ranks_describe(
        &absent, expected, job->whole.generation == 0 ? "joined" : "have called regroup", answer);
  }
}

/* The group in whose regroup the request waits; or NULL. */
static rw_group *find_by_request(rw_job *job, const rw_member *member, uint64_t id) {
  if (id != 0 && member->regroups[0].id == id) {
    return &job->whole;
  }
  return id != 0 && member->regroups[1].id == id ? member->group : NULL;
}

bool rw_regroup_describe(rw_job *job, rw_member *member, uint64_t id, rw_error *answer) {
  rw_group *group = find_by_request(job, member, id);
  if (group == NULL) {
    return false;
  }
  if (!rw_memo_holds(&group->regroup_memo, 1, job->whole.size, job->detector.awake)) {
    describe_wait(job, group, member, &group->regroup_memo.answer);
  }
  *answer = group->regroup_memo.answer;
  if (!has_rank(group, member)) {
    rw_error_prefix(answer, "%s is running, and lets a worker in only when it regroups",
                    noun(group));
  }
  return true;
}

bool rw_regroup_withdraw(rw_job *job, rw_member *member, uint64_t id) {
  rw_error error;
  if (!rw_regroup_describe(job, member, id, &error)) {
    return false;
  }
  if (job->whole.generation == 0) {
    fail_join(job, &error);
  } else {
    rw_group *group = find_by_request(job, member, id);
    end_wait(job, group, member, &error);
    form_if_ready(job, group); /* it may have been a newcomer, who wanted more than the others */
  }
  return true;
}

void rw_regroup_fail_short(rw_job *job, rw_group *group, int32_t possible, int32_t most,
                           const char *reason) {
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    rw_member *member = job->slots[slot];
    int32_t wanted = wait_of(group, member)->min_workers;
    if (is_waiting(group, member) && wanted > possible && wanted <= most) {
      /* The code of a timeout, since the caller has the same choice as after one. */
      rw_error error = rw_error_of(RW_DEADLINE_EXCEEDED,
                                   "min_workers is %d, and %s can have %d, since %s: ask for fewer",
                                   wanted, noun(group), possible, reason);
      end_wait(job, group, member, &error);
    }
  }
  form_if_ready(job, group);
}

void rw_regroup_fail_for_shutdown(rw_job *job, rw_group *group, const rw_member *settling) {
  rw_error error =
      rw_error_of(RW_FAILED_PRECONDITION,
                  "\"%s\" has called shutdown, so %s will not regroup: call shutdown too",
                  settling->row.info.name, noun(group));
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    rw_member *member = job->slots[slot];
    if (is_waiting(group, member) && wait_of(group, member)->main_thread && member->group != NULL &&
        !rw_member_is_guest(member)) {
      end_wait(job, group, member, &error);
    }
  }
}

/* Frees its rank and name before the first generation, for the launcher to start another. */
static void vacate(rw_job *job, rw_member *member) {
  rw_worker_info *info = &member->row.info;
  job->whole.lost -= info->state == RW_LOST;
  job->lost_in_groups -= info->state == RW_LOST && member->group != NULL;
  job->whole.completed -= info->state == RW_COMPLETED;
  job->whole.members[info->rank] = NULL;
  info->rank = RW_NO_RANK;
  rw_map_remove(&job->by_name, RW_TEXT_KEY(info->name));
}

void rw_regroups_end(rw_job *job) {
  rw_error error;
  fail_ended(&error);
  TAILQ_EACH (group, &job->groups, groups) {
    fail_waits(job, group, false, &error);
    fail_waits(job, group, true, &error);
  }
}

void rw_regroup_member_gone(rw_job *job, rw_member *member) {
  rw_error error;
  rw_worker_fail_gone(&member->row, &error);
  RW_EACH_GROUP_OF (group, job, member) {
    if (is_waiting(group, member)) {
      end_wait(job, group, member, &error);
    }
  }
  if (job->whole.generation == 0 && job->config.elastic) {
    vacate(job, member);
  } else if (job->whole.generation == 0) {
    fail_join(job, &error);
  } else if (!rw_job_has_ended(job)) {
    RW_EACH_GROUP_OF (group, job, member) {
      form_if_ready(job, group);
    }
  }
}
