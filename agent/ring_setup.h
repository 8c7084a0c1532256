/* One member's part in one set-up of a ring. */
#pragma once

#include <rankwire/ring.h>
#include <upb/hash/str_table.h>

#include "agent/ring_root.h"

/* How many set-ups of each ring this worker has begun. Start from {0}, and initialize `lock`. */
typedef struct rw_ring_counts {
  rw_mutex lock;
  uint64_t generation;
  upb_Arena *arena; /* NULL until the first */
  upb_strtable by_ring;
} rw_ring_counts;

typedef struct rw_setup {
  rw_agent *agent;
  upb_Arena *arena; /* holds all below */
  rankwire_v1_Ring *ring;
  upb_StringView key; /* `ring`, encoded */
  rw_worker_info *members;
  int32_t size;
  int32_t me;
  int32_t root; /* these two are places in the ring */
  uint64_t sequence;
  uint32_t count;
  rw_time span;
  rw_time deadline;
  /* Runs now and then during a wait. May be NULL. */
  void (*on_wait)(struct rw_setup *setup);
  uint64_t departures; /* the agent's, when the members were last found alive */
  bool concluded;      /* the root has a outcome, so the next set-up is another */
} rw_setup;

/* Checks the ring. If this succeeds, free the set-up with rw_setup_free. */
RW_MUST_USE rw_status rw_setup_begin(rw_setup *setup, rw_agent *agent, rw_ring ring,
                                     rankwire_v1_Ring_Purpose purpose, double timeout,
                                     rw_error *error);

/* Passes on the outcome, saying what was being done if that is a failure. A set-up that was not
 * concluded is as if never begun. */
rw_status rw_setup_end(rw_setup *setup, rw_status status, rw_error *error);
void rw_setup_free(rw_setup *setup);

/* Fails if a member that the set-up needs is gone. */
RW_MUST_USE rw_status rw_setup_check_members(rw_setup *setup, rw_error *error);

rankwire_v1_RingRequest *rw_setup_request(const rw_setup *setup, rankwire_v1_RingRequest_Step step,
                                          upb_Arena *arena);
/* The same as a payload, which the caller owns. `failure` may be NULL. */
rw_buffer *rw_setup_encode(const rw_setup *setup, rankwire_v1_RingRequest_Step step,
                           const rw_error *failure);

/* Takes a step, and waits for the root's answer. The caller owns `*ids`. `ids` may be NULL. */
RW_MUST_USE rw_status rw_setup_step(rw_setup *setup, rankwire_v1_RingRequest_Step step,
                                    rw_buffer **ids, rw_error *error);

/* A failure here as the other members are told it, with this worker's rank. */
rw_error rw_setup_attribute(const rw_setup *setup, const rw_error *failure);

/* Tells the root that the set-up has failed here. Returns the caller's call for the outcome, or
 * NULL if none could be made. */
rw_future *rw_setup_report(const rw_setup *setup, const rw_error *failure);
