/* The job's wait-for graph. Workers that wait for the same thing share a *place*, and a place leads
 * to the workers that it lacks. A call leads to its callee's handlers, and all else to main
 * threads.
 */
#pragma once

#include "coordinator/diagnosis/wording.h"

typedef enum rw_place_kind {
  RW_PLACE_COLLECTIVE, /* ours or a framework's */
  RW_PLACE_GATHERING,  /* a shutdown or a regroup */
  RW_PLACE_PEER,       /* a send or a receive */
  RW_PLACE_CALL,
  RW_PLACE_ANYONE, /* any worker that does not wait might end it */
  RW_PLACE_OTHER,
} rw_place_kind;

typedef struct rw_place rw_place;

/* One wait of one worker. */
typedef struct rw_waiting {
  int32_t worker;
  const rw_reported_wait *wait;
  rw_time waited;
  rw_place_kind kind;
  uint64_t key[2];
} rw_waiting;

struct rw_place {
  rw_place_kind kind;
  const rw_waiting *waits;
  size_t wait_count;
  const rw_waiting *longest;
  rw_worker_set waiters;
  rw_worker_set lacking; /* read it with rw_place_lacking */

  /* For the search. */
  unsigned visit;
  bool explained;
  const rw_place *reached_from;
  int32_t reached_by; /* the waiter that `reached_from` lacks */
};

typedef struct rw_graph_worker {
  rw_place *main;    /* where its main thread has waited for a while; or NULL */
  rw_place *handler; /* the same of the handler that has waited longest for other workers */
  bool in_short_wait;
  unsigned visit;
} rw_graph_worker;

typedef struct rw_wait_graph {
  const rw_diagnosis_input *input;
  upb_Arena *arena; /* holds all of it */
  rw_graph_worker *workers;
  rw_place *places; /* the longest wait first */
  size_t place_count;
  struct rw_membership *memberships; /* of the frameworks' groups; NULL until one is needed */
  size_t membership_count;
  int64_t budget; /* of steps, so that no set of reports can keep the coordinator busy */
} rw_wait_graph;

/* It also sets each worker's `wait` and `waited`. Free its arena. */
rw_wait_graph rw_wait_graph_build(const rw_diagnosis_input *input);

rw_worker_set rw_place_lacking(rw_wait_graph *graph, rw_place *place);

/* An empty set with room for `capacity`. */
rw_worker_set rw_worker_set_create(const rw_wait_graph *graph, size_t capacity);
/* Puts it in order, without repeats. */
void rw_worker_set_sort(rw_worker_set *set);

/* How long a worker's wait may last before it is unusual. */
rw_time rw_usual_wait_limit(const rw_diagnosis_input *input, int32_t worker);
/* Whether its main thread, or else its handlers, have done nothing that we can see for `span`, or
 * for its usual limit if that is less. */
bool rw_worker_is_idle(const rw_wait_graph *graph, int32_t worker, bool handlers, rw_time span);
