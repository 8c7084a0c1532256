/* Acts on what the coordinator sends: answers requests, and updates the worker table. */
#include "common/base/text.h"
#include "common/membership/proto_conversions.h"
#include "common/membership/rows.h"
#include "coordinator/client/state.h"

static rw_control *control_of(rw_protocol *protocol) {
  return protocol->hello.bulk ? RW_CONTAINER(protocol, rw_control, bulk.protocol)
                              : RW_CONTAINER(protocol, rw_control, main.protocol);
}

/* Takes over `arena`. */
static void answer(rw_request *pending, const rankwire_v1_Response *response, upb_Arena *arena) {
  RW_ASSERT_HELD(&pending->control->lock);
  RW_ASSERT(pending->response == NULL);
  TAILQ_REMOVE(&pending->control->requests, pending, requests);
  pending->response = response;
  pending->arena = arena;
  pending->has_response = true;
  if (pending->slept_on) {
    rw_pool_waking_waiter(pending->control->runtime->pool);
    pthread_cond_signal(&pending->answered);
  }
}

void rw_control_refuse(rw_request *pending, const rw_error *reason) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_Response *response = rankwire_v1_Response_new(arena);
  rw_error_to_wire(reason, rankwire_v1_Response_mutable_failure(response, arena), arena);
  answer(pending, response, arena);
}

static void set_supervised(rw_control *control, bool supervised) {
  rw_worker_self self = rw_worker_table_self(control->runtime->workers);
  self.instance = control->main.protocol.hello.instance;
  self.supervised = supervised;
  rw_worker_table_set_self(control->runtime->workers, &self);
}

/* Nothing has left on a bulk stream that has never had a Welcome, so it is safe to take back. */
static void refuse_bulk_requests(rw_control *control, rw_protocol *bulk) {
  rw_error error =
      rw_error_of(RW_RESOURCE_EXHAUSTED,
                  "a large request needs a second call to the coordinator: %s", bulk->last_failure);
  for (rw_request *each = TAILQ_FIRST(&control->requests), *next = NULL; each != NULL;
       each = next) {
    next = TAILQ_NEXT(each, requests);
    if (each->bulk && each->message != NULL) {
      rw_session_retract(&bulk->session, each->message);
      rw_control_refuse(each, &error);
    }
  }
}

static void on_attempted(rw_protocol *protocol, rw_status code) {
  rw_control *control = control_of(protocol);
  if (!protocol->hello.bulk) {
    set_supervised(control, protocol->joined);
    control->attempted = true;
    pthread_cond_broadcast(&control->attempt_ended);
    /* What cut this stream has probably cut the bulk one, which does not judge silence itself. */
    if (protocol->state == RW_PROTOCOL_READY) {
      rw_protocol_redirect(&control->bulk.protocol, &protocol->hello.coordinator);
    }
  } else if (code == RW_RESOURCE_EXHAUSTED && !protocol->joined) {
    refuse_bulk_requests(control, protocol);
  }
}

static void on_beat(rw_protocol *protocol, rankwire_v1_Beat *beat, upb_Arena *arena) {
  control_of(protocol)->events->fill_beat(control_of(protocol)->context, beat, arena);
}

static void on_heard_beat(rw_protocol *protocol, const rankwire_v1_Beat *beat) {
  const rw_control *control = control_of(protocol);
  if (rankwire_v1_Beat_paused(beat)) {
    rw_activity_note_pause(control->runtime->activity);
  }
  if (rankwire_v1_Beat_stall(beat).size > 0) {
    rw_text_line raw;
    rw_text_line cleaned;
    rw_view_to_string(raw.text, sizeof raw.text, rankwire_v1_Beat_stall(beat));
    rw_text_clean(cleaned.text, sizeof cleaned.text, raw.text);
    control->events->blamed(control->context, cleaned.text);
  }
}

/* Stops both streams, and fails every request from now on. */
static void fail_all(rw_control *control, const rw_error *failure) {
  RW_ASSERT_HELD(&control->lock);
  control->failure = *failure;
  rw_protocol_stop(&control->main.protocol);
  rw_protocol_stop(&control->bulk.protocol);
  set_supervised(control, false);
  pthread_cond_broadcast(&control->attempt_ended);
  TAILQ_EACH (pending, &control->requests, requests) {
    pthread_cond_signal(&pending->answered);
  }
}

/* Marks `name`, or rank 0 if that is NULL, as lost unless it is gone already. Returns its row. */
static rw_worker_row mark_lost(const rw_runtime *runtime, const char *name, const char *cause) {
  rw_worker_row row = {0};
  if (rw_worker_table_find(runtime->workers, name, 0, &row, NULL) != RW_OK ||
      !rw_worker_is_gone(row.info.state)) {
    row.info.state = RW_LOST;
    rw_text_copy(row.cause, sizeof row.cause, cause);
    rw_worker_table_update(runtime->group_workers, &row);
    rw_worker_table_update(runtime->workers, &row);
  }
  return row;
}

static void on_ended(rw_protocol *protocol, const rw_error *reason) {
  rw_control *control = control_of(protocol);
  rw_worker_table *workers = control->runtime->workers;
  bool gone = protocol->state == RW_PROTOCOL_COORDINATOR_GONE;
  rw_error failure = *reason;
  if (protocol->state == RW_PROTOCOL_JOB_REMOVED) {
    control->events->removed(control->context, reason);
  }
  if (gone && protocol->in_rank_zero) {
    rw_worker_row row = mark_lost(control->runtime, NULL, reason->message);
    if (rw_worker_table_check_losses(workers, true, &failure) == RW_OK) {
      rw_worker_fail_gone(&row, &failure);
    }
    rw_error_append(&failure, "; the coordinator ran in rank 0, and is gone");
  } else if (gone) {
    rw_error_prefix(&failure, "the coordinator at %s is gone",
                    rw_address_format(&protocol->hello.coordinator).text);
  } else if (control->main.protocol.joined) {
    mark_lost(control->runtime, protocol->hello.worker.info.name,
              protocol->state == RW_PROTOCOL_JOB_REMOVED ? "its job was removed"
                                                         : "the coordinator has shut it out");
  }
  fail_all(control, &failure);
}

static void take_joined(const rw_control *control, const rankwire_v1_Table *message) {
  rw_worker_self self = rw_worker_table_self(control->runtime->workers);
  self.joined = rankwire_v1_Table_joined(message);
  rw_worker_table_set_self(control->runtime->workers, &self);
}

/* The coordinator chooses the name of a worker that has a group, unless the program has. */
static void take_name(rw_control *control, const char *name) {
  rw_worker_self self = rw_worker_table_self(control->runtime->workers);
  rw_text_copy(self.name, sizeof self.name, name);
  rw_text_copy(control->main.protocol.hello.worker.info.name, sizeof self.name, name);
  rw_worker_table_set_self(control->runtime->workers, &self);
  rw_worker_table_set_self(control->runtime->group_workers, &self);
}

static void take_table(rw_control *control, const rankwire_v1_Table *message, rw_error *error) {
  const rw_hello *hello = &control->main.protocol.hello;
  rw_runtime *runtime = control->runtime;
  rw_worker_table *next = rw_worker_table_create();
  rw_row_reader reader = {.table = message};
  for (const rw_worker_row *read = NULL; (read = rw_rows_read(&reader, error)) != NULL;) {
    rw_worker_row row = *read;
    rw_worker_row known;
    /* A table that the user gave has the addresses as this host resolves them. */
    if (hello->from_table &&
        rw_worker_table_find(runtime->workers, row.info.name, 0, &known, NULL) == RW_OK) {
      rw_text_copy(row.info.ip, sizeof row.info.ip, known.info.ip);
    }
    if (row.incarnation == hello->worker.incarnation) {
      take_name(control, row.info.name);
    }
    if ((row.inherited ? rw_worker_table_put : rw_worker_table_insert)(next, &row, error) !=
        RW_OK) {
      break;
    }
  }
  if (error->code == RW_OK) {
    /* The first table lets handlers run, whose calls must say how new this worker is. */
    if (rw_worker_table_generation(runtime->workers) == 0) {
      take_joined(control, message);
    }
    rw_worker_table_replace(
        rankwire_v1_Table_own_group(message) ? runtime->group_workers : runtime->workers, next,
        rankwire_v1_Table_generation(message));
    take_joined(control, message);
  }
  rw_worker_table_destroy(next);
}

static rw_status take_row(const rw_runtime *runtime, const rw_worker_row *row, rw_error *error) {
  if (row->group[0] == '\0') {
    (row->info.rank == RW_NO_RANK ? rw_worker_table_announce : rw_worker_table_update)(
        runtime->workers, row);
    return RW_OK;
  }
  /* In its group's generation, a member that has been replaced stays lost. */
  rw_worker_row member;
  if (rw_worker_table_find(runtime->group_workers, row->info.name, 0, &member, NULL) == RW_OK &&
      member.incarnation == row->incarnation) {
    rw_worker_table_update(runtime->group_workers, row);
  }
  return rw_worker_table_put(runtime->workers, row, error);
}

/* A worker that has just joined gets updates before its first table, which includes them. */
static void take_update(const rw_control *control, const rankwire_v1_Table *message,
                        rw_error *error) {
  rw_row_reader reader = {.table = message};
  if (rw_worker_table_generation(control->runtime->workers) == 0) {
    return;
  }
  for (const rw_worker_row *row = rw_rows_read(&reader, error);
       row != NULL && take_row(control->runtime, row, error) == RW_OK;) {
    row = rw_rows_read(&reader, error);
  }
  take_joined(control, message);
}

static void on_received(rw_protocol *protocol, const rankwire_v1_ToWorker *message,
                        upb_Arena **arena) {
  rw_control *control = control_of(protocol);
  rw_error error;
  error.code = RW_OK;
  if (rankwire_v1_ToWorker_has_response(message)) {
    const rankwire_v1_Response *response = rankwire_v1_ToWorker_response(message);
    TAILQ_EACH (pending, &control->requests, requests) {
      if (pending->id == rankwire_v1_Response_id(response)) {
        answer(pending, response, *arena);
        *arena = NULL;
        break;
      }
    }
  } else if (rankwire_v1_ToWorker_has_table(message)) {
    take_table(control, rankwire_v1_ToWorker_table(message), &error);
  } else if (rankwire_v1_ToWorker_has_table_update(message)) {
    take_update(control, rankwire_v1_ToWorker_table_update(message), &error);
  } else if (rankwire_v1_ToWorker_has_open_bulk(message)) {
    rw_control_bulk(control);
  } else if (rankwire_v1_ToWorker_has_release(message)) {
    const rankwire_v1_Release *release = rankwire_v1_ToWorker_release(message);
    control->events->released(control->context, rankwire_v1_Release_name(release),
                              rankwire_v1_Release_id(release));
  }
  if (error.code != RW_OK) {
    rw_error_prefix(&error, "the coordinator sent a bad worker table");
    fail_all(control, &error);
  }
}

static const rw_protocol_events protocol_events = {on_attempted, on_beat, on_received, on_ended,
                                                   on_heard_beat};

rw_protocol *rw_control_bulk(rw_control *control) {
  RW_ASSERT(control->failure.code == RW_OK);
  if (control->bulk.protocol.state == RW_PROTOCOL_IDLE) {
    rw_hello hello = control->main.protocol.hello;
    hello.bulk = true;
    /* With no endpoints of its own, since it follows the main stream. */
    rw_control_session_start(&control->bulk, &hello, NULL, &protocol_events);
  }
  return &control->bulk.protocol;
}

rw_control *rw_control_create(rw_runtime *runtime, const rw_control_events *events, void *context) {
  rw_control *control = RW_NEW(rw_control);
  control->runtime = control->main.runtime = control->bulk.runtime = runtime;
  control->main.lock = control->bulk.lock = &control->lock;
  control->events = events;
  control->context = context;
  rw_mutex_init(&control->lock, RW_LOCK_CONTROL);
  rw_cond_init(&control->attempt_ended);
  TAILQ_INIT(&control->requests);
  rw_fail(&control->failure, RW_FAILED_PRECONDITION, "the agent has not started");
  return control;
}

void rw_control_start(rw_control *control, const rw_hello *hello, rw_endpoint_list *endpoints) {
  rw_lock(&control->lock);
  control->failure.code = RW_OK;
  rw_control_session_start(&control->main, hello, endpoints, &protocol_events);
  rw_unlock(&control->lock);
}

void rw_control_stop(rw_control *control) {
  rw_error failure = rw_error_of(RW_FAILED_PRECONDITION, "the agent has shut down");
  rw_lock(&control->lock);
  fail_all(control, &failure);
  rw_unlock(&control->lock);
  rw_control_session_finish(&control->main);
  rw_control_session_finish(&control->bulk);
}

void rw_control_destroy(rw_control *control) { free(control); }

rw_status rw_control_check(rw_control *control, rw_error *error) {
  rw_lock(&control->lock);
  rw_status status =
      control->failure.code == RW_OK ? RW_OK : rw_fail_with(error, &control->failure);
  rw_unlock(&control->lock);
  return status;
}

rw_status rw_control_await_attempt(rw_control *control, rw_time deadline, rw_error *error) {
  rw_lock(&control->lock);
  while (!control->attempted && control->failure.code == RW_OK &&
         rw_pool_wait(control->runtime->pool, &control->attempt_ended, &control->lock, deadline)) {
  }
  rw_unlock(&control->lock);
  return rw_control_check(control, error);
}

bool rw_control_has_joined(rw_control *control) {
  rw_lock(&control->lock);
  bool joined = control->main.protocol.joined;
  rw_unlock(&control->lock);
  return joined;
}

bool rw_control_is_unanswered(rw_control *control) {
  rw_lock(&control->lock);
  bool unanswered = !control->main.protocol.joined && !control->main.protocol.failure_is_refusal;
  rw_unlock(&control->lock);
  return unanswered;
}

uint64_t rw_control_max_value(rw_control *control) {
  uint64_t limit = control->runtime->settings.max_value;
  rw_lock(&control->lock);
  limit = control->main.protocol.joined ? RW_MIN(limit, control->main.protocol.max_value) : limit;
  rw_unlock(&control->lock);
  return limit;
}

rw_status rw_control_check_value(rw_control *control, uint64_t size, rw_error *error) {
  return rw_value_check_size(size, rw_control_max_value(control), error);
}
