/* Shares ids that the root's program has made with the other members of its ring. */
#include "agent/ring_member.h"
#include "common/base/error.h"
#include "common/membership/proto_conversions.h"

rw_status rw_ring_check_id_count(size_t count, rw_error *error) {
  if (count == 0 || count > RW_MAX_RING_IDS) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "a ring takes 1 to %d ids, not %zu", RW_MAX_RING_IDS,
                   count);
  }
  return RW_OK;
}

rw_status rw_setup_conclude(rw_setup *setup, rw_buffer *result, rw_buffer **ids, rw_error *error) {
  rw_status status = rw_ring_result_read(result, ids, NULL, error);
  rw_buffer_unref(result);
  setup->concluded = rankwire_v1_Ring_purpose(setup->ring) != rankwire_v1_Ring_COMMUNICATOR;
  return status;
}

static rw_status offer_own(rw_setup *setup, const rw_buffer *own, rw_buffer **ids,
                           rw_error *error) {
  RW_TRY(rw_ring_check_id_count(rw_buffer_count(own), error));
  RW_TRY(rw_value_check_size(rw_buffer_size(own), setup->runtime->settings.max_value, error));
  RW_TRY(rw_setup_check_members(setup, error));
  rw_buffer *result = rw_ring_result_of_ids(own);
  rw_buffer *kept = rw_ring_root_offer(
      setup->rings->root, rw_setup_request(setup, rankwire_v1_RingRequest_FETCH, setup->arena),
      result);
  rw_buffer_unref(result);
  return rw_setup_conclude(setup, kept, ids, error);
}

rw_status rw_ring_share_ids(rw_agent *agent, rw_ring ring, rw_buffer *own, double timeout,
                            rw_buffer **ids, rw_error *error) {
  rw_setup setup;
  RW_TRY(rw_setup_begin(&setup, agent, ring, rankwire_v1_Ring_SHARED_IDS, timeout, error));
  rw_status status = setup.me == setup.root
                         ? offer_own(&setup, own, ids, error)
                         : rw_setup_step(&setup, rankwire_v1_RingRequest_FETCH, ids, error);
  status = rw_setup_end(&setup, status, error);
  rw_setup_free(&setup);
  return status;
}
