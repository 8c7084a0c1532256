/* Serves barriers, gathers, broadcasts and the other waits that end when every member arrives. */
#include "coordinator/core/collective_rounds.h"

#include "common/base/text.h"
#include "coordinator/core/failed_collectives.h"

/* Rounds that may be open at once. Each takes memory for every rank. */
enum { MAX_ROUNDS = 1024 };

static const struct {
  int32_t family;
  const char *name;
} kinds[] = {
    [rankwire_v1_Arrival_BARRIER] = {rankwire_v1_Arrival_BARRIER, "barrier"},
    [rankwire_v1_Arrival_ALL_GATHER] = {rankwire_v1_Arrival_BARRIER, "all_gather"},
    [rankwire_v1_Arrival_BROADCAST] = {rankwire_v1_Arrival_BARRIER, "broadcast"},
    [rankwire_v1_Arrival_SERVICE_ADD] = {rankwire_v1_Arrival_SERVICE_ADD, "the adding of service"},
    [rankwire_v1_Arrival_SERVICE_SETTLE] = {rankwire_v1_Arrival_SERVICE_ADD,
                                            "the removal of service"},
    [rankwire_v1_Arrival_READY] = {rankwire_v1_Arrival_READY, "the join"},
    [rankwire_v1_Arrival_SETTLE] = {rankwire_v1_Arrival_SETTLE, "shutdown"},
    [rankwire_v1_Arrival_PUBLISH] = {rankwire_v1_Arrival_BARRIER, "publish"},
};

const char *rw_round_kind_name(int32_t kind) { return kinds[kind].name; }

static size_t footprint(const rw_group *group) {
  return sizeof(rw_round) + ((size_t)group->size * sizeof(rw_round_entry));
}

/* Only collectives count against quotas, so that a job can always start, regroup and shut down. The
 * other rounds have no name, so a worker waits in few of them. */
static bool is_collective(int32_t kind) { return kinds[kind].family < rankwire_v1_Arrival_READY; }

static void charge(rw_job *job, const rw_round *round, int64_t arrivals, int64_t bytes) {
  rw_usage_add(job->config.usage, RW_QUOTA_WAITING_REQUESTS,
               is_collective(round->family) ? arrivals : 0);
  rw_usage_add(job->config.usage, RW_QUOTA_BYTES_IN_FLIGHT, bytes);
}

static void vacate(rw_job *job, rw_round *round, rw_round_entry *at) {
  RW_ASSERT(at->request != 0 && round->arrivals > 0);
  charge(job, round, -1, -(int64_t)rw_buffer_size(at->value));
  round->arrivals--;
  round->main_threads -= at->main_thread;
  round->bytes -= rw_buffer_size(at->value);
  rw_buffer_unref(at->value);
  *at = (rw_round_entry){.stamp = ++round->last_stamp};
}

/* Answers those that have arrived with `result` or `failure`, unless both are NULL. */
static void end_round(rw_job *job, rw_round *round, rw_buffer *result, const rw_error *failure) {
  const rw_group *group = round->group;
  for (rw_rank rank = 0; rank < group->size; rank++) {
    const rw_round_entry *at = &round->by_rank[rank];
    if (at->request != 0 && result != NULL) {
      rw_member_respond_shared(job, group->members[rank], at->request, result);
    } else if (at->request != 0 && failure != NULL) {
      rw_member_respond(job, group->members[rank], at->request, failure);
    }
    rw_buffer_unref(at->value);
  }
  charge(job, round, -round->arrivals, -(int64_t)(round->bytes + footprint(group)));
  LIST_REMOVE(round, rounds);
  free(round);
}

void rw_rounds_fail(rw_job *job, rw_group *group, const rw_error *error) {
  LIST_EACH_SAFE (round, &group->rounds, rounds) {
    end_round(job, round, NULL, error);
  }
}

static rw_buffer *encode_result(rw_job *job, const rw_round *round) {
  const rw_group *group = round->group;
  bool had_calls = false;
  rw_bytes *values = gpr_malloc((size_t)group->size * sizeof *values);
  size_t count = 0;
  for (const rw_round_entry *at = round->by_rank; at < round->by_rank + group->size; at++) {
    had_calls |= at->had_calls;
    if (at->value != NULL) {
      values[count++] = rw_buffer_segment(at->value, 0);
    }
  }
  rw_buffer *result = count == 0 ? NULL : rw_job_encode_values(job, values, count);
  free(values);
  if (count == 0) {
    rankwire_v1_Response *response = NULL;
    rw_draft draft = rw_draft_response(0, &response);
    rankwire_v1_Response_set_flag(response, had_calls);
    result = rw_draft_encode(job, draft);
  }
  return result;
}

static rw_rank rank_of_largest_value(const rw_round *round) {
  const rw_group *group = round->group;
  rw_rank largest = 0;
  for (rw_rank rank = 1; rank < group->size; rank++) {
    if (rw_buffer_size(round->by_rank[rank].value) >
        rw_buffer_size(round->by_rank[largest].value)) {
      largest = rank;
    }
  }
  return largest;
}

static void publish(rw_job *job, rw_round *round) {
  rw_error error;
  uint64_t number = 0;
  rw_buffer *result = NULL;
  if (rw_snapshots_publish_shards(job, round, &number, &error) == RW_OK) {
    rankwire_v1_Response *response = NULL;
    rw_draft draft = rw_draft_response(0, &response);
    rankwire_v1_Response_set_number(response, (int64_t)number);
    result = rw_draft_encode(job, draft);
  } else {
    rw_error_blame(&error, 0); /* as below */
  }
  end_round(job, round, result, &error);
  rw_buffer_unref(result);
}

static void finish_if_full(rw_job *job, rw_round *round) {
  if (round->arrivals < round->group->size) {
    return;
  }
  rw_error error;
  if (rw_round_check_agreed(round, &error) != RW_OK) {
    end_round(job, round, NULL, &error);
    return;
  }
  if (round->by_rank[0].kind == rankwire_v1_Arrival_PUBLISH) {
    publish(job, round);
    return;
  }
  rw_buffer *result = encode_result(job, round);
  if (result == NULL) {
    /* Without a rank, a worker would take this for a request that was refused unread. */
    rw_fail(&error, RW_RESOURCE_EXHAUSTED, "the coordinator is out of memory for the values");
    rw_error_blame(&error, rank_of_largest_value(round));
  }
  end_round(job, round, result, &error);
  rw_buffer_unref(result);
}

static rw_round *find_by_name(const rw_group *group, int32_t family, upb_StringView name) {
  rw_round *round = NULL;
  LIST_FOREACH (round, &group->rounds, rounds) {
    if (round->family == family && rw_view_equals(name, round->name)) {
      break;
    }
  }
  return round;
}

static rw_status open_round(rw_job *job, rw_group *group, int32_t family, upb_StringView name,
                            rw_round **round, rw_error *error) {
  size_t open = 0;
  LIST_EACH (other, &group->rounds, rounds) {
    open++;
  }
  if (open >= MAX_ROUNDS) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "workers are waiting under %d names already: use fewer at once", MAX_ROUNDS);
  }
  if (is_collective(family)) {
    RW_TRY(rw_usage_check(job->config.usage, RW_QUOTA_BYTES_IN_FLIGHT, footprint(group), error));
  }
  *round = gpr_zalloc(footprint(group));
  (*round)->group = group;
  (*round)->family = family;
  charge(job, *round, 0, (int64_t)footprint(group));
  rw_view_to_string((*round)->name, sizeof(*round)->name, name);
  LIST_INSERT_HEAD(&group->rounds, *round, rounds);
  return RW_OK;
}

static bool takes_value(const rankwire_v1_Arrival *arrival, rw_rank rank) {
  int32_t kind = rankwire_v1_Arrival_round(arrival);
  return kind == rankwire_v1_Arrival_ALL_GATHER || kind == rankwire_v1_Arrival_PUBLISH ||
         (kind == rankwire_v1_Arrival_BROADCAST && rankwire_v1_Arrival_root(arrival) == rank);
}

static rw_status check_name(int32_t kind, upb_StringView name, rw_error *error) {
  if (kind < 0 || (size_t)kind >= RW_COUNT(kinds)) {
    return rw_fail(error, RW_UNIMPLEMENTED, "the coordinator does not know this round: upgrade it");
  }
  if (name.size > 0 && !is_collective(kind)) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "%s takes no name", kinds[kind].name);
  }
  return name.size > 0 ? rw_name_check("collective", name.data, name.size, error) : RW_OK;
}

/* `round` may be NULL. */
static rw_status check_not_arrived(const rw_round *round, rw_rank rank, rw_error *error) {
  if (round != NULL && round->by_rank[rank].request != 0) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "another thread of this worker is waiting under this name: give each its own");
  }
  return RW_OK;
}

static rw_status check_arguments(const rw_job *job, const rw_group *group,
                                 const rankwire_v1_Arrival *arrival, rw_error *error) {
  rw_rank root = rankwire_v1_Arrival_root(arrival);
  if (root < 0 || root >= group->size) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the root is rank %d: use 0 to %d", root,
                   group->size - 1);
  }
  return rw_value_check_size(rankwire_v1_Arrival_value(arrival).size, job->config.max_value, error);
}

static rw_status record_arrival(rw_job *job, rw_round *round, rw_rank rank, uint64_t id,
                                const rankwire_v1_Arrival *arrival, rw_error *error) {
  rw_round_entry at = {.request = id,
                       .kind = rankwire_v1_Arrival_round(arrival),
                       .root = rankwire_v1_Arrival_root(arrival),
                       .had_calls = rankwire_v1_Arrival_had_calls(arrival),
                       .main_thread = rankwire_v1_Arrival_main_thread(arrival)};
  upb_StringView value = rankwire_v1_Arrival_value(arrival);
  RW_TRY(
      rw_usage_check(job->config.usage, RW_QUOTA_WAITING_REQUESTS, is_collective(at.kind), error));
  if (takes_value(arrival, rank)) {
    RW_TRY(rw_usage_check(job->config.usage, RW_QUOTA_BYTES_IN_FLIGHT, value.size, error));
    at.value =
        round->bytes + value.size > RW_MAX_RESPONSE ? NULL : rw_buffer_copy(value.data, value.size);
    if (at.value == NULL) {
      return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                     "the values are too large together: the limit is 1 GiB, memory allowing");
    }
  }
  at.stamp = ++round->last_stamp;
  round->by_rank[rank] = at;
  round->arrivals++;
  round->main_threads += at.main_thread;
  round->bytes += rw_buffer_size(at.value);
  charge(job, round, 1, (int64_t)rw_buffer_size(at.value));
  return RW_OK;
}

/* Fails the collective that `rank` could not take part in: for those that wait in `round`, which
 * may be NULL, and for the others when they call it. `cause` is made to name that rank. */
static void fail_for_all(rw_job *job, rw_group *group, rw_round *round, upb_StringView name,
                         rw_rank rank, rw_error *cause) {
  rw_fail(cause, cause->code, "rank %d could not take part: %s", rank, cause->message);
  rw_error_blame(cause, rank);
  bool others_to_come = (round == NULL ? 0 : round->arrivals) + 1 < group->size;
  rw_failed_round *failed = others_to_come ? rw_failed_round_add(job, group, name, cause) : NULL;
  for (rw_rank other = 0; failed != NULL && other < group->size; other++) {
    if (other != rank && (round == NULL || round->by_rank[other].request == 0)) {
      rw_failed_round_expect(failed, other);
    }
  }
  if (round != NULL) {
    end_round(job, round, NULL, cause);
  }
}

/* `*round` is NULL until it is open. */
static rw_status enter(rw_job *job, rw_group *group, rw_round **round, rw_rank rank, uint64_t id,
                       const rankwire_v1_Arrival *arrival, rw_error *error) {
  RW_TRY(check_arguments(job, group, arrival, error));
  if (*round == NULL) {
    RW_TRY(open_round(job, group, kinds[rankwire_v1_Arrival_round(arrival)].family,
                      rankwire_v1_Arrival_name(arrival), round, error));
  }
  return record_arrival(job, *round, rank, id, arrival, error);
}

rw_status rw_rounds_arrive(rw_job *job, rw_member *member, uint64_t id,
                           const rankwire_v1_Arrival *arrival, rw_error *error) {
  rw_group *group = NULL;
  RW_TRY(rw_group_of_request(job, member, rankwire_v1_Arrival_own_group(arrival), &group, error));
  rw_rank rank = rw_rank_in(group, member);
  int32_t kind = rankwire_v1_Arrival_round(arrival);
  upb_StringView name = rankwire_v1_Arrival_name(arrival);
  if (kind != rankwire_v1_Arrival_SETTLE) {
    RW_TRY(rw_generation_check(group, member, rankwire_v1_Arrival_generation(arrival), error));
  }
  RW_TRY(check_name(kind, name, error));
  if (rankwire_v1_Arrival_value(arrival).size > 0 && !takes_value(arrival, rank)) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "%s takes no value from rank %d", kinds[kind].name,
                   rank);
  }
  if (kind == rankwire_v1_Arrival_SETTLE) {
    return rw_shutdown_arrive(job, member, id, arrival, error);
  }
  int32_t family = kinds[kind].family;
  rw_round *round = find_by_name(group, family, name);
  RW_TRY(check_not_arrived(round, rank, error));
  if (family == rankwire_v1_Arrival_BARRIER) {
    RW_TRY(rw_failed_rounds_take(job, group, name, rank, error));
  }
  RW_TRY(rw_round_check_feasible(job, group, error));
  group->last_activity = job->detector.awake;
  rw_status status = enter(job, group, &round, rank, id, arrival, error);
  if (status == RW_OK) {
    finish_if_full(job, round);
  } else if (family == rankwire_v1_Arrival_BARRIER) {
    fail_for_all(job, group, round, name, rank, error);
  } else if (round != NULL && status == RW_RESOURCE_EXHAUSTED) {
    end_round(job, round, NULL, error);
  }
  return status;
}

rw_status rw_rounds_abort(rw_job *job, rw_member *member, uint64_t id,
                          const rankwire_v1_CollectiveAbort *aborted, rw_error *error) {
  rw_group *group = NULL;
  RW_TRY(rw_group_of_request(job, member, rankwire_v1_CollectiveAbort_own_group(aborted), &group,
                             error));
  rw_rank rank = rw_rank_in(group, member);
  upb_StringView name = rankwire_v1_CollectiveAbort_name(aborted);
  RW_TRY(
      rw_generation_check(group, member, rankwire_v1_CollectiveAbort_generation(aborted), error));
  RW_TRY(check_name(rankwire_v1_Arrival_BARRIER, name, error));
  if (!rankwire_v1_CollectiveAbort_has_failure(aborted)) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the abort gives no cause");
  }
  rw_round *round = find_by_name(group, rankwire_v1_Arrival_BARRIER, name);
  RW_TRY(check_not_arrived(round, rank, error));
  group->last_activity = job->detector.awake;
  /* If it has failed on another member before, the rest will hear of that. */
  if (rw_failed_rounds_take(job, group, name, rank, NULL) == RW_OK) {
    rw_error cause;
    rw_error_from_wire(rankwire_v1_CollectiveAbort_failure(aborted), &cause);
    fail_for_all(job, group, round, name, rank, &cause);
  }
  rw_member_respond(job, member, id, NULL);
  return RW_OK;
}

rw_round *rw_round_of_request(rw_job *job, const rw_member *member, uint64_t id) {
  RW_EACH_GROUP_OF (group, job, member) {
    rw_rank rank = rw_rank_in(group, member);
    LIST_EACH (round, &group->rounds, rounds) {
      if (id != 0 && rank != RW_NO_RANK && round->by_rank[rank].request == id) {
        return round;
      }
    }
  }
  return NULL;
}

bool rw_rounds_describe(rw_job *job, const rw_member *member, uint64_t id, rw_error *answer) {
  rw_round *round = rw_round_of_request(job, member, id);
  if (round == NULL) {
    return false;
  }
  if (!rw_memo_holds(&round->memo, 1, round->group->size, job->detector.awake)) {
    rw_round_describe_wait(job, round, member, &round->memo.answer);
  }
  *answer = round->memo.answer;
  return true;
}

bool rw_rounds_withdraw(rw_job *job, rw_member *member, uint64_t id) {
  rw_error error;
  if (!rw_rounds_describe(job, member, id, &error)) {
    return false;
  }
  rw_round *round = rw_round_of_request(job, member, id);
  rw_member_respond(job, member, id, &error);
  vacate(job, round, &round->by_rank[rw_rank_in(round->group, member)]);
  if (round->arrivals == 0) {
    end_round(job, round, NULL, NULL);
  }
  return true;
}

void rw_rounds_review(rw_job *job, rw_group *group) {
  rw_error error;
  if (!LIST_EMPTY(&group->rounds) && rw_round_check_feasible(job, group, &error) != RW_OK) {
    rw_rounds_fail(job, group, &error);
  }
}
