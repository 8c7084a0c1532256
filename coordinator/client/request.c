#include "common/base/error.h"
#include "common/base/message.h"
#include "common/membership/wire.h"
#include "coordinator/client/state.h"

void rw_question_init(rw_question *question) {
  *question = (rw_question){.arena = rw_arena_create()};
  question->envelope = rankwire_v1_FromWorker_new(question->arena);
  question->request = rankwire_v1_FromWorker_mutable_request(question->envelope, question->arena);
  pthread_cond_init(&question->answered, NULL);
}

void rw_question_free(rw_question *question) {
  rw_control *control = question->control;
  if (control == NULL) {
    upb_Arena_Free(question->arena);
    return;
  }
  pthread_mutex_lock(&control->lock);
  if (question->response == NULL) {
    TAILQ_REMOVE(&control->questions, question, questions);
  }
  pthread_mutex_unlock(&control->lock);
  if (question->response_arena != NULL) {
    upb_Arena_Free(question->response_arena);
  }
}

/* Answers it here, as the coordinator would refuse it. */
static void fail_unsent(rw_question *question) {
  rw_error error;
  rw_fail(&error, RW_RESOURCE_EXHAUSTED, "this process has no memory to encode the request");
  rankwire_v1_Response *response = rankwire_v1_Response_new(question->arena);
  rw_error_to_wire(&error, rankwire_v1_Response_mutable_failure(response, question->arena),
                   question->arena);
  question->response = response;
  question->response_arena = question->arena;
}

void rw_question_post(rw_question *question, rw_control *control) {
  /* A large request takes long to encode, and the heartbeat needs the lock. */
  question->id = ++control->last_id;
  rankwire_v1_Request_set_id(question->request, question->id);
  rw_buffer *message = rw_message_try_encode(question->envelope, &rankwire__v1__FromWorker_msg_init,
                                             question->arena);
  question->control = control;
  if (message == NULL) {
    fail_unsent(question);
    return;
  }
  question->bulk |= rw_buffer_size(message) > RW_MAX_MAIN_MESSAGE;
  question->message = message;
  pthread_mutex_lock(&control->lock);
  TAILQ_INSERT_TAIL(&control->questions, question, questions);
  if (control->fate.code == RW_OK) {
    rw_uplink_send(question->bulk ? rw_control_bulk(control) : &control->main, message);
  }
  pthread_mutex_unlock(&control->lock);
  rw_buffer_unref(message);
}

bool rw_question_wait(rw_question *question, rw_time deadline) {
  rw_control *control = question->control;
  pthread_mutex_lock(&control->lock);
  if (question->response == NULL && control->fate.code == RW_OK) {
    rw_pool_poll_for(control->node->pool, RW_SOURCE_GRPC, &question->has_response, &control->lock,
                     deadline);
  }
  bool over = question->response != NULL || control->fate.code != RW_OK;
  for (bool in_time = true; !over && in_time;) {
    question->slept_on = true;
    in_time = rw_pool_wait(control->node->pool, &question->answered, &control->lock, deadline);
    over = question->response != NULL || control->fate.code != RW_OK;
  }
  pthread_mutex_unlock(&control->lock);
  return over;
}

static rw_uplink *uplink_of(const rw_question *question) {
  return question->bulk ? &question->control->bulk : &question->control->main;
}

/* The outcome of a question as it stands. */
static rw_status conclude(const rw_question *question, rw_error *error) {
  rw_control *control = question->control;
  const rw_uplink *uplink = uplink_of(question);
  pthread_mutex_lock(&control->lock);
  rw_status status = RW_OK;
  if (question->response == NULL && control->fate.code != RW_OK) {
    status = rw_fail_with(error, &control->fate);
  } else if (question->response == NULL && rw_lineup_size(control->main.self.lineup) > 1 &&
             !control->main.welcomed) {
    status = rw_fail(error, RW_DEADLINE_EXCEEDED, "none of the coordinators leads (%s)%s",
                     control->main.last_failure,
                     uplink->joined ? "; the request may still take effect" : "");
  } else if (question->response == NULL && uplink->joined && uplink->turned_away) {
    status = rw_fail(error, RW_DEADLINE_EXCEEDED,
                     "the coordinator at %s turns us away (%s); the request may still take effect",
                     rw_address_format(&uplink->self.coordinator).text, uplink->last_failure);
  } else if (question->response == NULL) {
    status = rw_fail(error, RW_DEADLINE_EXCEEDED, "the coordinator at %s %s (%s)",
                     rw_address_format(&uplink->self.coordinator).text,
                     uplink->turned_away ? "turns us away" : "does not answer",
                     uplink->joined ? "the request may still take effect" : uplink->last_failure);
  } else if (rankwire_v1_Response_has_failure(question->response)) {
    status = rw_error_from_wire(rankwire_v1_Response_failure(question->response), error);
  }
  pthread_mutex_unlock(&control->lock);
  return status;
}

/* Takes the question back if it cannot have left yet, or it would take effect once we connect. A
 * bulk stream that is only opening is waited for, so that the coordinator says what was missing. */
static bool retract(rw_question *question) {
  rw_control *control = question->control;
  pthread_mutex_lock(&control->lock);
  rw_uplink *uplink = uplink_of(question);
  bool unsent = control->fate.code == RW_OK && !uplink->joined &&
                (!control->main.welcomed || uplink->turned_away);
  if (unsent && question->response == NULL) {
    rw_session_retract(&uplink->session, question->message);
    question->message = NULL;
  }
  pthread_mutex_unlock(&control->lock);
  return unsent;
}

rw_status rw_question_settle(rw_question *question, rw_time deadline, rw_error *error) {
  if (!rw_question_wait(question, deadline) && !retract(question)) {
    rw_control *control = question->control;
    rw_question withdrawal;
    rw_question_init(&withdrawal);
    withdrawal.bulk = question->bulk; /* so that it cannot overtake the question */
    rankwire_v1_Request_set_withdraw(withdrawal.request, question->id);
    rw_question_post(&withdrawal, control);
    rw_question_free(&withdrawal);
    /* Only the coordinator knows whether it came in time, and an item that it has popped must not
     * be dropped. If it stays silent, the heartbeat timeout ends this wait. */
    rw_time patience = RW_MAX(2 * control->node->patience, control->node->settings.connect_timeout);
    rw_question_wait(question, rw_after(patience));
  }
  return conclude(question, error);
}

bool rw_question_explain(const rw_question *question, rw_error *answer) {
  if (!rw_control_has_joined(question->control)) {
    return conclude(question, answer) == RW_DEADLINE_EXCEEDED;
  }
  rw_question inquiry;
  rw_question_init(&inquiry);
  rankwire_v1_Request_set_inquire(inquiry.request, question->id);
  rw_question_post(&inquiry, question->control);
  rw_question_wait(&inquiry, rw_after(RW_SECOND));
  bool waiting = conclude(&inquiry, answer) == RW_DEADLINE_EXCEEDED;
  rw_question_free(&inquiry);
  return waiting;
}
