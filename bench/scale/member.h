/* A worker reduced to its control stream: the real control session, with no server, client or
 * table. */
#pragma once

#include "bench/scale/expected_table.h"
#include "bench/scale/step_stats.h"
#include "coordinator/client/control_session.h"

/* What the members of a process share. It must outlive them. */
typedef struct simulated_workers {
  rw_runtime *runtime;
  rw_endpoints coordinators;
  int32_t world_size;
  uint16_t port;
  expected_table *expected_table;
  step_stats *step_stats;
  atomic_bool quiet; /* their heartbeats carry no report of activity */
} simulated_workers;

typedef struct member member;

member *member_create(const simulated_workers *all, rw_rank rank);
void member_destroy(member *self);

/* Each of these starts a step, whose end the member reports to the step stats. */

/* Gets into the next generation, which must have the first `size` ranks. The first dials. */
void member_form(member *self, int32_t size);
void member_barrier(member *self);
/* Waits to hear that all of `count` ranks from `first` are lost. */
void member_listen(member *self, rw_rank first, int32_t count);
void member_leave(member *self);
