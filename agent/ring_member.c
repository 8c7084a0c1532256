/* A member's side of setting a ring up: checks the ring, calls its root, and waits. */
#include "agent/ring_member.h"

#include <string.h>

#include "agent/agent.h"
#include "agent/regroup.h"
#include "client/client.h"
#include "common/base/error.h"
#include "common/base/protobuf.h"
#include "common/membership/proto_conversions.h"
#include "common/runtime/grpc_lifetime.h"

static const double check_seconds = 0.01;
static const rw_time redial_pause = 100 * RW_MILLISECOND;

/* Returns how many set-ups of the ring have begun, and counts this one. With `undo` it takes this
 * one back instead, unless another has begun since. */
static uint64_t count_setup(const rw_setup *setup, bool undo) {
  rw_rings *rings = setup->rings;
  uint64_t generation = rankwire_v1_Ring_generation(setup->ring);
  rw_key key = {setup->key.data, setup->key.size};
  rw_lock(&rings->lock);
  if (rings->generation < generation) {
    rings->generation = generation;
    rw_map_clear(&rings->counts);
  }
  uintptr_t before = (uintptr_t)rw_map_get(&rings->counts, key);
  uintptr_t after = undo ? before - (before == setup->sequence + 1) : before + 1;
  rw_map_put(&rings->counts, key, (void *)after); /* NOLINT(performance-no-int-to-ptr) */
  rw_unlock(&rings->lock);
  return before;
}

static rw_status find_members(rw_setup *setup, rw_ring ring, rw_error *error) {
  const rw_worker_table *workers = rw_agent_workers(setup->agent);
  size_t world = rw_worker_table_size(workers);
  size_t size = ring.ranks == NULL ? world : ring.size;
  if (size == 0 || size > world) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "it has %zu ranks: give 1 to %zu", size, world);
  }
  setup->size = (int32_t)size;
  setup->members = upb_Arena_Malloc(setup->arena, size * sizeof(rw_worker_info));
  bool *seen = memset(upb_Arena_Malloc(setup->arena, world), 0, world);
  rw_worker_info me;
  RW_TRY(rw_worker_table_current(workers, &me, error));
  setup->me = -1;
  setup->root = ring.root == RW_NO_RANK ? 0 : -1;
  bool whole = size == world;
  for (int32_t place = 0; place < setup->size; place++) {
    rw_rank rank = ring.ranks == NULL ? place : ring.ranks[place];
    if (rank < 0 || (size_t)rank >= world) {
      return rw_fail(error, RW_INVALID_ARGUMENT, "its ranks have %d: use 0 to %zu", rank,
                     world - 1);
    }
    if (seen[rank]) {
      return rw_fail(error, RW_INVALID_ARGUMENT, "its ranks have %d twice", rank);
    }
    seen[rank] = true;
    setup->me = rank == me.rank ? place : setup->me;
    setup->root = rank == ring.root ? place : setup->root;
    RW_TRY(rw_worker_table_by_rank(workers, rank, &setup->members[place], error));
    whole &= rank == place;
  }
  for (int32_t place = 0; !whole && place < setup->size; place++) {
    rankwire_v1_Ring_add_ranks(setup->ring, setup->members[place].rank, setup->arena);
  }
  if (setup->me < 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "this worker, rank %d, is not among its ranks: only members set a ring up",
                   me.rank);
  }
  if (setup->root < 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the root, rank %d, is not among its ranks",
                   ring.root);
  }
  return RW_OK;
}

static rw_status explain(const rw_setup *setup, rw_status status, rw_error *error) {
  /* The timeout may have been another member's. */
  return rw_agent_explain(status, error, rw_now() >= setup->deadline ? setup->span : RW_NEVER,
                          "setting up ring %d%s", rankwire_v1_Ring_id(setup->ring),
                          rw_agent_scope(setup->agent).text);
}

rw_status rw_setup_begin(rw_setup *setup, rw_agent *agent, rw_ring ring,
                         rankwire_v1_Ring_Purpose purpose, double timeout, rw_error *error) {
  rw_runtime *runtime = rw_agent_runtime(agent);
  *setup =
      (rw_setup){agent, runtime, rw_agent_rings(agent), .span = runtime->settings.join_timeout};
  RW_TRY(rw_check_not_forked(error));
  RW_TRY(rw_timeout_resolve(timeout, &setup->span, error));
  setup->deadline = rw_after(setup->span);
  RW_TRY(rw_agent_explain(rw_agent_become_member(agent, setup->deadline, error), error, setup->span,
                          "waiting for a regroup%s", rw_agent_scope(agent).text));
  uint64_t generation = rw_agent_generation(agent);
  if (generation == 0 || !rw_agent_is_active(agent)) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "a ring needs an agent that is running");
  }
  setup->departures = UINT64_MAX;
  setup->arena = rw_arena_create();
  setup->ring = rankwire_v1_Ring_new(setup->arena);
  rankwire_v1_Ring_set_purpose(setup->ring, (int32_t)purpose);
  rankwire_v1_Ring_set_generation(setup->ring, generation);
  rankwire_v1_Ring_set_own_group(setup->ring, rw_agent_is_group(agent));
  rankwire_v1_Ring_set_id(setup->ring, ring.id);
  rw_status status = explain(setup, find_members(setup, ring, error), error);
  if (status != RW_OK) {
    rw_setup_free(setup);
    return status;
  }
  rankwire_v1_Ring_set_root(setup->ring, setup->members[setup->root].rank);
  setup->key.data = rankwire_v1_Ring_serialize(setup->ring, setup->arena, &setup->key.size);
  setup->sequence = count_setup(setup, false);
  return RW_OK;
}

rw_status rw_setup_end(rw_setup *setup, rw_status status, rw_error *error) {
  if (!setup->concluded) {
    count_setup(setup, true);
  }
  return explain(setup, status, error);
}

void rw_setup_free(rw_setup *setup) { upb_Arena_Free(setup->arena); }

rw_status rw_setup_check_members(rw_setup *setup, rw_error *error) {
  uint64_t departures = setup->rings->departures;
  if (rankwire_v1_Ring_generation(setup->ring) != rw_agent_generation(setup->agent)) {
    return rw_fail(error, RW_ABORTED, "the job has regrouped");
  }
  if (departures == setup->departures) {
    return RW_OK;
  }
  /* In an exchange of ids, a member that has them may leave before we ask for them. */
  bool all_must_stay = rankwire_v1_Ring_purpose(setup->ring) == rankwire_v1_Ring_COMMUNICATOR;
  rw_rank_list lost = {0};
  rw_worker_row first_gone = {0};
  for (int32_t place = 0; place < setup->size; place++) {
    rw_worker_row row;
    RW_TRY(rw_worker_table_find(rw_agent_workers(setup->agent), setup->members[place].name, 0, &row,
                                error));
    rw_worker_row_as_member(&row);
    if (lost.count == 0 &&
        (row.info.state == RW_LOST || (all_must_stay && row.info.state == RW_COMPLETED))) {
      first_gone = row;
    }
    if (row.info.state == RW_LOST) {
      rw_rank_list_add(&lost, row.info.rank);
    }
  }
  if (rw_worker_is_gone(first_gone.info.state)) {
    return lost.count > 0 ? rw_worker_fail_lost(&first_gone, &lost, error)
                          : rw_worker_fail_gone(&first_gone, error);
  }
  setup->departures = departures;
  return RW_OK;
}

rankwire_v1_RingRequest *rw_setup_request(const rw_setup *setup, rankwire_v1_RingRequest_Step step,
                                          upb_Arena *arena) {
  rankwire_v1_RingRequest *request = rankwire_v1_RingRequest_new(arena);
  rankwire_v1_RingRequest_set_ring(request, setup->ring);
  rankwire_v1_RingRequest_set_sequence(request, setup->sequence);
  rankwire_v1_RingRequest_set_member(request, setup->me);
  rankwire_v1_RingRequest_set_step(request, (int32_t)step);
  rankwire_v1_RingRequest_set_count(request, setup->count);
  return request;
}

rw_buffer *rw_setup_encode(const rw_setup *setup, rankwire_v1_RingRequest_Step step,
                           const rw_error *failure) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_RingRequest *request = rw_setup_request(setup, step, arena);
  if (failure != NULL) {
    rw_error_to_wire(failure, rankwire_v1_RingRequest_mutable_failure(request, arena), arena);
  }
  return rw_message_encode(request, &rankwire__v1__RingRequest_msg_init, arena);
}

static rw_status call_root(const rw_setup *setup, rankwire_v1_RingRequest_Step step,
                           const rw_error *failure, rw_future **future, rw_error *error) {
  double timeout =
      failure == NULL ? RW_NO_TIMEOUT : rw_seconds(rw_runtime_delivery_timeout(setup->runtime));
  rw_buffer *payload = rw_setup_encode(setup, step, failure);
  rw_call_options options = {
      rw_to_name(setup->members[setup->root].name),
      rw_agent_is_group(setup->agent) ? RW_GROUP_RING_FUNCTION : RW_RING_FUNCTION,
      .depth = RW_MAX_DEPTH, .timeout = timeout};
  rw_status status =
      rw_client_start_call(rw_agent_client(setup->agent), &options, payload, future, error);
  rw_buffer_unref(payload);
  return status;
}

static rw_status check_in_time(const rw_setup *setup, rw_error *error) {
  if (!rw_overdue(setup->deadline)) {
    return RW_OK;
  }
  rw_rank root = setup->members[setup->root].rank;
  rw_fail(error, RW_DEADLINE_EXCEEDED,
          "its root, rank %d, had not begun: every member must give the same ring id, ranks and "
          "root",
          root);
  rw_error_blame(error, root);
  return RW_DEADLINE_EXCEEDED;
}

static rw_status await_answer(rw_setup *setup, rw_future *future, rw_buffer **result,
                              rw_error *error) {
  while (!rw_future_wait(future, check_seconds)) {
    RW_TRY(rw_setup_check_members(setup, error));
    RW_TRY(check_in_time(setup, error));
    if (setup->on_wait != NULL) {
      setup->on_wait(setup);
    }
  }
  return rw_future_result(future, result, error);
}

rw_status rw_setup_step(rw_setup *setup, rankwire_v1_RingRequest_Step step, rw_buffer **ids,
                        rw_error *error) {
  rw_buffer *result = NULL;
  for (;;) {
    rw_future *future = NULL;
    RW_TRY(rw_setup_check_members(setup, error));
    RW_TRY(call_root(setup, step, NULL, &future, error));
    /* The root holds this call until every member has made it, so the wait is not for the root. */
    rw_wait wait = {rankwire_v1_Wait_ANYONE, .operation = "the set-up of a ring"};
    rw_wait_begin(setup->runtime->activity, &wait);
    rw_status status = await_answer(setup, future, &result, error);
    rw_wait_end(setup->runtime->activity, &wait);
    rw_future_cancel(future);
    rw_future_release(future);
    if (status == RW_OK) {
      break;
    }
    /* The root of a job from a table may not have started, and to ask twice does no harm. */
    if (status != RW_UNAVAILABLE) {
      return status;
    }
    RW_TRY(rw_setup_check_members(setup, error));
    RW_TRY(check_in_time(setup, error));
    rw_pool_sleep(setup->runtime->pool, rw_after(redial_pause));
  }
  rw_status status = rw_ring_result_read(result, ids, NULL, error);
  rw_buffer_unref(result);
  setup->concluded |= status != RW_ABORTED;
  return status;
}

rw_error rw_setup_attribute(const rw_setup *setup, const rw_error *failure) {
  rw_rank me = setup->members[setup->me].rank;
  rw_error attributed = rw_error_of(failure->code, "on rank %d: %s", me, failure->message);
  rw_error_blame(&attributed, me);
  return attributed;
}

rw_future *rw_setup_report(const rw_setup *setup, const rw_error *failure) {
  rw_error attributed = rw_setup_attribute(setup, failure);
  rw_future *future = NULL;
  return call_root(setup, rankwire_v1_RingRequest_FAIL, &attributed, &future, NULL) == RW_OK
             ? future
             : NULL;
}
