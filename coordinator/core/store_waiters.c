/* Serves the store requests that can wait. Each is parked on the first key that it lacks. */
#include "coordinator/core/collective_rounds.h"
#include "coordinator/core/store_entries.h"
#include "coordinator/core/waiters.h"

typedef struct rw_key_waiter {
  rw_waiter base;
  int32_t operation;
  upb_Arena *arena; /* holds this and the keys */
  const upb_StringView *keys;
  size_t key_count;
  size_t missing; /* the index of the key that it is parked on */
  rw_entry *parked;
  TAILQ_ENTRY(rw_key_waiter) of_entry;
} rw_key_waiter;

static bool satisfies(const rw_entry *at, int32_t operation) {
  bool value = at != NULL && at->value != NULL;
  bool items = at != NULL && at->queue_size > 0;
  if (operation == rankwire_v1_StoreRequest_GET) {
    return value;
  }
  return operation == rankwire_v1_StoreRequest_QUEUE_POP ? items : value || items;
}

/* Moves `missing` to a key that the waiter lacks. False if there is none. */
static bool find_missing(const rw_job *job, rw_key_waiter *waiter) {
  for (size_t checked = 0; checked < waiter->key_count; checked++) {
    if (!satisfies(rw_entry_find(job, waiter->keys[waiter->missing]), waiter->operation)) {
      return true;
    }
    waiter->missing = (waiter->missing + 1) % waiter->key_count;
  }
  return false;
}

static rw_status answer_get(rw_job *job, const rw_key_waiter *waiter, rw_error *error) {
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
  rw_member_respond_shared(job, waiter->base.member, waiter->base.id, message);
  rw_buffer_unref(message);
  return RW_OK;
}

/* An item that is popped only moves from the store to the answer, so no quota refuses it. */
static RW_MUST_USE rw_status answer(rw_job *job, const rw_key_waiter *waiter, rw_error *error) {
  if (waiter->operation == rankwire_v1_StoreRequest_GET) {
    return answer_get(job, waiter, error);
  }
  rankwire_v1_Response *response = NULL;
  rw_draft draft = rw_draft_response(waiter->base.id, &response);
  if (waiter->operation == rankwire_v1_StoreRequest_QUEUE_POP) {
    rw_entry_pop(job, rw_entry_find(job, waiter->keys[0]), response, draft.arena);
  }
  rw_draft_send(job, waiter->base.member, draft);
  return RW_OK;
}

static struct rw_waiter_list *list_of(const rw_key_waiter *waiter) {
  if (waiter->operation == rankwire_v1_StoreRequest_GET) {
    return &waiter->parked->waiters[RW_FOR_VALUE];
  }
  bool pops = waiter->operation == rankwire_v1_StoreRequest_QUEUE_POP;
  return &waiter->parked->waiters[pops ? RW_FOR_ITEM : RW_FOR_ANYTHING];
}

static void park(rw_job *job, rw_key_waiter *waiter) {
  waiter->parked = rw_entry_find_or_add(job, waiter->keys[waiter->missing]);
  waiter->base.subject = waiter->keys[waiter->missing];
  waiter->parked->waiter_count++;
  TAILQ_INSERT_TAIL(list_of(waiter), waiter, of_entry);
}

static void unpark(rw_key_waiter *waiter) {
  waiter->parked->waiter_count--;
  TAILQ_REMOVE(list_of(waiter), waiter, of_entry);
}

static void free_waiter(rw_key_waiter *waiter) {
  rw_waiter_remove(&waiter->base);
  upb_Arena_Free(waiter->arena);
}

static void advance(rw_job *job, rw_key_waiter *waiter) {
  unpark(waiter);
  if (find_missing(job, waiter)) {
    park(job, waiter);
    return;
  }
  rw_error error;
  if (answer(job, waiter, &error) != RW_OK) {
    rw_member_respond(job, waiter->base.member, waiter->base.id, &error);
  }
  free_waiter(waiter);
}

void rw_store_wake(rw_job *job, upb_StringView key) {
  rw_entry *at = rw_entry_find(job, key);
  for (size_t kind = 0; at != NULL && kind < RW_WAIT_KINDS; kind++) {
    for (rw_key_waiter *waiter = TAILQ_FIRST(&at->waiters[kind]);
         waiter != NULL && satisfies(at, waiter->operation);) {
      rw_key_waiter *following = TAILQ_NEXT(waiter, of_entry);
      advance(job, waiter);
      waiter = following;
    }
  }
  rw_entry_drop_if_empty(job, at);
}

bool rw_store_has_all(const rw_job *job, const upb_StringView *keys, size_t count) {
  rw_key_waiter probe = {
      .operation = rankwire_v1_StoreRequest_CHECK, .keys = keys, .key_count = count};
  return !find_missing(job, &probe);
}

static void drop(rw_job *job, rw_waiter *base) {
  rw_key_waiter *waiter = RW_CONTAINER(base, rw_key_waiter, base);
  unpark(waiter);
  rw_entry_drop_if_empty(job, waiter->parked);
  free_waiter(waiter);
}

rw_status rw_store_await(rw_job *job, rw_member *member, rw_group *group, uint64_t id,
                         const rankwire_v1_StoreRequest *request, rw_error *error) {
  static const rw_waiter_kind for_key = {"set", "set", drop};
  static const rw_waiter_kind for_item = {"push to", "pushed to", drop};
  int32_t operation = rankwire_v1_StoreRequest_operation(request);
  bool pops = operation == rankwire_v1_StoreRequest_QUEUE_POP;
  rw_key_waiter wait = {.base = {pops ? &for_item : &for_key, member, id, .group = group,
                                 .footprint = RW_MESSAGE_FOOTPRINT,
                                 .main_thread = rankwire_v1_StoreRequest_main_thread(request),
                                 .endless = rankwire_v1_StoreRequest_no_timeout(request),
                                 .timeout = rankwire_v1_StoreRequest_timeout(request)},
                        .operation = operation};
  wait.keys = rankwire_v1_StoreRequest_keys(request, &wait.key_count);
  if (group != NULL && group->lost > 0) {
    return rw_group_fail_for(job, group, RW_LOST, error);
  }
  if (!find_missing(job, &wait)) {
    RW_TRY(answer(job, &wait, error));
    if (pops) {
      rw_entry_drop_if_empty(job, rw_entry_find(job, wait.keys[0]));
    }
    return RW_OK;
  }
  for (size_t i = 0; i < wait.key_count; i++) {
    wait.base.footprint += RW_ENTRY_FOOTPRINT + wait.keys[i].size;
  }
  RW_TRY(rw_waiters_check_room(job, wait.base.footprint, error));
  wait.arena = rw_arena_create();
  upb_StringView *keys = upb_Arena_Malloc(wait.arena, wait.key_count * sizeof *keys);
  for (size_t i = 0; i < wait.key_count; i++) {
    char *copy = upb_Arena_Malloc(wait.arena, wait.keys[i].size + 1);
    rw_view_to_string(copy, wait.keys[i].size + 1, wait.keys[i]);
    keys[i] = (upb_StringView){copy, wait.keys[i].size};
  }
  wait.keys = keys;
  rw_key_waiter *waiter = upb_Arena_Malloc(wait.arena, sizeof *waiter);
  *waiter = wait;
  rw_waiter_add(job, &waiter->base);
  park(job, waiter);
  return RW_OK;
}

void rw_entry_drop_waiters(rw_entry *at) {
  for (size_t kind = 0; kind < RW_WAIT_KINDS; kind++) {
    TAILQ_EACH_SAFE (waiter, &at->waiters[kind], of_entry) {
      free_waiter(waiter);
    }
  }
}
