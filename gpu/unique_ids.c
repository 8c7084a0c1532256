/* Generates NCCL's unique ids on a ring's root, and fetches them on the other members. */
#include "gpu/unique_ids.h"

#include <rankwire/nccl.h>

#include "common/base/buffer.h"
#include "common/base/protobuf.h"
#include "gpu/nccl_library.h"

/* The root's failure, with its rank added for the other members. */
static rw_buffer *result_of_own_failure(rw_rank root, rw_error *failure) {
  rw_error_prefix(failure, "on its root, rank %d", root);
  rw_error_blame(failure, root);
  return rw_ring_result_of_failure(failure, false);
}

static rw_status make_ids(size_t count, rw_buffer **ids, rw_error *error) {
  const rw_nccl *nccl = NULL;
  RW_TRY(rw_ring_check_id_count(count, error));
  RW_TRY(rw_nccl_load(&nccl, error));
  size_t sizes[RW_MAX_RING_IDS];
  for (size_t i = 0; i < count; i++) {
    sizes[i] = sizeof(ncclUniqueId);
  }
  *ids = rw_buffer_allocate(sizes, count);
  if (*ids == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "out of memory for the ids");
  }
  for (size_t i = 0; i < count; i++) {
    ncclResult_t result = nccl->ncclGetUniqueId((ncclUniqueId *)rw_buffer_writable(*ids, i));
    if (result != ncclSuccess) {
      rw_nccl_fail(nccl, result, error);
      rw_error_append(error, "; check NCCL_SOCKET_IFNAME");
      return error->code;
    }
  }
  return RW_OK;
}

/* An unused id holds a thread and a socket, so none is made if the set-up has a result. */
static rw_buffer *generate(rw_ring_root *ring_root, const rankwire_v1_RingRequest *request) {
  rw_buffer *kept = rw_ring_root_offer(ring_root, request, NULL);
  if (kept != NULL) {
    return kept;
  }
  rw_buffer *ids = NULL;
  rw_error failure;
  rw_rank root = rankwire_v1_Ring_root(rankwire_v1_RingRequest_ring(request));
  rw_buffer *result = make_ids(rankwire_v1_RingRequest_count(request), &ids, &failure) == RW_OK
                          ? rw_ring_result_of_ids(ids)
                          : result_of_own_failure(root, &failure);
  kept = rw_ring_root_offer(ring_root, request, result);
  rw_buffer_unref(result);
  rw_buffer_unref(ids);
  return kept;
}

/* The root that we wait for may itself be waiting for a ring of ours. */
static void generate_for_waiters(rw_setup *setup) {
  upb_Arena *arena = rw_arena_create();
  const rankwire_v1_RingRequest *request = NULL;
  while ((request = rw_ring_root_next_waiting(setup->rings->root, arena)) != NULL) {
    rw_buffer_unref(generate(setup->rings->root, request));
  }
  upb_Arena_Free(arena);
}

rw_status rw_setup_offer_nccl_ids(rw_setup *setup, rw_buffer **ids, rw_error *error) {
  RW_TRY(rw_setup_check_members(setup, error));
  rankwire_v1_RingRequest *request =
      rw_setup_request(setup, rankwire_v1_RingRequest_FETCH, setup->arena);
  return rw_setup_conclude(setup, generate(setup->rings->root, request), ids, error);
}

static rw_status exchange_nccl_ids(rw_setup *setup, rw_buffer **ids, rw_error *error) {
  const rw_nccl *nccl = NULL;
  if (setup->me == setup->root) {
    RW_TRY(rw_setup_offer_nccl_ids(setup, ids, error));
  } else {
    RW_TRY(rw_nccl_load(&nccl, error));
    setup->on_wait = generate_for_waiters;
    RW_TRY(rw_setup_step(setup, rankwire_v1_RingRequest_FETCH, ids, error));
  }
  size_t made = rw_buffer_count(*ids);
  if (made != setup->count) {
    rw_buffer_unref(*ids);
    *ids = NULL;
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "this worker asks for %u ids, and another member for %zu: give the same count",
                   setup->count, made);
  }
  return RW_OK;
}

rw_status rw_nccl_unique_ids(rw_agent *agent, rw_ring ring, size_t count, double timeout,
                             rw_buffer **ids, rw_error *error) {
  rw_setup setup;
  RW_TRY(rw_ring_check_id_count(count, error));
  RW_TRY(rw_setup_begin(&setup, agent, ring, rankwire_v1_Ring_GENERATED_IDS, timeout, error));
  rw_nccl_use_interface(setup.runtime->settings.ifname);
  setup.count = (uint32_t)count;
  rw_status status = rw_setup_end(&setup, exchange_nccl_ids(&setup, ids, error), error);
  rw_setup_free(&setup);
  return status;
}
