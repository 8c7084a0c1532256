#include "agent/ring_root.h"

#include <search.h>
#include <string.h>

#include "agent/ring_arrivals.h"
#include "client/client.h"
#include "common/base/error.h"
#include "common/base/message.h"
#include "common/base/mutex.h"
#include "common/membership/wire.h"

/* A kept call is not told of its cancellation, so they are looked through. */
static const rw_time sweep_period = 50 * RW_MILLISECOND;

struct rw_ring_root {
  rw_runtime *runtime;
  rw_client *client;
  rw_timer sweeper;
  _Atomic uint64_t regrouping;

  rw_mutex lock;
  uint64_t generation; /* of every book */
  void *index;         /* a tree of <search.h> */
  SLIST_HEAD(, arrivals) rings;
  size_t waiting;
};

static int compare_rings(const void *one, const void *other) {
  upb_StringView a = ((const arrivals *)one)->key;
  upb_StringView b = ((const arrivals *)other)->key;
  return a.size != b.size ? (a.size > b.size) - (a.size < b.size) : memcmp(a.data, b.data, a.size);
}

/* Ends the waits that can end, and with a `refusal` the others too. */
static void answer(rw_ring_root *self, const arrivals *ring, setup_record *at,
                   rw_buffer *fallback) {
  for (waiter **link = &SLIST_FIRST(&at->waiters); *link != NULL;) {
    waiter *each = *link;
    rw_buffer *reply = rw_setup_record_can_answer(ring, at, each->step) ? at->result : fallback;
    if (reply == NULL && !rw_call_cancelled(each->call)) {
      link = &SLIST_NEXT(each, next);
      continue;
    }
    *link = SLIST_NEXT(each, next);
    rw_call_reply(each->call, reply);
    free(each);
    self->waiting--;
  }
}

static rw_buffer *aborted(const char *cause) {
  rw_error error;
  rw_fail(&error, RW_ABORTED, "%s", cause);
  return rw_ring_result_of_failure(&error, false);
}

static void clear(rw_ring_root *self) {
  rw_buffer *fallback = aborted("the job has regrouped");
  arrivals *ring = NULL;
  SLIST_FOREACH (ring, &self->rings, rings) {
    for (setup_record *at = TAILQ_FIRST(&ring->records); at != NULL;) {
      setup_record *following = TAILQ_NEXT(at, records);
      answer(self, ring, at, fallback);
      rw_arrivals_forget(ring, at);
      at = following;
    }
  }
  rw_buffer_unref(fallback);
  tdestroy(self->index, free);
  self->index = NULL;
  SLIST_INIT(&self->rings);
}

static void lock_in_current_generation(rw_ring_root *self) {
  rw_lock(&self->lock);
  uint64_t generation = rw_worker_table_generation(self->runtime->workers);
  if (self->generation != generation) {
    clear(self);
    self->generation = generation;
  }
}

static void sweep(rw_timer *sweeper) {
  rw_ring_root *self = RW_CONTAINER(sweeper, rw_ring_root, sweeper);
  lock_in_current_generation(self);
  rw_buffer *fallback =
      self->regrouping == self->generation ? aborted("its root has called regroup") : NULL;
  arrivals *ring = NULL;
  setup_record *at = NULL;
  SLIST_FOREACH (ring, &self->rings, rings) {
    TAILQ_FOREACH (at, &ring->records, records) {
      answer(self, ring, at, at->result == NULL ? fallback : NULL);
    }
  }
  rw_buffer_unref(fallback);
  if (self->waiting > 0) {
    rw_timer_start(self->runtime->timers, sweeper, rw_after(sweep_period));
  }
  rw_unlock(&self->lock);
}

rw_ring_root *rw_ring_root_create(rw_runtime *runtime, rw_client *client) {
  rw_ring_root *self = RW_NEW(rw_ring_root);
  self->runtime = runtime;
  self->client = client;
  self->sweeper.fire = sweep;
  rw_mutex_init(&self->lock, RW_LOCK_RING_ROOT);
  return self;
}

void rw_ring_root_destroy(rw_ring_root *self) {
  clear(self);
  free(self);
}

void rw_ring_root_set_regrouping(rw_ring_root *self, uint64_t generation) {
  self->regrouping = generation;
}

static arrivals *find_arrivals(rw_ring_root *self, const rankwire_v1_Ring *ring) {
  upb_Arena *arena = rw_arena_create();
  arrivals wanted = {0};
  wanted.key.data = rankwire_v1_Ring_serialize(ring, arena, &wanted.key.size);
  arrivals *const *found = (arrivals *const *)tfind(&wanted, &self->index, compare_rings);
  arrivals *result = found != NULL ? *found : gpr_zalloc(sizeof(arrivals) + wanted.key.size);
  if (found == NULL) {
    size_t count = 0;
    rankwire_v1_Ring_ranks(ring, &count);
    result->key =
        (upb_StringView){memcpy(result + 1, wanted.key.data, wanted.key.size), wanted.key.size};
    result->purpose = rankwire_v1_Ring_purpose(ring);
    result->size = (int32_t)(count > 0 ? count : rw_worker_table_size(self->runtime->workers));
    TAILQ_INIT(&result->records);
    SLIST_INSERT_HEAD(&self->rings, result, rings);
    tsearch(result, &self->index, compare_rings);
  }
  upb_Arena_Free(arena);
  return result;
}

/* Records the request's step. `*at` is NULL if its setup record is over. */
static rw_status record_request(rw_ring_root *self, const rankwire_v1_RingRequest *request,
                                arrivals **ring, setup_record **at, rw_error *error) {
  const rankwire_v1_Ring *named = rankwire_v1_RingRequest_ring(request);
  int32_t member = rankwire_v1_RingRequest_member(request);
  int32_t step = rankwire_v1_RingRequest_step(request);
  if (rankwire_v1_Ring_generation(named) != self->generation || self->generation == 0) {
    return rw_fail(error, RW_ABORTED, "the job has regrouped");
  }
  *ring = find_arrivals(self, named);
  if (member < 0 || member >= (*ring)->size || step < 0 || step >= STEPS) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the root knows no such member or step");
  }
  *at = rw_arrivals_attend(*ring, rankwire_v1_RingRequest_sequence(request), member, step);
  return RW_OK;
}

rw_buffer *rw_ring_root_offer(rw_ring_root *self, const rankwire_v1_RingRequest *request,
                              rw_buffer *result) {
  arrivals *ring = NULL;
  setup_record *at = NULL;
  rw_buffer *kept = NULL;
  lock_in_current_generation(self);
  if (record_request(self, request, &ring, &at, NULL) != RW_OK || at == NULL) {
    kept = aborted("the job has regrouped");
  } else {
    if (at->result == NULL && result != NULL) {
      at->result = rw_buffer_ref(result);
      answer(self, ring, at, NULL);
    }
    kept = rw_buffer_ref(at->result);
  }
  rw_unlock(&self->lock);
  return kept;
}

static rankwire_v1_RingRequest *parse(const rw_call *call, upb_Arena *arena) {
  rw_bytes bytes = rw_buffer_segment(rw_call_request(call), 0);
  return rankwire_v1_RingRequest_parse(bytes.data, bytes.size, arena);
}

const rankwire_v1_RingRequest *rw_ring_root_next_waiting(rw_ring_root *self, upb_Arena *arena) {
  const rankwire_v1_RingRequest *request = NULL;
  lock_in_current_generation(self);
  arrivals *ring = NULL;
  setup_record *at = NULL;
  SLIST_FOREACH (ring, &self->rings, rings) {
    TAILQ_FOREACH (at, &ring->records, records) {
      if (request == NULL && ring->purpose == rankwire_v1_Ring_GENERATED_IDS &&
          at->result == NULL && !SLIST_EMPTY(&at->waiters)) {
        request = parse(SLIST_FIRST(&at->waiters)->call, arena);
      }
    }
  }
  rw_unlock(&self->lock);
  return request;
}

/* Returns the answer, and sets `*tell` if the members need telling as they no longer wait here. */
static rw_buffer *take_failure(rw_ring_root *self, rankwire_v1_RingRequest *request,
                               const arrivals *ring, setup_record *at, upb_Arena *arena,
                               bool *relay) {
  if (at->failed) {
    return rw_buffer_ref(at->result);
  }
  rw_error failure;
  rw_status code =
      rw_error_from_wire(rankwire_v1_RingRequest_mutable_failure(request, arena), &failure);
  bool started = at->taken[ARRIVE] == ring->size;
  if (code == RW_DEADLINE_EXCEEDED) {
    rw_setup_record_blame(rankwire_v1_RingRequest_ring(request), ring, at, &failure);
    if (!started) {
      rw_setup_record_withdraw(at, rankwire_v1_RingRequest_member(request));
      return rw_ring_result_of_failure(&failure, true);
    }
    rankwire_v1_Failure *named = rankwire_v1_Failure_new(arena);
    rw_error_to_wire(&failure, named, arena);
    rankwire_v1_RingRequest_set_failure(request, named);
  }
  rw_buffer_unref(at->result);
  at->result = rw_ring_result_of_failure(&failure, false);
  at->failed = true;
  answer(self, ring, at, NULL);
  *relay = started;
  return rw_buffer_ref(at->result);
}

/* Takes over `arena`. The root's own communicator passes it on to the other members. */
static void relay_failure(rw_ring_root *self, const rankwire_v1_RingRequest *request,
                          upb_Arena *arena) {
  rw_target root = rw_to_rank(rankwire_v1_Ring_root(rankwire_v1_RingRequest_ring(request)));
  rw_buffer *message = rw_message_encode(request, &rankwire__v1__RingRequest_msg_init, arena);
  (void)!rw_client_start_internal(self->client, root, RW_RING_HEALTH_FUNCTION, message,
                                  rw_seconds(self->runtime->settings.connect_timeout), NULL, NULL);
  rw_buffer_unref(message);
}

rankwire_v1_RingRequest *rw_ring_request_of(rw_call *call, upb_Arena *arena) {
  if (rw_call_worker(call) == NULL) {
    rw_call_fail(call, RW_PERMISSION_DENIED, "only the job's workers take part in its rings");
    return NULL;
  }
  rankwire_v1_RingRequest *request = parse(call, arena);
  if (request == NULL || !rankwire_v1_RingRequest_has_ring(request)) {
    rw_call_fail(call, RW_INVALID_ARGUMENT, "the request is no rankwire.v1.RingRequest");
    return NULL;
  }
  return request;
}

static void keep_waiting(rw_ring_root *self, const arrivals *ring, setup_record *at, rw_call *call,
                         int32_t step) {
  waiter *added = RW_NEW(waiter);
  *added = (waiter){.call = call, .step = step};
  SLIST_INSERT_HEAD(&at->waiters, added, next);
  self->waiting++;
  if (rw_setup_record_can_answer(ring, at, step)) {
    answer(self, ring, at, NULL);
  } else if (self->waiting == 1) {
    rw_timer_start(self->runtime->timers, &self->sweeper, rw_after(sweep_period));
  }
}

void rw_ring_root_handle(rw_call *call, void *context) {
  rw_ring_root *self = context;
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_RingRequest *request = rw_ring_request_of(call, arena);
  if (request == NULL) {
    upb_Arena_Free(arena);
    return;
  }
  int32_t step = rankwire_v1_RingRequest_step(request);
  arrivals *ring = NULL;
  setup_record *at = NULL;
  rw_error error;
  lock_in_current_generation(self);
  bool known = record_request(self, request, &ring, &at, &error) == RW_OK;
  bool relay = false;
  if (at != NULL && step != FAIL) {
    keep_waiting(self, ring, at, call, step);
  } else {
    rw_buffer *reply = at != NULL ? take_failure(self, request, ring, at, arena, &relay)
                                  : aborted(known ? "that set-up is over" : error.message);
    rw_call_reply(call, reply);
    rw_buffer_unref(reply);
  }
  rw_unlock(&self->lock);
  if (relay) {
    relay_failure(self, request, arena);
  } else {
    upb_Arena_Free(arena);
  }
}
