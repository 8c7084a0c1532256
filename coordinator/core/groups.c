/* A job's groups: the whole job, and each named one. It also names the workers that have a group
 * and no name of their own, and says how a worker that is outside a generation is shown. */
#include <stdio.h>

#include "common/base/text.h"
#include "coordinator/core/failed_collectives.h"

enum { MAX_GROUPS = 256 };

void rw_group_init(rw_job *job, rw_group *group) {
  TAILQ_INIT(&group->failed_rounds);
  TAILQ_INSERT_TAIL(&job->groups, group, groups);
}

rw_group *rw_group_find(const rw_job *job, upb_StringView name) {
  TAILQ_EACH (group, &job->groups, groups) {
    if (rw_view_equals(name, group->name)) {
      return group;
    }
  }
  return NULL;
}

rw_status rw_group_check_room(const rw_job *job, const char *name, size_t footprint,
                              rw_error *error) {
  bool is_new = rw_group_find(job, rw_view(name)) == NULL;
  if (is_new && job->named_groups >= MAX_GROUPS) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "a job has %d groups at most: reuse a name",
                   MAX_GROUPS);
  }
  footprint += is_new ? sizeof(rw_group) : 0;
  return footprint == 0 ? RW_OK
                        : rw_usage_check(job->config.usage, RW_QUOTA_STORE_BYTES, footprint, error);
}

rw_group *rw_group_find_or_add(rw_job *job, upb_StringView name) {
  rw_group *group = rw_group_find(job, name);
  if (group == NULL) {
    group = RW_NEW(rw_group);
    rw_view_to_string(group->name, sizeof group->name, name);
    rw_group_init(job, group);
    job->named_groups++;
    rw_usage_add(job->config.usage, RW_QUOTA_STORE_BYTES, sizeof *group);
  }
  return group;
}

void rw_groups_destroy(rw_job *job) {
  TAILQ_EACH_SAFE (group, &job->groups, groups) {
    free((void *)group->members);
    if (rw_group_is_named(group)) {
      free(group);
    }
  }
}

rw_status rw_group_of_request(rw_job *job, const rw_member *member, bool own_group,
                              rw_group **group, rw_error *error) {
  *group = own_group ? member->group : &job->whole;
  return *group != NULL
             ? RW_OK
             : rw_fail(error, RW_FAILED_PRECONDITION, "this worker is in no named group");
}

/* The members of a generation are in the order of their slots. */
static rw_rank rank_of_slot(const rw_group *group, int32_t slot) {
  rw_rank low = 0;
  for (rw_rank high = group->generation == 0 ? 0 : group->size; low < high;) {
    rw_rank middle = low + ((high - low) / 2);
    if (group->members[middle]->slot == slot) {
      return middle;
    }
    if (group->members[middle]->slot < slot) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return RW_NO_RANK;
}

rw_worker_row rw_member_shown_row(const rw_job *job, const rw_member *member) {
  rw_worker_row row = member->row;
  if (member->group != NULL && row.info.rank == RW_NO_RANK) {
    row.info.rank = rank_of_slot(&job->whole, member->slot);
    row.inherited = row.info.rank != RW_NO_RANK;
  }
  if (member->group != NULL && row.group_rank == RW_NO_RANK) {
    row.group_rank = rank_of_slot(member->group, member->slot);
  }
  return row;
}

const rw_member *rw_job_shown_member(const rw_job *job, rw_rank rank) {
  const rw_member *member = job->whole.members[rank];
  return member != NULL && member->group != NULL && job->whole.generation > 0
             ? job->slots[member->slot]
             : member;
}

rw_member *rw_job_launched_member(const rw_job *job, rw_rank started_as) {
  rw_member *member =
      started_as >= 0 && started_as < job->config.world_size ? job->slots[started_as] : NULL;
  return member != NULL && member->launched != NULL ? member->launched : member;
}

bool rw_member_is_guest(const rw_member *member) {
  return member->group != NULL && !member->group->initial && member->row.info.rank == RW_NO_RANK;
}

bool rw_member_will_be_replaced(const rw_job *job, const rw_member *member) {
  return job->config.launcher_is_elastic && member->row.info.state == RW_LOST &&
         member->slot < job->config.world_size && !member->abandoned && member->launched == NULL;
}

static void format_name(char name[RW_MAX_NAME + 1], const char *group, int32_t number) {
  (void)snprintf(name, RW_MAX_NAME + 1, "%s%d", group, number);
}

static void take_name(rw_job *job, rw_member *member, int32_t number) {
  char *name = member->row.info.name;
  format_name(name, member->group->name, number);
  member->unnamed = rw_member_named(job, name) != NULL;
  if (!member->unnamed) {
    rw_map_put(&job->by_name, RW_TEXT_KEY(name), member);
  }
}

void rw_job_name_first_members(rw_job *job) {
  /* One's provisional name, such as "worker0", may be another's own. */
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    if (job->slots[slot]->unnamed) {
      rw_map_remove(&job->by_name, RW_TEXT_KEY(job->slots[slot]->row.info.name));
    }
  }
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    if (job->slots[slot]->unnamed) {
      take_name(job, job->slots[slot], job->slots[slot]->row.group_rank);
    }
  }
  /* One whose name was taken gets the first number that is free. */
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    for (int32_t number = 0; job->slots[slot]->unnamed; number++) {
      take_name(job, job->slots[slot], number);
    }
  }
}

static bool is_free_for(const rw_job *job, const rw_member *namesake, const char *group) {
  return namesake == NULL ||
         (strcmp(namesake->row.group, group) == 0 && rw_worker_is_gone(namesake->row.info.state) &&
          !rw_member_will_be_replaced(job, namesake));
}

void rw_job_name_late_joiner(const rw_job *job, rw_worker_row *row, bool join_running) {
  rw_rank rank = row->info.rank;
  const rw_member *holder = rank >= 0 && rank < job->config.world_size ? job->slots[rank] : NULL;
  if (holder != NULL && strcmp(holder->row.group, row->group) == 0 &&
      (!join_running || !rw_worker_is_live(holder->row.info.state) ||
       rw_member_is_unreachable(holder))) {
    rw_text_copy(row->info.name, sizeof row->info.name, holder->row.info.name);
    return;
  }
  int32_t number = 0;
  do {
    format_name(row->info.name, row->group, number++);
  } while (!is_free_for(job, rw_member_named(job, row->info.name), row->group));
}
