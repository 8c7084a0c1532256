/* Fetchers of one version on simulated time. The coordinator's relay tree and each fetcher's
 * schedule are the real ones. The links are modelled: each host has a rate in each direction, which
 * the transfers through it share. */
#pragma once

#include "agent/snapshots/schedule.h"
#include "coordinator/core/relay_tree.h"

typedef struct sim_link {
  double rate; /* bytes a second */
  /* In this step. */
  unsigned users;
  double given;
} sim_link;

typedef struct sim_host {
  sim_link up, down;
  double sent, received;
} sim_host;

/* The reads of one worker from its source, or of its probe. They are answered in order. */
typedef struct sim_flow {
  size_t slot; /* of the oldest; SIZE_MAX if there is none */
  uint64_t serial;
  struct sim_worker *source;
  rw_time connected_at;
  double bytes; /* that have come of the oldest */
  double rate;  /* in this step; 0 while it waits */
  double more;  /* what the last round of sharing has added to that */
} sim_flow;

typedef enum sim_phase { NOT_BEGUN, MANIFEST, DATA, WHOLE, FAILED, LOST } sim_phase;

/* The first is the publisher. The test sets the first group of fields. */
typedef struct sim_worker {
  sim_host *host;
  rw_time begins_at;
  rw_time killed_at; /* these two are 0 for never */
  rw_time frozen_at;
  rw_time freeze; /* for how long; the coordinator finds it lost after five seconds */

  sim_phase phase;
  rw_time ended_at;
  rw_relay relay;
  rw_schedule schedule;
  rw_piece *pieces;
  sim_flow flows[2];
  rw_time wake_at;
  bool asked;
  size_t asked_for; /* the source that it named, or SIZE_MAX */
} sim_worker;

typedef struct simulation {
  uint64_t seed; /* for messages */
  size_t piece_count;
  sim_host *hosts;
  sim_worker *workers;
  size_t worker_count;
  rw_relay_tree tree;
  rw_time now;
  unsigned questions; /* to the coordinator, after each fetcher's first */
} simulation;

/* Each host has `per_host` workers, and links of this rate. Free it with sim_destroy. */
simulation *sim_create(size_t fetchers, size_t per_host, size_t pieces, double rate);
void sim_destroy(simulation *sim);

/* Runs until every fetch has ended, and fails the test if one does not. */
void sim_run(simulation *sim);
