#include "agent/control.h"

#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/message.h"
#include "common/base/text.h"
#include "common/membership/wire.h"

/* How long the coordinator gets to say what a question was waiting for. */
static const rw_time explanation_wait = RW_SECOND;

struct rw_control {
  rw_node *node;
  pthread_mutex_t lock;
  pthread_cond_t attempt_ended;
  rw_uplink uplink;
  bool started;
  bool attempted;
  rw_error fate; /* unless its code is RW_OK, why questions fail */
  uint64_t last_id;
  LIST_HEAD(, rw_question) questions; /* posted, and not answered */
};

static rw_control *of_uplink(rw_uplink *uplink) { return RW_CONTAINER(uplink, rw_control, uplink); }

static void set_supervised(rw_control *control, bool supervised) {
  rw_worker_self self = rw_worker_table_self(control->node->workers);
  self.instance = control->uplink.self.instance;
  self.supervised = supervised;
  rw_worker_table_set_self(control->node->workers, &self);
}

static void on_attempted(rw_uplink *uplink) {
  rw_control *control = of_uplink(uplink);
  set_supervised(control, uplink->joined);
  control->attempted = true;
  pthread_cond_broadcast(&control->attempt_ended);
}

static void seal_fate(rw_control *control, const rw_error *fate) {
  control->fate = *fate;
  set_supervised(control, false);
  pthread_cond_broadcast(&control->attempt_ended);
  rw_question *question = NULL;
  LIST_FOREACH (question, &control->questions, questions) {
    pthread_cond_signal(&question->answered);
  }
}

/* The coordinator lived in rank 0, so that is what went away. */
static void mourn_rank_zero(rw_control *control, const char *cause, rw_error *fate) {
  rw_worker_table *workers = control->node->workers;
  rw_worker_row row = {0};
  bool known = rw_worker_table_find(workers, NULL, 0, &row, NULL) == RW_OK;
  if (!rw_worker_is_gone(row.info.state)) {
    row.info.state = RW_LOST;
    rw_text_copy(row.cause, sizeof row.cause, cause);
    rw_worker_table_update(workers, &row);
  }
  if (!known || rw_worker_table_check_losses(workers, fate) == RW_OK) {
    rw_worker_fail_gone(&row, fate);
  }
  rw_error_append(fate, "; the coordinator ran in rank 0, and is gone");
}

static void on_ended(rw_uplink *uplink, const rw_error *refusal, const char *cause) {
  rw_error fate;
  if (refusal != NULL) {
    fate = *refusal;
  } else if (uplink->in_rank_zero && uplink->self.worker.info.rank != 0) {
    mourn_rank_zero(of_uplink(uplink), cause, &fate);
  } else {
    rw_fail(&fate, RW_UNAVAILABLE, "the coordinator at %s is gone: %s",
            rw_address_format(&uplink->self.coordinator).text, cause);
  }
  seal_fate(of_uplink(uplink), &fate);
}

static rw_status take_table(rw_control *control, const rankwire_v1_Table *message,
                            rw_error *error) {
  size_t count = 0;
  const rankwire_v1_Worker *const *workers = rankwire_v1_Table_workers(message, &count);
  rw_worker_table *next = rw_worker_table_create();
  rw_status status = RW_OK;
  for (size_t i = 0; i < count && status == RW_OK; i++) {
    rw_worker_row row;
    status = rw_worker_from_wire(workers[i], &row, error);
    status = status == RW_OK ? rw_worker_table_insert(next, &row, error) : status;
  }
  if (status == RW_OK) {
    rw_worker_table_swap(control->node->workers, next);
  }
  rw_worker_table_destroy(next);
  return status;
}

static rw_status take_change(rw_control *control, const rankwire_v1_Worker *worker,
                             rw_error *error) {
  rw_worker_row row;
  RW_TRY(rw_worker_from_wire(worker, &row, error));
  rw_worker_table_update(control->node->workers, &row);
  return RW_OK;
}

static void take_response(rw_control *control, const rankwire_v1_Response *response,
                          upb_Arena **arena) {
  rw_question *question = NULL;
  LIST_FOREACH (question, &control->questions, questions) {
    if (question->id == rankwire_v1_Response_id(response)) {
      LIST_REMOVE(question, questions);
      question->response = response;
      question->response_arena = *arena;
      *arena = NULL;
      pthread_cond_signal(&question->answered);
      return;
    }
  }
}

static void on_received(rw_uplink *uplink, const rankwire_v1_ToWorker *message, upb_Arena **arena) {
  rw_control *control = of_uplink(uplink);
  rw_status status = RW_OK;
  rw_error error;
  if (rankwire_v1_ToWorker_has_response(message)) {
    take_response(control, rankwire_v1_ToWorker_response(message), arena);
  } else if (rankwire_v1_ToWorker_has_table(message)) {
    status = take_table(control, rankwire_v1_ToWorker_table(message), &error);
  } else if (rankwire_v1_ToWorker_has_change(message)) {
    status = take_change(control, rankwire_v1_ToWorker_change(message), &error);
  }
  if (status != RW_OK) {
    rw_error_prefix(&error, "the coordinator sent a bad worker table");
    rw_uplink_end(uplink);
    seal_fate(control, &error);
  }
}

rw_control *rw_control_create(rw_node *node) {
  rw_control *control = RW_NEW(rw_control);
  control->node = node;
  pthread_mutex_init(&control->lock, NULL);
  pthread_cond_init(&control->attempt_ended, NULL);
  rw_fail(&control->fate, RW_FAILED_PRECONDITION, "the agent has not started");
  return control;
}

void rw_control_start(rw_control *control, const rw_introduction *self) {
  static const rw_uplink_events events = {on_attempted, on_received, on_ended};
  pthread_mutex_lock(&control->lock);
  control->started = true;
  control->fate.code = RW_OK;
  rw_uplink_start(&control->uplink, control->node, self, &events, &control->lock);
  pthread_mutex_unlock(&control->lock);
}

void rw_control_stop(rw_control *control) {
  rw_error fate;
  rw_fail(&fate, RW_FAILED_PRECONDITION, "the agent has shut down");
  pthread_mutex_lock(&control->lock);
  bool started = control->started;
  control->started = false;
  if (started) {
    rw_uplink_end(&control->uplink);
  }
  seal_fate(control, &fate);
  pthread_mutex_unlock(&control->lock);
  if (started) {
    rw_uplink_finish(&control->uplink);
  }
}

void rw_control_destroy(rw_control *control) { free(control); }

static rw_status check_and_unlock(rw_control *control, rw_error *error) {
  rw_status status = control->fate.code == RW_OK ? RW_OK : rw_fail_with(error, &control->fate);
  pthread_mutex_unlock(&control->lock);
  return status;
}

rw_status rw_control_check(rw_control *control, rw_error *error) {
  pthread_mutex_lock(&control->lock);
  return check_and_unlock(control, error);
}

rw_status rw_control_await_attempt(rw_control *control, rw_time deadline, rw_error *error) {
  pthread_mutex_lock(&control->lock);
  while (!control->attempted && control->fate.code == RW_OK &&
         rw_pool_wait(control->node->pool, &control->attempt_ended, &control->lock, deadline)) {
  }
  return check_and_unlock(control, error);
}

bool rw_control_has_joined(rw_control *control) {
  pthread_mutex_lock(&control->lock);
  bool joined = control->uplink.joined;
  pthread_mutex_unlock(&control->lock);
  return joined;
}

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
    LIST_REMOVE(question, questions);
  }
  pthread_mutex_unlock(&control->lock);
  if (question->response_arena != NULL) {
    upb_Arena_Free(question->response_arena);
  }
}

void rw_question_post(rw_question *question, rw_control *control) {
  pthread_mutex_lock(&control->lock);
  question->control = control;
  question->id = ++control->last_id;
  LIST_INSERT_HEAD(&control->questions, question, questions);
  rankwire_v1_Request_set_id(question->request, question->id);
  rw_buffer *message =
      rw_message_encode(question->envelope, &rankwire__v1__FromWorker_msg_init, question->arena);
  if (control->fate.code == RW_OK) {
    rw_uplink_send(&control->uplink, message);
  }
  pthread_mutex_unlock(&control->lock);
  rw_buffer_unref(message);
}

bool rw_question_wait(rw_question *question, rw_time deadline) {
  rw_control *control = question->control;
  pthread_mutex_lock(&control->lock);
  bool over = question->response != NULL || control->fate.code != RW_OK;
  for (bool in_time = true; !over && in_time;) {
    in_time = rw_pool_wait(control->node->pool, &question->answered, &control->lock, deadline);
    over = question->response != NULL || control->fate.code != RW_OK;
  }
  pthread_mutex_unlock(&control->lock);
  return over;
}

/* The outcome of a question as it stands. */
static rw_status conclude(const rw_question *question, rw_error *error) {
  rw_control *control = question->control;
  const rw_uplink *uplink = &control->uplink;
  pthread_mutex_lock(&control->lock);
  rw_status status = RW_OK;
  if (question->response == NULL && control->fate.code != RW_OK) {
    status = rw_fail_with(error, &control->fate);
  } else if (question->response == NULL) {
    status = rw_fail(error, RW_DEADLINE_EXCEEDED, "the coordinator at %s does not answer (%s)",
                     rw_address_format(&uplink->self.coordinator).text,
                     uplink->welcomed ? "it is silent" : uplink->last_failure);
  } else if (rankwire_v1_Response_has_failure(question->response)) {
    status = rw_error_from_wire(rankwire_v1_Response_failure(question->response), error);
  }
  pthread_mutex_unlock(&control->lock);
  return status;
}

static rw_time explanation_deadline(rw_control *control) {
  return rw_after(rw_control_has_joined(control) ? explanation_wait : 0);
}

rw_status rw_question_settle(rw_question *question, rw_time deadline, rw_error *error) {
  if (!rw_question_wait(question, deadline)) {
    rw_question withdrawal;
    rw_question_init(&withdrawal);
    rankwire_v1_Request_set_withdraw(withdrawal.request, question->id);
    rw_question_post(&withdrawal, question->control);
    rw_question_free(&withdrawal);
    rw_question_wait(question, explanation_deadline(question->control));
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
  rw_question_wait(&inquiry, rw_after(explanation_wait));
  bool waiting = conclude(&inquiry, answer) == RW_DEADLINE_EXCEEDED;
  rw_question_free(&inquiry);
  return waiting;
}
