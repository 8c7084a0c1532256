/* One member's part in one set-up of a ring. */
#pragma once

#include <rankwire/ring.h>

#include "agent/ring_root.h"
#include "common/base/map.h"
#include "common/base/mutex.h"

/* What an agent keeps for all of its rings. */
typedef struct rw_rings {
  rw_ring_root *root;
  _Atomic uint64_t departures; /* how many workers have become LOST or COMPLETED */
  rw_mutex lock;
  uint64_t generation;
  rw_map counts; /* by encoded Ring: how many set-ups this worker has begun in `generation` */
} rw_rings;

typedef struct rw_setup {
  rw_agent *agent;
  rw_runtime *runtime;
  rw_rings *rings;
  upb_Arena *arena; /* holds all below */
  rankwire_v1_Ring *ring;
  upb_StringView key; /* `ring`, encoded */
  rw_worker_info *members;
  int32_t size;
  int32_t me;
  int32_t root; /* these two are places in the ring */
  uint64_t sequence;
  uint32_t count; /* of GENERATED_IDS */
  rw_time span;
  rw_time deadline;
  /* Runs now and then during a wait. May be NULL. */
  void (*on_wait)(struct rw_setup *setup);
  uint64_t departures; /* that of `rings`, when the members were last found alive */
  bool concluded;      /* the root has a result, so the next set-up has a new sequence */
} rw_setup;

/* Checks the ring. If this succeeds, free the set-up with rw_setup_free. */
RW_MUST_USE rw_status rw_setup_begin(rw_setup *setup, rw_agent *agent, rw_ring ring,
                                     rankwire_v1_Ring_Purpose purpose, double timeout,
                                     rw_error *error);

/* Returns `status`, and adds to a failure what was being done. A set-up that was not concluded does
 * not count. */
rw_status rw_setup_end(rw_setup *setup, rw_status status, rw_error *error);
void rw_setup_free(rw_setup *setup);

/* Fails if a member that the set-up needs is gone. */
RW_MUST_USE rw_status rw_setup_check_members(rw_setup *setup, rw_error *error);

RW_MUST_USE rw_status rw_ring_check_id_count(size_t count, rw_error *error);
/* On the root: reads the set-up's `result`, and releases it. */
RW_MUST_USE rw_status rw_setup_conclude(rw_setup *setup, rw_buffer *result, rw_buffer **ids,
                                        rw_error *error);

rankwire_v1_RingRequest *rw_setup_request(const rw_setup *setup, rankwire_v1_RingRequest_Step step,
                                          upb_Arena *arena);
/* The same as a payload, which the caller owns. `failure` may be NULL. */
rw_buffer *rw_setup_encode(const rw_setup *setup, rankwire_v1_RingRequest_Step step,
                           const rw_error *failure);

/* Takes a step, and waits for the root's answer. The caller owns `*ids`. `ids` may be NULL. */
RW_MUST_USE rw_status rw_setup_step(rw_setup *setup, rankwire_v1_RingRequest_Step step,
                                    rw_buffer **ids, rw_error *error);

/* The failure with this worker's rank added, for the other members. */
rw_error rw_setup_attribute(const rw_setup *setup, const rw_error *failure);

/* Tells the root that the set-up has failed here. Returns the call, whose reply is the result; or
 * NULL if none could be made. */
rw_future *rw_setup_report(const rw_setup *setup, const rw_error *failure);
