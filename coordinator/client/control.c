#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/membership/rows.h"
#include "common/membership/wire.h"
#include "coordinator/client/state.h"

static rw_control *of_control_session(rw_control_session *control_session) {
  return control_session->self.bulk ? RW_CONTAINER(control_session, rw_control, bulk)
                                    : RW_CONTAINER(control_session, rw_control, main);
}

/* Takes over `arena`. */
static void answer(rw_request *pending, const rankwire_v1_Response *response, upb_Arena *arena) {
  TAILQ_REMOVE(&pending->control->requests, pending, requests);
  pending->response = response;
  pending->response_arena = arena;
  pending->has_response = true;
  if (pending->slept_on) {
    rw_pool_waking_waiter(pending->control->runtime->pool);
    pthread_cond_signal(&pending->answered);
  }
}

static void set_supervised(rw_control *control, bool supervised) {
  rw_worker_self self = rw_worker_table_self(control->runtime->workers);
  self.instance = control->main.self.instance;
  self.supervised = supervised;
  rw_worker_table_set_self(control->runtime->workers, &self);
}

/* Nothing can have left on a bulk stream that has never been let in, so it is safe to take back. */
static void refuse_bulk_requests(rw_control *control) {
  rw_error error;
  rw_fail(&error, RW_RESOURCE_EXHAUSTED,
          "a large request needs a second call to the coordinator: %s", control->bulk.last_failure);
  for (rw_request *each = TAILQ_FIRST(&control->requests); each != NULL;) {
    rw_request *following = TAILQ_NEXT(each, requests);
    if (each->bulk && each->message != NULL) {
      upb_Arena *arena = rw_arena_create();
      rankwire_v1_Response *response = rankwire_v1_Response_new(arena);
      rw_error_to_wire(&error, rankwire_v1_Response_mutable_failure(response, arena), arena);
      rw_session_retract(&control->bulk.session, each->message);
      answer(each, response, arena);
    }
    each = following;
  }
}

static void on_attempted(rw_control_session *control_session) {
  rw_control *control = of_control_session(control_session);
  if (control_session->self.bulk) {
    if (control_session->over_quota && !control_session->joined) {
      refuse_bulk_requests(control);
    }
    return;
  }
  set_supervised(control, control_session->joined);
  control->attempted = true;
  pthread_cond_broadcast(&control->attempt_ended);
  /* Whatever cut this stream has probably cut the other, which has no heartbeat to notice by. */
  if (control_session->welcomed && control->bulk_started) {
    control->bulk.self.coordinator = control_session->self.coordinator;
    if (control->bulk.stream != NULL) {
      rw_stream_cancel(control->bulk.stream);
    }
  }
}

static void on_beat(rw_control_session *control_session, rankwire_v1_Beat *beat, upb_Arena *arena) {
  if (!control_session->self.bulk) {
    of_control_session(control_session)
        ->fill_beat(of_control_session(control_session)->beat_context, beat, arena);
  }
}

static void seal_fate(rw_control *control, const rw_error *fate) {
  control->fate = *fate;
  if (control->started) {
    rw_control_session_end(&control->main);
  }
  if (control->bulk_started) {
    rw_control_session_end(&control->bulk);
  }
  set_supervised(control, false);
  pthread_cond_broadcast(&control->attempt_ended);
  rw_request *pending = NULL;
  TAILQ_FOREACH (pending, &control->requests, requests) {
    pthread_cond_signal(&pending->answered);
  }
}

/* Marks a worker as lost, unless it is gone already. `row` is left as it is if there is none such.
 */
static void lose(rw_worker_table *workers, const char *name, const char *cause,
                 rw_worker_row *row) {
  if (rw_worker_table_find(workers, name, 0, row, NULL) != RW_OK ||
      !rw_worker_is_gone(row->info.state)) {
    row->info.state = RW_LOST;
    rw_text_copy(row->cause, sizeof row->cause, cause);
    rw_worker_table_update(workers, row);
  }
}

static void on_ended(rw_control_session *control_session, const rw_error *refusal,
                     const char *cause) {
  rw_control *control = of_control_session(control_session);
  rw_worker_table *workers = control->runtime->workers;
  const rw_worker_info *me = &control_session->self.worker.info;
  rw_worker_row row = {0};
  rw_error fate;
  if (refusal != NULL) {
    fate = *refusal;
    if (control->main.joined) {
      lose(workers, me->name,
           control_session->removed ? "its job was removed" : "the coordinator has shut it out",
           &row);
    }
  } else if (control_session->in_rank_zero) {
    lose(workers, NULL, cause, &row);
    if (rw_worker_table_check_losses(workers, &fate) == RW_OK) {
      rw_worker_fail_gone(&row, &fate);
    }
    rw_error_append(&fate, "; the coordinator ran in rank 0, and is gone");
  } else {
    rw_fail(&fate, RW_UNAVAILABLE, "the coordinator at %s is gone: %s",
            rw_address_format(&control_session->self.coordinator).text, cause);
  }
  seal_fate(control, &fate);
}

static rw_status take_table(rw_control *control, const rankwire_v1_Table *message,
                            rw_error *error) {
  rw_worker_table *next = rw_worker_table_create();
  rw_row_reader reader = {.table = message};
  for (const rw_worker_row *read = NULL; (read = rw_rows_read(&reader, error)) != NULL;) {
    rw_worker_row row = *read;
    rw_worker_row known;
    /* A table that the user gave has the addresses as this host resolves them. */
    if (control->main.self.from_table &&
        rw_worker_table_find(control->runtime->workers, row.info.name, 0, &known, NULL) == RW_OK) {
      rw_text_copy(row.info.ip, sizeof row.info.ip, known.info.ip);
    }
    if (rw_worker_table_insert(next, &row, error) != RW_OK) {
      break;
    }
  }
  if (error->code == RW_OK) {
    rw_worker_table_replace(control->runtime->workers, next, rankwire_v1_Table_generation(message));
  }
  rw_worker_table_destroy(next);
  return error->code;
}

static rw_status take_news(rw_control *control, const rankwire_v1_Table *news, rw_error *error) {
  rw_row_reader reader = {.table = news};
  for (const rw_worker_row *row = NULL; (row = rw_rows_read(&reader, error)) != NULL;) {
    (row->info.rank == RW_NO_RANK ? rw_worker_table_announce : rw_worker_table_update)(
        control->runtime->workers, row);
  }
  return error->code;
}

static void take_response(rw_control *control, const rankwire_v1_Response *response,
                          upb_Arena **arena) {
  rw_request *pending = NULL;
  TAILQ_FOREACH (pending, &control->requests, requests) {
    if (pending->id == rankwire_v1_Response_id(response)) {
      answer(pending, response, *arena);
      *arena = NULL;
      return;
    }
  }
}

static void on_received(rw_control_session *control_session, const rankwire_v1_ToWorker *message,
                        upb_Arena **arena) {
  rw_control *control = of_control_session(control_session);
  rw_status status = RW_OK;
  rw_error error;
  if (rankwire_v1_ToWorker_has_response(message)) {
    take_response(control, rankwire_v1_ToWorker_response(message), arena);
  } else if (rankwire_v1_ToWorker_has_table(message)) {
    status = take_table(control, rankwire_v1_ToWorker_table(message), &error);
  } else if (rankwire_v1_ToWorker_has_table_update(message)) {
    status = take_news(control, rankwire_v1_ToWorker_table_update(message), &error);
  } else if (rankwire_v1_ToWorker_has_open_bulk(message)) {
    rw_control_bulk(control);
  }
  if (status != RW_OK) {
    rw_error_prefix(&error, "the coordinator sent a bad worker table");
    seal_fate(control, &error);
  }
}

static const rw_control_session_events events = {on_attempted, on_beat, on_received, on_ended};

rw_control_session *rw_control_bulk(rw_control *control) {
  if (!control->bulk_started) {
    rw_hello self = control->main.self;
    self.bulk = true;
    self.endpoint_list = NULL; /* it follows the main stream */
    control->bulk_started = true;
    rw_control_session_start(&control->bulk, control->runtime, &self, &events, &control->lock);
  }
  return &control->bulk;
}

rw_control *rw_control_create(rw_runtime *runtime, rw_beat_fn fill_beat, void *context) {
  rw_control *control = RW_NEW(rw_control);
  control->runtime = runtime;
  control->fill_beat = fill_beat;
  control->beat_context = context;
  rw_mutex_init(&control->lock, RW_LOCK_CONTROL);
  pthread_cond_init(&control->attempt_ended, NULL);
  TAILQ_INIT(&control->requests);
  rw_fail(&control->fate, RW_FAILED_PRECONDITION, "the agent has not started");
  return control;
}

void rw_control_start(rw_control *control, const rw_hello *self) {
  rw_lock(&control->lock);
  control->started = true;
  control->fate.code = RW_OK;
  rw_control_session_start(&control->main, control->runtime, self, &events, &control->lock);
  rw_unlock(&control->lock);
}

void rw_control_stop(rw_control *control) {
  rw_error fate;
  rw_fail(&fate, RW_FAILED_PRECONDITION, "the agent has shut down");
  rw_lock(&control->lock);
  seal_fate(control, &fate);
  rw_unlock(&control->lock);
  if (control->started) {
    rw_control_session_finish(&control->main);
  }
  if (control->bulk_started) {
    rw_control_session_finish(&control->bulk);
  }
}

void rw_control_destroy(rw_control *control) { free(control); }

static rw_status check_and_unlock(rw_control *control, rw_error *error) {
  rw_status status = control->fate.code == RW_OK ? RW_OK : rw_fail_with(error, &control->fate);
  rw_unlock(&control->lock);
  return status;
}

rw_status rw_control_check(rw_control *control, rw_error *error) {
  rw_lock(&control->lock);
  return check_and_unlock(control, error);
}

rw_status rw_control_await_attempt(rw_control *control, rw_time deadline, rw_error *error) {
  rw_lock(&control->lock);
  while (!control->attempted && control->fate.code == RW_OK &&
         rw_pool_wait(control->runtime->pool, &control->attempt_ended, &control->lock, deadline)) {
  }
  return check_and_unlock(control, error);
}

rw_status rw_control_check_removal(rw_control *control, rw_error *error) {
  rw_lock(&control->lock);
  if (control->main.removed || control->bulk.removed) {
    return check_and_unlock(control, error);
  }
  rw_unlock(&control->lock);
  return RW_OK;
}

bool rw_control_has_joined(rw_control *control) {
  rw_lock(&control->lock);
  bool joined = control->main.joined;
  rw_unlock(&control->lock);
  return joined;
}

bool rw_control_is_unanswered(rw_control *control) {
  rw_lock(&control->lock);
  bool unanswered = !control->main.joined && !control->main.turned_away;
  rw_unlock(&control->lock);
  return unanswered;
}

rw_status rw_control_check_value(rw_control *control, uint64_t size, rw_error *error) {
  uint64_t limit = control->runtime->settings.max_value;
  rw_lock(&control->lock);
  limit = control->main.joined ? RW_MIN(limit, control->main.max_value) : limit;
  rw_unlock(&control->lock);
  return rw_value_check_size(size, limit, error);
}
