/* Serves the store requests that can wait. Each is parked on the first key that it lacks. */
#include "coordinator/core/store_entries.h"

typedef struct rw_waiter {
  rw_member *member;
  uint64_t id;
  int32_t operation;
  unsigned thread; /* one of the RW_WAIT_ bits */
  rw_wait_limit limit;
  bool endless;
  upb_Arena *arena; /* holds this and the keys */
  const upb_StringView *keys;
  size_t key_count;
  size_t missing; /* the index of the key that it is parked on */
  rw_entry *parked;
  rw_usage *usage;
  size_t footprint;
  TAILQ_ENTRY(rw_waiter) of_entry;
  LIST_ENTRY(rw_waiter) of_member;
} rw_waiter;

static bool satisfies(const rw_entry *at, int32_t operation) {
  bool value = at != NULL && at->value != NULL;
  bool items = at != NULL && at->queue_size > 0;
  if (operation == rankwire_v1_StoreRequest_GET) {
    return value;
  }
  return operation == rankwire_v1_StoreRequest_QUEUE_POP ? items : value || items;
}

/* Moves `missing` to a key that the waiter lacks. False if there is none. */
static bool find_missing(const rw_job *job, rw_waiter *waiter) {
  for (size_t checked = 0; checked < waiter->key_count; checked++) {
    if (!satisfies(rw_entry_find(job, waiter->keys[waiter->missing]), waiter->operation)) {
      return true;
    }
    waiter->missing = (waiter->missing + 1) % waiter->key_count;
  }
  return false;
}

static rw_status answer_get(rw_job *job, const rw_waiter *waiter, rw_error *error) {
  rw_bytes *values = malloc((waiter->key_count + 1) * sizeof *values);
  if (values == NULL) {
    return rw_job_fail_for_memory(error);
  }
  size_t bytes = 0;
  for (size_t i = 0; i < waiter->key_count; i++) {
    const rw_entry *at = rw_entry_find(job, waiter->keys[i]);
    values[i] = (rw_bytes){at->value, at->size};
    bytes += at->size;
  }
  rw_status status =
      bytes > RW_MAX_RESPONSE
          ? rw_fail(error, RW_RESOURCE_EXHAUSTED,
                    "the values pass 1 GiB together: get fewer at once")
          : rw_usage_check(job->config.usage, RW_QUOTA_BYTES_IN_FLIGHT, bytes, error);
  rw_buffer *message =
      status == RW_OK ? rw_job_encode_values(job, values, waiter->key_count) : NULL;
  free(values);
  RW_TRY(status);
  if (message == NULL) {
    return rw_job_fail_for_memory(error);
  }
  rw_member_respond_shared(job, waiter->member, waiter->id, message);
  rw_buffer_unref(message);
  return RW_OK;
}

/* An item that is popped only moves from the store to the answer, so no quota refuses it. */
static RW_MUST_USE rw_status answer(rw_job *job, const rw_waiter *waiter, rw_error *error) {
  if (waiter->operation == rankwire_v1_StoreRequest_GET) {
    return answer_get(job, waiter, error);
  }
  rankwire_v1_Response *response = NULL;
  rw_draft draft = rw_draft_response(waiter->id, &response);
  if (waiter->operation == rankwire_v1_StoreRequest_QUEUE_POP) {
    rw_entry_pop(job, rw_entry_find(job, waiter->keys[0]), response, draft.arena);
  }
  rw_draft_send(job, waiter->member, draft);
  return RW_OK;
}

static struct rw_waiter_list *list_of(const rw_waiter *waiter) {
  if (waiter->operation == rankwire_v1_StoreRequest_GET) {
    return &waiter->parked->waiters[RW_FOR_VALUE];
  }
  bool pops = waiter->operation == rankwire_v1_StoreRequest_QUEUE_POP;
  return &waiter->parked->waiters[pops ? RW_FOR_ITEM : RW_FOR_ANYTHING];
}

static void park(rw_job *job, rw_waiter *waiter) {
  waiter->parked = rw_entry_find_or_add(job, waiter->keys[waiter->missing]);
  waiter->parked->waiter_count++;
  TAILQ_INSERT_TAIL(list_of(waiter), waiter, of_entry);
}

static void unpark(rw_waiter *waiter) {
  waiter->parked->waiter_count--;
  TAILQ_REMOVE(list_of(waiter), waiter, of_entry);
}

static void free_waiter(rw_waiter *waiter) {
  rw_usage_add(waiter->usage, RW_QUOTA_WAITING_REQUESTS, -1);
  rw_usage_add(waiter->usage, RW_QUOTA_BYTES_IN_FLIGHT, -(int64_t)waiter->footprint);
  LIST_REMOVE(waiter, of_member);
  upb_Arena_Free(waiter->arena);
}

static void advance(rw_job *job, rw_waiter *waiter) {
  unpark(waiter);
  if (find_missing(job, waiter)) {
    park(job, waiter);
    return;
  }
  rw_error error;
  if (answer(job, waiter, &error) != RW_OK) {
    rw_member_respond(job, waiter->member, waiter->id, &error);
  }
  free_waiter(waiter);
}

void rw_store_wake(rw_job *job, upb_StringView key) {
  rw_entry *at = rw_entry_find(job, key);
  for (size_t kind = 0; at != NULL && kind < RW_WAIT_KINDS; kind++) {
    for (rw_waiter *waiter = TAILQ_FIRST(&at->waiters[kind]);
         waiter != NULL && satisfies(at, waiter->operation);) {
      rw_waiter *following = TAILQ_NEXT(waiter, of_entry);
      advance(job, waiter);
      waiter = following;
    }
  }
  rw_entry_drop_if_empty(job, at);
}

bool rw_store_has_all(const rw_job *job, const upb_StringView *keys, size_t count) {
  rw_waiter probe = {.operation = rankwire_v1_StoreRequest_CHECK, .keys = keys, .key_count = count};
  return !find_missing(job, &probe);
}

static unsigned thread_of(const rankwire_v1_StoreRequest *request) {
  if (!rankwire_v1_StoreRequest_main_thread(request)) {
    return RW_WAIT_OTHER_THREAD;
  }
  return rankwire_v1_StoreRequest_no_timeout(request) ? RW_WAIT_MAIN_THREAD_ENDLESS
                                                      : RW_WAIT_MAIN_THREAD;
}

static rw_wait_limit limit_of(const rw_job *job, const rankwire_v1_StoreRequest *request) {
  const double longest = 1e9;
  double seconds = rankwire_v1_StoreRequest_timeout(request);
  if (!(seconds > 0 && seconds < longest)) {
    return (rw_wait_limit){RW_NEVER, RW_NEVER};
  }
  return (rw_wait_limit){rw_span(seconds), job->detector.awake + rw_span(seconds)};
}

rw_status rw_store_await(rw_job *job, rw_member *member, uint64_t id,
                         const rankwire_v1_StoreRequest *request, rw_error *error) {
  rw_waiter wait = {
      .member = member, .id = id, .operation = rankwire_v1_StoreRequest_operation(request)};
  wait.keys = rankwire_v1_StoreRequest_keys(request, &wait.key_count);
  if (!find_missing(job, &wait)) {
    RW_TRY(answer(job, &wait, error));
    if (wait.operation == rankwire_v1_StoreRequest_QUEUE_POP) {
      rw_entry_drop_if_empty(job, rw_entry_find(job, wait.keys[0]));
    }
    return RW_OK;
  }
  wait.thread = thread_of(request);
  wait.limit = limit_of(job, request);
  wait.endless = rankwire_v1_StoreRequest_no_timeout(request);
  wait.usage = job->config.usage;
  wait.footprint = RW_MESSAGE_FOOTPRINT;
  for (size_t i = 0; i < wait.key_count; i++) {
    wait.footprint += RW_ENTRY_FOOTPRINT + wait.keys[i].size;
  }
  RW_TRY(rw_usage_check(wait.usage, RW_QUOTA_WAITING_REQUESTS, 1, error));
  RW_TRY(rw_usage_check(wait.usage, RW_QUOTA_BYTES_IN_FLIGHT, wait.footprint, error));
  rw_usage_add(wait.usage, RW_QUOTA_WAITING_REQUESTS, 1);
  rw_usage_add(wait.usage, RW_QUOTA_BYTES_IN_FLIGHT, (int64_t)wait.footprint);
  wait.arena = rw_arena_create();
  upb_StringView *keys = upb_Arena_Malloc(wait.arena, wait.key_count * sizeof *keys);
  for (size_t i = 0; i < wait.key_count; i++) {
    char *copy = upb_Arena_Malloc(wait.arena, wait.keys[i].size + 1);
    rw_view_to_string(copy, wait.keys[i].size + 1, wait.keys[i]);
    keys[i] = (upb_StringView){copy, wait.keys[i].size};
  }
  wait.keys = keys;
  rw_waiter *waiter = upb_Arena_Malloc(wait.arena, sizeof *waiter);
  *waiter = wait;
  LIST_INSERT_HEAD(&waiter->member->store_waits, waiter, of_member);
  park(job, waiter);
  return RW_OK;
}

static void end_wait(rw_job *job, rw_waiter *waiter, const rw_error *reason) {
  rw_member_respond(job, waiter->member, waiter->id, reason);
  unpark(waiter);
  rw_entry_drop_if_empty(job, waiter->parked);
  free_waiter(waiter);
}

/* Shortened to fit in an error message. */
static upb_StringView missing_key(const rw_waiter *waiter) {
  upb_StringView key = waiter->keys[waiter->missing];
  key.size = RW_MIN(key.size, (size_t)RW_MAX_NAME);
  return key;
}

bool rw_store_is_awaited(const rw_member *member, unsigned which) {
  const rw_waiter *waiter = LIST_FIRST(&member->store_waits);
  while (waiter != NULL && (waiter->thread & which) == 0) {
    waiter = LIST_NEXT(waiter, of_member);
  }
  return waiter != NULL;
}

void rw_store_find_first_limit(const rw_member *member, unsigned which, rw_wait_limit *first) {
  LIST_EACH (waiter, &member->store_waits, of_member) {
    if ((waiter->thread & which) != 0 && waiter->limit.deadline < first->deadline) {
      *first = waiter->limit;
    }
  }
}

void rw_store_fail_waits(rw_job *job, rw_member *member, unsigned which, rw_time timeout,
                         const rw_error *cause) {
  LIST_EACH_SAFE (waiter, &member->store_waits, of_member) {
    if ((waiter->thread & which) != 0 && waiter->limit.timeout == timeout) {
      bool queue = waiter->operation == rankwire_v1_StoreRequest_QUEUE_POP;
      upb_StringView key = missing_key(waiter);
      rw_error error = *cause;
      /* A program that gave a timeout is ready for that outcome, and may be for no other. */
      error.code = waiter->endless ? error.code : RW_DEADLINE_EXCEEDED;
      rw_error_prefix(&error, "nobody is left to %s \"%.*s\"", queue ? "push to" : "set",
                      RW_VIEW(key));
      end_wait(job, waiter, &error);
    }
  }
}

bool rw_store_withdraw(rw_job *job, rw_member *member, uint64_t id) {
  LIST_EACH (waiter, &member->store_waits, of_member) {
    if (waiter->id == id) {
      bool queue = waiter->operation == rankwire_v1_StoreRequest_QUEUE_POP;
      upb_StringView key = missing_key(waiter);
      rw_error error =
          rw_error_of(RW_DEADLINE_EXCEEDED, "nobody %s \"%.*s\"%s", queue ? "pushed to" : "set",
                      RW_VIEW(key), job->lost > 0 ? "; a worker is lost" : "");
      end_wait(job, waiter, &error);
      return true;
    }
  }
  return false;
}

void rw_store_member_gone(rw_job *job, rw_member *member) {
  LIST_EACH_SAFE (waiter, &member->store_waits, of_member) {
    rw_error error;
    rw_worker_fail_gone(&member->row, &error);
    end_wait(job, waiter, &error);
  }
}

void rw_entry_drop_waiters(rw_entry *at) {
  for (size_t kind = 0; kind < RW_WAIT_KINDS; kind++) {
    TAILQ_EACH_SAFE (waiter, &at->waiters[kind], of_entry) {
      free_waiter(waiter);
    }
  }
}
