/* Asking the coordinator, and keeping the worker table as it says. Safe from any thread. */
#ifndef RW_AGENT_CONTROL_H
#define RW_AGENT_CONTROL_H

#include "agent/uplink.h"

typedef struct rw_control rw_control;

/* One request, on its asker's stack, from rw_question_init to rw_question_free. */
typedef struct rw_question {
  upb_Arena *arena;             /* holds `request`, until it is posted */
  rankwire_v1_Request *request; /* for the asker to fill */
  const rankwire_v1_Response *response;

  rankwire_v1_FromWorker *envelope;
  uint64_t id;
  upb_Arena *response_arena;
  pthread_cond_t answered;
  LIST_ENTRY(rw_question) questions;
  rw_control *control; /* once it is posted */
} rw_question;

/* Free it with rw_control_destroy, when no question is left. */
rw_control *rw_control_create(rw_node *node);
void rw_control_destroy(rw_control *control);

/* Connects in the background. Until then, and after rw_control_stop, every question fails. */
void rw_control_start(rw_control *control, const rw_introduction *self);
void rw_control_stop(rw_control *control);

/* Waits until the first attempt to connect has ended. Fails if the coordinator refused us. */
RW_MUST_USE rw_status rw_control_await_attempt(rw_control *control, rw_time deadline,
                                               rw_error *error);

/* Fails if the coordinator is gone, or has refused us. */
RW_MUST_USE rw_status rw_control_check(rw_control *control, rw_error *error);

/* Whether the coordinator has ever accepted us. */
bool rw_control_has_joined(rw_control *control);

void rw_question_init(rw_question *question);
void rw_question_free(rw_question *question);

void rw_question_post(rw_question *question, rw_control *control);
/* Returns whether the wait is over, before `deadline`. */
bool rw_question_wait(rw_question *question, rw_time deadline);
/* Waits, and withdraws the question at `deadline`: RW_DEADLINE_EXCEEDED then says what was missing.
 * On success `response` is set. */
RW_MUST_USE rw_status rw_question_settle(rw_question *question, rw_time deadline, rw_error *error);

/* Describes, in `answer`, what a posted question is waiting for. False if nothing. */
bool rw_question_explain(const rw_question *question, rw_error *answer);

#endif
