/* Sends a request, waits for its response, and withdraws it at its deadline. */
#include "common/membership/proto_conversions.h"
#include "coordinator/client/request_wait.h"
#include "coordinator/client/state.h"

void rw_request_init(rw_request *pending) {
  *pending = (rw_request){.arena = rw_arena_create()};
  rw_cond_init(&pending->answered);
  pending->envelope = rankwire_v1_FromWorker_new(pending->arena);
  pending->request = rankwire_v1_FromWorker_mutable_request(pending->envelope, pending->arena);
}

void rw_request_free(rw_request *pending) {
  rw_control *control = pending->control;
  if (control != NULL) {
    rw_wait_end(control->runtime->activity, &pending->wait);
    rw_lock(&control->lock);
    if (pending->response == NULL) {
      TAILQ_REMOVE(&control->requests, pending, requests);
    }
    rw_unlock(&control->lock);
  }
  if (pending->arena != NULL) {
    upb_Arena_Free(pending->arena);
  }
}

void rw_request_send(rw_request *pending, rw_control *control) {
  RW_ASSERT(pending->control == NULL);
  pending->control = control;
  pending->id = ++control->last_id;
  rankwire_v1_Request_set_id(pending->request, pending->id);
  rw_request_name_wait(pending);
  /* Outside the lock, which heartbeats need: a large request takes long to encode. */
  rw_buffer *message =
      rw_message_try_encode(pending->envelope, &rankwire__v1__FromWorker_msg_init, pending->arena);
  if (message == NULL) {
    upb_Arena_Free(pending->arena);
  }
  pending->arena = NULL;
  pending->bulk |= rw_buffer_size(message) > RW_MAX_MAIN_MESSAGE;
  pending->message = message;
  rw_lock(&control->lock);
  TAILQ_INSERT_TAIL(&control->requests, pending, requests);
  if (message == NULL) {
    rw_control_refuse(pending,
                      &(rw_error){.code = RW_RESOURCE_EXHAUSTED,
                                  .message = "this process has no memory to encode the request"});
  } else if (control->failure.code == RW_OK) {
    rw_protocol_send(pending->bulk ? rw_control_bulk(control) : &control->main.protocol, message);
  }
  rw_unlock(&control->lock);
  rw_buffer_unref(message);
}

static bool is_over(const rw_request *pending) {
  RW_ASSERT_HELD(&pending->control->lock);
  return pending->response != NULL || pending->control->failure.code != RW_OK;
}

bool rw_request_wait(rw_request *pending, rw_time deadline) {
  rw_control *control = pending->control;
  if (pending->wait.operation != NULL && !pending->has_response) {
    rw_wait_begin(control->runtime->activity, &pending->wait);
  }
  rw_lock(&control->lock);
  if (!is_over(pending)) {
    rw_pool_poll_for(control->runtime->pool, RW_SOURCE_GRPC, &pending->has_response, &control->lock,
                     deadline);
  }
  for (bool in_time = true; in_time && !is_over(pending);) {
    pending->slept_on = true;
    in_time = rw_pool_wait(control->runtime->pool, &pending->answered, &control->lock, deadline);
  }
  bool over = is_over(pending);
  rw_unlock(&control->lock);
  return over;
}

void rw_request_await_answer(rw_request *pending, rw_time at_least) {
  rw_control *control = pending->control;
  rw_time after_outage = rw_after(rw_runtime_delivery_timeout(control->runtime));
  if (!rw_request_wait(pending, rw_after(RW_MAX(2 * control->runtime->job_timeout, at_least)))) {
    rw_lock(&control->lock);
    bool had_outage = control->main.protocol.host.had_outage;
    rw_unlock(&control->lock);
    rw_request_wait(pending, had_outage ? after_outage : 0);
  }
}

static rw_protocol *protocol_of(const rw_request *pending) {
  return pending->bulk ? &pending->control->bulk.protocol : &pending->control->main.protocol;
}

static rw_status fail_unanswered(const rw_protocol *on, const rw_protocol *first, rw_error *error) {
  const char *caution = on->joined ? "; the request may still take effect" : "";
  rw_address_text where = rw_address_format(&on->hello.coordinator);
  if (first->endpoints > 1 && first->state != RW_PROTOCOL_READY) {
    return rw_fail(error, RW_DEADLINE_EXCEEDED, "none of the coordinators leads (%s)%s",
                   first->last_failure, caution);
  }
  if (on->failure_is_refusal) {
    return rw_fail(error, RW_DEADLINE_EXCEEDED, "the coordinator at %s turns us away (%s)%s",
                   where.text, on->last_failure, caution);
  }
  return rw_fail(error, RW_DEADLINE_EXCEEDED, "the coordinator at %s does not answer (%s)",
                 where.text, on->joined ? "the request may still take effect" : on->last_failure);
}

/* The outcome of the request as it stands. */
static rw_status get_outcome(const rw_request *pending, rw_error *error) {
  rw_control *control = pending->control;
  rw_lock(&control->lock);
  rw_status status = RW_OK;
  if (!is_over(pending)) {
    status = fail_unanswered(protocol_of(pending), &control->main.protocol, error);
  } else if (pending->response == NULL) {
    status = rw_fail_with(error, &control->failure);
  } else if (rankwire_v1_Response_has_failure(pending->response)) {
    status = rw_error_from_wire(rankwire_v1_Response_failure(pending->response), error);
  }
  rw_unlock(&control->lock);
  return status;
}

/* Drops a request that has never been sent, which would otherwise run after we connect. A
 * bulk stream that is only opening is waited for, so that the coordinator says what was missing. */
static bool retract(rw_request *pending) {
  rw_control *control = pending->control;
  rw_protocol *on = protocol_of(pending);
  rw_lock(&control->lock);
  bool unsent = control->failure.code == RW_OK && !on->joined &&
                (control->main.protocol.state != RW_PROTOCOL_READY || on->failure_is_refusal);
  if (unsent && pending->response == NULL) {
    rw_session_retract(&on->session, pending->message);
    pending->message = NULL;
  }
  rw_unlock(&control->lock);
  return unsent;
}

/* The timeout starts again if a worker was stopped in a debugger meanwhile. */
static bool wait_until(rw_request *pending, rw_time deadline) {
  pending->wait.deadline = deadline;
  bool over = rw_request_wait(pending, deadline);
  rw_time span = deadline - pending->wait.since;
  while (!over && !rw_interrupted() && pending->wait.began != 0 &&
         rw_activity_was_paused(pending->control->runtime->activity, span)) {
    over = rw_request_wait(pending, rw_after(span));
  }
  return over;
}

rw_status rw_request_finish(rw_request *pending, rw_time deadline, rw_error *error) {
  if (!wait_until(pending, deadline) && !retract(pending)) {
    rw_request withdrawal;
    rw_request_init(&withdrawal);
    withdrawal.bulk = pending->bulk; /* so that it cannot overtake the request */
    rankwire_v1_Request_set_withdraw(withdrawal.request, pending->id);
    rw_request_send(&withdrawal, pending->control);
    rw_request_free(&withdrawal);
    /* Only the coordinator knows whether it came in time, and an item that it has popped must not
     * be dropped. */
    rw_request_await_answer(pending, pending->control->runtime->settings.connect_timeout);
  }
  return get_outcome(pending, error);
}

bool rw_request_explain(const rw_request *pending, rw_error *answer) {
  if (!rw_control_has_joined(pending->control)) {
    return get_outcome(pending, answer) == RW_DEADLINE_EXCEEDED;
  }
  rw_request describe;
  rw_request_init(&describe);
  rankwire_v1_Request_set_describe_wait(describe.request, pending->id);
  rw_request_send(&describe, pending->control);
  rw_request_wait(&describe, rw_after(RW_SECOND));
  bool waiting = get_outcome(&describe, answer) == RW_DEADLINE_EXCEEDED;
  rw_request_free(&describe);
  return waiting;
}
