#include "common/base/error.h"
#include "common/base/message.h"
#include "common/membership/wire.h"
#include "coordinator/client/state.h"

void rw_request_init(rw_request *pending) {
  *pending = (rw_request){.arena = rw_arena_create()};
  pending->envelope = rankwire_v1_FromWorker_new(pending->arena);
  pending->request = rankwire_v1_FromWorker_mutable_request(pending->envelope, pending->arena);
  pthread_cond_init(&pending->answered, NULL);
}

void rw_request_free(rw_request *pending) {
  rw_control *control = pending->control;
  if (control == NULL) {
    upb_Arena_Free(pending->arena);
    return;
  }
  rw_lock(&control->lock);
  if (pending->response == NULL) {
    TAILQ_REMOVE(&control->requests, pending, requests);
  }
  rw_unlock(&control->lock);
  if (pending->response_arena != NULL) {
    upb_Arena_Free(pending->response_arena);
  }
}

/* Answers it here, as the coordinator would refuse it. */
static void fail_unsent(rw_request *pending) {
  rw_error error;
  rw_fail(&error, RW_RESOURCE_EXHAUSTED, "this process has no memory to encode the request");
  rankwire_v1_Response *response = rankwire_v1_Response_new(pending->arena);
  rw_error_to_wire(&error, rankwire_v1_Response_mutable_failure(response, pending->arena),
                   pending->arena);
  pending->response = response;
  pending->response_arena = pending->arena;
}

void rw_request_post(rw_request *pending, rw_control *control) {
  /* A large request takes long to encode, and the heartbeat needs the lock. */
  pending->id = ++control->last_id;
  rankwire_v1_Request_set_id(pending->request, pending->id);
  rw_buffer *message =
      rw_message_try_encode(pending->envelope, &rankwire__v1__FromWorker_msg_init, pending->arena);
  pending->control = control;
  if (message == NULL) {
    fail_unsent(pending);
    return;
  }
  pending->bulk |= rw_buffer_size(message) > RW_MAX_MAIN_MESSAGE;
  pending->message = message;
  rw_lock(&control->lock);
  TAILQ_INSERT_TAIL(&control->requests, pending, requests);
  if (control->fate.code == RW_OK) {
    rw_control_session_send(pending->bulk ? rw_control_bulk(control) : &control->main, message);
  }
  rw_unlock(&control->lock);
  rw_buffer_unref(message);
}

bool rw_request_wait(rw_request *pending, rw_time deadline) {
  rw_control *control = pending->control;
  rw_lock(&control->lock);
  if (pending->response == NULL && control->fate.code == RW_OK) {
    rw_pool_poll_for(control->runtime->pool, RW_SOURCE_GRPC, &pending->has_response, &control->lock,
                     deadline);
  }
  bool over = pending->response != NULL || control->fate.code != RW_OK;
  for (bool in_time = true; !over && in_time;) {
    pending->slept_on = true;
    in_time = rw_pool_wait(control->runtime->pool, &pending->answered, &control->lock, deadline);
    over = pending->response != NULL || control->fate.code != RW_OK;
  }
  rw_unlock(&control->lock);
  return over;
}

static rw_control_session *control_session_of(const rw_request *pending) {
  return pending->bulk ? &pending->control->bulk : &pending->control->main;
}

/* The outcome of a question as it stands. */
static rw_status conclude(const rw_request *pending, rw_error *error) {
  rw_control *control = pending->control;
  const rw_control_session *control_session = control_session_of(pending);
  rw_lock(&control->lock);
  rw_status status = RW_OK;
  if (pending->response == NULL && control->fate.code != RW_OK) {
    status = rw_fail_with(error, &control->fate);
  } else if (pending->response == NULL &&
             rw_endpoint_list_size(control->main.self.endpoint_list) > 1 &&
             !control->main.welcomed) {
    status = rw_fail(error, RW_DEADLINE_EXCEEDED, "none of the coordinators leads (%s)%s",
                     control->main.last_failure,
                     control_session->joined ? "; the request may still take effect" : "");
  } else if (pending->response == NULL && control_session->joined && control_session->turned_away) {
    status = rw_fail(error, RW_DEADLINE_EXCEEDED,
                     "the coordinator at %s turns us away (%s); the request may still take effect",
                     rw_address_format(&control_session->self.coordinator).text,
                     control_session->last_failure);
  } else if (pending->response == NULL) {
    status = rw_fail(error, RW_DEADLINE_EXCEEDED, "the coordinator at %s %s (%s)",
                     rw_address_format(&control_session->self.coordinator).text,
                     control_session->turned_away ? "turns us away" : "does not answer",
                     control_session->joined ? "the request may still take effect"
                                             : control_session->last_failure);
  } else if (rankwire_v1_Response_has_failure(pending->response)) {
    status = rw_error_from_wire(rankwire_v1_Response_failure(pending->response), error);
  }
  rw_unlock(&control->lock);
  return status;
}

/* Takes the question back if it cannot have left yet, or it would take effect once we connect. A
 * bulk stream that is only opening is waited for, so that the coordinator says what was missing. */
static bool retract(rw_request *pending) {
  rw_control *control = pending->control;
  rw_lock(&control->lock);
  rw_control_session *control_session = control_session_of(pending);
  bool unsent = control->fate.code == RW_OK && !control_session->joined &&
                (!control->main.welcomed || control_session->turned_away);
  if (unsent && pending->response == NULL) {
    rw_session_retract(&control_session->session, pending->message);
    pending->message = NULL;
  }
  rw_unlock(&control->lock);
  return unsent;
}

rw_status rw_request_settle(rw_request *pending, rw_time deadline, rw_error *error) {
  if (!rw_request_wait(pending, deadline) && !retract(pending)) {
    rw_control *control = pending->control;
    rw_request withdrawal;
    rw_request_init(&withdrawal);
    withdrawal.bulk = pending->bulk; /* so that it cannot overtake the question */
    rankwire_v1_Request_set_withdraw(withdrawal.request, pending->id);
    rw_request_post(&withdrawal, control);
    rw_request_free(&withdrawal);
    /* Only the coordinator knows whether it came in time, and an item that it has popped must not
     * be dropped. If it stays silent, the heartbeat timeout ends this wait. */
    rw_time patience =
        RW_MAX(2 * control->runtime->patience, control->runtime->settings.connect_timeout);
    rw_request_wait(pending, rw_after(patience));
  }
  return conclude(pending, error);
}

bool rw_request_explain(const rw_request *pending, rw_error *answer) {
  if (!rw_control_has_joined(pending->control)) {
    return conclude(pending, answer) == RW_DEADLINE_EXCEEDED;
  }
  rw_request inquiry;
  rw_request_init(&inquiry);
  rankwire_v1_Request_set_describe_wait(inquiry.request, pending->id);
  rw_request_post(&inquiry, pending->control);
  rw_request_wait(&inquiry, rw_after(RW_SECOND));
  bool waiting = conclude(&inquiry, answer) == RW_DEADLINE_EXCEEDED;
  rw_request_free(&inquiry);
  return waiting;
}
