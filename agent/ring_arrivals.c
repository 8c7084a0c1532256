#include "agent/ring_arrivals.h"

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/ranks.h"

bool rw_setup_record_can_answer(const arrivals *ring, const setup_record *at, int32_t step) {
  return at->result != NULL && (at->failed || step == FETCH || at->taken[step] == ring->size);
}

void rw_arrivals_forget(arrivals *ring, setup_record *over) {
  TAILQ_REMOVE(&ring->records, over, records);
  rw_buffer_unref(over->result);
  free(over);
}

rw_rank rw_ring_rank_of(const rankwire_v1_Ring *ring, int32_t member) {
  size_t count = 0;
  const int32_t *ranks = rankwire_v1_Ring_ranks(ring, &count);
  return count == 0 ? member : ranks[member];
}

/* NULL for one that is over. */
static setup_record *find_setup_record(arrivals *ring, uint64_t sequence) {
  setup_record *at = NULL;
  TAILQ_FOREACH (at, &ring->records, records) {
    if (at->sequence == sequence) {
      return at;
    }
  }
  if (sequence >= ring->forgotten) {
    at = gpr_zalloc(sizeof(setup_record) + (size_t)ring->size);
    at->sequence = sequence;
    TAILQ_INSERT_TAIL(&ring->records, at, records);
  }
  return at;
}

/* A member whose answer was lost asks again, so a setup record is kept until all are at a later
 * one. */
static void forget_before(arrivals *ring, const setup_record *attended) {
  for (setup_record *at = TAILQ_FIRST(&ring->records); at != NULL;) {
    setup_record *following = TAILQ_NEXT(at, records);
    if (at->sequence < attended->sequence && at->members_seen == ring->size &&
        rw_setup_record_can_answer(
            ring, at, ring->purpose == rankwire_v1_Ring_COMMUNICATOR ? READY : FETCH) &&
        SLIST_EMPTY(&at->waiters)) {
      ring->forgotten = RW_MAX(ring->forgotten, at->sequence + 1);
      rw_arrivals_forget(ring, at);
    }
    at = following;
  }
}

void rw_setup_record_blame(const rankwire_v1_Ring *named, const arrivals *ring,
                           const setup_record *at, rw_error *failure) {
  unsigned step = at->taken[ARRIVE] < ring->size ? ARRIVE : READY;
  rw_rank_list absent = {0};
  rw_rank_list gave_up = {0};
  for (int32_t member = 0; member < ring->size; member++) {
    if ((at->steps[member] & (1U << step)) == 0) {
      bool came = step == ARRIVE && (at->steps[member] & (1U << FAIL)) != 0;
      rw_rank_list_add(came ? &gave_up : &absent, rw_ring_rank_of(named, member));
    }
  }
  absent = absent.count > 0 ? absent : gave_up;
  if (absent.count > 0) {
    rw_fail(failure, RW_DEADLINE_EXCEEDED, "%s had not %s", rw_rank_list_format(&absent).text,
            step == ARRIVE ? "begun: every member must give the same ring id, ranks and root"
                           : "finished NCCL's initialization: run with NCCL_DEBUG=INFO");
    rw_rank_list_blame(&absent, failure);
  }
}

setup_record *rw_arrivals_attend(arrivals *ring, uint64_t sequence, int32_t member, int32_t step) {
  setup_record *at = find_setup_record(ring, sequence);
  uint8_t bit = (uint8_t)(1U << (unsigned)step);
  if (at != NULL && (at->steps[member] & bit) == 0) {
    bool first = at->steps[member] == 0;
    at->steps[member] |= bit;
    at->taken[step]++;
    if (first && ++at->members_seen == ring->size) {
      forget_before(ring, at);
    }
  }
  return at;
}

void rw_setup_record_withdraw(setup_record *at, int32_t member) {
  if ((at->steps[member] & (1U << ARRIVE)) != 0) {
    at->steps[member] &= (uint8_t)~(1U << ARRIVE);
    at->taken[ARRIVE]--;
  }
}
