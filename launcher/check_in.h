/* One exchange between a launcher and a standalone coordinator: a NodeReport out, and a NodeStatus
 * back. It has a thread of its own, since the main one must not wait for the network. */
#pragma once

#include <pthread.h>

#include "launcher/node_role.h"
#include "proto/coordinator.upb.h"

/* Start from the first two fields, which are borrowed. For the main thread. */
typedef struct rw_check_in {
  const rw_launcher *launcher;
  const char *launch;
  upb_Arena *arena; /* NULL unless an exchange is under way */
  rankwire_v1_NodeReport *report;
  pthread_t thread;
  bool has_thread;
  const rankwire_v1_NodeStatus *answer;
  rw_error failure;
} rw_check_in;

/* Begins an exchange, and returns its report for the caller to fill. */
rankwire_v1_NodeReport *rw_check_in_begin(rw_check_in *check_in);

/* Sends the report. A BEAT in the mailbox then says that rw_check_in_await will not block. */
void rw_check_in_send(rw_check_in *check_in);

/* The answer, which lasts until rw_check_in_end; or NULL, and `failure` says why. */
const rankwire_v1_NodeStatus *rw_check_in_await(rw_check_in *check_in);

/* Waits for the exchange that is under way, if any, and frees it. */
void rw_check_in_end(rw_check_in *check_in);
