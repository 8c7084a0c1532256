/* Who has come to which set-up of one ring, as its root records it. No I/O and no lock. */
#pragma once

#include <rankwire/server.h>
#include <sys/queue.h>

#include "proto/ring.upb.h"

/* Those of rankwire.v1.RingRequest.Step that belong to a set-up. */
enum { FETCH, ARRIVE, READY, FAIL, STEPS };

typedef struct waiter {
  rw_call *call;
  int32_t step;
  SLIST_ENTRY(waiter) next;
} waiter;

/* One set-up of a ring. */
typedef struct setup_record {
  TAILQ_ENTRY(setup_record) records;
  uint64_t sequence;
  rw_buffer *result;
  bool failed;
  SLIST_HEAD(, waiter) waiters;
  int32_t members_seen;
  int32_t taken[STEPS];
  uint8_t steps[]; /* by member, a bit for each */
} setup_record;

/* One ring. */
typedef struct arrivals {
  upb_StringView key; /* its encoded Ring */
  SLIST_ENTRY(arrivals) rings;
  int32_t purpose;
  int32_t size;
  uint64_t forgotten; /* a setup record below this that is not listed is over */
  TAILQ_HEAD(, setup_record) records;
} arrivals;

bool rw_setup_record_can_answer(const arrivals *ring, const setup_record *at, int32_t step);
/* Records a member's step. NULL for a setup record that is over. */
setup_record *rw_arrivals_attend(arrivals *ring, uint64_t sequence, int32_t member, int32_t step);
/* It must have no waiters. */
void rw_arrivals_forget(arrivals *ring, setup_record *over);

/* The member's rank in the job. */
rw_rank rw_ring_rank_of(const rankwire_v1_Ring *ring, int32_t member);
/* Only the root knows whom a member that timed out was waiting for. */
void rw_setup_record_blame(const rankwire_v1_Ring *named, const arrivals *ring,
                           const setup_record *at, rw_error *failure);
/* A member that times out before all have come is as if it had not, or it would be a set-up ahead
 * of the latecomers for ever. */
void rw_setup_record_withdraw(setup_record *at, int32_t member);
