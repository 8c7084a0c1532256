/* A collective whose result the coordinator has no memory for. */
#include <criterion/criterion.h>

#include "tests/coordinator/core/fixture.h"

static bool out_of_memory;

// NOLINTBEGIN(bugprone-reserved-identifier,misc-use-internal-linkage): the linker's names
rw_buffer *__real_rw_buffer_allocate(const size_t *sizes, size_t count);
rw_buffer *__wrap_rw_buffer_allocate(const size_t *sizes, size_t count);

rw_buffer *__wrap_rw_buffer_allocate(const size_t *sizes, size_t count) {
  return out_of_memory && sizes[0] > 1000 ? NULL : __real_rw_buffer_allocate(sizes, count);
}
// NOLINTEND(bugprone-reserved-identifier,misc-use-internal-linkage)

static void gather(fixture *on, uint64_t id) {
  static const char value[600];
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(message, on->arena);
  rankwire_v1_Arrival *arrival = rankwire_v1_Request_mutable_arrival(request, on->arena);
  rankwire_v1_Request_set_id(request, id);
  rankwire_v1_Arrival_set_round(arrival, rankwire_v1_Arrival_ALL_GATHER);
  rankwire_v1_Arrival_set_generation(arrival, 1);
  rankwire_v1_Arrival_set_value(arrival, (upb_StringView){value, sizeof value});
  fixture_send(on, 0, message);
  fixture_send(on, 1, message);
}

Test(no_memory, a_result_that_finds_none_fails_its_collective_and_no_later_one) {
  fixture *on = fixture_create(2);
  out_of_memory = true;
  gather(on, 2);
  for (rw_rank rank = 0; rank < 2; rank++) {
    const rw_error *outcome = &on->workers[rank].outcome;
    cr_assert(outcome->code == RW_RESOURCE_EXHAUSTED && outcome->rank_count == 1 &&
                  strstr(outcome->message, "out of memory for the values") != NULL,
              "%s", outcome->message);
  }
  out_of_memory = false;
  gather(on, 3);
  cr_assert(on->workers[0].outcome.code == RW_OK && on->workers[1].outcome.code == RW_OK);
  fixture_destroy(on);
}
