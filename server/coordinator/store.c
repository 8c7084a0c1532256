/* The job's key-value store. A request that must wait is parked on the first key that it lacks. */
#include <errno.h>
#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/message.h"
#include "server/coordinator/state.h"

typedef struct item {
  STAILQ_ENTRY(item) next;
  size_t size;
  char bytes[];
} item;

enum { FOR_ANYTHING, FOR_VALUE, FOR_ITEM, WAIT_KINDS };

/* It exists while it has a value, an item or a waiter. */
typedef struct record {
  upb_StringView key; /* first, so that a key alone can be looked up */
  char *value;        /* NULL if it has none */
  size_t size;
  STAILQ_HEAD(, item) queue;
  int64_t queue_size;
  /* By what they wait for, so that the first of each list speaks for all of it. */
  TAILQ_HEAD(waiter_list, rw_waiter) waiters[WAIT_KINDS];
  size_t waiter_count;
} record;

typedef struct rw_waiter {
  rw_member *member;
  uint64_t id;
  int32_t operation;
  upb_Arena *arena; /* holds this and the keys */
  const upb_StringView *keys;
  size_t key_count;
  size_t lacking; /* the key that it is parked on */
  record *parked;
  rw_meter *meter;
  size_t footprint;
  TAILQ_ENTRY(rw_waiter) of_record;
  LIST_ENTRY(rw_waiter) of_member;
} rw_waiter;

/* A request that is answered at once. */
typedef struct task {
  rw_job *job;
  const upb_StringView *keys;
  size_t key_count;
  const upb_StringView *values;
  int64_t amount;
  rankwire_v1_Response *response;
  upb_Arena *arena; /* the response's */
} task;

/* What a record, an item or a waiter's key takes beside its bytes. */
enum { FOOTPRINT = 192 };

static void charge(const rw_job *job, int64_t bytes) {
  rw_meter_add(job->config.meter, RW_QUOTA_STORE_BYTES, bytes);
}

static int compare_keys(const void *left, const void *right) {
  const upb_StringView *a = left;
  const upb_StringView *b = right;
  if (a->size != b->size) {
    return a->size < b->size ? -1 : 1;
  }
  return a->size == 0 ? 0 : memcmp(a->data, b->data, a->size);
}

static record *find(const rw_job *job, upb_StringView key) {
  record *const *found = (record *const *)tfind(&key, &job->keys, compare_keys);
  return found == NULL ? NULL : *found;
}

/* What `key` adds to the store with its first value or item, or 0 if it has one. Until then its
 * record, if any, is paid for by its waiters. */
static size_t key_cost(const record *at, upb_StringView key) {
  return at != NULL && (at->value != NULL || at->queue_size > 0) ? 0 : FOOTPRINT + key.size;
}

static record *find_or_add(rw_job *job, upb_StringView key) {
  record *found = find(job, key);
  if (found == NULL) {
    found = gpr_zalloc(sizeof *found + key.size + 1);
    rw_view_to_string((char *)(found + 1), key.size + 1, key);
    found->key = (upb_StringView){(char *)(found + 1), key.size};
    STAILQ_INIT(&found->queue);
    for (size_t kind = 0; kind < WAIT_KINDS; kind++) {
      TAILQ_INIT(&found->waiters[kind]);
    }
    tsearch(found, &job->keys, compare_keys);
  }
  return found;
}

static void drop_if_empty(rw_job *job, record *at) {
  if (at != NULL && at->value == NULL && at->queue_size == 0 && at->waiter_count == 0) {
    tdelete(at, &job->keys, compare_keys);
    free(at);
  }
}

static bool satisfies(const record *at, int32_t operation) {
  bool value = at != NULL && at->value != NULL;
  bool items = at != NULL && at->queue_size > 0;
  if (operation == rankwire_v1_StoreRequest_GET) {
    return value;
  }
  return operation == rankwire_v1_StoreRequest_QUEUE_POP ? items : value || items;
}

/* Keeps the first `kept` bytes of the value, and puts `bytes` after them. */
static void write_value(rw_job *job, record *at, size_t kept, upb_StringView bytes) {
  job->key_count += at->value == NULL;
  charge(job, (int64_t)(key_cost(at, at->key) + kept + bytes.size) - (int64_t)at->size);
  at->size = kept + bytes.size;
  at->value = gpr_realloc(at->value, at->size + 1);
  rw_view_to_string(at->value + kept, bytes.size + 1, bytes);
}

static void pop(const rw_job *job, record *at, rankwire_v1_Response *response, upb_Arena *arena) {
  item *first = STAILQ_FIRST(&at->queue);
  STAILQ_REMOVE_HEAD(&at->queue, next);
  at->queue_size--;
  charge(job, -(int64_t)(key_cost(at, at->key) + FOOTPRINT + first->size));
  char *copy = memcpy(upb_Arena_Malloc(arena, first->size + 1), first->bytes, first->size);
  rankwire_v1_Response_add_values(response, (upb_StringView){copy, first->size}, arena);
  free(first);
}

/* Moves `lacking` to a key that the waiter lacks. False if there is none. */
static bool find_lack(const rw_job *job, rw_waiter *waiter) {
  for (size_t checked = 0; checked < waiter->key_count; checked++) {
    if (!satisfies(find(job, waiter->keys[waiter->lacking]), waiter->operation)) {
      return true;
    }
    waiter->lacking = (waiter->lacking + 1) % waiter->key_count;
  }
  return false;
}

static rw_status answer_get(rw_job *job, const rw_waiter *waiter, rw_error *error) {
  rw_bytes *values = gpr_malloc((waiter->key_count + 1) * sizeof *values);
  size_t bytes = 0;
  for (size_t i = 0; i < waiter->key_count; i++) {
    const record *at = find(job, waiter->keys[i]);
    values[i] = (rw_bytes){at->value, at->size};
    bytes += at->size;
  }
  rw_status status =
      bytes > RW_MAX_RESPONSE
          ? rw_fail(error, RW_RESOURCE_EXHAUSTED,
                    "the values pass 1 GiB together: get fewer at once")
          : rw_meter_check(job->config.meter, RW_QUOTA_BYTES_IN_FLIGHT, bytes, error);
  rw_buffer *message =
      status == RW_OK ? rw_job_encode_values(job, values, waiter->key_count) : NULL;
  free(values);
  RW_TRY(status);
  if (message == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "the coordinator is out of memory");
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
    pop(job, find(job, waiter->keys[0]), response, draft.arena);
  }
  rw_draft_send(job, waiter->member, draft);
  return RW_OK;
}

static struct waiter_list *list_of(const rw_waiter *waiter) {
  if (waiter->operation == rankwire_v1_StoreRequest_GET) {
    return &waiter->parked->waiters[FOR_VALUE];
  }
  bool pops = waiter->operation == rankwire_v1_StoreRequest_QUEUE_POP;
  return &waiter->parked->waiters[pops ? FOR_ITEM : FOR_ANYTHING];
}

static void park(rw_job *job, rw_waiter *waiter) {
  waiter->parked = find_or_add(job, waiter->keys[waiter->lacking]);
  waiter->parked->waiter_count++;
  TAILQ_INSERT_TAIL(list_of(waiter), waiter, of_record);
}

static void unpark(rw_waiter *waiter) {
  waiter->parked->waiter_count--;
  TAILQ_REMOVE(list_of(waiter), waiter, of_record);
}

static void free_waiter(rw_waiter *waiter) {
  rw_meter_add(waiter->meter, RW_QUOTA_WAITING_REQUESTS, -1);
  rw_meter_add(waiter->meter, RW_QUOTA_BYTES_IN_FLIGHT, -(int64_t)waiter->footprint);
  LIST_REMOVE(waiter, of_member);
  upb_Arena_Free(waiter->arena);
}

static void advance(rw_job *job, rw_waiter *waiter) {
  unpark(waiter);
  if (find_lack(job, waiter)) {
    park(job, waiter);
    return;
  }
  rw_error error;
  if (answer(job, waiter, &error) != RW_OK) {
    rw_member_respond(job, waiter->member, waiter->id, &error);
  }
  free_waiter(waiter);
}

/* After any change of a key. */
static void settle(rw_job *job, upb_StringView key) {
  record *at = find(job, key);
  for (size_t kind = 0; at != NULL && kind < WAIT_KINDS; kind++) {
    for (rw_waiter *waiter = TAILQ_FIRST(&at->waiters[kind]);
         waiter != NULL && satisfies(at, waiter->operation);) {
      rw_waiter *following = TAILQ_NEXT(waiter, of_record);
      advance(job, waiter);
      waiter = following;
    }
  }
  drop_if_empty(job, at);
}

static rw_status begin_wait(rw_job *job, rw_waiter request, rw_error *error) {
  if (!find_lack(job, &request)) {
    RW_TRY(answer(job, &request, error));
    if (request.operation == rankwire_v1_StoreRequest_QUEUE_POP) {
      drop_if_empty(job, find(job, request.keys[0]));
    }
    return RW_OK;
  }
  request.meter = job->config.meter;
  request.footprint = RW_MESSAGE_FOOTPRINT;
  for (size_t i = 0; i < request.key_count; i++) {
    request.footprint += FOOTPRINT + request.keys[i].size;
  }
  RW_TRY(rw_meter_check(request.meter, RW_QUOTA_WAITING_REQUESTS, 1, error));
  RW_TRY(rw_meter_check(request.meter, RW_QUOTA_BYTES_IN_FLIGHT, request.footprint, error));
  rw_meter_add(request.meter, RW_QUOTA_WAITING_REQUESTS, 1);
  rw_meter_add(request.meter, RW_QUOTA_BYTES_IN_FLIGHT, (int64_t)request.footprint);
  request.arena = rw_arena_create();
  upb_StringView *keys = upb_Arena_Malloc(request.arena, request.key_count * sizeof *keys);
  for (size_t i = 0; i < request.key_count; i++) {
    char *copy = upb_Arena_Malloc(request.arena, request.keys[i].size + 1);
    rw_view_to_string(copy, request.keys[i].size + 1, request.keys[i]);
    keys[i] = (upb_StringView){copy, request.keys[i].size};
  }
  request.keys = keys;
  rw_waiter *waiter = upb_Arena_Malloc(request.arena, sizeof *waiter);
  *waiter = request;
  LIST_INSERT_HEAD(&waiter->member->store_waits, waiter, of_member);
  park(job, waiter);
  return RW_OK;
}

/* Whether `size` more bytes under `key` fit, with a new record if that takes one. */
static rw_status check_room(const task *to, size_t size, rw_error *error) {
  size += key_cost(find(to->job, to->keys[0]), to->keys[0]);
  return rw_meter_check(to->job->config.meter, RW_QUOTA_STORE_BYTES, size, error);
}

static size_t growth(const record *at, size_t size) {
  return at == NULL ? size : size - RW_MIN(size, at->size);
}

static void end_wait(rw_job *job, rw_waiter *waiter, const rw_error *reason) {
  rw_member_respond(job, waiter->member, waiter->id, reason);
  unpark(waiter);
  drop_if_empty(job, waiter->parked);
  free_waiter(waiter);
}

static rw_status set(const task *to, rw_error *error) {
  size_t more = 0;
  for (size_t i = 0; i < to->key_count; i++) {
    const record *at = find(to->job, to->keys[i]);
    more += growth(at, to->values[i].size) + key_cost(at, to->keys[i]);
  }
  RW_TRY(rw_meter_check(to->job->config.meter, RW_QUOTA_STORE_BYTES, more, error));
  for (size_t i = 0; i < to->key_count; i++) {
    write_value(to->job, find_or_add(to->job, to->keys[i]), 0, to->values[i]);
  }
  return RW_OK;
}

static rw_status check(const task *to, rw_error *error) {
  (void)error;
  rw_waiter probe = {
      .operation = rankwire_v1_StoreRequest_CHECK, .keys = to->keys, .key_count = to->key_count};
  rankwire_v1_Response_set_flag(to->response, !find_lack(to->job, &probe));
  return RW_OK;
}

static rw_status add(const task *to, rw_error *error) {
  const record *at = find(to->job, to->keys[0]);
  int64_t sum = 0;
  if (at != NULL && at->value != NULL) {
    char *end = NULL;
    errno = 0;
    sum = strtoll(at->value, &end, 10);
    if (errno != 0 || at->size == 0 || end != at->value + at->size) {
      return rw_fail(error, RW_INVALID_ARGUMENT,
                     "its value \"%.40s\" is no decimal integer of 64 bits: set it to one first",
                     at->value);
    }
  }
  int64_t before = sum;
  if (__builtin_add_overflow(before, to->amount, &sum)) {
    return rw_fail(error, RW_OUT_OF_RANGE, "%" PRId64 " plus %" PRId64 " does not fit in 64 bits",
                   before, to->amount);
  }
  char text[24];
  (void)snprintf(text, sizeof text, "%" PRId64, sum);
  RW_TRY(check_room(to, growth(at, strlen(text)), error));
  write_value(to->job, find_or_add(to->job, to->keys[0]), 0, rw_view(text));
  rankwire_v1_Response_set_number(to->response, sum);
  return RW_OK;
}

static rw_status append(const task *to, rw_error *error) {
  RW_TRY(check_room(to, to->values[0].size, error));
  record *at = find_or_add(to->job, to->keys[0]);
  RW_TRY(rw_value_check_size(at->size + to->values[0].size, to->job->config.max_value, error));
  write_value(to->job, at, at->size, to->values[0]);
  return RW_OK;
}

static rw_status compare_set(const task *to, rw_error *error) {
  const record *before = find(to->job, to->keys[0]);
  RW_TRY(check_room(to, growth(before, to->values[1].size), error));
  RW_TRY(rw_meter_check(to->job->config.meter, RW_QUOTA_BYTES_IN_FLIGHT,
                        RW_MAX(before == NULL ? 0 : before->size, to->values[1].size), error));
  record *at = find_or_add(to->job, to->keys[0]);
  bool swap = compare_keys(&(upb_StringView){at->value, at->size}, &to->values[0]) == 0;
  if (swap) {
    write_value(to->job, at, 0, to->values[1]);
  }
  rankwire_v1_Response_set_flag(to->response, swap);
  if (at->value != NULL) {
    rankwire_v1_Response_add_values(to->response, (upb_StringView){at->value, at->size}, to->arena);
  }
  return RW_OK;
}

static rw_status delete_value(const task *to, rw_error *error) {
  (void)error;
  record *at = find(to->job, to->keys[0]);
  if (at != NULL && at->value != NULL) {
    rankwire_v1_Response_set_flag(to->response, true);
    to->job->key_count--;
    free(at->value);
    at->value = NULL;
    charge(to->job, -(int64_t)(key_cost(at, at->key) + at->size));
    at->size = 0;
  }
  return RW_OK;
}

static rw_status push(const task *to, rw_error *error) {
  RW_TRY(check_room(to, FOOTPRINT + to->values[0].size, error));
  item *added = malloc(sizeof *added + to->values[0].size + 1);
  if (added == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "the coordinator is out of memory");
  }
  added->size = to->values[0].size;
  rw_view_to_string(added->bytes, added->size + 1, to->values[0]);
  record *at = find_or_add(to->job, to->keys[0]);
  charge(to->job, (int64_t)(key_cost(at, at->key) + FOOTPRINT + added->size));
  STAILQ_INSERT_TAIL(&at->queue, added, next);
  at->queue_size++;
  return RW_OK;
}

static rw_status try_pop(const task *to, rw_error *error) {
  (void)error;
  record *at = find(to->job, to->keys[0]);
  if (satisfies(at, rankwire_v1_StoreRequest_QUEUE_POP)) {
    pop(to->job, at, to->response, to->arena);
  }
  return RW_OK;
}

static rw_status queue_size(const task *to, rw_error *error) {
  (void)error;
  const record *at = find(to->job, to->keys[0]);
  rankwire_v1_Response_set_number(to->response, at == NULL ? 0 : at->queue_size);
  return RW_OK;
}

static rw_status key_count(const task *to, rw_error *error) {
  (void)error;
  rankwire_v1_Response_set_number(to->response, to->job->key_count);
  return RW_OK;
}

enum { ANY = -1 }; /* keys; and as many values as keys */

static const struct {
  int keys;
  int values;
  rw_status (*run)(const task *, rw_error *); /* NULL for one that waits */
} operations[] = {
    [rankwire_v1_StoreRequest_SET] = {ANY, ANY, set},
    [rankwire_v1_StoreRequest_GET] = {ANY, 0, NULL},
    [rankwire_v1_StoreRequest_WAIT] = {ANY, 0, NULL},
    [rankwire_v1_StoreRequest_CHECK] = {ANY, 0, check},
    [rankwire_v1_StoreRequest_ADD] = {1, 0, add},
    [rankwire_v1_StoreRequest_APPEND] = {1, 1, append},
    [rankwire_v1_StoreRequest_COMPARE_SET] = {1, 2, compare_set},
    [rankwire_v1_StoreRequest_DELETE] = {1, 0, delete_value},
    [rankwire_v1_StoreRequest_QUEUE_PUSH] = {1, 1, push},
    [rankwire_v1_StoreRequest_QUEUE_POP] = {1, 0, NULL},
    [rankwire_v1_StoreRequest_QUEUE_TRY_POP] = {1, 0, try_pop},
    [rankwire_v1_StoreRequest_QUEUE_SIZE] = {1, 0, queue_size},
    [rankwire_v1_StoreRequest_KEY_COUNT] = {0, 0, key_count},
};

static rw_status check_request(const task *to, int32_t operation, size_t value_count,
                               rw_error *error) {
  if (operation < 0 || (size_t)operation >= RW_COUNT(operations)) {
    return rw_fail(error, RW_UNIMPLEMENTED,
                   "the coordinator does not know this operation: upgrade it");
  }
  int keys = operations[operation].keys;
  int values = operations[operation].values;
  if ((keys != ANY && to->key_count != (size_t)keys) ||
      value_count != (values == ANY ? to->key_count : (size_t)values)) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "the request has the wrong number of keys or values");
  }
  for (size_t i = 0; i < value_count; i++) {
    RW_TRY(rw_value_check_size(to->values[i].size, to->job->config.max_value, error));
  }
  return RW_OK;
}

rw_status rw_store_serve(rw_job *job, rw_member *member, uint64_t id,
                         const rankwire_v1_StoreRequest *request, rw_error *error) {
  int32_t operation = rankwire_v1_StoreRequest_operation(request);
  task to = {.job = job, .amount = rankwire_v1_StoreRequest_amount(request)};
  size_t value_count = 0;
  to.keys = rankwire_v1_StoreRequest_keys(request, &to.key_count);
  to.values = rankwire_v1_StoreRequest_values(request, &value_count);
  RW_TRY(check_request(&to, operation, value_count, error));
  if (operations[operation].run == NULL) {
    rw_waiter waiter = {member, id, operation, .keys = to.keys, .key_count = to.key_count};
    return begin_wait(job, waiter, error);
  }
  rw_draft draft = rw_draft_response(id, &to.response);
  to.arena = draft.arena;
  rw_status status = operations[operation].run(&to, error);
  if (status == RW_OK) {
    rw_draft_send(job, member, draft);
  } else {
    upb_Arena_Free(draft.arena);
  }
  for (size_t i = 0; i < to.key_count; i++) {
    settle(job, to.keys[i]);
  }
  return status;
}

bool rw_store_withdraw(rw_job *job, rw_member *member, uint64_t id) {
  rw_waiter *waiter = NULL;
  LIST_FOREACH (waiter, &member->store_waits, of_member) {
    if (waiter->id == id) {
      bool queue = waiter->operation == rankwire_v1_StoreRequest_QUEUE_POP;
      upb_StringView key = waiter->keys[waiter->lacking];
      key.size = RW_MIN(key.size, (size_t)RW_MAX_NAME);
      rw_error error;
      rw_fail(&error, RW_DEADLINE_EXCEEDED, "nobody %s \"%.*s\"%s", queue ? "pushed to" : "set",
              RW_VIEW(key), job->lost > 0 ? "; a worker is lost" : "");
      end_wait(job, waiter, &error);
      return true;
    }
  }
  return false;
}

void rw_store_member_gone(rw_job *job, rw_member *member) {
  for (rw_waiter *waiter = LIST_FIRST(&member->store_waits); waiter != NULL;) {
    rw_waiter *following = LIST_NEXT(waiter, of_member);
    rw_error error;
    rw_worker_fail_gone(&member->row, &error);
    end_wait(job, waiter, &error);
    waiter = following;
  }
}

static void free_record(void *pointer) {
  record *at = pointer;
  while (!STAILQ_EMPTY(&at->queue)) {
    item *first = STAILQ_FIRST(&at->queue);
    STAILQ_REMOVE_HEAD(&at->queue, next);
    free(first);
  }
  for (size_t kind = 0; kind < WAIT_KINDS; kind++) {
    for (rw_waiter *waiter = TAILQ_FIRST(&at->waiters[kind]); waiter != NULL;) {
      rw_waiter *following = TAILQ_NEXT(waiter, of_record);
      free_waiter(waiter);
      waiter = following;
    }
  }
  free(at->value);
  free(at);
}

void rw_job_clear_store(rw_job *job) {
  tdestroy(job->keys, free_record);
  job->keys = NULL;
  job->key_count = 0;
  rw_meter_clear(job->config.meter, RW_QUOTA_STORE_BYTES);
}
