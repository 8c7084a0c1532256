/* One request to the coordinator, and the wait for its response. */
#pragma once

#include "coordinator/client/control.h"

/* It lives on its caller's stack, from rw_request_init to rw_request_free. */
typedef struct rw_request {
  upb_Arena *arena;             /* holds `request` until it is sent, and later `response` */
  rankwire_v1_Request *request; /* for the caller to fill */
  const rankwire_v1_Response *response;

  rankwire_v1_FromWorker *envelope;
  uint64_t id;
  bool bulk;
  const rw_buffer *message; /* identifies it in the session, which owns it; NULL if retracted */
  pthread_cond_t answered;
  atomic_bool has_response;
  bool slept_on; /* its caller has stopped polling, and needs a signal */
  TAILQ_ENTRY(rw_request) requests;
  rw_control *control; /* once it is sent */
  rw_wait wait;        /* from the first wait for it; none if it has no `operation` */
  char subject[RW_MAX_SUBJECT + 1];
} rw_request;

void rw_request_init(rw_request *pending);
void rw_request_free(rw_request *pending);

void rw_request_send(rw_request *pending, rw_control *control);
/* Returns whether the wait is over, before `deadline`. */
bool rw_request_wait(rw_request *pending, rw_time deadline);
/* Waits for a response that the coordinator gives at once: for two heartbeat timeouts or
 * `at_least`, and if there is an outage, until that has had time to end. */
void rw_request_await_answer(rw_request *pending, rw_time at_least);
/* Waits, and withdraws the request at `deadline`: RW_DEADLINE_EXCEEDED then says what was missing.
 * On success `response` is set. */
RW_MUST_USE rw_status rw_request_finish(rw_request *pending, rw_time deadline, rw_error *error);

/* Describes, in `answer`, what a request that was sent is waiting for. False if nothing. */
bool rw_request_explain(const rw_request *pending, rw_error *answer);
