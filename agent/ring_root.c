/* A ring's root: records which members have taken which step of each set-up, and answers them. */
#include "agent/ring_root.h"

#include <sys/queue.h>

#include "client/client.h"
#include "common/base/error.h"
#include "common/base/map.h"
#include "common/base/mutex.h"
#include "common/base/protobuf.h"
#include "common/base/rank_list.h"
#include "common/membership/proto_conversions.h"
#include "server/server.h"

/* Those of rankwire.v1.RingRequest.Step that belong to a set-up. */
enum { FETCH, ARRIVE, READY, FAIL, STEPS };

/* A member's call that has not been answered yet. */
typedef struct waiter {
  rw_call *call;
  int32_t step;
  SLIST_ENTRY(waiter) next;
} waiter;

/* One set-up of a ring. */
typedef struct setup_record {
  TAILQ_ENTRY(setup_record) records;
  uint64_t sequence;
  rw_buffer *result;
  bool failed;
  SLIST_HEAD(, waiter) waiters;
  int32_t members_seen;
  int32_t taken[STEPS]; /* by how many members */
  uint8_t steps[];      /* by member, a bit for each step */
} setup_record;

/* One ring. */
typedef struct ring_record {
  SLIST_ENTRY(ring_record) rings;
  int32_t purpose;
  int32_t size;
  uint64_t forgotten; /* a set-up below this sequence that has no record is over */
  TAILQ_HEAD(, setup_record) records;
} ring_record;

/* A kept call is not told of its cancellation, so the waiters are polled for it. */
static const rw_time sweep_period = 50 * RW_MILLISECOND;

struct rw_ring_root {
  rw_runtime *runtime;
  const rw_worker_table *workers;
  rw_client *client;
  rw_timer sweeper;
  _Atomic uint64_t regrouping;

  rw_mutex lock;
  uint64_t generation; /* of every record */
  rw_map index;        /* by encoded Ring */
  SLIST_HEAD(, ring_record) rings;
  size_t waiting;
};

static bool can_answer(const ring_record *ring, const setup_record *at, int32_t step) {
  return at->result != NULL && (at->failed || step == FETCH || at->taken[step] == ring->size);
}

static void forget(ring_record *ring, setup_record *over) {
  RW_ASSERT(SLIST_EMPTY(&over->waiters));
  TAILQ_REMOVE(&ring->records, over, records);
  rw_buffer_unref(over->result);
  free(over);
}

static rw_rank rank_of(const rankwire_v1_Ring *ring, int32_t member) {
  size_t count = 0;
  const int32_t *ranks = rankwire_v1_Ring_ranks(ring, &count);
  return count == 0 ? member : ranks[member];
}

/* NULL if that set-up is over. */
static setup_record *find_setup_record(ring_record *ring, uint64_t sequence) {
  setup_record *at = NULL;
  TAILQ_FOREACH (at, &ring->records, records) {
    if (at->sequence == sequence) {
      return at;
    }
  }
  if (sequence >= ring->forgotten) {
    at = gpr_zalloc(sizeof(setup_record) + (size_t)ring->size);
    at->sequence = sequence;
    TAILQ_INSERT_TAIL(&ring->records, at, records);
  }
  return at;
}

/* A member whose answer was lost asks again, so a record is kept until every member has begun a
 * later set-up. */
static void forget_before(ring_record *ring, const setup_record *current) {
  TAILQ_EACH_SAFE (at, &ring->records, records) {
    if (at->sequence < current->sequence && at->members_seen == ring->size &&
        can_answer(ring, at, ring->purpose == rankwire_v1_Ring_COMMUNICATOR ? READY : FETCH) &&
        SLIST_EMPTY(&at->waiters)) {
      ring->forgotten = RW_MAX(ring->forgotten, at->sequence + 1);
      forget(ring, at);
    }
  }
}

/* Rewrites a member's timeout to name the members that it was waiting for. */
static void name_missing_members(const rankwire_v1_Ring *named, const ring_record *ring,
                                 const setup_record *at, rw_error *failure) {
  unsigned step = at->taken[ARRIVE] < ring->size ? ARRIVE : READY;
  rw_rank_list absent = {0};
  rw_rank_list gave_up = {0};
  for (int32_t member = 0; member < ring->size; member++) {
    if ((at->steps[member] & (1U << step)) == 0) {
      bool came = step == ARRIVE && (at->steps[member] & (1U << FAIL)) != 0;
      rw_rank_list_add(came ? &gave_up : &absent, rank_of(named, member));
    }
  }
  absent = absent.count > 0 ? absent : gave_up;
  if (absent.count > 0) {
    rw_fail(failure, RW_DEADLINE_EXCEEDED, "%s had not %s", rw_rank_list_format(&absent).text,
            step == ARRIVE ? "begun: every member must give the same ring id, ranks and root"
                           : "finished the communicator's initialization");
    rw_rank_list_blame(&absent, failure);
  }
}

/* NULL if that set-up is over. */
static setup_record *record_step(ring_record *ring, uint64_t sequence, int32_t member,
                                 int32_t step) {
  setup_record *at = find_setup_record(ring, sequence);
  uint8_t bit = (uint8_t)(1U << (unsigned)step);
  if (at != NULL && (at->steps[member] & bit) == 0) {
    bool first = at->steps[member] == 0;
    at->steps[member] |= bit;
    at->taken[step]++;
    if (first && ++at->members_seen == ring->size) {
      forget_before(ring, at);
    }
  }
  return at;
}

/* A member that times out before all have arrived counts as not having arrived. Otherwise it would
 * stay one set-up ahead of the late ones for ever. */
static void withdraw(setup_record *at, int32_t member) {
  if ((at->steps[member] & (1U << ARRIVE)) != 0) {
    at->steps[member] &= (uint8_t)~(1U << ARRIVE);
    at->taken[ARRIVE]--;
  }
}

/* Answers the waiters whose step is complete or cancelled, and with a `fallback` all the others. */
static void answer(rw_ring_root *self, const ring_record *ring, setup_record *at,
                   rw_buffer *fallback) {
  RW_ASSERT_HELD(&self->lock);
  for (waiter **link = &SLIST_FIRST(&at->waiters); *link != NULL;) {
    waiter *each = *link;
    rw_buffer *reply = can_answer(ring, at, each->step) ? at->result : fallback;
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
  rw_error error = rw_error_of(RW_ABORTED, "%s", cause);
  return rw_ring_result_of_failure(&error, false);
}

static void clear(rw_ring_root *self) {
  rw_buffer *fallback = aborted("the job has regrouped");
  while (!SLIST_EMPTY(&self->rings)) {
    ring_record *ring = SLIST_FIRST(&self->rings);
    for (setup_record *at = TAILQ_FIRST(&ring->records), *next = NULL; at != NULL; at = next) {
      next = TAILQ_NEXT(at, records);
      answer(self, ring, at, fallback);
      forget(ring, at);
    }
    SLIST_REMOVE_HEAD(&self->rings, rings);
    free(ring);
  }
  rw_buffer_unref(fallback);
  rw_map_clear(&self->index);
}

static void lock_in_current_generation(rw_ring_root *self) {
  rw_lock(&self->lock);
  uint64_t generation = rw_worker_table_generation(self->workers);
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
  SLIST_EACH (ring, &self->rings, rings) {
    TAILQ_EACH (at, &ring->records, records) {
      answer(self, ring, at, at->result == NULL ? fallback : NULL);
    }
  }
  rw_buffer_unref(fallback);
  if (self->waiting > 0) {
    rw_timer_start(self->runtime->timers, sweeper, rw_after(sweep_period));
  }
  rw_unlock(&self->lock);
}

void rw_ring_root_set_regrouping(rw_ring_root *self, uint64_t generation) {
  self->regrouping = generation;
}

static ring_record *find_ring_record(rw_ring_root *self, const rankwire_v1_Ring *ring) {
  RW_ASSERT_HELD(&self->lock);
  upb_Arena *arena = rw_arena_create();
  rw_key key;
  key.data = rankwire_v1_Ring_serialize(ring, arena, &key.size);
  ring_record *found = rw_map_get(&self->index, key);
  if (found == NULL) {
    size_t count = 0;
    rankwire_v1_Ring_ranks(ring, &count);
    found = RW_NEW(ring_record);
    found->purpose = rankwire_v1_Ring_purpose(ring);
    found->size = (int32_t)(count > 0 ? count : rw_worker_table_size(self->workers));
    TAILQ_INIT(&found->records);
    SLIST_INSERT_HEAD(&self->rings, found, rings);
    rw_map_put(&self->index, key, found);
  }
  upb_Arena_Free(arena);
  return found;
}

/* Records the request's step. `*at` is NULL if its set-up is over. */
static rw_status record_request(rw_ring_root *self, const rankwire_v1_RingRequest *request,
                                ring_record **ring, setup_record **at, rw_error *error) {
  const rankwire_v1_Ring *named = rankwire_v1_RingRequest_ring(request);
  int32_t member = rankwire_v1_RingRequest_member(request);
  int32_t step = rankwire_v1_RingRequest_step(request);
  if (rankwire_v1_Ring_generation(named) != self->generation || self->generation == 0) {
    return rw_fail(error, RW_ABORTED, "the job has regrouped");
  }
  *ring = find_ring_record(self, named);
  if (member < 0 || member >= (*ring)->size || step < 0 || step >= STEPS) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the root knows no such member or step");
  }
  *at = record_step(*ring, rankwire_v1_RingRequest_sequence(request), member, step);
  return RW_OK;
}

rw_buffer *rw_ring_root_offer(rw_ring_root *self, const rankwire_v1_RingRequest *request,
                              rw_buffer *result) {
  ring_record *ring = NULL;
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
  SLIST_EACH (ring, &self->rings, rings) {
    TAILQ_EACH (at, &ring->records, records) {
      if (request == NULL && ring->purpose == rankwire_v1_Ring_GENERATED_IDS &&
          at->result == NULL && !SLIST_EMPTY(&at->waiters)) {
        request = parse(SLIST_FIRST(&at->waiters)->call, arena);
      }
    }
  }
  rw_unlock(&self->lock);
  return request;
}

/* Returns the answer, and sets `*relay` if the other members no longer wait here, and so must be
 * told. */
static rw_buffer *take_failure(rw_ring_root *self, rankwire_v1_RingRequest *request,
                               const ring_record *ring, setup_record *at, upb_Arena *arena,
                               bool *relay) {
  if (at->failed) {
    return rw_buffer_ref(at->result);
  }
  rw_error failure;
  rw_status code =
      rw_error_from_wire(rankwire_v1_RingRequest_mutable_failure(request, arena), &failure);
  bool started = at->taken[ARRIVE] == ring->size;
  if (code == RW_DEADLINE_EXCEEDED) {
    name_missing_members(rankwire_v1_RingRequest_ring(request), ring, at, &failure);
    if (!started) {
      withdraw(at, rankwire_v1_RingRequest_member(request));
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

/* Takes over `arena`. The root's own communicator relays it to the other members. */
static void relay_failure(rw_ring_root *self, const rankwire_v1_RingRequest *request,
                          upb_Arena *arena) {
  rw_worker_self root = rw_worker_table_self(self->workers);
  rw_buffer *message = rw_message_encode(request, &rankwire__v1__RingRequest_msg_init, arena);
  rw_call_options options = {rw_to_name(root.name), RW_RING_HEALTH_FUNCTION, .depth = RW_MAX_DEPTH,
                             .timeout = rw_seconds(rw_runtime_delivery_timeout(self->runtime))};
  (void)!rw_client_start_call(self->client, &options, message, NULL, NULL);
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

static void keep_waiting(rw_ring_root *self, const ring_record *ring, setup_record *at,
                         rw_call *call, int32_t step) {
  waiter *added = RW_NEW(waiter);
  *added = (waiter){.call = call, .step = step};
  SLIST_INSERT_HEAD(&at->waiters, added, next);
  self->waiting++;
  if (can_answer(ring, at, step)) {
    answer(self, ring, at, NULL);
  } else if (self->waiting == 1) {
    rw_timer_start(self->runtime->timers, &self->sweeper, rw_after(sweep_period));
  }
}

static void handle(rw_call *call, void *context) {
  rw_ring_root *self = context;
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_RingRequest *request = rw_ring_request_of(call, arena);
  if (request == NULL) {
    upb_Arena_Free(arena);
    return;
  }
  int32_t step = rankwire_v1_RingRequest_step(request);
  ring_record *ring = NULL;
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

rw_ring_root *rw_ring_root_create(rw_runtime *runtime, const rw_worker_table *workers,
                                  const char *function, rw_client *client, rw_server *server) {
  rw_ring_root *self = RW_NEW(rw_ring_root);
  *self = (rw_ring_root){runtime, workers, client, .sweeper.fire = sweep,
                         .lock = RW_MUTEX(RW_LOCK_RING_ROOT)};
  rw_server_register_internal(server, function, handle, self);
  return self;
}

void rw_ring_root_destroy(rw_ring_root *self) {
  rw_lock(&self->lock);
  clear(self);
  rw_unlock(&self->lock);
  free(self);
}
